"""Parse the box columns of a table, and decide their box format once for all rows."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from boxscore.datasets.annotations.shapes import convert_to_corners
from boxscore.datasets.formats.csv.columns import Columns, Table
from boxscore.datasets.formats.csv.numbers import parse_numbers
from boxscore.datasets.pairing.units import infer_units
from boxscore.errors import InputError
from boxscore.settings.data import BoxFormat, DataSettings

_NO_NUMBERS = r"(?i)^(nan|n/?a|null|none|no_box|-|\[\]|\s)*$"
_EDGE_TOLERANCE = 0.01
_MAX_OUTSIDE_FRACTION = 0.02
_MAX_INVERTED_FRACTION = 0.15
"""Boxes that were drawn backwards have swapped corners, so a few of those do not rule out `xyxy`."""


def parse_boxes(
    table: Table, columns: Columns, sizes_wh: np.ndarray, settings: DataSettings
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `(N, 4)` `xyxy` box of each row, and an `(N,)` mask of the rows that have box cells."""
    cells = [table.columns[index] for index in columns.box]
    is_blank = pc.match_substring_regex(pc.binary_join_element_wise(*cells, ""), _NO_NUMBERS)
    has_box = ~is_blank.to_numpy(zero_copy_only=False)
    if len(cells) == 8:  # Vertex AI allows the second and the fourth vertex to be empty
        for index in (2, 3, 6, 7):
            cells[index] = pc.if_else(pc.equal(cells[index], ""), cells[index % 2], cells[index])
    numbers = parse_numbers(
        table.file,
        _split_box_cells(cells[0]) if len(cells) == 1 else cells,
        settings.decimal_mark or ("point" if len(cells) == 1 else None),
        prefer_point=table.has_decimal_point,
    )
    if len(cells) > 4:
        if settings.box_format:
            raise InputError(f"The boxes of {table.file} are polygon vertices. Remove --box-format.")
        points = numbers.reshape(len(numbers), -1, 2)
        return np.hstack([points.min(axis=1), points.max(axis=1)]), has_box
    box_format = settings.box_format or _infer_box_format(table, columns, numbers, sizes_wh, settings)
    return np.stack(convert_to_corners(numbers.T, box_format), axis=1), has_box


def _split_box_cells(cells: pa.Array) -> list[pa.Array]:
    """Split cells such as `[1, 2, 3, 4]` into four columns, which are empty unless it has four values."""
    values = r"[\s,;]+".join(rf"(?P<{name}>[^\s,;()\[\]]+)" for name in "abcd")
    parts = pc.extract_regex(cells, rf"^[\s(\[]*{values}[\s)\]]*$")
    return [part.fill_null("") for part in parts.flatten()]


def _infer_box_format(
    table: Table, columns: Columns, numbers: np.ndarray, sizes_wh: np.ndarray, settings: DataSettings
) -> BoxFormat:
    """Return the only one of `columns.box_formats` that fits the `(N, 4)` `numbers`, or raise."""
    candidates = [*columns.box_formats]
    mask = np.isfinite(numbers).all(axis=1) & numbers.any(axis=1)
    if len(candidates) == 1 or not mask.any():
        return candidates[0]
    numbers, sizes_wh = numbers[mask], sizes_wh[mask]
    if (settings.box_units or infer_units(numbers, str(table.file))[0]) == "fractions":
        sizes_wh = np.ones((len(numbers), 2))
    else:  # in pixels, centres are used only if the column names or --box-format say so
        candidates.remove("cxcywh")
    fitting = [
        name for name in candidates if len(candidates) == 1 or _is_within_image(numbers, name, sizes_wh)
    ]
    if len(fitting) > 1 and columns.area is not None:
        areas = parse_numbers(table.file, [table.columns[columns.area]], "point")[mask, 0]
        fitting = [name for name in fitting if _has_areas(numbers, name, areas)] or fitting
    if len(fitting) == 1:
        return fitting[0]
    reason = "two corners, or a position and a size" if "xyxy" in candidates else "a corner or its centre"
    example = ", ".join(f"{number:g}" for number in numbers[0])
    raise InputError(
        f"In {table.file}, a box such as ({example}) may be given by {reason}. Add --box-format "
        f"{' or '.join(fitting or candidates)}. If other columns hold the box, {table.describe_flag()}."
    )


def _is_within_image(numbers: np.ndarray, box_format: BoxFormat, sizes_wh: np.ndarray) -> bool:
    """Return whether nearly all boxes have an area and lie inside their image, whose size may be NaN."""
    corners = np.stack(convert_to_corners(numbers.T, box_format), axis=1)
    start, end = corners[:, :2], corners[:, 2:]
    sizes_wh = np.where(sizes_wh > 0, sizes_wh, np.nan)
    is_outside = (start < -_EDGE_TOLERANCE * sizes_wh) | (end > (1 + _EDGE_TOLERANCE) * sizes_wh)
    inverted_fraction = np.mean((end <= start).any(axis=1))
    return bool(np.mean(is_outside) < _MAX_OUTSIDE_FRACTION and inverted_fraction <= _MAX_INVERTED_FRACTION)


def _has_areas(numbers: np.ndarray, box_format: BoxFormat, areas: np.ndarray) -> bool:
    xmin, ymin, xmax, ymax = convert_to_corners(numbers.T, box_format)
    return bool(np.allclose((xmax - xmin) * (ymax - ymin), areas, rtol=0.01))
