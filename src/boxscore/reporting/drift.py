"""The report's section on a `score` output: counts by class, day and slice, and their drift."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date

from boxscore.artifacts.schemas import Row
from boxscore.reporting.charts import Axis, Chart, Series
from boxscore.reporting.counts import DAY, MAX_DAYS, SCORE_BINS
from boxscore.reporting.results import Results, get_colour_class

_MAX_CLASSES, _MAX_COLOURED_CLASSES = 40, 7
# The latest days, and each slice's most frequent values. The remaining ones are merged.
_DISPLAYED_CELLS = f"""
    WITH displayed AS (
        SELECT dimension, value, true AS is_displayed FROM cells WHERE label IS NULL GROUP BY dimension, value
        QUALIFY row_number() OVER (
            PARTITION BY dimension ORDER BY if(dimension = '{DAY}', 0, sum(count)) DESC, value DESC
        ) <= {MAX_DAYS}
    )
    SELECT cells.dimension, is_displayed IS NULL AS is_merged, displayed.value, model, state, label, bin,
           sum(count)::bigint AS count, sum(score_sum) AS score_sum
    FROM cells LEFT JOIN displayed
         ON cells.dimension = displayed.dimension AND cells.value IS NOT DISTINCT FROM displayed.value
    GROUP BY ALL ORDER BY ALL"""


@dataclass
class DetectionCounts:
    """The detections of one class, or of all classes, in a group of images."""

    images: int = 0
    """The number of images that have such a detection."""
    score_sum: float = 0
    score_counts: list[int] = field(default_factory=lambda: [0] * SCORE_BINS)

    @property
    def detections(self) -> int:
        return sum(self.score_counts)

    @property
    def mean_score(self) -> float | None:
        return self.score_sum / self.detections if self.detections else None


@dataclass
class Group:
    """The images of one day or one slice value, or, if `is_merged`, those of all that are not displayed."""

    value: str | None
    is_merged: bool
    models: Counter[str] = field(default_factory=Counter)
    errors: int = 0
    counts_by_label: dict[str | None, DetectionCounts] = field(
        default_factory=lambda: defaultdict(DetectionCounts)
    )
    """By class. The key None has all classes."""

    @property
    def images(self) -> int:
        return self.models.total()

    def compute_detection_rate(self, label: str | None) -> float | None:
        """Return the detections of `label` per image that could be read."""
        read_count = self.images - self.errors
        return self.counts_by_label[label].detections / read_count if read_count else None

    def add_cell(self, cell: Row) -> None:
        label, count = cell["label"], cell["count"]
        if cell["bin"] is not None:
            for label_counts in (self.counts_by_label[label], self.counts_by_label[None]):
                label_counts.score_counts[cell["bin"]] += count
                label_counts.score_sum += cell["score_sum"]
            return
        self.counts_by_label[label].images += count * (cell["state"] == "detected")
        if label is None:
            self.models[cell["model"]] += count
            self.errors += count * (cell["state"] == "error")


def build_drift_section(results: Results, labels: list[str]) -> Row:
    """Summarize the table of `count_detections`, with charts of all classes and of each of `labels`."""
    total, groups = Group(None, is_merged=True), defaultdict[str, dict[tuple, Group]](dict)
    for batch in results.database.sql(_DISPLAYED_CELLS).to_arrow_reader(10_000):
        for cell in batch.to_pylist():
            key = cell["value"], cell["is_merged"]
            groups[cell["dimension"]].setdefault(key, Group(*key)).add_cell(cell)
            if cell["dimension"] == DAY:
                total.add_cell(cell)
    days = sorted(groups.pop(DAY, {}).values(), key=lambda group: group.value or "", reverse=True)
    names = sorted(
        [name for name in total.counts_by_label if name is not None],
        key=lambda name: (-total.counts_by_label[name].detections, name),
    )
    colours = {name: get_colour_class(index) for index, name in enumerate(names[:_MAX_COLOURED_CLASSES])}
    return {
        "total": total,
        "classes": names[:_MAX_CLASSES],
        "class_count": len(names),
        "colours": colours,
        "days": days,
        "slices": {name: [*values.values()] for name, values in groups.items()},
        "charts": {label: _build_charts(days, colours, label) for label in (None, *labels)},
    }


def _build_charts(days: list[Group], colours: dict[str, str], label: str | None) -> list[Chart]:
    groups = {date.fromisoformat(day.value).toordinal(): day for day in days if day.value}
    if len(groups) < 2:
        return []
    date_format = "%b %d" if max(groups) - min(groups) < 300 else "%Y-%m"
    x_axis = Axis.from_values("day of capture", groups, date_format, min_step=1)
    class_colours = colours if label is None else {label: colours.get(label, "grey")}

    def build_chart(title: str, lines: dict, get_value: Callable, min_step: float) -> Chart | None:
        series = [
            Series(name or title, colour, points)
            for name, colour in lines.items()
            if (points := [(x, y) for x, day in groups.items() if (y := get_value(day, name)) is not None])
        ]
        values = [y for line in series for _, y in line.points]
        y_axis = Axis.from_values(title, [0, *values], ",g", min_step)
        return Chart(title, x_axis, y_axis, series) if values else None

    charts = [
        build_chart("Images", {None: "grey"}, lambda day, _: day.images, 1)
        if label is None
        else build_chart(
            "Images with the class", class_colours, lambda day, name: day.counts_by_label[name].images, 1
        ),
        build_chart("Detections per image", class_colours, Group.compute_detection_rate, 0.001),
        build_chart(
            "Mean score", class_colours, lambda day, name: day.counts_by_label[name].mean_score, 0.01
        ),
    ]
    return [chart for chart in charts if chart]
