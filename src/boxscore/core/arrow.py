"""Table operations that pyarrow does not provide."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def iter_slices(rows: pa.Table, row_count: int) -> Iterator[pa.Table]:
    """Yield zero-copy slices of `rows` with at most `row_count` rows each."""
    return (rows.slice(start, row_count) for start in range(0, len(rows), row_count))


def with_column(rows: pa.Table, name: str, values: pa.Array | pa.ChunkedArray) -> pa.Table:
    """Return `rows` with the existing column `name` replaced by `values`."""
    return rows.set_column(rows.schema.get_field_index(name), name, values)


def exclude_values(values: pa.ChunkedArray, excluded: pa.Array | pa.ChunkedArray) -> pa.ChunkedArray:
    """Return those of `values` that are not in `excluded`."""
    return values.filter(pc.invert(pc.is_in(values, excluded)))


def serialize_table(rows: pa.Table, compression: str | None = None) -> pa.Buffer:
    """Return `rows` as an Arrow IPC stream. Unlike pickling, this omits the rest of a sliced table."""
    sink, options = (
        pa.BufferOutputStream(),
        pa.ipc.IpcWriteOptions(compression=compression, use_threads=False),
    )
    with pa.ipc.new_stream(sink, rows.schema, options=options) as writer:
        writer.write_table(rows)
    return sink.getvalue()


def deserialize_table(data: bytes | pa.Buffer) -> pa.Table:
    return pa.ipc.open_stream(data).read_all()


def iter_aligned(streams: Sequence[Iterable[pa.Table]], key: str) -> Iterator[list[pa.Table]]:
    """Yield one slice of each of `streams` at a time, so that equal values of `key` are in the same step.

    Each stream has at least one table, and ascending, unique keys. There is at least one step.
    """
    iterators = [*map(iter, streams)]
    buffers = [next(iterator) for iterator in iterators]
    while True:
        for index, iterator in enumerate(iterators):
            if not buffers[index]:
                buffers[index] = next(filter(len, iterator), buffers[index])
        if not any(buffers):
            yield buffers
            return
        bound = min(rows[key][-1].as_py() for rows in buffers if rows)
        counts = [pc.sum(pc.less_equal(rows[key], bound), min_count=0).as_py() for rows in buffers]
        yield [rows.slice(0, count) for rows, count in zip(buffers, counts, strict=True)]
        buffers = [rows.slice(count) for rows, count in zip(buffers, counts, strict=True)]


def release_unused_memory() -> None:
    """Return freed memory to the operating system: Arrow's, and that of `malloc`, which NumPy uses."""
    pa.default_memory_pool().release_unused()
    pa.system_memory_pool().release_unused()


def filter_rows(rows: pa.Table, mask: pa.Array | pa.ChunkedArray | np.ndarray) -> pa.Table:
    """Return `rows.filter(mask)`, without a copy if `mask` selects every row."""
    return rows if pc.all(mask, skip_nulls=False, min_count=0).as_py() else rows.filter(mask)
