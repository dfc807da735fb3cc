"""The driver for a prefix in an object store, through obstore. Each cloud has a subclass."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

import obstore
from obstore import exceptions

from boxscore.errors import InputError
from boxscore.storage.driver import UNKNOWN_VERSION, WORK_DIRECTORY, ConflictError, File
from boxscore.storage.parallel_listing import iter_files_concurrently
from boxscore.storage.retries import RequestError, RetryPolicy

RETRY_TIMEOUT_SECONDS = 120.0
"""How long timeouts, connection errors, throttling and server errors are retried."""
PROBE_TIMEOUT_SECONDS = 2.0
"""The retry timeout of the first request, whose failure usually means a wrong configuration."""
READ_TIMEOUT_SECONDS = 20.0

_MIN_UPLOAD_BYTES_PER_SECOND = 2**14
_PART_BYTES, _CONCURRENT_PARTS, _PART_RETRIES = 5 * 2**20, 12, 5
_KEYS_PER_PAGE = 1000
_MIN_HITS_PER_PAGE = 32
"""A page of a listing costs about as much as this many HEAD requests."""
_MAX_CONCURRENT_LOOKUPS = 32

ObjectMetadata = Any
"""A mapping with the keys `path`, `size`, `e_tag` and `last_modified`. A `path` starts at the bucket."""


class BucketDriver(ABC):
    etag_field = "e_tag"
    """The metadata field that conditional writes compare."""
    max_listing_cursors = 16
    """It must be 1 unless the server can start a listing after a given key."""

    def __init__(self, url: str) -> None:
        self._url = url
        scheme, _, location = url.partition("://")
        self._bucket, _, path = location.partition("/")
        if not self._bucket:
            raise InputError(f"{url} has no valid bucket name. Write it as {scheme}://BUCKET/PREFIX.")
        self._root = f"{path}/" if path else ""
        self._stores: dict[tuple[timedelta, int], Any] = {}
        self._retry_policy = RetryPolicy(self._reload_credentials)

    @abstractmethod
    def _create_store(self, client_options: Any, retry_config: Any) -> Any:
        """Return an obstore store for the root of the bucket."""

    @abstractmethod
    def _suggest_remedy(self, error: RequestError) -> str:
        """Return advice for a configuration with which the first request fails."""

    def _reload_credentials(self) -> None:
        self._stores = {}

    def _format_version(self, metadata: ObjectMetadata) -> str:
        return f"{metadata['size']}-{metadata['e_tag']}"

    def _parse_etag(self, version: str) -> str:
        return version.partition("-")[2]

    def validate_access(self) -> None:
        def send_probe() -> None:
            with self._translate_errors():
                obstore.list_with_delimiter(self._get_store(), f"{self._root}{WORK_DIRECTORY}/probe")

        if {"", ".", ".."} & set(self._root.split("/")[:-1]):
            raise InputError(f"{self._url} is not a valid object path. Remove any '//', '.' or '..'.")
        try:
            self._retry_policy.run_request(send_probe, PROBE_TIMEOUT_SECONDS)
        except RequestError as error:
            if not (error.is_transient and error.status and error.status >= 400):
                raise InputError(
                    f"Cannot open {self._url} ({error}). {self._suggest_remedy(error)}"
                ) from None

    def iter_files(self, prefix: str) -> Iterator[File]:
        return iter_files_concurrently(
            partial(self._iter_file_pages, prefix),
            prefix,
            page_size=_KEYS_PER_PAGE,
            max_cursors=self.max_listing_cursors,
        )

    def _iter_file_pages(self, prefix: str, last_key: str) -> Iterator[list[File]]:
        start, last_path = self._root + prefix, last_key and self._root + last_key
        pages: Iterator[Sequence[ObjectMetadata]] | None = None

        def fetch_page() -> Sequence[ObjectMetadata] | None:
            """A failed iterator is discarded, so that a retry resumes after `last_path`."""
            nonlocal pages
            current_pages, pages = pages or self._iter_pages(start, last_path), None
            page = next(current_pages, None)
            pages = current_pages
            return page

        while (page := self._send_request(prefix, fetch_page)) is not None:
            yield [*self._select_files(page, start)]
            last_path = max([last_path, *(metadata["path"] for metadata in page)])

    def list_level(self, prefix: str) -> tuple[list[File], list[str]]:
        """Return the files directly below `prefix`, and the keys of its subdirectories."""
        start = self._root + prefix
        objects, directories = self._send_request(prefix, lambda: self._list_level(start))
        return [*self._select_files(objects, start)], [path[len(self._root) :] for path in directories]

    def find_file(self, key: str) -> File | None:
        """Return the listing of the object `key`, or None if there is none."""
        path = (self._root + key).rstrip("/")
        with suppress(FileNotFoundError):
            if path:
                metadata = self._send_request(key, lambda: self._fetch_object_metadata(path))
                return self._describe_object(key, metadata)
        return None

    def find_files(self, keys: Sequence[str]) -> list[File | None]:
        listed: dict[str, File] = {}

        def find_file(key: str) -> File | None:
            try:
                return self.find_file(key)
            except PermissionError:
                return key, 0, UNKNOWN_VERSION, None

        with ThreadPoolExecutor(_MAX_CONCURRENT_LOOKUPS) as pool:
            for files in pool.map(self._find_by_listing, batched(keys, _KEYS_PER_PAGE)):
                listed |= files
            others = pool.map(find_file, [key for key in keys if key not in listed])
            return [listed.get(key) or next(others) for key in keys]

    def _find_by_listing(self, keys: Sequence[str]) -> dict[str, File]:
        """Return some of the sorted `keys`, from the pages after the first key while those have many."""
        files: dict[str, File] = {}
        if len(keys) <= _MIN_HITS_PER_PAGE or self.max_listing_cursors == 1:
            return files
        directory = os.path.commonpath(
            [keys[0].rpartition("/")[0].lstrip("/"), keys[-1].rpartition("/")[0].lstrip("/")]
        )
        expected = set(keys)
        with suppress(PermissionError, FileNotFoundError):
            for page in self._iter_file_pages(directory and f"{directory}/", keys[0]):
                files |= (hits := {file[0]: file for file in page if file[0] in expected})
                if len(hits) < _MIN_HITS_PER_PAGE or keys[-1] in hits:
                    break
        return files

    def has_key(self, key: str) -> bool:
        return (
            not self._root + key
            or bool(self.find_file(key))
            or any(self.iter_files(f"{key}/" if key else ""))
        )

    def read(self, key: str) -> bytes:
        return self.read_with_etag(key)[0]

    def read_with_etag(self, key: str) -> tuple[bytes, str]:
        return self._send_request(key, lambda: self._get_object(self._root + key))

    def read_range(self, key: str, start: int, end: int, version: str | None = None) -> bytes:
        path = (self._root + key).rstrip("/")
        options: Any = {"range": (start, end)} | ({"if_match": self._parse_etag(version)} if version else {})

        def get_range() -> bytes:
            try:
                return obstore.get(self._get_store(), path, options=options).bytes().to_bytes()
            except exceptions.PreconditionError:
                raise ConflictError(f"{self._url}/{key}") from None

        return self._send_request(key, get_range)

    def write(self, key: str, data: bytes) -> None:
        self._send_request(key, lambda: self._put_object(self._root + key, data))

    def upload_file(self, key: str, path: Path) -> None:
        in_flight_bytes = min(path.stat().st_size, _PART_BYTES * _CONCURRENT_PARTS)

        def put_parts() -> None:
            store = self._get_store(in_flight_bytes, _PART_RETRIES)
            obstore.put(
                store, self._root + key, path, chunk_size=_PART_BYTES, max_concurrency=_CONCURRENT_PARTS
            )

        self._send_request(key, put_parts)

    def write_if_match(self, key: str, data: bytes, etag: str | None) -> str:
        path = self._root + key
        mode: Any = {self.etag_field: etag} if etag else "create"

        def put_conditionally() -> str:
            with suppress(exceptions.PreconditionError, exceptions.AlreadyExistsError, FileNotFoundError):
                result: Any = obstore.put(self._get_store(len(data)), path, data, mode=mode)
                return result[self.etag_field] or ""
            stored_data, stored_etag = None, None
            with suppress(FileNotFoundError):
                stored_data, stored_etag = self._get_object(path)
            if stored_data == data:  # an earlier attempt was stored, and its response was lost
                return stored_etag or ""
            if stored_etag == etag:  # the condition holds: a concurrent request caused a 409
                raise RequestError(409)
            raise ConflictError(f"{self._url}/{key}")

        return self._send_request(key, put_conditionally)

    def remove_key(self, key: str) -> None:
        paths = [self._root + file[0] for file in self.iter_files(f"{key}/" if key else "")]
        self._send_request(key, lambda: self._delete_objects(paths or [self._root + key]))

    def _iter_pages(self, start: str, last_path: str) -> Iterator[Sequence[ObjectMetadata]]:
        yield from obstore.list(self._get_store(), start, offset=last_path or None, chunk_size=_KEYS_PER_PAGE)

    def _list_level(self, start: str) -> tuple[Sequence[ObjectMetadata], Sequence[str]]:
        result = obstore.list_with_delimiter(self._get_store(), start)
        return result["objects"], result["common_prefixes"]

    def _fetch_object_metadata(self, path: str) -> ObjectMetadata:
        return obstore.head(self._get_store(), path)

    def _get_object(self, path: str) -> tuple[bytes, str]:
        response: Any = obstore.get(self._get_store(), path)
        etag = response.meta[self.etag_field] or ""
        return response.bytes().to_bytes(), etag

    def _put_object(self, path: str, data: bytes) -> None:
        obstore.put(self._get_store(len(data)), path, data, use_multipart=False)

    def _delete_objects(self, paths: list[str]) -> None:
        try:
            obstore.delete(self._get_store(), paths)
        except FileNotFoundError:  # GCS and Azure stop at an absent object, which a retry can meet
            for path in paths:
                with suppress(FileNotFoundError):
                    obstore.delete(self._get_store(), path)

    def _select_files(self, objects: Sequence[ObjectMetadata], start: str) -> Iterator[File]:
        for metadata in objects:
            path, size = metadata["path"], metadata["size"]
            # obstore drops the slash of a directory marker, which leaves an empty object with no suffix.
            if path.startswith(start) and (
                size or "." in path.rpartition("/")[2] or path.endswith("_SUCCESS")
            ):
                yield self._describe_object(path[len(self._root) :], metadata)

    def _describe_object(self, key: str, metadata: ObjectMetadata) -> File:
        modified_time = round(metadata["last_modified"].timestamp() * 1e6)
        return key, metadata["size"], self._format_version(metadata), modified_time

    def _get_store(self, upload_bytes: int = 0, max_retries: int = 0) -> Any:
        """Return a store whose read timeout allows for sending `upload_bytes` over a slow link.

        obstore's read timeout also runs while a request body is sent. The allowance is rounded down to a
        power of 4, so that few stores and connection pools exist.
        """
        upload_seconds = upload_bytes / _MIN_UPLOAD_BYTES_PER_SECOND
        allowance_seconds = 4 ** int(math.log(upload_seconds, 4)) if upload_seconds >= 4 else 0
        read_timeout = timedelta(seconds=READ_TIMEOUT_SECONDS + allowance_seconds)
        stores, cache_key = self._stores, (read_timeout, max_retries)
        if cache_key not in stores:
            stores[cache_key] = self._create_store(
                {"allow_http": True, "timeout": timedelta(days=1), "read_timeout": read_timeout},
                {"max_retries": max_retries},
            )
        return stores[cache_key]

    def _send_request[T](self, key: str, send_request: Callable[[], T]) -> T:
        """Call `send_request` with retries, and raise its final failure as an `OSError` that names `key`."""

        def attempt_request() -> T:
            with self._translate_errors():
                return send_request()

        try:
            return self._retry_policy.run_request(attempt_request, RETRY_TIMEOUT_SECONDS)
        except RequestError as error:
            raise error.to_os_error(f"{self._url}/{key}") from None
        except (exceptions.InvalidPathError, ValueError) as error:
            raise OSError(
                f"{self._url}/{key} contains a key with '//', '..' or a control character"
            ) from error

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except exceptions.InvalidPathError:
            raise
        except (exceptions.BaseError, OSError) as error:
            raise RequestError.from_obstore(error) from None
