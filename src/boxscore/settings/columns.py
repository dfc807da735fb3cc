"""The syntax of the `columns` setting, which maps roles to the columns of a table."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

ColumnMapping = dict[str, list[str]]
"""The column names, or 1-based column numbers, of each role. An empty list means that there is no column."""

_ROLES = ("image", "box", "class", "split", "size", "ignore", "crowd", "score")


def parse_column_mapping(text: str | None) -> ColumnMapping:
    """Parse `text` such as `image=id,box=x:y:w:h,class=none`. Raise `ValueError` if it is invalid."""
    mapping: ColumnMapping = {}
    for pair in text.split(",") if text is not None else ():
        role, _, value = map(str.strip, pair.partition("="))
        names = [name.strip() for name in (value.split(":") if role in ("box", "size") else [value])]
        if role not in _ROLES or role in mapping or not all(names):
            raise ValueError(f"{pair!r} must be ROLE=COLUMN, with each of {', '.join(_ROLES)} at most once")
        if value.lower() == "none" and role not in ("image", "box"):
            names = []
        if role == "box" and len(names) != 1 and (len(names) < 4 or len(names) % 2):
            raise ValueError("box must name one column, four columns, or the x and y of each polygon vertex")
        if role == "size" and len(names) not in (0, 2):
            raise ValueError("size must name two columns, as in size=width:height")
        mapping[role] = names
    return mapping


def _join_mapping(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return ",".join(
        f"{role}={':'.join(map(str, names)) if isinstance(names, list | tuple) else names}"
        for role, names in value.items()
    )


def _validate_mapping(text: str) -> str:
    parse_column_mapping(text)
    return text


ColumnMappingText = Annotated[str, BeforeValidator(_join_mapping), AfterValidator(_validate_mapping)]
