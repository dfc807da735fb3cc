"""The thresholds of an execution, and their application to stored rows."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from boxscore.artifacts.model_cards import StoredModel
from boxscore.artifacts.schemas import PREDICTIONS
from boxscore.artifacts.tables import conform_table
from boxscore.core.arrow import with_column
from boxscore.core.thresholds import Thresholds
from boxscore.errors import InputError
from boxscore.evaluation.rows import recompute_matches
from boxscore.inference.detection import MIN_CROWDED_COUNT
from boxscore.settings.score import MinScores, parse_min_scores

THRESHOLD_COLUMNS = ("threshold", "class_thresholds")
_MAP_ENTRIES = pa.list_(pa.struct([pa.field("key", pa.string(), nullable=False), ("value", pa.float64())]))


def get_thresholds(model: StoredModel, min_score: MinScores) -> Thresholds:
    """Return the thresholds of `model`, overridden by `--min-score`."""
    common, by_class = parse_min_scores(min_score)
    own_classes = {name: score for name, score in by_class.items() if name in model.card.classes}
    return model.card.thresholds.override(common).override(own_classes)


def validate_threshold_classes(models: Sequence[StoredModel], min_score: MinScores) -> None:
    """Raise `InputError` if `--min-score` names a class that none of `models` has."""
    classes = list(dict.fromkeys(name for model in models for name in model.card.classes))
    for name in parse_min_scores(min_score)[1]:
        if name not in classes:
            raise InputError(
                f"--min-score names the class {name!r}, which no selected model has. "
                f"The classes are: {', '.join(classes)}."
            )


def has_thresholds(file: pq.ParquetFile, thresholds: Thresholds) -> bool:
    """Return whether the rows of `file` were counted at `thresholds`.

    Decoding `class_thresholds` takes time for each class of each row, so only the first row's is compared.
    Rows are appended after the file has the current thresholds, so outdated rows are always the first.
    """
    names = [name for name in THRESHOLD_COLUMNS if name in file.schema_arrow.names]
    if not file.metadata.num_rows:
        return True
    first_row = pa.table(next(file.iter_batches(1, columns=names, use_threads=False)))
    expected = pa.table(_build_columns(thresholds, 1))
    common = pc.unique(file.read(["threshold"], use_threads=False)[0])
    return conform_table(first_row, expected.schema).equals(expected) and len(common) == 1


def apply_thresholds(thresholds: Thresholds, rows: pa.Table) -> pa.Table:
    """Recount `rows` at `thresholds`. Set `retry` where a decrease can need unstored detections."""
    stored_lowest = rows["threshold"].to_numpy().copy()
    class_thresholds = rows["class_thresholds"].cast(_MAP_ENTRIES)
    np.minimum.at(
        stored_lowest,
        pc.list_parent_indices(class_thresholds).to_numpy(),
        pc.struct_field(pc.list_flatten(class_thresholds), "value").to_numpy(),
    )
    scores = pc.struct_field(pc.list_flatten(rows["detections"]), "score").to_numpy()
    row_indices = pc.list_parent_indices(rows["detections"]).to_numpy()[scores >= thresholds.lowest]
    is_crowded = np.bincount(row_indices, minlength=len(rows)) > MIN_CROWDED_COUNT
    may_be_truncated = pa.array(is_crowded & (stored_lowest > thresholds.lowest))
    rows = with_column(rows, "retry", pc.or_(rows["retry"], may_be_truncated))
    for name, values in _build_columns(thresholds, len(rows)).items():
        rows = with_column(rows, name, values)
    return recompute_matches(rows)


def _build_columns(thresholds: Thresholds, row_count: int) -> dict[str, pa.Array]:
    values = thresholds.common, sorted(thresholds.by_class.items()) or None
    return {
        name: pa.repeat(pa.scalar(value, PREDICTIONS.field(name).type), row_count)
        for name, value in zip(THRESHOLD_COLUMNS, values, strict=True)
    }
