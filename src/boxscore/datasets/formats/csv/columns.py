"""Identify the columns of a table: by --columns, else by their names, else by their content."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from shlex import quote
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.schemas import PREDICTIONS, Problem
from boxscore.datasets.formats.csv.numbers import FOUR_NUMBERS, is_numeric, parse_numbers
from boxscore.datasets.listing.files import File
from boxscore.datasets.paths import IMAGE_SUFFIX_PATTERN, infer_split_from_name
from boxscore.errors import InputError
from boxscore.settings.columns import ColumnMapping
from boxscore.settings.data import BoxFormat

BoxColumns = tuple[Sequence[BoxFormat], list[int]]
"""The box formats that the column names allow, and the indices of the columns."""

_ANY_FORMAT: Sequence[BoxFormat] = ("xyxy", "xywh", "cxcywh")
# Names are compared in lower case, without punctuation. Earlier alternatives take precedence.
_BOX = "(?:bbox|bndbox|box|boundingbox|rect|roi)"
_WIDTH, _HEIGHT = f"{_BOX}w(idth)? w width", f"{_BOX}h(eight)? h height"
_BOX_NAMES: list[tuple[Sequence[BoxFormat], list[str]]] = [
    (["xyxy"], ["xmin minx", "ymin miny", "xmax maxx", "ymax maxy"]),
    (["xyxy"], ["left", "top", "right", "bottom"]),
    (["xyxy"], ["startx xstart", "starty ystart", "endx xend", "endy yend"]),
    (["xyxy"], ["xtl topleftx", "ytl toplefty", "xbr bottomrightx", "ybr bottomrighty"]),
    (["xyxy"], ["x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4"]),
    (["xyxy"], ["x0", "y0", "x1", "y1", "x2", "y2", "x3", "y3"]),
    (["xyxy"], ["x0", "y0", "x1", "y1"]),
    (["xyxy"], ["x1", "y1", "x2", "y2"]),
    (["cxcywh"], ["xcent(er|re) cent(er|re)x cx xc", "ycent(er|re) cent(er|re)y cy yc", _WIDTH, _HEIGHT]),
    (["xywh"], ["xmin minx left x0 x1 xtl topleftx", "ymin miny top y0 y1 ytl toplefty", _WIDTH, _HEIGHT]),
    (["xywh", "cxcywh"], ["x", "y", _WIDTH, _HEIGHT]),
    (_ANY_FORMAT, ["(b|bounding)?box(es)?"]),
]
_IMAGE = "(image|img|file)*path (image|img)?filename (image|img)(name|file)? file (image|img)id frame name id"
_NAMES_BY_ROLE = {
    "size": ["(image|img)w(idth)? width", "(image|img)h(eight)? height"],
    "split": ["split subset set"],
    "ignore": ["ignore difficult"],
    "crowd": ["iscrowd crowd isgroupof"],
    "class": [
        "(class|label|category|object)names? class(es)? labels? categor(y|ies) object name tag "
        "(class|label|category)ids? cls"
    ],
}
_SCORE = "(det(ection)?|pred(iction|icted)?|b?box|class)?(scores?|conf(idences?)?(score)?|prob(ability)?s?)"
_NON_CLASS = "notes? comments? source annotator (image|img)?(url|id) date folder pose"
_NUMERIC_NON_CLASS = (
    r".*(area|width|height|size|count|time|timestamp|frame|index|idx|number) (is)?(occlu|trunc|visib).* "
    r"(b?box|ann|annotation|object|track|video|sequence)id unnamed\d* depth channels?"
)
_RESULT_COLUMNS = {"model", "model_id", "threshold", "iou", "correct", "true_label", "scored_at"}
"""The columns of `PREDICTIONS` that describe a model's output, and not the image."""
_MAX_EXAMPLE_NAMES = 30


