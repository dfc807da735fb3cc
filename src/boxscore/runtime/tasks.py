"""What both executors run: a stage, its configuration, and tasks of several batches."""

import os
import pickle
import uuid
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from boxscore.core.arrow import deserialize_table, iter_slices, serialize_table
from boxscore.runtime.worker_process import Stage, make_picklable

Batches = Generator[pa.Table, None, None]

TASK_RESULT = pa.schema([("output", pa.large_binary()), ("error", pa.binary()), ("row_count", pa.int64())])
"""A task's serialized output table, and its pickled exception. Either may be null."""


class RowStream(NamedTuple):
    """The input of a stage, which may not fit in memory. `tables` is consumed once, as workers need it."""

    tables: Iterable[pa.Table]
    row_count: int


@dataclass(frozen=True, kw_only=True)
class Sink:
    """A second stage, which stores the output of several tasks. The driver receives only what it returns.

    It must be idempotent, because a call is repeated if its worker dies.
    """

    name: str
    stage: Stage
    max_rows: int
    """The number of rows after which it is called, even if its interval has not passed."""
    needs_driver_node: bool
    """It writes to a path that other nodes may not have."""


@dataclass(frozen=True, kw_only=True)
class StageConfig:
    """A stage's cost and resource requirements."""

    batch_rows: int
    seconds_per_row: float
    """The estimated time in one worker."""
    name: str | None = None
    """The operator's name in Ray's dashboard. The default is derived from the stage's."""
    isolated: bool = False
    """Always run in a `WorkerProcess`, so that a row which kills its process fails alone."""
    io_bound: bool = False
    """Run two workers per CPU."""
    bytes_per_worker: int | None = None
    """Run no more workers than fit in memory."""
    workers_per_gpu: int = 0
    """If positive, each worker gets a GPU, which at most this many workers share."""
    sink: Sink | None = None

    @property
    def workers_per_cpu(self) -> int:
        return 2 if self.io_bound else 1

    def compute_task_rows(self, seconds: float, max_rows: float) -> int:
        """Return the size of a task of whole batches, at least one, within `seconds` and `max_rows`."""
        max_rows = min(
            max_rows, seconds / self.seconds_per_row, self.sink.max_rows if self.sink else max_rows
        )
        return max(int(max_rows / self.batch_rows), 1) * self.batch_rows


@dataclass
class TaskRunner:
    """Maps the rows of a task to a `TASK_RESULT`, which keeps the batches that preceded an exception."""

    stage: Stage
    batch_rows: int
    spool_directory: str | None = None
    """If set, `output` is the path of a file there, so that the rows do not pass through the parent."""

    def __call__(self, rows: pa.Table) -> pa.Table:
        batches, error = [], None
        try:
            for batch in iter_slices(rows, self.batch_rows):
                batches.append(self.stage(batch))
        except Exception as stage_error:
            error = pickle.dumps(make_picklable(stage_error))
        output = self._store_output(pa.concat_tables(batches).combine_chunks()) if batches else None
        return pa.table([[output], [error], [sum(map(len, batches))]], schema=TASK_RESULT)

    def _store_output(self, rows: pa.Table) -> bytes:
        if self.spool_directory is None:
            return serialize_table(rows).to_pybytes()
        path = os.path.join(self.spool_directory, uuid.uuid4().hex)
        with open(path, "wb") as file:
            file.write(serialize_table(rows))
        return os.fsencode(path)


def read_outputs(results: pa.Table, read: Callable[[bytes], bytes] = bytes) -> pa.Table | None:
    """Return the rows of the tasks `results`, or None if they have none. `read` resolves each `output`."""
    outputs = [deserialize_table(read(output)) for output in results["output"].drop_null().to_pylist()]
    return pa.concat_tables(outputs) if outputs else None


def find_error(results: pa.Table) -> Exception | None:
    """Return the first exception in the tasks `results`."""
    errors = results["error"].drop_null()
    return pickle.loads(errors[0].as_py()) if len(errors) else None
