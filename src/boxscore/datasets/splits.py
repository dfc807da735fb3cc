"""Assign missing splits by hash. Near-duplicates share a split, and new images move no stored ones."""

import hashlib
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.schemas import PROBLEMS, Problem, build_problem_table
from boxscore.datasets.classes import extract_first_group
from boxscore.datasets.near_duplicates import merge_pairs
from boxscore.datasets.paths import SPLITS, get_parent
from boxscore.errors import InputError
from boxscore.settings.data import DataSettings

NEAR_DUPLICATE_KINDS = ("near_duplicate", "near_duplicate_across_splits")
COPY_ACROSS_SPLITS = "copy_across_splits"
INHERITED_SPLIT = "inherited_split"

_HELD_OUT_RANGES = {"val": (0.0, 0.1), "test": (0.1, 0.2)}
_ROBOFLOW_COPY = re.compile(r"(.*)\.rf\.[0-9a-f]{32}\.\w+")
"""Roboflow gives the augmented copies of an image the same prefix."""


def has_missing_splits(labelled: pa.Table) -> bool:
    """Return whether the `split` column of `labelled` leaves an image or one of the splits to be assigned."""
    return bool(labelled["split"].null_count) or not set(SPLITS) <= set(
        labelled["split"].unique().to_pylist()
    )


def assign_missing_splits(
    labelled: pa.Table, settings: DataSettings, groups: np.ndarray | None = None
) -> np.ndarray:
    """Return a split for each row of `labelled`.

    Its columns are `image`, `content_hash`, `count` (of objects), `split` (as declared, or null) and
    optionally `stored_split` (as an earlier run assigned it, or null) and `inherited_split` (in the runs that
    training continues from, or null). Only an inherited split overrides a declared one. `groups` (N,) holds
    the row index that identifies each row's group of near-duplicates. `settings.split_by` replaces them.
    """
    splits = _convert_splits(labelled, "split")
    has_objects = labelled["count"].to_numpy() > 0
    declared_splits = [split for split in SPLITS if has_objects[splits == split].any()]
    # Without a train split or unassigned images, the first declared split supplies the missing ones.
    source_split = (
        "train"
        if "train" in declared_splits or not declared_splits or has_objects[splits == ""].any()
        else declared_splits[0]
    )
    held_out = [split for split in _HELD_OUT_RANGES if split not in declared_splits or split == source_split]
    if not held_out and (settings.split_by or settings.split_seed):
        raise InputError(
            f"split_by={settings.split_by!r} and split_seed={settings.split_seed} have no effect: "
            f"{settings.data} declares its own train, val and test splits. Remove them."
        )
    hashes = labelled["content_hash"]
    split_hashes = _compute_split_hashes(labelled["image"], hashes, settings)
    fixed_rows = np.flatnonzero((splits != "") & (splits != source_split))[::-1]
    fixed_matches = pc.index_in(hashes, hashes.take(fixed_rows)).fill_null(-1).to_numpy()
    inherits_split = (splits == "") & (fixed_matches >= 0)
    splits[inherits_split] = splits[fixed_rows[fixed_matches[inherits_split]]]
    is_assignable = (splits == "") | (splits == source_split)
    is_declared = splits != ""
    splits[is_assignable] = "train"
    # A duplicate of an image in a declared split would leak into a held-out split.
    is_assignable &= fixed_matches < 0
    for split in held_out:
        low, high = _HELD_OUT_RANGES[split]
        splits[is_assignable & (low <= split_hashes) & (split_hashes < high)] = split
    inherited, stored = (_convert_splits(labelled, name) for name in ("inherited_split", "stored_split"))
    stored = np.where(inherited == "", stored, inherited)
    is_stored = is_assignable & np.isin(stored, ["train", *held_out])
    if "val" in held_out and "val" not in stored[is_stored]:  # a declared val split was removed
        is_stored[:] = False
    splits[is_stored] = stored[is_stored]
    # The initial weights were trained on their train images, and selected on their val images.
    is_trained = inherited == "train"
    is_trained |= is_assignable & (inherited == "") & np.isin(split_hashes, split_hashes[is_trained])
    splits[is_trained], splits[(inherited == "val") & (splits == "test")] = "train", "val"
    is_stored |= is_assignable & is_trained
    if groups is not None and not settings.split_by:
        rows, anchors = _find_anchors(groups, split_hashes, hashes, is_assignable, is_stored)
        # An image with a declared split never joins another declared split.
        is_leak = is_declared[rows] & ~is_assignable[anchors]
        splits[rows], split_hashes[rows] = np.where(is_leak, "train", splits[anchors]), split_hashes[anchors]
        is_assignable[rows] = is_assignable[anchors]
    is_assignable &= ~np.isin(split_hashes, split_hashes[is_trained])
    for split in ("train", "val"):
        if not has_objects[splits == split].any():
            _move_one_group(splits, split_hashes, is_assignable, has_objects, split)
    return splits


