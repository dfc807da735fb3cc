"""Read the detections that another tool wrote as a COCO results file."""

import codecs
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import batched, chain, count
from operator import attrgetter

import msgspec
import numpy as np
import pyarrow as pa

from boxscore.core.spill import SpilledTable
from boxscore.errors import InputError
from boxscore.evaluation.coco import DETECTION_LIMITS
from boxscore.evaluation.columns import GroundTruth, Predictions, compute_group_ranks
from boxscore.evaluation.matching import compute_group_ids
from boxscore.evaluation.scratch import Chunks, RecordFile

_ENTRIES_PER_BATCH = 20_000  # as Python objects they take three times the size of their text
_LAST_SEPARATOR = re.compile(rb".*\}\s*(,)\s*\{", re.DOTALL)
_IMAGES = pa.schema({"reference": pa.binary()})

Reference = tuple[int | float | str, str | None]
"""An entry's image or class: its id, and its name if the entry has one."""


class Entry(msgspec.Struct, gc=False):
    image_id: int | float | str
    category_id: int | float | str
    bbox: tuple[float, float, float, float]
    score: float
    # Extensions that `export` writes, so that its files match a dataset that has other ids.
    file_name: str | None = None
    category_name: str | None = None


@dataclass(frozen=True)
class ResultsFile:
    uri: str
    images: SpilledTable
    """The encoded image references. One can repeat, if its entries are far apart."""
    classes: list[Reference]
    entries: Chunks[Predictions]
    """In file order. `image` and `label` index `images` and `classes`; `box` is as the file has it."""

    def iter_image_references(self) -> Iterator[list[Reference]]:
        """Yield `images` in batches."""
        decode = msgspec.json.Decoder(Reference).decode
        return ([*map(decode, batch[0].to_pylist())] for batch in self.images.iter_batches())


def build_results_file(
    uri: str, batches: Iterable[tuple[Iterable[Reference], Predictions]], classes: Iterable[Reference]
) -> ResultsFile:
    """Store `batches` of image references and the entries that index them. `classes` is read after them."""
    file = RecordFile(Predictions.create_empty())

    def iter_images() -> Iterator[pa.Table]:
        start = 0
        for references, entries in batches:
            images = pa.table([[*map(msgspec.json.encode, references)]], schema=_IMAGES)
            file.append_columns(replace(entries, image=entries.image + start))
            start += len(images)
            yield images

    images = SpilledTable(iter_images(), _IMAGES)
    return ResultsFile(uri, images, [*classes], Chunks(file, 0, file.row_count))


def read_results(blocks: Iterable[bytes], uri: str) -> ResultsFile:
    """Parse a COCO results file from consecutive `blocks` of its content. Error messages name it as `uri`."""
    classes = defaultdict[Reference, int](count().__next__)

    def build_batch(entries: tuple[Entry, ...]) -> tuple[Iterable[Reference], Predictions]:
        def encode_references(indices: dict[Reference, int], *names: str) -> np.ndarray:
            return np.fromiter(map(indices.__getitem__, map(attrgetter(*names), entries)), np.int32)

        images = defaultdict[Reference, int](count().__next__)
        return images, Predictions(
            encode_references(images, "image_id", "file_name"),
            encode_references(classes, "category_id", "category_name"),
            np.fromiter(map(attrgetter("score"), entries), float),
            np.fromiter(chain.from_iterable(map(attrgetter("bbox"), entries)), float).reshape(-1, 4),
        )

    try:
        entries = chain.from_iterable(_iter_entry_lists(blocks))
        return build_results_file(uri, map(build_batch, batched(entries, _ENTRIES_PER_BATCH)), classes)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(
            f"{uri} is not a valid COCO results file: {error}. Write it in UTF-8 as a list of"
            ' {"image_id": 1, "category_id": 1, "bbox": [x, y, width, height], "score": 0.9}.'
        ) from None


def _iter_entry_lists(blocks: Iterable[bytes]) -> Iterator[list[Entry]]:
    decode, start = msgspec.json.Decoder(Entry, strict=False).decode, 0
    for texts in _split_json_array(blocks):
        entries = list[Entry]()
        try:
            entries.extend(map(decode, texts))
        except msgspec.ValidationError as error:
            raise msgspec.DecodeError(f"in entry {start + len(entries) + 1:,}, {error}") from None
        start += len(entries)
        yield entries


def _split_json_array(blocks: Iterable[bytes]) -> Iterator[list[msgspec.Raw]]:
    """Yield the items of a JSON array of objects, about one of `blocks` at a time.

    A separator that is inside an item leaves an invalid prefix, so the parser verifies each split.
    """
    decode, blocks = msgspec.json.Decoder(list[msgspec.Raw]).decode, iter(blocks)
    pending, retry_size, offset = bytearray(next(blocks, b"").removeprefix(codecs.BOM_UTF8)), 0, 0
    for block in blocks:
        if len(pending) >= retry_size:
            end = match.start(1) if (match := _LAST_SEPARATOR.match(pending)) else 0
            try:
                texts = decode(pending[:end] + b"]")
            except msgspec.DecodeError:
                retry_size = 2 * len(pending)  # keeps the cost of a malformed file linear
            else:
                yield texts
                pending, retry_size, offset = bytearray(b"[") + pending[end + 1 :], 0, offset + end
        pending += block
    try:
        yield decode(pending)
    except msgspec.DecodeError as error:
        message = re.sub(r"(?<=\(byte )\d+", lambda position: str(offset + int(position[0])), str(error))
        raise msgspec.DecodeError(message) from None


def select_detections(entries: Predictions, limit: float) -> Predictions:
    """Sort xywh `entries`, and return the top `limit` of each image and class as xyxy. Drop label -1."""
    entries = entries[np.lexsort((-entries.score, entries.image))]
    entries.box[:, 2:] = entries.box[:, :2] + entries.box[:, 2:].clip(min=0)
    ranks = compute_group_ranks(compute_group_ids(entries, by_class=True))
    return entries[(entries.label >= 0) & (ranks < limit)]


def get_detection_limit(objects: GroundTruth) -> float:
    """Return COCO's limit of 100 detections per image and class, or infinity if `objects` exceed it."""
    limit = DETECTION_LIMITS[-1]
    return (
        np.inf
        if compute_group_ranks(compute_group_ids(objects, by_class=True)).max(initial=0) >= limit
        else limit
    )
