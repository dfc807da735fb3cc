"""Merge the detections of an image's overlapping windows, so that each object has one complete box.

A seam is a window's edge inside the image, and a fragment is a box that touches one. Non-maximum suppression
would keep a fragment beside its object, because their IoU is low. Two detections are therefore compared only
within the area that both windows show, where two views of one object have the same box.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from boxscore.core.boxes import Detections, compute_box_area, compute_box_iou, compute_intersection_area

MIN_DOWNSCALED_SIDE = 8
"""In the whole-image input's pixels. Only the tiles detect an object whose area is below its square."""

_EDGE_TOLERANCE = 2  # in the pixels of the coarser input
_SEAM_MARGIN = 1 / 8  # of the overlap; a model does not put a fragment's edge exactly on the seam
_SAME_CLASS_IOU, _ANY_CLASS_IOU = 0.5, 0.7
_MIN_RELATIVE_SCORE = 0.5  # below this, a complete box does not replace an object's fragments


class _Candidates(NamedTuple):
    """The D detections of all windows, in window order."""

    boxes: np.ndarray  # (D, 4)
    scores: np.ndarray
    labels: np.ndarray
    window_indices: np.ndarray
    pixel_sizes: np.ndarray
    is_fragment: np.ndarray


def merge_across_seams(
    detections: Detections, windows: np.ndarray, pixel_sizes: np.ndarray, overlap: float
) -> Detections:
    """Merge the `detections` of M `windows` (M, 4) into those of one image, all in the same pixels.

    The last window is the whole image. The others are tiles, which overlap by at least `overlap`.
    `pixel_sizes` (M,) has the side of one input pixel in each window.
    """
    candidates = _select_candidates(detections, windows, pixel_sizes, overlap)
    boxes, scores, labels = candidates.boxes.copy(), candidates.scores.copy(), candidates.labels
    for members in _group_by_object(candidates, windows):
        member_scores, is_fragment = candidates.scores[members], candidates.is_fragment[members]
        is_complete = ~is_fragment & (member_scores >= _MIN_RELATIVE_SCORE * member_scores.max())
        kept_index = members[np.lexsort([member_scores, is_complete])[-1]]
        if not is_complete.any():
            fragments = candidates.boxes[members[is_fragment]]
            boxes[kept_index] = *fragments[:, :2].min(0), *fragments[:, 2:].max(0)
        scores[members] = 0
        scores[kept_index] = member_scores.max()

    order = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores)]
    merged = Detections(*(array[None, order] for array in (boxes, scores, labels)))
    return merged.pad_slots(detections.scores.shape[1])


def _select_candidates(
    detections: Detections, windows: np.ndarray, pixel_sizes: np.ndarray, overlap: float
) -> _Candidates:
    """Clip `detections` to their windows, and drop those of which another window has a better view."""
    window_indices, _ = used_slots = np.nonzero(detections.scores > 0)
    boxes, scores, labels = (array[used_slots] for array in detections)
    bounds, margin = windows[window_indices], overlap * _SEAM_MARGIN
    boxes = _clip_boxes(boxes, bounds)
    edge_distances = abs(boxes - bounds)
    is_on_seam = (bounds != windows[-1]) & (edge_distances < margin)  # (D, 4)
    # The second margin keeps two tiles from both dropping an object whose boxes differ slightly.
    max_side = overlap - 2 * margin
    opposite_edges = np.roll(boxes, 2, axis=1)
    is_narrow = abs(opposite_edges - bounds) <= max_side
    is_in_next_tile = (is_on_seam & is_narrow).any(1)
    is_whole_image = (window_indices == len(windows) - 1) & (len(windows) > 1)
    areas, pixel_sizes = compute_box_area(boxes), pixel_sizes[window_indices]
    is_in_some_tile = (boxes[:, 2:] - boxes[:, :2]).max(1) <= max_side
    is_unresolved = areas < (MIN_DOWNSCALED_SIDE * pixel_sizes) ** 2
    is_kept = (areas > 0) & ~is_in_next_tile & ~(is_whole_image & (is_in_some_tile | is_unresolved))
    candidates = _Candidates(boxes, scores, labels, window_indices, pixel_sizes, is_on_seam.any(1))
    return _Candidates(*(array[is_kept] for array in candidates))


def _group_by_object(candidates: _Candidates, windows: np.ndarray) -> list[np.ndarray]:
    """Return the indices of each set of two or more `candidates` that show one object.

    The best matches are joined first. A set has at most one detection per window, because the model has
    already decided that the detections of one input are different objects.
    """
    window_indices = candidates.window_indices.tolist()
    groups: dict[int, dict[int, int]] = {}  # by candidate: its set, as a candidate by window
    for _, *pair in sorted(_iter_matches(candidates, windows), reverse=True):
        first, second = (groups.get(index) or {window_indices[index]: index} for index in pair)
        if first.keys().isdisjoint(second):
            first |= second
            groups |= dict.fromkeys(first.values(), first)
    return [np.array([*group.values()]) for index, group in groups.items() if index == min(group.values())]


def _iter_matches(candidates: _Candidates, windows: np.ndarray) -> Iterator[tuple[float, int, int]]:
    """Yield a priority and the two indices of each pair of `candidates` that may show one object."""
    boxes, scores, labels, window_indices, pixel_sizes, _ = candidates
    areas, starts = compute_box_area(boxes), np.searchsorted(window_indices, np.arange(len(windows) + 1))
    for window, start, stop in zip(windows, starts[:-1], starts[1:], strict=True):
        if start == stop:
            continue
        first = np.arange(start, stop)[:, None]
        second = stop + np.flatnonzero(compute_intersection_area(boxes[stop:], window) > 0)
        rows, columns = np.nonzero(compute_intersection_area(boxes[first], boxes[second]))
        first, second = first[rows, 0], second[columns]

        first_part = _clip_boxes(boxes[first], windows[window_indices[second]])
        # Padding both boxes makes the IoU of a small or thin object tolerate an error of a few pixels.
        padding = np.outer(pixel_sizes[second], [-1, -1, 1, 1]) * _EDGE_TOLERANCE
        iou = compute_box_iou(first_part + padding, _clip_boxes(boxes[second], window) + padding)
        is_same_class = labels[first] == labels[second]
        min_iou = np.where(is_same_class, _SAME_CLASS_IOU, _ANY_CLASS_IOU)
        is_match = iou > min_iou
        # A match is more certain the more of the object both windows show, and the higher both scores are.
        min_areas = np.minimum(areas[first], areas[second])
        shared_fraction = (compute_box_area(first_part) / min_areas).clip(max=1)
        min_scores = np.minimum(scores[first], scores[second])
        priorities = iou**2 * shared_fraction * min_scores * (1 + is_same_class)
        yield from zip(*(array[is_match].tolist() for array in (priorities, first, second)), strict=True)


def _clip_boxes(boxes: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    low, high = np.tile(bounds[..., :2], 2), np.tile(bounds[..., 2:], 2)
    return boxes.clip(low, high)
