"""The `checks` table, which has the latest check results of every execution."""

from collections.abc import Sequence
from dataclasses import asdict, fields
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.results import CheckResult
from boxscore.artifacts.schemas import CHECKS
from boxscore.artifacts.tables import read_table, write_table
from boxscore.storage import Directory


def store_checks(output_directory: Directory, execution_id: str, results: Sequence[CheckResult]) -> None:
    """Append `results`, which replace those of an earlier attempt of `execution_id`."""
    columns = {"execution_id": execution_id, "checked_at": datetime.now(UTC)}
    rows = pa.Table.from_pylist([columns | asdict(result) for result in results], CHECKS)
    other_rows = _read_rows(output_directory).filter(pc.field("execution_id") != execution_id)
    write_table(output_directory, "checks", pa.concat_tables([other_rows, rows]))


def load_checks(output_directory: Directory, execution_id: str) -> list[CheckResult]:
    """Return the results of `execution_id`."""
    return _select_results(_read_rows(output_directory), execution_id)


def load_last_checks(output_directory: Directory) -> list[CheckResult]:
    """Return the results of the last execution that ran its checks."""
    rows = _read_rows(output_directory)
    return _select_results(rows, rows["execution_id"][-1].as_py()) if rows else []


def _read_rows(output_directory: Directory) -> pa.Table:
    return read_table(output_directory, "checks") or CHECKS.empty_table()


def _select_results(rows: pa.Table, execution_id: str) -> list[CheckResult]:
    rows = rows.filter(pc.field("execution_id") == execution_id)
    return [
        CheckResult(**row) for row in rows.select([item.name for item in fields(CheckResult)]).to_pylist()
    ]
