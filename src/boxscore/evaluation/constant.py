"""The constant baseline: one fixed box and the most frequent class, whatever the image."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from boxscore.core.boxes import compute_box_iou
from boxscore.evaluation.columns import GroundTruth, Predictions

CONSTANT = "constant"
_SAMPLE_SIZE = 2000
_INITIAL_CANDIDATE_COUNT = 64


class ConstantBaseline(NamedTuple):
    label: int
    box: np.ndarray
    """(4,): xyxy in fractions of the image's width and height."""

    def predict_boxes(self, image: np.ndarray, sizes_wh: np.ndarray) -> Predictions:
        boxes = self.box * np.tile(sizes_wh[image], 2)
        return Predictions(image, np.full(len(image), self.label, np.int32), np.ones(len(image)), boxes)


def fit_constant_baseline(
    object_chunks: Iterable[GroundTruth], object_counts: np.ndarray, sizes_wh: np.ndarray
) -> ConstantBaseline:
    """Fit the box that maximizes mean IoU on the objects, by coordinate search.

    The objects are sorted by image. `object_counts` (images,) counts them, and `sizes_wh` is (images, 2), in
    pixels.
    """
    rng, label_counts, samples = np.random.default_rng(0), Counter[int](), []
    random_values = rng.random(len(sizes_wh))
    limit = max(_SAMPLE_SIZE / object_counts.sum(), random_values[object_counts > 0].min())
    for objects in object_chunks:
        label_counts.update(dict(enumerate(np.bincount(objects.label).tolist())))
        samples.append(objects[random_values[objects.image] <= limit])
    label, sample = max(sorted(label_counts), key=label_counts.__getitem__), GroundTruth.concat_parts(samples)
    boxes = sample.box / np.tile(sizes_wh[sample.image], 2)
    _, starts, counts = np.unique(sample.image, return_index=True, return_counts=True)

    def find_best_index(candidates: np.ndarray) -> int:
        ious = np.maximum.reduceat(compute_box_iou(candidates[:, None], boxes), starts, axis=1)
        return int((ious / counts).mean(axis=1).argmax())

    candidates = np.vstack(
        [np.median(boxes, axis=0), boxes[rng.integers(len(boxes), size=_INITIAL_CANDIDATE_COUNT)]]
    )
    box, step = candidates[find_best_index(candidates)], 0.1
    moves = np.vstack([np.zeros(4), np.eye(4), -np.eye(4)])
    while step > 1e-3:  # halve the step when no edge move improves the IoU
        move = find_best_index((box + step * moves).clip(0, 1))
        box, step = (box + step * moves[move]).clip(0, 1), step if move else step / 2
    return ConstantBaseline(label, box)
