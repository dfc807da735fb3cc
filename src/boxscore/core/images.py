"""The image decoder, which converts a file's bytes to RGB pixels with the EXIF orientation applied."""

import hashlib
import io
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import Image, ImageFile, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from boxscore.core.exif import read_capture_time, read_orientation
from boxscore.core.memory import reserve_memory
from boxscore.core.samples import (
    RawImage,
    ValueRange,
    compute_default_range,
    measure_samples,
    open_raw_image,
    scale_to_8_bit,
    select_visible_bands,
)
from boxscore.errors import BoxscoreError

HEIF_SUFFIXES = (".heic", ".heif", ".hif")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif"),
    *HEIF_SUFFIXES,
)
MAX_PIXELS = 256_000_000
MAX_FULL_SCALE_PIXELS = 64_000_000
"""A larger image is downscaled as it is decoded."""

_MAX_DOWNSCALE_FACTOR = 8
_TILE_PIXELS = 4_000_000
# The working memory of codecs that buffer a whole image in addition to Pillow's own copy.
_CODEC_BYTES_PER_PIXEL = {"WEBP": 12, "AVIF": 8, "HEIF": 8}

# Pillow selects a decoder by content. Without this allowlist, it would pass PostScript to Ghostscript.
_SUPPORTED_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF", "AVIF", "HEIF")
_TOO_LARGE_MESSAGE = f"it exceeds the limit of {MAX_PIXELS // 1_000_000} megapixels"
_JPEG_START_MARKER, _JPEG_END_MARKER = b"\xff\xd8", b"\xff\xd9"
_MARKER_AFTER_SCAN = re.compile(rb"\xff[^\x00\xd0-\xd7]")
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow's limit is below MAX_PIXELS. Its warnings name no file, and `decode_image` handles their causes.
if Image.MAX_IMAGE_PIXELS:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.(Tiff|Jpeg)ImagePlugin")


class UnreadableImageError(Exception):
    """The bytes are not a usable image, so a retry cannot succeed."""


class ImageMemoryError(BoxscoreError, MemoryError):
    """An image could not be decoded in the available memory. A retry with more memory may succeed."""


class ImageMetadata(NamedTuple):
    """An image's full size as displayed, and the EXIF orientation (1 to 8) that was applied."""

    width: int
    height: int
    orientation: int = 1


@dataclass(frozen=True)
class DecodedImage:
    pixels: np.ndarray
    """Upright uint8 RGB (H, W, 3), possibly smaller than the size in `metadata`."""
    metadata: ImageMetadata
    captured_at: datetime | None = None
    """The capture time in the file's EXIF."""

    @property
    def image(self) -> Image.Image:
        return Image.fromarray(self.pixels)


class _ZeroCopyReader(io.BytesIO):
    """Pillow measures a stream with `getbuffer`, for which `BytesIO` would copy the whole file."""

    def getbuffer(self) -> memoryview:
        return memoryview(self.getvalue())


def compute_content_hash(data: bytes) -> str:
    """Return the first 32 hexadecimal digits of the SHA-256 of `data`."""
    return hashlib.sha256(data).hexdigest()[:32]


def open_image(data: bytes) -> ImageFile.ImageFile:
    """Parse the header of the image file `data`, without decoding its pixels."""
    if not data:
        raise UnreadableImageError("the file is empty")
    try:
        image = _open_supported_format(data)
        if image.format == "TIFF" and b"tiff:Orientation" in (xmp := image.info.get("xmp", b"")):
            image = _open_supported_format(data.replace(xmp, b" " * len(xmp)))  # Pillow would apply it
    except UnidentifiedImageError:
        raise UnreadableImageError(
            f"it is not an image in a supported format ({', '.join(_SUPPORTED_FORMATS)})"
        ) from None
    except Image.DecompressionBombError:
        raise UnreadableImageError(_TOO_LARGE_MESSAGE) from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's plugins raise different exception types
        raise UnreadableImageError(f"its header is damaged: {error}") from error
    if image.width * image.height > MAX_PIXELS:
        raise UnreadableImageError(_TOO_LARGE_MESSAGE)
    return image


