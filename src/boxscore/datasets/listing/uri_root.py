"""The root of a dataset whose keys are absolute URIs, in any number of directories and buckets."""

import os
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from boxscore.storage import BROKEN_LINK, Directory
from boxscore.storage.directory import reject_credentials
from boxscore.storage.driver import File

URI_ROOT_URL = "uris://"


class UriRoot(Directory):
    """A read-only `Directory` whose keys are the results of `normalize_uri`."""

    def __init__(self) -> None:
        super().__init__(URI_ROOT_URL)
        # The probe of a bucket's root would fail for a user who may read only some of its prefixes.
        self._get_directory = cache(lambda url: Directory(url, validate_access=False))

    def __reduce__(self) -> tuple[Any, ...]:
        return UriRoot, ()

    def get_uri(self, key: str) -> str:
        return key

    def get_uris(self, keys: pa.ChunkedArray) -> pa.ChunkedArray:
        return keys

    def contains_directory(self, other: Directory) -> bool:
        return False

    def read(self, key: str) -> bytes:
        url, path = split_uri(key)
        return self._get_directory(url).read(path)

    def describe_files(self, keys: Sequence[str]) -> Iterator[File]:
        """Yield the listing of each of the sorted `keys`. A missing file has the version `BROKEN_LINK`."""
        for url, group in groupby(keys, lambda key: split_uri(key)[0]):
            uris = [*group]
            files = self._get_directory(url).find_files([split_uri(uri)[1] for uri in uris])
            for uri, file in zip(uris, files, strict=True):
                yield (uri, *file[1:]) if file else (uri, 0, BROKEN_LINK, None)


def normalize_uri(text: str, base_url: str) -> str:
    """Return `text` as an absolute path or a URL. A relative path starts at the directory `base_url`."""
    scheme, is_url, rest = text.partition("://")
    if is_url and scheme.lower() != "file":
        reject_credentials(text)
        return f"{scheme.lower()}://{rest}"
    path = unquote(rest.removeprefix("localhost")) if is_url else os.path.expanduser(text)
    if "://" in base_url and not path.startswith("/"):
        url, directory = split_uri(base_url)
        return url + os.path.normpath(os.path.join("/", directory, path))
    return os.path.normpath(os.path.join(base_url, path))


def split_uri(uri: str) -> tuple[str, str]:
    """Return the URL of the bucket of `uri`, or `/` for a local path, and the key below it."""
    if uri.startswith("/"):
        return "/", uri[1:]
    scheme, _, rest = uri.partition("://")
    bucket, _, key = rest.partition("/")
    return f"{scheme}://{bucket}", key
