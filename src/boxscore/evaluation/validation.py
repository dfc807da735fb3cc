"""Compute validation metrics from detections in memory, and select the score thresholds."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from boxscore.core.boxes import Detections
from boxscore.core.thresholds import Thresholds
from boxscore.evaluation.coco import (
    build_class_rankings,
    compute_curves,
    compute_nanmean,
    match_predictions,
)
from boxscore.evaluation.columns import GroundTruth, Predictions, Vocabulary
from boxscore.evaluation.matching import compute_localization
from boxscore.evaluation.thresholds import select_thresholds


@dataclass(frozen=True)
class ValidationMetrics:
    """Metrics are 0 without objects. `mean_iou` and `accuracy` are measured at `thresholds`."""

    map: float
    map50: float
    mean_iou: float
    accuracy: float
    thresholds: Thresholds


def compute_validation_metrics(
    objects: pa.Array, detections: Detections, classes: Sequence[str]
) -> ValidationMetrics:
    vocabulary = Vocabulary(classes)
    ground_truth = GroundTruth.from_arrow(objects, vocabulary)
    valid_objects, predictions = ground_truth.drop_ignored(), Predictions.from_detections(detections)
    prediction_matches, ground_truth_matches = match_predictions(predictions, ground_truth)
    metrics = compute_curves(
        build_class_rankings(prediction_matches, ground_truth_matches)
    ).compute_coco_metrics()
    thresholds = select_thresholds([(prediction_matches, ground_truth_matches)], vocabulary)
    is_above_threshold = predictions.score >= thresholds.to_array(classes)[predictions.label]
    localization = compute_localization(predictions[is_above_threshold], valid_objects, len(objects))
    values = (
        metrics["map"],
        metrics["map50"],
        compute_nanmean(localization.iou),
        compute_nanmean(localization.correct),
    )
    mean_ap, mean_ap50, mean_iou, accuracy = (value or 0.0 for value in values)
    return ValidationMetrics(mean_ap, mean_ap50, mean_iou, accuracy, thresholds)
