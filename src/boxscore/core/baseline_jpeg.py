"""Recognition of the JPEG files that every decoder, including a GPU's, renders as `decode_image` does."""

from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from PIL.JpegImagePlugin import JpegImageFile

from boxscore.core.exif import read_capture_time
from boxscore.core.images import ImageMetadata, open_intact_jpeg

MAX_JPEG_PIXELS = 25_000_000
"""For a larger image, the CPU decoder's reduced scales need far less memory."""
_MIN_SIDE, _MAX_SIDE = 32, 16384
_BASELINE_FRAME, _HUFFMAN_TABLES, _QUANTIZATION_TABLES, _SCAN = 0xC0, 0xC4, 0xDB, 0xDA
_REQUIRED_MARKERS = {_BASELINE_FRAME, _HUFFMAN_TABLES, _QUANTIZATION_TABLES, _SCAN}
_OPTIONAL_MARKERS = {0xDD, 0xFE, *range(0xE0, 0xF0)}  # restart interval, comment and application data
_SAMPLING_FACTORS = {  # of each component: greyscale, 4:4:4, 4:2:2 and 4:2:0
    ((1, 1),),
    *((luma, (1, 1), (1, 1)) for luma in ((1, 1), (2, 1), (2, 2))),
}


class BaselineJpeg(NamedTuple):
    """A complete 8-bit YCbCr or greyscale JPEG with one Huffman-coded scan."""

    data: bytes
    metadata: ImageMetadata
    captured_at: datetime | None

    def compute_reduction(self, min_size_wh: tuple[int, int] | None) -> int:
        """Return the factor by which `decode_image` downscales this image for `min_size_wh`."""
        if not min_size_wh:
            return 1
        limit = min(self.metadata.width // min_size_wh[0], self.metadata.height // min_size_wh[1])
        return next((factor for factor in (8, 4, 2) if factor <= limit), 1)


def parse_baseline_jpeg(data: bytes) -> BaselineJpeg | None:
    """Return the header of the image file `data`, or None if only `decode_image` may decode it."""
    if set(_iter_header_markers(data)) - _OPTIONAL_MARKERS != _REQUIRED_MARKERS:
        return None
    if not (opened := open_intact_jpeg(data)):
        return None
    image, metadata = opened
    width, height, _ = metadata
    if min(width, height) < _MIN_SIDE or max(width, height) > _MAX_SIDE or width * height > MAX_JPEG_PIXELS:
        return None
    return BaselineJpeg(data, metadata, read_capture_time(image)) if _has_common_layout(image) else None


def _iter_header_markers(data: bytes) -> Iterator[int]:
    """Yield the marker of each segment up to the first scan. Stop at the first byte outside a segment."""
    offset = 2
    while offset + 4 <= len(data) and data[offset] == 0xFF:
        yield data[offset + 1]
        if data[offset + 1] == _SCAN:
            return
        offset += 2 + int.from_bytes(data[offset + 2 : offset + 4])


def _has_common_layout(image: JpegImageFile) -> bool:
    """Return whether the components of `image` are YCbCr or grey, with a common chroma subsampling."""
    component_ids = [component[0] for component in image.layer]
    is_rgb = len(component_ids) == 3 and (
        image.info.get("adobe_transform") == 0 or component_ids == [*b"RGB"]
    )
    return not is_rgb and tuple(component[1:3] for component in image.layer) in _SAMPLING_FACTORS
