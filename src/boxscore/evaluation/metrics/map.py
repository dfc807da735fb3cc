"""COCO mean average precision (mAP), with a confidence interval from half-samples.

COCO's estimate is biased upward for a class with few objects: precision is sampled at true positives, each of
which counts toward its own precision, and interpolation takes a maximum. The precision of the detections
ranked before each true positive has neither bias. The interval covers both estimates.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from boxscore.evaluation.bootstrap import Bootstrap, Interval, ResampledEstimate
from boxscore.evaluation.coco import IOU_BITS, ClassRanking, compute_precision_envelope
from boxscore.evaluation.match_results import MatchResults
from boxscore.evaluation.metrics.metric import Metric

_SCORE_BINS = 64  # precise enough for the variance of mAP, but not for its value


@dataclass(frozen=True)
class MeanAP:
    coco: ResampledEstimate
    debiased: ResampledEstimate

    def __sub__(self, other: Self) -> Self:
        return type(self)(self.coco - other.coco, self.debiased - other.debiased)

    def compute_interval(self, bootstrap: Bootstrap, minimum: float = 0) -> Interval:
        intervals = (
            self.coco.compute_interval(bootstrap, minimum),
            self.debiased.compute_interval(bootstrap, minimum),
        )
        ends = [end for interval in intervals for end in (interval.low, interval.high) if end is not None]
        return Interval(self.coco.value, min(ends, default=None), max(ends, default=None))


def compute_map(match_results: MatchResults, bootstrap: Bootstrap) -> MeanAP:
    subsample_count = bootstrap.subsamples.shape[1]
    totals, class_counts, bias = np.zeros((2, subsample_count)), np.zeros(subsample_count), 0.0
    for ranking in match_results.rankings:
        object_counts = np.sum(
            [bootstrap.count_per_resample(chunk.image) for chunk in ranking.ground_truth_chunks], axis=0
        )
        totals += _sum_resampled_precisions(ranking, bootstrap) / object_counts.clip(min=1)
        class_counts += object_counts > 0
        # Interpolation stops at the end of a chunk. A class with several chunks has a negligible bias.
        for _, positives in ranking.iter_true_positives():
            coco, debiased = _compute_precisions(positives.positive_count, positives.detection_count)
            bias += (coco - debiased).sum() / len(IOU_BITS) / object_counts[0] / len(match_results.rankings)
    maps = totals / class_counts.clip(min=1)
    shifts = np.where(class_counts > 0, maps - maps[:, :1], 0)[:, 1:]
    value = match_results.curves.compute_coco_metrics()["map"]
    return MeanAP(
        ResampledEstimate(value, shifts[0]), ResampledEstimate(value and max(value - bias, 0), shifts[1])
    )


def _compute_precisions(true_positives: np.ndarray, detection_counts: np.ndarray) -> np.ndarray:
    """Stack the interpolated and the debiased precision at each true positive along axis 0."""
    preceding_precision = np.where(
        detection_counts > 1, (true_positives - 1) / (detection_counts - 1).clip(min=1), 1
    )
    return np.stack(
        [compute_precision_envelope(true_positives / detection_counts.clip(min=1)), preceding_precision]
    )


def _sum_resampled_precisions(ranking: ClassRanking, bootstrap: Bootstrap) -> np.ndarray:
    """Return (2, subsamples): both precisions summed over true positives, averaged over IoU thresholds."""
    counts = _count_positives_by_bin(ranking, bootstrap)
    # A single matrix product, because each BLAS call pays for waking its threads.
    totals = counts.cumsum(axis=1, dtype=np.float32).reshape(-1, bootstrap.block_count) @ bootstrap.subsamples
    # Each is (score bins, IoU thresholds, subsamples).
    true_positives, false_positives = totals.reshape(*counts.shape[:3], bootstrap.subsamples.shape[1])
    increments = np.diff(true_positives, axis=0, prepend=np.float32(0))
    return (
        (_compute_precisions(true_positives, true_positives + false_positives) * increments)
        .sum(axis=1)
        .mean(axis=1)
    )


def _count_positives_by_bin(ranking: ClassRanking, bootstrap: Bootstrap) -> np.ndarray:
    """Return the true and the false positives (2, score bins, IoU thresholds, blocks).

    Each bin ends at a detection that is a true positive at some IoU threshold.
    """
    total = sum(np.count_nonzero(chunk.true_positive[:, 0]) for chunk in ranking.prediction_chunks)
    ends = np.linspace(total - 1, 0, min(total, _SCORE_BINS)).astype(int)[::-1]
    # One more bin holds the detections after the last true positive.
    counts, offset = np.zeros((2, len(IOU_BITS), (len(ends) + 1) * bootstrap.block_count), int), 0
    for chunk in ranking.prediction_chunks:
        is_positive = chunk.true_positive[:, 0] > 0
        score_bin = np.searchsorted(ends, offset + is_positive.cumsum() - is_positive)
        cell = score_bin * bootstrap.block_count + bootstrap.block_index[chunk.image]
        for kind_counts, flags in zip(
            counts, (chunk.true_positive[:, 0], chunk.false_positive[:, 0]), strict=True
        ):
            kind_counts += [np.bincount(cell[flags & bit > 0], minlength=counts.shape[2]) for bit in IOU_BITS]
        offset += int(np.count_nonzero(is_positive))
    return counts.reshape(2, len(IOU_BITS), -1, bootstrap.block_count).swapaxes(1, 2)[:, :-1]


METRIC = Metric("mAP", "COCO mean average precision over IoU thresholds from 0.5 to 0.95", compute_map)
