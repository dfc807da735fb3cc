"""The migration of `predictions` from format version 1, which releases up to 0.3.0 wrote."""

import pyarrow as pa

from boxscore.artifacts.schemas import FORMAT_VERSION, VERSION_KEY
from boxscore.artifacts.tables import list_table_files, open_parquet
from boxscore.core.arrow import with_column
from boxscore.core.progress import log_message
from boxscore.evaluation.rows import recompute_matches
from boxscore.scoring.tables import find_scored_models, get_predictions_table, rewrite_files
from boxscore.storage import Directory


def upgrade_predictions(output_directory: Directory) -> None:
    """Rewrite every model's files in the current format. Call it before any other write to them.

    Each file is replaced atomically and keeps its rows. The first file of a glob is replaced last, because
    readers take the schema from it. Its version therefore also shows whether the migration has finished.
    """
    if not (keys := list_table_files(output_directory, "predictions")):
        return
    with open_parquet(output_directory, keys[0]) as file:
        if int((file.schema_arrow.metadata or {}).get(VERSION_KEY, FORMAT_VERSION)) == FORMAT_VERSION:
            return
    log_message(f"Upgrading {len(keys):,} files of predictions to format version {FORMAT_VERSION}")
    model_ids = sorted(find_scored_models(output_directory), key=lambda model_id: f"{model_id}/")
    for model_id in reversed(model_ids):
        table = get_predictions_table(output_directory, model_id)
        first_index, *other_indices = table.list_file_indices()
        rewrite_files(table, other_indices, _add_outcomes)
        rewrite_files(table, [first_index], _add_outcomes)


def _add_outcomes(rows: pa.Table) -> pa.Table:
    return with_column(rows, "detections", recompute_matches(rows)["detections"])
