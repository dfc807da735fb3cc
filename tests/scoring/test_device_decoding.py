"""Decoding on a device gives the CPU decoder's rows and pixels. Without a GPU, the device is the CPU."""

import io
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import ExifTags, Image

from boxscore.core.baseline_jpeg import parse_baseline_jpeg
from boxscore.core.transforms import Resize
from boxscore.inference import gpu_decoding
from boxscore.scoring.loading import LoadingStage
from boxscore.storage import Directory

DEVICE = "cuda" if torch.cuda.is_available() and gpu_decoding.should_decode_on("cuda") else "cpu"
TRANSFORMS = [Resize(48, 32), Resize(160, 160, "letterbox"), Resize(96, 64, "unpadded")]


def encode_image(size_wh=(200, 120), mode="RGB", image_format="JPEG", orientation=1, **options):
    """Encode smooth random colours, which differ in every orientation."""
    colors = np.random.default_rng(size_wh).integers(256, size=(4, 5, 3), dtype=np.uint8)
    exif, buffer = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = orientation
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = "2024:05:06 07:08:09"
    image = Image.fromarray(colors).resize(size_wh, Image.Resampling.BICUBIC).convert(mode)
    image.save(buffer, image_format, exif=exif.tobytes(), **options)
    return buffer.getvalue()


JPEG = encode_image()
FRAME_OFFSET = JPEG.index(b"\xff\xc0")
DEVICE_FILES = {
    **{f"orientation {value}": encode_image(orientation=value) for value in range(1, 9)},
    **{f"subsampling {value}": encode_image(subsampling=value) for value in range(3)},
    "greyscale": encode_image(mode="L"),
    "odd size": encode_image((403, 301), orientation=6),
    "profile": encode_image(icc_profile=b"ignored for RGB"),
    "restart markers": encode_image(restart_marker_rows=1),
    "trailing data": JPEG + b"\xff\xd8 a motion photo's video",
}
CPU_FILES = {
    "png": encode_image(image_format="PNG", orientation=6),
    "cmyk": encode_image(mode="CMYK"),
    "rgb components": encode_image(keep_rgb=True),
    "progressive": encode_image(progressive=True),
    "tiny": encode_image((9, 9)),
    "12-bit": JPEG[: FRAME_OFFSET + 1]
    + b"\xc1"
    + JPEG[FRAME_OFFSET + 2 : FRAME_OFFSET + 4]
    + b"\x0c"
    + JPEG[FRAME_OFFSET + 5 :],
    "truncated": JPEG[:-300],
    "bad huffman table": JPEG.replace(b"\xff\xc4\x00\x1f\x00\x00", b"\xff\xc4\x00\x1f\x00\xff"),
    "empty": b"",
}


def load_both_ways(directory, files):
    """Return the `LoadedBatch` of `files` from the device decoder, and from the CPU decoder."""
    root = Directory(directory)
    for name, data in files.items():
        root.write(name, data)
    entry = {"version": "1", "labels_version": None, "is_new": True}
    entries = pa.Table.from_pylist([entry | {"image": name} for name in [*sorted(files), "missing"]])
    return LoadingStage(root, None, [], TRANSFORMS, DEVICE)(entries), LoadingStage(root, None, TRANSFORMS)(
        entries
    )


def compute_pixel_errors(actual, expected):
    """Return the largest mean absolute difference of each image over the transforms."""
    assert actual.rows.drop_columns("seconds") == expected.rows.drop_columns("seconds")
    assert actual.sizes_wh.tolist() == expected.sizes_wh.tolist()
    errors = [
        np.abs(
            actual.device_pixels[transform].cpu().numpy() - np.array(expected.pixels[transform], int)
        ).mean((1, 2, 3))
        for transform in TRANSFORMS
    ]
    return dict(zip(actual.rows["image"].to_pylist(), np.max(errors, axis=0), strict=True))


def test_only_baseline_jpegs_go_to_the_device():
    files = DEVICE_FILES | CPU_FILES
    assert [name for name, data in files.items() if parse_baseline_jpeg(data)] == list(DEVICE_FILES)


@pytest.mark.parametrize("chunk_pixel_count", [25_000_000, 60_000])
def test_rows_and_pixels_match_the_cpu_decoder(tmp_path, monkeypatch, chunk_pixel_count):
    monkeypatch.setattr(gpu_decoding, "MAX_JPEG_PIXELS", chunk_pixel_count)
    actual, expected = load_both_ways(tmp_path, DEVICE_FILES | CPU_FILES)
    errors = compute_pixel_errors(actual, expected)
    assert {name: error for name, error in errors.items() if error > (2 if name in DEVICE_FILES else 0)} == {}
    rows = {row["image"]: row for row in actual.rows.to_pylist()}
    failed = {name for name, row in rows.items() if row["status"] == "error"}
    assert failed == {"12-bit", "truncated", "bad huffman table", "empty", "missing"}
    assert rows["odd size"]["captured_at"] == datetime(2024, 5, 6, 7, 8, 9, tzinfo=UTC)


def test_a_rejected_jpeg_alone_uses_the_cpu_decoder(tmp_path, monkeypatch):
    rejected, decode_jpeg = DEVICE_FILES["odd size"], gpu_decoding.decode_jpeg

    def decode_with_damage(encoded, *arguments):
        return decode_jpeg(
            [data[:20] if len(data) == len(rejected) else data for data in encoded], *arguments
        )

    monkeypatch.setattr(gpu_decoding, "decode_jpeg", decode_with_damage)
    errors = compute_pixel_errors(*load_both_ways(tmp_path, {"a": JPEG, "b": rejected, "c": JPEG}))
    assert errors["b"] == 0
    assert 0 < errors["a"] == errors["c"] < 2


def test_damaged_entropy_coded_data_affects_only_its_own_image(tmp_path):
    damaged = JPEG[:-600] + bytes(range(200)) + JPEG[-400:]
    errors = compute_pixel_errors(*load_both_ways(tmp_path, {"a": JPEG, "b": damaged, "c": JPEG}))
    assert errors["a"] == errors["c"] < 2


def test_a_gpu_without_a_hardware_decoder_gets_the_cpu_decoders_pixels(tmp_path, monkeypatch):
    for capability, expected in {(7, 5): False, (8, 0): True, (8, 6): False, (9, 0): True}.items():
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, value=capability: value)
        assert gpu_decoding.should_decode_on("cuda") == expected
    monkeypatch.setattr(gpu_decoding, "should_decode_on", lambda _: False)
    assert compute_pixel_errors(*load_both_ways(tmp_path, {"a": JPEG})) == {"a": 0, "missing": 0}
