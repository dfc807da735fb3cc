"""Recognize the images of earlier runs in another dataset: copies, exported versions and near-duplicates."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.execution import read_settings
from boxscore.artifacts.schemas import MANIFEST
from boxscore.artifacts.tables import read_table, remove_table, write_table
from boxscore.artifacts.training_images import (
    ANCESTOR_TABLE,
    MANIFEST_COLUMNS,
    SIGNATURE_TABLE,
    extract_original_hashes,
)
from boxscore.core.arrow import with_column
from boxscore.core.progress import log_message
from boxscore.datasets.checking import SignatureCache
from boxscore.datasets.listing.archive import open_dataset_root
from boxscore.datasets.near_duplicates import SIGNATURE, match_near_duplicates
from boxscore.datasets.paths import SPLITS
from boxscore.errors import InputError
from boxscore.storage import Directory

SEEN_IMAGES = pa.schema([*map(MANIFEST.field, MANIFEST_COLUMNS), ("signature", SIGNATURE)])


class AncestorImages:
    """The labelled images of every run that the models of `output_directory` descend from."""

    def __init__(
        self, parent_runs: Sequence[Directory], output_directory: Directory, *, keep_stored: bool
    ) -> None:
        self._parent_runs, self._output_directory = parent_runs, output_directory
        self._stored = read_table(output_directory, ANCESTOR_TABLE) or SEEN_IMAGES.empty_table()
        self._images = self._stored if keep_stored else SEEN_IMAGES.empty_table()

    def __bool__(self) -> bool:
        return bool(self._parent_runs or self._images)

    def inherit_splits(self, labelled: pa.Table) -> pa.Array:
        """Load the parent runs' images, and return `match_splits` for the rows of `labelled`."""
        known = [labelled, self._stored]
        for run in self._parent_runs:
            self._images = _merge_images(load_seen_images(run, known), self._images)
        return match_splits(labelled, self._images)

    def save_images(self) -> None:
        """Store the images in the run, which then does not depend on its ancestors' directories."""
        if self._images:
            write_table(self._output_directory, ANCESTOR_TABLE, self._images)
        elif self._stored:
            remove_table(self._output_directory, ANCESTOR_TABLE)


def load_seen_images(run: Directory, known: Sequence[pa.Table] = ()) -> pa.Table:
    """Return the labelled images of `run` and of its ancestors, as `SEEN_IMAGES`.

    Runs up to 0.3.0 store no signatures. They are taken from the `known` tables by `content_hash`, or else
    computed from the run's dataset, if it still exists.
    """
    rows = read_table(run, "manifest", MANIFEST_COLUMNS) or SEEN_IMAGES.empty_table()
    rows = rows.select(MANIFEST_COLUMNS).filter(pc.field("split").isin(SPLITS))
    rows = rows.append_column("signature", pa.nulls(len(rows), SIGNATURE)).cast(SEEN_IMAGES)
    for table in filter(None, [read_table(run, SIGNATURE_TABLE), *known]):
        signatures = table["signature"].take(pc.index_in(rows["content_hash"], table["content_hash"]))
        rows = with_column(rows, "signature", pc.coalesce(rows["signature"], signatures))
    if rows["signature"].null_count and (stored := read_settings(run)):
        with suppress(FileNotFoundError, PermissionError, InputError):
            rows = SignatureCache(run).fill_signatures(open_dataset_root(stored.data), rows)
    if missing_count := rows["signature"].null_count:
        log_message(
            f"Warning: {missing_count:,} images of {run} cannot be read, so their exact copies are "
            "recognized, but not their near-duplicates."
        )
    return _merge_images(rows, read_table(run, ANCESTOR_TABLE) or SEEN_IMAGES.empty_table())


def match_splits(images: pa.Table, seen: pa.Table) -> pa.Array:
    """Return the split in `seen` of each of `images`, or null. Both have the columns of `SEEN_IMAGES`.

    Near-duplicates count for an image without a copy in `seen`. The first match in `SPLITS` wins.
    """
    no_match, seen_ranks = len(SPLITS), _rank_splits(seen)
    ranks = np.full(len(images), no_match)
    for seen_hashes in (seen["content_hash"], extract_original_hashes(seen["image"])):
        for rank in range(no_match):
            expected = seen_hashes.filter(seen_ranks == rank).drop_null()
            for hashes in (images["content_hash"], extract_original_hashes(images["image"])):
                ranks = np.minimum(ranks, np.where(pc.is_in(hashes, expected), rank, no_match))
    new_rows = np.flatnonzero(ranks == no_match)
    pairs = match_near_duplicates(images.take(new_rows), seen)
    new_indices, seen_indices = pairs.T
    np.minimum.at(ranks, new_rows[new_indices], seen_ranks[seen_indices])
    return pa.array([*SPLITS, None], pa.string()).take(ranks)


def _rank_splits(images: pa.Table) -> np.ndarray:
    return pc.index_in(images["split"], pa.array(SPLITS)).to_numpy()


def _merge_images(first: pa.Table, second: pa.Table) -> pa.Table:
    """Return one row per name and content: the one whose split is first in `SPLITS`, or else `first`'s."""
    rows = pa.concat_tables([first, second])
    rows = rows.take(np.argsort(_rank_splits(rows), kind="stable"))
    keys = pc.binary_join_element_wise(rows["content_hash"], rows["image"], "", null_handling="replace")
    return rows.take(pc.index_in(keys, keys).unique())
