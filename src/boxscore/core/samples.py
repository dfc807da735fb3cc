"""The raw samples of images that are not 8-bit RGB or greyscale, and their mapping to 8 bits.

Pillow truncates 16-bit colour to its high byte, and cannot open a TIFF with float colour or many bands.
"""

import io
import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from tifffile import TiffFile

ValueRange = tuple[float, float]
"""The sample values that map to 0 and 255. The mapping is linear, and equal for all bands."""

_8_BIT_RANGE = (0.0, 255.0)
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_PNG_BAND_COUNTS = {0: 1, 2: 3, 4: 2, 6: 4}  # by colour type
_GREY_OR_RGB = (0, 1, 2)  # values of the TIFF tag PhotometricInterpretation
_CHUNK_SAMPLES = 4_000_000
_CLIPPED_PIXEL_FRACTION, _CLIPPED_IMAGE_FRACTION = 0.0005, 0.02

# These log the defects of a file without its name. The decoder reports them as exceptions.
for _logger_name in ("tifffile", "imagecodecs", "PIL.TiffImagePlugin"):
    logging.getLogger(_logger_name).addHandler(logging.NullHandler())


@dataclass(frozen=True)
class RawImage:
    """The header of a TIFF or PNG that has more than 8 bits per sample, or extra bands."""

    width: int
    height: int
    band_count: int
    dtype: np.dtype
    read_samples: Callable[[], np.ndarray]
    """Decode the samples (H, W, bands), in the stored orientation."""
    orientation: int | None = None
    """None for a PNG, whose EXIF may follow the pixels."""
    nodata: float = math.nan
    """The value that marks missing samples in a GeoTIFF."""

    @property
    def byte_count(self) -> int:
        return self.width * self.height * self.band_count * self.dtype.itemsize


def open_raw_image(data: bytes) -> RawImage | None:
    """Parse the header of the image file `data`. Return None unless it is a valid `RawImage`."""
    if data.startswith(_PNG_SIGNATURE) and data[24:25] == b"\x10":
        width, height = int.from_bytes(data[16:20]), int.from_bytes(data[20:24])
        band_count = _PNG_BAND_COUNTS.get(int.from_bytes(data[25:26]), 1)
        return RawImage(width, height, band_count, np.dtype(np.uint16), partial(_read_png_samples, data))
    if data.startswith(_TIFF_SIGNATURES):
        with suppress(Exception):  # tifffile raises many types for a damaged header
            return _open_raw_tiff(data)
    return None


def count_extra_pages(data: bytes) -> int:
    """Return the number of pages of a TIFF after the first, without its overviews and masks, or else 0."""
    if data.startswith(_TIFF_SIGNATURES):
        with suppress(Exception):
            return sum(not (page.is_reduced or page.is_mask) for page in _list_tiff_pages(data)[1:])
    return 0


def _open_tiff(data: bytes) -> "TiffFile":
    from tifffile import TiffFile

    return TiffFile(io.BytesIO(data))


def _list_tiff_pages(data: bytes) -> list[Any]:
    return [page.aspage() for page in _open_tiff(data).pages]


def _open_raw_tiff(data: bytes) -> RawImage | None:
    page = _open_tiff(data).pages.first
    is_plain = page.bitspersample <= 8 and page.samplesperpixel == (3 if page.photometric == 2 else 1)
    if is_plain or page.photometric not in _GREY_OR_RGB or page.dtype is None or page.dtype.kind not in "uif":
        return None

    def read_samples() -> np.ndarray:
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # (separate bands, H, W, interleaved bands)
        return planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)

    return RawImage(
        page.imagewidth,
        page.imagelength,
        page.samplesperpixel,
        page.dtype,
        read_samples,
        int(page.tags.valueof("Orientation", 1)),
        float(page.tags.valueof("GDAL_NODATA", "nan")),
    )


def _read_png_samples(data: bytes) -> np.ndarray:
    from imagecodecs import png_decode

    return np.atleast_3d(png_decode(data))


def select_visible_bands(samples: np.ndarray) -> np.ndarray:
    """Return the first three bands of `samples` (H, W, bands), or the first (H, W) if there are fewer."""
    return samples[..., :3] if samples.shape[2] >= 3 else samples[..., 0]


def compute_default_range(samples: np.ndarray) -> ValueRange:
    """Return the range for a model that stores none: 16 bits, or 0 to 1 for floats, up to the maximum."""
    max_value = np.max(samples, where=np.isfinite(samples), initial=0)
    return 0.0, max(1.0 if samples.dtype.kind == "f" else 65535.0, float(max_value))


def scale_to_8_bit(samples: np.ndarray, value_range: ValueRange | None) -> np.ndarray:
    """Map `samples` (H, ...) to uint8. NaN and infinity become 0, and uint8 samples are unchanged."""
    if samples.dtype == np.uint8:
        return samples
    low, high = value_range or compute_default_range(samples)
    pixels, row_count = np.empty(samples.shape, np.uint8), max(_CHUNK_SAMPLES // samples[0].size, 1)
    for start in range(0, len(samples), row_count):
        with np.errstate(over="ignore"):
            values = (samples[start : start + row_count].astype(np.float32) - low) * (255 / (high - low))
        pixels[start : start + row_count] = np.nan_to_num(values, posinf=0, neginf=0).round().clip(0, 255)
    return pixels


def measure_samples(samples: np.ndarray, nodata: float) -> ValueRange | None:
    """Return the range of `samples` (H, W, bands) without outliers, or None if they need no mapping."""
    step = math.ceil(math.sqrt(samples.size / _CHUNK_SAMPLES))
    samples = samples[::step, ::step]
    if samples.dtype == np.uint8:
        # Writers tag a fourth band as alpha by default. Real alpha is mostly transparent or opaque.
        has_alpha = samples.shape[2] in (2, 4) and np.isin(samples[..., -1], (0, 255)).mean() > 0.5
        return None if has_alpha else _8_BIT_RANGE
    values = select_visible_bands(samples)
    if not (values := values[np.isfinite(values) & (values != nodata)].astype(float)).size:
        return None
    for fraction in (_CLIPPED_PIXEL_FRACTION, 0):
        low, high = np.quantile(values, [fraction, 1 - fraction]).tolist()
        if low < high:
            return low, high
    return None


def merge_value_ranges(ranges: Sequence[ValueRange]) -> ValueRange | None:
    """Return one range that covers the `ranges` of all images but a few outliers, or None without any."""
    if not ranges:
        return None
    lows, highs = np.transpose([bounds for bounds in ranges if bounds != _8_BIT_RANGE] or ranges)
    return (
        float(np.quantile(lows, _CLIPPED_IMAGE_FRACTION, method="nearest")),
        float(np.quantile(highs, 1 - _CLIPPED_IMAGE_FRACTION, method="nearest")),
    )
