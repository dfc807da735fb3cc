"""The input transform for objects that are too small for a whole-image input (Akyon et al., 2022)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched
from typing import Literal

import numpy as np

from boxscore.core.boxes import Detections, concat_detections
from boxscore.core.images import MAX_FULL_SCALE_PIXELS
from boxscore.core.samples import ValueRange
from boxscore.core.seams import merge_across_seams
from boxscore.core.transforms import ImageBatch, Resize, resize_bilinear

_MAX_BATCH_PIXELS = 8 << 20
_OVERSIZED_SCALE = 0.5  # the decoder's scale for an image above MAX_FULL_SCALE_PIXELS


@dataclass(frozen=True)
class Tiles:
    """An `InputTransform` that covers an image with overlapping tiles, plus one input of the whole image.

    `model.json` stores its fields as `preprocessing`. A window is the box that one model input shows, in the
    pixels of the array from `resize_image`. Any part of a window outside that array is black.
    """

    width: int
    height: int
    scale: float
    """A tile's pixels per image pixel."""
    overlap: int
    """The minimum overlap of adjacent tiles, in input pixels."""
    fit: Literal["tiles"] = "tiles"
    value_range: ValueRange | None = None

    def __post_init__(self) -> None:
        if not 0 < self.scale <= 1:
            raise ValueError(f"scale={self.scale} must be above 0 and at most 1")
        if not 0 < self.overlap <= min(self.width, self.height) / 2:
            raise ValueError(f"overlap={self.overlap} must be above 0 and at most half of width and height")

    @property
    def decode_wh(self) -> None:
        return None

    @property
    def max_pixel_count(self) -> int:
        return MAX_FULL_SCALE_PIXELS

    def compute_shapes(self, sizes_wh: np.ndarray) -> np.ndarray:
        return np.insert(self._compute_resized_wh(sizes_wh)[:, ::-1], 2, 3, axis=1)

    def resize_image(self, image: np.ndarray, size_wh: tuple[int, int]) -> np.ndarray:
        return resize_bilinear(image, *self._compute_resized_wh(np.array(size_wh)).tolist())

    def count_model_inputs(self, sizes_wh: np.ndarray) -> np.ndarray:
        tile_counts = self._count_tiles_per_axis(sizes_wh).prod(-1)
        return tile_counts + (tile_counts > 1)

    def iter_model_inputs(self, pixels: ImageBatch, sizes_wh: np.ndarray) -> Iterator[np.ndarray]:
        model_inputs = (
            self.extract_window(image, window)
            for image, size_wh in zip(pixels, sizes_wh, strict=True)
            for window in self.compute_windows(size_wh)
        )
        return map(np.stack, batched(model_inputs, math.ceil(_MAX_BATCH_PIXELS / (self.width * self.height))))

    def merge_detections(self, detections: Detections, sizes_wh: np.ndarray) -> Detections:
        stops = self.count_model_inputs(sizes_wh).cumsum().tolist()
        return concat_detections(
            self._merge_image(Detections(*(array[start:stop] for array in detections)), size_wh)
            for start, stop, size_wh in zip([0, *stops[:-1]], stops, sizes_wh, strict=True)
        )

    def compute_windows(self, size_wh: np.ndarray) -> np.ndarray:
        """Return the windows (M, 4) of an image: evenly spaced tiles by row, and then the whole image.

        An image that fits in one tile has only that window.
        """
        resized_wh, tile_wh = self._compute_resized_wh(size_wh), self._compute_tile_wh(size_wh)
        last_origin, counts = (resized_wh - tile_wh).clip(min=0), self._count_tiles_per_axis(size_wh)
        lefts, tops = (np.linspace(0, last_origin[axis], counts[axis]).round() for axis in (0, 1))
        origins = np.stack(np.meshgrid(lefts, tops), axis=-1).reshape(-1, 2)
        tiles = np.hstack([origins, origins + tile_wh])
        if len(tiles) == 1:
            return tiles
        input_wh = np.array([self.width, self.height])
        content_wh = (resized_wh * (input_wh / resized_wh).min()).round().clip(min=1)
        return np.vstack([tiles, [0, 0, *(resized_wh * input_wh / content_wh)]])

    def extract_window(self, pixels: np.ndarray, window: np.ndarray) -> np.ndarray:
        """Return the model input (height, width, 3) for `window` (4,) of the resized image `pixels`."""
        left, top, right, bottom = window.round().astype(int).tolist()
        content = pixels[top:bottom, left:right]
        content_wh = content.shape[1::-1] / self.compute_window_scales(window)[:2]
        width, height = content_wh.round().clip(min=1).astype(int).tolist()
        model_input = np.zeros((self.height, self.width, 3), np.uint8)
        model_input[:height, :width] = resize_bilinear(content, width, height)
        return model_input

    def compute_window_scales(self, windows: np.ndarray) -> np.ndarray:
        """Return the resized image's pixels per input pixel, for each coordinate of `windows` (..., 4)."""
        return np.tile((windows[..., 2:] - windows[..., :2]) / (self.width, self.height), 2)

    def map_boxes_to_input(self, boxes: np.ndarray, sizes_wh: np.ndarray) -> np.ndarray:
        """Convert `boxes` (N, K, 4) from the pixels of images of `sizes_wh` (N, 2) to the resized images'."""
        return boxes * np.tile(self._compute_resized_wh(sizes_wh) / sizes_wh, 2)[:, None]

    def _merge_image(self, detections: Detections, size_wh: np.ndarray) -> Detections:
        windows, resized_wh = self.compute_windows(size_wh), self._compute_resized_wh(size_wh)
        scales = self.compute_window_scales(windows)
        boxes = detections.boxes * scales[:, None] + np.tile(windows[:, None, :2], 2)
        merged = merge_across_seams(
            detections._replace(boxes=boxes),
            np.minimum(windows, np.tile(resized_wh, 2)),
            scales.max(1),
            self.overlap * scales[0, 0],
        )
        return merged._replace(boxes=merged.boxes * np.tile(size_wh, 2) / np.tile(resized_wh, 2))

    def _compute_resize_scale(self, sizes_wh: np.ndarray) -> np.ndarray:
        """Return the scale (..., 1) of `resize_image`. `extract_window` upscales an oversized image."""
        pixel_counts = sizes_wh.prod(-1, keepdims=True, dtype=float) * self.scale**2
        return np.where(pixel_counts > MAX_FULL_SCALE_PIXELS, _OVERSIZED_SCALE, self.scale)

    def _compute_resized_wh(self, sizes_wh: np.ndarray) -> np.ndarray:
        return np.ceil(sizes_wh * self._compute_resize_scale(sizes_wh)).astype(int)

    def _compute_tile_wh(self, sizes_wh: np.ndarray) -> np.ndarray:
        return (self._compute_resize_scale(sizes_wh) / self.scale * (self.width, self.height)).round()

    def _count_tiles_per_axis(self, sizes_wh: np.ndarray) -> np.ndarray:
        overlap = np.ceil(self._compute_resize_scale(sizes_wh) / self.scale * self.overlap)
        counts = (self._compute_resized_wh(sizes_wh) - overlap) / (self._compute_tile_wh(sizes_wh) - overlap)
        return np.ceil(counts).clip(min=1).astype(int)


type Preprocessing = Resize | Tiles
"""The input transforms that a model card can store."""
