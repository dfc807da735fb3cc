"""Detect the delimiter and header of a CSV file, and read its cells as strings."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from boxscore.artifacts.schemas import Problem
from boxscore.core.arrow import iter_slices
from boxscore.core.spill import BATCH_ROWS
from boxscore.datasets.formats.csv.columns import has_single_box_column, is_header
from boxscore.datasets.formats.csv.numbers import FOUR_NUMBERS, NUMBER
from boxscore.datasets.listing.files import File
from boxscore.datasets.paths import IMAGE_SUFFIX_PATTERN
from boxscore.errors import InputError
from boxscore.settings.columns import ColumnMapping

DELIMITERS = "\t;|,"
HEAD_BYTES, _HEAD_ROWS = 2**16, 200


class Layout(NamedTuple):
    delimiter: str
    header: list[str] | None
    skip_row_count: int
    """The number of rows before the data: titles, blank rows and the header."""
    column_count: int


def detect_layout(data: bytes, mapping: ColumnMapping, *, accept_any: bool = False) -> Layout | None:
    """Return the layout of the table of boxes in `data`, or None. With `accept_any`, of any table."""
    head = data[:HEAD_BYTES].decode("utf-8-sig", "replace")
    for delimiter in DELIMITERS:
        if layout := _find_box_table(delimiter, _iter_rows(head, delimiter), mapping):
            return layout
    if not accept_any:
        return None
    # The table starts at the first row with several cells, and the delimiter gives that row the most cells.
    layouts = (
        Layout(delimiter, None, index, len(row))
        if count_numbers(row)
        else Layout(delimiter, row, index + 1, len(row))
        for delimiter in DELIMITERS
        for index, row in enumerate(_iter_rows(head, delimiter))
        if sum(map(bool, row)) > 1
    )
    first_layouts = [next(group) for _, group in groupby(layouts, lambda layout: layout.delimiter)]
    return max(first_layouts, key=lambda layout: layout.column_count, default=None)


def count_numbers(row: Iterable[str]) -> int:
    return sum(bool(re.fullmatch(NUMBER, cell.strip())) for cell in row)


def _iter_rows(head: str, delimiter: str) -> Iterator[list[str]]:
    rows = csv.reader(io.StringIO(head, newline=""), delimiter=delimiter, skipinitialspace=True)
    return islice(rows, _HEAD_ROWS)


def _find_box_table(delimiter: str, rows: Iterator[list[str]], mapping: ColumnMapping) -> Layout | None:
    header, start = None, None
    for index, row in enumerate(rows):
        number_count = count_numbers(row)
        if is_header(row, mapping):
            # A column named `boxes` may contain a count.
            is_certain = "box" in mapping or not has_single_box_column(row)
            has_boxes = is_certain or any(re.search(FOUR_NUMBERS, cell) for later in rows for cell in later)
            return Layout(delimiter, row, index + 1, len(row)) if has_boxes else None
        if any(re.search(IMAGE_SUFFIX_PATTERN, cell.strip()) for cell in row):
            start = index if start is None else start
            if number_count >= 4:
                return Layout(delimiter, header, start, len(header or row))
        elif start is None and not number_count and sum(map(bool, row)) >= 5:
            header = row
    return None


def read_cells(file: File, text: str, layout: Layout) -> tuple[pa.Table, list[Problem]]:
    """Return the cells as trimmed strings, without blank rows and repeated headers, and the problems."""
    # `io.StringIO` would take four bytes a character.
    lines = re.finditer(r"[^\r\n]*(?:\r\n|\r|\n|\Z)", text)
    rows = csv.reader((line[0] for line in lines), delimiter=layout.delimiter, skipinitialspace=True)
    for _ in islice(rows, layout.skip_row_count):
        pass
    body_start = line.start() if (line := next(lines, None)) else len(text)
    schema = pa.schema({str(index): pa.string() for index in range(layout.column_count)})
    ragged: list[str] = []

    def collect_ragged_row(row: pyarrow.csv.InvalidRow) -> str:
        ragged.append(row.text)
        return "skip"

    body = text[body_start:].encode() + b"\n"
    table = pyarrow.csv.read_csv(
        pa.BufferReader(body),
        pyarrow.csv.ReadOptions(
            column_names=schema.names, use_threads=False, block_size=min(len(body), 2**30)
        ),
        pyarrow.csv.ParseOptions(
            delimiter=layout.delimiter, newlines_in_values=True, invalid_row_handler=collect_ragged_row
        ),
        pyarrow.csv.ConvertOptions(column_types=schema),
    )
    repaired_rows, problems = _parse_ragged_rows(file, ragged, layout)
    table = pa.concat_tables(
        [
            table,
            pa.Table.from_pylist(
                [dict(zip(schema.names, row, strict=False)) for row in repaired_rows], schema
            ),
        ]
    )
    del body
    no_content = pa.array(["", re.sub(r"\s", "", "".join(layout.header or ())), "\x1a"])

    def clean_rows(rows: pa.Table) -> pa.Table:
        columns = [*map(_strip_cells, rows.columns)]
        joined = pc.replace_substring_regex(pc.binary_join_element_wise(*columns, ""), r"\s", "")
        return pa.table(columns, schema=schema).filter(pc.invert(pc.is_in(joined, no_content)))

    table = pa.concat_tables([*map(clean_rows, iter_slices(table, BATCH_ROWS))] or [table])
    return table.combine_chunks(), problems


def _strip_cells(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Strip whitespace, and the quotes that Arrow keeps in a cell that starts with a space."""
    return pc.utf8_trim_whitespace(pc.replace_substring_regex(cells.fill_null(""), r'^\s*"(.*)"\s*$', r"\1"))


def _parse_ragged_rows(
    file: File, ragged: list[str], layout: Layout
) -> tuple[list[list[str]], list[Problem]]:
    """Parse the rows that lack trailing cells or add empty ones. Return a problem for each longer row."""
    rows, problems = [], []
    for line in ragged:
        if len(line) > csv.field_size_limit() or (line.count('"') % 2 and "\n" in line):
            raise InputError(
                f"In {file}, a quote in the row {line[:60]!r} is never closed. Close or remove it."
            )
        row = next(csv.reader([line], delimiter=layout.delimiter, skipinitialspace=True), [])
        if any(cell.strip() for cell in row[layout.column_count :]):
            problems.append(create_row_problem(file, row, f"has more than {layout.column_count} cells"))
        elif not line.lstrip().startswith("#"):
            rows.append(row)
    return rows, problems


def create_row_problem(file: File, cells: Iterable[str], reason: str) -> Problem:
    return Problem(file.key, "unreadable_row", "skipped", f"the row {','.join(cells)[:100]!r} {reason}")
