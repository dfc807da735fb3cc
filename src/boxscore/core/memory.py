"""The memory limit, and reservations that keep concurrent large allocations within it."""

import ctypes
import fcntl
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO

_UNIT_BYTES = 128 << 20
_UNITS_PER_PROCESS = 12
_MIN_UNITS_TO_TRIM = 2
_RESERVABLE_FRACTION = 0.5  # the remainder is for models, caches and encoded files
_POLL_INTERVAL_SECONDS = 0.05

_process_units = threading.Semaphore(_UNITS_PER_PROCESS)
_process_turnstile = threading.Lock()


@cache
def get_memory_limit() -> int:
    """Return this machine's memory in bytes, or the cgroup v1 or v2 limit if that is lower.

    The first call imports DuckDB, which detects the limit, so call this only for large workloads.
    """
    import duckdb

    with duckdb.connect(config={"threads": 1}) as connection:
        connection.execute("SET memory_limit = '100%'")
        rows = connection.sql("SELECT parse_formatted_bytes(current_setting('memory_limit'))").fetchall()
    return rows[0][0]


@contextmanager
def reserve_memory(byte_count: int) -> Iterator[None]:
    """Block until `byte_count` bytes fit beside the other reservations, and hold them for the block.

    The threads of a process share 1.5 GiB, and this user's processes share half of the memory limit. A
    request above either budget runs alone, and a request under 128 MiB returns at once. Not reentrant.

    Raises `MemoryError` if `byte_count` exceeds the memory limit, where the kernel would kill the process.
    """
    if byte_count < _UNIT_BYTES:
        yield
        return
    if byte_count > get_memory_limit():
        raise MemoryError(f"{byte_count:,} bytes exceed the memory limit of {get_memory_limit():,} bytes")
    unit_count = round(byte_count / _UNIT_BYTES)
    with ExitStack() as reservation:
        with _process_turnstile:  # two partial reservations could deadlock
            for _ in range(min(unit_count, _UNITS_PER_PROCESS)):
                reservation.enter_context(_process_units)
        with suppress(OSError):  # without a writable temporary directory, only the process budget applies
            _lock_machine_units(unit_count, reservation)
        if unit_count >= _MIN_UNITS_TO_TRIM:
            reservation.callback(_trim_heap)
        yield


def _trim_heap() -> None:
    """Return freed memory to the system. glibc would keep it in an arena that other threads do not use."""
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


def _lock_machine_units(unit_count: int, reservation: ExitStack) -> None:
    """Lock one file per unit until `reservation` closes. The kernel releases a killed process's locks."""
    total_units = max(int(get_memory_limit() * _RESERVABLE_FRACTION / _UNIT_BYTES), 1)
    free_indices = list(range(total_units))
    with _open_lock_file("turnstile") as turnstile:
        fcntl.flock(turnstile, fcntl.LOCK_EX)
        for _ in range(min(unit_count, total_units)):
            while not (unit := _try_lock_unit(free_indices)):
                time.sleep(_POLL_INTERVAL_SECONDS)
            reservation.enter_context(unit)


def _try_lock_unit(indices: list[int]) -> IO[bytes] | None:
    """Lock the first available unit in `indices` and remove its index. Return None if all are locked."""
    for index in indices:
        with ExitStack() as stack, suppress(BlockingIOError):
            unit = stack.enter_context(_open_lock_file(str(index)))
            fcntl.flock(unit, fcntl.LOCK_EX | fcntl.LOCK_NB)
            stack.pop_all()
            indices.remove(index)
            return unit
    return None


def _open_lock_file(name: str) -> IO[bytes]:
    directory = Path(tempfile.gettempdir(), f"boxscore-memory-{os.getuid()}")
    directory.mkdir(mode=0o700, exist_ok=True)
    if directory.lstat().st_uid != os.getuid():
        raise PermissionError(f"The lock directory {directory} belongs to another user.")
    return (directory / f"{name}.lock").open("ab")
