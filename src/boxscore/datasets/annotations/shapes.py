"""Convert the coordinates and shapes of annotation files to objects with an `xyxy` box."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from boxscore.core.boxes import CORNERS
from boxscore.settings.data import BoxFormat

Object = dict[str, Any]
"""An element of `OBJECTS`."""
MISSING_BOX = [math.nan] * 4
"""The corners of a shape without a box. Validation reports them as `unreadable_box`."""


def create_object(label: str | None, corners: Sequence[float], *, ignore: bool = False) -> Object:
    box = dict(zip(CORNERS, corners, strict=True))
    return {"label": label, **box, "ignore": ignore, "crowd": False, "area": None}


def parse_number(text: str | None) -> float:
    """Parse a number with a decimal point or comma. Return NaN, which validation reports, if invalid."""
    try:
        return float((text or "").replace(",", "."))
    except ValueError:
        return math.nan


def convert_to_corners(numbers: Iterable[Any], box_format: BoxFormat) -> list[Any]:
    """Convert four numbers or arrays in `box_format` to `xmin, ymin, xmax, ymax`."""
    a, b, c, d = numbers
    if box_format == "cxcywh":
        return [a - c / 2, b - d / 2, a + c / 2, b + d / 2]
    return [a, b, a + c, b + d] if box_format == "xywh" else [a, b, c, d]


def compute_enclosing_box(points_xy: Any) -> list[float]:
    points = np.asarray(points_xy, float).reshape(-1, 2)
    return [*points.min(axis=0).tolist(), *points.max(axis=0).tolist()]


def compute_rotated_enclosing_box(
    corners: Sequence[float], degrees: float, pivot_xy: Sequence[float]
) -> list[float]:
    """Return the box that encloses `corners` rotated clockwise by `degrees` about `pivot_xy`."""
    xmin, ymin, xmax, ymax = corners
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    points = np.array([[xmin, ymin], [xmax, ymin], [xmax, ymax], [xmin, ymax]]) - pivot_xy
    return compute_enclosing_box(points @ [[cos, sin], [-sin, cos]] + pivot_xy)


def rotate_about_centre(corners: Sequence[float], degrees: float) -> list[float]:
    """Return the box that encloses the `xyxy` box `corners` rotated clockwise about its centre."""
    xmin, ymin, xmax, ymax = corners
    if not degrees:
        return [*corners]
    return compute_rotated_enclosing_box(corners, degrees, [(xmin + xmax) / 2, (ymin + ymax) / 2])


def compute_ellipse_box(x: float, y: float, radius_x: float, radius_y: float, degrees: float) -> list[float]:
    """Return the box that encloses the ellipse with centre `(x, y)`, rotated by `degrees`."""
    cos, sin = math.cos(math.radians(degrees % 360)), math.sin(math.radians(degrees % 360))
    half_width = math.hypot(radius_x * cos, radius_y * sin)
    half_height = math.hypot(radius_x * sin, radius_y * cos)
    return [x - half_width, y - half_height, x + half_width, y + half_height]
