"""Greedy matching of detections to ground-truth objects, vectorized over all images."""

from dataclasses import dataclass

import numpy as np

from boxscore.core.boxes import compute_box_area, compute_box_iou, compute_intersection_area
from boxscore.evaluation.columns import (
    Columns,
    GroundTruth,
    Predictions,
    compute_group_ranks,
    find_first_indices,
    take_or_default,
)

_PAIRS_PER_CHUNK = 200_000  # bounds memory on crowded images


@dataclass(frozen=True)
class Overlaps(Columns):
    """Index pairs of overlapping predictions and targets, sorted by prediction."""

    prediction: np.ndarray
    target: np.ndarray
    iou: np.ndarray

    def find_best_targets(self, prediction_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each prediction's highest-IoU target (or -1) and that IoU (or 0)."""
        iou = np.zeros(prediction_count)
        np.maximum.at(iou, self.prediction, self.iou)
        best = self[self.iou == iou[self.prediction]]
        return take_or_default(best.target, find_first_indices(best.prediction, prediction_count), -1), iou


def compute_group_ids(boxes: Predictions | GroundTruth, by_class: bool) -> np.ndarray:
    """Return each box's group id: one per image, or per image and class if `by_class`."""
    return (boxes.image.astype(np.int64) << 32) + (boxes.label if by_class else 0)


def find_overlaps(
    predictions: Predictions,
    targets: Predictions | GroundTruth,
    *,
    by_class: bool = False,
    min_iou: float = 1e-300,
) -> Overlaps:
    """Return the pairs within an image whose IoU is at least `min_iou`.

    As in COCO, the IoU with a crowd is the intersection divided by the prediction's area.
    """
    groups, target_groups = compute_group_ids(predictions, by_class), compute_group_ids(targets, by_class)
    order = np.argsort(target_groups, kind="stable")
    first, last = (np.searchsorted(target_groups[order], groups, side) for side in ("left", "right"))
    counts = last - first
    chunk_starts = np.searchsorted(
        counts.cumsum(), np.arange(_PAIRS_PER_CHUNK, counts.sum(), _PAIRS_PER_CHUNK)
    )
    parts = []
    for chunk in np.split(np.arange(len(predictions)), chunk_starts):
        prediction = np.repeat(chunk, counts[chunk])
        target = order[first[prediction] + compute_group_ranks(prediction)]
        prediction_boxes, target_boxes = (
            predictions.box.take(prediction, axis=0),
            targets.box.take(target, axis=0),
        )
        iou = compute_box_iou(prediction_boxes, target_boxes)
        if isinstance(targets, GroundTruth):
            crowd = targets.crowd[target]
            iou[crowd] = compute_intersection_area(
                prediction_boxes[crowd], target_boxes[crowd]
            ) / compute_box_area(prediction_boxes[crowd]).clip(min=1e-12)
        parts.append(Overlaps(prediction, target, iou)[iou >= min_iou])
    return Overlaps.concat_parts(parts)


def match_greedy_batched(
    pairs: Overlaps, groups: np.ndarray, allowed: np.ndarray, preferred: np.ndarray, reusable: np.ndarray
) -> np.ndarray:
    """Match each prediction, by descending score, to the unmatched target with the highest IoU.

    Each column of `allowed`, `preferred` and the returned mask, all (pairs, matchings), is an independent
    matching. It uses only `allowed` pairs, and `preferred` ones before any other. A `reusable` pair leaves
    its target unmatched. Predictions of different `groups` never compete, so each iteration matches one
    prediction of every group.
    """
    is_match = np.zeros_like(allowed)
    if not len(pairs):
        return is_match
    prediction_indices, inverse = np.unique(pairs.prediction, return_inverse=True)
    ranks = compute_group_ranks(groups[prediction_indices])[inverse]
    order = np.lexsort((pairs.target, pairs.iou, pairs.prediction, ranks))
    is_taken = np.zeros((pairs.target.max() + 1, allowed.shape[1]), bool)
    rank_steps = np.diff(ranks[order])
    rank_starts = np.flatnonzero(rank_steps) + 1
    for pair_indices in np.split(order, rank_starts):
        targets = pairs.target[pair_indices]
        priority = np.arange(1, len(pair_indices) + 1, dtype=np.int32)[:, None] + preferred[
            pair_indices
        ] * np.int32(len(pair_indices))
        priority *= allowed[pair_indices] & ~is_taken[targets]
        starts = np.diff(pairs.prediction[pair_indices], prepend=-1) != 0
        best = np.maximum.reduceat(priority, np.flatnonzero(starts))[starts.cumsum() - 1]
        is_match[pair_indices] = (priority == best) & (priority > 0)
        is_taken[targets] |= is_match[pair_indices] & ~reusable[pair_indices, None]
    return is_match


def match_one_to_one(pairs: Overlaps, predictions: Predictions) -> Overlaps:
    """Return the `pairs` that greedy one-to-one matching selects, by descending score."""
    all_pairs = np.ones((len(pairs), 1), bool)
    return pairs[match_greedy_batched(pairs, predictions.image, all_pairs, all_pairs, ~all_pairs[:, 0])[:, 0]]


@dataclass(frozen=True)
class Localization(Columns):
    """Per image, how the detections above the threshold match the objects."""

    top_index: np.ndarray  # index of the highest-scoring detection, or -1
    object_index: np.ndarray  # index of its highest-IoU object, else of the first object, or -1
    iou: np.ndarray  # NaN without objects
    correct: np.ndarray  # 1 or 0; NaN without objects


def compute_localization(predictions: Predictions, objects: GroundTruth, image_count: int) -> Localization:
    """Match each image's top k `predictions` to its k `objects`, regardless of class."""
    object_counts = np.bincount(objects.image, minlength=image_count)
    top_k = predictions[compute_group_ranks(predictions.image) < object_counts[predictions.image]]
    pairs = find_overlaps(top_k, objects)
    matched = match_one_to_one(pairs, top_k)
    iou_sums = np.bincount(top_k.image[matched.prediction], matched.iou, minlength=image_count)

    top_index = find_first_indices(predictions.image, image_count)
    best_target = take_or_default(
        pairs.find_best_targets(len(top_k))[0], find_first_indices(top_k.image, image_count), -1
    )
    object_index = np.where(best_target >= 0, best_target, find_first_indices(objects.image, image_count))
    correct = take_or_default(predictions.label, top_index, -1) == take_or_default(
        objects.label, object_index, -1
    )
    one_or_nan = np.where(object_counts > 0, 1.0, np.nan)
    return Localization(
        top_index, object_index, one_or_nan * iou_sums / object_counts.clip(min=1), one_or_nan * correct
    )
