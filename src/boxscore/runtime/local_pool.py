"""Execution of a stage, and of its sink, in the threads or child processes of one machine."""

import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from queue import LifoQueue

import pyarrow as pa

from boxscore.core.arrow import iter_slices
from boxscore.runtime.tasks import (
    TASK_RESULT,
    Batches,
    RowStream,
    Sink,
    StageConfig,
    TaskRunner,
    find_error,
    read_outputs,
)
from boxscore.runtime.worker_process import Stage, WorkerProcess

SECONDS_BETWEEN_WRITES, _MAX_SECONDS_BETWEEN_WRITES = 3.0, 60.0
_MAX_WRITE_TIME_FRACTION = 0.1
_SECONDS_PER_TASK = 5  # each task costs the driver a millisecond
_PENDING_BATCHES_PER_WORKER = 4
_POLL_SECONDS = 1

Environments = Sequence[dict[str, str] | None]
"""For each worker, the extra environment of its process. If they are None, the workers are threads."""


def run_locally(stage: Stage, rows: RowStream, config: StageConfig, environments: Environments) -> Batches:
    """Yield the output of `stage`, or of its sink, for `rows`."""
    if config.sink is None:
        batches = (batch for table in rows.tables for batch in iter_slices(table, config.batch_rows))
        with open_workers(stage, environments) as run_on_worker:
            yield from _map_in_threads(run_on_worker, batches, len(environments))
        return
    with tempfile.TemporaryDirectory(prefix="boxscore-", ignore_cleanup_errors=True) as spool_directory:
        worker_stage = _StageWithSink(
            TaskRunner(stage, config.batch_rows, spool_directory), config.sink.stage
        )
        with open_workers(worker_stage, environments) as run_on_worker:
            tasks = _iter_tasks(rows, config, len(environments))
            yield from _run_tasks_and_sink(run_on_worker, tasks, config.sink, len(environments))


@contextmanager
def open_workers(stage: Stage, environments: Environments) -> Iterator[Stage]:
    """Yield a thread-safe function that runs `stage` on an idle worker."""
    workers = [WorkerProcess(stage, environment) for environment in environments if environment is not None]
    idle_workers: LifoQueue[WorkerProcess] = LifoQueue()  # prefers a process that has already started
    for worker in reversed(workers):
        idle_workers.put(worker)

    def run_on_idle_worker(batch: pa.Table) -> pa.Table:
        worker = idle_workers.get()
        try:
            return worker(batch)
        finally:
            idle_workers.put(worker)

    try:
        yield run_on_idle_worker if workers else stage
    finally:
        for worker in workers:
            worker.close()


@dataclass
class _StageWithSink:
    """Lets any worker run either a task, or the sink on the spooled results of tasks."""

    run_task: TaskRunner
    sink_stage: Stage

    def __call__(self, rows: pa.Table) -> pa.Table:
        if rows.column_names[: len(TASK_RESULT)] != TASK_RESULT.names:
            return self.run_task(rows)
        outputs = read_outputs(rows, _read_file)
        assert outputs is not None
        return self.sink_stage(outputs)


def _read_file(path: bytes) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _iter_tasks(rows: RowStream, config: StageConfig, worker_count: int) -> Iterator[pa.Table]:
    """Split `rows` into tasks. The last ones are smaller, so that the workers finish together."""
    remaining_count = rows.row_count
    for table in rows.tables:
        while len(table):
            task = table[: config.compute_task_rows(_SECONDS_PER_TASK, remaining_count / worker_count / 2)]
            table, remaining_count = table[len(task) :], remaining_count - len(task)
            yield task


def _run_tasks_and_sink(run: Stage, tasks: Iterator[pa.Table], sink: Sink, worker_count: int) -> Batches:
    """Run `tasks`, pass their results to the sink every few seconds, and yield what it returns.

    After a task's exception, the finished results are written before it is raised.
    """
    pool, error = ThreadPoolExecutor(worker_count), None
    running_tasks: set[Future[pa.Table]] = set()
    running_writes: dict[Future[pa.Table], float] = {}  # with their start times
    unwritten: list[pa.Table] = []
    unwritten_count, next_write_time = 0, time.monotonic() + SECONDS_BETWEEN_WRITES

    def write_results(results: pa.Table) -> pa.Table:
        results = results.filter(results["output"].is_valid())
        summary = run(results)
        for path in results["output"].to_pylist():
            os.unlink(path)
        return summary

    try:
        task = next(tasks, None)
        while True:
            while len(running_tasks) + len(running_writes) < worker_count:
                is_last = error is not None or (task is None and not running_tasks)
                is_due = not running_writes and time.monotonic() >= next_write_time
                if unwritten_count and (is_last or is_due or unwritten_count >= sink.max_rows):
                    running_writes[pool.submit(write_results, pa.concat_tables(unwritten))] = time.monotonic()
                    unwritten, unwritten_count = [], 0
                elif task is not None and error is None:
                    running_tasks.add(pool.submit(run, task))
                    task = next(tasks, None)
                else:
                    break
            if not running_writes and (not running_tasks or (error and not unwritten_count)):
                break
            for future in wait([*running_tasks, *running_writes], _POLL_SECONDS, FIRST_COMPLETED).done:
                if future in running_writes:
                    start_time = running_writes.pop(future)
                    interval = (time.monotonic() - start_time) / _MAX_WRITE_TIME_FRACTION
                    next_write_time = start_time + max(
                        SECONDS_BETWEEN_WRITES, min(interval, _MAX_SECONDS_BETWEEN_WRITES)
                    )
                    yield future.result()
                    continue
                running_tasks.remove(future)
                unwritten.append(future.result())
                unwritten_count += sum(unwritten[-1]["row_count"].to_pylist())
                error = error or find_error(unwritten[-1])
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    if error:
        raise error


def _map_in_threads(stage: Stage, batches: Iterator[pa.Table], worker_count: int) -> Batches:
    """Apply `stage` to `batches` with a bounded number pending, so memory does not grow with the input."""
    pool, max_pending = ThreadPoolExecutor(worker_count), worker_count * _PENDING_BATCHES_PER_WORKER
    pending: set[Future[pa.Table]] = set()
    try:
        while pending := pending | {
            pool.submit(stage, batch) for batch in islice(batches, max_pending - len(pending))
        }:
            completed, pending = wait(pending, return_when=FIRST_COMPLETED)
            yield from (future.result() for future in completed)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
