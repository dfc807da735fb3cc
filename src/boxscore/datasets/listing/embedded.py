"""List and read the images that are embedded in Parquet files, as in a Hugging Face dataset.

Row 12 of `train.parquet`, whose image has the path `cat.jpg`, has the key `train.parquet/0000012-cat.jpg`.
"""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import accumulate, chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from boxscore.core.images import IMAGE_SUFFIXES, UnreadableImageError
from boxscore.core.spill import SpilledTable, iter_sorted
from boxscore.datasets.paths import get_basename, has_suffix, normalize_separators
from boxscore.storage import Directory
from boxscore.storage.driver import File
from boxscore.storage.listing import LISTING, iter_listing

EMBEDDED_KEY = re.compile(r"(?i)(.*\.parquet)/(\d{7,})-[^/]*")
_CACHED_ROW_GROUP_COUNT = 2


class InvalidParquetError(Exception):
    """A file was fetched, but is not valid Parquet."""


@contextmanager
def open_parquet(directory: Directory, key: str) -> Iterator[pq.ParquetFile]:
    """Open `key`, and fetch only the columns that are read. A ZIP member is extracted whole."""
    uri = directory.get_uri(key)
    if ".zip/" in uri.lower():
        stream = pa.BufferReader(directory.read(key))
    else:
        stream = pa.OSFile(uri) if directory.is_local else directory.filesystem.open(uri, cache_type="none")
    with stream:
        try:
            yield pq.ParquetFile(stream, pre_buffer=False)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise InvalidParquetError(f"{uri} is not a valid Parquet file ({error})") from None


def group_shards(listing: pa.Table) -> list[list[str]]:
    """Group the keys of the Parquet files in `listing` that differ only in digits, and so share a schema."""
    groups: dict[str, list[str]] = {}
    for key in listing["path"].filter(has_suffix(listing["path"], (".parquet",))).to_pylist():
        groups.setdefault(re.sub(r"\d+", "", key), []).append(key)
    return [*groups.values()]


def find_image_column(parquet: pq.ParquetFile) -> str | None:
    """Return the column of `{bytes, path}` structs that contains the images, or None."""
    names = [
        field.name
        for field in parquet.schema_arrow
        if pa.types.is_struct(field.type)
        and {child.name for child in field.type} == {"bytes", "path"}
        and not re.search("audio|video|pdf", field.name)  # these features have the same struct
    ]
    return min(names, key=lambda name: name != "image", default=None)


def list_image_names(parquet: pq.ParquetFile, key: str, column: str) -> list[str]:
    """Return the path of each row's image, relative to the directory that contains the file `key`."""
    paths = pc.struct_field(parquet.read([f"{column}.path"])[column], "path").to_pylist()
    if not _has_image_bytes(parquet, column):
        return [path or "" for path in paths]
    names = (get_basename(normalize_separators(path or "image")) for path in paths)
    # The suffix only marks the key as an image: the decoder detects the format from the content.
    return [
        f"{get_basename(key)}/{row:07}-{name}{'' if name.lower().endswith(IMAGE_SUFFIXES) else '.jpg'}"
        for row, name in enumerate(names)
    ]


def add_embedded_images(root: Directory, images: SpilledTable, other_files: pa.Table) -> SpilledTable:
    """Return `images` with a row for each image that is embedded in a Parquet file of `other_files`."""
    embedded = SpilledTable(iter_listing(_iter_embedded_images(root, other_files)), LISTING)
    if not embedded:
        return images
    return SpilledTable(iter_sorted(chain(images.iter_batches(), embedded.iter_batches()), "path"), LISTING)


def _iter_embedded_images(root: Directory, listing: pa.Table) -> Iterator[File]:
    shards = listing.filter(has_suffix(listing["path"], (".parquet",)))
    keys, times = shards["path"].to_pylist(), shards["modified_at"].cast(pa.int64()).to_pylist()
    versions, modified_times = (
        dict(zip(keys, values, strict=True)) for values in (shards["version"].to_pylist(), times)
    )
    for keys in group_shards(shards):
        for key in keys:
            # An invalid file stays in the listing, so it is reported with the other unused files.
            with suppress(InvalidParquetError, FileNotFoundError), open_parquet(root, key) as parquet:
                if not (column := find_image_column(parquet)) or not _has_image_bytes(parquet, column):
                    break
                parent = key.removesuffix(get_basename(key))
                names = list_image_names(parquet, key, column)
                for row, name in enumerate(names):
                    yield parent + name, 0, f"{versions[key]}-{row}", modified_times[key]


class EmbeddedImageReader:
    """Reads embedded images by key. It is thread-safe, and caches the most recent row groups."""

    def __init__(self, root: Directory) -> None:
        self._root, self._lock = root, threading.Lock()
        self._get_row_offsets = lru_cache(maxsize=None)(self._read_row_offsets)
        self._get_row_group = lru_cache(_CACHED_ROW_GROUP_COUNT)(self._read_row_group)

    def __reduce__(self) -> tuple[type, tuple[Directory]]:
        return EmbeddedImageReader, (self._root,)

    def read(self, key: str) -> bytes:
        """Return the bytes of the image `key`, which matches `EMBEDDED_KEY`."""
        file_key, _, name = key.rpartition("/")
        row = int(name.partition("-")[0])
        with self._lock:
            try:
                offsets = self._get_row_offsets(file_key)
                if row >= offsets[-1]:
                    raise FileNotFoundError(f"{self._root.get_uri(file_key)} has no image in row {row}")
                index = int(np.searchsorted(offsets, row, side="right")) - 1
                data: bytes | None = self._get_row_group(file_key, index)[row - offsets[index]].as_py()
            except InvalidParquetError as error:
                raise UnreadableImageError(str(error)) from None
        if data is None:
            raise UnreadableImageError(f"row {row} of {file_key} has no image bytes")
        return data

    def _read_row_offsets(self, key: str) -> list[int]:
        with open_parquet(self._root, key) as parquet:
            group_count = parquet.num_row_groups if find_image_column(parquet) else 0
            return [
                0,
                *accumulate(parquet.metadata.row_group(index).num_rows for index in range(group_count)),
            ]

    def _read_row_group(self, key: str, index: int) -> pa.ChunkedArray:
        with open_parquet(self._root, key) as parquet:
            column = find_image_column(parquet)
            return pc.struct_field(parquet.read_row_group(index, [f"{column}.bytes"])[column], "bytes")


def _has_image_bytes(parquet: pq.ParquetFile, column: str) -> bool:
    """Return False if the footer shows that every row has only a path, which refers to a separate file."""
    metadata = parquet.metadata
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    return any(
        chunk.path_in_schema == f"{column}.bytes"
        and (chunk.statistics is None or chunk.statistics.null_count != group.num_rows)
        for group in groups
        for chunk in map(group.column, range(group.num_columns))
    )
