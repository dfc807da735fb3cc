"""Stages and directories that fail on demand, in a module that worker processes can import."""

import os
import resource
import signal

import pyarrow as pa

from boxscore.errors import InputError
from boxscore.runtime.worker_process import FATAL_STATUS_COLUMN
from boxscore.storage import Directory


def kill_process(signal_number=signal.SIGKILL):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.kill(os.getpid(), signal_number)


def double_numbers(batch):
    """Double column `n`. Raise for 1000, and kill the process for a negative value.

    For a single -1 with `FATAL_STATUS_COLUMN`, return that exit status instead.
    """
    numbers = batch["n"].to_pylist()
    if numbers == [-1] and FATAL_STATUS_COLUMN in batch.column_names:
        return pa.table({"n": batch[FATAL_STATUS_COLUMN], "pid": [os.getpid()]})
    if min(numbers) < 0:
        kill_process()
    if 1000 in numbers:
        raise InputError("1000 is too many.")
    return pa.table({"n": [2 * n for n in numbers], "pid": [os.getpid()] * len(numbers)})


class FaultInjectingDirectory(Directory):
    """Reading a `poison` file crashes the process, and a `huge` one gets it killed. `flaky` times out."""

    def __reduce__(self):
        return FaultInjectingDirectory, (self.url,)

    def read(self, key):
        if "poison" in key:
            kill_process(signal.SIGSEGV)
        if "huge" in key:
            kill_process()
        if "flaky" in key:
            raise TimeoutError("timed out")
        return super().read(key)
