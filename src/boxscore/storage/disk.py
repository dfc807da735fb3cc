"""The driver for a directory on a local disk."""

import errno
import fcntl
import heapq
import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from boxscore.errors import InputError
from boxscore.storage.driver import BROKEN_LINK, UNKNOWN_VERSION, WORK_DIRECTORY, ConflictError, File

_NO_TARGET_ERRORS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


class DiskDriver:
    def __init__(self, root: str) -> None:
        self._root = root

    def validate_access(self) -> None:
        if os.path.isdir(self._root) and not os.access(self._root, os.R_OK | os.X_OK):
            raise InputError(f"The current user has no read permission for {self._root}. Grant it.")

    def iter_files(self, prefix: str) -> Iterator[File]:
        """Yield the files below `prefix`, following symbolic links.

        A directory with several paths is listed once, under the path with the fewest links, so that keys
        stay the same when a link such as `latest` moves.
        """
        pending: list[tuple[int, str, tuple[str, ...]]] = [(0, prefix, ())]
        visited: set[str] = set()
        while pending:
            link_count, directory, ancestors = heapq.heappop(pending)
            real_path = os.path.realpath(f"{self._root}/{directory}")
            if real_path in visited or any(
                f"{ancestor}/".startswith(f"{real_path}/") for ancestor in ancestors
            ):
                continue
            if "/." not in f"/{directory}":  # datasets ignore hidden paths, so those must not replace a link
                visited.add(real_path)
            subdirectories: dict[str, os.DirEntry[str]] = {}
            yield from scan_directory(real_path, directory, subdirectories)
            for key, entry in subdirectories.items():
                heapq.heappush(
                    pending, (link_count + _count_links(entry), f"{key}/", (*ancestors, real_path))
                )

    def find_files(self, keys: Sequence[str]) -> list[File | None]:
        return [None if "\0" in key else _describe_file(key, Path(self._root, key)) for key in keys]

    def has_key(self, key: str) -> bool:
        return os.path.exists(f"{self._root}/{key}" if key else self._root)

    def read(self, key: str) -> bytes:
        path = f"{self._root}/{key}"
        if "\\x" in key and not os.path.lexists(path):
            path = f"{self._root}/{_unescape_key(key)}"
        with open(path, "rb", buffering=0) as file:
            return file.readall()

    def read_with_etag(self, key: str) -> tuple[bytes, str]:
        with open(f"{self._root}/{key}", "rb", buffering=0) as file:
            return file.readall(), _compute_etag(os.fstat(file.fileno()))

    def write(self, key: str, data: bytes) -> None:
        with self._create_temporary_path(key) as (temporary_path, final_path):
            temporary_path.write_bytes(data)
            temporary_path.replace(final_path)

    def upload_file(self, key: str, path: Path) -> None:
        with self._create_temporary_path(key) as (temporary_path, final_path):
            shutil.copyfile(path, temporary_path)
            temporary_path.replace(final_path)

    def write_if_match(self, key: str, data: bytes, etag: str | None) -> str:
        with (
            self._create_temporary_path(key) as (temporary_path, final_path),
            open(temporary_path.with_name("lock"), "a") as lock,
        ):
            with temporary_path.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            fcntl.flock(lock, fcntl.LOCK_EX)
            if etag != (_compute_etag(final_path.stat()) if final_path.exists() else None):
                raise ConflictError(str(final_path))
            temporary_path.replace(final_path)
            return _compute_etag(final_path.stat())

    def remove_key(self, key: str) -> None:
        path = Path(self._root, key)
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)

    @contextmanager
    def _create_temporary_path(self, key: str) -> Iterator[tuple[Path, Path]]:
        """Yield a temporary path outside every table's directory, and the final path of `key`."""
        temporary_path = Path(self._root, WORK_DIRECTORY, f"{uuid.uuid4().hex}.tmp")
        final_path = Path(f"{self._root}/{key}")
        temporary_path.parent.mkdir(parents=True, exist_ok=True)
        final_path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path, final_path
        finally:
            temporary_path.unlink(missing_ok=True)


def scan_directory(path: str, prefix: str, subdirectories: dict[str, os.DirEntry[str]]) -> Iterator[File]:
    """Yield the files directly in `path` and fill in `subdirectories`, under keys that start with `prefix`.

    If `path` cannot be listed, the files include `prefix` itself, with `UNKNOWN_VERSION`.
    """
    try:
        with os.scandir(path) as entries:
            for entry in entries:
                key = prefix + entry.name
                if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # a link may be a loop
                    subdirectories[key] = entry
                elif file := _describe_file(key, entry):
                    yield file
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError:
        yield _escape_key(prefix or "/"), 0, UNKNOWN_VERSION, None


def _count_links(entry: os.DirEntry[str]) -> int:
    """Return the length of the chain of symbolic links that starts at `entry`, which must not be a loop."""
    path, link_count = entry.path, 0
    while entry.is_symlink() and os.path.islink(path):
        path, link_count = os.path.join(os.path.dirname(path), os.readlink(path).rstrip("/")), link_count + 1
    return link_count


def _describe_file(key: str, entry: os.DirEntry[str] | Path) -> File | None:
    """Return the listing of `entry` under `key`, or None unless it is a regular file or a broken link."""
    if not key.isascii():
        key = _escape_key(key)
    try:
        stat_result = entry.stat()
    except OSError as error:  # the file is listed, so that reading it reports the failure
        if error.errno not in _NO_TARGET_ERRORS:
            return key, 0, UNKNOWN_VERSION, None
        return (key, 0, BROKEN_LINK, None) if entry.is_symlink() else None
    if not stat.S_ISREG(stat_result.st_mode):
        return None
    # `cp -p` and `rsync -t` set the modification time, but no program can set the change time.
    return (
        key,
        stat_result.st_size,
        f"{stat_result.st_size}-{stat_result.st_mtime_ns}-{stat_result.st_ctime_ns}",
        stat_result.st_mtime_ns // 1000,
    )


def _escape_key(key: str) -> str:
    r"""Write the bytes of `key` that are not UTF-8 as `\xNN`, because Parquet stores only UTF-8."""
    return os.fsencode(key).decode(errors="backslashreplace")


def _unescape_key(key: str) -> str:
    return re.sub(r"\\x([89a-f][0-9a-f])", lambda match: os.fsdecode(bytes.fromhex(match[1])), key)


def _compute_etag(stat_result: os.stat_result) -> str:
    return f"{stat_result.st_ino}-{stat_result.st_size}-{stat_result.st_mtime_ns}"