@dataclass
class Table:
    """The string cells of a file, with one row per box."""

    file: File
    header: list[str] | None
    cells: pa.Table
    mapping: ColumnMapping
    problems: list[Problem]
    has_decimal_point: bool
    """Whether a number such as 40.125 is a decimal fraction, unless other cells show otherwise."""
    is_nested: bool = False
    """Whether `header` has the dotted names of nested fields."""

    @cached_property
    def columns(self) -> list[pa.Array]:
        return [
            column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
            for column in self.cells.columns
        ]

    @cached_property
    def names(self) -> list[str]:
        """The normalized name of each column, which is empty without a header."""
        return _normalize_header(self.header or [""] * self.cells.num_columns, is_nested=self.is_nested)

    def get_mapped_columns(self, role: str) -> list[int] | None:
        """Return the indices that --columns gives for `role`, or None if it omits the role."""
        if role not in self.mapping:
            return None
        indices = []
        for name in self.mapping[role]:
            if (index := _resolve_name(self.header or [""] * len(self.names), name)) is None:
                raise InputError(f"{self.file} has no column {name} for {role}; {self.describe_flag()}.")
            indices.append(index)
        return indices

    def may_contain_boxes(self) -> bool:
        """Return whether the table has nested fields, four numeric columns, or four numbers in one cell."""
        has_lists = any(pc.match_substring_regex(column, FOUR_NUMBERS).true_count for column in self.columns)
        return (
            (self.is_nested and len(self.names) > 1) or has_lists or sum(map(is_numeric, self.columns)) >= 4
        )

    def describe_flag(self) -> str:
        """Return advice to set --columns, with an example that uses this table's columns."""
        header = self.header or [""] * len(self.names)
        titles = [
            name if re.fullmatch("[^,:]+", name) else str(index + 1) for index, name in enumerate(header)
        ]
        numeric = [index for index, column in enumerate(self.columns) if is_numeric(column)]
        others = [index for index in range(len(titles)) if index not in numeric]
        image = _find_image_column(self.names, _list_image_columns(self))
        image = next(iter(others), 0) if image is None else image
        box = _match_box_names(self.names)
        unused = [index for index in range(len(titles)) if index != image] or [image]
        indices = box[1] if box else numeric[:4] if len(numeric) >= 4 else unused[-1:]
        example = f"image={titles[image]},box={':'.join(titles[index] for index in indices)}"
        label = _find_column(self.names, _NAMES_BY_ROLE["class"][0])
        if label not in (None, image, *indices):
            example += f",class={titles[label or 0]}"
        listed_titles = ", ".join(titles[:_MAX_EXAMPLE_NAMES])
        return f"select among its columns ({listed_titles}) as in --columns {quote(example)}"


@dataclass(frozen=True)
class Columns:
    """The index of each column in the table."""

    image: int
    box: Sequence[int]
    box_formats: Sequence[BoxFormat]
    """The box formats that the column names allow."""
    label: int | None = None
    size: Sequence[int] | None = None
    split: int | None = None
    ignore: int | None = None
    crowd: int | None = None
    area: int | None = None
    angle: int | None = None


def is_header(row: list[str], mapping: ColumnMapping, *, is_nested: bool = False) -> bool:
    """Return whether the names in `row` identify an image column and the box columns."""
    if len(row) < 2:  # every row, if the delimiter is wrong
        return False
    names = _normalize_header(row, is_nested=is_nested)

    def has_mapped_columns(role: str) -> bool:
        # In a CSV file, `objects.bbox` may be a field of the JSON in the column `objects`.
        return all(
            not name.isdecimal()
            and any(_resolve_name(row, part) is not None for part in (name, name.split(".")[0]))
            for name in mapping[role]
        )

    has_image = has_mapped_columns("image") if "image" in mapping else _find_column(names, _IMAGE) is not None
    return has_image and (has_mapped_columns("box") if "box" in mapping else bool(_match_box_names(names)))


def has_single_box_column(row: list[str]) -> bool:
    box = _match_box_names(_normalize_header(row))
    return box is not None and len(box[1]) == 1


def has_predictions(table: Table) -> bool:
    """Return whether `table` has confidence scores, or is a `query` result that selects detections.

    Open Images' ground truth has a score column of ones.
    """
    indices = table.get_mapped_columns("score")
    if indices is None:
        mapped = {index for role in table.mapping for index in table.get_mapped_columns(role) or ()}
        names = {name for index, name in enumerate(table.header or ()) if index not in mapped}
        if names <= {*PREDICTIONS.names, "rank"} and names & _RESULT_COLUMNS:
            return True
        indices = [i for i, name in enumerate(table.names) if re.fullmatch(_SCORE, name) and i not in mapped]
    scores = (
        parse_numbers(table.file, [pc.utf8_rtrim(table.columns[i], "% ")], None, prefer_point=True)
        for i in indices
    )
    return any(np.any((column > 0) & (column != 1)) for column in scores)


def find_box_columns(table: Table) -> BoxColumns | None:
    """Return the box columns that --columns or the header identifies, or None."""
    if (indices := table.get_mapped_columns("box")) is None:
        return _match_box_names(table.names)
    # The mapping gives the order, so the names determine the box format only if they are in that order.
    box = _match_box_names([table.names[index] for index in indices])
    return box[0] if box and box[1] == [*range(len(indices))] else _ANY_FORMAT, indices


