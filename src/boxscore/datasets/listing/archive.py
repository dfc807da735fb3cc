"""Read a ZIP file through the `Directory` interface."""

import calendar
import os
import threading
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO

from boxscore.core.images import IMAGE_SUFFIXES, UnreadableImageError, open_image
from boxscore.datasets.listing.uri_root import URI_ROOT_URL, UriRoot
from boxscore.datasets.paths import get_basename, get_parent
from boxscore.errors import InputError
from boxscore.storage import Directory
from boxscore.storage.driver import File

_MAX_MEMBER_BYTES = 2 * 2**30
# A member that exceeds both limits is a decompression bomb, unless its image header explains its size.
_MAX_UNCHECKED_BYTES, _MAX_COMPRESSION_RATIO = 32 << 20, 100
_HEADER_BYTES = 1 << 20
_MAX_BYTES_PER_BAND = 4


def open_dataset_root(location: str | os.PathLike[str]) -> Directory:
    """Open `location`: a directory, a ZIP file, or a YOLO YAML file, which stands for its directory."""
    directory = Directory(location)
    if directory.url == URI_ROOT_URL:
        return UriRoot()
    if is_config_file(directory.url):
        return Directory(directory.url.rpartition("/")[0] or "/")
    return (
        ZipDirectory(location) if directory.url.lower().endswith(".zip") and is_file(directory) else directory
    )


def is_config_file(location: str) -> bool:
    return location.lower().endswith((".yaml", ".yml"))


def is_file(location: Directory) -> bool:
    if location.is_local:
        return os.path.isfile(location.url)
    return location.has_key("") and location.filesystem.isfile(location.url)


class ZipDirectory(Directory):
    """A read-only ZIP file. Members are extracted in memory; keys omit a single top-level directory."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        super().__init__(location)
        self._open_lock = threading.Lock()
        self._contents: tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]] | None = None

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return ZipDirectory, (self.url,)

    def iter_files(self, prefix: str = "") -> Iterator[File]:
        start = f"{prefix.rstrip('/')}/" if prefix else ""
        return (
            (key, member.file_size, f"{member.file_size}-{member.CRC:08x}", _get_modified_time(member))
            for key, member in self._get_contents()[1].items()
            if key.startswith(start)
        )

    def has_key(self, key: str) -> bool:
        return key in self._get_contents()[1]

    def read(self, key: str) -> bytes:
        """Return a member's bytes. Raise `FileNotFoundError` if it cannot be extracted, as no retry helps.

        Raise `UnreadableImageError` for a decompression bomb that is named like an image.
        """
        archive, members = self._get_contents()
        if key not in members:
            raise FileNotFoundError(f"{self.url} does not contain {key}")
        if members[key].file_size > _MAX_MEMBER_BYTES:
            raise FileNotFoundError(f"{key} unpacks to more than the limit of 2 GB; unpack {self.url} first")
        try:
            _reject_decompression_bomb(archive, members[key])
            with archive.open(members[key]) as stream:
                # An unbounded read would inflate the whole stream, even if it exceeds the declared size.
                return stream.read(members[key].file_size)
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise FileNotFoundError(f"{key} cannot be unpacked from {self.url}: {error}") from error

    def _get_contents(self) -> tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]:
        with self._open_lock:
            if self._contents is None:
                # A small block, as members are read in no particular order.
                file = self.url if self.is_local else self.filesystem.open(self.url, block_size=2**18)
                archive = _open_archive(file, self.url)
                self._contents = archive, _index_members(archive)
            return self._contents


def _get_modified_time(member: zipfile.ZipInfo) -> int | None:
    """Return microseconds since 1970. A ZIP file stores no time zone, so UTC is assumed."""
    try:
        return calendar.timegm(member.date_time) * 10**6
    except ValueError:  # some tools write zeros
        return None


def _reject_decompression_bomb(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
    """Raise if `member` is implausibly large, after extracting at most `_HEADER_BYTES` of it."""
    if member.file_size <= max(_MAX_UNCHECKED_BYTES, _MAX_COMPRESSION_RATIO * member.compress_size):
        return
    reason = (
        f"{member.filename} expands from {member.compress_size:,} to {member.file_size:,} bytes, which "
        f"exceeds the compression ratio limit of {_MAX_COMPRESSION_RATIO}. If it is valid, unzip the data"
    )
    if not member.filename.lower().endswith(IMAGE_SUFFIXES):
        raise FileNotFoundError(reason)
    with archive.open(member) as stream:
        try:
            image = open_image(stream.read(_HEADER_BYTES))
        except UnreadableImageError as error:
            raise UnreadableImageError(f"{error}; {reason}") from None
    pixel_bytes = image.width * image.height * len(image.getbands()) * _MAX_BYTES_PER_BAND
    if member.file_size > _MAX_UNCHECKED_BYTES + pixel_bytes:
        raise UnreadableImageError(f"its header declares only {image.width}×{image.height} pixels; {reason}")


def _open_archive(file: str | IO[bytes], url: str) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(file, metadata_encoding="utf-8")  # macOS writes UTF-8 without the flag
    except zipfile.BadZipFile as error:
        raise InputError(f"{url} is not a complete ZIP file. Download or create it again.") from error
    except UnicodeDecodeError as error:
        name = error.object.decode(errors="backslashreplace")
        raise InputError(
            f"In {url}, the member name {name} is not UTF-8. Unpack it, and pass the extracted directory."
        ) from None


def _index_members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    members = {member.filename.replace("\\", "/").removeprefix("./"): member for member in archive.infolist()}
    # A key may become the path of an output, so `..` is excluded. Hidden files are ignored.
    keys = sorted(
        key
        for key in members
        if not key.endswith("/") and not key.startswith(("/", ".", "__MACOSX/")) and "/../" not in key
    )
    top_directories = {key[: key.find("/") + 1] for key in keys}
    common_prefix = top_directories.pop() if len(top_directories) == 1 else ""
    return {key.removeprefix(common_prefix): members[key] for key in keys}


def get_dataset_name(data: Directory) -> str:
    """Return the name from which the default output directory of `data` is derived."""
    if data.url == URI_ROOT_URL:
        return "uris"
    url = get_parent(data.url) if is_config_file(data.url) else data.url
    return get_basename(url).removesuffix(".zip")
