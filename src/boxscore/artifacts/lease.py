"""An exclusive lease on an output directory.

It prevents duplicate work, and stops the workers of an earlier execution. No row is duplicated without it,
because every write is conditional.
"""

import fcntl
import json
import os
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from boxscore.core.progress import log_message
from boxscore.errors import BoxscoreError, InputError, OutputBusyError
from boxscore.storage import WORK_DIRECTORY, ConflictError, Directory

LEASE_KEY = f"{WORK_DIRECTORY}/lease"
EXPIRY_SECONDS = 20.0
_HEARTBEATS_PER_EXPIRY = 10


@dataclass(frozen=True)
class LeaseToken:
    """Identifies a lease in any process."""

    directory: Directory
    holder: str

    def confirm_ownership(self) -> None:
        """Raise `OutputBusyError` if the lease was released or taken over."""
        holder, expiry_seconds, _ = _read_lease(self.directory)
        if holder != self.holder or not expiry_seconds:
            raise _build_busy_error(self.directory)


class Lease(Protocol):
    token: LeaseToken

    def confirm_ownership(self) -> None:
        """Raise `OutputBusyError` unless the lease has been held continuously since it was acquired."""

    def release(self) -> None: ...


def acquire_lease(directory: Directory) -> Lease:
    """Lock `directory`. Raise `OutputBusyError` if it is locked, and `OSError` if it is not writable."""
    return _FileLock(directory) if directory.is_local else _HeartbeatLease(directory)


def _build_busy_error(directory: Directory) -> OutputBusyError:
    return OutputBusyError(
        f"Another run is writing to {directory}. Wait for it to end, or choose another --out."
    )


def _read_lease(directory: Directory) -> tuple[str | None, float, str | None]:
    """Return the holder, expiry in seconds and ETag. A missing or corrupt lease has no holder."""
    etag = None
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        data, etag = directory.read_with_etag(LEASE_KEY)
        lease = json.loads(data)
        return lease["holder"], lease["seconds"], etag
    return None, 0, etag


class _FileLock:
    """A lease on a local disk. The operating system releases it when the process exits."""

    def __init__(self, directory: Directory) -> None:
        self._directory, self._path = directory, Path(directory.get_uri(LEASE_KEY))
        self._created_directories = [parent for parent in self._path.parents if not parent.exists()]
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self._path.open("a")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.confirm_ownership()
        except (BlockingIOError, OutputBusyError):
            self._file.close()
            raise _build_busy_error(directory) from None
        self.token = LeaseToken(directory, uuid.uuid4().hex)
        self._file.truncate(0)
        print(
            json.dumps({"holder": self.token.holder, "seconds": EXPIRY_SECONDS}), file=self._file, flush=True
        )
        for temporary_path in self._path.parent.glob("[0-9a-f]" * 32 + ".tmp"):  # left by a killed writer
            temporary_path.unlink(missing_ok=True)

    def confirm_ownership(self) -> None:
        if not self._path.exists() or not os.path.samestat(self._path.stat(), os.fstat(self._file.fileno())):
            raise _build_busy_error(self._directory)

    def release(self) -> None:
        with self._file, suppress(OSError, OutputBusyError):
            self.confirm_ownership()
            self._path.unlink()
            for (
                parent
            ) in self._created_directories:  # rmdir fails unless empty; a rejected command leaves nothing
                parent.rmdir()


class _HeartbeatLease:
    """An object that its holder rewrites periodically. It expires if unchanged for `EXPIRY_SECONDS`."""

    def __init__(self, directory: Directory) -> None:
        self._directory, self.token = directory, LeaseToken(directory, uuid.uuid4().hex)
        self._write_lock, self._released = threading.Lock(), threading.Event()
        self._etag = self._wait_for_expiry()
        self.confirm_ownership()
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

    def confirm_ownership(self) -> None:
        with self._write_lock:
            seconds = 0 if self._released.is_set() else EXPIRY_SECONDS
            # The timestamp changes the content, and therefore the ETag.
            record = {"holder": self.token.holder, "seconds": seconds, "at": time.time()}
            while True:
                with suppress(ConflictError):
                    self._etag = self._directory.write_if_match(
                        LEASE_KEY, json.dumps(record).encode(), self._etag
                    )
                    return
                # An earlier heartbeat may have been stored although its request failed.
                holder, _, etag = _read_lease(self._directory)
                if holder != self.token.holder:
                    raise _build_busy_error(self._directory)
                self._etag = etag

    def release(self) -> None:
        self._released.set()
        with suppress(OSError, BoxscoreError):
            self.confirm_ownership()

    def _wait_for_expiry(self) -> str | None:
        _, expiry_seconds, etag = _read_lease(self._directory)
        # Polling the ETag, unlike comparing the stored timestamp, needs no synchronized clocks.
        deadline = time.monotonic() + expiry_seconds
        if expiry_seconds:
            log_message(
                f"{self._directory} is held. "
                f"Waiting up to {expiry_seconds:.0f} s to see if its holder is alive."
            )
        while time.monotonic() < deadline:
            time.sleep(expiry_seconds / _HEARTBEATS_PER_EXPIRY / 2)
            if _read_lease(self._directory)[2] != etag:
                raise _build_busy_error(self._directory)
        return etag

    def _send_heartbeats(self) -> None:
        with suppress(OutputBusyError):
            while not self._released.wait(EXPIRY_SECONDS / _HEARTBEATS_PER_EXPIRY):
                with suppress(OSError, InputError):  # an outage ends the lease only if another run takes it
                    self.confirm_ownership()
