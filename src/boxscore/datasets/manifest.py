"""Build the manifest: one row per readable image, with its hash, size, objects and split."""

import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Set
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.schemas import MANIFEST, PROBLEMS, build_problem_table
from boxscore.core.arrow import filter_rows, with_column
from boxscore.core.spill import SpilledTable, iter_sorted
from boxscore.datasets.annotations.conventions import validate_conventions
from boxscore.datasets.annotations.reader import (
    ANNOTATION_PROBLEM_KINDS,
    ManifestAnnotationReader,
    find_unverified_labels,
    validate_corner_order,
)
from boxscore.datasets.annotations.records import create_padded_table
from boxscore.datasets.checking import CHECKED_ROWS, SignatureCache, check_images
from boxscore.datasets.classes import (
    apply_spellings,
    count_values,
    create_spelling_problem,
    find_spelling_variants,
    validate_class_rules,
)
from boxscore.datasets.failures import EXTRA_PAGES
from boxscore.datasets.joining import require_agreement
from boxscore.datasets.listing.files import SCORES_DETAIL
from boxscore.datasets.near_duplicates import group_near_duplicates
from boxscore.datasets.source import Source, select_labelled
from boxscore.datasets.splits import (
    NEAR_DUPLICATE_KINDS,
    assign_missing_splits,
    find_cross_split_duplicates,
    has_missing_splits,
    list_near_duplicates,
    list_overridden_splits,
)
from boxscore.settings.data import DataSettings
from boxscore.storage import Directory

_IMAGE_COLUMNS = ("content_hash", "width", "height", "orientation")
"""The columns that require fetching the image."""
_EXIF_ONLY_KEY = b"boxscore.exif_only"
"""Marks a manifest whose `orientation` is from EXIF. Up to 0.3.0 it could also be from XMP."""
_SPLIT_COLUMNS = ["image", "content_hash", "labels_version", "split"]


def build_manifest(source: Source, settings: DataSettings, **options: Any) -> tuple[pa.Table, pa.Table]:
    """Return the result of `build_spilled_manifest`, with the manifest in memory."""
    manifest, problems = build_spilled_manifest(source, settings, **options)
    return manifest.read_all(), problems


def build_spilled_manifest(
    source: Source,
    settings: DataSettings,
    *,
    previous: pa.Table | None = None,
    previous_problems: pa.Table | None = None,
    unlabelled_limit: int | None = None,
    other_labels: Set[str] = frozenset(),
    keep_splits: bool = True,
    compare_pixels: bool | None = None,
    signature_cache: SignatureCache | None = None,
    inherit_splits: Callable[[pa.Table], pa.Array] | None = None,
) -> tuple[SpilledTable, pa.Table]:
    """Return the manifest of `source`, sorted by image, and its problems table.

    Images with the same version in `previous` are not fetched, and at most `unlabelled_limit` unlabelled
    images are. The class rules may name `other_labels` in addition to the dataset's labels.

    With `keep_splits`, images keep the splits that were assigned in `previous`. `compare_pixels` enables the
    search for near-duplicates, which decodes every labelled image. By default it runs if a split is missing.
    Images that are not fetched take part only through a `signature_cache`. `inherit_splits` maps the labelled
    `CHECKED_ROWS` to their splits in the runs that training continues from.
    """
    source.require_complete_listing()
    previous = previous or MANIFEST.empty_table()
    previous_problems = previous_problems or PROBLEMS.empty_table()
    if compare_pixels is None:
        batches = map(select_labelled, source.iter_entries(["labels_version", "split"]))
        compare_pixels = has_missing_splits(pa.concat_tables(batch.select(["split"]) for batch in batches))
    rows, problems, labels = _build_rows(
        source, previous, previous_problems, unlabelled_limit, with_signatures=compare_pixels
    )
    require_agreement(rows, problems, source.location_prefixes)
    if labels:
        validate_class_rules(settings, labels | other_labels)
    box_counts, label_counts = _count_boxes(rows)
    validate_conventions(problems, int(np.sum(box_counts > 0)), str(source.root))
    if not settings.box_format:
        swapped_count = count_values(problems["kind"]).get("swapped_corners", 0)
        validate_corner_order(swapped_count, label_counts.total(), f"the labels of {source.root}")
    spellings = find_spelling_variants(label_counts)
    problem_tables = [source.problems, problems]
    if spellings:
        problem_tables += (
            _list_respelled(batch, spellings) for batch in rows.iter_batches(["image", "objects"])
        )
        rows = SpilledTable(
            with_column(batch, "objects", apply_spellings(batch["objects"].combine_chunks(), spellings))
            for batch in rows.iter_batches()
        )

    @cache
    def load_labelled() -> SpilledTable:
        labelled = rows
        if np.any(box_counts < 0):
            labelled = SpilledTable(
                batch.filter(batch["objects"].is_valid()) for batch in rows.iter_batches()
            )
        if signature_cache:
            labelled = SpilledTable([signature_cache.fill_signatures(source.root, labelled.read_all())])
        return labelled

    splits, duplicate_problems = _assign_splits(
        rows,
        box_counts,
        settings,
        previous if keep_splits else MANIFEST.empty_table(),
        previous_problems,
        (lambda: group_near_duplicates(load_labelled())) if compare_pixels else None,
        inherit_splits(load_labelled().read_all()) if inherit_splits else None,
    )
    problems = pa.concat_tables([*problem_tables, duplicate_problems])
    manifest = SpilledTable(_iter_manifest(source.root, rows, splits))
    return manifest, problems.sort_by([(name, "ascending") for name in PROBLEMS.names])


