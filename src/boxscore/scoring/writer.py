"""The driver's maintenance of the `predictions`, `manifest` and per-image problem tables."""

from collections.abc import Sequence
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.execution import SUCCESS_FILE
from boxscore.artifacts.file_allocator import FileAllocator
from boxscore.artifacts.keyed_table import KeyedTable, iter_file_groups
from boxscore.artifacts.lease import LeaseToken
from boxscore.artifacts.schemas import MANIFEST, PROBLEMS
from boxscore.artifacts.table_index import TableIndex
from boxscore.core.arrow import with_column
from boxscore.scoring.migration import upgrade_predictions
from boxscore.scoring.stages import is_problem_of_model
from boxscore.scoring.tables import (
    MANIFEST_FILE,
    PROBLEM_LIST,
    find_scored_models,
    get_manifest_table,
    get_predictions_table,
    get_problems_table,
    rewrite_files,
)
from boxscore.storage import Directory


def open_predictions(
    output_directory: Directory, model_id: str, lease: LeaseToken | None = None
) -> TableIndex:
    """Open the rows of `model_id` for writing in this process. This migrates files of an older format."""
    upgrade_predictions(output_directory)
    return TableIndex(get_predictions_table(output_directory, model_id, lease))


def delete_model_problems(output_directory: Directory, model_names: Sequence[str]) -> None:
    """Delete the stored problems that the models `model_names` reported."""
    if model_names:
        table = get_problems_table(output_directory)
        rewrite_files(table, table.list_file_indices(), partial(_remove_problems, model_names))


def load_stored_problems(output_directory: Directory) -> pa.Table:
    """Return the problems that the last read of each image recorded, as `PROBLEMS`."""
    if not (by_image := _read_problem_columns(output_directory, "problems")):
        return PROBLEMS.empty_table()
    problems = pc.list_flatten(by_image["problems"])
    return pa.Table.from_struct_array(problems).cast(PROBLEMS) if len(problems) else PROBLEMS.empty_table()


def load_failed_images(output_directory: Directory, execution_id: str) -> pa.Table:
    """Return the `image` and `problems` of those that failed in `execution_id`, and in no later read."""
    by_image = _read_problem_columns(output_directory, "problems", "failed_in")
    return by_image.filter(pc.field("failed_in") == execution_id).drop_columns("failed_in")


def update_uris(output_directory: Directory, root: Directory) -> None:
    """Point `uri` at `root` in the manifest and in every model's rows, after the data has moved there."""
    output_directory.remove_key(SUCCESS_FILE)  # an interruption leaves a mix of both locations
    upgrade_predictions(output_directory)
    tables = [get_predictions_table(output_directory, name) for name in find_scored_models(output_directory)]
    for table in (get_manifest_table(output_directory), *tables):
        rewrite_files(table, table.list_file_indices(), partial(_replace_uris, root))


def restore_manifest(manifest: FileAllocator, predictions: KeyedTable, lost_rows: pa.Table) -> None:
    """Copy `lost_rows`, which has `image`, `file` and `MANIFEST_FILE`, from `predictions` to `manifest`."""
    for file_index, images in iter_file_groups(lost_rows, "file"):
        rows = predictions.read_rows(file_index, MANIFEST.names)
        rows = rows.take(pc.index_in(images["image"], rows["image"]))
        rows = manifest.assign_files(rows.append_column(MANIFEST_FILE, images[MANIFEST_FILE]), MANIFEST_FILE)
        for manifest_index, file_rows in iter_file_groups(rows, MANIFEST_FILE):
            manifest.table.upsert_rows(manifest_index, file_rows)


def _read_problem_columns(output_directory: Directory, *names: str) -> pa.Table:
    table, columns = get_problems_table(output_directory), ["image", *names]
    parts = [table.read_rows(file_index, columns) for file_index in table.list_file_indices()]
    return pa.concat_tables([table.schema.empty_table().select(columns), *parts])


def _remove_problems(model_names: Sequence[str], rows: pa.Table) -> pa.Table:
    problem_lists = [
        [problem for problem in problems if not is_problem_of_model(problem, model_names)]
        for problems in rows["problems"].to_pylist()
    ]
    return with_column(rows, "problems", pa.array(problem_lists, PROBLEM_LIST))


def _replace_uris(root: Directory, rows: pa.Table) -> pa.Table:
    return with_column(rows, "uri", root.get_uris(rows["image"]))
