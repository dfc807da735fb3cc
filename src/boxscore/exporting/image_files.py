"""The image files of an annotation export, in which every tool sees the pixels that the boxes refer to."""

import io

from boxscore.core.images import MAX_FULL_SCALE_PIXELS, decode_image, open_image
from boxscore.core.samples import open_raw_image

_PORTABLE_SUFFIXES = {"JPEG": ".jpg", "PNG": ".png", "WEBP": ".webp", "BMP": ".bmp"}
"""The formats that browsers and OpenCV both read."""
_LOSSY_FORMATS = ("JPEG", "MPO", "HEIF", "AVIF")
_JPEG_QUALITY = 95


def convert_image(orientation: int | None, data: bytes) -> tuple[str, bytes]:
    """Return the suffix and content of the exported copy of the image file `data`.

    Tools disagree on whether to apply an EXIF `orientation`, so it is applied to the pixels. A file is copied
    unchanged if it needs no conversion, or if decoding would reduce its bit depth or size.
    """
    if open_raw_image(data):
        return ".png" if data.startswith(b"\x89PNG") else ".tif", data
    image = open_image(data)
    image_format = image.format or ""
    suffix = _PORTABLE_SUFFIXES.get("JPEG" if image_format == "MPO" else image_format)
    if suffix and orientation in (None, 1):
        return suffix, data
    if image.width * image.height > MAX_FULL_SCALE_PIXELS:
        return suffix or f".{image_format.lower()}", data
    upright, file = decode_image(data).image, io.BytesIO()
    if image_format in _LOSSY_FORMATS:
        upright.save(file, "JPEG", quality=_JPEG_QUALITY, subsampling=0)
        return ".jpg", file.getvalue()
    upright.save(file, "PNG")
    return ".png", file.getvalue()
