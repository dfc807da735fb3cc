"""Read a list of image URIs in batches: a CSV or Parquet file, or a Python sequence or table."""

import csv
import os
import re
from collections.abc import Iterator
from itertools import batched
from typing import Any

import pyarrow as pa
import pyarrow.csv

from boxscore.core.images import IMAGE_SUFFIXES
from boxscore.core.spill import BATCH_ROWS
from boxscore.datasets.listing.embedded import InvalidParquetError, open_parquet
from boxscore.errors import InputError
from boxscore.storage import Directory

FILE_SUFFIXES = (".csv", ".parquet")
_DEFAULT_COLUMN = "uri"
_MAX_HEADER_BYTES = 1 << 16


def iter_file_batches(file: Directory) -> Iterator[pa.Table]:
    """Yield the rows of `file` in at least one batch. The columns of a CSV file are strings."""
    parent_url, _, key = file.url.rpartition("/")
    try:
        if key.lower().endswith(".csv"):
            yield from _iter_csv_batches(file)
            return
        with open_parquet(Directory(parent_url or "/"), key) as parquet:
            yield parquet.schema_arrow.empty_table()
            yield from map(pa.table, parquet.iter_batches(BATCH_ROWS))
    except (InvalidParquetError, pa.ArrowInvalid, UnicodeDecodeError, csv.Error) as error:
        # Arrow's message quotes the row, which may be a signed URL.
        reason = re.sub(r"(got \d+):.*", r"\1", str(error), flags=re.DOTALL)
        raise InputError(
            f"{file} is not a valid list of URIs ({reason}). Write it as Parquet, or as UTF-8 CSV whose "
            "first row has the column names."
        ) from None


def iter_object_batches(data: Any) -> Iterator[pa.Table]:
    """Yield an Arrow-compatible table or column, or an iterable of paths, in at least one batch."""
    try:
        if hasattr(data, "__arrow_c_stream__"):
            rows = pa.chunked_array(data)
            is_table = pa.types.is_struct(rows.type)
            table = pa.Table.from_struct_array(rows) if is_table else pa.table({_DEFAULT_COLUMN: rows})
            yield table.slice(0, 0)
            yield from map(pa.table, table.to_batches(BATCH_ROWS))
        elif isinstance(data, pa.Array):
            yield pa.table({_DEFAULT_COLUMN: data})
        else:
            yield pa.table({_DEFAULT_COLUMN: pa.array([], pa.string())})
            for items in batched(data, BATCH_ROWS):
                uris = [None if item is None else os.fspath(item) for item in items]
                yield pa.table({_DEFAULT_COLUMN: pa.array(uris, pa.string())})
    except (TypeError, pa.ArrowInvalid) as error:
        raise InputError(
            f"data is not a list of URIs ({error}). Pass strings, paths, or an Arrow, pandas or Polars table."
        ) from None


def _iter_csv_batches(file: Directory) -> Iterator[pa.Table]:
    with open(file.url, "rb") if file.is_local else file.filesystem.open(file.url) as stream:
        lines = stream.read(_MAX_HEADER_BYTES).decode("utf-8-sig", "replace").splitlines()
        start = next((index for index, line in enumerate(lines) if line.strip(",;\t ")), None)
        if start is None:
            yield pa.table({_DEFAULT_COLUMN: pa.array([], pa.string())})
            return
        delimiter = max(",;\t", key=lines[start].count)
        names = [name.strip() for name in next(csv.reader(lines[start:], delimiter=delimiter))]
        has_header = not any("://" in name or name.lower().endswith(IMAGE_SUFFIXES) for name in names)
        if not has_header and len(names) > 1:
            raise InputError(
                f"{file} has {len(names)} columns and no header row. For a list of URIs, add one. For "
                "annotations, pass the directory of the images as the data, and this file as --annotations."
            )
        names = names if has_header else [_DEFAULT_COLUMN]
        yield pa.schema([(name, pa.string()) for name in names]).empty_table()
        if any(lines[start + has_header :]):  # Arrow rejects a file without rows
            stream.seek(0)
            reader = pyarrow.csv.open_csv(
                stream,
                pyarrow.csv.ReadOptions(use_threads=False, skip_rows=start + has_header, column_names=names),
                pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
                pyarrow.csv.ConvertOptions(default_column_type=pa.string()),
            )
            yield from map(pa.table, reader)
