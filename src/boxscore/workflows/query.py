"""`boxscore query`: run SQL on the tables of one or more output directories."""

import csv
import glob
import io
import json
import math
import os
import re
from dataclasses import dataclass
from decimal import Decimal
from fnmatch import fnmatchcase
from typing import Any

import pyarrow as pa

from boxscore.artifacts.sql import has_results, require_results, run_query
from boxscore.core.terminal import format_table
from boxscore.errors import InputError
from boxscore.settings.results import QuerySettings
from boxscore.storage import Directory

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True)
class QueryResult:
    table: pa.Table
    format: str = "table"

    def __str__(self) -> str:
        return {"table": _format_as_table, "csv": _format_as_csv, "json": _format_as_json}[self.format](
            self.table
        )


def query(settings: QuerySettings) -> QueryResult:
    outputs = {run: directory for location in settings.results for run, directory in _find_outputs(location)}
    # A directory that is given twice, under any name, is read once.
    outputs = dict({directory.url: (run, directory) for run, directory in outputs.items()}.values())
    # A shell's glob may match only one directory, so a query that names `run` always gets that column.
    has_run = [*outputs] != [settings.results[0].rstrip("/")] or re.search(r"(?i)\brun\b", settings.sql)
    table = run_query(outputs if has_run else next(iter(outputs.values())), settings.sql, settings.slice)
    return QueryResult(table, settings.format)


def _find_outputs(location: str) -> list[tuple[str, Directory]]:
    """Return the name and the directory of `location`, or of each output that it matches as a glob."""
    location, directory = location.rstrip("/") or "/", Directory(location, validate_access=False)
    if not glob.has_magic(location) or (directory.is_local and os.path.isdir(directory.url)):
        require_results(directory := Directory(location))
        return [(location, directory)]
    matches = glob.glob(os.path.expanduser(location)) if directory.is_local else _match_prefixes(location)
    outputs = [(match, Directory(match)) for match in sorted(matches)]
    if not (outputs := [(match, output) for match, output in outputs if has_results(output)]):
        raise InputError(
            f"The pattern {location!r} matches no directory with boxscore results. "
            "It must match the --out directories of train, score, evaluate or inspect."
        )
    return outputs


def _match_prefixes(pattern: str) -> set[str]:
    """Return the URL of each remote directory that equals or matches `pattern`."""
    parts = pattern.split("/")
    start = next(index for index, part in enumerate(parts) if glob.has_magic(part))
    if start <= 2:
        raise InputError(f"The pattern {pattern!r} has a wildcard in its bucket name. Name one bucket.")
    root, patterns = Directory("/".join(parts[:start])), parts[start:]
    prefixes = {tuple(key.split("/")[:-1][: len(patterns)]) for key, *_ in root.iter_files()}
    if tuple(patterns) in prefixes:
        return {pattern}
    return {
        root.get_uri("/".join(prefix))
        for prefix in prefixes
        if len(prefix) == len(patterns) and all(map(fnmatchcase, prefix, patterns))
    }


def _format_as_table(table: pa.Table) -> str:
    rows = [
        [f"{value:.6g}" if isinstance(value, float) else _format_value(value) for value in row]
        for row in _get_rows(table)
    ]
    numeric_predicates = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal
    right_aligned = [
        index
        for index, data_type in enumerate(table.schema.types)
        if any(predicate(data_type) for predicate in numeric_predicates)
    ]
    return format_table([table.column_names, *rows], right_aligned)


def _format_as_csv(table: pa.Table) -> str:
    def format_cell(value: Any) -> str:
        # A spreadsheet would run such text as a formula; the apostrophe keeps it text.
        return (
            f"'{value}"
            if isinstance(value, str) and value.startswith(_FORMULA_PREFIXES)
            else _format_value(value)
        )

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        map(format_cell, row) for row in [table.column_names, *_get_rows(table)]
    )
    return text.getvalue().removesuffix("\n")


def _format_as_json(table: pa.Table) -> str:
    # SQL allows two columns of one name, as in a self-join; a JSON object would lose one.
    names = table.column_names
    keys = [
        f"{name}_{names[:index].count(name)}" if name in names[:index] else name
        for index, name in enumerate(names)
    ]
    return (
        "["
        + ",\n ".join(_serialize_json(dict(zip(keys, row, strict=True))) for row in _get_rows(table))
        + "]"
    )


def _get_rows(table: pa.Table) -> list[tuple]:
    return list(zip(*(column.to_pylist() for column in table.columns), strict=True))


def _format_value(value: Any) -> str:
    if value is None:
        return ""
    return _serialize_json(value) if isinstance(value, list | dict | bool) else str(value)


def _serialize_json(value: Any) -> str:
    return json.dumps(_convert_to_json_types(value), ensure_ascii=False, default=str)


def _convert_to_json_types(value: Any) -> Any:
    """Convert decimals (such as SQL sums) to numbers, and NaN and infinity to None, for JSON."""
    match value:
        case dict():
            return {key: _convert_to_json_types(item) for key, item in value.items()}
        case list():
            return [_convert_to_json_types(item) for item in value]
        case Decimal():
            return int(value) if value == int(value) else float(value)
        case float() if not math.isfinite(value):
            return None
    return value
