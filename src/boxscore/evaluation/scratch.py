"""Out-of-core storage for intermediate results, in a DuckDB database that spills to a temporary directory."""

import tempfile
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from boxscore.evaluation.columns import Columns, compute_group_ranks

if TYPE_CHECKING:
    import duckdb

type Database = duckdb.DuckDBPyConnection
type Relation = duckdb.DuckDBPyRelation

ROWS_PER_CHUNK = 1 << 18
_MEMORY_LIMIT = "256MB"
_table_numbers = count()


@contextmanager
def open_scratch_database() -> Iterator[Database]:
    import duckdb  # a `score` with nothing new does not rank, and saves this import

    with tempfile.TemporaryDirectory(prefix="boxscore-") as directory:
        config: dict[str, Any] = {
            "autoinstall_known_extensions": False,
            "memory_limit": _MEMORY_LIMIT,
            "python_enable_replacements": False,
            "temp_directory": directory,
            "threads": 2,  # each needs its own buffers within the memory limit
        }
        with duckdb.connect(config=config) as database:
            # In Jupyter without ipywidgets the progress bar is off, and setting it to any value is an error.
            if database.sql("SELECT current_setting('enable_progress_bar')").fetchall()[0][0]:
                database.execute("SET enable_progress_bar = false")
            yield database


def fetch_count(database: Database, source: str) -> int:
    """Return the number of rows of `source`, the SQL that follows FROM."""
    return database.sql(f"SELECT count(*) FROM {source}").fetchall()[0][0]


class Partition:
    """Disjoint groups of images. `group` (images,) has each image's group, or -1 to exclude the image."""

    def __init__(self, group: np.ndarray) -> None:
        self.group = group.astype(np.int32)
        self.local_index = compute_group_ranks(self.group).astype(np.int32)
        """(images,): each image's index within its group."""

    def iter_groups(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each non-empty group with the indices of its images."""
        for group in np.unique(self.group[self.group >= 0]).tolist():
            yield group, np.flatnonzero(self.group == group)


class RecordFile[T: Columns]:
    """Rows of the type of `template`, in an unnamed temporary file. Append all before reading any."""

    def __init__(self, template: T) -> None:
        self._type = type(template)
        self._dtype = np.dtype(
            [(name, column.dtype, column.shape[1:]) for name, column in vars(template).items()]
        )
        self._file = tempfile.TemporaryFile(prefix="boxscore-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.row_count = 0

    def append_columns(self, columns: T) -> None:
        self.append_batch(pa.record_batch(_flatten_columns(columns)))

    def append_batch(self, batch: pa.RecordBatch) -> None:
        """Append `batch`, whose columns are those of `_flatten_columns`."""
        records = np.empty(len(batch), self._dtype)
        for name, column in _flatten_columns(self._view_columns(records)).items():
            column[:] = batch[name].to_numpy(zero_copy_only=False)
        self._file.write(records.view(np.uint8).data)
        self.row_count += len(records)

    def read_rows(self, start: int, stop: int) -> T:
        self._file.seek(start * self._dtype.itemsize)
        records = np.frombuffer(self._file.read((stop - start) * self._dtype.itemsize), self._dtype)
        return self._type(*(column.copy() for column in vars(self._view_columns(records)).values()))

    def _view_columns(self, records: np.ndarray) -> T:
        return self._type(*(records[name] for name in self._dtype.names or ()))


@dataclass(frozen=True)
class Chunks[T: Columns]:
    """Consecutive rows in a file. They can be iterated repeatedly, `ROWS_PER_CHUNK` at a time."""

    file: RecordFile[T]
    start: int
    stop: int

    def __iter__(self) -> Iterator[T]:
        for start in range(self.start, self.stop, ROWS_PER_CHUNK):
            yield self.file.read_rows(start, min(start + ROWS_PER_CHUNK, self.stop))

    def __len__(self) -> int:
        return self.stop - self.start

    def read_all(self) -> T:
        return self.file.read_rows(self.start, self.stop)


def spill_columns[T: Columns](template: T, parts: Iterable[T]) -> Chunks[T]:
    """Write `parts`, with the dtypes of `template`, to a temporary file."""
    file = RecordFile(template)
    for part in parts:
        file.append_columns(part)
    return Chunks(file, 0, file.row_count)


class ColumnStore[T: Columns]:
    """An append-only table of `Columns` that have an `image` column, with the dtypes of `first`."""

    def __init__(self, database: Database, first: T) -> None:
        self._database, self._name = database, f"columns_{next(_table_numbers)}"
        self._template = first[np.arange(0)]
        database.from_arrow(pa.table(_flatten_columns(first))).create(self._name)

    def append_columns(self, columns: T) -> None:
        self._database.from_arrow(pa.table(_flatten_columns(columns))).insert_into(self._name)

    def drop_table(self) -> None:
        self._database.execute(f"DROP TABLE {self._name}")

    def count_rows(self, partition: Partition, keys: Sequence[str]) -> list[tuple[int, ...]]:
        """Return the sorted tuples `(group, *keys, row count)`."""
        columns = ", ".join(["image_group", *keys, "count(*)"])
        return self._database.sql(
            f"SELECT {columns} FROM {self._join_groups(partition)} GROUP BY ALL ORDER BY ALL"
        ).fetchall()

    def sort_rows(
        self, partition: Partition, keys: Sequence[str] = (), order: str = "image, stored.rowid"
    ) -> defaultdict[tuple[int, ...], Chunks[T]]:
        """Return the rows by `(group, *keys)`, in the SQL `order`, with `image` as the index in the group."""
        file, start = RecordFile(self._template), 0
        chunks = defaultdict[tuple[int, ...], Chunks[T]](lambda: Chunks(file, 0, 0))
        for *key, row_count in self.count_rows(partition, keys):
            chunks[tuple(key)] = Chunks(file, start, start + row_count)
            start += row_count
        rows = self._database.sql(
            f"""SELECT stored.* REPLACE (local_index AS image) FROM {self._join_groups(partition)}
                ORDER BY {", ".join(filter(None, ["image_group", *keys, order]))}"""
        )
        for batch in rows.to_arrow_reader(ROWS_PER_CHUNK):
            file.append_batch(batch)
        return chunks

    def _join_groups(self, partition: Partition) -> str:
        images = np.flatnonzero(partition.group >= 0).astype(np.int32)
        columns = {"image_group": partition.group[images], "local_index": partition.local_index[images]}
        self._database.register("groups", pa.table({"image_index": images} | columns))
        return f"{self._name} AS stored JOIN groups ON stored.image = image_index"


def _flatten_columns(columns: Columns) -> dict[str, np.ndarray]:
    """Return views of `columns` by name, with an (N, K) column split into K columns."""
    flattened: dict[str, np.ndarray] = {}
    for name, column in vars(columns).items():
        parts = (
            {name: column} if column.ndim == 1 else {f"{name}_{k}": part for k, part in enumerate(column.T)}
        )
        flattened |= parts
    return flattened
