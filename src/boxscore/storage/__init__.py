"""File access on a local disk, in an object store or on any fsspec filesystem."""

from boxscore.storage.directory import Directory, read_file
from boxscore.storage.driver import (
    BROKEN_LINK,
    UNKNOWN_VERSION,
    WORK_DIRECTORY,
    ArchivedError,
    ConflictError,
    UnavailableError,
)

__all__ = [
    "BROKEN_LINK",
    "UNKNOWN_VERSION",
    "WORK_DIRECTORY",
    "ArchivedError",
    "ConflictError",
    "Directory",
    "UnavailableError",
    "read_file",
]
