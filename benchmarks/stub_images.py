"""A stub for fetching and decoding images while a dataset is checked, which workers otherwise do.

The driver receives rows of the usual size, so its memory and CPU time are those of a real dataset.
"""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from boxscore.core.images import ImageMetadata, compute_content_hash
from boxscore.datasets import checking
from boxscore.datasets.loader import ImageLoader, LoadedImage
from boxscore.datasets.near_duplicates import SIGNATURE


@dataclass
class StubImage:
    key: bytes
    side: int

    def load(self, decode):
        """Return a square image whose hash and signature are derived from its key."""
        has_signature = decode.keywords["with_signature"]
        signature = hashlib.shake_128(self.key).digest(SIGNATURE.byte_width) if has_signature else None
        return LoadedImage(compute_content_hash(self.key), (ImageMetadata(self.side, self.side), signature))


@dataclass
class StubLoader(ImageLoader):
    side: int

    def open(self, entry):
        return StubImage(entry["image"].encode(), self.side)


def install_stub(side):
    checking.ImageLoader = lambda root: StubLoader(root, side)


def build_install_statement(side):
    """Return Python code that installs the stub in another process, for images of `side` pixels."""
    directory = str(Path(__file__).resolve().parent)
    return f"import sys; sys.path.append({directory!r}); import stub_images; stub_images.install_stub({side})"
