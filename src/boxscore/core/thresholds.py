"""Score thresholds: the lowest score at which a detection of each class is counted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Thresholds:
    """One threshold per class. A class that is not in `by_class` has the `common` threshold."""

    common: float
    by_class: Mapping[str, float] = field(default_factory=dict)

    @property
    def lowest(self) -> float:
        """A score that no class's threshold is below."""
        return min([self.common, *self.by_class.values()])

    def get_threshold(self, label: str) -> float:
        return self.by_class.get(label, self.common)

    def to_array(self, classes: Sequence[str]) -> np.ndarray:
        """Return the float64 threshold (classes,) of each of `classes`, to be indexed by label."""
        return np.array([self.get_threshold(label) for label in classes], float)

    def override(self, min_score: float | Mapping[str, float] | None) -> "Thresholds":
        """Apply `min_score`: a number replaces every threshold, and a mapping only those of its classes."""
        if min_score is None:
            return self
        if isinstance(min_score, Mapping):
            return Thresholds(self.common, {**self.by_class, **min_score})
        return Thresholds(min_score)
