"""The geometry of the report's charts. A template macro renders a `Chart` as SVG."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Self

LEFT, RIGHT, TOP, BOTTOM = 42, 346, 10, 190
_MAX_POINTS = 200


@dataclass(frozen=True)
class Axis:
    title: str
    ticks: Sequence[float]
    """The first and last ticks are the axis limits."""
    format_spec: str = "g"
    """With a `strftime` format, the values are ordinals of dates."""

    @classmethod
    def from_values(
        cls, title: str, values: Iterable[float], format_spec: str = "g", min_step: float = 1e-3
    ) -> Self:
        """Create an axis with about five round ticks that span `values`."""
        value_list = [*values]
        low, high = min(value_list), max(value_list)
        raw_step = max((high - low) / 5, min_step)
        power = 10 ** math.floor(math.log10(raw_step))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= raw_step)
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        return cls(title, [tick * step for tick in range(first - (first == last), last + 1)], format_spec)

    def format_tick(self, tick: float) -> str:
        is_date = self.format_spec.startswith("%")
        return format(date.fromordinal(max(round(tick), 1)) if is_date else tick, self.format_spec)

    def normalize_value(self, value: float) -> float:
        return (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])


def build_unit_axis(title: str) -> Axis:
    return Axis(title, [0, 0.25, 0.5, 0.75, 1])


@dataclass(frozen=True)
class Series:
    name: str
    colour: str
    points: Sequence[tuple[float, float]]
    dashed: bool = False
    interval: tuple[float, float] | None = None
    """The confidence interval of a series that has one point."""


@dataclass(frozen=True)
class Chart:
    title: str
    x_axis: Axis
    y_axis: Axis
    series: Sequence[Series]
    frame = (LEFT, RIGHT, TOP, BOTTOM)

    def project_x(self, value: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * self.x_axis.normalize_value(value), 1)

    def project_y(self, value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * self.y_axis.normalize_value(value), 1)

    def format_points(self, series: Series) -> str:
        points = series.points[:: -math.ceil(len(series.points) / _MAX_POINTS)]
        return " ".join(
            f"{self.project_x(x)},{self.project_y(y)}"
            for index, (x, y) in enumerate(points)
            if not (0 < index < len(points) - 1 and points[index - 1][1] == y == points[index + 1][1])
        )


def build_histogram(name: str, colour: str, counts: dict[int, int], bin_count: int) -> Series:
    """Return a step outline of relative frequencies, from `counts` per bin of the range 0 to 1."""
    total = sum(counts.values())
    steps = [
        ((bin_index + side) / bin_count, counts.get(bin_index, 0) / total)
        for bin_index in range(bin_count)
        for side in (0, 1)
    ]
    return Series(name, colour, steps)


def build_histogram_chart(title: str, x_title: str, series: list[Series]) -> Chart:
    heights = [height for outline in series for _, height in outline.points]
    return Chart(
        title, build_unit_axis(x_title), Axis.from_values("fraction", [0, *heights], ".0%", 0.01), series
    )
