"""COCO matching and the twelve COCO metrics (Lin et al., 2014), equal to those of pycocotools."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from boxscore.core.boxes import compute_box_area
from boxscore.evaluation.columns import Columns, GroundTruth, Predictions, compute_group_ranks
from boxscore.evaluation.matching import compute_group_ids, find_overlaps, match_greedy_batched

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_THRESHOLDS = np.linspace(0, 1, 101)
SIZES = {"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}
"""Areas in square pixels, both ends included."""
DETECTION_LIMITS = (1, 10, 100)
IOU_BITS = 1 << np.arange(len(IOU_THRESHOLDS), dtype=np.uint16)
ALL_IOU_BITS = IOU_BITS.sum(dtype=np.uint16)


@dataclass(frozen=True)
class PredictionMatches(Columns):
    """The match result of each detection.

    `true_positive` and `false_positive` are (N, sizes), with one bit per IoU threshold. Neither bit is set if
    the detection matched an ignored object, or is unmatched and outside the size range.
    """

    image: np.ndarray
    label: np.ndarray
    score: np.ndarray
    rank: np.ndarray  # by score, within its image and class
    true_positive: np.ndarray
    false_positive: np.ndarray

    def get_flags_at_iou50(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the (N,) masks of true and false positives at IoU 0.5, over all sizes."""
        return self.true_positive[:, 0] & 1 > 0, self.false_positive[:, 0] & 1 > 0


@dataclass(frozen=True)
class GroundTruthMatches(Columns):
    """The match result of each ground-truth object."""

    image: np.ndarray
    label: np.ndarray
    is_counted: np.ndarray  # (N, sizes): not ignored, and within the size range
    matched_prediction_index: np.ndarray  # at IoU 0.5, or -1


def match_predictions(
    predictions: Predictions, objects: GroundTruth
) -> tuple[PredictionMatches, GroundTruthMatches]:
    """Match detections to objects within each image and class, for every IoU threshold and size range."""
    is_counted = _compute_size_masks(objects.area) & ~objects.ignore[:, None]
    pairs = find_overlaps(predictions, objects, by_class=True, min_iou=IOU_THRESHOLDS[0])
    groups = compute_group_ids(predictions, by_class=True)
    is_match = match_greedy_batched(
        pairs,
        groups,
        allowed=np.tile(pairs.iou[:, None] >= IOU_THRESHOLDS, len(SIZES)),
        preferred=np.repeat(is_counted[pairs.target], len(IOU_THRESHOLDS), axis=1),
        reusable=objects.crowd[pairs.target],
    )
    match_bits = is_match.reshape(len(pairs), len(SIZES), len(IOU_THRESHOLDS)) @ IOU_BITS
    matched, true_positive = np.zeros((2, len(predictions), len(SIZES)), np.uint16)
    np.bitwise_or.at(matched, pairs.prediction, match_bits)
    np.bitwise_or.at(true_positive, pairs.prediction, match_bits * is_counted[pairs.target])
    false_positive = (matched ^ ALL_IOU_BITS) * _compute_size_masks(compute_box_area(predictions.box))
    matched_index = np.full(len(objects), -1)
    is_loose_match: np.ndarray = is_match[:, 0]
    matched_objects: np.ndarray = pairs.target[is_loose_match]
    matched_index[matched_objects] = pairs.prediction[is_loose_match]
    return (
        PredictionMatches(
            predictions.image,
            predictions.label,
            predictions.score,
            compute_group_ranks(groups).astype(np.int32),
            true_positive,
            false_positive,
        ),
        GroundTruthMatches(objects.image, objects.label, is_counted, matched_index),
    )


def _compute_size_masks(areas: np.ndarray) -> np.ndarray:
    """Return an (N, sizes) mask of the size ranges that contain each of `areas`."""
    return np.stack([(areas >= low) & (areas <= high) for low, high in SIZES.values()], axis=1)


class TruePositives(NamedTuple):
    """The true positives at one IoU threshold in one chunk of a `ClassRanking`."""

    iou_index: int
    rank: np.ndarray  # by score, within its image and class
    positive_count: np.ndarray  # the cumulative TP at each, from the start of the ranking
    detection_count: np.ndarray  # the cumulative TP + FP at each


