"""Failed reads of a dataset: their problem kinds, and their error messages."""

from collections.abc import Sequence

from boxscore.core.images import UnreadableImageError
from boxscore.errors import BoxscoreError
from boxscore.storage import ArchivedError, Directory

UNREADABLE = "unreadable_image"
ARCHIVED = "archived"
MISSING = "missing_image"
OUT_OF_MEMORY = "out_of_memory"
UNAVAILABLE = "storage_unavailable"
READ_FAILED = "read_failed"
CHANGED = "changed_image"
EXTRA_PAGES = "extra_pages"
UNREADABLE_DIRECTORY = "unreadable_directory"

RETRYABLE_KINDS = (ARCHIVED, MISSING, OUT_OF_MEMORY, UNAVAILABLE, READ_FAILED)
"""These describe one attempt to read a file, not its content."""
SKIPPED_IMAGE_KINDS = (UNREADABLE, ARCHIVED)
"""The reasons for which `build_manifest` omits an image."""


def classify_failure(error: Exception) -> str:
    """Return the problem kind for an `error` raised while fetching or decoding a file."""
    match error:
        case UnreadableImageError():
            return UNREADABLE
        case ArchivedError():
            return ARCHIVED
        case FileNotFoundError():
            return MISSING
        case MemoryError():
            return OUT_OF_MEMORY
        case ConnectionError() | TimeoutError():
            return UNAVAILABLE
    return READ_FAILED


def describe_read_failure(uri: str, error: OSError) -> str:
    """Return the message for a command that stops because reading `uri` raised `error`."""
    remedy = "Run the command again."
    if isinstance(error, ArchivedError):
        remedy = "Restore the archived object, and run the command again."
    elif isinstance(error, PermissionError):
        actions = " (s3:GetObject, and kms:Decrypt for a KMS key)" if "s3://" in uri else ""
        remedy = f"Grant read permission{actions} or renew the credentials, and run the command again."
    return f"Cannot read {uri}: {error}. {remedy}"


def require_readable_directories(root: Directory, directories: Sequence[str]) -> None:
    """Raise `BoxscoreError` if there are `directories` of the dataset at `root` that could not be listed."""
    if directories:
        raise BoxscoreError(
            f"The listing of {root} is incomplete: {len(directories):,} of its directories could not be "
            f"listed, such as {directories[0]}. Grant read and execute permission, or select other "
            "directories with --include, and run the command again."
        )
