import io
import platform
import random
import struct
import zlib
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from boxscore.core import images, memory
from boxscore.core.images import (
    ImageMetadata,
    UnreadableImageError,
    compute_content_hash,
    decode_image,
    validate_image,
)
from boxscore.core.transforms import Resize
from boxscore.errors import BoxscoreError

QUADRANT_COLOURS = np.array([[(255, 0, 0), (0, 255, 0)], [(0, 0, 255), (255, 255, 255)]], np.uint8)
TEST_IMAGE = Image.fromarray(QUADRANT_COLOURS).resize((64, 32), Image.Resampling.NEAREST)


def encode_image(image, image_format, **options):
    image.save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def build_exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def compute_mean_error(a, b):
    return np.abs(np.asarray(a, float) - np.asarray(b, float)).mean()


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_gives_upright_pixels(image_format, orientation):
    decoded = decode_image(encode_image(TEST_IMAGE, image_format, exif=build_exif(orientation)))
    expected = ImageOps.exif_transpose(
        Image.open(io.BytesIO(encode_image(TEST_IMAGE, "PNG", exif=build_exif(orientation))))
    )
    assert decoded.metadata == ImageMetadata(*expected.size, orientation)
    assert compute_mean_error(decoded.image, expected) < 10


@pytest.mark.parametrize(
    "invalid_exif",
    [
        b"Exif\0\0junk",
        b"Exif\0\0II*\0\x08\0\0\0\xff\xff\x12\x01",
        build_exif(0).tobytes(),
        build_exif(9).tobytes(),
    ],
)
@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_invalid_exif_is_ignored(invalid_exif, image_format):
    decoded = decode_image(encode_image(TEST_IMAGE, image_format, exif=invalid_exif))
    assert decoded.metadata == ImageMetadata(64, 32, 1)
    assert compute_mean_error(decoded.image, TEST_IMAGE) < 10


@pytest.mark.parametrize(
    ("mode", "image_format"),
    [
        ("P", "GIF"),
        ("P", "PNG"),
        ("RGBA", "PNG"),
        ("CMYK", "JPEG"),
        ("CMYK", "TIFF"),
        ("RGB", "BMP"),
        ("RGB", "AVIF"),
    ],
)
def test_every_mode_decodes_to_rgb(mode, image_format):
    decoded = decode_image(encode_image(TEST_IMAGE.convert(mode), image_format))
    assert decoded.image.mode == "RGB"
    assert compute_mean_error(decoded.image, TEST_IMAGE) < 10


@pytest.mark.parametrize(
    ("image", "image_format", "options", "grey"),
    [
        (Image.new("L", (4, 4), 100), "PNG", {}, 100),
        (Image.new("1", (4, 4), 1), "PNG", {}, 255),
        (Image.new("I;16", (4, 4), 100 * 257), "PNG", {}, 100),
        (Image.new("I;16B", (4, 4), 100 * 257), "TIFF", {}, 100),
        (Image.new("I", (4, 4), 100 * 257), "TIFF", {}, 100),
        (Image.new("F", (4, 4), 0.2), "TIFF", {}, 51),
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "PNG", {}, 255),
        (Image.new("LA", (4, 4), (0, 51)), "PNG", {}, 204),
        (Image.new("P", (4, 4), 0), "GIF", {"transparency": 0}, 255),
    ],
)
def test_high_bit_depths_are_scaled_and_transparent_pixels_are_white(image, image_format, options, grey):
    assert decode_image(encode_image(image, image_format, **options)).image.getpixel((0, 0)) == (grey,) * 3


def test_a_jpeg_decodes_at_reduced_scale_and_reports_its_full_size():
    decoded = decode_image(
        encode_image(TEST_IMAGE.resize((800, 400)), "JPEG", exif=build_exif(6)), min_size_wh=(100, 200)
    )
    assert (decoded.image.size, decoded.metadata) == ((100, 200), ImageMetadata(400, 800, 6))


@pytest.mark.parametrize("machine", [platform.machine(), "aarch64"])
@given(size_wh=st.tuples(st.integers(8, 700), st.integers(8, 700)), progressive=st.booleans())
def test_resizing_matches_pillow_which_stored_models_were_trained_with(machine, size_wh, progressive):
    noise = np.random.default_rng(0).integers(256, size=(*size_wh[::-1], 3), dtype=np.uint8)
    data, resize = encode_image(Image.fromarray(noise), "JPEG", progressive=progressive), Resize(96, 64)
    expected = Image.open(io.BytesIO(data))
    expected.draft(None, resize.decode_wh)
    expected = np.asarray(expected.resize((96, 64), Image.Resampling.BILINEAR), int)
    with mock.patch("platform.machine", lambda: machine):
        pixels = resize.resize_image(decode_image(data, resize.decode_wh).pixels, size_wh)
    assert np.abs(pixels - expected).max() <= 1


def test_a_jpeg_with_extra_bytes_before_a_marker_is_decoded():
    data = encode_image(TEST_IMAGE, "JPEG")
    assert compute_mean_error(decode_image(data.replace(b"\xff\xda", b"junk\xff\xda")).image, TEST_IMAGE) < 10


@pytest.mark.parametrize(
    ("size_wh", "input_hw"), [((64, 48), (80, 107)), ((48, 64), (107, 80)), ((10, 1000), (133, 1))]
)
def test_an_unpadded_input_keeps_its_shape_and_its_boxes_map_back(size_wh, input_hw):
    resize, sizes_wh = Resize(133, 80, "unpadded"), np.array([size_wh])
    white = np.full((*size_wh[::-1], 3), 255, np.uint8)
    (model_input,) = resize.iter_model_inputs(resize.resize_image(white, size_wh)[None], sizes_wh)
    assert model_input.shape == (1, *input_hw, 3) and model_input.min() == 255
    full_box = np.array([[[0, 0, *input_hw[::-1]]]])
    assert resize.map_boxes_to_image(full_box, sizes_wh).ravel() == pytest.approx([0, 0, *size_wh])


