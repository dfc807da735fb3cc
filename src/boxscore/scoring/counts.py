"""An execution's counts of new, changed and failed images.

`sum(runs.new)` stays exact if the process is killed between writing rows and recording their count.
During a scoring pass, that sum and the row count of the pass's last model grow together. Their
difference is stored before the pass, so that the next execution can compute the unrecorded rows.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.execution import ROW_COUNT_KEY, RUNS_KEY, Execution, ImageCounts
from boxscore.artifacts.tables import from_parquet
from boxscore.datasets.failures import OUT_OF_MEMORY, READ_FAILED, UNAVAILABLE
from boxscore.scoring.tables import get_predictions_table
from boxscore.scoring.writer import load_failed_images
from boxscore.storage import Directory

_TRANSIENT_KINDS = (OUT_OF_MEMORY, READ_FAILED, UNAVAILABLE)


def count_execution_images(execution: Execution) -> ImageCounts:
    """Return the counts of all attempts of `execution`. An image that several attempts read counts once."""
    new, changed, unchanged, failed = execution.new, execution.changed, execution.unchanged, execution.failed
    if not (failed or execution.earlier_attempts):
        return ImageCounts(new, changed, failed, processed=new + changed + unchanged)
    failures = load_failed_images(execution.output_directory, execution.execution_id)
    if execution.earlier_attempts:
        new += sum(attempt["new"] for attempt in execution.earlier_attempts)
        unchanged += sum(attempt["unchanged"] for attempt in execution.earlier_attempts)
        changed = max(_count_scored_or_failed(execution, failures.select(["image"])) - new, 0)
        failed = len(failures)
    problem_lists = failures["problems"]
    kinds = pc.struct_field(pc.list_flatten(problem_lists), "kind")
    is_transient = pc.is_in(kinds, pa.array(_TRANSIENT_KINDS))
    transient = pc.count_distinct(pc.list_parent_indices(problem_lists).filter(is_transient)).as_py()
    return ImageCounts(new, changed, failed, processed=new + changed + unchanged, transient=transient)


def _count_scored_or_failed(execution: Execution, failed_images: pa.Table) -> int:
    from boxscore.artifacts import sql

    with sql.connect_sandboxed(execution.output_directory, {}, execution.execution_id) as database:
        database.register("failed_images", failed_images)
        query = "SELECT count(*) FROM (SELECT image FROM new_predictions UNION FROM failed_images)"
        return database.sql(query).fetchall()[0][0]


@contextmanager
def track_new_rows(execution: Execution, model_id: str, row_count: int) -> Iterator[None]:
    """Store the baseline for a pass whose last model has `row_count` rows. An exception leaves it stored."""
    output_directory = execution.output_directory
    baseline = {"model_id": model_id, "offset": _sum_new_counts(output_directory) - row_count}
    output_directory.write(ROW_COUNT_KEY, json.dumps(baseline).encode())
    yield
    execution.record_status("unfinished")
    output_directory.remove_key(ROW_COUNT_KEY)


def count_unrecorded_rows(execution: Execution, row_counts: Mapping[str, int]) -> None:
    """Add to `execution.new` the rows that a killed execution wrote and did not count.

    `row_counts` has the number of stored rows of the models that `execution` scores, by model id.
    """
    try:
        baseline = json.loads(execution.output_directory.read(ROW_COUNT_KEY))
    except (FileNotFoundError, json.JSONDecodeError):
        return
    if (row_count := row_counts.get(baseline["model_id"])) is None:
        table = get_predictions_table(execution.output_directory, baseline["model_id"])
        row_count = sum(len(table.read_rows(index, ["model_id"])) for index in table.list_file_indices())
    execution.record_status("unfinished")  # an earlier attempt of this execution may have unrecorded counts
    execution.new += max(baseline["offset"] + row_count - _sum_new_counts(execution.output_directory), 0)
    execution.record_status("unfinished")
    execution.output_directory.remove_key(ROW_COUNT_KEY)


def _sum_new_counts(output_directory: Directory) -> int:
    runs = from_parquet(output_directory.read(RUNS_KEY), output_directory.get_uri(RUNS_KEY), ["new"])
    return pc.sum(runs["new"], min_count=0).as_py()
