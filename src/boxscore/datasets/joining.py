"""Join several sources of labels into one dataset, by image and by class name."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.schemas import Problem
from boxscore.core.boxes import CORNERS
from boxscore.core.images import ImageMetadata
from boxscore.core.spill import SpilledTable
from boxscore.datasets.annotations.reader import AnnotationReader
from boxscore.datasets.annotations.shapes import Object
from boxscore.datasets.classes import normalize_class_name
from boxscore.datasets.partial_labels import is_unlabelled_class
from boxscore.errors import InputError

CONFLICTING_LABELS = "conflicting_labels"
_SHARED_COLUMNS = ["image", "version", "modified_at", "split", "labels_version", "annotation"]
_TOLERANCE_PIXELS = 2.0
"""Formats round coordinates, and count pixels from 0 or from 1."""


@dataclass(frozen=True)
class JoinedAnnotationReader:
    """Reads an entry with the first reader whose column is not null, and compares the others' results."""

    readers: dict[str, AnnotationReader]
    """Each reader by the name of the struct column that contains its entries."""

    def read(
        self, entry: dict[str, Any], metadata: ImageMetadata, seen_labels: set[str] | None = None
    ) -> tuple[list[Object] | None, list[Problem]]:
        image, problems = entry["image"], []
        objects_by_name: dict[str, list[Object]] = {}
        for name, reader in self.readers.items():
            if entry[name] is not None:
                objects, reader_problems = reader.read(entry[name] | {"image": image}, metadata, seen_labels)
                problems += [] if objects_by_name else reader_problems
                if objects is not None:
                    objects_by_name[name] = objects
        for (name, objects), (other_name, others) in combinations(objects_by_name.items(), 2):
            if not _has_equal_boxes(objects, others):
                detail = f"its {name} and its {other_name} have different boxes"
                return None, [Problem(image, CONFLICTING_LABELS, "skipped", detail)]
        return next(iter(objects_by_name.values()), None), problems


def join_formats(entries_by_name: dict[str, SpilledTable]) -> SpilledTable:
    """Return the entries for a `JoinedAnnotationReader`. All tables have the same images in the same order.

    An image that is background only because one format has no labels for it takes another format's labels.
    """

    def iter_batches() -> Iterator[tuple[pa.Table, ...]]:
        return zip(*(entries.iter_batches() for entries in entries_by_name.values()), strict=True)

    # A format that adds no image is only compared, so it does not affect `labels_version`.
    is_contributing = np.zeros(len(entries_by_name), bool)
    for masks in map(_compute_format_masks, iter_batches()):
        is_contributing[masks.argmax(axis=0)[masks.any(axis=0)]] = True
    return SpilledTable(
        _join_batches([*entries_by_name], tables, is_contributing) for tables in iter_batches()
    )


def _compute_format_masks(tables: Sequence[pa.Table]) -> np.ndarray:
    """Return a mask (formats, images) of the formats that are read for each image."""
    explicit_masks = np.array([_compute_explicit_mask(table) for table in tables])
    labelled_masks = np.array([table["labels_version"].is_valid().to_numpy() for table in tables])
    return explicit_masks | (labelled_masks & ~explicit_masks.any(axis=0))


def _join_batches(names: list[str], tables: Sequence[pa.Table], is_contributing: np.ndarray) -> pa.Table:
    masks = _compute_format_masks(tables)

    def collect_column(name: str) -> list[pa.Array]:
        return [
            pc.if_else(mask, table[name], None)
            for table, mask, is_included in zip(tables, masks, is_contributing, strict=True)
            if is_included or table is tables[0]
        ]

    versions = pa.nulls(len(tables[0]), pa.string())
    for column in collect_column("labels_version"):
        versions = pc.coalesce(pc.binary_join_element_wise(versions, column, "+"), versions, column)
    columns = {name: pc.coalesce(*collect_column(name)) for name in ("split", "annotation")}
    columns |= {name: tables[0][name] for name in ("image", "version", "modified_at")}
    columns["labels_version"] = versions
    for name, table, mask in zip(names, tables, masks, strict=True):
        columns[name] = pc.if_else(mask, _pack_entries(table), None)
    return pa.table(columns)


