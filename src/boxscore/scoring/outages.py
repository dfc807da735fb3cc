"""The rule that stops scoring when the data's storage is unavailable."""

from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from boxscore.datasets.failures import UNAVAILABLE
from boxscore.errors import BoxscoreError
from boxscore.storage import Directory

MAX_CONSECUTIVE_UNAVAILABLE = 256


@dataclass
class OutageDetector:
    """Counts the consecutive images of `root` that could not be read because it is unavailable."""

    root: Directory
    max_count: int = field(default_factory=lambda: MAX_CONSECUTIVE_UNAVAILABLE)
    _count: int = 0
    _last_error: str | None = None

    def record_batch(self, row_count: int, unavailable_count: int, last_error: str | None) -> None:
        self._count = self._count + row_count if unavailable_count == row_count else 0
        self._last_error = last_error

    def require_no_outage(self) -> None:
        """Raise `BoxscoreError` once `max_count` consecutive reads have failed."""
        if self._count >= self.max_count:
            raise BoxscoreError(
                f"{self.root} is unavailable: {self._count:,} consecutive reads failed. "
                f"Last error: {self._last_error}"
            )


def count_unavailable(images: pa.Table) -> int:
    return pc.sum(pc.equal(images["failure"], UNAVAILABLE), min_count=0).as_py()