def build_png_with_declared_size(width, height):
    data = encode_image(TEST_IMAGE, "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


NOISE = Image.effect_noise((64, 64), 50)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty"),
        (b"<html>404</html>", "not an image"),
        (encode_image(TEST_IMAGE, "EPS"), "not an image"),
        (encode_image(NOISE, "JPEG")[:-500], "truncated"),
        (encode_image(TEST_IMAGE, "JPEG").replace(b"\x03\x11\x00\x3f", b"\x03\xff\x01\x3f"), "damaged"),
        (encode_image(NOISE, "PNG")[:-500], "truncated"),
        (build_png_with_declared_size(16_001, 16_000), "256 megapixels"),
        (build_png_with_declared_size(90_000, 90_000), "256 megapixels"),
    ],
    ids=["empty", "html", "postscript", "truncated jpeg", "jpeg header", "truncated png", "large", "huge"],
)
@pytest.mark.parametrize("read", [decode_image, validate_image])
def test_an_unreadable_file_raises_with_its_reason(data, reason, read):
    with pytest.raises(UnreadableImageError, match=reason):
        read(data)


def try_read(read, data):
    try:
        return read(data)
    except UnreadableImageError:
        return None


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("RGB", {}),
        ("L", {"exif": build_exif(6)}),
        ("RGB", {"restart_marker_rows": 1}),
        ("RGB", {"progressive": True}),
    ],
)
def test_validation_rejects_the_same_damaged_jpegs_as_decoding(mode, options):
    rng, intact, outcomes = random.Random(0), encode_image(NOISE.convert(mode), "JPEG", **options), set()
    for _ in range(400):
        data = bytearray(intact)
        for _ in range(rng.randint(1, 3)):
            offset = rng.randrange(rng.choice([700, len(intact)]))
            data[offset : offset + rng.choice([0, 1, 1, 1, 9, len(intact)])] = rng.choice(
                [b"\xff", rng.randbytes(1)]
            )
        expected = try_read(lambda data: decode_image(data, (64, 64)).metadata, bytes(data))
        assert try_read(validate_image, bytes(data)) == expected
        outcomes.add(expected is None)
    assert outcomes == {True, False}


def test_the_content_hash_is_fixed_since_splits_depend_on_it():
    assert compute_content_hash(b"abc") == "ba7816bf8f01cfea414140de5dae2223"


def create_noise_image(mode):
    rng = np.random.default_rng(0)
    if mode in ("I", "F"):  # the maximum, which sets the white level, is in the last tile
        values = np.sort(rng.integers(100_000, size=83 * 61)).reshape(61, 83)
        return Image.fromarray(values.astype(np.int32 if mode == "I" else np.float32))
    return Image.fromarray(rng.integers(256, size=(61, 83, 4), dtype=np.uint8)).convert(mode)


@pytest.mark.parametrize("tile_pixels", [50, 1000])
@pytest.mark.parametrize(
    ("mode", "image_format", "orientation"),
    [
        *(("RGBA", "PNG", orientation) for orientation in range(1, 9)),
        *((mode, "PNG", 1) for mode in ("1", "L", "LA", "P", "RGB")),
        *((mode, "TIFF", 1) for mode in ("I", "F", "CMYK")),
    ],
)
def test_tiled_conversion_equals_whole_image_conversion(
    monkeypatch, tile_pixels, mode, image_format, orientation
):
    image = create_noise_image(mode)
    half_scale = decode_image(encode_image(image, image_format)).image.reduce(2)
    expected = decode_image(encode_image(half_scale, "PNG", exif=build_exif(orientation))).pixels
    monkeypatch.setattr(images, "MAX_FULL_SCALE_PIXELS", 2000)
    monkeypatch.setattr(images, "_TILE_PIXELS", tile_pixels)
    np.testing.assert_array_equal(
        decode_image(encode_image(image, image_format, exif=build_exif(orientation))).pixels, expected
    )


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "BMP"])
@pytest.mark.parametrize(
    ("min_size_wh", "expected_wh"), [(None, (32, 16)), ((16, 8), (16, 8)), ((1, 1), (8, 4))]
)
def test_an_oversized_image_is_downscaled_and_reports_its_full_size(
    monkeypatch, image_format, min_size_wh, expected_wh
):
    monkeypatch.setattr(images, "MAX_FULL_SCALE_PIXELS", 1000)
    decoded = decode_image(encode_image(TEST_IMAGE, image_format), min_size_wh)
    assert (decoded.image.size, decoded.metadata) == (expected_wh, ImageMetadata(64, 32))
    assert compute_mean_error(decoded.image, TEST_IMAGE.resize(expected_wh, Image.Resampling.BOX)) < 10


@pytest.mark.parametrize("read", [decode_image, validate_image])
def test_an_image_above_the_memory_limit_is_not_reported_as_damaged(monkeypatch, read):
    monkeypatch.setattr(memory, "get_memory_limit", lambda: 1 << 30)
    with pytest.raises(BoxscoreError, match=r"17000×15000 PNG image requires about 1\.2 GB") as failure:
        read(build_png_with_declared_size(17_000, 15_000))
    assert isinstance(failure.value, MemoryError)
