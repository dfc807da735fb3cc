"""Box geometry. A box is `xmin, ymin, xmax, ymax` in float pixels, with the origin at the top left."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

CORNERS = ("xmin", "ymin", "xmax", "ymax")
MIN_STORED_SCORE = 0.01
"""Detections with a lower score are not stored."""


class Detections(NamedTuple):
    """K detection slots for each of N images, by descending score. Unused slots have score 0."""

    boxes: np.ndarray  # (N, K, 4)
    scores: np.ndarray  # (N, K)
    labels: np.ndarray  # (N, K), indices into the model's classes

    def pad_slots(self, slot_count: int) -> "Detections":
        """Append unused slots until there are at least `slot_count`."""
        if (extra_count := slot_count - self.scores.shape[1]) <= 0:
            return self
        return Detections(*(np.pad(a, [(0, 0), (0, extra_count), (0, 0)][: a.ndim]) for a in self))


def compute_box_area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def compute_intersection_area(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the intersection area of boxes (..., 4) that broadcast against each other."""
    width = np.minimum(a[..., 2], b[..., 2]) - np.maximum(a[..., 0], b[..., 0])
    height = np.minimum(a[..., 3], b[..., 3]) - np.maximum(a[..., 1], b[..., 1])
    return width.clip(min=0) * height.clip(min=0)


def compute_box_iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the intersection over union (IoU) of boxes (..., 4) that broadcast against each other."""
    intersection = compute_intersection_area(a, b)
    return intersection / np.maximum(compute_box_area(a) + compute_box_area(b) - intersection, 1e-12)


def concat_detections(batches: Iterable[Detections]) -> Detections:
    """Concatenate `batches`, each padded to the largest number of slots."""
    batches = list(batches)
    slot_count = max(batch.scores.shape[1] for batch in batches)
    padded_batches = (batch.pad_slots(slot_count) for batch in batches)
    return Detections(*map(np.concatenate, zip(*padded_batches, strict=True)))
