"""The first half of the scoring stage: load and transform each image, and read its annotations."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.schemas import MANIFEST, PREDICTIONS, PROBLEMS, Problem
from boxscore.core.arrow import with_column
from boxscore.core.baseline_jpeg import BaselineJpeg, parse_baseline_jpeg
from boxscore.core.images import ImageMetadata, compute_content_hash, decode_image
from boxscore.core.transforms import ImageBatch, InputTransform, Resize
from boxscore.datasets.annotations import AnnotationReader
from boxscore.datasets.failures import MISSING, READ_FAILED, UNREADABLE, classify_failure
from boxscore.datasets.loader import ImageLoader, LoadFailure, PendingImage
from boxscore.storage import Directory

STORED_METADATA = "stored_metadata"
"""An optional column of entries: the `METADATA_COLUMNS` of an image that no model needs to score again if
its `content_hash` is unchanged."""
METADATA_COLUMNS = ("content_hash", *ImageMetadata._fields)
_REUSE_KEY_PREFIX, _UNCHANGED_PREFIX = "reuse_key ", "is_unchanged "
LOADED_SCHEMA = pa.schema(
    [
        *MANIFEST,
        PREDICTIONS.field("captured_at"),
        ("status", pa.string()),
        ("error", pa.string()),
        ("retry", pa.bool_()),
        ("is_new", pa.bool_()),  # some model has no row for it
        ("is_unchanged", pa.bool_()),  # every model's stored row was computed from the same bytes
        ("failure", pa.string()),  # the problem kind of an error row
        ("problems", pa.list_(pa.struct(PROBLEMS))),
    ]
)

Entry = dict[str, Any]


class LoadedBatch(NamedTuple):
    """The images of a batch. One that failed to load, or is unchanged, is a black image of size 1×1."""

    rows: pa.Table
    """`LOADED_SCHEMA`, plus each model's unchanged mask, and `seconds`."""
    sizes_wh: np.ndarray  # (N, 2)
    pixels: Mapping[InputTransform, ImageBatch]
    device_pixels: Mapping[Any, Any]
    """One torch tensor (N, H, W, 3) for each of `LoadingStage.device_transforms`."""


class ImageContent(NamedTuple):
    """What loading has extracted from one image file."""

    metadata: ImageMetadata = ImageMetadata(1, 1)
    captured_at: datetime | None = None
    arrays: Mapping[InputTransform, np.ndarray] = {}
    """The pixels from the CPU decoder."""
    jpeg: BaselineJpeg | None = None
    """The file, if the device is to decode it."""


def get_reuse_key_column(model_id: str) -> str:
    """Return the name of an optional column of entries: `compute_reuse_keys` of the model's stored rows."""
    return _REUSE_KEY_PREFIX + model_id


def get_unchanged_mask(loaded: pa.Table, model_id: str) -> pa.ChunkedArray:
    """Return whether the stored row of `model_id` for each image was computed from the same bytes."""
    name = _UNCHANGED_PREFIX + model_id
    return loaded[name if name in loaded.column_names else "is_unchanged"]


def compute_reuse_keys(rows: pa.Table) -> pa.ChunkedArray:
    """Return each row's `status` and `content_hash` as one string, or null if it is to be retried."""
    keys = pc.binary_join_element_wise(rows["status"], rows["content_hash"], " ")
    return pc.if_else(rows["retry"], None, keys)