def build_source_from_manifest(root: Directory, manifest: pa.Table) -> Source:
    """Return a `Source` with the images, splits and objects of `manifest`."""
    entries = manifest.select(["image", "version", "split", "labels_version", "objects"])
    return Source(
        root, "manifest", SpilledTable([entries]), ManifestAnnotationReader(), PROBLEMS.empty_table()
    )


def _build_rows(
    source: Source,
    previous: pa.Table,
    previous_problems: pa.Table,
    unlabelled_limit: int | None,
    *,
    with_signatures: bool,
) -> tuple[SpilledTable, pa.Table, set[str]]:
    """Return the sorted `CHECKED_ROWS`, the per-image problems, and the raw labels.

    The label set is empty if any annotations are reused: an earlier run then validated the same class rules.
    """
    # A sidecar file with confidence scores is read again, because --annotations may name it now.
    scored = previous_problems["path"].filter(pc.match_substring(previous_problems["detail"], SCORES_DETAIL))
    unverified = pa.chunked_array(
        find_unverified_labels(previous_problems).chunks + scored.chunks, pa.string()
    )
    sample = _sample_unlabelled(source, unlabelled_limit)
    annotation_problems = previous_problems.filter(pc.field("kind").isin(ANNOTATION_PROBLEM_KINDS))
    page_problems = previous_problems.filter(pc.field("kind") == EXTRA_PAGES)
    reused, kept_problems = [], []

    def select_pending(batch: pa.Table) -> pa.Table:
        entries, unchanged = _join_previous(batch, previous, unverified)
        is_pending = ~unchanged
        if sample is not None:
            is_pending &= pc.or_(
                batch["labels_version"].is_valid(), pc.is_in(batch["image"], sample)
            ).to_numpy()
        reusable = filter_rows(entries, ~is_pending)
        columns = {
            name: reusable[name] for name in ("image", "version", "labels_version", "split", *_IMAGE_COLUMNS)
        }
        reused.append(
            create_padded_table(CHECKED_ROWS, len(reusable), **columns, objects=reusable["previous_objects"])
        )
        for table, mask in (
            (annotation_problems, unchanged),
            (page_problems, entries["content_hash"].is_valid()),
        ):
            kept_problems.append(table.filter(pc.is_in(table["path"], batch["image"].filter(mask))))
        return filter_rows(entries.drop_columns("previous_objects"), is_pending)

    pending = SpilledTable(map(select_pending, source.entry_table.iter_batches(min_rows=len(previous))))
    checked, problems, labels = check_images(source, pending, with_signatures=with_signatures)
    is_all_new = all(table["labels_version"].null_count == len(table) for table in reused)
    rows = SpilledTable(iter_sorted(chain(checked.iter_batches(), reused), "image"), CHECKED_ROWS)
    return rows, pa.concat_tables([problems, *kept_problems]), labels if is_all_new else set()


def _join_previous(
    entries: pa.Table, previous: pa.Table, unverified: pa.ChunkedArray
) -> tuple[pa.Table, np.ndarray]:
    """Add the previous columns of unchanged images to `entries`.

    Also return a mask of the entries whose labels are unchanged too.
    """
    rows = pc.index_in(entries["image"], previous["image"].combine_chunks())

    def is_unchanged(column: str) -> pa.Array:
        previous_values = previous[column].fill_null("").take(rows)
        return pc.equal(entries[column].fill_null(""), previous_values).fill_null(False)

    is_same_image = pc.and_(is_unchanged("version"), previous["content_hash"].take(rows).is_valid())
    if _EXIF_ONLY_KEY not in (previous.schema.metadata or {}):
        is_same_image = pc.and_(
            is_same_image, pc.equal(previous["orientation"].take(rows), 1).fill_null(False)
        )
    unchanged = pc.and_not(
        pc.and_(is_same_image, is_unchanged("labels_version")), pc.is_in(entries["image"], unverified)
    )
    entries = entries.append_column("was_checked", previous["content_hash"].take(rows).is_valid())
    for name in _IMAGE_COLUMNS:
        entries = entries.append_column(name, previous[name].take(pc.if_else(is_same_image, rows, None)))
    objects = previous["objects"].take(pc.if_else(unchanged, rows, None))
    return entries.append_column("previous_objects", objects), unchanged.to_numpy()


