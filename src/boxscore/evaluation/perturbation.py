"""The accuracy that a model loses through small numerical errors, such as those of quantization.

On a few hundred images, the measured loss is mostly sampling noise: a box that moves slightly is about as
likely to approach its object as to leave it. The loss is therefore predicted from how far the boxes move,
which needs no labels and has little noise. The labels overrule a prediction that they contradict.
"""

import math
from typing import NamedTuple

import numpy as np

from boxscore.evaluation.bootstrap import Bootstrap, Interval, Mean
from boxscore.evaluation.columns import GroundTruth, Predictions, take_or_default
from boxscore.evaluation.match_results import match_batch
from boxscore.evaluation.matching import find_overlaps
from boxscore.evaluation.metrics.map import compute_map

_MIN_MATCH_IOU = 0.5
_MAP_LOSS_PER_IOU = 2  # mAP averages over IoU thresholds that span 0.5


class Agreement(NamedTuple):
    """Means over the detections of both versions of a model, each paired with the other's closest one."""

    iou: float
    score_error: float


class AccuracyLoss(NamedTuple):
    mean_iou: float
    map: float


def measure_agreement(reference: Predictions, perturbed: Predictions, thresholds: np.ndarray) -> Agreement:
    """Compare the detections at or above `thresholds` (classes,) with the other's of the same class."""
    ious, score_errors = [], []
    for source, target in ((reference, perturbed), (perturbed, reference)):
        counted = source[source.score >= thresholds[source.label]]
        indices, iou = find_overlaps(counted, target, by_class=True).find_best_targets(len(counted))
        ious.append(iou)
        score_errors.append(np.abs(counted.score - take_or_default(target.score, indices, 0)))
    if not sum(map(len, ious)):
        return Agreement(0.0, 0.0)
    return Agreement(float(np.concatenate(ious).mean()), float(np.concatenate(score_errors).mean()))


def estimate_accuracy_loss(
    reference: Predictions,
    perturbed: Predictions,
    objects: GroundTruth,
    image_count: int,
    thresholds: np.ndarray,
    agreement: Agreement,
) -> AccuracyLoss:
    """Predict the losses from `agreement`, and clip them to the paired 95% intervals of the measured ones."""
    bootstrap = Bootstrap(image_count)
    before, after = (
        match_batch(predictions, objects, thresholds[predictions.label], image_count).to_match_results()
        for predictions in (reference, perturbed)
    )
    measured_iou_loss = Mean(before.images.iou - after.images.iou)
    measured_map_loss = compute_map(before, bootstrap).coco - compute_map(after, bootstrap).coco

    iou_loss = _predict_iou_loss(
        reference[reference.score >= thresholds[reference.label]], objects, agreement
    )
    map_loss = _MAP_LOSS_PER_IOU * iou_loss * (before.curves.compute_coco_metrics()["map50"] or 0)
    return AccuracyLoss(
        _clip_to_interval(iou_loss, measured_iou_loss.compute_interval(bootstrap, minimum=-1)),
        _clip_to_interval(map_loss, measured_map_loss.compute_interval(bootstrap, minimum=-1)),
    )


def _predict_iou_loss(detections: Predictions, objects: GroundTruth, agreement: Agreement) -> float:
    """Return the IoU loss if the perturbation is independent of the model's error, so their squares add."""
    overlaps = find_overlaps(detections, objects.drop_ignored(), by_class=True, min_iou=_MIN_MATCH_IOU)
    _, ious = overlaps.find_best_targets(len(detections))
    model_error = float(1 - ious[ious > 0].mean()) if ious.any() else 1 - _MIN_MATCH_IOU
    return math.hypot(model_error, 1 - agreement.iou) - model_error


def _clip_to_interval(value: float, interval: Interval) -> float:
    if interval.low is None or interval.high is None:
        return max(value, interval.value or 0.0)
    return float(np.clip(value, interval.low, interval.high))
