"""The report's sections that compare models: the ranking and the training curves."""

import math
from collections import Counter, defaultdict

from boxscore.artifacts.schemas import Row
from boxscore.evaluation.coco import RECALL_THRESHOLDS
from boxscore.evaluation.display import METRIC_COLUMNS, has_one_object_per_image, select_metric_columns
from boxscore.reporting.charts import (
    Axis,
    Chart,
    Series,
    build_histogram,
    build_histogram_chart,
    build_unit_axis,
)
from boxscore.reporting.results import Results, group_rows

_IOU_BINS = 20
_MODEL_COLUMNS = ("model", "rank", "best", "latency_ms", "images_per_second", "parameters", "train_seconds")


def build_comparison_section(results: Results, labels: list[str]) -> Row | None:
    """Return the ranking, with a view of all classes, whose key is None, and one of each of `labels`."""
    if not results.split:
        return None
    by_split, metric = group_rows(results.summary, "split"), results.verdict["rank_by"]
    splits = {name: by_split[name] for name in (results.split, "test") if name in by_split}
    columns = select_metric_columns(splits[results.split], metric)
    class_rows = {
        (row["model"], row["split"], row["label"]): row for row in results.fetch_rows("FROM classes")
    }
    curves = _fetch_curves(results, labels)
    iou_counts = _count_images_by_iou(results) if has_one_object_per_image(splits[results.split][0]) else {}

    def select_class(row: Row, label: str) -> Row:
        metrics = dict.fromkeys(columns) | class_rows.get((row["model"], row["split"], label), {"objects": 0})
        return metrics | {name: row[name] for name in _MODEL_COLUMNS}

    views = {}
    for label in (None, *labels):
        tables = {
            split: rows if label is None else [select_class(row, label) for row in rows]
            for split, rows in splits.items()
        }
        charts = [
            _build_latency_chart(results, tables[results.split], metric),
            _build_iou_histogram(results, iou_counts.get(label, {})),
            *_build_precision_recall_charts(results, curves.get(label, [])),
        ]
        views[label] = {"tables": tables, "charts": [chart for chart in charts if chart]}
    margins = results.fetch_rows("FROM comparisons WHERE metric = $metric", metric=metric)
    return {
        "metric": metric,
        "columns": columns,
        "margins": {(row["model"], row["split"]): row for row in margins},
        "views": views,
    }


def build_training_charts(results: Results) -> list[Chart]:
    histories = group_rows(
        results.fetch_rows("SELECT * EXCLUDE (previews) FROM history ORDER BY model, epoch"), "model"
    )
    titles, charts = {"loss": "Loss", "map": "mAP", "iou": "Mean IoU", "accuracy": "Accuracy"}, []
    ranked = group_rows(results.summary, "split").get(results.split)
    if ranked and "accuracy" not in select_metric_columns(ranked, results.verdict["rank_by"]):
        del titles["accuracy"]
    for quantity, title in titles.items():
        series = [
            Series(f"{model}, {split}", results.get_colour(model), points, dashed=split == "train")
            for model, epochs in histories.items()
            for split in ("train", "val")
            if (points := _get_finite_points(epochs, f"{split}_{quantity}"))
        ]
        if series:
            epochs, values = zip(*(point for line in series for point in line.points), strict=True)
            x_axis = Axis.from_values("epoch", epochs, min_step=1)
            charts.append(Chart(title, x_axis, Axis.from_values(quantity, values, min_step=0.01), series))
    return charts


def _get_finite_points(epochs: list[Row], column: str) -> list[tuple[float, float]]:
    rows = [row for row in epochs if row.get(column) is not None]
    return [(row["epoch"], row[column]) for row in rows if math.isfinite(row[column])]


def _build_latency_chart(results: Results, ranked: list[Row], metric: str) -> Chart | None:
    series = []
    for row in ranked:
        if row["latency_ms"] and row[metric] is not None:
            interval = (row[f"{metric}_low"], row[f"{metric}_high"]) if row.get(f"{metric}_low") else None
            point = (row["latency_ms"], row[metric])
            series.append(Series(row["model"], results.get_colour(row["model"]), [point], interval=interval))
    if not series:
        return None
    x_axis = Axis.from_values(
        "latency (ms per image, one core)", [0, *(marker.points[0][0] * 1.1 for marker in series)]
    )
    heights = [value for marker in series for value in (marker.points[0][1], *(marker.interval or ()))]
    y_axis = Axis.from_values(METRIC_COLUMNS[metric].title, heights, min_step=0.01)
    return Chart(f"{y_axis.title} by latency", x_axis, y_axis, series)


def _count_images_by_iou(results: Results) -> dict[str | None, dict[str, Counter[int]]]:
    """Return the image counts by true class, model and IoU bin. The class None has all images."""
    rows = results.fetch_rows(
        """SELECT model, true_label, least(floor(if(failed, 0, iou) * $bins), $bins - 1)::int AS bin,
                  count(*) AS images
           FROM ranked_rows GROUP BY ALL ORDER BY ALL""",
        bins=_IOU_BINS,
    )
    counts: dict[str | None, dict[str, Counter[int]]] = defaultdict(lambda: defaultdict(Counter))
    for row in rows:
        for label in {None, row["true_label"]}:
            counts[label][row["model"]][row["bin"]] += row["images"]
    return counts


def _build_iou_histogram(results: Results, counts_by_model: dict[str, Counter[int]]) -> Chart | None:
    series = [
        build_histogram(model, results.get_colour(model), counts, _IOU_BINS)
        for model, counts in counts_by_model.items()
    ]
    return build_histogram_chart("Images by IoU", "IoU", series) if series else None


def _fetch_curves(results: Results, labels: list[str]) -> dict[str | None, list[Row]]:
    """Return rows like those of `class_curves` by class. The class None has the mean over all classes."""
    rows = results.fetch_rows(
        """SELECT model, NULL::text AS label, list(precision50 ORDER BY recall) AS precision50,
                  list(precision75 ORDER BY recall) AS precision75
           FROM curves WHERE split = getvariable('split') GROUP BY model
           UNION ALL SELECT model, label, precision50, precision75 FROM class_curves
           WHERE split = getvariable('split') AND label IN (SELECT unnest($labels::text[]))""",
        labels=labels,
    )
    # In reverse ranking order, so that the leader is drawn on top.
    rank_by_model = {row["model"]: row["rank"] for row in results.summary if row["split"] == results.split}
    return group_rows(sorted(rows, key=lambda row: -rank_by_model[row["model"]]), "label")


def _build_precision_recall_charts(results: Results, curves: list[Row]) -> list[Chart]:
    return [
        Chart(
            f"Precision at IoU 0.{iou_percent}",
            build_unit_axis("recall"),
            build_unit_axis("precision"),
            [
                Series(
                    row["model"],
                    results.get_colour(row["model"]),
                    [*zip(RECALL_THRESHOLDS.tolist(), row[f"precision{iou_percent}"], strict=True)],
                )
                for row in curves
            ],
        )
        for iou_percent in (50, 75)
        if curves
    ]