def _sample_unlabelled(source: Source, limit: int | None) -> pa.ChunkedArray | None:
    """Return the `limit` unlabelled images with the lowest key hashes, or None to select all."""
    if limit is None or source.image_count - source.labelled_count <= limit:
        return None
    sample = pa.schema({"image": pa.string(), "hash": pa.int64()}).empty_table()
    for batch in source.iter_entries(["image", "labels_version"]):
        images = batch["image"].filter(batch["labels_version"].is_null())
        hashes = [zlib.crc32(image.encode()) for image in images.to_pylist()]
        sample = pa.concat_tables([sample, pa.table([images, hashes], schema=sample.schema)]).sort_by("hash")[
            :limit
        ]
    return sample["image"]


def _count_boxes(rows: SpilledTable) -> tuple[np.ndarray, Counter[str]]:
    """Return the number of boxes in each of `rows` (-1 if it is unlabelled), and of each label."""
    box_counts, label_counts = [], Counter[str]()
    for batch in rows.iter_batches(["objects"]):
        box_counts.append(pc.list_value_length(batch[0]).fill_null(-1).to_numpy())
        label_counts.update(count_values(pc.struct_field(pc.list_flatten(batch[0]), "label")))
    return np.concatenate(box_counts), label_counts


def _list_respelled(rows: pa.Table, spellings: dict[str, str]) -> pa.Table:
    """Return a problem for each image of `rows` and each of its labels that is in `spellings`."""
    labels = pc.struct_field(pc.list_flatten(rows["objects"]), "label")
    boxes = pa.table({"image": rows["image"].take(pc.list_parent_indices(rows["objects"])), "label": labels})
    affected = boxes.filter(pc.field("label").isin([*spellings])).to_pylist()
    problems = {
        create_spelling_problem(box["image"], box["label"], spellings[box["label"]]) for box in affected
    }
    return build_problem_table([*problems])


def _assign_splits(
    rows: SpilledTable,
    box_counts: np.ndarray,
    settings: DataSettings,
    previous: pa.Table,
    previous_problems: pa.Table,
    find_groups: Callable[[], np.ndarray] | None,
    inherited_splits: pa.Array | None,
) -> tuple[pa.Array, pa.Table]:
    """Return the split of each of the `CHECKED_ROWS` in `rows`, and the problems of duplicates."""
    is_labelled = box_counts >= 0
    stored = previous.select(_SPLIT_COLUMNS).filter(previous["objects"].is_valid())

    def assign_splits(groups: np.ndarray | None) -> pa.Table:
        labelled = rows.read_all(_SPLIT_COLUMNS if stored else ["image", "content_hash", "split"])
        labelled = filter_rows(labelled, is_labelled).append_column(
            "count", pa.array(box_counts[is_labelled])
        )
        if stored:
            stored_rows = pc.index_in(labelled["content_hash"], stored["content_hash"])
            labelled = labelled.append_column("stored_split", stored["split"].take(stored_rows))
        if inherited_splits is not None:
            labelled = labelled.append_column("inherited_split", inherited_splits)
        return with_column(
            labelled, "split", pa.array(assign_missing_splits(labelled, settings, groups), pa.string())
        )

    if not (find_groups and is_labelled.any()):
        assigned, problems = assign_splits(None), PROBLEMS.empty_table()
    elif stored and (assigned := assign_splits(None)).select(_SPLIT_COLUMNS).equals(stored):
        # Nothing changed since they were found.
        problems = previous_problems.filter(pc.field("kind").isin(NEAR_DUPLICATE_KINDS))
    else:
        groups = find_groups()
        assigned = assign_splits(groups)
        problems = list_near_duplicates(assigned, groups)
    if inherited_splits is not None:
        declared = rows.read_all(["split"])["split"].filter(is_labelled)
        problems = pa.concat_tables([problems, list_overridden_splits(assigned, declared)])
    copies = find_cross_split_duplicates(assigned.select(["image", "content_hash", "split"]))
    splits = assigned["split"].take(pa.array(is_labelled.cumsum() - 1, mask=~is_labelled))
    return splits.fill_null("unlabelled"), pa.concat_tables([problems, copies])


def _iter_manifest(root: Directory, rows: SpilledTable, splits: pa.Array) -> Iterator[pa.Table]:
    end = 0
    for batch in rows.iter_batches(MANIFEST.names):
        start, end = end, end + len(batch)
        batch = with_column(
            with_column(batch, "uri", root.get_uris(batch["image"])), "split", splits[start:end]
        )
        yield batch.replace_schema_metadata(MANIFEST.metadata | {_EXIF_ONLY_KEY: b"1"})
