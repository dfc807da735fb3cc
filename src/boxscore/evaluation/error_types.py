"""Classify the errors among detections above the threshold at IoU 0.5, as in TIDE (Bolya et al., 2020)."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from boxscore.artifacts.schemas import MISTAKES, Row
from boxscore.evaluation.coco import match_predictions
from boxscore.evaluation.columns import Columns, GroundTruth, Predictions
from boxscore.evaluation.matching import find_overlaps, match_one_to_one

WRONG_CLASS, POOR_BOX, DUPLICATE, BACKGROUND, NOT_FOUND, FOUND, NEARLY_FOUND = range(len(MISTAKES) + 2)
MIN_OVERLAP_IOU = 0.1


@dataclass(frozen=True)
class Outcomes(Columns):
    """One outcome per detection above the threshold or unmatched object. A label of -1 is background."""

    image: np.ndarray
    kind: np.ndarray
    label: np.ndarray
    true_label: np.ndarray


def classify_outcomes(false_positives: Predictions, objects: GroundTruth, is_matched: np.ndarray) -> Outcomes:
    """Assign an outcome to each of `false_positives`, in their order, and then to `objects`.

    `is_matched` (objects,) marks the objects that have a true positive.
    """
    pairs = find_overlaps(false_positives, objects, min_iou=MIN_OVERLAP_IOU)
    high_iou_pairs = pairs[pairs.iou >= 0.5]
    confused = match_one_to_one(high_iou_pairs[~is_matched[high_iou_pairs.target]], false_positives)

    kind = np.full(len(false_positives), BACKGROUND)
    kind[pairs.prediction] = POOR_BOX
    # Each object has at most one WRONG_CLASS, so that their count is the confusion matrix's off-diagonal sum.
    kind[high_iou_pairs.prediction] = DUPLICATE
    kind[confused.prediction] = WRONG_CLASS
    true_label = np.full(len(false_positives), -1)
    true_label[confused.prediction] = objects.label[confused.target]

    # An object that a false positive overlaps counts as that detection's error, not as a second error.
    object_kind = np.full(len(objects), NOT_FOUND)
    object_kind[pairs.target] = NEARLY_FOUND
    object_kind[is_matched] = FOUND
    object_outcomes = Outcomes(
        objects.image, object_kind, np.where(is_matched, objects.label, -1), objects.label
    )
    unpaired = np.delete(np.arange(len(objects)), confused.target)
    return Outcomes.concat_parts(
        [Outcomes(false_positives.image, kind, false_positives.label, true_label), object_outcomes[unpaired]]
    )


def classify_detections(predictions: Predictions, objects: GroundTruth) -> np.ndarray:
    """Return FOUND or the error type of each of `predictions`, or -1 if it matches an ignored object."""
    prediction_matches, ground_truth_matches = match_predictions(predictions, objects)
    is_true_positive, is_false_positive = prediction_matches.get_flags_at_iou50()
    is_matched = ground_truth_matches.matched_prediction_index[~objects.ignore] >= 0
    outcomes = classify_outcomes(predictions[is_false_positive], objects.drop_ignored(), is_matched)
    kind = np.where(is_true_positive, FOUND, -1)
    kind[is_false_positive] = outcomes.kind[: is_false_positive.sum()]
    return kind


@dataclass(frozen=True)
class OutcomeCounts(Columns):
    """The number of `Outcomes` with each combination of values."""

    kind: np.ndarray
    label: np.ndarray
    true_label: np.ndarray
    count: np.ndarray

    @classmethod
    def from_outcomes(cls, outcomes: Outcomes) -> Self:
        rows = np.stack([outcomes.kind, outcomes.label, outcomes.true_label])
        (kind, label, true_label), count = np.unique(rows, axis=1, return_counts=True)
        return cls(kind, label, true_label, count)

    def summarize_class(self, label: int | None = None) -> Row:
        """Return the object count, precision, recall, F1 and error counts of class `label`, or of all.

        A false positive belongs to its predicted class, and a missed object to its true class.
        """
        is_detection, is_object = (
            labels >= 0 if label is None else labels == label for labels in (self.label, self.true_label)
        )
        true_positive_count, detection_count, object_count = (
            int(self.count[mask].sum())
            for mask in (is_detection & (self.kind == FOUND), is_detection, is_object)
        )
        is_counted, total = np.where(self.label >= 0, is_detection, is_object), detection_count + object_count
        return {
            "objects": object_count,
            "precision": true_positive_count / detection_count if detection_count else None,
            "recall": true_positive_count / object_count if object_count else None,
            "f1": 2 * true_positive_count / total if total else None,
            **{
                name: int(self.count[is_counted & (self.kind == kind)].sum())
                for kind, name in [*enumerate(MISTAKES), (NEARLY_FOUND, "nearly_found")]
            },
        }
