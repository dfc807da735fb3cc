"""Tables that may not fit in memory: storage in a temporary file, and an external merge sort."""

import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched, chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from boxscore.core.arrow import iter_slices
from boxscore.errors import BoxscoreError

BATCH_ROWS = 32_768
_MAX_BYTES_IN_MEMORY = 2 << 20
_BLOCKS_PER_RUN = 128
"""The merge holds about one block of each sorted run."""
_WRITE_OPTIONS = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)


class SpilledTable:
    """An immutable table, stored as compressed batches: in memory if small, else in a temporary file.

    The file has no name, so it disappears with the process. Reading is thread-safe.
    """

    def __init__(self, tables: Iterable[pa.Table], schema: pa.Schema | None = None) -> None:
        """Consume `tables`. Without a `schema`, there must be at least one table."""
        if schema is None:
            tables = iter(tables)
            first = next(tables)
            schema, tables = first.schema, chain([first], tables)
        self.schema: pa.Schema = schema
        self._file, self._row_count = _BatchFile(), 0
        for batch in iter_rebatched(tables):
            self._file.append_batch(batch)
            self._row_count += len(batch)

    def __len__(self) -> int:
        return self._row_count

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SpilledTable):
            return NotImplemented
        return len(self) == len(other) and all(
            map(pa.Table.equals, self.iter_batches(), other.iter_batches())
        )

    def __reduce__(self) -> tuple[type, tuple[list[pa.Table], pa.Schema]]:
        return SpilledTable, ([self.read_all()], self.schema)

    def iter_batches(self, columns: Sequence[str] | None = None, min_rows: int = 0) -> Iterator[pa.Table]:
        """Yield `columns` (default: all) in batches of `BATCH_ROWS`, or of the multiple above `min_rows`.

        An empty table has one batch. A hash join builds its table for each batch, so it stays linear with
        that table's length as `min_rows`.
        """
        if not self._row_count:
            yield self.schema.empty_table().select(columns or self.schema.names)
        for indices in batched(range(len(self._file)), min_rows // BATCH_ROWS + 1):
            yield pa.concat_tables(self._read_batch(index, columns) for index in indices)

    def filter_rows(
        self,
        compute_mask: Callable[[pa.Table], pa.ChunkedArray],
        columns: Sequence[str] | None = None,
        min_rows: int = 0,
    ) -> pa.Table:
        """Return the rows that `compute_mask` selects in each of `iter_batches(columns, min_rows)`."""
        return pa.concat_tables(
            batch.filter(compute_mask(batch)) for batch in self.iter_batches(columns, min_rows)
        )

    def take_rows(self, indices: np.ndarray, columns: Sequence[str] | None = None) -> pa.Table:
        """Return the rows at `indices`, reading only the batches that contain one."""
        unique, inverse = np.unique(indices, return_inverse=True)
        batch_indices, starts = np.unique(unique // BATCH_ROWS, return_index=True)
        parts = [
            self._read_batch(index, columns).take(offsets)
            for index, offsets in zip(batch_indices, np.split(unique % BATCH_ROWS, starts)[1:], strict=True)
        ]
        empty = self.schema.empty_table().select(columns or self.schema.names)
        return pa.concat_tables(parts or [empty]).take(inverse)

    def read_all(self, columns: Sequence[str] | None = None) -> pa.Table:
        return pa.concat_tables(self.iter_batches(columns))

    def _read_batch(self, index: int, columns: Sequence[str] | None) -> pa.Table:
        batch = self._file.read_batch(index, [*map(self.schema.get_field_index, columns or ())])
        return batch.select(columns) if columns else batch


def iter_table_batches(table: pa.Table | SpilledTable, columns: Sequence[str]) -> Iterator[pa.Table]:
    """Yield `columns` of `table` in at least one batch. A table in memory is one batch."""
    return table.iter_batches(columns) if isinstance(table, SpilledTable) else iter([table.select(columns)])


def iter_rebatched(tables: Iterable[pa.Table], batch_rows: int | None = None) -> Iterator[pa.Table]:
    """Yield `tables` in batches of `batch_rows` (default: `BATCH_ROWS`), and then the rest, if any."""
    batch_rows = batch_rows or BATCH_ROWS
    pending: list[pa.Table] = []
    row_count = 0
    for table in filter(len, tables):
        pending.append(table)
        row_count += len(table)
        if row_count >= batch_rows:
            rows = pa.concat_tables(pending)
            row_count %= batch_rows
            yield from iter_slices(rows.slice(0, len(rows) - row_count), batch_rows)
            pending = [rows.slice(len(rows) - row_count)] if row_count else []
    if row_count:
        yield pa.concat_tables(pending)


def iter_sorted(tables: Iterable[pa.Table], key: str) -> Iterator[pa.Table]:
    """Yield the rows of `tables` in ascending order of the non-null column `key`.

    Each batch is sorted and written as small blocks, which are then read in order of their first key. Rows
    with equal keys are in one batch, in no particular order.
    """
    runs = (batch.sort_by(key) for batch in iter_rebatched(tables))
    if (run := next(runs, None)) is None:
        return
    if len(run) < BATCH_ROWS:
        yield run
        return
    file, first_keys, pending = _BatchFile(), [], run.schema.empty_table()
    while run is not None:
        block_rows = max(1, BATCH_ROWS // _BLOCKS_PER_RUN)
        first_keys.append(run[key].take([*range(0, len(run), block_rows)]).combine_chunks())
        for block in iter_slices(run, block_rows):
            file.append_batch(block)
        run = next(runs, None)
    bounds = pa.concat_arrays(first_keys)
    order, start = pc.sort_indices(bounds).to_numpy(), 0
    while start < len(order):
        # Reading in proportion to the pending rows keeps the cost of sorting those again linear.
        end = start + max(_BLOCKS_PER_RUN // 2, len(pending) // block_rows // 2)
        pending = pa.concat_tables([pending, *map(file.read_batch, order[start:end])]).sort_by(key)
        is_last, start = end >= len(order), end
        count = len(pending) if is_last else pc.sum(pc.less(pending[key], bounds[order[end]])).as_py()
        if count:
            yield pending.slice(0, count)
        pending = pending.slice(count)


class _BatchFile:
    """An append-only sequence of Arrow IPC streams, with random access."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY, prefix="boxscore-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets, self._lock = [0], threading.Lock()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def append_batch(self, batch: pa.Table) -> None:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema, options=_WRITE_OPTIONS) as writer:
            writer.write_table(batch.combine_chunks())
        try:
            self._offsets.append(self._offsets[-1] + self._file.write(sink.getvalue()))
        except OSError as error:
            raise BoxscoreError(
                f"Cannot write a temporary file in {tempfile.gettempdir()}: {error}. "
                "Set TMPDIR to a directory with more free space."
            ) from error

    def read_batch(self, index: int, column_indices: Sequence[int] = ()) -> pa.Table:
        with self._lock:
            self._file.seek(self._offsets[index])
            data = self._file.read(self._offsets[index + 1] - self._offsets[index])
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=[*column_indices])
        return pa.ipc.open_stream(data, options=options).read_all()
