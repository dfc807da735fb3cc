"""Thumbnails for the galleries. Each is embedded once, within a limit on the page size."""

import base64
import io
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from PIL import Image

from boxscore.artifacts.schemas import Row
from boxscore.core.images import decode_image, measure_value_range
from boxscore.core.samples import ValueRange
from boxscore.datasets import open_dataset_root
from boxscore.datasets.failures import CHANGED, MISSING, OUT_OF_MEMORY, UNREADABLE
from boxscore.datasets.loader import ImageLoader, LoadedImage
from boxscore.errors import BoxscoreError
from boxscore.reporting.galleries import VISIBLE_CARDS, Card, Gallery

_MIN_SIDE, _MAX_SIDE = 320, 1600
_VISIBLE_WEIGHT = 4
"""An initially visible card's share of the bytes, relative to one that only the class filter shows."""
_MAX_TOTAL_BYTES = 7_000_000
_MAX_THUMBNAIL_COUNT = 200
_BYTES_PER_CARD, _BYTES_PER_BOX = 1200, 130
_THREAD_COUNT = 8
_IMAGE_ERROR_MESSAGES = {
    MISSING: "The image is gone",
    UNREADABLE: "The image cannot be read",
    OUT_OF_MEMORY: "The image does not fit in memory",
    CHANGED: "The image has changed",
}


@dataclass(frozen=True)
class Thumbnail:
    jpeg_base64: str = ""
    error_message: str | None = None
    """The text that replaces an image that could not be loaded."""


def get_thumbnail_key(row: Row) -> tuple[str, str]:
    """Return `(image, content_hash)`, because models may have scored different versions of an image."""
    return row["image"], row["content_hash"]


def load_thumbnails(
    galleries: list[Gallery], data_url: str | None, value_range: ValueRange | None
) -> dict[tuple[str, str], Thumbnail]:
    """Load thumbnails from the dataset at `data_url`, and remove the last cards beyond the size limit.

    Each has the highest resolution that its share of the limit allows, because a click enlarges it.
    A high-bit-depth image is mapped with `value_range`, or else with its own range.
    """
    cards = sorted((card for gallery in galleries for card in gallery.cards), key=lambda card: card.rank)
    byte_limits = _allocate_bytes(cards)
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        thumbnails = pool.map(_ThumbnailLoader(data_url, value_range), byte_limits, byte_limits.values())
        loaded = dict(zip(byte_limits, thumbnails, strict=True))
    embedded: dict[tuple[str, str], Thumbnail] = {}
    kept_card_ids, total_bytes = set(), 0
    for card in (card for card in cards if get_thumbnail_key(card.row) in loaded):
        key = get_thumbnail_key(card.row)
        total_bytes += _estimate_card_bytes(card) + (0 if key in embedded else len(loaded[key].jpeg_base64))
        if total_bytes > _MAX_TOTAL_BYTES:
            break
        embedded[key] = loaded[key]
        kept_card_ids.add(id(card))
    for gallery in galleries:
        gallery.cards = [card for card in gallery.cards if id(card) in kept_card_ids]
    return embedded


def _allocate_bytes(cards: list[Card]) -> dict[tuple[str, str], float]:
    """Return the JPEG size in bytes of each image of `cards`, which are in order of priority."""
    weights: dict[tuple[str, str], int] = {}
    for card in cards:
        if len(weights) < _MAX_THUMBNAIL_COUNT:
            weights.setdefault(
                get_thumbnail_key(card.row), _VISIBLE_WEIGHT if card.rank <= VISIBLE_CARDS else 1
            )
    base64_bytes = max(_MAX_TOTAL_BYTES - sum(map(_estimate_card_bytes, cards)), _MAX_TOTAL_BYTES / 2)
    return {key: base64_bytes * 3 / 4 * weight / sum(weights.values()) for key, weight in weights.items()}


def _estimate_card_bytes(card: Card) -> int:
    return _BYTES_PER_CARD + _BYTES_PER_BOX * (len(card.objects) + len(card.detections))


class _ThumbnailLoader:
    """Returns an error message for every failure, because the report is useful without its images."""

    def __init__(self, data_url: str | None, value_range: ValueRange | None) -> None:
        self._value_range = value_range
        try:
            self._loader = ImageLoader(open_dataset_root(data_url)) if data_url else None
        except (OSError, BoxscoreError):
            self._loader = None

    def __call__(self, key: tuple[str, str], byte_limit: float) -> Thumbnail:
        image, content_hash = key
        encode = partial(_encode_thumbnail, self._value_range, byte_limit)
        if loader := self._loader:
            with suppress(BoxscoreError):
                result = loader.open({"image": image}).load(encode, content_hash)
                if isinstance(result, LoadedImage):
                    return Thumbnail(result.decoded)
                if result.kind in _IMAGE_ERROR_MESSAGES:
                    return Thumbnail(error_message=_IMAGE_ERROR_MESSAGES[result.kind])
            self._loader = None  # the storage failed, and each further read could wait for a timeout
        return Thumbnail(error_message="The data cannot be reached")


def _encode_thumbnail(value_range: ValueRange | None, byte_limit: float, data: bytes) -> str:
    """Return the image file `data` as a base64 JPEG, downscaled to fit `byte_limit` or to `_MIN_SIDE`."""
    own_range, side = measure_value_range(data), _MAX_SIDE
    image = decode_image(data, (side * 2 // 3, side // 2), own_range and (value_range or own_range)).image
    while True:
        image.thumbnail((side, side), Image.Resampling.BILINEAR)
        image.save(jpeg := io.BytesIO(), "JPEG", quality=65, optimize=True, comment=b"")
        if jpeg.tell() <= byte_limit or max(image.size) <= _MIN_SIDE:
            return base64.b64encode(jpeg.getvalue()).decode()
        side = max(int(0.93 * max(image.size) * math.sqrt(byte_limit / jpeg.tell())), _MIN_SIDE)
