import signal

import pytest
from support.blocks import encode_test_image

from boxscore.core.images import compute_content_hash, validate_image
from boxscore.datasets import failures
from boxscore.datasets.loader import ImageLoader, LoadedImage
from boxscore.runtime.worker_process import FATAL_STATUS_COLUMN
from boxscore.storage import BROKEN_LINK, Directory

IMAGE = encode_test_image(size_wh=(128, 96))


@pytest.fixture
def loader(tmp_path):
    (tmp_path / "valid.png").write_bytes(IMAGE)
    (tmp_path / "text.png").write_bytes(b"text")
    return ImageLoader(Directory(tmp_path))


@pytest.mark.parametrize(
    ("entry", "expected_kind", "expected_hash"),
    [
        ({"image": "text.png"}, failures.UNREADABLE, compute_content_hash(b"text")),
        ({"image": "absent.png"}, failures.MISSING, None),
        ({"image": "valid.png", "version": BROKEN_LINK}, failures.UNREADABLE, None),
        ({"image": "valid.png", FATAL_STATUS_COLUMN: -signal.SIGSEGV}, failures.UNREADABLE, None),
        ({"image": "valid.png", FATAL_STATUS_COLUMN: -signal.SIGKILL}, failures.OUT_OF_MEMORY, None),
    ],
)
def test_a_failure_is_classified_and_does_not_affect_the_next_image(
    loader, entry, expected_kind, expected_hash
):
    images = loader.prefetch_images([entry, {"image": "valid.png"}])
    failure, loaded = (image.load(validate_image) for image in images)
    assert (failure.kind, failure.content_hash) == (expected_kind, expected_hash)
    assert loaded == LoadedImage(compute_content_hash(IMAGE), (128, 96, 1))


def test_a_file_with_an_unexpected_hash_is_not_decoded(loader):
    expected_hash = compute_content_hash(IMAGE)
    assert loader.open({"image": "text.png"}).load(validate_image, expected_hash).kind == failures.CHANGED
    assert loader.open({"image": "valid.png"}).load(len, expected_hash).decoded == len(IMAGE)