@dataclass
class LoadingStage:
    """Maps a source's entries to a `LoadedBatch`. An image that fails to load becomes an error row.

    The pixels of `transforms` come from the CPU decoder. Those of `device_transforms` are on `device`,
    which decodes baseline JPEGs if it can. Other files, and those that it rejects, use the CPU decoder.
    """

    root: Directory
    annotation_reader: AnnotationReader
    transforms: Sequence[InputTransform]
    device_transforms: Sequence[Resize] = ()
    device: str = "cuda"

    @cached_property
    def _loader(self) -> ImageLoader:
        return ImageLoader(self.root)

    @cached_property
    def _decodes_on_device(self) -> bool:
        if not self.device_transforms:
            return False
        from boxscore.inference.gpu_decoding import should_decode_on

        return should_decode_on(self.device)

    def __call__(self, batch: pa.Table) -> LoadedBatch:
        start_time = time.perf_counter()
        entries = batch.to_pylist()
        images = zip(entries, self._loader.prefetch_images(entries), strict=True)
        results = [self._load_row(entry, image, self._decodes_on_device) for entry, image in images]
        device_pixels = self._load_device_pixels(entries, results) if self.device_transforms else {}
        rows, contents = map(list, zip(*results, strict=True))
        loaded = _mark_unchanged(
            pa.Table.from_pylist(self._annotate_rows(entries, rows), LOADED_SCHEMA), batch
        )
        sizes_wh = np.array([item.metadata[:2] if item.arrays or item.jpeg else (1, 1) for item in contents])
        pixels = {transform: _list_arrays(contents, transform) for transform in self.transforms}
        seconds = np.full(len(batch), (time.perf_counter() - start_time) / len(batch))
        return LoadedBatch(
            loaded.append_column("seconds", pa.array(seconds)), sizes_wh, pixels, device_pixels
        )

    def _load_row(self, entry: Entry, image: PendingImage, use_device: bool) -> tuple[Entry, ImageContent]:
        """Return the row of `entry` without annotations, and the content of its `image`."""
        result = image.load(partial(self._read_content, entry.get(STORED_METADATA), use_device))
        row = {name: entry[name] for name in ("image", "version", "labels_version", "is_new")} | {
            "uri": self.root.get_uri(entry["image"]),
            "content_hash": result.content_hash,
            "captured_at": entry.get("modified_at"),
            "status": "ok",
            "retry": False,
            "split": "unlabelled",
            "is_unchanged": False,
        }
        if isinstance(result, LoadFailure):
            return _build_error_row(entry, row, result), ImageContent()
        content = result.decoded
        row |= content.metadata._asdict() | {"captured_at": content.captured_at or row["captured_at"]}
        return row | {"problems": result.list_problems(entry["image"])}, content

    def _read_content(self, stored: Entry | None, use_device: bool, data: bytes) -> ImageContent:
        """Decode the image file `data` where the CPU must, unless it has the `content_hash` of `stored`."""
        if stored and stored["content_hash"] == compute_content_hash(data):
            return ImageContent(ImageMetadata(*(stored[name] for name in ImageMetadata._fields)))
        if not (use_device and (jpeg := parse_baseline_jpeg(data))):
            return decode_for_transforms(data, [*self.transforms, *self.device_transforms])
        arrays = decode_for_transforms(data, self.transforms).arrays
        return ImageContent(jpeg.metadata, jpeg.captured_at, arrays, jpeg)

    def _load_device_pixels(
        self, entries: list[Entry], results: list[tuple[Entry, ImageContent]]
    ) -> Mapping[Any, Any]:
        """Return the tensors of `device_transforms`, and replace the `results` that the device rejects."""
        from boxscore.inference.gpu_decoding import DeviceBatch

        batch = DeviceBatch(self.device_transforms, len(entries), self.device)
        jpegs = {index: content.jpeg for index, (_, content) in enumerate(results) if content.jpeg}
        for index in batch.decode_jpegs(jpegs):
            image = PendingImage(partial(bytes, jpegs[index].data))
            results[index] = self._load_row(entries[index], image, use_device=False)
        decoded = {
            index: item.arrays for index, (_, item) in enumerate(results) if item.arrays and not item.jpeg
        }
        for transform in self.device_transforms:
            batch.upload_images(transform, {index: arrays[transform] for index, arrays in decoded.items()})
        return batch.pixels

    def _annotate_rows(self, entries: list[Entry], rows: list[Entry]) -> list[Entry]:
        """Replace each decoded and labelled row in `rows` with its annotated version, and return `rows`."""
        indices = [
            index
            for index, row in enumerate(rows)
            if row["status"] == "ok" and row["labels_version"] is not None
        ]
        reads = (partial(attach_annotations, self.annotation_reader, entries[i], rows[i]) for i in indices)
        for index, get_row in zip(indices, self._loader.prefetcher(reads), strict=True):
            rows[index] = get_row()
        return rows


def _mark_unchanged(loaded: pa.Table, entries: pa.Table) -> pa.Table:
    """Compare `loaded` with the reuse keys of `entries`, and set each model's mask and `is_unchanged`."""
    masks = []
    for name in entries.column_names:
        if name.startswith(_REUSE_KEY_PREFIX):
            masks.append(pc.equal(compute_reuse_keys(loaded), entries[name]).fill_null(False))
            loaded = loaded.append_column(_UNCHANGED_PREFIX + name.removeprefix(_REUSE_KEY_PREFIX), masks[-1])
    return with_column(loaded, "is_unchanged", reduce(pc.and_, masks)) if masks else loaded


def decode_for_transforms(data: bytes, transforms: Sequence[InputTransform]) -> ImageContent:
    """Decode the image file `data` on the CPU, and resize it for each of `transforms`."""
    content, arrays = ImageContent(), {}
    # Each model gets its own decoding scale, so that its rows do not depend on the other models.
    for options in {(transform.decode_wh, transform.value_range) for transform in transforms}:
        image = decode_image(data, *options)
        for transform in transforms:
            if (transform.decode_wh, transform.value_range) == options:
                arrays[transform] = transform.resize_image(image.pixels, image.metadata[:2])
        content = ImageContent(image.metadata, image.captured_at, arrays)
    return content


def _list_arrays(contents: Sequence[ImageContent], transform: InputTransform) -> list[np.ndarray]:
    placeholder = np.zeros(transform.compute_shapes(np.ones((1, 2), int))[0], np.uint8)
    return [content.arrays.get(transform, placeholder) for content in contents]


def attach_annotations(annotation_reader: AnnotationReader, entry: Entry, row: Entry) -> Entry:
    """Return a decoded image's `row` with `objects`, `split` and `problems`, or else an error row."""
    metadata = ImageMetadata(row["width"], row["height"], row["orientation"])
    try:
        objects, problems = annotation_reader.read(entry, metadata)
    except OSError as error:
        kind = classify_failure(error)  # MISSING would mean that the image is missing, not its label file
        return _build_error_row(entry, row, LoadFailure(READ_FAILED if kind == MISSING else kind, error))
    split = "unlabelled" if objects is None else get_scoring_split(entry)
    return row | {"objects": objects, "split": split, "problems": [*row.get("problems", ()), *problems]}


def get_scoring_split(entry: Entry) -> str:
    """Return `"unlabelled"` if `entry` has no annotations, and otherwise its declared split or `"all"`."""
    return "unlabelled" if entry["labels_version"] is None else entry["split"] or "all"


def _build_error_row(entry: Entry, row: Entry, failure: LoadFailure) -> Entry:
    return row | {
        "split": get_scoring_split(entry),
        "status": "error",
        "error": failure.message,
        "retry": failure.kind != UNREADABLE,
        "failure": failure.kind,
        "problems": [Problem(entry["image"], failure.kind, "skipped", failure.message)],
    }