class ClassRanking(NamedTuple):
    """One class's objects, and its detections by descending score. Both can be iterated repeatedly."""

    label: int
    prediction_chunks: Iterable[PredictionMatches]
    ground_truth_chunks: Iterable[GroundTruthMatches]

    def count_objects(self, *, only_matched: bool = False) -> np.ndarray:
        """Return the number (sizes,) of counted objects."""
        counts = np.zeros(len(SIZES), int)
        for chunk in self.ground_truth_chunks:
            is_counted = (
                chunk.is_counted[chunk.matched_prediction_index >= 0] if only_matched else chunk.is_counted
            )
            counts += is_counted.sum(axis=0)
        return counts

    def iter_true_positives(self, sizes: Sequence[int] = (0,)) -> Iterator[tuple[int, TruePositives]]:
        """Yield `(size, true positives)` for each chunk, each of `sizes` and each IoU threshold."""
        positive_totals, detection_totals = np.zeros((2, len(SIZES), len(IOU_BITS)), int)
        for chunk, size in ((chunk, size) for chunk in self.prediction_chunks for size in sizes):
            # Most detections are false positives at every threshold, so the loop visits only the others.
            candidates = np.flatnonzero(chunk.false_positive[:, size] != ALL_IOU_BITS)
            true_positive, false_positive = (
                chunk.true_positive[candidates, size],
                chunk.false_positive[candidates, size],
            )
            for iou_index, bit in enumerate(IOU_BITS):
                positives = np.flatnonzero(true_positive & bit)
                uncounted = np.flatnonzero((true_positive | false_positive) & bit == 0)
                indices, cell = candidates[positives], (size, iou_index)
                positive_count = positive_totals[cell] + np.arange(1, len(indices) + 1)
                detection_count = detection_totals[cell] + indices + 1 - np.searchsorted(uncounted, positives)
                yield size, TruePositives(iou_index, chunk.rank[indices], positive_count, detection_count)
                positive_totals[cell] += len(indices)
                detection_totals[cell] += len(chunk) - len(uncounted)


def build_class_rankings(
    prediction_matches: PredictionMatches, ground_truth_matches: GroundTruthMatches
) -> list[ClassRanking]:
    """Rank in memory each class that has a counted object. Image order breaks score ties."""
    counts = np.bincount(prediction_matches.label, minlength=ground_truth_matches.label.max(initial=0) + 1)
    # NumPy sorts integers of up to 16 bits in linear time.
    compact_labels = prediction_matches.label.astype(np.min_scalar_type(len(counts)))
    indices_by_label = np.split(np.argsort(compact_labels, kind="stable"), counts.cumsum())
    is_true_positive = prediction_matches.true_positive.any(axis=1)
    rankings = []
    for label in np.unique(ground_truth_matches.label[ground_truth_matches.is_counted[:, 0]]):
        index = indices_by_label[label]
        scores = prediction_matches.score[index]
        is_class_true_positive: np.ndarray = is_true_positive[index]
        min_score = float(scores[is_class_true_positive].min(initial=np.inf))
        index = index[scores >= min_score]
        index = index[np.lexsort((prediction_matches.image[index], -prediction_matches.score[index]))]
        rankings.append(
            ClassRanking(
                int(label),
                [prediction_matches[index]],
                [ground_truth_matches[ground_truth_matches.label == label]],
            )
        )
    return rankings


class Curves(NamedTuple):
    """Interpolated precision and maximum recall. NaN where a class has no object in a size range."""

    precision: np.ndarray  # (classes, sizes, IoU thresholds, recall thresholds)
    recall: np.ndarray  # (classes, sizes, IoU thresholds, detection limits)

    def select_class(self, row: int) -> "Curves":
        return Curves(self.precision[row : row + 1], self.recall[row : row + 1])

    def compute_coco_metrics(self) -> dict[str, float | None]:
        """Return the twelve COCO metrics in the order of pycocotools."""
        sizes = list(enumerate(SIZES))[1:]
        parts = {
            "map": self.precision[:, 0],
            "map50": self.precision[:, 0, 0],
            "map75": self.precision[:, 0, 5],
            **{f"map_{name}": self.precision[:, size] for size, name in sizes},
            **{f"mar{limit}": self.recall[:, 0, :, index] for index, limit in enumerate(DETECTION_LIMITS)},
            **{f"mar_{name}": self.recall[:, size, :, -1] for size, name in sizes},
        }
        return {name: compute_nanmean(values) for name, values in parts.items()}


def compute_curves(rankings: list[ClassRanking]) -> Curves:
    shape = (len(rankings), len(SIZES), len(IOU_THRESHOLDS))
    precision = np.full((*shape, len(RECALL_THRESHOLDS)), np.nan)
    recall = np.full((*shape, len(DETECTION_LIMITS)), np.nan)
    for row, ranking in enumerate(rankings):
        totals = ranking.count_objects()
        precision[row, totals > 0] = recall[row, totals > 0] = 0
        for size, positives in ranking.iter_true_positives(np.flatnonzero(totals).tolist()):
            cell = row, size, positives.iou_index
            recall_indices = np.searchsorted(positives.positive_count / totals[size], RECALL_THRESHOLDS)
            envelope = compute_precision_envelope(positives.positive_count / positives.detection_count)
            # The interpolated precision is a maximum over true positives, and so also over chunks.
            chunk_precision: np.ndarray = np.append(envelope, 0)[recall_indices]
            earlier_precision: np.ndarray = precision[cell]
            precision[cell] = np.maximum(earlier_precision, chunk_precision)
            recall[cell] += [np.count_nonzero(positives.rank < limit) for limit in DETECTION_LIMITS]
        recall[row] /= totals.clip(min=1)[:, None, None]
    return Curves(precision, recall)


def compute_precision_envelope(precision: np.ndarray) -> np.ndarray:
    """Return the maximum precision at or after each index of axis 0 (COCO's interpolation)."""
    return np.maximum.accumulate(precision[::-1])[::-1]


def compute_nanmean(values: np.ndarray) -> float | None:
    valid_values = values[~np.isnan(values)]
    return float(valid_values.mean()) if valid_values.size else None
