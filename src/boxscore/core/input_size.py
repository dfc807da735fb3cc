"""Selection of a model's input size, or of its tiles, from the sizes of the training images and boxes."""

import math
from functools import cached_property

import numpy as np

from boxscore.core.boxes import compute_box_area
from boxscore.core.tiles import Preprocessing, Tiles

SIZE_STEP = 32  # the backbones' coarsest stride
_MIN_SIZE, _MAX_SIZE, _MAX_TILE_SIDE = 256, 640, 512
_MIN_OVERLAP, _OVERLAP_PER_OBJECT_SIDE = 64, 1.5
_SCALE_STEP = 1 / 16
# The side of a small object in input pixels: the target in a whole-image input, the target in a tile, and the
# side in the largest whole-image input below which tiles are selected.
_TARGET_OBJECT_SIDE, _TILE_OBJECT_SIDE, _MIN_OBJECT_SIDE = 32, 24, 12
_MIN_TILE_MAGNIFICATION = 1.5  # below this, tiles show little more than a whole-image input
_MIN_BOX_COUNT = 10  # fewer small boxes than this may be labelling errors


class SizeStatistics:
    """The sizes of the training images and their objects. A box's side is the square root of its area."""

    def __init__(
        self, images_wh: np.ndarray, boxes: np.ndarray, image_indices: np.ndarray, labels: np.ndarray
    ) -> None:
        """Summarize `images_wh` (N, 2), and `boxes` (K, 4) with their `image_indices` and `labels` (K,)."""
        self.images_wh = images_wh
        self._boxes, self._image_indices, self._labels = boxes, image_indices, labels
        aspect_ratios = images_wh[:, 0] / images_wh[:, 1]
        log_ratios = np.log(aspect_ratios)
        self.mean_aspect_ratio = float(np.exp(log_ratios.mean()))
        image_sides = np.sqrt(images_wh.prod(axis=1, dtype=float))
        self._median_image_side = float(np.median(image_sides))
        self._sides = np.sqrt(compute_box_area(boxes))
        fractions = self._sides / image_sides[image_indices]
        self._small_class_fraction = _compute_lowest_quartile(fractions, labels)
        self._small_fraction = min(float(np.quantile(fractions, 0.05)), self._small_class_fraction)

    @property
    def requires_tiles(self) -> bool:
        """Whether the largest whole-image input leaves a class unresolved that the images do resolve."""
        return (
            self._small_class_fraction * _MAX_SIZE < _MIN_OBJECT_SIDE
            and self._median_image_side >= _MIN_TILE_MAGNIFICATION * _MAX_SIZE
        )

    @cached_property
    def _small_class_side(self) -> float:
        return _compute_lowest_quartile(self._sides, self._labels)

    def select_input_size(self) -> float:
        """Return a size that resolves the small objects, without exceeding the images' own resolution."""
        required_size = min(_TARGET_OBJECT_SIDE / self._small_fraction, self._median_image_side, _MAX_SIZE)
        return max(required_size, _MIN_SIZE)

    def select_tiles(self, tile_wh: tuple[int, int] | None, detail: float) -> Tiles:
        """Return tiles at `detail` times the lowest scale that resolves every class, up to the native one.

        Without `tile_wh`, they are just large enough for the fewest tiles to cover a typical image.
        """
        max_wh = np.array(tile_wh or (_MAX_TILE_SIDE, _MAX_TILE_SIDE))
        multi_tile_scale = _MIN_TILE_MAGNIFICATION * max_wh.max() / self._median_image_side
        scale = detail * max(_TILE_OBJECT_SIDE / self._small_class_side, multi_tile_scale)
        scale = min(math.ceil(scale / _SCALE_STEP) * _SCALE_STEP, 1.0)
        large_side = scale * np.quantile((self._boxes[:, 2:] - self._boxes[:, :2]).max(1), 0.9)
        overlap = math.ceil(min(max(_OVERLAP_PER_OBJECT_SIDE * large_side, _MIN_OVERLAP), max_wh.min() / 4))
        if not tile_wh:
            image_wh = np.ceil(scale * np.median(self.images_wh, axis=0))
            counts = np.ceil((image_wh - overlap) / (max_wh - overlap)).clip(min=1)
            sides = np.ceil(((image_wh - overlap) / counts + overlap) / SIZE_STEP) * SIZE_STEP
            width, height = sides.clip(min=_MIN_SIZE).astype(int).tolist()
            return Tiles(width, height, scale, overlap)
        return Tiles(*tile_wh, scale, overlap)

    def select_stride(self, transform: Preprocessing, size: int) -> int:
        """Return the coarsest stride at which a small object spans a few cells of an input of `size`."""
        if isinstance(transform, Tiles):
            side = self._small_class_side * transform.scale
        else:
            side = self._small_fraction * size
        return 16 if side >= 40 else 8 if side >= 14 else 4

    def compute_object_sizes(self, transform: Preprocessing) -> np.ndarray:
        """Return the width and height (K, 2) of every box, in the input pixels of `transform`."""
        boxes = transform.map_boxes_to_input(self._boxes[:, None], self.images_wh[self._image_indices])[:, 0]
        return boxes[:, 2:] - boxes[:, :2]


def compute_input_wh(size: int, aspect_ratio: float) -> tuple[int, int]:
    """Return multiples of `SIZE_STEP` with about `size` × `size` pixels and about `aspect_ratio`."""
    stretch = math.sqrt(min(max(aspect_ratio, 1 / 4), 4))
    width, height = (max(2, round(side / SIZE_STEP)) * SIZE_STEP for side in (size * stretch, size / stretch))
    return width, height


def _compute_lowest_quartile(values: np.ndarray, labels: np.ndarray) -> float:
    """Return the lowest first quartile of `values` (K,), among each class of `labels` (K,) and all together.

    A quartile is at least the `_MIN_BOX_COUNT`th value, so a smaller class counts only with the others.
    """
    counts = np.bincount(labels)
    classes = np.split(values[np.argsort(labels, kind="stable")], counts.cumsum()[:-1])
    quartiles = [
        np.partition(group, rank)[rank]
        for group in (values, *classes)
        if (rank := max(len(group) // 4, _MIN_BOX_COUNT - 1)) < len(group)
    ]
    return float(min(quartiles, default=np.median(values)))
