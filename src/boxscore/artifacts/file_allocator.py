"""The driver's view of a `KeyedTable`: the file of each image, and the reservation of new images."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from boxscore.artifacts import keyed_table
from boxscore.artifacts.keyed_table import (
    FROZEN_KEY,
    KeyedTable,
    Metadata,
    get_file_index,
    get_file_key,
    get_reserved_images,
    set_reserved_images,
)
from boxscore.artifacts.tables import (
    InvalidTableError,
    conform_table,
    open_listed_parquet,
    select_table_files,
)
from boxscore.core.arrow import with_column
from boxscore.core.prefetch import prefetch_calls
from boxscore.core.spill import iter_sorted
from boxscore.storage import ConflictError

_RESERVATION_ID_KEY = b"boxscore.reservation_id"
"""Changes whenever images are added to the file."""
_MAX_CONCURRENT_READS = 8
_DEFAULT_ROW_BYTES = 1600


class FileAllocator:
    """Reads the index of `table`, and then reserves the images that the index lacks.

    With `image_range`, the inclusive bounds of the images that will be looked up, the index has only the
    lowest image of a file outside it, without other columns. That still reveals a copied file.
    `visit_file` is called with each file's index and the open file, possibly from several threads.
    """

    def __init__(
        self,
        table: KeyedTable,
        image_range: tuple[str, str] | None = None,
        visit_file: Callable[[int, pq.ParquetFile], None] | None = None,
    ) -> None:
        self.table, self._image_range, self._visit_file = table, image_range, visit_file
        self.has_skipped_files = False
        """Whether `iter_index` omitted the rows of a file outside `image_range`."""
        self.row_count = 0
        """The number of rows in the files that `iter_index` opened."""
        self.row_bytes: float = _DEFAULT_ROW_BYTES
        """The estimated size of a row in memory, which limits the number of images in a new file."""
        self._last_index, self._last_metadata = -1, {FROZEN_KEY: b"true"}

    def iter_index(self, columns: Sequence[str] = ()) -> Iterator[pa.Table]:
        """Yield `image`, `columns`, `file` and `has_row` for the stored and reserved images of each file."""
        directory = self.table.directory
        files = {file["path"]: file for file in directory.list_files(self.table.name).to_pylist()}
        keys = select_table_files(directory, self.table.name, files)
        reads = (partial(self._read_index, files[key], columns) for key in keys)
        with ThreadPoolExecutor(_MAX_CONCURRENT_READS) as pool:
            results = reads if directory.is_local else prefetch_calls(pool, reads, _MAX_CONCURRENT_READS)
            for key, get_result in zip(keys, results, strict=True):
                index, self._last_metadata, footer = get_result()
                self._last_index, self.row_count = get_file_index(key), self.row_count + footer.num_rows
                if footer.num_rows:
                    self.row_bytes = footer.row_group(0).total_byte_size / footer.row_group(0).num_rows
                yield index

    def iter_sorted_index(self, columns: Sequence[str] = ()) -> Iterator[pa.Table]:
        """Yield an empty table, and then the rows of `iter_index` in order of `image`, once per image."""
        fields = map(self.table.schema.field, ["image", *columns])
        yield pa.schema([*fields, ("file", pa.int32()), ("has_row", pa.bool_())]).empty_table()
        for index in iter_sorted(self.iter_index(columns), "image"):
            has_repeats = pc.any(pc.equal(index["image"][1:], index["image"][:-1])).as_py()
            yield _drop_repeated_images(self.table, index) if has_repeats else index

    def assign_files(self, images: pa.Table, column: str) -> pa.Table:
        """Reserve those `images` whose file index in `column` is null, and return them with every index."""
        if not images[column].null_count:
            return images
        is_unassigned = images[column].is_null().combine_chunks()
        file_indices = pa.array(self.reserve_images(images["image"].filter(is_unassigned)))
        return with_column(images, column, pc.replace_with_mask(images[column], is_unassigned, file_indices))

    def reserve_images(self, images: pa.ChunkedArray) -> np.ndarray:
        """Reserve `images`, which `iter_index` did not yield, and return their file indices (N,).

        Raise `ConflictError` if another process has reserved images since `iter_index` read the table.
        """
        file_indices, start = np.empty(len(images), np.int32), 0
        while start < len(images):
            if FROZEN_KEY in self._last_metadata:
                self._last_index, self._last_metadata = self._last_index + 1, {}
            count = self._extend_last_file(images[start:])
            file_indices[start : start + count] = self._last_index
            start += count
        return file_indices

    def _extend_last_file(self, images: pa.ChunkedArray) -> int:
        """Reserve as many of `images` as fit in the last file, and return their number."""
        capacity = max(min(keyed_table.ROWS_PER_FILE, int(keyed_table.MAX_FILE_BYTES / self.row_bytes)), 1)
        added_count, new_metadata = 0, self._last_metadata

        def add_images(rows: pa.Table, metadata: Metadata) -> tuple[pa.Table, Metadata]:
            nonlocal added_count, new_metadata
            if _get_generation(metadata) != _get_generation(self._last_metadata):
                raise ConflictError(self.table.get_uri(self._last_index))
            reserved = get_reserved_images(metadata)
            added = images[: max(capacity - len(rows) - len(reserved), 0)]
            new_metadata = set_reserved_images(
                metadata, pa.chunked_array([*reserved.chunks, *added.chunks], pa.string())
            )
            new_metadata[_RESERVATION_ID_KEY] = uuid.uuid4().hex.encode()
            # Extending a file rewrites its rows, so only a small one stays open.
            if len(rows) + len(reserved) + len(added) > capacity / 2:
                new_metadata[FROZEN_KEY] = b"true"
            added_count, new_metadata = len(added), new_metadata | self.table.schema.metadata
            return rows, new_metadata

        self.table.compare_and_swap(self._last_index, add_images)
        self._last_metadata = new_metadata
        return added_count

    def _read_index(
        self, listed_file: dict[str, Any], columns: Sequence[str]
    ) -> tuple[pa.Table, Metadata, pq.FileMetaData]:
        file_index = get_file_index(listed_file["path"])
        with open_listed_parquet(self.table.directory, listed_file) as file:
            metadata, footer = file.schema_arrow.metadata or {}, file.metadata
            if self._visit_file:
                self._visit_file(file_index, file)
            if self._image_range and (image := _find_first_image_outside(footer, self._image_range)):
                self.has_skipped_files = True
                schema = pa.schema(map(self.table.schema.field, ["image", *columns]))
                rows = pa.Table.from_pylist([{"image": image}], schema)
            else:
                rows = self.table.read_columns(file, file_index, ["image", *columns])
        reserved = conform_table(pa.table({"image": get_reserved_images(metadata)}), rows.schema)
        index = pa.concat_tables([rows, reserved])
        index = index.append_column("file", pa.array(np.full(len(index), file_index, np.int32)))
        return index.append_column("has_row", pa.array(np.arange(len(index)) < len(rows))), metadata, footer


def _get_generation(metadata: Metadata) -> tuple[bool, bool, bytes | None]:
    """Return whether a file exists, whether it is frozen, and the id of its last reservation."""
    return bool(metadata), FROZEN_KEY in metadata, metadata.get(_RESERVATION_ID_KEY)


def _find_first_image_outside(footer: pq.FileMetaData, image_range: tuple[str, str]) -> str | None:
    """Return the lowest image of a file whose statistics show that it has none in `image_range`."""
    if footer.num_row_groups != 1:
        return None
    statistics = footer.row_group(0).column(footer.schema.names.index("image")).statistics
    if not (statistics and statistics.has_min_max):
        return None
    return statistics.min if statistics.max < image_range[0] or statistics.min > image_range[1] else None


def _drop_repeated_images(table: KeyedTable, index: pa.Table) -> pa.Table:
    """Prefer a row to a reservation. Raise if two files have a row of one image, as after a copy."""
    index = index.sort_by([("image", "ascending"), ("has_row", "descending"), ("file", "ascending")])
    is_repeated = np.append(False, pc.equal(index["image"][1:], index["image"][:-1]).to_numpy())
    if table.requires_reservation and len(
        copies := np.flatnonzero(is_repeated & index["has_row"].to_numpy())
    ):
        first, second = index.slice(copies[0] - 1, 2).to_pylist()
        raise InvalidTableError(
            f"{table.get_uri(second['file'])} repeats the row of {first['image']!r} in "
            f"{get_file_key(table.name, first['file'])}, so one file is a copy of the other. "
            "Move the copy out of the output directory, or delete it."
        )
    return index.filter(~is_repeated)
