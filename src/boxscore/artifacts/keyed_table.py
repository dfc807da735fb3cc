"""A Parquet table with at most one row per image, even after crashes and concurrent writes.

Storage cannot update two files atomically, so a row never moves between files. Before an image is scored,
the driver reserves it in the footer of the last file (`file_allocator`). From then on the image belongs to
that file, for every process, so its row cannot be duplicated. A worker reads the file, confirms the lease,
and writes on condition of the ETag that it read, so a worker that was suspended cannot revert the row of a
later execution.
"""

import base64
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from boxscore.artifacts.lease import LeaseToken
from boxscore.artifacts.tables import (
    conform_table,
    convert_read_errors,
    from_parquet,
    list_table_files,
    open_parquet,
    to_parquet,
)
from boxscore.core.arrow import deserialize_table, exclude_values, serialize_table
from boxscore.storage import ConflictError, Directory

ROWS_PER_FILE = 20_000
MAX_FILE_BYTES = 32 << 20  # in memory; bounds the cost of rewriting a file of crowded images
FROZEN_KEY = b"boxscore.frozen"
"""Marks a file that accepts no more images. It is stored in the file, so that all writers agree."""
_RESERVED_KEY = b"boxscore.reserved"
"""The images that belong to the file and have no row in it."""
_MAX_WRITE_ATTEMPTS = 100

Metadata = dict[bytes, bytes]


@dataclass(frozen=True)
class KeyedTable:
    """The files of the table `name`. It holds no state, so it can be sent to workers."""

    directory: Directory
    name: str
    schema: pa.Schema
    lease: LeaseToken | None = None
    """If set, a write raises `OutputBusyError` once the lease has ended."""
    requires_reservation: bool = True
    """If false, any file accepts any image, and is created by its first write."""

    def get_uri(self, file_index: int) -> str:
        return self.directory.get_uri(get_file_key(self.name, file_index))

    def list_file_indices(self) -> list[int]:
        return [*map(get_file_index, list_table_files(self.directory, self.name))]

    def read_rows(self, file_index: int, columns: Sequence[str] | None = None) -> pa.Table:
        """Return `columns` (default: all) of one file."""
        with open_parquet(self.directory, get_file_key(self.name, file_index)) as file:
            return self.read_columns(file, file_index, columns or self.schema.names)

    def read_columns(self, file: pq.ParquetFile, file_index: int, columns: Sequence[str]) -> pa.Table:
        """Return `columns` of the open `file`. Those that it lacks are null."""
        with convert_read_errors(self.get_uri(file_index)):
            rows = file.read(columns, use_threads=False)
        return conform_table(rows, pa.schema(map(self.schema.field, columns)))

    def update_file(self, file_index: int, transform: Callable[[pa.Table], pa.Table | None]) -> None:
        """Replace the rows of a file with `transform(rows)`, unless that is None.

        `transform` is called again after a concurrent write. An image whose row it drops stays reserved.
        Raise `ConflictError` if it returns an image that does not belong to the file, or if the file is gone.
        """

        def transform_file(rows: pa.Table, metadata: Metadata) -> tuple[pa.Table, Metadata] | None:
            if (new_rows := transform(rows)) is None:
                return None
            if not self.requires_reservation:
                return new_rows, metadata
            images = pa.chunked_array(
                [*rows["image"].chunks, *get_reserved_images(metadata).chunks], pa.string()
            )
            reserved = exclude_values(images, new_rows["image"])
            if not metadata or len(reserved) + len(new_rows) != len(images):
                raise ConflictError(self.get_uri(file_index))
            return new_rows, set_reserved_images(metadata, reserved)

        self.compare_and_swap(file_index, transform_file)

    def upsert_rows(self, file_index: int, new_rows: pa.Table, images: pa.ChunkedArray | None = None) -> None:
        """Apply `replace_rows` to one file."""
        self.update_file(file_index, partial(replace_rows, new_rows=new_rows, images=images))

    def compare_and_swap(
        self, file_index: int, transform: Callable[[pa.Table, Metadata], tuple[pa.Table, Metadata] | None]
    ) -> None:
        """Apply `transform` to the rows and the footer of a file atomically. A missing file has neither."""
        key, uri = get_file_key(self.name, file_index), self.get_uri(file_index)
        for _ in range(_MAX_WRITE_ATTEMPTS):
            start_time = time.monotonic()
            try:
                data, etag = self.directory.read_with_etag(key)
                stored = from_parquet(data, uri)
                rows, metadata = conform_table(stored, self.schema), stored.schema.metadata or {}
            except FileNotFoundError:
                rows, metadata, etag = self.schema.empty_table(), {}, None
            if (result := transform(rows, metadata)) is None:
                return
            data = to_parquet(result[0].replace_schema_metadata(result[1] | self.schema.metadata))
            # The lease is confirmed after the read, so whatever a later execution writes changes the ETag.
            if self.lease:
                self.lease.confirm_ownership()
            try:
                self.directory.write_if_match(key, data, etag)
                return
            except ConflictError:
                time.sleep(random.random() * min(time.monotonic() - start_time, 1))
        raise ConflictError(uri)


def get_file_key(name: str, file_index: int) -> str:
    return f"{name}/{file_index:06d}.parquet"


def get_file_index(key: str) -> int:
    return int(PurePosixPath(key).stem)


def replace_rows(rows: pa.Table, new_rows: pa.Table, images: pa.ChunkedArray | None = None) -> pa.Table:
    """Return `rows` without those of `images` (default: those of `new_rows`), followed by `new_rows`."""
    is_replaced = pc.is_in(rows["image"], new_rows["image"] if images is None else images)
    kept_rows = rows.filter(pc.invert(is_replaced)) if pc.any(is_replaced).as_py() else rows
    return pa.concat_tables([kept_rows, new_rows.select(rows.column_names).cast(rows.schema)])


def iter_file_groups(rows: pa.Table, column: str) -> Iterator[tuple[int, pa.Table]]:
    """Yield each non-null file index in `column`, with the `rows` that have it."""
    file_indices = pc.unique(rows[column]).to_pylist()
    for file_index in sorted(set(file_indices) - {None}):
        yield file_index, rows if len(file_indices) == 1 else rows.filter(pc.equal(rows[column], file_index))


def get_reserved_images(metadata: Metadata) -> pa.ChunkedArray:
    if _RESERVED_KEY not in metadata:
        return pa.chunked_array([], pa.string())
    return deserialize_table(base64.b64decode(metadata[_RESERVED_KEY]))["image"]


def set_reserved_images(metadata: Metadata, images: pa.ChunkedArray) -> Metadata:
    metadata = {key: value for key, value in metadata.items() if key != _RESERVED_KEY}
    if len(images):
        data = serialize_table(pa.table({"image": images.combine_chunks()}), compression="zstd")
        metadata[_RESERVED_KEY] = base64.b64encode(data)
    return metadata
