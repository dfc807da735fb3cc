"""Combine a listing with one format's labels into the entries of a `Source`, one batch at a time."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from boxscore.core.arrow import with_column
from boxscore.core.images import compute_content_hash
from boxscore.core.spill import SpilledTable
from boxscore.datasets.annotations.conventions import get_conventions
from boxscore.datasets.annotations.records import Labels
from boxscore.datasets.classes import get_class_rules
from boxscore.datasets.listing.files import DatasetFiles
from boxscore.datasets.listing.links import is_below_link
from boxscore.datasets.paths import get_split_root, infer_split_from_directory, map_directories
from boxscore.storage import Directory


def build_entries(files: DatasetFiles, labels: Labels) -> SpilledTable:
    """Return `Source.entry_table`: one row per included image, with its labels and declared split."""
    return SpilledTable(files.select_included(batch, "image") for batch in _iter_entries(files, labels))


def _iter_entries(files: DatasetFiles, labels: Labels) -> Iterator[pa.Table]:
    options_hash, background_groups = _hash_options(files, labels), _find_background_groups(files, labels)
    for images, entries, listed_splits in _iter_joined(files, labels.table, labels):
        entries = entries.add_column(0, "image", images["path"]).add_column(1, "version", images["version"])
        entries = entries.append_column("modified_at", images["modified_at"])
        if not labels.table:
            yield entries
            continue
        versions = entries["labels_version"]
        if files.settings.missing_labels == "background":
            versions = versions.fill_null("none")
        elif background_groups:
            is_background = pc.is_in(_get_groups(images, listed_splits), background_groups)
            versions = pc.if_else(is_background, versions.fill_null("none"), versions)
        implied_classes = entries["implied_class"].fill_null("")
        versions = pc.binary_join_element_wise(versions, implied_classes, options_hash, "/")
        splits = pc.coalesce(
            _infer_linked_splits(files.root, entries),
            listed_splits,
            entries["split"],
            map_directories(infer_split_from_directory, images["path"].combine_chunks()),
        )
        entries = with_column(entries, "labels_version", versions)
        yield with_column(entries, "split", pc.if_else(versions.is_valid(), splits, None))


def _iter_joined(
    files: DatasetFiles, table: pa.Table, labels: Labels
) -> Iterator[tuple[pa.Table, pa.Table, pa.ChunkedArray]]:
    """Yield each batch of listed images, with their rows of `table` and their listed splits, or nulls."""
    label_lookup, split_lookup, end = _RowLookup(table), _RowLookup(labels.listed_splits), 0
    for images in files.images.iter_batches(["path", "version", "modified_at"]):
        start, end = end, end + len(images)
        yield images, label_lookup.take_range(start, end), split_lookup.take_range(start, end)["split"]


class _RowLookup:
    """A table with at most one row for each listed image, whose index is in the column `row`."""

    def __init__(self, table: pa.Table) -> None:
        rows = table["row"].to_numpy()
        self._table, self._order = table.drop_columns("row").combine_chunks(), np.argsort(rows, kind="stable")
        self._rows = rows[self._order]

    def take_range(self, start: int, end: int) -> pa.Table:
        """Return a row for each image from `start` up to `end`, which is all null if the table has none."""
        first, last = np.searchsorted(self._rows, [start, end])
        indices = np.full(end - start, -1)
        indices[self._rows[first:last] - start] = self._order[first:last]
        return self._table.take(pa.array(indices, mask=indices < 0))


def _find_background_groups(files: DatasetFiles, labels: Labels) -> pa.Array:
    """Return the groups of `_get_groups` in which an image without labels counts as background."""
    groups: set[str | None] = set()
    if labels.missing_is_background and not files.settings.missing_labels:
        for images, rows, splits in _iter_joined(
            files, labels.table.select(["row", "labels_version"]), labels
        ):
            groups.update(_get_groups(images, splits).filter(rows[0].is_valid()).unique().to_pylist())
    return pa.array([*filter(None, groups)], pa.string())


def _get_groups(images: pa.Table, listed_splits: pa.ChunkedArray) -> pa.ChunkedArray:
    """Group by split root, so that an unrelated directory named like a split is excluded."""
    return pc.coalesce(listed_splits, map_directories(get_split_root, images["path"].combine_chunks()))


def _infer_linked_splits(root: Directory, entries: pa.Table) -> pa.Array:
    """Return the split of each image's sidecar file, if it contradicts a linked image directory, or null.

    If `images/train` and `images/val` link to one directory, only the first of them is listed.
    """
    if not root.is_local or entries["annotation"].null_count == len(entries):
        return pa.nulls(len(entries), pa.string())

    def infer_linked_split(directory: str) -> str | None:
        split = infer_split_from_directory(directory)
        return split if split and is_below_link(root, directory) else None

    image_splits = map_directories(infer_linked_split, entries["image"].combine_chunks())
    if image_splits.null_count == len(image_splits):
        return image_splits
    sidecar_splits = map_directories(infer_split_from_directory, entries["annotation"].combine_chunks())
    return pc.if_else(pc.not_equal(sidecar_splits, image_splits), sidecar_splits, None)


def _hash_options(files: DatasetFiles, labels: Labels) -> str:
    """Return a hash of the reader's options for `labels_version`, since they affect the annotations too."""
    options = [
        get_class_rules(files.settings),
        sorted(files.classes),
        files.settings.empty_labels,
        labels.parse,
        *get_conventions(files.settings, labels).list_overrides(),
    ]
    return compute_content_hash(repr(options).encode())[:8]
