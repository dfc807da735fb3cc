"""Peak memory on very large inputs, memory reservations, and container limits."""

import io
import os
import shutil
import struct
import subprocess
import sys
import tempfile
import threading
import tracemalloc
import zipfile
import zlib
from pathlib import Path

import pytest
from PIL import Image
from support.blocks import encode_test_image

from boxscore.core import images, memory
from boxscore.core.drawing import BOX_COLOUR
from boxscore.core.images import UnreadableImageError
from boxscore.datasets import open_dataset_root
from boxscore.scoring import drawing

GIB = 1 << 30


def write_uniform_png(path, width, height, *, bit_depth, colour_type, bytes_per_pixel):
    def pack_chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    compressor, row = zlib.compressobj(1), b"\0" + b"\x80" * width * bytes_per_pixel
    pixels = b"".join(compressor.compress(row) for _ in range(height)) + compressor.flush()
    header = struct.pack(">IIBBBBB", width, height, bit_depth, colour_type, 0, 0, 0)
    chunks = [pack_chunk(b"IHDR", header), pack_chunk(b"IDAT", pixels), pack_chunk(b"IEND", b"")]
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


@pytest.mark.integration
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak RSS from /proc")
def test_three_threads_decode_255_megapixel_pngs_in_2_gb(tmp_path):
    write_uniform_png(tmp_path / "0.png", 17_000, 15_000, bit_depth=8, colour_type=2, bytes_per_pixel=3)
    write_uniform_png(tmp_path / "1.png", 17_000, 15_000, bit_depth=8, colour_type=6, bytes_per_pixel=4)
    write_uniform_png(tmp_path / "2.png", 17_000, 15_000, bit_depth=16, colour_type=0, bytes_per_pixel=2)
    script = """
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from boxscore.core.images import decode_image

def read_last_pixel(path):
    return decode_image(path.read_bytes()).pixels[-1, -1, 0]

print(*ThreadPoolExecutor(3).map(read_last_pixel, sorted(Path().glob("*.png"))))
print(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
"""
    *values, peak_kib = map(
        int, subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path).split()
    )
    assert values == [128, 191, 128]
    assert peak_kib * 1024 < 2e9


@pytest.mark.parametrize("image_format", ["BMP", "TIFF"])
def test_decoding_does_not_copy_the_file(monkeypatch, image_format):
    monkeypatch.setattr(images, "MAX_FULL_SCALE_PIXELS", 1000)
    monkeypatch.setattr(images, "_TILE_PIXELS", 100_000)
    data = encode_test_image(size_wh=(4000, 3000), format=image_format)
    tracemalloc.start()
    try:
        images.decode_image(data, (1, 1))
        assert tracemalloc.get_traced_memory()[1] < len(data) / 2
    finally:
        tracemalloc.stop()


def test_a_downscaled_drawing_has_scaled_boxes(monkeypatch):
    monkeypatch.setattr(images, "MAX_FULL_SCALE_PIXELS", 1000)
    detection = {"label": "cat", "score": 0.9, "xmin": 100, "ymin": 100, "xmax": 300, "ymax": 180}
    row = {"image": "a.png", "threshold": 0.5, "detections": [detection]}
    drawn = Image.open(io.BytesIO(drawing._render_drawing(row, None, encode_test_image(size_wh=(400, 200)))))
    assert (drawn.size, drawn.getpixel((150, 90))) == ((200, 100), BOX_COLOUR)


def start_reservation(byte_count):
    """Reserve `byte_count` in a thread, and return an event that is set once it is granted."""
    is_granted = threading.Event()

    def acquire_reservation():
        with memory.reserve_memory(byte_count):
            is_granted.set()

    threading.Thread(target=acquire_reservation, daemon=True).start()
    return is_granted


