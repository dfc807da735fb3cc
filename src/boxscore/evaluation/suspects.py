"""Find probable label errors, where the models agree with each other but not with the ground truth."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from boxscore.core.boxes import CORNERS
from boxscore.evaluation.columns import (
    Columns,
    GroundTruth,
    Predictions,
    Vocabulary,
    find_first_indices,
    take_or_default,
)
from boxscore.evaluation.error_types import MIN_OVERLAP_IOU
from boxscore.evaluation.matching import find_overlaps

REASONS = ("other class", "other box", "missing label", "nothing there")
OTHER_CLASS, OTHER_BOX, MISSING_LABEL, NOTHING_THERE = range(len(REASONS))
ENSEMBLE_SIZE = 3  # weaker models would add noise to the agreement
_MIN_SUSPICION = 0.1
_UNDETECTED_SUSPICION = 0.25  # low, because models also miss objects that are difficult


@dataclass(frozen=True)
class Suspects(Columns):
    image: np.ndarray
    suspicion: np.ndarray
    reason: np.ndarray
    label: np.ndarray
    box: np.ndarray
    true_label: np.ndarray


def find_suspect_labels(
    ensemble: list[Predictions], objects: GroundTruth, failed: np.ndarray, vocabulary: Vocabulary
) -> pa.Table:
    """Return the most suspect label of each image, as the columns of `suspects` with an index as `image`.

    `ensemble` has the best models' detections above the threshold, with the best model first. `failed`
    (images,) marks the images to skip.
    """
    suspects = Suspects.concat_parts(
        [
            _find_contradicted_labels(ensemble, objects),
            _find_undetected_objects(ensemble, objects.drop_ignored()),
        ]
    )
    suspects = suspects[(suspects.suspicion >= _MIN_SUSPICION) & ~failed[suspects.image]]
    suspects = suspects[np.argsort(-suspects.suspicion, kind="stable")]
    first_indices = find_first_indices(suspects.image, len(failed))
    suspects = suspects[first_indices[first_indices >= 0]]
    columns = {
        "image": suspects.image,
        "suspicion": suspects.suspicion,
        "reason": Vocabulary(REASONS).decode_codes(suspects.reason),
        "label": vocabulary.decode_codes(suspects.label),
        **dict(zip(CORNERS, suspects.box.T, strict=True)),
        "true_label": vocabulary.decode_codes(suspects.true_label),
    }
    return pa.table(columns)


def _find_contradicted_labels(ensemble: list[Predictions], objects: GroundTruth) -> Suspects:
    """Score each box of the first model: its IoU with the other models minus their best ground-truth IoU."""
    leader, *others = ensemble
    ground_truth_iou = _find_same_class_targets(leader, objects)[1]
    # A single model has no agreement to measure, so its score is used.
    agreement = np.zeros(len(leader)) if others else leader.score
    for other in others:
        matched_index, iou = _find_same_class_targets(leader, other)
        agreement = agreement + iou / len(others)
        ground_truth_iou = np.maximum(
            ground_truth_iou, take_or_default(_find_same_class_targets(other, objects)[1], matched_index, 0)
        )
    nearest, iou = find_overlaps(leader, objects, min_iou=MIN_OVERLAP_IOU).find_best_targets(len(leader))
    true_label = take_or_default(objects.label, nearest, -1)
    other_class = (true_label != leader.label) & (iou >= 0.5)
    reason = np.select([other_class, true_label == leader.label], [OTHER_CLASS, OTHER_BOX], MISSING_LABEL)
    true_label = np.where(reason == MISSING_LABEL, -1, true_label)
    return Suspects(leader.image, agreement - ground_truth_iou, reason, leader.label, leader.box, true_label)


def _find_undetected_objects(ensemble: list[Predictions], valid_objects: GroundTruth) -> Suspects:
    """Return the objects that no detection of any model overlaps."""
    overlapped = np.concatenate(
        [
            find_overlaps(predictions, valid_objects, min_iou=MIN_OVERLAP_IOU).target
            for predictions in ensemble
        ]
    )
    undetected = valid_objects[np.bincount(overlapped, minlength=len(valid_objects)) == 0]
    suspicion, reason, label = (
        np.full(len(undetected), value) for value in (_UNDETECTED_SUSPICION, NOTHING_THERE, -1)
    )
    return Suspects(undetected.image, suspicion, reason, label, undetected.box, undetected.label)


def _find_same_class_targets(
    predictions: Predictions, targets: Predictions | GroundTruth
) -> tuple[np.ndarray, np.ndarray]:
    return find_overlaps(predictions, targets, by_class=True).find_best_targets(len(predictions))
