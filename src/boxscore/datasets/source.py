"""The result of discovery: a dataset that is listed and paired, with no image opened yet."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from boxscore.core.arrow import iter_slices
from boxscore.core.images import ImageMetadata
from boxscore.core.spill import SpilledTable
from boxscore.datasets.annotations.reader import AnnotationReader
from boxscore.datasets.failures import UNREADABLE_DIRECTORY, require_readable_directories
from boxscore.datasets.pairing.numbering import Numbering
from boxscore.storage import Directory

USER_COLUMNS = "user_columns"
"""The struct column of the entries that holds the columns carried from a list of URIs."""
_MAX_CONCURRENT_READS = 32
_ENTRIES_PER_BATCH = 256
_UNBOUNDED_IMAGE = ImageMetadata(1 << 30, 1 << 30, 1)
"""Reading labels with this size needs no image, and drops no box for being outside it."""


@dataclass(frozen=True)
class Source:
    root: Directory
    format: str
    entry_table: SpilledTable
    """One row per image, sorted by `image`.

    The columns are `image`, `version`, `modified_at`, `split` (declared by the dataset, or null),
    `labels_version` (null if unlabelled; changes whenever the annotations may have), and others for
    `annotation_reader`.
    """
    annotation_reader: AnnotationReader
    problems: pa.Table
    numbering: Numbering | None = None
    """The ids of the COCO files, or of the YOLO class lists."""
    label_locations: tuple[str, ...] = ()
    """The URLs of the directories that contain sidecar files."""
    location_prefixes: tuple[str, ...] = ()
    """The prefix of the image keys of each dataset, if several are joined, or of each storage of URIs."""

    @property
    def entries(self) -> pa.Table:
        """All of `entry_table`, read into memory at each access."""
        return self.entry_table.read_all()

    @property
    def image_count(self) -> int:
        return len(self.entry_table)

    @cached_property
    def labelled_count(self) -> int:
        return self.image_count - sum(batch[0].null_count for batch in self.iter_entries(["labels_version"]))

    @property
    def user_schema(self) -> pa.Schema:
        """The columns that are carried from a list of URIs."""
        schema = self.entry_table.schema
        return pa.schema(schema.field(USER_COLUMNS).type if USER_COLUMNS in schema.names else [])

    @property
    def directories(self) -> list[str]:
        """The URLs from which a worker reads images and labels."""
        image_locations = [
            self.root.get_uri(prefix.rstrip("/") or prefix) for prefix in self.location_prefixes
        ]
        return list(dict.fromkeys([*(image_locations or [self.root.url]), *self.label_locations]))

    def iter_entries(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """Yield `columns` (default: all) of the entries in at least one batch, sorted by `image`."""
        return self.entry_table.iter_batches(columns)

    def select_entries(
        self, images: pa.Array | pa.ChunkedArray, columns: Sequence[str] | None = None
    ) -> pa.Table:
        """Return `columns` (default: all) of the entries of those `images` that are listed."""
        names = columns and [*dict.fromkeys([*columns, "image"])]
        entries = self.entry_table.filter_rows(
            lambda batch: pc.is_in(batch["image"], images), names, len(images)
        )
        return entries.select(columns) if columns else entries

    def get_labelled_images(self) -> pa.ChunkedArray:
        batches = self.iter_entries(["image", "labels_version"])
        return pa.concat_tables(map(select_labelled, batches))["image"]

    def iter_labels(self) -> Iterator[set[str]]:
        """Yield the labels in each batch of entries, before the class rules apply. Open no image."""
        labels: set[str] = set()

        def read_labels(entry: dict[str, Any]) -> None:
            self.annotation_reader.read(entry, _UNBOUNDED_IMAGE, labels)

        with ThreadPoolExecutor(_MAX_CONCURRENT_READS) as pool:
            for batch in map(select_labelled, self.iter_entries()):
                for entries in iter_slices(batch, _ENTRIES_PER_BATCH):
                    labels = set()
                    list(pool.map(read_labels, entries.to_pylist()))
                    yield labels

    def require_complete_listing(self) -> None:
        """Raise `BoxscoreError` if a directory could not be listed."""
        unreadable = self.problems.filter(pc.equal(self.problems["kind"], UNREADABLE_DIRECTORY))
        require_readable_directories(self.root, unreadable["path"].to_pylist())


def select_labelled(entries: pa.Table) -> pa.Table:
    return entries.filter(entries["labels_version"].is_valid())