@pytest.fixture
def limit_of_4_gib(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "get_memory_limit", lambda: 4 * GIB)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def test_threads_share_the_process_budget(limit_of_4_gib):
    with memory.reserve_memory(GIB):
        assert start_reservation(GIB // 2).wait(30)
        is_granted = start_reservation(GIB)
        assert not is_granted.wait(0.3)
    assert is_granted.wait(30)


@pytest.mark.integration
def test_processes_share_the_machine_budget_and_a_killed_one_releases_it(limit_of_4_gib, tmp_path):
    script = """
from boxscore.core import memory
memory.get_memory_limit = lambda: 4 << 30
with memory.reserve_memory(3 << 29):
    input("reserved\\n")
"""
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "-c", script], env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        assert child.stdout.readline() == b"reserved\n"
        assert start_reservation(GIB // 2).wait(30)
        is_granted = start_reservation(GIB)
        assert not is_granted.wait(0.3)
        child.kill()
    assert is_granted.wait(30)


def test_a_reservation_above_both_budgets_runs_alone(limit_of_4_gib):
    assert start_reservation(3 * GIB).wait(30)


def write_padded_member(path, name, header, padding_mib=127):
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open(name, "w") as member,
    ):
        member.write(header)
        for _ in range(padding_mib):
            member.write(bytes(1 << 20))
    return path


def measure_rejected_read(path, name, expected_error, message):
    """Return the peak bytes allocated by a read that must raise `expected_error`."""
    archive = open_dataset_root(path)
    tracemalloc.start()
    try:
        with pytest.raises(expected_error, match=message):
            archive.read(name)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "header", "expected_error", "message"),
    [
        ("a.jpg", b"", UnreadableImageError, "not an image in a supported format"),
        ("a.jpg", b"\xff\xd8\xff", UnreadableImageError, "compression ratio"),
        ("a.jpg", encode_test_image(0), UnreadableImageError, "header declares only"),
        ("a.json", b"{", FileNotFoundError, "a.json expands from .* compression ratio"),
    ],
    ids=["zeros", "signature", "valid image", "annotation"],
)
def test_a_decompression_bomb_is_skipped_after_its_first_bytes(
    tmp_path, name, header, expected_error, message
):
    path = write_padded_member(tmp_path / "data.zip", name, header)
    assert measure_rejected_read(path, name, expected_error, message) < 16 << 20


def test_a_member_is_not_inflated_beyond_its_declared_size(tmp_path):
    path = write_padded_member(tmp_path / "data.zip", "a.jpg", b"")
    path.write_bytes(path.read_bytes().replace(struct.pack("<I", 127 << 20), struct.pack("<I", 1000)))
    assert measure_rejected_read(path, "a.jpg", FileNotFoundError, "Bad CRC") < 16 << 20


def test_a_large_blank_image_is_not_a_decompression_bomb(tmp_path):
    Image.new("RGB", (4000, 4000)).save(tmp_path / "a.bmp")
    data = (tmp_path / "a.bmp").read_bytes()
    assert (
        open_dataset_root(write_padded_member(tmp_path / "data.zip", "a.bmp", data, padding_mib=0)).read(
            "a.bmp"
        )
        == data
    )


CGROUP_V1 = {
    "cgroup": "2:memory:/\n1:cpu:/\n",
    "fs/cpu/cpu.cfs_quota_us": "100000\n",
    "fs/cpu/cpu.cfs_period_us": "100000\n",
    "fs/memory/memory.limit_in_bytes": f"{3 * GIB}\n",
}
CGROUP_V2 = {"cgroup": "0::/\n", "fs/cpu.max": "100000 100000\n", "fs/memory.max": f"{3 * GIB}\n"}


@pytest.mark.integration
@pytest.mark.parametrize("mock_files", [CGROUP_V1, CGROUP_V2], ids=["v1", "v2"])
def test_cgroup_limits_are_detected(tmp_path, mock_files):
    """The mock files are mounted in a private namespace, so no real cgroup changes."""
    unshare = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("requires user and mount namespaces")
    for name, content in mock_files.items():
        Path(tmp_path, name).parent.mkdir(parents=True, exist_ok=True)
        Path(tmp_path, name).write_text(content)
    mount = 'mount --bind fs /sys/fs/cgroup && mount --bind cgroup /proc/$$/cgroup && exec "$@"'
    script = """
from boxscore.core import memory
from boxscore.runtime import cluster
print(cluster.count_local_cpus(), memory.get_memory_limit())
"""
    output = subprocess.check_output(
        [*unshare, "sh", "-c", mount, "sh", sys.executable, "-c", script], cwd=tmp_path
    )
    assert [*map(int, output.split())] == [1, 3 * GIB]