def raise_unidentified_box(table: Table) -> NoReturn:
    raise InputError(
        f"The header of {table.file} does not identify the box columns. To read it, "
        f"{table.describe_flag()}, and give their order with --box-format xyxy, xywh or cxcywh."
    )


def find_columns(table: Table, box_format: BoxFormat | None) -> Columns:
    """Return the columns of `table`, or raise `InputError` if they can be read in several ways."""
    roles = {role: table.get_mapped_columns(role) or [] for role in table.mapping}
    if box := find_box_columns(table):
        box_formats, roles["box"] = box
    elif table.header and not box_format:
        raise_unidentified_box(table)
    else:
        box_formats = _assign_roles_by_content(table, roles)
    _assign_roles_by_name(table, roles)
    if "class" not in roles:
        _require_no_class_candidate(table, roles)
    label, split, ignore, crowd = (
        next(iter(roles.get(role, ())), None) for role in ("class", "split", "ignore", "crowd")
    )
    label = label if label is not None and _is_filled(table.columns[label]) else None
    size, area = roles.get("size") or None, _find_column(table.names, "areas?")
    angle = _find_column(table.names, "angles? rotations? theta") if len(roles["box"]) <= 4 else None
    return Columns(
        roles["image"][0], roles["box"], box_formats, label, size, split, ignore, crowd, area, angle
    )


def _assign_roles_by_name(table: Table, roles: dict[str, list[int]]) -> None:
    """Add the missing `roles` that the header identifies."""
    header = table.header or []
    for index in roles["box"] if header and "box" not in table.mapping else ():
        if header[index] in header[index + 1 :]:
            raise InputError(
                f"{table.file} has two columns named {header[index]}. Rename or remove one, or give column "
                f"numbers: {table.describe_flag()}."
            )
    image_columns = _list_image_columns(table)
    if "image" not in roles:
        if (image := _find_image_column(_list_unused_names(table, roles), image_columns)) is None:
            raise InputError(f"{table.file} has no column with image names; {table.describe_flag()}.")
        roles["image"] = [image]
    roles["other images"] = image_columns
    for role, patterns in _NAMES_BY_ROLE.items():
        if role not in roles and (indices := _find_all_columns(_list_unused_names(table, roles), patterns)):
            roles[role] = indices


def _require_no_class_candidate(table: Table, roles: dict[str, list[int]]) -> None:
    """Raise `InputError` if a column without a role has text or integers that differ between boxes."""
    has_box = pc.not_equal(table.columns[roles["box"][0]], "")
    used = {index for indices in roles.values() for index in indices}
    for index, name in enumerate(table.names):
        if (
            index in used
            or (table.header and not name)
            or _find_column([name], f"{_NON_CLASS} {_SCORE}") == 0
        ):
            continue
        column = table.columns[index].filter(has_box)
        value_count = len(column.unique())
        is_class_id = _is_integer(column) and _find_column([name], _NUMERIC_NON_CLASS) is None
        if value_count > 1 and (
            not is_numeric(column) or (is_class_id and value_count <= max(10, len(column) / 2))
        ):
            title = table.header[index] if table.header else str(index + 1)
            raise InputError(
                f"{table.file} has no column named class or label, but {title} may contain classes. Pass "
                f"--class-column '{title}' to use it, or --class-column none, or {table.describe_flag()}."
            )


def _assign_roles_by_content(table: Table, roles: dict[str, list[int]]) -> Sequence[BoxFormat]:
    """Add the box, and the other missing `roles` that the cells identify. Return the possible box formats."""
    columns = table.columns
    roles.setdefault("image", _list_image_columns(table)[:1])
    used = {index for indices in roles.values() for index in indices}
    filled = [index for index, column in enumerate(columns) if index not in used and _is_filled(column)]
    numeric = [index for index in filled if is_numeric(columns[index])]
    texts = [index for index in filled if index not in numeric]
    splits = [index for index in texts if len(texts) > 1 and _is_split_column(columns[index])][:1]
    labels = [index for index in texts if index not in splits and "class" not in roles]
    runs = [
        [index for _, index in run] for _, run in groupby(enumerate(numeric), lambda pair: pair[1] - pair[0])
    ]
    box, size = numeric, list[int]()
    if len(numeric) == 6 and sorted(map(len, runs)) == [2, 4]:
        size, box = sorted(runs, key=len)
    elif len(numeric) == 5 and not labels and (label := _find_class_id_column(columns, runs)) is not None:
        box, labels = [index for index in numeric if index != label], [label]
    # Vertex AI lists the vertices of a rectangle in order, so the second and third share a coordinate.
    is_rectangle = len(box) == 8 and any(
        pc.or_(
            pc.equal(columns[box[index]], columns[box[index + 2]]), pc.equal(columns[box[index]], "")
        ).false_count
        == 0
        for index in (2, 3)
    )
    if not roles["image"] or (len(box) != 4 and not is_rectangle) or len(labels) > 1:
        remedy = (
            "To read it,"
            if table.header
            else "Add a header row (filename, class, xmin, ymin, xmax, ymax), or"
        )
        raise InputError(
            f"The {len(columns)} columns of {table.file} can be read in several ways. "
            f"{remedy} {table.describe_flag()}."
        )
    roles |= {"box": box, "class": labels, "size": size, "split": splits} | roles
    # makesense.ai writes a corner and a size in this column order.
    return _ANY_FORMAT if (labels, box, size) == ([0], [1, 2, 3, 4], [6, 7]) else ["xyxy"]