def _convert_splits(rows: pa.Table, column: str) -> np.ndarray:
    """Return `column` as an array of strings, with "" for any value other than those in `SPLITS`."""
    if column not in rows.column_names:
        return np.broadcast_to(np.array("", object), len(rows))
    return np.array([*SPLITS, ""], object)[pc.index_in(rows[column], pa.array(SPLITS)).fill_null(-1)]


def list_overridden_splits(assigned: pa.Table, declared: pa.ChunkedArray) -> pa.Table:
    """Return a problem for each image whose `inherited_split` replaced its `declared` held-out split."""
    is_overridden = (pc.field("split") == pc.field("inherited_split")) & (
        (pc.field("split") != pc.field("declared")) & pc.field("declared").isin(list(_HELD_OUT_RANGES))
    )
    detail = "it is declared as {declared}, but the initial weights had it or a near-duplicate in {split}"
    rows = assigned.append_column("declared", declared).filter(is_overridden).to_pylist()
    return build_problem_table(
        [Problem(row["image"], INHERITED_SPLIT, "repaired", detail.format_map(row)) for row in rows]
    )


def _find_anchors(
    groups: np.ndarray,
    split_hashes: np.ndarray,
    content_hashes: pa.ChunkedArray,
    is_assignable: np.ndarray,
    is_stored: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows that must take the split of another row of their group, and those anchor rows.

    An anchor has a stored split, or else a declared one, or else the group's lowest content hash.
    """
    members = np.flatnonzero(groups != np.arange(len(groups)))
    # Images with equal split hashes already share a split, so they move together.
    linked = np.flatnonzero(is_assignable & np.isin(split_hashes, split_hashes[[*members, *groups[members]]]))
    _, first_indices, inverse = np.unique(split_hashes[linked], return_index=True, return_inverse=True)
    pairs = np.hstack([[members, groups[members]], [linked, linked[first_indices][inverse]]]).T
    components, rows = merge_pairs(pairs, len(groups)), np.unique(pairs)
    hash_ranks = pc.rank(content_hashes.take(rows)).to_numpy()
    rows = rows[np.lexsort([hash_ranks, is_assignable[rows], ~is_stored[rows]])]
    _, first_indices, inverse = np.unique(components[rows], return_index=True, return_inverse=True)
    is_movable = is_assignable[rows] & ~is_stored[rows]
    return rows[is_movable], rows[first_indices][inverse][is_movable]


def list_near_duplicates(labelled: pa.Table, groups: np.ndarray) -> pa.Table:
    """Return a problem for each image but the first of each of `groups`, unless it is an exact copy."""
    rows = np.flatnonzero(np.bincount(groups)[groups] > 1)
    rows = rows[pc.sort_indices(pc.index_in(labelled["split"].take(rows), pa.array(SPLITS)))]
    members = labelled.select(["image", "content_hash", "split"]).take(rows)
    first_in_group, first_with_hash = map(
        _find_first_equal, (pa.array(groups[rows]), members["content_hash"])
    )
    indices = np.arange(len(rows))
    mask = (first_in_group != indices) & (first_with_hash == indices)
    members, originals = members.filter(mask), members.take(first_in_group[mask])
    is_cross_split = pc.not_equal(members["split"], originals["split"])
    kinds = pa.array(NEAR_DUPLICATE_KINDS).take(is_cross_split.cast(pa.int8()))
    return _describe_duplicates(members, originals, kinds, "the similar")


def find_cross_split_duplicates(labelled: pa.Table) -> pa.Table:
    """Return a problem for each image with an identical copy in an earlier split."""
    hashes = labelled["content_hash"].sort()  # counting them would take several times the memory
    repeated = hashes[1:].filter(pc.equal(hashes[1:], hashes[:-1]))
    duplicates = labelled.filter(pc.is_in(labelled["content_hash"], repeated))
    ranks = pc.index_in(duplicates["split"], pa.array(SPLITS))
    duplicates = duplicates.append_column("rank", ranks).sort_by(
        [("rank", "ascending"), ("image", "ascending")]
    )
    originals = duplicates.take(_find_first_equal(duplicates["content_hash"]))
    is_cross_split = pc.not_equal(duplicates["split"], originals["split"])
    copies, originals = duplicates.filter(is_cross_split), originals.filter(is_cross_split)
    return _describe_duplicates(copies, originals, pa.repeat(COPY_ACROSS_SPLITS, len(copies)), "its copy")


def _find_first_equal(values: pa.Array) -> np.ndarray:
    return pc.index_in(values, values).to_numpy()


def _describe_duplicates(images: pa.Table, originals: pa.Table, kinds: pa.Array, relation: str) -> pa.Table:
    details = pc.binary_join_element_wise(
        "it is in ", images["split"], f", and {relation} ", originals["image"], " in ", originals["split"], ""
    )
    return pa.table([images["image"], kinds, pa.repeat("kept", len(images)), details], schema=PROBLEMS)


def _compute_split_hashes(images: pa.Array, hashes: pa.Array, settings: DataSettings) -> np.ndarray:
    """Return a stable hash in [0, 1) for each image, equal within a group and between duplicates."""
    groups: dict[str, str] = {}
    for image, content_hash in zip(images, hashes, strict=True):
        if (group := _get_group_key(image.as_py(), settings.split_by)) is not None:
            groups[content_hash.as_py()] = min(group, groups.get(content_hash.as_py(), group))
    if settings.split_by and len(hashes) and not groups:
        raise InputError(
            f"--split-by {settings.split_by} matches no path, such as {images[0]}. Change the pattern."
        )
    content_hashes = (content_hash.as_py() for content_hash in hashes)
    keys = (
        f"{settings.split_seed}/{groups.get(content_hash, content_hash)}".encode()
        for content_hash in content_hashes
    )
    return np.fromiter((int.from_bytes(hashlib.sha256(key).digest()[:6]) / 2**48 for key in keys), float)


def _get_group_key(image: str, split_by: str | None) -> str | None:
    if split_by:
        return get_parent(image) if split_by == "folder" else extract_first_group(split_by, image)
    match = _ROBOFLOW_COPY.fullmatch(image)
    return match[1] if match else None


def _move_one_group(
    splits: np.ndarray,
    split_hashes: np.ndarray,
    is_assignable: np.ndarray,
    has_objects: np.ndarray,
    empty_split: str,
) -> None:
    """Move one group into `empty_split` from a split that has one to spare, for tiny datasets."""
    for source_split in SPLITS:
        groups = np.unique(split_hashes[is_assignable & has_objects & (splits == source_split)])
        can_spare_all = source_split == "test" or empty_split == "train"
        if len(groups) > (0 if can_spare_all else 1):
            splits[is_assignable & (split_hashes == groups[0])] = empty_split
            return
