"""Blocks of images, the unit in which training data is decoded, transferred and cached."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from boxscore.core.arrow import iter_slices
from boxscore.core.boxes import CORNERS
from boxscore.core.crops import Objects, count_crops, iter_input_objects, sample_crop
from boxscore.core.images import decode_image
from boxscore.core.tiles import Preprocessing
from boxscore.core.transforms import Resize
from boxscore.datasets.loader import ImageLoader, LoadFailure
from boxscore.datasets.partial_labels import compute_unlabelled_class_mask
from boxscore.models.spec import UNLABELLED_CLASS_BASE
from boxscore.storage import Directory

COLUMNS = ["image", "content_hash", "width", "height", "objects"]
BLOCK_BYTES = 32 << 20
_DECODING_SECONDS_PER_IMAGE, _DECODING_SECONDS_PER_PIXEL = 1e-3, 1e-8
_FAILURE = pa.struct({"kind": pa.string(), "message": pa.string()})

Sample = tuple[np.ndarray, Objects]
"""One model input (H, W, 3) and its objects, in input pixels."""


@dataclass(frozen=True)
class Partition:
    """One split's manifest rows, in blocks that are not decoded yet."""

    blocks: list[pa.Table]
    block_count: int
    image_count: int
    sample_count: int
    max_object_count: int

    @classmethod
    def from_rows(cls, rows: pa.Table, resize: Preprocessing) -> Self:
        """Split `rows` into enough blocks to shuffle and shard, each with about `BLOCK_BYTES` at most."""
        max_length = BLOCK_BYTES * len(rows) // count_decoded_bytes(rows, resize)
        length = max(1, min(max(16, len(rows) // 48), max_length))
        blocks = list(iter_slices(rows.select(COLUMNS).combine_chunks(), length))
        object_counts = pc.list_value_length(rows["objects"]).to_numpy()
        sample_count = count_crops(resize, get_sizes_wh(rows), object_counts).sum()
        return cls(blocks, len(blocks), len(rows), int(sample_count), int(object_counts.max()))


def get_sizes_wh(rows: pa.Table) -> np.ndarray:
    return np.stack([rows["width"].to_numpy(), rows["height"].to_numpy()], axis=1)


def count_decoded_bytes(rows: pa.Table, resize: Preprocessing) -> int:
    return int(resize.compute_shapes(get_sizes_wh(rows)).prod(axis=1).sum())


def estimate_decoding_seconds(rows: pa.Table) -> float:
    pixel_count = int(get_sizes_wh(rows).prod(axis=1).sum())
    return len(rows) * _DECODING_SECONDS_PER_IMAGE + pixel_count * _DECODING_SECONDS_PER_PIXEL


@dataclass(frozen=True)
class DecodeImages:
    """Adds `pixels` to manifest rows, and `failure`, which is null unless the image could not be loaded."""

    root: Directory
    resize: Preprocessing

    def __call__(self, rows: pa.Table) -> pa.Table:
        resize, entries = self.resize, rows.drop_columns("objects").to_pylist()
        offsets = np.cumsum([0, *resize.compute_shapes(get_sizes_wh(rows)).prod(axis=1)])
        values, failures = np.zeros(offsets[-1], np.uint8), list[dict | None]()
        decode = partial(decode_image, min_size_wh=resize.decode_wh, value_range=resize.value_range)
        images = ImageLoader(self.root).prefetch_images(entries)
        for entry, image, target in zip(entries, images, np.split(values, offsets[1:-1]), strict=True):
            result = image.load(decode, entry["content_hash"])
            if isinstance(result, LoadFailure):
                failures.append({"kind": result.kind, "message": result.message})
            else:
                failures.append(None)
                size_wh = entry["width"], entry["height"]
                target[:] = resize.resize_image(result.decoded.pixels, size_wh).ravel()
        pixels = pa.LargeListArray.from_arrays(offsets, values)
        return rows.append_column("pixels", pixels).append_column("failure", pa.array(failures, _FAILURE))


class Batch(NamedTuple):
    """Model inputs, and the arrays of their `Targets`."""

    pixels: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray
    ignore: np.ndarray


def pad_objects(objects: Sequence[Objects], slot_count: int = 1) -> list[np.ndarray]:
    """Return the boxes (N, M, 4), labels (N, M) and ignore flags (N, M), with M at least `slot_count`."""
    counts = np.array([len(part.labels) for part in objects])
    is_used = np.arange(counts.max(initial=slot_count)) < counts[:, None]
    padded = [np.zeros((*is_used.shape, 4), np.float32), np.full(is_used.shape, -1), np.zeros_like(is_used)]
    for target, parts in zip(padded, zip(*objects, strict=True), strict=True):
        target[is_used] = np.concatenate(parts)
    return padded


class Block:
    """Decoded rows as arrays. `pixels` is a view: (N, H, W, 3) for `Resize`, and otherwise N arrays."""

    def __init__(self, decoded: pa.Table, resize: Preprocessing, classes: list[str]) -> None:
        # `take` copies the rows. A view would retain the pixels, and be pickled with its whole table.
        self.rows = decoded.select(COLUMNS).take(np.arange(len(decoded)))
        self.sizes_wh, self.resize = get_sizes_wh(decoded), resize
        values = pc.list_flatten(decoded["pixels"]).to_numpy()
        self.pixels: np.ndarray | list[np.ndarray]
        if isinstance(resize, Resize):
            self.pixels = values.reshape(-1, *resize.shape)
        else:
            shapes = resize.compute_shapes(self.sizes_wh)
            self.pixels = [*map(np.reshape, np.split(values, shapes.prod(axis=1).cumsum()[:-1]), shapes)]

        objects = pc.list_flatten(decoded["objects"]).combine_chunks()
        self._object_counts = pc.list_value_length(decoded["objects"]).to_numpy()
        self._boxes = np.stack([objects.field(corner).to_numpy() for corner in CORNERS], axis=1)
        labels = pc.index_in(objects.field("label"), pa.array(classes)).fill_null(-1).to_numpy()
        is_unlabelled_class = compute_unlabelled_class_mask(self.rows)
        self._labels = np.where(is_unlabelled_class, UNLABELLED_CLASS_BASE - labels, labels)
        is_padding = is_unlabelled_class & (labels < 0)  # an unlabelled class that is not in `classes`
        self._ignore = objects.field("ignore").to_numpy(zero_copy_only=False) & ~is_padding

    @property
    def objects(self) -> pa.Array:
        return self.rows["objects"].combine_chunks()

    @cached_property
    def input_objects(self) -> list[Objects]:
        """The objects of each model input that covers the images, in input pixels."""
        if isinstance(self.resize, Resize):  # one call per block, because a GPU takes thousands of images/s
            sizes_wh = self.sizes_wh.repeat(self._object_counts, axis=0)
            return self._group_objects(self.resize.map_boxes_to_input(self._boxes[:, None], sizes_wh)[:, 0])
        images = zip(self.sizes_wh, self._image_objects, strict=True)
        return [objects for image in images for objects in iter_input_objects(self.resize, *image)]

    def list_sample_indices(self) -> np.ndarray:
        """Return the image index of each training sample that one pass draws from this block."""
        counts = count_crops(self.resize, self.sizes_wh, self._object_counts)
        return np.arange(len(counts)).repeat(counts)

    def draw_sample(self, index: int, rng: np.random.Generator) -> Sample:
        """Return a training sample of the image at `index`: all of it, or a random crop for `Tiles`."""
        if isinstance(self.resize, Resize):
            return self.pixels[index], self.input_objects[index]
        objects = self._image_objects[index]
        return sample_crop(self.resize, self.pixels[index], self.sizes_wh[index], objects, rng)

    def to_batch(self) -> Batch:
        pixels = np.concatenate([*self.resize.iter_model_inputs(self.pixels, self.sizes_wh)])
        return Batch(pixels, *pad_objects(self.input_objects))

    @cached_property
    def _image_objects(self) -> list[Objects]:
        return self._group_objects(self._boxes)

    def _group_objects(self, boxes: np.ndarray) -> list[Objects]:
        arrays, ends = (boxes.astype(np.float32), self._labels, self._ignore), self._object_counts.cumsum()
        return [*map(Objects, *(np.split(array, ends[:-1]) for array in arrays))]


def iter_inputs(blocks: Iterable[Block]) -> Iterator[np.ndarray]:
    """Yield one model input (H, W, 3) for each image in `blocks`."""
    rng = np.random.default_rng(0)
    return (block.draw_sample(index, rng)[0] for block in blocks for index in range(len(block.rows)))


def load_first_images(blocks: Iterable[Block], image_count: int) -> np.ndarray:
    """Return the first `iter_inputs` as an array (at most `image_count`, H, W, 3)."""
    return np.stack([*islice(iter_inputs(blocks), image_count)])