def _find_class_id_column(columns: list[pa.Array], runs: list[list[int]]) -> int | None:
    """Return which of five numeric columns is the class id, or None if that is ambiguous.

    It has integers, and is the non-adjacent column, or an outer column with at most half the distinct values
    of the other.
    """
    if sorted(map(len, runs)) == [1, 4]:
        index = min(runs, key=len)[0]
    else:
        index, other = sorted((runs[0][0], runs[-1][-1]), key=lambda index: len(columns[index].unique()))
        if 2 * len(columns[index].unique()) > len(columns[other].unique()):
            return None
    return index if _is_integer(columns[index]) else None


def _is_filled(column: pa.Array) -> bool:
    return pc.not_equal(column, "").true_count > 0


def _is_integer(column: pa.Array) -> bool:
    return not pc.match_substring_regex(column, r"[.,]\d*[1-9]").true_count


def _is_split_column(column: pa.Array) -> bool:
    return all(
        name.lower() in ("", "unassigned") or infer_split_from_name(name)
        for name in column.unique().to_pylist()
    )


def _list_unused_names(table: Table, roles: dict[str, list[int]]) -> list[str]:
    used = {index for indices in roles.values() for index in indices}
    return ["" if index in used else name for index, name in enumerate(table.names)]


def _list_image_columns(table: Table) -> list[int]:
    """Return the columns that contain image file names, with those of masks last."""
    indices = [
        index
        for index, column in enumerate(table.columns)
        if pc.match_substring_regex(column, IMAGE_SUFFIX_PATTERN).true_count
    ]
    return sorted(indices, key=lambda index: "mask" in table.names[index])


def _find_image_column(names: list[str], image_columns: list[int]) -> int | None:
    candidates = [index for index in image_columns if "mask" not in names[index]]
    index = _find_column(
        [name if i in candidates or not candidates else "" for i, name in enumerate(names)], _IMAGE
    )
    return next(iter(candidates), None) if index is None else index


def _resolve_name(header: list[str], name: str) -> int | None:
    """Return the index of the column `name`: an exact name, else a number from 1, else a normalized name."""
    if name in header:
        return header.index(name)
    if name.isdecimal():
        return int(name) - 1 if 0 < int(name) <= len(header) else None
    *names, normalized = _normalize_header([*header, name])
    return names.index(normalized) if normalized and names.count(normalized) == 1 else None


def _normalize_header(header: list[str], *, is_nested: bool = False) -> list[str]:
    names = [name.lower().strip() for name in header]
    if is_nested:  # `objects.bbox.x` becomes `bbox.x`
        names = [re.sub(rf"^((?!({_BOX}|image)\.)[^.]*\.)+", "", name) for name in names]
    return [re.sub(r"[(\[].*?[)\]]|[_ ](px|norm(ali[sz]ed)?)$|[\W_]", "", name) for name in names]


def _find_column(names: list[str], patterns: str, prefix: str = "") -> int | None:
    matches = (
        index
        for pattern in patterns.split()
        for index, name in enumerate(names)
        if re.fullmatch(prefix + pattern, name)
    )
    return next(matches, None)


def _find_all_columns(names: list[str], patterns: list[str], prefix: str = "") -> list[int]:
    """Return the index of a column for each of `patterns`, or no index unless all match."""
    indices = []
    for alternatives in patterns:
        if (index := _find_column(names, alternatives, prefix)) is None:
            return []
        indices.append(index)
    return indices


def _match_box_names(names: list[str]) -> BoxColumns | None:
    for box_formats, patterns in _BOX_NAMES:
        if indices := _find_all_columns(names, patterns, f"{_BOX}?"):
            # The first vertices of a longer polygon are not its box.
            is_partial = any(
                re.fullmatch(r"x[3-9]", name) for i, name in enumerate(names) if i not in indices
            )
            return None if is_partial else (box_formats, indices)
    return None
