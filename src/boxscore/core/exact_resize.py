"""The input transform of an imported model, which gives it the same pixels as its own tool does.

The three libraries' bilinear filters differ, and even a difference of 1/255 can change which of two
overlapping boxes survives non-maximum suppression.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from PIL import Image

from boxscore.core.transforms import ImageBatch, Resize

Interpolation = Literal["opencv", "pillow", "torch"]
Alignment = Literal["centre", "top_left"]

_OPENCV_WEIGHT_SCALE = 2048
_BLOCK_ROWS = 32


@dataclass(frozen=True, kw_only=True)
class ExactResize(Resize):
    """A `Resize` from the image at its full size. With the `torch` filter, its arrays are float32."""

    interpolation: Interpolation
    align: Alignment = "centre"
    pad_value: int = 0
    pad_multiple: int | None = None
    """Pad each side only to a multiple of this, so that the input shape varies. None pads it in full."""

    @property
    def decode_wh(self) -> None:
        return None

    def compute_shapes(self, sizes_wh: np.ndarray) -> np.ndarray:
        input_wh = np.broadcast_to([self.width, self.height], sizes_wh.shape)
        if self.pad_multiple:
            content_wh = self._compute_content_wh(sizes_wh)
            input_wh = content_wh + (input_wh - content_wh) % self.pad_multiple
        return np.column_stack([input_wh[:, ::-1], np.full(len(sizes_wh), 3)])

    def compute_content_boxes(self, sizes_wh: np.ndarray) -> np.ndarray:
        content_wh = self._compute_content_wh(sizes_wh)
        padding_wh = self.compute_shapes(sizes_wh)[:, 1::-1] - content_wh
        top_left = padding_wh // 2 if self.align == "centre" else np.zeros_like(padding_wh)
        return np.concatenate([top_left, top_left + content_wh], axis=1)

    def resize_image(self, image: np.ndarray, size_wh: tuple[int, int]) -> np.ndarray:
        sizes_wh = np.array([size_wh])
        left, top, right, bottom = self.compute_content_boxes(sizes_wh)[0].tolist()
        dtype = np.float32 if self.interpolation == "torch" else np.uint8
        pixels = np.full(self.compute_shapes(sizes_wh)[0], self.pad_value, dtype)
        if image.shape[:2] != (bottom - top, right - left):
            image = _FILTERS[self.interpolation](image, right - left, bottom - top)
        pixels[top:bottom, left:right] = image
        return pixels

    def iter_model_inputs(self, pixels: ImageBatch, sizes_wh: np.ndarray) -> Iterator[np.ndarray]:
        return (image[None] for image in pixels)


def _resize_like_pillow(image: np.ndarray, width: int, height: int) -> np.ndarray:
    return np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR))


def _resize_like_opencv(image: np.ndarray, width: int, height: int) -> np.ndarray:
    """Return the same bytes as `cv2.resize` with `INTER_LINEAR`, which computes in fixed point."""

    def convert_weights(weights: np.ndarray) -> np.ndarray:
        return np.rint(weights * _OPENCV_WEIGHT_SCALE).astype(np.int32)

    blocks = []
    for rows, weights in _iter_row_pairs(image, width, height, convert_weights):
        rows >>= 4
        rows *= weights
        rows >>= 16
        blocks.append(((rows[0] + rows[1] + 2) >> 2).astype(np.uint8))
    return np.concatenate(blocks).reshape(height, width, 3)


def _resize_like_torch(image: np.ndarray, width: int, height: int) -> np.ndarray:
    """Return the unrounded result of torch's bilinear `interpolate` without antialiasing."""
    blocks = [(rows * weights).sum(0) for rows, weights in _iter_row_pairs(image, width, height, np.asarray)]
    return np.concatenate(blocks).reshape(height, width, 3)


def _iter_row_pairs(
    image: np.ndarray, width: int, height: int, convert_weights: Callable[[np.ndarray], np.ndarray]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the two source rows of each output row, for blocks of B rows that fit the CPU cache.

    The rows (2, B, 3 * `width`) are resized horizontally, and come with their vertical weights (2, B, 1).
    """
    row_indices, row_weights = _compute_sample_positions(image.shape[0], height)
    column_indices, column_weights = _compute_sample_positions(image.shape[1], width)
    left, right = (column_indices[..., None] * 3 + np.arange(3)).reshape(2, -1)
    left_weights, right_weights = convert_weights(column_weights).repeat(3, axis=1)
    for start in range(0, height, _BLOCK_ROWS):
        block = slice(start, start + _BLOCK_ROWS)
        distinct, inverse = np.unique(row_indices[:, block], return_inverse=True)
        rows = image[distinct].reshape(len(distinct), -1)
        resized = rows.take(left, axis=1, mode="clip") * left_weights
        resized += rows.take(right, axis=1, mode="clip") * right_weights
        yield resized[inverse], convert_weights(row_weights[:, block, None])


def _compute_sample_positions(source_length: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the source indices (2, `length`) around each output pixel's centre, and their weights."""
    centres = ((np.arange(length) + 0.5) * (source_length / length) - 0.5).astype(np.float32)
    starts = np.floor(centres)
    indices = np.stack([starts, starts + 1]).astype(np.intp).clip(0, source_length - 1)
    return indices, np.stack([1 - (centres - starts), centres - starts])


_FILTERS = {"opencv": _resize_like_opencv, "pillow": _resize_like_pillow, "torch": _resize_like_torch}
