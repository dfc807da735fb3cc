"""Ranged reads of the Parquet files in a bucket, for DuckDB and pyarrow."""

import io
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial
from typing import Any

from fsspec import AbstractFileSystem

from boxscore.storage.directory import Directory

_TAIL_BYTES = 64 << 10
"""pyarrow reads this much to find a footer."""
_MAX_CONCURRENT_REQUESTS = 16


class ParquetSnapshot(AbstractFileSystem):
    """A read-only filesystem of listed files, whose paths are their keys or those of `get_path`.

    Each footer is fetched once. Any other read raises `ConflictError` if its file has been rewritten since
    the listing, so two versions are never mixed.
    """

    protocol = "snapshot"
    cachable = False

    def __init__(
        self, directory: Directory, files: Iterable[Mapping[str, Any]], whole_keys: Iterable[str] = ()
    ) -> None:
        """`files` are `LISTING` rows. Those in `whole_keys` are fetched at once, in their latest version."""
        super().__init__()
        self._directory, self._whole_keys = directory, set(whole_keys)
        self.read_error: OSError | None = None
        """The last failure of a ranged read. DuckDB reports it like an error in the query."""
        with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as pool:
            self._readers = dict(pool.map(self._create_reader, files))

    def get_path(self, key: str) -> str:
        """Return the path of `key` for DuckDB."""
        return f"{self.protocol}://{key}"

    def glob(self, path: str, *args: Any, **kwargs: Any) -> list[str]:
        """Return the one path of which `path` is the result of `glob.escape`."""
        return [self._strip_protocol(re.sub(r"\[(.)\]", r"\1", path))]

    def info(self, path: str, **kwargs: Any) -> dict[str, Any]:
        return {"name": path, "type": "file", "size": self._open(path).size}

    def modified(self, path: str) -> datetime:
        """Return a constant, since no file of a snapshot changes."""
        return datetime.fromtimestamp(0, UTC)

    def _open(self, path: str, *args: Any, **kwargs: Any) -> "_RangeReader":
        if (key := self._strip_protocol(path)) not in self._readers:
            raise FileNotFoundError(f"{self._directory.get_uri(key)} is not among the listed files")
        return self._readers[key]()

    def _read_range(self, key: str, version: str, start: int, end: int) -> bytes:
        try:
            return self._directory.read_range(key, start, end, version=version)
        except OSError as error:
            self.read_error = error
            raise

    def _create_reader(self, file: Mapping[str, Any]) -> tuple[str, "partial[_RangeReader]"]:
        key, size = file["path"], file["size"]
        read_range = partial(self._read_range, key, file["version"])
        if size <= _TAIL_BYTES or key in self._whole_keys or not self._directory.is_bucket:
            tail = self._directory.read(key)
            return key, partial(_RangeReader, read_range, len(tail), tail)
        tail = read_range(size - _TAIL_BYTES, size)
        footer_start = size - 8 - int.from_bytes(tail[-8:-4], "little")
        if 0 <= footer_start < size - len(tail):
            tail = read_range(footer_start, size - len(tail)) + tail
        return key, partial(_RangeReader, read_range, size, tail)


class _RangeReader(io.RawIOBase):
    """A file whose last bytes are in memory.

    Each thread has its own position, because DuckDB's threads share a file, and seek and read it unlocked.
    """

    def __init__(self, read_range: Callable[[int, int], bytes], size: int, tail: bytes) -> None:
        self._read_range, self.size, self._tail, self._thread_state = (
            read_range,
            size,
            tail,
            threading.local(),
        )

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return getattr(self._thread_state, "position", 0)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._thread_state.position = offset + (0, self.tell(), self.size)[whence]
        return self.tell()

    def read(self, size: int = -1) -> bytes:
        start, tail_start = self.tell(), self.size - len(self._tail)
        end = self.seek(self.size if size < 0 else min(start + size, self.size))
        head = self._read_range(start, min(end, tail_start)) if start < min(end, tail_start) else b""
        return head + self._tail[max(start - tail_start, 0) : max(end - tail_start, 0)]
