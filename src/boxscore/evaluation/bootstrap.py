"""Seeded 95% confidence intervals from resampling images.

All models use the same resamples, so comparisons between them are paired.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np

_MAX_BLOCKS = 200  # images are resampled in blocks, so the cost does not grow with the image count
_RESAMPLE_COUNT = 2000
_HALF_SAMPLE_COUNT = 200  # a standard deviation requires fewer samples than a quantile


class Interval(NamedTuple):
    """An estimate and its confidence bounds, which are None if there are too few images."""

    value: float | None = None
    low: float | None = None
    high: float | None = None

    @property
    def excludes_zero(self) -> bool:
        return self.low is not None and self.high is not None and not self.low <= 0 <= self.high


class Bootstrap:
    """Resamples of `image_count` images, which are assigned to random blocks."""

    def __init__(self, image_count: int) -> None:
        rng = np.random.default_rng(0)
        self.block_count = min(image_count, _MAX_BLOCKS)
        self.block_index = rng.permutation(image_count) % self.block_count
        sampled_blocks = rng.integers(self.block_count, size=(_RESAMPLE_COUNT, self.block_count))
        sampled_blocks += self.block_count * np.arange(_RESAMPLE_COUNT)[:, None]
        self.weights = (
            np.bincount(sampled_blocks.ravel(), minlength=sampled_blocks.size)
            .reshape(sampled_blocks.shape)
            .astype(float)
        )
        """(resamples, blocks): how many times each resample contains each block."""
        # Half-samples have the variance of bootstrap resamples, and do not underestimate it for rare classes.
        halves = rng.random((self.block_count, _HALF_SAMPLE_COUNT)).argsort(axis=0) < self.block_count // 2
        self.subsamples = np.column_stack([np.ones(self.block_count), halves]).astype(np.float32)
        """(blocks, subsamples): a mask of all blocks, followed by masks of random halves."""

    def count_per_resample(self, image: np.ndarray) -> np.ndarray:
        """Count the items in each of `subsamples`, given each item's `image` index."""
        return np.bincount(self.block_index[image], minlength=self.block_count) @ self.subsamples


class Estimate(Protocol):
    """A metric's value and the data for its interval. The difference of two is a paired margin."""

    def __sub__(self, other: Self) -> Self: ...

    def compute_interval(self, bootstrap: Bootstrap, minimum: float = 0) -> Interval:
        """Return the 95% interval, clipped to `[minimum, 1]`."""


@dataclass(frozen=True)
class Mean:
    """The mean of a per-image metric."""

    values: np.ndarray
    """(images,): NaN for an image that is excluded."""

    def __sub__(self, other: Self) -> Self:
        return type(self)(self.values - other.values)

    def compute_interval(self, bootstrap: Bootstrap, minimum: float = 0) -> Interval:
        """Return the symmetric bootstrap-t interval (Hall, 1988)."""
        is_valid = ~np.isnan(self.values)
        if not is_valid.any():
            return Interval()
        values, block_index = self.values[is_valid], bootstrap.block_index[is_valid]
        mean, counts = float(values.mean()), np.bincount(block_index, minlength=bootstrap.block_count)
        if np.count_nonzero(counts) < 2:
            return Interval(mean)
        sums = np.bincount(block_index, values - mean, bootstrap.block_count)
        standard_error = np.sqrt(sums @ sums) / len(values)
        if standard_error < 1e-12:
            return Interval(mean, mean, mean)
        total, count, squares, products, count_squares = (
            np.stack([sums, counts, sums**2, sums * counts, counts**2]) @ bootstrap.weights.T
        )
        shift = total / count.clip(min=1)
        squared_residuals = (squares - 2 * shift * products + shift**2 * count_squares).clip(min=0)
        # A resample of equal values has a standard error of 0, which would make the interval unbounded.
        resampled_errors = (np.sqrt(squared_residuals) / count.clip(min=1)).clip(min=standard_error / 3)
        half_width = np.quantile(np.abs(shift) / resampled_errors, 0.95) * standard_error
        return Interval(mean, max(mean - half_width, minimum), min(mean + half_width, 1))


@dataclass(frozen=True)
class ResampledEstimate:
    """A metric that is not a mean over images, with a Student's t interval from half-samples."""

    value: float | None
    shifts: np.ndarray
    """(half-samples,): the value on each half-sample minus the value on all images."""

    def __sub__(self, other: Self) -> Self:
        difference = None if self.value is None or other.value is None else self.value - other.value
        return type(self)(difference, self.shifts - other.shifts)

    def compute_interval(self, bootstrap: Bootstrap, minimum: float = 0) -> Interval:
        if self.value is None or bootstrap.block_count < 2:
            return Interval(self.value)
        # Both the block count and the half-sample count limit the precision of the standard deviation.
        degrees_of_freedom = 1 / (1 / (bootstrap.block_count - 1) + 1 / (_HALF_SAMPLE_COUNT - 1))
        # Series expansion of the 97.5% quantile of the t distribution.
        t_quantile = 1.96 + 2.37 / degrees_of_freedom + 2.82 / degrees_of_freedom**2
        half_width = float(t_quantile * self.shifts.std(ddof=1))
        return Interval(self.value, max(self.value - half_width, minimum), min(self.value + half_width, 1))
