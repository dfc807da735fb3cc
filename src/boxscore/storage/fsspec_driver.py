"""The driver for any other fsspec filesystem."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from boxscore.errors import InputError
from boxscore.storage.driver import UNKNOWN_VERSION, ConflictError, File, UnavailableError

if TYPE_CHECKING:
    import fsspec

_VERSION_FIELDS = ("ETag", "etag", "mtime", "last_modified", "created")


def open_filesystem(url: str) -> "tuple[fsspec.AbstractFileSystem, str]":
    """Return the filesystem of `url`, and the path of `url` in it."""
    import fsspec

    try:
        # A cached instance would keep the endpoint and the keys of an earlier call.
        return fsspec.url_to_fs(url, use_listings_cache=False, skip_instance_cache=True)
    except (ImportError, ValueError) as error:
        raise InputError(
            f"No driver opens {url}: {str(error).rstrip('.')}. Correct the URL, or install its fsspec driver."
        ) from error


def get_modified_time(info: dict[str, Any]) -> int | None:
    """Return the modification time in an fsspec `info` in microseconds since 1970, or None."""
    time = info.get("mtime")
    seconds = time.timestamp() if isinstance(time, datetime) else time
    return round(seconds * 1e6) if isinstance(seconds, int | float) else None


class FsspecDriver:
    """fsspec has no conditional write, so `write_if_match` compares and then writes, which is not atomic.

    fsspec's `rm` expands globs, and its `exists` and `find` suppress errors, so none of them is called.
    """

    def __init__(self, url: str) -> None:
        self._url = url
        with self._translate_errors(""):
            self._filesystem, root = open_filesystem(url)
        self._root = root.rstrip("/")

    def validate_access(self) -> None:
        try:
            self.has_key("")
        except OSError as error:
            raise InputError(
                f"Cannot open {self._url}: {error}. Check the URL and the credentials."
            ) from error

    def iter_files(self, prefix: str) -> Iterator[File]:
        for key, info in self._list_entries(prefix):
            if info["type"] == "directory":
                yield from self.iter_files(f"{key}/")
            else:
                yield _describe_file(key, info)

    def find_files(self, keys: Sequence[str]) -> list[File | None]:
        def find_file(key: str) -> File | None:
            try:
                info = self._find_info(key)
            except PermissionError:
                return key, 0, UNKNOWN_VERSION, None
            return _describe_file(key, info) if info and info["type"] != "directory" else None

        return [*map(find_file, keys)]

    def has_key(self, key: str) -> bool:
        return self._find_info(key) is not None

    def read(self, key: str) -> bytes:
        with self._translate_errors(key):
            return self._filesystem.cat_file(f"{self._root}/{key}")

    def read_with_etag(self, key: str) -> tuple[bytes, str]:
        data = self.read(key)
        return data, _compute_etag(data)

    def write(self, key: str, data: bytes) -> None:
        with self._translate_errors(key):
            self._filesystem.pipe_file(self._create_parent(key), data)

    def upload_file(self, key: str, path: Path) -> None:
        with self._translate_errors(key):
            self._filesystem.put_file(str(path), self._create_parent(key))

    def write_if_match(self, key: str, data: bytes, etag: str | None) -> str:
        if etag != (_compute_etag(self.read(key)) if self.has_key(key) else None):
            raise ConflictError(f"{self._url}/{key}")
        self.write(key, data)
        return _compute_etag(data)

    def remove_key(self, key: str) -> None:
        if info := self._find_info(key):
            self._remove_entry(key, info)

    def _remove_entry(self, key: str, info: dict[str, Any]) -> None:
        if info["type"] != "directory" or info.get("islink"):
            with self._translate_errors(key):
                self._filesystem.rm_file(f"{self._root}/{key}")
            return
        for entry in self._list_entries(f"{key}/" if key else ""):
            self._remove_entry(*entry)
        with suppress(OSError), self._translate_errors(key):  # object stores have no directory to remove
            self._filesystem.rmdir(f"{self._root}/{key}")

    def _find_info(self, key: str) -> dict[str, Any] | None:
        with suppress(FileNotFoundError, NotADirectoryError), self._translate_errors(key):
            return self._filesystem.info(f"{self._root}/{key}")
        return None

    def _list_entries(self, prefix: str) -> list[tuple[str, dict[str, Any]]]:
        """Return the key and the fsspec info of each file and directory directly below `prefix`."""
        infos = []
        with suppress(FileNotFoundError, NotADirectoryError), self._translate_errors(prefix):
            infos = self._filesystem.ls(f"{self._root}/{prefix}", detail=True)
        keys = [info["name"].removeprefix(self._root).strip("/") for info in infos]
        return [(key, info) for key, info in zip(keys, infos, strict=True) if key and key.startswith(prefix)]

    def _create_parent(self, key: str) -> str:
        """Create the parent directory of `key`, and return the path of `key`."""
        path = f"{self._root}/{key}"
        self._filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
        return path

    @contextmanager
    def _translate_errors(self, key: str) -> Iterator[None]:
        try:
            yield
        except (OSError, InputError):
            raise
        except Exception as error:  # each fsspec driver has its own exception types
            raise UnavailableError(
                f"The request for {self._url}/{key} failed ({type(error).__name__}: {error})"
            ) from error


def _describe_file(key: str, info: dict[str, Any]) -> File:
    version = next((info[field] for field in _VERSION_FIELDS if info.get(field)), "")
    return (
        key,
        info["size"],
        version if "ETag" in info else f"{info['size']}-{version}",
        get_modified_time(info),
    )


def _compute_etag(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
