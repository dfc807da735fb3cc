"""Slices: columns that regular expressions derive from the path of an image."""

from collections.abc import Iterable, Mapping

import pyarrow as pa

from boxscore.artifacts.schemas import DETECTIONS, MANIFEST, PREDICTIONS, RANKED, SLICE_PATTERNS, SUSPECTS
from boxscore.artifacts.tables import read_table
from boxscore.errors import InputError
from boxscore.storage import Directory

_RESERVED_NAMES = {
    "run",
    "tags",
    "box",  # the view `detections` unnests into this column
    *(
        field.name
        for fields in (PREDICTIONS, MANIFEST, RANKED, SUSPECTS, DETECTIONS.value_type)
        for field in fields
    ),
}


def load_slices(output_directory: Directory, arguments: Iterable[str] = ()) -> dict[str, str]:
    """Return the patterns by name that `output_directory` remembers, updated with the `slice` setting.

    Each of `arguments` is `NAME=PATTERN`, or `NAME=` to remove a slice.
    """
    stored = read_table(output_directory, "slice_patterns") or SLICE_PATTERNS.empty_table()
    slices = {row["slice"]: row["pattern"] for row in stored.to_pylist()}
    for name, _, pattern in (argument.partition("=") for argument in arguments):
        if name in _RESERVED_NAMES:
            raise InputError(
                f"--slice {name}={pattern}: the tables already have a column {name!r}. Use another name."
            )
        slices[name] = pattern
    return {name: pattern for name, pattern in slices.items() if pattern}


def build_slice_table(slices: Mapping[str, str]) -> pa.Table:
    return pa.table({"slice": [*slices], "pattern": [*slices.values()]}, SLICE_PATTERNS)


def build_slice_expressions(slices: Mapping[str, str]) -> dict[str, str]:
    """Return, by name, an aliased DuckDB expression over the column `image`, for a SELECT list.

    Its value is the pattern's first group, or null if that does not match or is empty.
    """
    return {
        name: f"nullif(regexp_extract(image, {_quote_text(pattern, "'")}, 1), '') AS {_quote_text(name, '"')}"
        for name, pattern in slices.items()
    }


def _quote_text(text: str, quote: str) -> str:
    return quote + text.replace(quote, 2 * quote) + quote
