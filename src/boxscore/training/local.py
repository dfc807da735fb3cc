"""The local training backend, which avoids Ray's start-up time when there is only one worker.

Training runs in a child process for three reasons: glibc reads its allocator settings only at start-up, a
crash loses only the steps since the last checkpoint, and the child imports torch while the parent reads the
dataset.
"""

import gc
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from multiprocessing.connection import Connection
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Any

import numpy as np
import pyarrow as pa

from boxscore.core.memory import get_memory_limit
from boxscore.core.prefetch import prefetch_calls
from boxscore.errors import BoxscoreError
from boxscore.runtime import cluster
from boxscore.runtime.child_process import start_child_process
from boxscore.runtime.placement import MAX_THREADS, Placement
from boxscore.runtime.resources import Node, Resources
from boxscore.training.blocks import COLUMNS, DecodeImages, Partition
from boxscore.training.config import TrainingData
from boxscore.training.job import (
    WORKER_ENVIRONMENT,
    CrashCounter,
    EmitEvent,
    Event,
    Finished,
    Progress,
    TrainingJob,
)
from boxscore.training.splits import ReadPass, open_splits

_MAX_CACHE_MEMORY_FRACTION = 0.25

Inputs = tuple[list[Partition], list[ReadPass]]  # of `train` and `val`


class LocalTrainer:
    """Trains one model at a time in a child process, which exits on `close` or with its parent."""

    def __init__(self) -> None:
        self._start_process()

    @cached_property
    def resources(self) -> Resources:
        """This machine's CPUs and GPUs. With a GPU driver, this waits for the child to import torch."""
        gpu_count = self.call_function(_count_gpus) if cluster.has_gpu_driver() else 0
        return Resources([Node(cluster.count_local_cpus(), gpu_count or 0)])

    def get_cache_limit(self) -> float:
        """Return the maximum number of bytes of decoded images that a worker should hold."""
        return _MAX_CACHE_MEMORY_FRACTION * get_memory_limit()

    def call_function[T](self, function: Callable[[], T], placement: Placement | None = None) -> T | None:
        """Return the result of `function` in the child process, or None if it fails."""
        with suppress(EOFError, OSError):
            self._pipe.send(function)
            return self._pipe.recv()
        self.close()  # training starts a new process, and reports the error if it recurs
        return None

    def train_models(
        self, jobs: Iterable[TrainingJob], data: TrainingData, placement: Placement
    ) -> Iterator[tuple[str, Event]]:
        """Train `jobs`, and yield `(model_name, event)`. A crashed process is restarted."""
        rows = [data.train.select(COLUMNS), data.val.select(COLUMNS)]
        for job in jobs:
            yield from ((job.config.name, event) for event in self._train_model(job, rows))

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()

    def _train_model(self, job: TrainingJob, rows: list[pa.Table]) -> Iterator[Event]:
        crash_counter = CrashCounter(job)
        while True:
            if self._process.poll() is not None:
                self._start_process()
            try:
                self._pipe.send((job, rows))
                while not isinstance(event := self._pipe.recv(), Finished):
                    yield event
                if event.error:  # the child's threads may still be decoding
                    self.close()
            except (EOFError, ConnectionError):
                code = self._process.wait()
                hint = ", which usually indicates an out-of-memory kill" * (code == -signal.SIGKILL)
                try:
                    event = crash_counter.record_crash(f"the process exited with code {code}{hint}")
                except BoxscoreError as error:
                    event = Finished(error)
            yield event
            if isinstance(event, Finished):
                return

    def _start_process(self) -> None:
        thread_count = os.environ.get("OMP_NUM_THREADS") or str(min(cluster.count_local_cpus(), MAX_THREADS))
        environment = WORKER_ENVIRONMENT | {"OMP_NUM_THREADS": thread_count, "PYTHONWARNINGS": "ignore"}
        self._process, self._pipe = start_child_process(__name__, environment)


