"""Batched JPEG decoding and resizing on a GPU, with nvJPEG. The same code runs on a CPU device in tests."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.io import ImageReadMode, decode_jpeg

from boxscore.core.baseline_jpeg import MAX_JPEG_PIXELS, BaselineJpeg
from boxscore.core.transforms import Resize

_FLIPPED_DIMS = {2: [-1], 3: [-2, -1], 4: [-2], 6: [-1], 7: [-2, -1], 8: [-2]}
"""By EXIF orientation. Orientations 5 to 8 are transposed first."""

warnings.filterwarnings("ignore", "The given buffer is not writable", module=__name__)  # it is only read


def should_decode_on(device: str) -> bool:
    """Return False for a GPU without a hardware JPEG decoder, which came with the A100 and then with Ada.

    On such a GPU, nvJPEG does the Huffman decoding on the CPU and synchronizes after every image.
    """
    if device == "cpu":
        return True
    capability = torch.cuda.get_device_capability(device)
    return capability == (8, 0) or capability >= (8, 9)


class DeviceBatch:
    """The pixels of `image_count` images for each of `transforms`, on `device`. They are black at first."""

    def __init__(self, transforms: Sequence[Resize], image_count: int, device: str) -> None:
        self._device = torch.device(device)
        self.pixels = {
            transform: torch.zeros((image_count, *transform.shape), dtype=torch.uint8, device=device)
            for transform in transforms
        }

    def upload_images(self, transform: Resize, images: Mapping[int, np.ndarray]) -> None:
        """Store results of `transform.resize_image`, by image index."""
        if images:
            stacked = torch.from_numpy(np.stack(list(images.values())))
            self.pixels[transform][list(images)] = stacked.to(self._device)

    def decode_jpegs(self, jpegs: Mapping[int, BaselineJpeg]) -> list[int]:
        """Decode and store `jpegs`, by image index. Return the indices of those that the device rejects."""
        rejected = []
        for chunk in _iter_chunks(jpegs):
            with suppress(RuntimeError):
                self._decode_chunk(chunk)
                continue
            for index, jpeg in chunk.items():  # the error does not identify the file
                try:
                    self._decode_chunk({index: jpeg})
                except RuntimeError:
                    rejected.append(index)
        return rejected

    def _decode_chunk(self, jpegs: Mapping[int, BaselineJpeg]) -> None:
        if self._device.type == "cuda":  # nvJPEG's stream may write to memory that queued kernels still read
            torch.cuda.synchronize(self._device)
        encoded = [torch.frombuffer(jpeg.data, dtype=torch.uint8) for jpeg in jpegs.values()]
        decoded = dict(zip(jpegs, decode_jpeg(encoded, ImageReadMode.RGB, self._device), strict=True))
        groups = defaultdict(list)  # images of equal size and orientation share kernel launches
        for index, jpeg in jpegs.items():
            groups[jpeg.metadata].append(index)
        group_sizes = [len(indices) for indices in groups.values()]
        sizes_wh = np.array([metadata[:2] for metadata in groups])
        for transform, pixels in self.pixels.items():
            outputs = pixels.new_zeros((len(jpegs), *transform.shape))
            boxes = transform.compute_content_boxes(sizes_wh).tolist()
            for indices, box, output in zip(groups.values(), boxes, outputs.split(group_sizes), strict=True):
                jpeg, (left, top, right, bottom) = jpegs[indices[0]], box
                output[:, top:bottom, left:right] = _resize_images(
                    torch.stack([decoded[index] for index in indices]),
                    jpeg.compute_reduction(transform.decode_wh),
                    jpeg.metadata.orientation,
                    (bottom - top, right - left),
                )
            pixels[list(chain.from_iterable(groups.values()))] = outputs


def _iter_chunks(jpegs: Mapping[int, BaselineJpeg]) -> Iterator[dict[int, BaselineJpeg]]:
    """Split `jpegs` into chunks of at most `MAX_JPEG_PIXELS`, which bounds the device memory."""
    chunk: dict[int, BaselineJpeg] = {}
    pixel_count = 0
    for index, jpeg in jpegs.items():
        image_pixel_count = jpeg.metadata.width * jpeg.metadata.height
        if chunk and pixel_count + image_pixel_count > MAX_JPEG_PIXELS:
            yield chunk
            chunk, pixel_count = {}, 0
        chunk[index] = jpeg
        pixel_count += image_pixel_count
    if chunk:
        yield chunk


def _resize_images(images: Tensor, reduction: int, orientation: int, size_hw: tuple[int, int]) -> Tensor:
    """Convert uint8 `images` (N, 3, H, W), as stored, to upright images (N, *size_hw, 3) in [0, 255].

    The steps are those of the CPU decoder, with which the model was trained. Its reduced-scale decoding
    averages blocks of `reduction` × `reduction` pixels.
    """
    images = images.float()
    if reduction > 1:
        images = F.avg_pool2d(images, reduction, ceil_mode=True)
    if orientation > 4:
        images = images.transpose(-2, -1)
    if orientation in _FLIPPED_DIMS:
        images = images.flip(_FLIPPED_DIMS[orientation])
    images = F.interpolate(images, size_hw, mode="bilinear", antialias=True)
    return images.round_().permute(0, 2, 3, 1)
