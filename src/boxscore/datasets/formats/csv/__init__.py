"""Read tables of boxes: CSV files, including spreadsheet exports, JSON Lines and Parquet."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.schemas import Problem
from boxscore.core.arrow import filter_rows
from boxscore.core.boxes import CORNERS
from boxscore.datasets.annotations.records import Labels, create_padded_table
from boxscore.datasets.formats.csv.classes import infer_class_from_path, resolve_open_images_ids
from boxscore.datasets.formats.csv.columns import Columns, Table, find_columns, has_predictions, is_header
from boxscore.datasets.formats.csv.coordinates import parse_boxes
from boxscore.datasets.formats.csv.layout import create_row_problem, detect_layout
from boxscore.datasets.formats.csv.numbers import parse_numbers
from boxscore.datasets.formats.csv.tables import (
    read_table,
    sample_json_names,
    sample_parquet_names,
    sample_table,
)
from boxscore.datasets.listing.embedded import group_shards
from boxscore.datasets.listing.files import DatasetFiles, File
from boxscore.datasets.pairing.annotation_files import BOXES, AnnotationFile, merge_annotation_files
from boxscore.datasets.paths import infer_split_from_name, split_words
from boxscore.errors import InputError
from boxscore.settings.columns import ColumnMapping, parse_column_mapping

FILE_DESCRIPTION = "a CSV, JSON Lines or Parquet table with an image's name and four numbers in each row"

_TRUE_PATTERN = r"(?i)^(1|1\.0|true|yes|y)$"
_TEXT_SUFFIXES, _JSON_SUFFIXES = (".csv", ".tsv", ".txt"), (".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", *_JSON_SUFFIXES)


def find_files(files: DatasetFiles) -> list[File]:
    mapping = _get_mapping(files)
    numbers = [name for role in ("image", "box") for name in mapping.get(role, ()) if name.isdecimal()]

    def is_text_table(data: bytes) -> bool:
        layout = detect_layout(data, mapping, accept_any=bool(numbers))
        return layout is not None and layout.column_count >= max(map(int, numbers), default=0)

    format_files = [
        *files.find_annotation_files(_TEXT_SUFFIXES, is_text_table),
        *files.find_annotation_files(
            _JSON_SUFFIXES, lambda data: is_header(sample_json_names(data), mapping, is_nested=True)
        ),
        *find_parquet_files(files),
    ]
    keys = [
        *(key for key in files.list_unrecognized(all_suffixes=True) if key.lower().endswith(_TABLE_SUFFIXES)),
        *(shards[0] for shards in group_shards(files.list_label_files(".parquet"))),
    ]
    for file in map(files.get_label_file, keys):
        if file not in format_files and (detail := _describe_unidentified_table(file)):
            if files.settings.columns and not format_files and files.is_strict:
                raise InputError(f"--columns {files.settings.columns} matches no table. In {file}, {detail}.")
            files.skip_file(file, "unknown_file", detail)
    return format_files


def find_parquet_files(files: DatasetFiles, is_selected: Callable[[list[str]], bool] = bool) -> list[File]:
    """Return the Parquet files whose field names identify boxes and satisfy `is_selected`."""
    format_files = []
    for keys in group_shards(files.list_label_files(".parquet")):
        shards = [*map(files.get_label_file, keys)]
        names = next(filter(None, map(sample_parquet_names, shards)), [])
        if is_selected(names) and is_header(names, _get_mapping(files), is_nested=True):
            format_files += shards
    return format_files


def read_labels(files: DatasetFiles, format_files: list[File]) -> Labels:
    reasons = {file: _describe_secondary_table(files, file) for file in format_files}
    if not all(reasons.values()):
        format_files = [file for file in format_files if not reasons[file]]
        for file in reasons.keys() - format_files:
            files.skip_file(file, "unused_labels", f"{reasons[file]}; to use it, name it with --annotations")
    return merge_annotation_files(files, files.parse_files(format_files, partial(_parse_file, files)))


def _get_mapping(files: DatasetFiles) -> ColumnMapping:
    mapping = parse_column_mapping(files.settings.columns)
    if not (name := files.settings.class_column):
        return mapping
    if "class" in mapping:
        raise InputError(f"Both --class-column {name} and --columns name the class column. Remove one.")
    return mapping | {"class": [] if name.lower() == "none" else [name]}


def _describe_unidentified_table(file: File) -> str | None:
    """Return an example of --columns for `file`, or None unless it is a table that may contain boxes."""
    with suppress(InputError):  # it is then reported like any other unused file
        if (table := sample_table(file)) and table.may_contain_boxes():
            return f"the image and box columns are not identified; if it has boxes, {table.describe_flag()}"
    return None


def _describe_secondary_table(files: DatasetFiles, file: File) -> str | None:
    """Return why `file` is not used if there is another table, or None if it is always used."""
    if "submission" in split_words(file.stem):
        return "it is a competition's sample submission"
    mapping = _get_mapping(files)
    if file.key.lower().endswith(_TEXT_SUFFIXES) and (layout := detect_layout(file.data, mapping)):
        if "MaskPath" in (layout.header or ()):
            return "it lists Open Images' masks, which exist for only some of the boxes"
        is_positional = (
            any(map(str.isdecimal, mapping["box"])) if "box" in mapping else files.settings.box_format
        )
        if layout.header and not is_header(layout.header, mapping) and not is_positional:
            return _describe_unidentified_table(file)
    return None


def _parse_file(files: DatasetFiles, file: File) -> AnnotationFile | None:
    settings, table = files.settings, read_table(file, _get_mapping(files))
    if not len(table.cells):
        return AnnotationFile(file, [], BOXES.empty_table(), problems=table.problems)
    if has_predictions(table) and not files.accept_predictions(file):
        return None
    columns = find_columns(table, settings.box_format)
    table = _drop_unnamed_rows(table, columns.image)

    def get_column(index: int | None) -> pa.Array:
        return pa.repeat("", len(table.cells)) if index is None else table.columns[index]

    names = get_column(columns.image).dictionary_encode()
    image_indices = names.indices.to_numpy().astype(np.int64)
    first_rows = np.unique(image_indices, return_index=True)[1]
    size_cells = [get_column(index) for index in columns.size or (None, None)]
    sizes_wh = parse_numbers(file, size_cells, settings.decimal_mark)
    corners, has_box = parse_boxes(table, columns, sizes_wh, settings)
    # An image whose rows have no numbers, or only zeros as in DeepForest, contains no objects.
    has_box &= np.isin(image_indices, image_indices[has_box & corners.any(axis=1)])
    _report_rotation(table, columns)
    labels = (
        {} if columns.label is None else {"label": resolve_open_images_ids(files, get_column(columns.label))}
    )
    boxes = create_padded_table(
        BOXES,
        len(corners),
        image=image_indices,
        **labels,
        **dict(zip(CORNERS, corners.T.copy(), strict=True)),
        ignore=pc.match_substring_regex(get_column(columns.ignore), _TRUE_PATTERN),
        crowd=pc.match_substring_regex(get_column(columns.crowd), _TRUE_PATTERN),
    )
    return AnnotationFile(
        file,
        names=names.dictionary.to_pylist(),
        boxes=filter_rows(boxes, has_box),
        units=None,
        declared_wh=np.nan_to_num(sizes_wh[first_rows]),
        splits=[*map(infer_split_from_name, get_column(columns.split).take(first_rows).to_pylist())],
        implied_class=infer_class_from_path(file) if columns.label is None else None,
        problems=table.problems,
    )


def _report_rotation(table: Table, columns: Columns) -> None:
    """Append a problem if a column may rotate the boxes. Its unit and its pivot are unknown."""
    if (
        columns.angle is not None
        and pc.match_substring_regex(table.columns[columns.angle], "[1-9]").true_count
    ):
        detail = (
            f"its column {table.names[columns.angle]} is not applied; if it rotates the boxes, list their "
            "vertices in the columns x1, y1 to x4, y4"
        )
        table.problems.append(Problem(table.file.key, "unused_rotation", "kept", detail))


def _drop_unnamed_rows(table: Table, image_column: int) -> Table:
    is_unnamed = pc.equal(table.columns[image_column], "")
    rows = table.cells.filter(is_unnamed).to_pylist()
    problems = [create_row_problem(table.file, row.values(), "has no image name") for row in rows]
    return replace(
        table, cells=filter_rows(table.cells, pc.invert(is_unnamed)), problems=table.problems + problems
    )
