"""The conditions for a successful execution: the error rate, and the pipeline's SQL checks."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from boxscore.artifacts.checks import load_checks, load_last_checks, store_checks
from boxscore.artifacts.execution import Execution, ImageCounts
from boxscore.artifacts.results import CheckResult
from boxscore.artifacts.slices import load_slices
from boxscore.core.progress import log_message, truncate_lines
from boxscore.errors import BoxscoreError, CheckFailedError, InputError
from boxscore.settings.ranking import ERROR_RATE_CHECK, Check, OutputSettings
from boxscore.storage import Directory

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_MAX_EXAMPLE_ROWS = 3
_BATCH_ROWS = 2048


def validate_checks(
    checks: Mapping[str, Check], output_directory: Directory, slice_arguments: list[str]
) -> None:
    """Raise `InputError` for an invalid slice, or for a check that is not one `SELECT` over the tables."""
    slices = load_slices(output_directory, slice_arguments)
    if not checks:
        return
    import duckdb

    from boxscore.artifacts import sql

    with sql.connect_sandboxed(None, slices) as database:
        for name, check in checks.items():
            try:
                if not sql.is_single_select(database, check.sql):
                    raise InputError(
                        f"The check '{name}' is not a single SELECT statement: {check.sql.strip()!r}. "
                        "Write one SELECT over the result tables that returns the offending rows."
                    )
                database.sql(check.sql)  # binds the query without running it
            except duckdb.Error as error:
                raise InputError(_describe_sql_error(name, error)) from None


def require_passed_runs(runs: Iterable[Directory], *, force: bool) -> list[CheckResult]:
    """Raise `CheckFailedError` if the last `train` into one of `runs` failed a check.

    With `force`, return those checks as warnings instead.
    """
    warnings = []
    for run in runs:
        for result in _select_failures(load_last_checks(run)):
            message = f"The training run {run} failed its checks. {result.message}"
            if not force:
                raise CheckFailedError(
                    f"{message}\nRerun train until its checks pass, or add --force to use its models anyway."
                )
            warnings.append(replace(result, name=f"{result.name} ({run})", status="warning", message=message))
    return warnings


def run_checks(execution: Execution, settings: OutputSettings, counts: ImageCounts) -> None:
    """Add the results of the checks to `execution.checks`, store them, and log the warnings."""
    execution.checks.append(_check_error_rate(execution, settings.max_error_rate, counts))
    if settings.checks:
        execution.record_status("unfinished")  # the queries see this attempt's counts
        execution.checks += _iter_sql_results(execution, settings.checks)
    execution.lease.confirm_ownership()
    store_checks(execution.output_directory, execution.execution_id, execution.checks)
    for result in execution.checks:
        if result.status == "warning":
            log_message(f"Warning: {result.message}")


def require_passed_checks(execution: Execution) -> None:
    """Raise if one of `execution.checks` failed, or could not be evaluated."""
    if not (failures := _select_failures(execution.checks)):
        return
    message = "\n".join(str(result.message) for result in failures)
    unevaluated_names = {result.name for result in failures if result.status == "error"}
    if ERROR_RATE_CHECK in unevaluated_names:  # a retry reads those images, and can pass the other checks
        raise BoxscoreError(message)
    raise (InputError if unevaluated_names else CheckFailedError)(message)


def _select_failures(results: Iterable[CheckResult]) -> list[CheckResult]:
    return [result for result in results if result.status in ("failed", "error")]


def _check_error_rate(execution: Execution, max_error_rate: float, counts: ImageCounts) -> CheckResult:
    passed = CheckResult(ERROR_RATE_CHECK, "passed", counts.failed, None, str(max_error_rate))
    if execution.earlier_attempts:
        # Images that arrive between two attempts must not dilute the failures of the first.
        for earlier in load_checks(execution.output_directory, execution.execution_id):
            if earlier == replace(passed, status="failed", message=earlier.message):
                return earlier
    if not counts.processed or counts.failed / counts.processed <= max_error_rate:
        return passed
    is_bad_data = (counts.failed - counts.transient) / counts.processed > max_error_rate
    retry_advice = "" if is_bad_data else f"Rerun the command to retry {counts.transient:,} of them. "
    message = (
        f"{counts.failed:,} of {counts.processed:,} images ({counts.failed / counts.processed:.1%}) "
        f"could not be read or scored, more than --max-error-rate {max_error_rate:g} allows. "
        f"The other images' rows are stored. {retry_advice}"
        f'For the reasons: boxscore query {execution.output_directory} "SELECT * FROM problems"'
    )
    return replace(passed, status="failed" if is_bad_data else "error", message=message)


def _iter_sql_results(execution: Execution, checks: Mapping[str, Check]) -> Iterator[CheckResult]:
    """Run `checks`, which have passed `validate_checks`."""
    import duckdb

    from boxscore.artifacts import sql

    with sql.connect_sandboxed(execution.output_directory, execution_id=execution.execution_id) as database:
        # Shadows the view, so that a check for unsuccessful executions does not match the current one.
        database.execute(
            "CREATE TEMP TABLE runs AS "
            "SELECT * REPLACE (if(started_at = ?::timestamptz, 'ok', status) AS status) FROM runs",
            [execution.started_at.isoformat()],
        )
        for name, check in checks.items():
            try:
                yield _run_sql_check(database, name, check, execution.output_directory)
            except (duckdb.Error, OSError) as error:  # Arrow reports a failed streamed query as an OSError
                is_warning, message = check.severity == "warning", _describe_sql_error(name, error)
                yield CheckResult(name, "warning" if is_warning else "error", None, message, check.sql)


def _run_sql_check(
    database: "DuckDBPyConnection", name: str, check: Check, output_directory: Directory
) -> CheckResult:
    rows: list[dict] = []
    row_count = 0
    with database.sql(check.sql).to_arrow_reader(_BATCH_ROWS) as batches:
        for batch in batches:
            rows += batch[: _MAX_EXAMPLE_ROWS - len(rows)].to_pylist()
            row_count += len(batch)
    if not row_count:
        return CheckResult(name, "passed", 0, None, check.sql)
    examples = "; ".join(", ".join(f"{key}={value}" for key, value in row.items()) for row in rows)
    message = (
        f"The check '{name}' failed on {output_directory}. It should return no rows, and gave: {examples}"
    )
    is_warning = check.severity == "warning"
    return CheckResult(
        name, "warning" if is_warning else "failed", row_count, truncate_lines(message), check.sql
    )


def _describe_sql_error(check_name: str, error: Exception) -> str:
    return (
        f"The check '{check_name}' cannot run. It must be valid SQL that reads only the result tables. "
        f"Correct it in the pipeline. {error}"
    )
