"""The image loader: fetch a file, hash it, decode it, and classify a failure.

A failure is returned as a `LoadFailure`, because each caller has its own policy. Checking skips an unreadable
image and stops at a failed read, training stops, scoring stores an error row, drawing logs a message, and the
report shows a placeholder.
"""

import signal
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from boxscore.artifacts.schemas import Problem
from boxscore.core.images import UnreadableImageError, compute_content_hash
from boxscore.core.prefetch import Prefetcher
from boxscore.core.samples import count_extra_pages
from boxscore.datasets.failures import CHANGED, EXTRA_PAGES, classify_failure
from boxscore.datasets.listing.embedded import EMBEDDED_KEY, EmbeddedImageReader
from boxscore.errors import BoxscoreError
from boxscore.runtime.worker_process import FATAL_STATUS_COLUMN
from boxscore.storage import BROKEN_LINK, Directory


@dataclass(slots=True)
class LoadedImage[T]:
    content_hash: str
    decoded: T
    """The return value of the caller's `decode` function."""
    extra_page_count: int = 0

    def list_problems(self, image: str) -> list[Problem]:
        """Return the problems of the file, whose key is `image`."""
        if not self.extra_page_count:
            return []
        detail = f"only the first of its {self.extra_page_count + 1:,} pages is read; save one file per page"
        return [Problem(image, EXTRA_PAGES, "kept", detail)]


@dataclass(slots=True)
class LoadFailure:
    kind: str
    """One of the problem kinds in `datasets.failures`."""
    error: Exception
    content_hash: str | None = None
    """None if the file was not fetched."""

    @property
    def message(self) -> str:
        return str(self.error) or type(self.error).__name__


@dataclass(slots=True)
class PendingImage:
    """An image file that is not decoded yet. Its fetch may already be running."""

    fetch: Callable[[], bytes]

    def load[T](
        self, decode: Callable[[bytes], T], expected_hash: str | None = None
    ) -> LoadedImage[T] | LoadFailure:
        """Wait for the file, hash it, and call `decode` on its bytes in this thread.

        A file whose hash differs from `expected_hash` is not decoded, and fails as `CHANGED`.
        """
        content_hash = None
        try:
            data = self.fetch()
            content_hash = compute_content_hash(data)
            if expected_hash in (None, content_hash):
                return LoadedImage(content_hash, decode(data), count_extra_pages(data))
        except (UnreadableImageError, OSError, MemoryError) as error:
            return LoadFailure(classify_failure(error), error, content_hash)
        message = f"its content_hash is {content_hash}, but {expected_hash} was expected"
        return LoadFailure(CHANGED, BoxscoreError(message), content_hash)


@dataclass
class ImageLoader:
    """Fetches the images of the dataset at `root`. An entry is a row whose `image` is a key in `root`."""

    root: Directory

    def open(self, entry: Mapping[str, Any]) -> PendingImage:
        """Return the image of `entry`, which `load` fetches. This suits callers that have a thread pool."""
        return PendingImage(partial(self._fetch_bytes, entry))

    def prefetch_images(self, entries: Iterable[Mapping[str, Any]]) -> Iterator[PendingImage]:
        """Yield the image of each entry in order, and fetch later ones in advance if the storage is slow."""
        return map(PendingImage, self.prefetcher(partial(self._fetch_bytes, entry) for entry in entries))

    @cached_property
    def prefetcher(self) -> Prefetcher:
        """Created on first use, so that an unused loader can be pickled and sent to a worker."""
        return Prefetcher(is_slow=not self.root.is_local)

    @cached_property
    def _embedded_reader(self) -> EmbeddedImageReader:
        return EmbeddedImageReader(self.root)

    def _fetch_bytes(self, entry: Mapping[str, Any]) -> bytes:
        # SIGKILL is not evidence of a damaged file, so it is reported as a retryable failure.
        if entry.get(FATAL_STATUS_COLUMN) == -signal.SIGKILL:
            raise MemoryError("its worker process was killed three times, probably for lack of memory")
        if FATAL_STATUS_COLUMN in entry:
            raise UnreadableImageError("opening it crashes the worker process")
        if entry.get("version") == BROKEN_LINK:
            raise UnreadableImageError("it does not exist, or is a broken symbolic link")
        key = entry["image"]
        return self._embedded_reader.read(key) if EMBEDDED_KEY.fullmatch(key) else self.root.read(key)