def join_locations(entries_by_prefix: dict[str, SpilledTable]) -> SpilledTable:
    """Return the entries for a `JoinedAnnotationReader`, with each location's prefix in its image keys."""

    def add_prefix(prefix: str, table: pa.Table) -> pa.Table:
        return (
            table.select(_SHARED_COLUMNS[1:])
            .add_column(0, "image", pc.binary_join_element_wise(prefix, table["image"], ""))
            .append_column(prefix, _pack_entries(table))
        )

    empty_tables = [add_prefix(key, table.schema.empty_table()) for key, table in entries_by_prefix.items()]
    # No prefix starts with another, so the keys stay sorted.
    return SpilledTable(
        pa.concat_tables([*empty_tables, add_prefix(prefix, batch)], promote_options="default")
        for prefix in sorted(entries_by_prefix)
        for batch in entries_by_prefix[prefix].iter_batches()
    )


def require_agreement(manifest: SpilledTable, problems: pa.Table, location_prefixes: Sequence[str]) -> None:
    """Raise `InputError` if two formats disagree about an image, or two locations about its exact copies."""
    if conflicts := problems.filter(pc.field("kind") == CONFLICTING_LABELS):
        raise InputError(
            f"Two annotation formats give different labels to {len(conflicts):,} images, such as "
            f"{conflicts['path'][0]}: {conflicts['detail'][0]}. Remove the wrong labels, or select one "
            "format with --format."
        )
    if not location_prefixes:
        return
    hashes = manifest.filter_rows(lambda batch: batch["objects"].is_valid(), ["content_hash", "objects"])[
        0
    ].sort()
    repeated_hashes = hashes[1:].filter(pc.equal(hashes[1:], hashes[:-1]))
    copies = manifest.filter_rows(
        lambda batch: pc.and_(batch["objects"].is_valid(), pc.is_in(batch["content_hash"], repeated_hashes)),
        ["image", "content_hash", "width", "height", "objects"],
    )
    rows_by_hash: dict[str, dict[str, Any]] = defaultdict(dict)
    for row in copies.to_pylist():
        rows_by_hash[row["content_hash"]].setdefault(
            next(filter(row["image"].startswith, location_prefixes)), row
        )
    for rows in rows_by_hash.values():
        for first, second in combinations(rows.values(), 2):
            unlabelled_classes = {
                box["label"]
                for box in first["objects"] + second["objects"]
                if is_unlabelled_class(box, first["width"], first["height"])
            }
            compared = (
                [box for box in row["objects"] if box["label"] not in unlabelled_classes]
                for row in (first, second)
            )
            if not _has_equal_boxes(*compared):
                raise InputError(
                    f"{first['image']} and {second['image']} are the same image with different labels. "
                    "Remove one, or declare each source's classes with --labelled-classes."
                )


def _compute_explicit_mask(entries: pa.Table) -> np.ndarray:
    return pc.or_(entries["annotation"].is_valid(), entries["objects"].is_valid()).to_numpy()


def _pack_entries(entries: pa.Table) -> pa.ChunkedArray:
    return entries.drop_columns(["image", "version", "modified_at", "split"]).to_struct_array()


def _has_equal_boxes(objects: list[Object], others: list[Object]) -> bool:
    """Return whether each object has a counterpart in the other list. Some formats omit ignored objects."""
    return all(
        box["ignore"] or any(_is_same_object(box, candidate) for candidate in candidates)
        for boxes, candidates in ((objects, others), (others, objects))
        for box in boxes
    )


def _is_same_object(box: Object, other: Object) -> bool:
    """Compare corners and classes. A class without a name, such as `0`, matches every named class."""
    if any(abs(box[corner] - other[corner]) > _TOLERANCE_PIXELS for corner in CORNERS):
        return False
    names = {normalize_class_name(box["label"]), normalize_class_name(other["label"])}
    return len(names) == 1 or sum(name.isdecimal() or name == "object" for name in names) == 1
