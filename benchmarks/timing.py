"""Measures the wall time, CPU time and peak memory of a command. Linux only."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import NamedTuple

_SAMPLE_INTERVAL_SECONDS = 0.3


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mb: float
    """The proportional set size of all its processes together, with `watch_memory`."""
    last_line: str


def time_command(*command, status=0, watch_memory=False, **options):
    """Run `command`, which must exit with `status`, and return its `Timing`. `options` go to `Popen`."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        started, cpu_before, sizes_mb = time.perf_counter(), sum(os.times()[2:4]), [0.0]
        process = subprocess.Popen([*map(str, command)], stdout=stdout, stderr=stderr, **options)
        if watch_memory:  # sampling takes CPU time from the command
            Thread(target=_sample_memory, args=[process, sizes_mb], daemon=True).start()
        process.wait()
        seconds = time.perf_counter() - started
        stdout.seek(0), stderr.seek(0)
        if process.returncode != status:
            sys.exit(f"{command} ended with status {process.returncode}:\n{stderr.read()[-4000:]}")
        last_line = stdout.read().strip().rpartition("\n")[2]
    return Timing(seconds, sum(os.times()[2:4]) - cpu_before, max(sizes_mb), last_line)


def _sample_memory(process, sizes_mb):
    while process.returncode is None:
        sizes_mb.append(_measure_process_tree_mb(process.pid))
        time.sleep(_SAMPLE_INTERVAL_SECONDS)


def _measure_process_tree_mb(pid):
    with suppress(OSError, IndexError):
        process_mb = int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0]) / 1024
        children_files = Path(f"/proc/{pid}/task").glob("*/children")
        return process_mb + sum(
            _measure_process_tree_mb(child) for file in children_files for child in file.read_text().split()
        )
    return 0.0
