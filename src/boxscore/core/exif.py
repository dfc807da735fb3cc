"""The EXIF fields that boxscore reads: the orientation and the capture time."""

import re
from datetime import UTC, datetime
from typing import Any

from PIL import ExifTags, Image

_EXIF_KEYS = ("exif", "Raw profile type exif")
_DATE_TIME = re.compile(r"(\d{4})\D(\d\d)\D(\d\d)\D(\d\d:\d\d:\d\d)")
_UTC_OFFSET = re.compile(r"[+-][01]\d:[0-5]\d")


def read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation of `image`, from 1 to 8."""
    (value,) = _read_tags(image, None, ExifTags.Base.Orientation)
    return int(value) if value in range(1, 9) else 1


def read_capture_time(image: Image.Image) -> datetime | None:
    """Return `DateTimeOriginal` in UTC, or None if it is absent or invalid.

    A time without `OffsetTimeOriginal` is read as UTC, which preserves the camera's date and hour.
    """
    date_time, offset = _read_tags(
        image, ExifTags.IFD.Exif, ExifTags.Base.DateTimeOriginal, ExifTags.Base.OffsetTimeOriginal
    )
    if not (fields := _DATE_TIME.search(str(date_time))):
        return None
    zone = match[0] if (match := _UTC_OFFSET.search(str(offset))) else "Z"
    try:
        return datetime.fromisoformat("{}-{}-{}T{}".format(*fields.groups()) + zone).astimezone(UTC)
    except (ValueError, OverflowError):  # a camera whose clock was never set writes zeros
        return None


def _read_tags(image: Image.Image, directory: int | None, *tags: int) -> list[Any]:
    """Return the values of `tags` in the EXIF `directory`, or in the root directory if that is None."""
    if image.format != "TIFF":
        if not (exif_info := {key: image.info[key] for key in _EXIF_KEYS if key in image.info}):
            return [None] * len(tags)
        # Labelling tools ignore the orientation in XMP, on which Pillow falls back.
        if "xmp" in image.info or "XML:com.adobe.xmp" in image.info:
            image = Image.new("1", (1, 1))
            image.info.update(exif_info)
    try:
        values = image.getexif() if directory is None else image.getexif().get_ifd(directory)
        return [values.get(tag) for tag in tags]
    except Exception:  # viewers show an image with broken EXIF as it is stored
        return [None] * len(tags)
