"""The capture time is read from the EXIF of every format."""

import io
from datetime import UTC, datetime

import numpy as np
import pytest
from PIL import ExifTags, Image

from boxscore.core.images import decode_image


def encode_photo(date_time, offset=None, image_format="JPEG", dtype=np.uint8, **options):
    exif, buffer = Image.Exif(), io.BytesIO()
    tags = {ExifTags.Base.DateTimeOriginal: date_time, ExifTags.Base.OffsetTimeOriginal: offset}
    exif[ExifTags.Base.DateTime] = "2030:01:01 00:00:00"  # the time of the last edit
    exif[ExifTags.IFD.Exif] = {tag: value for tag, value in tags.items() if value is not None}
    Image.fromarray(np.zeros((8, 8), dtype)).save(buffer, image_format, exif=exif.tobytes(), **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("date_time", "offset", "expected"),
    [
        ("2024:05:06 01:08:09", None, datetime(2024, 5, 6, 1, 8, 9, tzinfo=UTC)),
        ("2024:05:06 01:08:09", "+05:30", datetime(2024, 5, 5, 19, 38, 9, tzinfo=UTC)),
        ("2024-05-06T01:08:09\0", "-08:00", datetime(2024, 5, 6, 9, 8, 9, tzinfo=UTC)),
        (b"2024:05:06 01:08:09", "   :  ", datetime(2024, 5, 6, 1, 8, 9, tzinfo=UTC)),
        ("0000:00:00 00:00:00", None, None),
        ("0001:01:01 00:00:00", "+01:00", None),
        ("    :  :     :  :  ", None, None),
        (None, "+01:00", None),
    ],
)
def test_the_capture_time_is_utc_or_none(date_time, offset, expected):
    assert decode_image(encode_photo(date_time, offset)).captured_at == expected


@pytest.mark.parametrize(
    "options",
    [
        *({"image_format": name} for name in ("PNG", "WEBP", "TIFF", "AVIF")),
        {"image_format": "PNG", "dtype": np.uint16},
        {"xmp": b"<x:xmpmeta/>"},
    ],
)
def test_every_format_has_a_capture_time(options):
    decoded = decode_image(encode_photo("2024:05:06 07:08:09", "+02:00", **options))
    assert decoded.captured_at == datetime(2024, 5, 6, 5, 8, 9, tzinfo=UTC)
