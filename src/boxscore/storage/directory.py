"""`Directory`, the interface through which all files are accessed."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import unquote

from boxscore.errors import InputError
from boxscore.storage.disk import DiskDriver
from boxscore.storage.driver import Driver, File

if TYPE_CHECKING:
    import fsspec
    import pyarrow as pa

    from boxscore.storage.bucket import BucketDriver

_S3_SCHEMES = ("s3://", "s3a://")
_GCS_SCHEMES = ("gs://", "gcs://")
_AZURE_SCHEMES = ("az://", "abfs://", "abfss://")
_CREDENTIALS = re.compile(
    r"""://[^/@:]*:(?!\d+/|//)[^@]*@    # user:password@, where the password may hold slashes
      | \b(s3a?|https?)://[^/]*@        # a token as the user
      | ://.*\?.*=                      # a signed query""",
    re.VERBOSE | re.IGNORECASE,
)


class Directory:
    """A local directory or an object-store prefix, whose files have `/`-separated keys.

    It is pickled as its URL, so no credentials are sent to workers.
    """

    def __init__(self, location: str | os.PathLike[str], *, validate_access: bool = True) -> None:
        text = os.fspath(location)
        scheme, is_url, rest = text.partition("://")
        reject_credentials(text)
        self._validates_access = validate_access
        if is_url and scheme.lower() == "file":
            text, is_url = unquote(rest.removeprefix("localhost")), ""
        self.is_local = not is_url
        self.url = (
            f"{scheme.lower()}://{rest.rstrip('/')}" if is_url else str(Path(text).expanduser().resolve())
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Directory, (self.url,), {"_validates_access": False}

    def __str__(self) -> str:
        return self.url

    @property
    def is_bucket(self) -> bool:
        return self.url.startswith(_S3_SCHEMES + _GCS_SCHEMES + _AZURE_SCHEMES)

    @cached_property
    def filesystem(self) -> "fsspec.AbstractFileSystem":
        """An fsspec filesystem for reading the same storage. Its paths are those of `get_uri`."""
        if self.is_bucket:
            from boxscore.storage.bucket_filesystem import BucketFileSystem

            return BucketFileSystem(self.url, cast("BucketDriver", self._driver))
        from boxscore.storage.fsspec_driver import open_filesystem

        return open_filesystem(self.url)[0]

    @cached_property
    def _driver(self) -> Driver:
        driver = _create_driver(self)
        # The first request fails fast on a wrong configuration. A worker's copy retries through an outage.
        if self._validates_access:
            driver.validate_access()
        return driver

    def get_uri(self, key: str) -> str:
        return f"{self.url}/{key}"

    def get_uris(self, keys: "pa.ChunkedArray") -> "pa.ChunkedArray":
        """Return `get_uri` of each of `keys`."""
        import pyarrow.compute as pc

        return pc.binary_join_element_wise(self.url, keys, "/")

    def contains_directory(self, other: "Directory") -> bool:
        """Return whether `other` is this directory or one of its descendants."""
        return other.get_uri("").startswith(self.get_uri(""))

    def list_files(self, prefix: str = "") -> "pa.Table":
        """Return the `LISTING` row of every file below `prefix`, sorted by path."""
        from boxscore.storage.listing import build_listing

        return build_listing(self.iter_files(prefix))

    def iter_files(self, prefix: str = "") -> Iterator[File]:
        """Yield the files below `prefix` in any order. One may repeat if files are deleted meanwhile."""
        return self._driver.iter_files(f"{prefix.rstrip('/')}/" if prefix else "")

    def find_files(self, keys: Sequence[str]) -> list[File | None]:
        """Return the listing of each of the sorted `keys`: None if absent, `UNKNOWN_VERSION` if denied."""
        return self._driver.find_files(keys)

    def has_key(self, key: str) -> bool:
        """Return whether `key` is a file or a subdirectory."""
        return self._driver.has_key(key.rstrip("/"))

    def read(self, key: str) -> bytes:
        """Return the bytes of `key`.

        Raises `FileNotFoundError`, `PermissionError`, `ArchivedError`, or another, transient `OSError`.
        """
        return self._driver.read(key)

    def read_range(self, key: str, start: int, end: int, version: str) -> bytes:
        """Return the bytes of `key` in a bucket, from offset `start` up to, but excluding, `end`.

        Raises `ConflictError` if the file no longer has the listed `version`.
        """
        return cast("BucketDriver", self._driver).read_range(key, start, end, version)

    def read_with_etag(self, key: str) -> tuple[bytes, str]:
        """Return the bytes of `key`, and the ETag that `write_if_match` requires to replace them."""
        return self._driver.read_with_etag(key)

    def write(self, key: str, data: bytes) -> None:
        """Write `data` to `key` atomically."""
        self._driver.write(self._validate_key(key), data)

    def upload_file(self, key: str, path: Path) -> None:
        """Copy the local file `path` to `key` atomically, without loading it into memory."""
        self._driver.upload_file(self._validate_key(key), path)

    def write_if_match(self, key: str, data: bytes, etag: str | None) -> str:
        """Write `data` if `key` still has `etag` (None: does not exist), and return the new ETag.

        Raises `ConflictError` otherwise.
        """
        return self._driver.write_if_match(self._validate_key(key), data, etag)

    def remove_key(self, key: str) -> None:
        """Delete the file or subdirectory `key`, if it exists."""
        self._driver.remove_key(self._validate_key(key).rstrip("/"))

    def _validate_key(self, key: str) -> str:
        if key.startswith("/") or ".." in key.split("/"):
            raise InputError(
                f"Refusing to change key={key!r} in {self}: a key must be relative, without a '..' segment."
            )
        return key


def reject_credentials(location: str) -> None:
    if _CREDENTIALS.search(location):
        raise InputError(
            f"The {location.partition('://')[0]}:// URL contains credentials or a query, which the results "
            "would store. Remove them, and supply credentials through the environment or a profile."
        )


def read_file(
    location: str | os.PathLike[str], open_directory: Callable[[str], Directory] = Directory
) -> bytes:
    """Return the bytes of the file at `location`, a path or a URL."""
    directory, _, key = Directory(location).url.rpartition("/")
    return open_directory(directory or "/").read(key)


def _create_driver(directory: Directory) -> Driver:
    if directory.is_local:
        return DiskDriver(directory.url)
    if directory.url.startswith(_S3_SCHEMES):
        from boxscore.storage.s3 import S3Driver

        return S3Driver(directory.url)
    if directory.url.startswith(_GCS_SCHEMES + _AZURE_SCHEMES):
        from boxscore.storage.clouds import AzureDriver, GcsDriver

        return (
            GcsDriver(directory.url) if directory.url.startswith(_GCS_SCHEMES) else AzureDriver(directory.url)
        )
    from boxscore.storage.fsspec_driver import FsspecDriver

    return FsspecDriver(directory.url)