def prepare_inputs(job: TrainingJob, rows: list[pa.Table], emit_event: EmitEvent) -> Inputs:
    """Partition the `rows` of `train` and `val`. If `job` is cached, also decode them."""
    decode = DecodeImages(job.root, job.config.resize)
    train, val = partitions = [Partition.from_rows(part, job.config.resize) for part in rows]
    if not job.is_cached:
        rng = np.random.default_rng(job.checkpoint.compute_shuffle_seed(job.config.recipe.seed))

        def read_train() -> Iterator[pa.Table]:
            return _decode_blocks(decode, [train.blocks[i] for i in rng.permutation(train.block_count)])

        return partitions, [read_train, partial(_decode_blocks, decode, val.blocks)]

    tables, image_count, total = [], 0, train.image_count + val.image_count
    emit_event(Progress("Decoding", 0, total))
    for table in _decode_blocks(decode, train.blocks + val.blocks):
        tables.append(table)
        emit_event(Progress("Decoding", image_count := image_count + len(table), total))
    return partitions, [lambda: tables[: train.block_count], lambda: tables[train.block_count :]]


def run_job(job: TrainingJob, get_inputs: Callable[[], Inputs], emit_event: EmitEvent) -> Finished:
    """Train `job` in this process, and return its last event."""
    import torch

    from boxscore.training.collectives import DistributedContext
    from boxscore.training.worker import train_model

    try:
        context = DistributedContext(torch.device("cuda" if _count_gpus() else "cpu"))
        train_model(job, open_splits(job, *get_inputs(), emit_event), context, emit_event)
    except (BoxscoreError, OSError) as error:
        return Finished(error)
    except Exception as error:  # a restart would raise it again
        logging.exception("Training of %s failed.", job.config.name)
        return Finished(BoxscoreError(f"{type(error).__name__}: {error}"))
    return Finished()


def _decode_blocks(decode: DecodeImages, blocks: list[pa.Table]) -> Iterator[pa.Table]:
    """Decode `blocks` in order on threads, with a bounded number in advance."""
    thread_count = min(cluster.count_local_cpus(), MAX_THREADS)
    with ThreadPoolExecutor(thread_count) as pool:
        calls = (partial(decode, block) for block in blocks)
        yield from (get_block() for get_block in prefetch_calls(pool, calls, thread_count + 1))


def _count_gpus() -> int:
    import torch

    return torch.cuda.device_count() if cluster.has_usable_gpu() else 0


def _serve_requests(pipe: Connection) -> None:
    """Run the child's main loop: call each received function or job, and send its result over `pipe`."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    logging.disable(logging.WARNING)  # keeps library warnings out of the progress output
    calls, send_lock = SimpleQueue[Callable[[], Any]](), Lock()

    def send_message(message: Any) -> None:
        with send_lock:
            pipe.send(message)

    Thread(target=_receive_requests, args=[pipe, calls, send_message], daemon=True).start()
    import boxscore.training.worker  # noqa: F401

    while True:
        send_message(calls.get()())
        gc.collect()  # the step's graphs and weights refer to each other


def _receive_requests(pipe: Connection, calls: SimpleQueue, emit_event: EmitEvent) -> None:
    """Queue each request, and start decoding a job's images. Exit when the parent closes `pipe`."""
    decoder, cached_resize, inputs = ThreadPoolExecutor(1), None, Future[Inputs]()
    try:
        while True:
            if not callable(request := pipe.recv()):
                job, rows = request
                if job.config.resize != cached_resize:  # consecutive jobs with one `resize` share a cache
                    cached_resize = job.config.resize if job.is_cached else None
                    inputs = decoder.submit(prepare_inputs, job, rows, emit_event)
                request = partial(run_job, job, inputs.result, emit_event)
            calls.put(request)
    finally:
        os._exit(1)


if __name__ == "__main__":
    try:
        _serve_requests(Connection(int(sys.argv[1])))
    except (BoxscoreError, OSError):  # training reports such an error, unless the parent has exited
        os._exit(1)
