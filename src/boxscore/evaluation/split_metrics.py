"""Compute one model's metrics on one split, as rows of the ranking tables."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from boxscore.artifacts.schemas import Row
from boxscore.evaluation.bootstrap import Bootstrap, Estimate, Interval
from boxscore.evaluation.coco import RECALL_THRESHOLDS, SIZES, ClassRanking, Curves, compute_nanmean
from boxscore.evaluation.columns import Vocabulary
from boxscore.evaluation.error_types import OutcomeCounts
from boxscore.evaluation.match_results import ImageMetrics, MatchResults
from boxscore.evaluation.metrics import METRICS

_CURVE_IOU_INDICES = {"precision50": 0, "precision75": 5}


@dataclass(frozen=True)
class SplitMetrics:
    summary: Row
    details: dict[str, list[Row]]
    """Rows of the other ranking tables, by table name."""
    estimates: dict[str, Estimate]


def compute_metrics(
    match_results: MatchResults, bootstrap: Bootstrap, vocabulary: Vocabulary
) -> SplitMetrics:
    images, curves = match_results.images, match_results.curves
    is_empty = np.isnan(images.iou)
    summary: Row = {
        "images": len(images),
        **curves.compute_coco_metrics(),
        "iou50": compute_nanmean(images.iou[~is_empty] >= 0.5),
        "iou75": compute_nanmean(images.iou[~is_empty] >= 0.75),
        **match_results.outcomes.summarize_class(),
        "empty_images": int(is_empty.sum()),
        "false_alarms": int(np.count_nonzero(images.count[is_empty])),
    }
    estimates = {name: metric.compute(match_results, bootstrap) for name, metric in METRICS.items()}
    for name, estimate in estimates.items():
        summary |= zip(
            METRICS[name].get_column_names(name), estimate.compute_interval(bootstrap), strict=False
        )
    details = {
        **_build_class_tables(match_results, vocabulary.names),
        "sizes": _build_size_rows(match_results.rankings, curves),
        "confusion": _build_confusion_rows(match_results.outcomes, vocabulary.names),
        "curves": _build_curve_rows(curves),
    }
    return SplitMetrics(summary, details, estimates)


def compute_margins(leader: SplitMetrics, other: SplitMetrics, bootstrap: Bootstrap) -> dict[str, Interval]:
    """Return the paired difference `leader - other` of each metric, with its interval."""
    return {
        name: (leader.estimates[name] - other.estimates[name]).compute_interval(bootstrap, minimum=-1)
        for name in METRICS
    }


def _build_class_tables(match_results: MatchResults, names: list[str]) -> dict[str, list[Row]]:
    outcomes, rankings = match_results.outcomes, match_results.rankings
    labels = np.setdiff1d(np.concatenate([outcomes.label, outcomes.true_label]), [-1]).tolist()
    row_by_label = {ranking.label: row for row, ranking in enumerate(rankings)}
    image_means = _average_by_class(match_results.images)
    tables: dict[str, list[Row]] = {"classes": [], "class_sizes": [], "class_curves": []}
    for label in sorted(labels, key=names.__getitem__):
        key, coco_metrics = {"label": names[label]}, {}
        if (row := row_by_label.get(label)) is not None:
            curves = match_results.curves.select_class(row)
            coco_metrics = curves.compute_coco_metrics()
            tables["class_sizes"] += [key | size for size in _build_size_rows([rankings[row]], curves)]
            tables["class_curves"].append(
                key
                | {name: curves.precision[0, 0, index].copy() for name, index in _CURVE_IOU_INDICES.items()}
            )
        tables["classes"].append(
            key | outcomes.summarize_class(label) | coco_metrics | image_means.get(label, {})
        )
    return tables


def _average_by_class(images: ImageMetrics) -> dict[int, Row]:
    """Return the image count, `mean_iou` and `accuracy` of the images with each `true_label`."""
    has_objects = images.true_label >= 0
    labels = images.true_label[has_objects]
    counts = np.bincount(labels)
    iou_sums, correct_sums = (
        np.bincount(labels, values[has_objects]) for values in (images.iou, images.correct)
    )
    return {
        label: {"images": count, "mean_iou": iou_sums[label] / count, "accuracy": correct_sums[label] / count}
        for label, count in enumerate(counts.tolist())
        if count
    }


def _build_size_rows(rankings: list[ClassRanking], curves: Curves) -> list[Row]:
    object_counts, matched_counts = np.zeros((2, len(SIZES)), int)
    for ranking in rankings:
        object_counts += ranking.count_objects()
        matched_counts += ranking.count_objects(only_matched=True)
    return [
        {
            "size": name,
            "objects": int(object_counts[size]),
            "recall": matched_counts[size] / object_counts[size] if object_counts[size] else None,
            "map": compute_nanmean(curves.precision[:, size]),
            "map50": compute_nanmean(curves.precision[:, size, 0]),
        }
        for size, name in list(enumerate(SIZES))[1:]
    ]


def _build_confusion_rows(outcomes: OutcomeCounts, names: list[str]) -> list[Row]:
    cells, names_or_none = Counter[tuple[str | None, str | None]](), [*names, None]
    for true_label, label, count in zip(
        outcomes.true_label, outcomes.label, outcomes.count.tolist(), strict=True
    ):
        cells[names_or_none[true_label], names_or_none[label]] += count
    return [
        {"true_label": true_label, "label": label, "count": cells[true_label, label]}
        for true_label, label in sorted(cells, key=lambda cell: [name or "" for name in cell])
    ]


def _build_curve_rows(curves: Curves) -> list[Row]:
    if not len(curves.precision):
        return []
    precision = curves.precision[:, 0].mean(axis=0)
    return [
        {"recall": recall} | {name: precision[index, point] for name, index in _CURVE_IOU_INDICES.items()}
        for point, recall in enumerate(RECALL_THRESHOLDS)
    ]
