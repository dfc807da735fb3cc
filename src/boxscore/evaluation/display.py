"""Select the metrics that suit a dataset, and format the ranking as a terminal table."""

from typing import NamedTuple

from boxscore.artifacts.schemas import Row
from boxscore.core.terminal import format_table
from boxscore.evaluation.constant import CONSTANT
from boxscore.evaluation.metrics import METRICS

_MAX_SINGLE_OBJECT_DEVIATION = 0.1
_MAX_BASELINE_ACCURACY = 0.9


class Column(NamedTuple):
    title: str
    format_spec: str
    description: str = ""


METRIC_COLUMNS = {
    name: Column(metric.title, metric.format_spec, metric.description) for name, metric in METRICS.items()
} | {
    "map50": Column("mAP50", ".3f", "mAP at IoU 0.5"),
    "precision": Column("precision", ".1%", "the fraction of detections that match an object"),
    "recall": Column("recall", ".1%", "the fraction of objects that a detection matches"),
}
_LEADING_COLUMNS = {
    "rank": Column("rank", "d"),
    "model": Column("model", "s"),
    "images": Column("images", ",d"),
    "errors": Column("errors", ",d"),
}
_SPEED_COLUMNS = {
    "latency_ms": Column("ms", ".1f"),
    "images_per_second": Column("steady-state images/s", ",.0f"),
}


def has_one_object_per_image(row: Row) -> bool:
    """Return whether the split of the `summary` row `row` has few background images and few extra objects."""
    empty_count = row["empty_images"] or 0
    extra_count = (row["objects"] or 0) - (row["images"] - empty_count)
    return empty_count + extra_count <= _MAX_SINGLE_OBJECT_DEVIATION * row["images"]


def select_metric_columns(rows: list[Row], rank_by: str) -> dict[str, Column]:
    """Return the metrics to display for the `summary` rows of one split, with `rank_by` first.

    `accuracy` and `mean_iou` are means over images, which can be high although most detections are wrong.
    """
    if not has_one_object_per_image(rows[0]):
        excluded = {"mean_iou", "accuracy"}
    elif any(row["model"] == CONSTANT and (row["accuracy"] or 0) > _MAX_BASELINE_ACCURACY for row in rows):
        excluded = {"accuracy"}
    else:
        excluded = {"precision", "recall"}
    names = [rank_by, *(name for name in ("map", "map50", *METRIC_COLUMNS) if name not in excluded)]
    # An earlier release's summary lacks the metrics that were added later.
    return {name: METRIC_COLUMNS[name] for name in names if name in rows[0]}


def format_ranking_table(rows: list[Row], rank_by: str, split: str | None) -> str:
    """Format the `summary` rows of `split`, which is None for unlabelled images."""
    candidates = _LEADING_COLUMNS | select_metric_columns(rows, rank_by) | _SPEED_COLUMNS
    columns = {name: item for name, item in candidates.items() if any(row[name] is not None for row in rows)}
    cells = [[_format_cell(row, name, item.format_spec) for name, item in columns.items()] for row in rows]
    table = format_table(
        [[item.title for item in columns.values()], *cells],
        right_aligned=[index for index, name in enumerate(columns) if name != "model"],
    )
    has_intervals = any(row.get(f"{name}_low") is not None for row in rows for name in columns)
    suffix = ", with 95% intervals" if has_intervals else ""
    return f"Ranked by {METRICS[rank_by].title} on {split}{suffix}:\n\n{table}" if split else table


def _format_cell(row: Row, name: str, format_spec: str) -> str:
    is_slow = name == "images_per_second" and (row[name] or 0) < 10
    text = "" if row[name] is None else format(row[name], ".2g" if is_slow else format_spec)
    low, high = row.get(f"{name}_low"), row.get(f"{name}_high")
    return text if low is None else f"{text} ({low:{format_spec}}-{high:{format_spec}})"
