"""Access to the rows of a `KeyedTable` by image, for one process that holds every key in memory."""

from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.file_allocator import FileAllocator
from boxscore.artifacts.keyed_table import KeyedTable, iter_file_groups
from boxscore.core.arrow import exclude_values


class TableIndex:
    """The file of each image of `table`. After a `ConflictError` from a concurrent write, create it again."""

    def __init__(self, table: KeyedTable, columns: Sequence[str] = ()) -> None:
        self._table, self._allocator = table, FileAllocator(table)
        parts = [*self._allocator.iter_sorted_index(columns)]
        self.rows_at_open = pa.concat_tables(
            part if pc.all(part["has_row"]).as_py() else part.filter(part["has_row"]) for part in parts
        )
        """`image`, `columns` and `file` of the rows as they were when the index was read."""
        self._locations = [part.select(["image", "file"]) for part in parts]
        """An empty table, and then tables that are each sorted by `image`."""
        self._cached_file: tuple[int, pa.Table] | None = None

    def upsert_rows(self, rows: pa.Table, replacing: pa.ChunkedArray | None = None) -> None:
        """Delete the rows of the images in `replacing` (default: those of `rows`), and insert `rows`."""
        self._cached_file = None
        images = pa.chunked_array(
            [*rows["image"].chunks, *(replacing.chunks if replacing else ())], pa.string()
        )
        locations = self._find_locations(images)
        if new_images := exclude_values(rows["image"], locations["image"]):
            self._allocator.row_bytes = rows.nbytes / len(rows)
            reserved = pa.table({"image": new_images, "file": self._allocator.reserve_images(new_images)})
            self._locations.append(reserved.sort_by("image"))
            locations = pa.concat_tables([locations, reserved])
        for file_index, file_locations in iter_file_groups(locations, "file"):
            file_rows = rows.filter(pc.is_in(rows["image"], file_locations["image"]))
            self._table.upsert_rows(file_index, file_rows, file_locations["image"])

    def delete_rows_except(self, images: pa.ChunkedArray) -> None:
        """Delete those of `rows_at_open` whose image is not in `images`."""
        self.upsert_rows(self._table.schema.empty_table(), exclude_values(self.rows_at_open["image"], images))

    def update_rows(self, images: pa.ChunkedArray, transform: Callable[[pa.Table], pa.Table]) -> None:
        """Replace the stored rows of `images` with `transform(rows)`, one file at a time."""
        for rows in self.iter_rows(images):
            self.upsert_rows(transform(rows))

    def iter_rows(self, images: pa.ChunkedArray) -> Iterator[pa.Table]:
        """Yield the stored rows of `images`, one table per file that has any."""
        for file_index, locations in iter_file_groups(self._find_locations(images), "file"):
            if not self._cached_file or self._cached_file[0] != file_index:
                self._cached_file = file_index, self._table.read_rows(file_index)
            stored = self._cached_file[1]
            if rows := stored.filter(pc.is_in(stored["image"], locations["image"])):
                yield rows

    def _find_locations(self, images: pa.ChunkedArray) -> pa.Table:
        """Return the `image` and `file` of the stored or reserved `images`. Search only their key range."""
        empty, *parts = self._locations
        if not images:
            return empty
        lowest, highest = pc.min_max(images).as_py().values()
        parts = [part for part in parts if part[0][0].as_py() <= highest and part[0][-1].as_py() >= lowest]
        candidates = pa.concat_tables([empty, *parts])
        return candidates.filter(pc.is_in(candidates["image"], images))
