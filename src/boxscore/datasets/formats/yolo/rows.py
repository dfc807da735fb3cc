"""Decide once per dataset what the numbers in YOLO rows mean, and parse the rows."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from boxscore.datasets.annotations.records import Annotation, UnreadableLabelsError
from boxscore.datasets.annotations.shapes import (
    Object,
    compute_enclosing_box,
    convert_to_corners,
    create_object,
    parse_number,
)
from boxscore.datasets.annotations.text_rows import Row, is_majority, parse_rows
from boxscore.errors import InputError
from boxscore.settings.data import BoxFormat, DataSettings

Values = list[float]
"""The numbers after a row's class."""

_MAX_FRACTION = 2.0
"""A coordinate of this size or more is not a fraction of the image size."""
_TOLERANCE = 0.01


@dataclass(frozen=True)
class Layout:
    """The meaning of a row with more than four values. Exactly four values are a box in every layout."""

    has_extra_columns: bool = False
    """Whether the row is a box followed by keypoints or other columns. Otherwise it is a polygon."""
    value_count: int | None = None
    """The length of each row with extra columns, or None for any."""
    min_point_count: int = 3
    has_trailing_value: bool = False
    """Whether a polygon may be followed by a confidence or a track id."""


@dataclass(frozen=True, repr=False)
class Parser:
    names: dict[int, str]
    """Class names by id. If it is empty, the ids are used as names."""
    layout: Layout
    box_format: BoxFormat = "cxcywh"
    max_coordinate: float = _MAX_FRACTION

    def __repr__(self) -> str:
        """Return the text for `labels_version`, which omits the sampled row lengths and the defaults."""
        options = f"names={self.names!r}, has_keypoints={self.layout.has_extra_columns}"
        if self.layout.has_trailing_value:
            options += ", has_trailing_value=True"
        if self.layout.has_extra_columns and self.layout.value_count is None:
            options += ", value_count=None"
        if self.box_format != "cxcywh":
            options += f", box_format={self.box_format!r}"
        return f"Parser({options})"

    def __call__(self, data: bytes) -> Annotation:
        return parse_rows(data, self._parse_object, "fractions")

    def _parse_object(self, row: Row) -> Object:
        values, layout = _parse_values(row), self.layout
        if len(values) < 4:
            raise UnreadableLabelsError("is not a class and four numbers")
        if len(values) == 4 or (layout.has_extra_columns and layout.value_count in (None, len(values))):
            values = values[:4]
            corners = convert_to_corners(values, self.box_format)
        elif (
            not layout.has_extra_columns
            and len(values) >= 2 * layout.min_point_count
            and (layout.has_trailing_value or len(values) % 2 == 0)
        ):
            values = values[: len(values) // 2 * 2]
            corners = compute_enclosing_box(values)
        else:
            raise UnreadableLabelsError(
                f"has {len(values)} numbers after its class, unlike the other rows (see --yolo-rows)"
            )
        if max(values) >= self.max_coordinate:
            raise UnreadableLabelsError("is not normalized to the image size")
        return create_object(self._resolve_class(row[0]), corners)

    def _resolve_class(self, label: str) -> str:
        index = parse_number(label)
        if math.isnan(index):
            return label
        if not index.is_integer() or index < 0 or (self.names and index not in self.names):
            raise UnreadableLabelsError(
                f"has a class id that is not among the {len(self.names)} declared classes"
            )
        return self.names[int(index)] if self.names else str(int(index))


def create_parser(rows: Sequence[Row], settings: DataSettings, pose_value_count: int | None) -> Parser:
    """Return a parser, without class names, for the dataset that `rows` are a sample of.

    `pose_value_count` is the length of a row's `Values` if the dataset declares keypoints.
    Raise `InputError` if `rows` have several interpretations that `settings` does not choose between.
    """
    samples = [values for row in rows if len(values := _parse_values(row)) >= 4]
    if not settings.box_units and is_majority(samples, lambda values: max(values[:4]) >= _MAX_FRACTION):
        raise InputError(
            f"The YOLO labels of {settings.data} are not fractions of the image size, such as "
            f"{_format_values(max(samples, key=lambda values: max(values[:4])))}. If they are pixels, set "
            "--box-units pixels, and --box-format to cxcywh, xywh or xyxy."
        )
    layout = _infer_layout(samples, settings, pose_value_count)
    if settings.box_format and not layout.has_extra_columns and samples and min(map(len, samples)) > 5:
        raise InputError(
            f"--box-format {settings.box_format} does not apply to the polygons in the YOLO labels of "
            f"{settings.data}. Remove it, or set --yolo-rows boxes if each row starts with a box."
        )
    max_coordinate = math.inf if settings.box_units == "pixels" else _MAX_FRACTION
    return Parser({}, layout, settings.box_format or "cxcywh", max_coordinate)


def is_prediction_directory(rows: Sequence[Row], pose_value_count: int | None) -> bool:
    """Return whether a directory's `rows` are a detector's output, and not labels with a few such rows."""
    samples = [*map(_parse_values, rows)]
    is_scored = is_majority(samples, lambda values: _has_confidence(values, pose_value_count))
    return is_scored and not any(len(values) == 4 for values in samples)


def _infer_layout(samples: list[Values], settings: DataSettings, pose_value_count: int | None) -> Layout:
    if settings.yolo_rows:
        is_polygon = settings.yolo_rows == "polygons"
        return Layout(has_extra_columns=not is_polygon, has_trailing_value=is_polygon)
    if not settings.annotations:
        samples = [values for values in samples if not _has_confidence(values, pose_value_count)]
    long_rows = [values for values in samples if len(values) > 4]
    value_count = Counter(map(len, long_rows)).most_common(1)[0][0] if long_rows else pose_value_count
    with_extra_columns = Layout(has_extra_columns=True, value_count=value_count)
    if pose_value_count or is_majority(long_rows, _has_visibilities):
        return with_extra_columns
    has_polygons = any(len(values) >= 8 and len(values) % 2 == 0 for values in long_rows)
    if 2 * len(long_rows) <= len(samples) and not has_polygons:
        # Among boxes, six values are more often two extra columns than a triangle. Roboflow's exports have
        # occasional polygons, which the sample may have missed.
        return Layout(min_point_count=4)
    if is_majority(long_rows, _has_integer_columns):
        return with_extra_columns
    if is_majority(long_rows, _has_confidence):
        if value_count in (5, 6):
            return with_extra_columns
        if not all(map(_is_pose_row, long_rows)):
            return Layout(has_trailing_value=True)
    elif is_majority(long_rows, lambda values: len(values) % 2 == 0) and not all(
        len(values) == value_count and _is_pose_row(values) for values in long_rows
    ):
        return Layout()
    raise InputError(
        f"The YOLO rows of {settings.data}, such as {_format_values(long_rows[0])}, can be polygons or boxes "
        "followed by keypoints or other columns. Set --yolo-rows to polygons or boxes."
    )


def _parse_values(row: Row) -> Values:
    return [*map(parse_number, row[1:])]


def _has_confidence(values: Values, pose_value_count: int | None = None) -> bool:
    """Return whether a confidence follows a box, pose or polygon. After a box, a track id may follow it."""
    if pose_value_count and len(values) >= pose_value_count:
        return len(values) > pose_value_count and 0 < values[pose_value_count] < 1
    if len(values) == 6 and values[5].is_integer() and values[5] != 0:
        values = values[:5]
    return len(values) > 4 and len(values) % 2 == 1 and 0 < values[-1] < 1


def _has_visibilities(values: Values) -> bool:
    """Return whether `values` are a box and keypoints that end in a visibility of 0, 1 or 2."""
    return len(values) % 3 == 1 and set(values[6::3]) <= {0, 1, 2}


def _has_integer_columns(values: Values) -> bool:
    """Return whether integers, such as track ids, follow a box in fractions."""
    return all(value % 1 == 0 for value in values[4:]) and any(value % 1 for value in values[:4])


def _is_pose_row(values: Values) -> bool:
    """Return whether `values` can be a box inside the image, and keypoints that are in the box or at 0."""
    centre, size = np.array(values[:2]), np.array(values[2:4])
    if (abs(centre - 0.5) + size / 2 > 0.5 + _TOLERANCE).any():
        return False
    if len(values) == 8:
        first, second, third, fourth = np.reshape(values, (4, 2))
        if (abs(first + third - second - fourth) < _TOLERANCE).all():  # an oriented box
            return False
    for stride in (2, 3):
        point_count, remainder = divmod(len(values) - 4, stride)
        points = np.reshape(values[4 : len(values) - remainder], (point_count, stride))[:, :2]
        is_inside = (abs(points - centre) <= size / 2 + _TOLERANCE).all(axis=1) | ~points.any(axis=1)
        if point_count and remainder <= 1 and is_inside.all():
            return True
    return False


def _format_values(values: Values) -> str:
    return repr(" ".join(f"{value:g}" for value in values)[:60])
