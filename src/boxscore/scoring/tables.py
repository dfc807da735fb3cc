"""The tables that scoring keeps per image, and the updates that rewrite their files without any image."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from boxscore.artifacts.execution import PROBLEMS_BY_IMAGE_TABLE
from boxscore.artifacts.keyed_table import KeyedTable
from boxscore.artifacts.lease import LeaseToken
from boxscore.artifacts.schemas import MANIFEST, PREDICTIONS, PROBLEMS, create_versioned_schema
from boxscore.artifacts.tables import get_predictions_table_name, list_table_files
from boxscore.core.arrow import iter_slices
from boxscore.runtime.executors import RowStream, StageConfig, run_stage, select_executor
from boxscore.runtime.worker_process import Stage
from boxscore.storage import Directory

PROBLEM_LIST = pa.list_(pa.struct(PROBLEMS))
PROBLEMS_BY_IMAGE = create_versioned_schema(
    image=pa.string(),
    problems=PROBLEM_LIST,
    failed_in=pa.string(),  # the `execution_id` that counted the image as failed
)
MANIFEST_FILE, PROBLEMS_FILE, HAS_PROBLEMS = "file manifest", "file problems", "has_problems"
"""Columns of pending entries: their file in each table, and whether they have stored problems."""
EARLIER_MODEL_ID, EARLIER_FILE = "earlier_model_id", "earlier_file"
"""Optional columns of pending entries: the row of a replaced model that is valid if the bytes are equal."""
_SECONDS_PER_FILE = 0.3
_MIN_SECONDS_FOR_CLUSTER = 60


def get_file_column(model_id: str) -> str:
    """Return the name of the column of pending entries that has their file in the table of `model_id`."""
    return f"file {model_id}"


def get_predictions_table(
    output_directory: Directory, model_id: str, lease: LeaseToken | None = None
) -> KeyedTable:
    return KeyedTable(output_directory, get_predictions_table_name(model_id), PREDICTIONS, lease)


def get_manifest_table(output_directory: Directory, lease: LeaseToken | None = None) -> KeyedTable:
    return KeyedTable(output_directory, "manifest", MANIFEST, lease)


def get_problems_table(output_directory: Directory, lease: LeaseToken | None = None) -> KeyedTable:
    """Return the sparse table of problems. A new row takes the file index of its image's prediction."""
    return KeyedTable(
        output_directory, PROBLEMS_BY_IMAGE_TABLE, PROBLEMS_BY_IMAGE, lease, requires_reservation=False
    )


def find_scored_models(output_directory: Directory) -> list[str]:
    """Return the id of each model that has files in `output_directory`."""
    return sorted({key.split("/")[1] for key in list_table_files(output_directory, "predictions")})


def has_atomic_writes(output_directory: Directory) -> bool:
    """Return whether workers may write concurrently. Other fsspec filesystems only emulate a condition."""
    return output_directory.is_local or output_directory.is_bucket


def run_update(
    stage: Stage, rows: RowStream, config: StageConfig, output_directory: Directory, *input_urls: str
) -> Iterator[pa.Table]:
    """Run `stage`, which reads `input_urls` and writes `output_directory`. Only a long one uses a cluster."""
    if not has_atomic_writes(output_directory):
        return (stage(batch) for table in rows.tables for batch in iter_slices(table, config.batch_rows))
    is_local = output_directory.is_local or rows.row_count * config.seconds_per_row < _MIN_SECONDS_FOR_CLUSTER
    select_executor(local_only=is_local).validate_paths(*input_urls)
    return run_stage(stage, rows, config, local_only=is_local)


def rewrite_files(
    table: KeyedTable, file_indices: Sequence[int], transform: Callable[[pa.Table], pa.Table]
) -> None:
    """Replace the rows of each of `file_indices` with the picklable `transform`, in parallel."""
    config = StageConfig(name="Rewrite", batch_rows=1, seconds_per_row=_SECONDS_PER_FILE)
    files = RowStream([pa.table({"file": pa.array(file_indices, pa.int32())})], len(file_indices))
    for _ in run_update(_RewriteStage(table, transform), files, config, table.directory):
        pass


@dataclass
class _RewriteStage:
    table: KeyedTable
    transform: Callable[[pa.Table], pa.Table]

    def __call__(self, files: pa.Table) -> pa.Table:
        for file_index in files["file"].to_pylist():
            self.table.update_file(file_index, lambda rows: self.transform(rows) if rows else rows)
        return files
