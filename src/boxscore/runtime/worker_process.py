"""Execution of a stage in a child process, which avoids the GIL and limits a crash to one row."""

import os
import pickle
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

import pyarrow as pa

from boxscore.core.arrow import deserialize_table, iter_slices, serialize_table
from boxscore.errors import BoxscoreError
from boxscore.runtime.child_process import start_child_process

Stage = Callable[[pa.Table], pa.Table]
"""A picklable function from batch to batch. It initializes expensive state on first use, in its worker."""

FATAL_STATUS_COLUMN = "fatal_status"
"""The column that marks a row that repeatedly crashed its worker. It contains the last exit code."""

_MAX_SINGLE_ROW_ATTEMPTS = 2  # an external kill must not mark a valid row as failed
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKIO_WORKER_THREADS": "1",
    # glibc otherwise returns each image's memory to the kernel and faults it in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
}


class WorkerDiedError(BoxscoreError):
    """A child process exited while processing a batch."""


class WorkerProcess:
    """Runs one batch at a time in a child process that starts on first use and exits with its parent.

    If a batch crashes the child, its rows are retried one by one. A row that crashes it repeatedly is run
    once more with `FATAL_STATUS_COLUMN`, so that the stage can report it as failed.
    """

    def __init__(self, stage: Stage, environment: dict[str, str] | None = None) -> None:
        self._stage, self._environment = stage, ENVIRONMENT | (environment or {})
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._last_exit_code = 0
        self._is_closed = False

    def __call__(self, batch: pa.Table) -> pa.Table:
        with suppress(WorkerDiedError):
            return self._run_batch(batch)
        return pa.concat_tables(map(self._run_single_row, iter_slices(batch, 1)))

    def close(self) -> None:
        self._is_closed = True
        if child := self._child:
            child[0].kill()
            child[0].wait()

    def _run_single_row(self, row: pa.Table) -> pa.Table:
        for _ in range(_MAX_SINGLE_ROW_ATTEMPTS):
            with suppress(WorkerDiedError):
                return self._run_batch(row)
        return self._run_batch(row.append_column(FATAL_STATUS_COLUMN, pa.array([self._last_exit_code])))

    def _run_batch(self, batch: pa.Table) -> pa.Table:
        if self._is_closed:
            raise BoxscoreError("The worker process is closed.")
        is_new = self._child is None
        process, pipe = self._child = self._child or start_child_process(__name__, self._environment)
        try:
            if is_new:
                pipe.send(self._stage)
            pipe.send_bytes(serialize_table(batch))
            stage_error = pipe.recv()
            if stage_error is None:
                return deserialize_table(pipe.recv_bytes())
        except (EOFError, OSError):
            pipe.close()
            self._child, self._last_exit_code = None, process.wait()
            raise WorkerDiedError(
                f"A worker process exited repeatedly (last exit code {self._last_exit_code}). "
                "Exit code -9 usually indicates an out-of-memory kill."
            ) from None
        raise stage_error


def _serve_batches(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    with suppress(AttributeError, OSError):  # Linux only: a thread that wakes up does not preempt another
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    stage = pipe.recv()
    while True:
        batch = deserialize_table(pipe.recv_bytes())
        try:
            result = stage(batch)
        except Exception as error:
            pipe.send(make_picklable(error))
        else:
            pipe.send(None)
            pipe.send_bytes(serialize_table(result))


def make_picklable(error: Exception) -> Exception:
    """Return a copy of the exception `error`, which is being handled, with its traceback as a note."""
    traceback_text = traceback.format_exc()
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(repr(error))
    copy.add_note(f"In a worker process:\n{traceback_text}")
    return copy


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):  # the parent has exited
        _serve_batches(Connection(int(sys.argv[1])))
