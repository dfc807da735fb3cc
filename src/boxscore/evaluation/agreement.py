"""Measure how well detections agree with the ground truth, to diagnose misinterpreted results."""

import numpy as np

from boxscore.evaluation.columns import GroundTruth, Predictions, compute_group_ranks
from boxscore.evaluation.matching import find_overlaps


def select_top_detections(predictions: Predictions, objects: GroundTruth, image_count: int) -> Predictions:
    """Keep as many of each image's highest-scoring detections as it has objects."""
    ordered = predictions[np.argsort(-predictions.score, kind="stable")]
    object_counts = np.bincount(objects.image, minlength=image_count)
    return ordered[compute_group_ranks(ordered.image) < object_counts[ordered.image]]


def compute_agreement(predictions: Predictions, objects: GroundTruth, *, by_class: bool = True) -> float:
    """Return the number of `predictions` that overlap an object, averaged over IoU thresholds from 0.5."""
    if not len(predictions):
        return 0.0
    _, iou = find_overlaps(predictions, objects, by_class=by_class).find_best_targets(len(predictions))
    return float((iou[:, None] >= np.linspace(0.5, 0.95, 10)).mean(axis=1).sum())


def estimate_frame_size(predictions: Predictions, objects: GroundTruth, sizes_wh: np.ndarray) -> np.ndarray:
    """Return the image size (2,) in which `predictions` would have the mean position of `objects`.

    `sizes_wh` (N, 2) are the sizes of the images. At least one of them must have a prediction and an object.
    """
    images = np.intersect1d(predictions.image, objects.image)

    def compute_mean_corners(boxes: Predictions | GroundTruth) -> np.ndarray:
        sums = np.zeros((len(sizes_wh), 2))
        np.add.at(sums, boxes.image, boxes.box[:, 2:])
        return sums[images] / np.bincount(boxes.image)[images, None]

    ratios = compute_mean_corners(predictions) / compute_mean_corners(objects).clip(min=1e-6)
    return np.median(ratios * sizes_wh[images], axis=0)