def _open_supported_format(data: bytes) -> ImageFile.ImageFile:
    if data[4:8] != b"ftyp":  # the signature of both AVIF and HEIF
        return Image.open(_ZeroCopyReader(data), formats=_SUPPORTED_FORMATS[:-1])
    _register_heif_plugin()
    return Image.open(_ZeroCopyReader(data), formats=_SUPPORTED_FORMATS)


@cache
def _register_heif_plugin() -> None:
    from pillow_heif import register_heif_opener

    register_heif_opener()


def decode_image(
    data: bytes, min_size_wh: tuple[int, int] | None = None, value_range: ValueRange | None = None
) -> DecodedImage:
    """Decode `data` as a viewer displays it, once enough memory is available.

    A JPEG is downscaled as far as `min_size_wh` allows. So is an image of any format with more than
    `MAX_FULL_SCALE_PIXELS`, by a factor of at least 2. `value_range` maps the samples of a `RawImage` to
    8 bits, and discards its extra bands, even one that is tagged as alpha.
    """
    if value_range and (raw := open_raw_image(data)) and raw.band_count > 1:
        return _decode_raw_image(data, raw, min_size_wh, value_range)
    try:
        return _decode_with_pillow(data, min_size_wh, value_range)
    except UnreadableImageError:
        if not (raw := open_raw_image(data)):
            raise
    return _decode_raw_image(data, raw, min_size_wh, value_range)


def measure_value_range(data: bytes) -> ValueRange | None:
    """Return the range of the samples of the image file `data`, or None for an ordinary 8-bit image."""
    if not (raw := open_raw_image(data)):
        return None
    with _guard_raw_decoding(raw):
        return measure_samples(raw.read_samples(), raw.nodata)


@contextmanager
def _guard_decoding(description: str, byte_count: int) -> Iterator[None]:
    """Reserve `byte_count` bytes to decode the image with `description`, and convert the codec's errors."""
    try:
        with reserve_memory(byte_count):
            yield
    except MemoryError as error:
        raise ImageMemoryError(
            f"Decoding a {description} image requires about {byte_count / 1e9:.1f} GB of "
            "memory, which is not available. Increase the memory limit or downscale the image."
        ) from error
    except Exception as error:
        raise UnreadableImageError(f"its pixels are damaged: {error}") from error


def _guard_raw_decoding(raw: RawImage) -> AbstractContextManager[None]:
    if raw.width * raw.height > MAX_PIXELS:
        raise UnreadableImageError(_TOO_LARGE_MESSAGE)
    description = f"{raw.width}×{raw.height} {raw.band_count}-band {raw.dtype}"
    return _guard_decoding(description, 2 * raw.byte_count + 10 * raw.width * raw.height)


def _decode_raw_image(
    data: bytes, raw: RawImage, min_size_wh: tuple[int, int] | None, value_range: ValueRange | None
) -> DecodedImage:
    with _guard_raw_decoding(raw):
        orientation = (
            _read_metadata(open_image(data)).orientation if raw.orientation is None else raw.orientation
        )
        orientation = orientation if orientation in _TRANSPOSES else 1
        width, height = (raw.height, raw.width) if orientation > 4 else (raw.width, raw.height)
        metadata = ImageMetadata(width, height, orientation)
        image = Image.fromarray(scale_to_8_bit(select_visible_bands(raw.read_samples()), value_range))
        decoded = _render_upright(image, metadata, min_size_wh, None)
    with suppress(UnreadableImageError):  # Pillow cannot open a TIFF with many bands
        return replace(decoded, captured_at=read_capture_time(open_image(data)))
    return decoded


