"""Input transforms, which map an image to model inputs and map the model's detections back to the image."""

import math
import platform
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from PIL import Image

from boxscore.core.boxes import Detections
from boxscore.core.samples import ValueRange

type ImageBatch = Sequence[np.ndarray] | np.ndarray
"""N arrays from `resize_image`: a list, or one array (N, H, W, 3) if their shapes are equal."""


class InputTransform(Protocol):
    """Maps each image to one or more model inputs, and merges their detections.

    `resize_image` runs where images are decoded, and returns one array per image. The other methods
    run next to the engine, on a batch of N such arrays, which yields M ≥ N model inputs. `sizes_wh` (N, 2)
    holds the full sizes of those images. A transform must be hashable: models with equal transforms share
    their pixels.
    """

    @property
    def max_pixel_count(self) -> int:
        """About the largest H × W of an array from `resize_image`, whatever the image's size."""

    @property
    def decode_wh(self) -> tuple[int, int] | None:
        """The minimum size to which the decoder may downscale an image, or None for its full size."""

    @property
    def value_range(self) -> ValueRange | None:
        """The decoder's mapping of high-bit-depth samples to 8 bits, or None for its default."""

    def compute_shapes(self, sizes_wh: np.ndarray) -> np.ndarray:
        """Return the shape (N, 3) of each image's array from `resize_image`."""

    def resize_image(self, image: np.ndarray, size_wh: tuple[int, int]) -> np.ndarray:
        """Return a uint8 array (H, W, 3) for a decoded RGB `image` whose full size is `size_wh`."""

    def count_model_inputs(self, sizes_wh: np.ndarray) -> np.ndarray:
        """Return the number of model inputs (N,) of each image."""

    def iter_model_inputs(self, pixels: ImageBatch, sizes_wh: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the M model inputs of `pixels`, ordered by image, in bounded batches of one shape."""

    def merge_detections(self, detections: Detections, sizes_wh: np.ndarray) -> Detections:
        """Convert `detections` for M inputs, in input pixels, to detections for N images, in image pixels."""


@dataclass(frozen=True)
class Resize:
    """The `InputTransform` with one model input per image. `model.json` stores its fields as `preprocessing`.

    - `stretch` fills `width` × `height`.
    - `letterbox` keeps the aspect ratio, and centres the image on black.
    - `unpadded` keeps the aspect ratio within `width` × `height`, or `height` × `width` for a portrait image.
      The model receives no padding, so its input shape varies.
    """

    width: int
    height: int
    fit: Literal["stretch", "letterbox", "unpadded"] = "stretch"
    value_range: ValueRange | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape (H, W, 3) of every array from `resize_image`."""
        return (self.width if self.fit == "unpadded" else self.height), self.width, 3

    @property
    def max_pixel_count(self) -> int:
        return math.prod(self.shape[:2])

    @property
    def decode_wh(self) -> tuple[int, int] | None:
        # JPEG scales are powers of two, and upscaling by a quarter is cheaper than decoding 4x the pixels.
        width = self.height if self.fit == "unpadded" else self.width
        return width * 4 // 5, self.height * 4 // 5

    def compute_shapes(self, sizes_wh: np.ndarray) -> np.ndarray:
        return np.tile(self.shape, (len(sizes_wh), 1))

    def resize_image(self, image: np.ndarray, size_wh: tuple[int, int]) -> np.ndarray:
        if self.fit == "stretch":
            return resize_bilinear(image, self.width, self.height)
        left, top, right, bottom = self.compute_content_boxes(np.array([size_wh]))[0].tolist()
        pixels = np.zeros(self.shape, np.uint8)
        pixels[top:bottom, left:right] = resize_bilinear(image, right - left, bottom - top)
        return pixels

    def count_model_inputs(self, sizes_wh: np.ndarray) -> np.ndarray:
        return np.ones(len(sizes_wh), int)

    def iter_model_inputs(self, pixels: ImageBatch, sizes_wh: np.ndarray) -> Iterator[np.ndarray]:
        if self.fit != "unpadded":
            yield np.stack(pixels) if isinstance(pixels, Sequence) else pixels
            return
        for image, (_, _, width, height) in zip(pixels, self.compute_content_boxes(sizes_wh), strict=True):
            yield image[None, :height, :width]

    def merge_detections(self, detections: Detections, sizes_wh: np.ndarray) -> Detections:
        return detections._replace(boxes=self.map_boxes_to_image(detections.boxes, sizes_wh))

    def compute_content_boxes(self, sizes_wh: np.ndarray) -> np.ndarray:
        """Return the box (N, 4) that each image of `sizes_wh` (N, 2) covers, in input pixels."""
        content_wh = self._compute_content_wh(sizes_wh)
        padding_wh = np.array([self.width, self.height]) - content_wh
        top_left = padding_wh // 2 if self.fit == "letterbox" else np.zeros_like(content_wh)
        return np.concatenate([top_left, top_left + content_wh], axis=1)

    def map_boxes_to_input(self, boxes: np.ndarray, sizes_wh: np.ndarray) -> np.ndarray:
        """Convert `boxes` (N, K, 4) from the pixels of images of `sizes_wh` (N, 2) to input pixels."""
        scale, offset = self._compute_scale_and_offset(sizes_wh)
        return boxes * scale + offset

    def map_boxes_to_image(self, boxes: np.ndarray, sizes_wh: np.ndarray) -> np.ndarray:
        """Convert `boxes` (N, K, 4) from input pixels to image pixels, clipped to `sizes_wh` (N, 2)."""
        scale, offset = self._compute_scale_and_offset(sizes_wh)
        return ((boxes - offset) / scale).clip(0, np.tile(sizes_wh, 2)[:, None])

    def _compute_content_wh(self, sizes_wh: np.ndarray) -> np.ndarray:
        input_wh = np.array([self.width, self.height])
        if self.fit == "stretch":
            return np.broadcast_to(input_wh, sizes_wh.shape)
        sides = np.sort(sizes_wh)[:, ::-1] if self.fit == "unpadded" else sizes_wh
        scale = (input_wh / sides).min(axis=1, keepdims=True)
        return (sizes_wh * scale).round().clip(min=1).astype(int)

    def _compute_scale_and_offset(self, sizes_wh: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        content_boxes = self.compute_content_boxes(sizes_wh)
        scale = (content_boxes[:, 2:] - content_boxes[:, :2]) / sizes_wh
        return np.tile(scale, 2)[:, None], np.tile(content_boxes[:, :2], 2)[:, None]


def resize_bilinear(image: np.ndarray, width: int, height: int) -> np.ndarray:
    """Match Pillow's antialiased bilinear filter to within 1/255, in a quarter of its time."""
    if image.shape[:2] == (height, width):
        return image
    if platform.machine() == "aarch64":  # cykooz_resizer has no wheel for Linux on Arm
        return np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR))
    from cykooz_resizer import FilterType, ImageData, PixelType, ResizeAlg, ResizeOptions, Resizer

    source = ImageData(image.shape[1], image.shape[0], PixelType.U8x3, image.tobytes())
    target = ImageData(width, height, PixelType.U8x3)
    Resizer().resize(source, target, ResizeOptions(ResizeAlg.convolution(FilterType.bilinear)))
    return np.frombuffer(target.get_buffer(), np.uint8).reshape(height, width, 3)
