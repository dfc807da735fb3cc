"""Intervals and tests for ratios of counts, where the counts of one image are correlated."""

import numpy as np

from boxscore.evaluation.bootstrap import Interval

_Z = 1.96
_PERMUTATIONS_PER_ROUND, _MAX_ROUNDS = 500, 100
_MIN_EXTREME_COUNT = 20
"""Sampling stops at this many permutations that are as extreme as the data (Besag and Clifford, 1991)."""


def estimate_ratio(numerators: np.ndarray, denominators: np.ndarray) -> Interval:
    """Return the ratio of the sums of two (images,) counts, with its 95% Wilson interval.

    The interval uses the effective sample size that the variance between images implies (Kish, 1965).
    """
    total, image_count = int(denominators.sum()), np.count_nonzero(denominators)
    if not total:
        return Interval()
    ratio = float(numerators.sum() / total)
    if image_count < 2:
        return Interval(ratio)
    variance = np.square(numerators - ratio * denominators).sum() / total**2 * image_count / (image_count - 1)
    size = min(ratio * (1 - ratio) / variance, total) if variance > 1e-20 else image_count
    centre = ratio + _Z**2 / (2 * size)
    adjusted_variance = ratio * (1 - ratio) / size + _Z**2 / (4 * size**2)
    half_width = _Z * np.sqrt(adjusted_variance)
    low, high = (np.array([centre - half_width, centre + half_width]) / (1 + _Z**2 / size)).tolist()
    return Interval(ratio, min(max(low, 0), ratio), max(min(high, 1), ratio))


class RatioTest:
    """Tests whether a subset of images has a lower ratio of two (images,) counts than the other images.

    It is a permutation test, so it is exact for small subsets. Its statistic is studentized, so it stays
    valid for a subset that has more objects per image (Janssen, 1997).
    """

    def __init__(self, numerators: np.ndarray, denominators: np.ndarray) -> None:
        ratio = numerators.sum() / max(denominators.sum(), 1)
        # Images with equal residuals are interchangeable, so the cost does not grow with the image count.
        self._residuals, self._residual_index, self._counts = np.unique(
            numerators - ratio * denominators, return_inverse=True, return_counts=True
        )

    def compute_p_value(self, is_in_subset: np.ndarray) -> float:
        """Return the one-sided p-value of the subset that the mask `is_in_subset` (images,) selects."""
        rng, size = np.random.default_rng(0), int(is_in_subset.sum())
        observed = self._compute_statistic(
            np.bincount(self._residual_index[is_in_subset], minlength=len(self._counts)), size
        )
        extreme_count = sample_count = 0
        while extreme_count < _MIN_EXTREME_COUNT and sample_count < _MAX_ROUNDS * _PERMUTATIONS_PER_ROUND:
            samples = rng.multivariate_hypergeometric(self._counts, size, _PERMUTATIONS_PER_ROUND)
            extreme_count += int((self._compute_statistic(samples, size) <= observed + 1e-9).sum())
            sample_count += _PERMUTATIONS_PER_ROUND
        return (extreme_count + 1) / (sample_count + 1)

    def _compute_statistic(self, counts: np.ndarray, size: int) -> np.ndarray:
        """Return the statistic of subsets of `size` images, given their `counts` (..., residuals)."""
        fraction, squares = size / self._counts.sum(), self._residuals**2
        variance = (1 - fraction) ** 2 * (counts @ squares) + fraction**2 * (
            (self._counts - counts) @ squares
        )
        return counts @ self._residuals / np.sqrt(variance.clip(min=1e-12))


def adjust_p_values(p_values: np.ndarray) -> np.ndarray:
    """Return Holm's adjusted p-values, which bound the probability of any false positive."""
    order, adjusted = np.argsort(p_values), np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(p_values), 0, -1))
    return adjusted.clip(max=1)
