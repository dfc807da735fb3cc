"""Read a CSV, JSON Lines or Parquet file as string cells with one row per box."""

from contextlib import suppress
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from boxscore.datasets.failures import describe_read_failure
from boxscore.datasets.formats.csv.columns import Table, find_box_columns, raise_unidentified_box
from boxscore.datasets.formats.csv.layout import HEAD_BYTES, create_row_problem, detect_layout, read_cells
from boxscore.datasets.formats.csv.records import (
    Record,
    decode_cell,
    decode_lines,
    explode_records,
    flatten_record,
    list_field_names,
    read_parquet_names,
    read_parquet_records,
)
from boxscore.datasets.listing.embedded import InvalidParquetError
from boxscore.datasets.listing.files import File
from boxscore.errors import BoxscoreError, InputError
from boxscore.settings.columns import ColumnMapping

_NESTED_CELL = r"^(\{|\[\s*[\[{])"


def sample_json_names(data: bytes) -> list[str]:
    """Return the field names in the first lines of the JSON Lines `data`."""
    end = data.find(b"\n", HEAD_BYTES)
    head = data[: end if end > 0 else None].decode("utf-8-sig", "replace")
    return list_field_names(decode_lines(head)[0])


def sample_parquet_names(file: File) -> list[str]:
    """Return the field names of `file`, or none if it is invalid."""
    try:
        with suppress(InvalidParquetError, FileNotFoundError):
            return read_parquet_names(file)
    except OSError as error:
        raise BoxscoreError(describe_read_failure(str(file), error)) from error
    return []


def sample_table(file: File) -> Table | None:
    """Return the first rows of any table, or only its names if it is nested. Return None for other files."""
    if file.key.lower().endswith((".csv", ".tsv")):
        if not (layout := detect_layout(file.data, {}, accept_any=True)):
            return None
        text = file.text if len(file.data) <= HEAD_BYTES else file.text[:HEAD_BYTES].rpartition("\n")[0]
        return Table(file, layout.header, read_cells(file, text, layout)[0], {}, [], has_decimal_point=False)
    is_parquet = file.key.lower().endswith(".parquet")
    names = sample_parquet_names(file) if is_parquet else sample_json_names(file.data)
    return _create_empty_table(file, names, {}) if names else None


def read_table(file: File, mapping: ColumnMapping) -> Table:
    if file.key.lower().endswith(".parquet"):
        try:
            records, image_column = read_parquet_records(file)
        except InvalidParquetError as error:
            raise InputError(f"{error}. Download or write it again.") from None
        except OSError as error:
            raise BoxscoreError(describe_read_failure(str(file), error)) from error
        return _build_table(file, records, mapping | ({"image": [image_column]} if image_column else {}))
    if file.key.lower().endswith((".jsonl", ".ndjson")):
        records, invalid_lines = decode_lines(file.text)
        table = _build_table(file, records, mapping)
        table.problems += [create_row_problem(file, [line], "is not a JSON object") for line in invalid_lines]
        return table
    layout = detect_layout(file.data, mapping, accept_any=True)
    assert layout  # `find_files` returns only files that have one
    cells, problems = read_cells(file, file.text, layout)
    header = layout.header and [name.strip() for name in layout.header]
    table = Table(file, header, cells, mapping, problems, has_decimal_point=layout.delimiter == ",")
    if not header or not _has_nested_boxes(table):
        return table
    rows = zip(*(column.to_pylist() for column in cells.columns), strict=True)
    records = [flatten_record(dict(zip(header, map(decode_cell, row), strict=True))) for row in rows]
    table = _build_table(file, records, mapping)
    table.problems += problems
    return table


def _has_nested_boxes(table: Table) -> bool:
    """Return whether the boxes of `table` may be inside cells that contain JSON."""
    if not any("." in name for name in table.mapping.get("box", ())):
        box = find_box_columns(table)
        if box and len(box[1]) > 1:
            return False
    return any(pc.match_substring_regex(column, _NESTED_CELL).true_count for column in table.columns)


def _build_table(file: File, records: list[Record], mapping: ColumnMapping) -> Table:
    header = list_field_names(records)
    table = _create_empty_table(file, header, mapping)
    if not records:
        return table
    box = find_box_columns(table) or raise_unidentified_box(table)
    cells, problems = explode_records(file, records, header, [header[index] for index in box[1]])
    return replace(table, cells=cells, problems=problems)


def _create_empty_table(file: File, header: list[str], mapping: ColumnMapping) -> Table:
    cells = pa.table([pa.array([], pa.string())] * len(header), names=header)
    return Table(file, header, cells, mapping, [], has_decimal_point=True, is_nested=True)
