"""Detection of the classes that a flip or a color jitter would turn into another class.

For each pair of classes, a nearest-neighbor classifier labels crops of the training boxes before and after
the augmentation. An augmentation that only adds variety raises its error to chance at most. One that swaps
the two classes raises it above chance.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from boxscore.core.progress import log_message
from boxscore.core.samples import ValueRange
from boxscore.datasets.box_crops import CROP_SIDE, BoxCrops, load_box_crops
from boxscore.storage import Directory

MAX_BRIGHTNESS, MAX_CONTRAST, MAX_SATURATION = 0.25, 0.25, 0.35
"""The largest changes of the color jitter, as natural logarithms."""
GRAY = 114
"""The padding value of the augmentation, and the fixed point of its contrast change."""

_CELL_SIDE, _ORIENTATION_COUNT = 4, 8
_MIN_AUGMENTED_ERROR, _MIN_ERROR_INCREASE, _MIN_Z_SCORE = 0.55, 0.45, 3.5
_MAX_SEPARABLE_ERROR = 0.25


class SensitiveClasses(NamedTuple):
    """The names of the classes whose images must not be flipped, and must not be color-jittered."""

    flip: tuple[str, ...] = ()
    color: tuple[str, ...] = ()


NO_SENSITIVE_CLASSES = SensitiveClasses()


def select_sensitive_classes(
    root: Directory, train_rows: pa.Table, value_range: ValueRange | None
) -> SensitiveClasses:
    """Find and log the sensitive classes of `train_rows`, whose images are in `root`."""
    sensitive = find_sensitive_classes(load_box_crops(root, train_rows, value_range))
    if sensitive.flip:
        log_message(f"Images with {', '.join(sensitive.flip)} are not flipped: a flip changes the class.")
    if sensitive.color:
        log_message(f"Images with {', '.join(sensitive.color)} keep their colours, which define the class.")
    return sensitive


def find_sensitive_classes(crops: BoxCrops) -> SensitiveClasses:
    """Return the classes of `crops` that an augmentation swaps with another class."""
    names, labels, counts = np.unique(crops.labels, return_inverse=True, return_counts=True)
    pixels, center_x = crops.pixels.astype(np.float32), crops.center_x[:, None]
    compute_errors = partial(_compute_pairwise_errors, labels)
    standard_error = np.sqrt((1 / counts[:, None] + 1 / counts) / 8)

    def is_swapped(plain_errors: np.ndarray, augmented_errors: np.ndarray) -> np.ndarray:
        increase = augmented_errors - plain_errors
        is_significant = increase >= np.maximum(_MIN_ERROR_INCREASE, _MIN_Z_SCORE * standard_error)
        is_separable = plain_errors <= _MAX_SEPARABLE_ERROR
        return is_separable & is_significant & (augmented_errors >= _MIN_AUGMENTED_ERROR)

    # Mirror-image classes differ in their edges, in their layout of colors, or in their side of the image.
    edges, flipped = _compute_edge_histograms(pixels), pixels[:, :, ::-1]
    swapped_by_flip = [
        is_swapped(compute_errors(plain, plain, plain), compute_errors(plain, mirrored, mirrored))
        for plain, mirrored in (
            (edges, _compute_edge_histograms(flipped)),
            (_standardize_crops(pixels), _standardize_crops(flipped)),
            (center_x, -center_x),
        )
    ]

    center = slice(CROP_SIDE // 4, -CROP_SIDE // 4)
    colors = pixels[:, center, center].mean((1, 2))
    color_errors = compute_errors(colors, colors, colors)
    has_same_shape = compute_errors(edges, edges, edges) > _MAX_SEPARABLE_ERROR
    swapped_by_color = [
        has_same_shape & is_swapped(color_errors, compute_errors(colors, *extremes))
        for extremes in _iter_jitter_extremes(colors)
    ]

    def select_names(masks: list[np.ndarray]) -> tuple[str, ...]:
        mask = np.any(masks, axis=0)
        return tuple(names[(mask | mask.T).any(1)].tolist())

    return SensitiveClasses(select_names(swapped_by_flip), select_names(swapped_by_color))


def _compute_pairwise_errors(
    labels: np.ndarray, references: np.ndarray, row_queries: np.ndarray, column_queries: np.ndarray
) -> np.ndarray:
    """Return the leave-one-out balanced error (classes, classes) of each two-class classifier.

    The arrays (K, features) describe the same crops. Entry (a, b) classifies the `row_queries` of class a and
    the `column_queries` of class b by the nearest of the `references` of either class.
    """
    row_errors = _compute_confusion(labels, references, row_queries)
    if column_queries is row_queries:
        return (row_errors + row_errors.T) / 2
    return (row_errors + _compute_confusion(labels, references, column_queries).T) / 2


def _compute_confusion(labels: np.ndarray, references: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Return the fraction (a, b) of the queries of class a that are nearer to class b. Ties count half."""
    nearest = []
    for label in range(labels.max() + 1):
        indices = np.flatnonzero(labels == label)
        # Squared distances, without the term that is constant for each query.
        distances = np.square(references[indices]).sum(1) - 2 * queries @ references[indices].T
        distances[indices, np.arange(len(indices))] = np.inf
        nearest.append(distances.min(1))
    by_class = np.stack(nearest, axis=1)
    own = by_class[np.arange(len(labels)), labels][:, None]
    errors = np.where(np.isclose(by_class, own, atol=1e-6), 0.5, by_class < own)
    return np.stack([errors[labels == label].mean(0) for label in range(len(nearest))])


def _compute_edge_histograms(pixels: np.ndarray) -> np.ndarray:
    """Return histograms of oriented gradients (K, features), which ignore brightness and contrast."""
    gradient_y, gradient_x = np.gradient(pixels.mean(3, keepdims=True), axis=(1, 2))
    angles = np.linspace(0, 2 * np.pi, _ORIENTATION_COUNT, endpoint=False, dtype=np.float32)
    cosines, sines = np.cos(angles), np.sin(angles)
    projections = gradient_x * cosines + gradient_y * sines
    energy = np.square(projections.clip(min=0))
    cell_count = CROP_SIDE // _CELL_SIDE
    cells = energy.reshape(len(pixels), cell_count, _CELL_SIDE, cell_count, _CELL_SIDE, -1)
    return _normalize_rows(np.sqrt(cells.mean((2, 4))))


def _standardize_crops(pixels: np.ndarray) -> np.ndarray:
    return _normalize_rows(pixels - pixels.mean((1, 2), keepdims=True))


def _normalize_rows(values: np.ndarray) -> np.ndarray:
    rows = values.reshape(len(values), -1)
    return rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-3)


def _iter_jitter_extremes(colors: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the two extremes (2, K, 3) of `colors` (K, 3) in brightness with contrast, and in saturation."""
    signs, grays = np.array([-1, 1])[:, None, None], colors.mean(1, keepdims=True)
    gray_signs = np.sign(grays - GRAY)
    log_contrast = signs * MAX_CONTRAST * gray_signs
    contrast = np.exp(log_contrast)
    brightness, saturation = np.exp(signs * MAX_BRIGHTNESS), np.exp(signs * MAX_SATURATION)
    contrasted = GRAY + (colors - GRAY) * contrast
    yield (contrasted * brightness).clip(0, 255)
    yield (grays + (colors - grays) * saturation).clip(0, 255)
