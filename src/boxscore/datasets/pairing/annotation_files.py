"""Pair annotation files that describe many images each, and resolve overlaps between the files."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.schemas import OBJECTS, Problem
from boxscore.core.arrow import filter_rows, iter_slices, with_column
from boxscore.core.boxes import CORNERS, compute_box_iou
from boxscore.core.spill import BATCH_ROWS
from boxscore.datasets.annotations.reader import validate_corner_order
from boxscore.datasets.annotations.records import LABELS, Labels, Units, create_padded_table
from boxscore.datasets.annotations.shapes import Object
from boxscore.datasets.listing.files import DatasetFiles, File
from boxscore.datasets.pairing.image_index import NO_IMAGE
from boxscore.datasets.pairing.sidecars import format_examples
from boxscore.datasets.pairing.units import infer_units
from boxscore.datasets.paths import (
    SPLITS,
    get_parent,
    infer_split_from_path,
    normalize_directory_key,
    normalize_separators,
)
from boxscore.errors import InputError

BOXES = pa.schema([("image", pa.int64()), *OBJECTS.value_type])
"""One row per box. `image` is an index into `AnnotationFile.names`."""


@dataclass
class AnnotationFile:
    """The parsed content of one file: image names as written in it, and their `BOXES`."""

    file: File
    names: list[str]
    boxes: pa.Table
    units: Units | None = "pixels"
    """None if the format allows both pixels and fractions, so that the units must be inferred."""
    declared_wh: Any = None
    """The `(N, 2)` image sizes in pixels, if the file declares them."""
    splits: Sequence[str | None] | None = None
    implied_class: str | None = None
    """The class suggested by the file name, if the boxes have no class."""
    problems: list[Problem] = field(default_factory=list)
    is_displayed: bool = False
    """Whether the boxes refer to the image after its EXIF rotation, whatever size the file declares."""


def build_box_table(objects_by_image: Iterable[list[Object]]) -> pa.Table:
    """Flatten one list of objects per image into a `BOXES` table."""
    rows = [{"image": image, **box} for image, objects in enumerate(objects_by_image) for box in objects]
    return pa.Table.from_pylist(rows, BOXES)


@dataclass
class _PairedFile:
    """An annotation file whose `images` (`LABELS`) and `boxes` are keyed by listing row."""

    annotation_file: AnnotationFile
    images: pa.Table
    boxes: pa.Table

    @property
    def rows(self) -> np.ndarray:
        return self.images["row"].to_numpy()

    @property
    def classes(self) -> set[str | None]:
        return {
            label or self.annotation_file.implied_class
            for label in pc.unique(self.boxes["label"]).to_pylist()
        }

    def drop_rows(self, rows: np.ndarray) -> None:
        self.images = filter_rows(self.images, ~np.isin(self.rows, rows))
        self.boxes = filter_rows(self.boxes, ~np.isin(self.boxes["image"].to_numpy(), rows))


def merge_annotation_files(files: DatasetFiles, annotation_files: Sequence[AnnotationFile]) -> Labels:
    """Pair `annotation_files` with the listed images, and merge them.

    Files with a split take precedence, then files with more images, then the first key. A later file may add
    images or classes. Raise `InputError` if it contradicts an earlier one. `annotation_files` are emptied, so
    that their memory is free before the boxes are sorted.
    """
    for annotation_file in annotation_files:
        _resolve_units(files, annotation_file)
    problems = [problem for annotation_file in annotation_files for problem in annotation_file.problems]
    ordered = sorted(
        (_pair_file(files, annotation_file, problems) for annotation_file in annotation_files),
        key=_get_precedence,
    )
    accepted: list[_PairedFile] = []
    seen_mask = np.zeros(len(files.images), bool)
    for later in ordered:
        for earlier in accepted if seen_mask[later.rows].any() else ():
            problems += _resolve_overlap(earlier, later)
        if len(later.images):
            accepted.append(later)
            seen_mask[later.rows] = True
    if not accepted:
        return Labels(LABELS.empty_table(), "", problems)
    origin = format_examples([paired.annotation_file.file.key for paired in accepted])
    if redundant_keys := [paired.annotation_file.file.key for paired in ordered if not len(paired.images)]:
        origin += f" ({format_examples(redundant_keys)} would add nothing)"
    boxes = _fill_implied_classes(files, accepted)
    if not files.settings.box_format:
        inverted = pc.or_(pc.greater(boxes["xmin"], boxes["xmax"]), pc.greater(boxes["ymin"], boxes["ymax"]))
        validate_corner_order(pc.sum(inverted, min_count=0).as_py(), len(boxes), origin)
    images = _deduplicate_rows(pa.concat_tables(paired.images for paired in accepted))
    images = _add_labels_versions(images, boxes)
    is_displayed = any(paired.annotation_file.is_displayed for paired in accepted)
    box_columns, boxes = boxes.columns, BOXES.empty_table()
    for paired in ordered:
        paired.boxes = boxes
    table = with_column(images, "objects", _build_object_lists(images["row"].to_numpy(), box_columns))
    return Labels(table, origin, problems, box_orientation="displayed" if is_displayed else None)


def _resolve_units(files: DatasetFiles, annotation_file: AnnotationFile) -> None:
    """Set the units of `annotation_file`. Boxes in other units lose their coordinates."""
    annotation_file.units = annotation_file.units or files.settings.box_units
    if annotation_file.units:
        return
    boxes = annotation_file.boxes
    corners = np.empty((len(boxes), 4), order="F")
    for index, corner in enumerate(CORNERS):
        corners[:, index] = boxes[corner].to_numpy()
    units, outlier_mask = infer_units(corners, str(annotation_file.file))
    annotation_file.units = units
    if outlier_mask.any():
        annotation_file.boxes = with_column(boxes, "xmin", pc.if_else(outlier_mask, None, boxes["xmin"]))
        detail = f"{outlier_mask.sum():,} of its {len(boxes):,} boxes are not in {units}, unlike the others"
        problem = Problem(annotation_file.file.key, "unreadable_row", "skipped", detail)
        annotation_file.problems = [*annotation_file.problems, problem]


def _pair_file(files: DatasetFiles, annotation_file: AnnotationFile, problems: list[Problem]) -> _PairedFile:
    """Key `annotation_file` by listing row. Append unmatched and repeated names to `problems`."""
    key, name_count = annotation_file.file.key, len(annotation_file.names)
    rows = files.index.match_names([normalize_separators(name) for name in annotation_file.names], key)
    image_indices = annotation_file.boxes["image"].to_numpy()
    box_counts = np.bincount(image_indices, minlength=name_count)
    for image in np.flatnonzero(rows == NO_IMAGE):
        detail = f"{annotation_file.names[image]} is not among the images (boxes: {box_counts[image]})"
        problems.append(Problem(key, "no_image", "skipped", detail))
    problems += _check_repeated_entries(files, annotation_file, np.where(box_counts > 0, rows, NO_IMAGE))
    file_split = infer_split_from_path(key)
    declared = (
        np.zeros((name_count, 2)) if annotation_file.declared_wh is None else annotation_file.declared_wh
    )
    widths, heights = np.asarray(declared, np.float32).reshape(-1, 2).T.copy()
    images = create_padded_table(
        LABELS,
        name_count,
        row=rows,
        split=[split or file_split for split in annotation_file.splits or [None] * name_count],
        units=[annotation_file.units] * name_count,
        declared_width=widths,
        declared_height=heights,
    )
    boxes = with_column(annotation_file.boxes, "image", pa.array(rows[image_indices]))
    paired = _PairedFile(annotation_file, _deduplicate_rows(images), boxes)
    paired.drop_rows(np.array([NO_IMAGE]))
    annotation_file.names, annotation_file.boxes = [], BOXES.empty_table()
    return paired


def _check_repeated_entries(
    files: DatasetFiles, annotation_file: AnnotationFile, rows: np.ndarray
) -> list[Problem]:
    """Return a problem for each image that several entries match; their boxes are merged.

    Raise `InputError` if the entries have different directories, and so describe different images.
    """
    matched_rows, match_counts = np.unique(rows[rows != NO_IMAGE], return_counts=True)
    indices = np.flatnonzero(np.isin(rows, matched_rows[match_counts > 1]))
    names_by_image = defaultdict(list)
    for index, image in zip(indices, files.index.get_keys(rows[indices]).to_pylist(), strict=True):
        names_by_image[image].append(annotation_file.names[index])
    problems = []
    for image, names in names_by_image.items():
        first, *others = {
            normalize_directory_key(get_parent(normalize_separators(name))): name for name in names
        }.values()
        if others:
            raise InputError(
                f"In {annotation_file.file}, the entries {first} and {others[0]} both match the image "
                f"{image}. Move each image into the directory that its entry names, or remove one "
                "entry."
            )
        detail = f"it has {len(names)} entries for {image}, which gets the boxes of all"
        problems.append(Problem(annotation_file.file.key, "merged_labels", "kept", detail))
    return problems


def _get_precedence(paired: _PairedFile) -> tuple[int, int, str]:
    splits = pc.unique(paired.images["split"]).to_pylist()
    first_split = min((SPLITS.index(split) for split in splits if split), default=len(SPLITS))
    return first_split, -len(paired.images), paired.annotation_file.file.key


def _resolve_overlap(earlier: _PairedFile, later: _PairedFile) -> list[Problem]:
    """Resolve the images that both files annotate, and return the resulting problems.

    Identical annotations are dropped from `later`, and annotations of disjoint classes are merged. Raise
    `InputError` for any other overlap.
    """
    shared_rows = np.intersect1d(earlier.rows, later.rows)
    if not len(shared_rows):
        return []
    earlier_key, later_key = earlier.annotation_file.file.key, later.annotation_file.file.key
    earlier_hashes, later_hashes = (
        _hash_boxes_by_row(paired.boxes, shared_rows, (*CORNERS, "label")) for paired in (earlier, later)
    )
    if not (conflict_count := np.sum(earlier_hashes != later_hashes)):
        splits = later.images["split"].filter(np.isin(later.rows, shared_rows))
        later.drop_rows(shared_rows)
        split_note = (
            f", but with the split {splits.drop_null()[0]}" if splits.null_count < len(splits) else ""
        )
        detail = f"it repeats the labels of {len(shared_rows):,} images in {earlier_key}{split_note}"
        return [Problem(later_key, "repeated_labels", "skipped", detail)]
    if _has_disjoint_classes(earlier, later, shared_rows):
        detail = (
            f"{len(shared_rows):,} of its images also have boxes of other classes in {earlier_key}; "
            "they are merged"
        )
        return [Problem(later_key, "merged_labels", "kept", detail)]
    raise InputError(
        f"{earlier.annotation_file.file} and {later_key} give different labels to "
        f"{conflict_count:,} images. Select one file with --annotations, or several with a glob "
        "such as '*_v2.csv'."
    )


def _has_disjoint_classes(earlier: _PairedFile, later: _PairedFile, shared_rows: np.ndarray) -> bool:
    """Return whether the files annotate different classes on `shared_rows`.

    Files with mostly similar boxes do not: they are two versions, or two sets of class names.
    """
    if earlier.classes & later.classes or "" in earlier.classes | later.classes:
        return False
    is_similar = (
        compute_box_iou(
            _sum_boxes_by_row(earlier.boxes, shared_rows), _sum_boxes_by_row(later.boxes, shared_rows)
        )
        > 0.7
    )
    return earlier.annotation_file.units == later.annotation_file.units and bool(is_similar.mean() < 0.5)


def _sum_boxes_by_row(boxes: pa.Table, rows: np.ndarray) -> np.ndarray:
    return np.stack([_sum_by_row(boxes, rows, boxes[corner].to_numpy()) for corner in CORNERS], axis=1)


def _fill_implied_classes(files: DatasetFiles, accepted: list[_PairedFile]) -> pa.Table:
    """Concatenate the boxes. File names supply missing classes only if they imply several."""
    implied = {paired.annotation_file.implied_class for paired in accepted} - {None, ""}
    tables = []
    for paired in accepted:
        boxes, name = paired.boxes, paired.annotation_file.implied_class
        if name is not None:
            name = name if name and len(implied) > 1 else files.get_default_class(name)
            boxes = with_column(boxes, "label", boxes["label"].fill_null(name))
        tables.append(boxes)
    return pa.concat_tables(tables)


def _deduplicate_rows(images: pa.Table) -> pa.Table:
    return images.take(np.unique(images["row"].to_numpy(), return_index=True)[1])


def _add_labels_versions(images: pa.Table, boxes: pa.Table) -> pa.Table:
    """Give each of the sorted `images` a `labels_version` that depends only on its own annotations."""
    hashes = _hash_rows(images, ("units", "declared_width", "declared_height"))
    hashes += _hash_boxes_by_row(boxes, images["row"].to_numpy(), BOXES.names[1:])
    return with_column(images, "labels_version", pa.array(hashes).cast(pa.string()))


def _build_object_lists(rows: np.ndarray, box_columns: list[pa.ChunkedArray]) -> pa.Array:
    """Return the `OBJECTS` of the sorted `rows`. Each of `box_columns` (`BOXES`) is removed once copied."""
    box_rows, fields = box_columns.pop(0).to_numpy(), []
    order = np.argsort(box_rows, kind="stable")
    offsets = np.append(np.searchsorted(box_rows, rows, sorter=order), len(box_rows))
    while box_columns:
        pa.default_memory_pool().release_unused()
        fields.append(box_columns.pop(0).combine_chunks().take(order))
    return pa.ListArray.from_arrays(offsets, pa.StructArray.from_arrays(fields, fields=OBJECTS.value_type))


def _hash_boxes_by_row(boxes: pa.Table, rows: np.ndarray, columns: Sequence[str]) -> np.ndarray:
    """Return an order-independent hash of the boxes of each of the sorted `rows`; 0 for no boxes."""
    hashes = [_hash_rows(batch, columns) for batch in iter_slices(boxes, BATCH_ROWS)]
    return _sum_by_row(boxes, rows, np.concatenate([np.empty(0, np.uint64), *hashes]))


def _sum_by_row(boxes: pa.Table, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    images = boxes["image"].to_numpy()
    selected_mask, sums = np.isin(images, rows), np.zeros(len(rows), values.dtype)
    np.add.at(sums, np.searchsorted(rows, images[selected_mask]), values[selected_mask])
    return sums


def _hash_rows(table: pa.Table, columns: Sequence[str]) -> np.ndarray:
    """Return a uint64 hash of `columns` for each row. It is stored in `labels_version`."""
    hashes = np.ones(len(table), np.uint64)
    for name in columns:
        column = table[name].combine_chunks()
        if pa.types.is_string(column.type):
            texts = column.fill_null("").dictionary_encode()
            codes = np.array([zlib.crc32(text.encode()) for text in texts.dictionary.to_pylist()], np.uint64)
            values = codes[texts.indices.to_numpy()]
        else:
            values = column.cast(pa.float64()).fill_null(0).to_numpy().round(6).view(np.uint64)
        for word in (values, np.uint64(0)):  # two rounds, as a float's low bits are often all zero
            hashes = (hashes ^ word) * np.uint64(0x9E3779B97F4A7C15)
            hashes ^= hashes >> np.uint64(32)
    return hashes
