"""The base class of all settings, their shared field types, and their validation errors."""

import difflib
import os
from collections.abc import Sequence
from typing import Annotated, Any, Self, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError
from pydantic.fields import FieldInfo

from boxscore.errors import InputError
from boxscore.storage import Directory


def _convert_path_to_string(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def validate_location(location: str) -> str:
    """Return `location`. Reject a URL with credentials before any message or file can quote it."""
    Directory(location)
    return location


def _convert_to_list(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple) else [value]


def _convert_mapping_to_pairs(value: Any) -> Any:
    return [f"{name}={file}" for name, file in value.items()] if isinstance(value, dict) else value


def _split_at_commas(value: Any) -> Any:
    return [name.strip() for item in _convert_to_list(value) for name in str(item).split(",") if name.strip()]


LOCATION_VALIDATOR = AfterValidator(validate_location)
Location = Annotated[str, BeforeValidator(_convert_path_to_string), LOCATION_VALIDATOR]
"""A local path or a URL."""
Locations = Annotated[list[Location], BeforeValidator(_convert_to_list)]
NamedLocations = Annotated[Locations, BeforeValidator(_convert_mapping_to_pairs)]
"""A list of `NAME=FILE` strings, or a mapping from names to files."""
Names = Annotated[list[str], BeforeValidator(_split_at_commas)]
"""A list of names, or one comma-separated string."""


class Settings(BaseModel):
    """A field's docstring is its `--help` text and its row in docs/settings.md."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True)

    @classmethod
    def from_values(cls, values: dict[str, Any], origin: str = "the call") -> Self:
        """Validate `values`, or raise an `InputError` that names the first invalid key and its `origin`."""
        try:
            return cls(**values)
        except ValidationError as error:
            first_error = error.errors()[0]
        key_path = [str(key) for key in first_error["loc"]]
        key = ".".join(key_path)
        if first_error["type"] == "extra_forbidden":
            valid_keys = cls._list_valid_keys(key_path[:-1])
            close_matches = difflib.get_close_matches(key_path[-1], valid_keys, n=1)
            remedy = (
                f"Did you mean '{close_matches[0]}'?"
                if close_matches
                else f"Valid keys: {', '.join(valid_keys)}."
            )
            raise InputError(f"Unknown setting '{key}' in {origin}. {remedy}")
        if first_error["type"] == "missing":
            description = cls.model_fields[key].description if key in cls.model_fields else "Add it."
            raise InputError(f"The setting '{key}' is missing from {origin}. {description}")
        reason = first_error["msg"].removeprefix("Value error, ")
        raise InputError(f"Setting '{key}' in {origin} cannot be {first_error['input']!r}: {reason}.")

    @classmethod
    def _list_valid_keys(cls, key_path: Sequence[str]) -> list[str]:
        """Return the field names of the settings nested at `key_path`, such as `presets.NAME.recipe`."""
        for key in key_path:
            for part in flatten_annotation(cls.model_fields[key]) if key in cls.model_fields else ():
                if isinstance(part, type(Settings)):
                    cls = part
        return list(cls.model_fields)


def flatten_annotation(field: FieldInfo) -> list[Any]:
    """Return the types, constraints and validators in the annotation of `field`, at any depth."""
    parts = [field.annotation, *field.metadata]
    for part in parts:
        parts += get_args(part)
    return parts
