"""The interface that `Directory` requires from each kind of storage, and its errors."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

from boxscore.errors import BoxscoreError

WORK_DIRECTORY = "_work"

File = tuple[str, int, str, int | None]
"""A file's key, size in bytes, version, and modification time in microseconds since 1970, if known."""
BROKEN_LINK = "broken"
"""The version of a symbolic link whose target does not exist."""
UNKNOWN_VERSION = "unknown"
"""The version of a file that cannot be examined, or of a directory (`key/`) that cannot be listed."""


class ConflictError(BoxscoreError):
    """A conditional write failed because another writer had changed the file."""

    def __init__(self, uri: str) -> None:
        super().__init__(uri)

    def __str__(self) -> str:
        return f"Another process changed {self.args[0]} during this run. Stop it and rerun the command."


class UnavailableError(BoxscoreError, ConnectionError):
    """The storage kept failing or throttling for as long as it was retried."""


class ArchivedError(OSError):
    """The object is in an archive storage class, and cannot be read until it is restored."""


class Driver(Protocol):
    """`Directory` documents these methods. A `prefix` is empty or ends in a slash."""

    def validate_access(self) -> None:
        """Raise `InputError` if the storage cannot be used at all."""

    def iter_files(self, prefix: str) -> Iterator[File]: ...

    def find_files(self, keys: Sequence[str]) -> list[File | None]: ...

    def has_key(self, key: str) -> bool: ...

    def read(self, key: str) -> bytes: ...

    def read_with_etag(self, key: str) -> tuple[bytes, str]: ...

    def write(self, key: str, data: bytes) -> None: ...

    def upload_file(self, key: str, path: Path) -> None: ...

    def write_if_match(self, key: str, data: bytes, etag: str | None) -> str: ...

    def remove_key(self, key: str) -> None: ...
