"""Decode the containers in which labelling tools export JSON: JSON Lines, and CSV with JSON in its cells."""

import codecs
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.csv

from boxscore.datasets.listing.files import File
from boxscore.datasets.paths import get_parent
from boxscore.errors import InputError

Json = dict[str, Any]


@contextmanager
def require_structure(file: File, format_name: str) -> Iterator[None]:
    """Raise `InputError` if the block fails because `file` lacks a field or has one of another type."""
    try:
        yield
    except InputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise InputError(
            f"{file} does not have the structure of {format_name} ({error!r}). Export it again, or select "
            "other labels with --annotations or --format."
        ) from None


def decode_json_lines(file: File) -> list[Json]:
    """Return the objects in `file`, one per line."""
    return msgspec.json.Decoder(Json).decode_lines(file.text)


def has_csv_column(data: bytes, name: str) -> bool:
    """Return whether the first row of the CSV file `data` has the column `name`."""
    return name.encode() in re.split(rb'[\s,;"]+', _get_header(data).lower())


def decode_csv_records(file: File) -> list[Json]:
    """Return the rows of `file` by lower-case column name, with JSON cells decoded."""
    data = file.text.lstrip().encode()
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=min(len(data) + 1, 2**30)),
        pyarrow.csv.ParseOptions(
            delimiter=max(",;\t", key=_get_header(data).decode().count), newlines_in_values=True
        ),
        pyarrow.csv.ConvertOptions(default_column_type=pa.string()),
    )
    return [
        {name.strip("# ").lower(): _decode_cell(cell) for name, cell in row.items()}
        for row in table.to_pylist()
        if any(row.values())
    ]


def get_directory_glob(file: File) -> File:
    """Return a placeholder for the directory of `file`, under which per-image files are paired at once."""
    return File(file.directory, f"{get_parent(file.key)}/*".lstrip("/"))


def group_entries[Entry](contents: Iterable[tuple[File, list[Entry]]]) -> dict[File, list[Entry]]:
    """Concatenate the entries of equal files."""
    groups: dict[File, list[Entry]] = {}
    for file, entries in contents:
        groups.setdefault(file, []).extend(entries)
    return groups


def _get_header(data: bytes) -> bytes:
    return data[:65536].removeprefix(codecs.BOM_UTF8).lstrip().partition(b"\n")[0]


def _decode_cell(cell: str) -> Any:
    return msgspec.json.decode(cell) if re.search(r"""\{\s*["'}]""", cell) else cell
