"""A read-only fsspec filesystem over a `BucketDriver`, which shares its configuration and retries."""

from typing import Any

from fsspec import AbstractFileSystem

from boxscore.storage.bucket import BucketDriver
from boxscore.storage.driver import File


class BucketFileSystem(AbstractFileSystem):
    """Paths are URLs that start with `url`."""

    cachable = False

    def __init__(self, url: str, driver: BucketDriver) -> None:
        super().__init__()
        self._url, self._driver = url, driver

    def ls(self, path: str, detail: bool = True, **kwargs: Any) -> list[Any]:
        key = self._get_key(path)
        files, directories = self._driver.list_level(f"{key}/" if key else "")
        entries = [*map(self._describe_file, files), *map(self._describe_directory, directories)]
        return entries if detail else [entry["name"] for entry in entries]

    def info(self, path: str, **kwargs: Any) -> dict[str, Any]:
        key = self._get_key(path)
        if file := self._driver.find_file(key):
            return self._describe_file(file)
        if self._driver.has_key(key):
            return self._describe_directory(key)
        raise FileNotFoundError(f"{path} does not exist")

    def isfile(self, path: str) -> bool:
        """Unlike fsspec's default, raise an error if the request fails."""
        return self._driver.find_file(self._get_key(path)) is not None

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **kwargs: Any) -> bytes:
        if start is None or end is None or min(start, end) < 0:
            start, end, _ = slice(start, end).indices(self.size(path))
        return self._driver.read_range(self._get_key(path), start, end) if start < end else b""

    def _get_key(self, path: str) -> str:
        return path.removeprefix(self._url).strip("/")

    def _describe_file(self, file: File) -> dict[str, Any]:
        key, size, version, modified_time = file
        name, seconds = f"{self._url}/{key}".rstrip("/"), modified_time and modified_time / 1e6
        return {"name": name, "type": "file", "size": size, "ETag": version, "mtime": seconds}

    def _describe_directory(self, key: str) -> dict[str, Any]:
        return {"name": f"{self._url}/{key}".rstrip("/"), "type": "directory", "size": 0}