def _decode_with_pillow(
    data: bytes, min_size_wh: tuple[int, int] | None, value_range: ValueRange | None
) -> DecodedImage:
    image = open_image(data)
    width, height = image.size
    # Only a PNG must be decoded to read its metadata.
    metadata = None if image.format == "PNG" else _read_metadata(image)
    if metadata and min_size_wh:
        image.draft(None, min_size_wh[::-1] if metadata.orientation > 4 else min_size_wh)
    elif width * height > MAX_FULL_SCALE_PIXELS:
        image.draft(None, (max(width // 2, 1), max(height // 2, 1)))
    byte_count = _estimate_decode_bytes(image, width * height)
    with _guard_decoding(f"{width}×{height} {image.format}", byte_count), closing(image):
        metadata, captured_at = metadata or _read_metadata(image), read_capture_time(image)
        is_oversized = image.width * image.height > MAX_FULL_SCALE_PIXELS
        if (image.format, image.mode, metadata.orientation) == ("JPEG", "RGB", 1) and not is_oversized:
            # simplejpeg gives the same pixels in half the time. Pillow, the fallback, is more lenient.
            with suppress(ValueError):
                pixels = simplejpeg.decode_jpeg(data, min_width=image.width, min_height=image.height)
                return DecodedImage(pixels, metadata, captured_at)
        return replace(_render_upright(image, metadata, min_size_wh, value_range), captured_at=captured_at)


def _estimate_decode_bytes(image: Image.Image, stored_pixel_count: int) -> int:
    """Estimate the peak memory of decoding `image`, whose size `draft` may have reduced."""
    pixel_count = image.width * image.height
    if pixel_count > MAX_FULL_SCALE_PIXELS:
        bytes_per_pixel = 4.75  # Pillow's copy, and the RGB output at half scale
    else:
        bytes_per_pixel = 10 if image.mode in ("RGB", "L") else 20  # each conversion copies the image
    codec_bytes_per_pixel = _CODEC_BYTES_PER_PIXEL.get(image.format or "", 0)
    if image.info.get("progressive"):  # libjpeg keeps every 16-bit coefficient, even for a reduced decode
        codec_bytes_per_pixel = 2 * len(image.getbands())
    return int(bytes_per_pixel * pixel_count) + codec_bytes_per_pixel * stored_pixel_count


def _select_downscale_factor(
    image: Image.Image, metadata: ImageMetadata, min_size_wh: tuple[int, int] | None
) -> int:
    if image.width * image.height <= MAX_FULL_SCALE_PIXELS:
        return 1
    max_factor = (
        min(metadata.width // min_size_wh[0], metadata.height // min_size_wh[1]) if min_size_wh else 2
    )
    return min(max(max_factor, 2), _MAX_DOWNSCALE_FACTOR)


def validate_image(data: bytes) -> ImageMetadata:
    """Return the metadata of `data`. Reject the same files as `decode_image`, with minimal decoding."""
    return opened[1] if (opened := open_intact_jpeg(data)) else decode_image(data, (1, 1)).metadata


def open_intact_jpeg(data: bytes) -> tuple[JpegImageFile, ImageMetadata] | None:
    """Return the header and metadata of `data` if it is a single-scan JPEG that `decode_image` accepts."""
    if not data.startswith(_JPEG_START_MARKER):
        return None
    image = open_image(data)
    if not (isinstance(image, JpegImageFile) and image.fp):
        return None
    # Entropy-coded data cannot make decoding fail. Only the header, a stray marker or truncation can.
    scan_offset = image.fp.tell()
    if (marker := _MARKER_AFTER_SCAN.search(data, scan_offset)) and marker[0] == _JPEG_END_MARKER:
        metadata, image.fp = _read_metadata(image), io.BytesIO(data[:scan_offset] + _JPEG_END_MARKER)
        image.draft(None, (1, 1))
        with suppress(OSError):
            image.load()
            return image, metadata
    return None


def convert_pil_image(image: Image.Image, value_range: ValueRange | None = None) -> DecodedImage:
    """Convert an opened image as `decode_image` does, without modifying it."""
    return _render_upright(image, _read_metadata(image), None, value_range)


def _read_metadata(image: Image.Image) -> ImageMetadata:
    if image.format == "PNG":
        image.load()  # its EXIF may follow the pixels, whose errors must not be mistaken for invalid EXIF
    orientation = read_orientation(image)
    is_transposed = orientation > 4 and image.format != "TIFF"  # Pillow transposes a TIFF itself
    width, height = image.size[::-1] if is_transposed else image.size
    return ImageMetadata(width, height, orientation)


def _render_upright(
    image: Image.Image,
    metadata: ImageMetadata,
    min_size_wh: tuple[int, int] | None,
    value_range: ValueRange | None,
) -> DecodedImage:
    """Convert `image` to upright RGB, and downscale it if it is oversized."""
    image.load()
    factor = _select_downscale_factor(image, metadata, min_size_wh)
    orientation = 1 if image.format == "TIFF" else metadata.orientation  # Pillow has transposed a TIFF

    def orient_pixels(rgb: Image.Image) -> np.ndarray:
        return np.asarray(rgb.transpose(_TRANSPOSES[orientation]) if orientation > 1 else rgb)

    if factor == 1:
        return DecodedImage(orient_pixels(_convert_to_rgb(image, value_range)), metadata)
    # Each conversion copies its input, so an oversized image is converted one tile at a time.
    if _is_high_bit_depth(image) and not value_range:
        value_range = max(compute_default_range(np.asarray(tile)) for _, _, tile in _iter_tiles(image))
    width, height = (math.ceil(side / factor) for side in image.size)
    pixels = np.empty((width, height, 3) if orientation > 4 else (height, width, 3), np.uint8)
    for left, top, tile in _iter_tiles(image, factor):
        columns = _map_range(left, tile.width, factor, width, is_flipped=orientation in (2, 3, 7, 8))
        rows = _map_range(top, tile.height, factor, height, is_flipped=orientation in (3, 4, 6, 7))
        region = (columns, rows) if orientation > 4 else (rows, columns)
        pixels[region] = orient_pixels(_convert_to_rgb(tile, value_range).reduce(factor))
    return DecodedImage(pixels, metadata)


def _map_range(offset: int, length: int, factor: int, output_length: int, *, is_flipped: bool) -> slice:
    """Map a tile's extent on one axis to the output, which is downscaled by `factor`."""
    start, stop = offset // factor, math.ceil((offset + length) / factor)
    return slice(output_length - stop, output_length - start) if is_flipped else slice(start, stop)


def _iter_tiles(image: Image.Image, alignment: int = 1) -> Iterator[tuple[int, int, Image.Image]]:
    """Yield `(left, top, tile)` for tiles that cover `image`, at offsets divisible by `alignment`."""
    tile_width = min(image.width, _TILE_PIXELS // alignment**2 * alignment)
    tile_height = _TILE_PIXELS // tile_width // alignment * alignment
    for top in range(0, image.height, tile_height):
        for left in range(0, image.width, tile_width):
            right, bottom = min(left + tile_width, image.width), min(top + tile_height, image.height)
            yield left, top, image.crop((left, top, right, bottom))


def _convert_to_rgb(image: Image.Image, value_range: ValueRange | None) -> Image.Image:
    if _is_high_bit_depth(image):  # Pillow would clip the values
        image = Image.fromarray(scale_to_8_bit(np.asarray(image), value_range))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        image = _convert_cmyk_to_srgb(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _is_high_bit_depth(image: Image.Image) -> bool:
    return image.mode[0] in "IF"


def _convert_cmyk_to_srgb(image: Image.Image) -> Image.Image:
    from PIL import ImageCms

    cmyk_profile, srgb_profile = io.BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
    try:
        return ImageCms.profileToProfile(image, cmyk_profile, srgb_profile, outputMode="RGB") or image
    except ImageCms.PyCMSError:  # viewers ignore a broken profile too
        return image
