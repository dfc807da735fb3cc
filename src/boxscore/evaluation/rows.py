"""Build rows of `predictions` from a model's detections and the ground truth."""

from collections.abc import Sequence
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.schemas import DETECTIONS, MISTAKES, PREDICTIONS
from boxscore.core.boxes import CORNERS, Detections
from boxscore.core.thresholds import Thresholds
from boxscore.evaluation.columns import GroundTruth, Predictions, Vocabulary, take_or_default
from boxscore.evaluation.error_types import classify_detections
from boxscore.evaluation.matching import compute_localization, find_overlaps
from boxscore.evaluation.thresholds import get_detection_thresholds

_OUTCOMES = Vocabulary([*MISTAKES, "true_positive"])


def build_prediction_rows(
    images: pa.Table,
    detections: Detections,
    *,
    model: str,
    model_id: str,
    classes: Sequence[str],
    threshold: float | Thresholds,
) -> pa.Table:
    """Return one model's rows for `images`, from padded `detections` in image pixels."""
    predictions = Predictions.from_detections(detections)
    return build_rows_from_predictions(
        images, predictions, Vocabulary(classes), model=model, model_id=model_id, threshold=threshold
    )


def build_rows_from_predictions(
    images: pa.Table,
    predictions: Predictions,
    vocabulary: Vocabulary,
    *,
    model: str,
    model_id: str,
    threshold: float | Thresholds,
) -> pa.Table:
    """Return one model's rows from columnar `predictions`. Columns that `images` lacks are null."""
    input_columns = {name: images[name] for name in images.column_names}
    thresholds = threshold if isinstance(threshold, Thresholds) else Thresholds(threshold)
    constants = {
        "model": model,
        "model_id": model_id,
        "threshold": thresholds.common,
        "class_thresholds": sorted(thresholds.by_class.items()) or None,
        "scored_at": datetime.now(UTC),
    }
    for name, value in constants.items():
        input_columns[name] = pa.repeat(pa.scalar(value, PREDICTIONS.field(name).type), len(images))
    return _add_derived_columns(input_columns, predictions, vocabulary)


def recompute_matches(rows: pa.Table) -> pa.Table:
    """Recompute the columns that derive from `detections`, `objects` and the thresholds."""
    vocabulary = Vocabulary()
    predictions = Predictions.from_arrow(rows["detections"], vocabulary)
    return _add_derived_columns({name: rows[name] for name in rows.column_names}, predictions, vocabulary)


def _add_derived_columns(
    input_columns: dict[str, pa.ChunkedArray], predictions: Predictions, vocabulary: Vocabulary
) -> pa.Table:
    row_count = len(input_columns["image"])
    objects = GroundTruth.from_arrow(input_columns["objects"], vocabulary)
    is_above_threshold = predictions.score >= get_detection_thresholds(input_columns, predictions, vocabulary)
    thresholded, valid_objects = predictions[is_above_threshold], objects.drop_ignored()
    localization = compute_localization(thresholded, valid_objects, row_count)
    labelled = input_columns["objects"].is_valid().to_numpy(zero_copy_only=False)
    # A labelled image that failed before its labels were read counts as a miss.
    has_unread_labels = (
        ~labelled
        & _is_equal(input_columns["status"], "error")
        & ~_is_equal(input_columns["split"], "unlabelled")
    )
    best_iou = np.where(
        labelled[predictions.image],
        find_overlaps(predictions, valid_objects).find_best_targets(len(predictions))[1],
        np.nan,
    )
    outcome, has_outcome = np.full(len(predictions), -1), is_above_threshold & labelled[predictions.image]
    if has_outcome.any():
        outcome[has_outcome] = classify_detections(predictions[has_outcome], objects)
    columns = input_columns | {
        "count": pa.array(np.bincount(thresholded.image, minlength=row_count)),
        "score": _convert_nan_to_null(take_or_default(thresholded.score, localization.top_index, np.nan)),
        **_build_box_columns("", thresholded, localization.top_index, vocabulary),
        **_build_box_columns("true_", valid_objects, localization.object_index, vocabulary),
        "iou": _convert_nan_to_null(np.where(has_unread_labels, 0, localization.iou)),
        "correct": _convert_nan_to_null(np.where(has_unread_labels, 0, localization.correct)).cast(
            pa.bool_()
        ),
        "detections": _build_detection_lists(predictions, best_iou, outcome, vocabulary, row_count),
    }
    return pa.table(
        [columns.get(field.name, pa.nulls(row_count, field.type)) for field in PREDICTIONS],
        schema=PREDICTIONS,
    )


def _build_box_columns(
    prefix: str, boxes: Predictions | GroundTruth, index: np.ndarray, vocabulary: Vocabulary
) -> dict[str, pa.Array]:
    corners = zip(CORNERS, take_or_default(boxes.box, index, np.nan).T, strict=True)
    label = vocabulary.decode_codes(take_or_default(boxes.label, index, -1))
    return {f"{prefix}label": label} | {
        prefix + name: _convert_nan_to_null(values) for name, values in corners
    }


def _build_detection_lists(
    predictions: Predictions, iou: np.ndarray, outcome: np.ndarray, vocabulary: Vocabulary, row_count: int
) -> pa.Array:
    values = {
        "label": vocabulary.decode_codes(predictions.label),
        "score": predictions.score,
        **dict(zip(CORNERS, predictions.box.T, strict=True)),
        "iou": _convert_nan_to_null(iou),
        "outcome": _OUTCOMES.decode_codes(outcome),
    }
    fields = list(DETECTIONS.value_type)
    structs = pa.StructArray.from_arrays([values[field.name] for field in fields], fields=fields)
    offsets = np.searchsorted(predictions.image, np.arange(row_count + 1)).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, structs)


def _convert_nan_to_null(values: np.ndarray) -> pa.Array:
    return pa.array(values, mask=np.isnan(values))


def _is_equal(column: pa.ChunkedArray, value: str) -> np.ndarray:
    return pc.equal(column.cast(pa.string()), value).fill_null(False).to_numpy(zero_copy_only=False)
