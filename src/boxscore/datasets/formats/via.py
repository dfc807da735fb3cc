"""Read the VGG Image Annotator (VIA), versions 1 and 2: its JSON and CSV exports, and its project file."""

import math
from functools import partial
from typing import Any

from boxscore.datasets.annotations.decoding import decode_json
from boxscore.datasets.annotations.documents import (
    Json,
    decode_csv_records,
    has_csv_column,
    require_structure,
)
from boxscore.datasets.annotations.records import Labels
from boxscore.datasets.annotations.shapes import (
    MISSING_BOX,
    compute_ellipse_box,
    compute_enclosing_box,
    convert_to_corners,
    create_object,
    parse_number,
)
from boxscore.datasets.listing.files import DatasetFiles, File
from boxscore.datasets.pairing.annotation_files import AnnotationFile, build_box_table, merge_annotation_files
from boxscore.errors import InputError

FILE_DESCRIPTION = "VIA's JSON or CSV"

_SHAPE_COLUMN = "region_shape_attributes"
_CLASS_ATTRIBUTES = {"class", "class_name", "label", "category", "name"}

RegionsByImage = dict[str, list[Json]]


def find_files(files: DatasetFiles) -> list[File]:
    return [
        *files.find_annotation_files((".json",), lambda data: b'"shape_attributes"' in data),
        *files.find_annotation_files((".csv",), partial(has_csv_column, name=_SHAPE_COLUMN)),
    ]


def read_labels(files: DatasetFiles, format_files: list[File]) -> Labels:
    contents = dict(files.parse_files(format_files, _parse_file))
    names = {
        name
        for images in contents.values()
        for regions in images.values()
        for region in regions
        for name in region["values"]
    }
    attribute = _select_class_attribute(names, files.settings.class_column, format_files[0])
    return merge_annotation_files(
        files,
        [
            AnnotationFile(
                file,
                names=[*images],
                boxes=build_box_table(
                    [
                        create_object(
                            region["values"].get(attribute, "") if attribute else None, region["corners"]
                        )
                        for region in regions
                    ]
                    for regions in images.values()
                ),
                implied_class="",
            )
            for file, images in contents.items()
        ],
    )


def _parse_file(file: File) -> tuple[File, RegionsByImage]:
    images: RegionsByImage = {}
    with require_structure(file, "a VIA export"):
        for entry in _decode_entries(file):
            regions = entry["regions"].values() if isinstance(entry["regions"], dict) else entry["regions"]
            images.setdefault(str(entry["filename"]), []).extend(
                _parse_region(region) for region in regions if region and region["shape_attributes"] != {}
            )
    return file, images


def _decode_entries(file: File) -> list[Json]:
    """Return the entries of `file` in the structure of the JSON export."""
    if file.key.lower().endswith(".csv"):
        return [
            row | {"regions": [row | {"shape_attributes": row[_SHAPE_COLUMN]}]}
            for row in decode_csv_records(file)
        ]
    document = decode_json(file, Json, "VIA")
    return [*document.get("_via_img_metadata", document).values()]


def _parse_region(region: Json) -> Json:
    """Return the `corners` of `region`, and the `values` of its non-empty attributes."""
    values = {name: _format_value(value) for name, value in (region.get("region_attributes") or {}).items()}
    return {
        "corners": _compute_corners(region["shape_attributes"]),
        "values": {name: value for name, value in values.items() if value},
    }


def _format_value(value: Any) -> str:
    if isinstance(value, dict):  # checkboxes
        return ", ".join(sorted(filter(value.get, value)))
    return "" if value is None else str(value).strip()


def _select_class_attribute(names: set[str], class_column: str | None, file: File) -> str | None:
    """Return the region attribute that contains the class, or None if there is none."""
    if class_column in names:
        return class_column
    if class_column == "none" or not (names or class_column):
        return None
    candidates = {name for name in names if name.lower() in _CLASS_ATTRIBUTES} or names
    if class_column or len(candidates) > 1:
        raise InputError(
            f"The regions in {file} have the attributes {sorted(names)}, and class_column={class_column!r}. "
            "Set --class-column to the attribute with the class, or to none."
        )
    return min(candidates)


def _compute_corners(shape: Json) -> list[float]:
    """Return the `xyxy` box that encloses `shape`, or NaNs for a point."""

    def parse_fields(*names: str) -> list[float]:
        return [parse_number(str(shape.get(name))) for name in names]

    match shape.get("name"):
        case "rect":
            return convert_to_corners(parse_fields("x", "y", "width", "height"), "xywh")
        case "circle" | "ellipse":
            x, y, radius_x, radius_y = parse_fields(
                "cx", "cy", *(("r", "r") if "r" in shape else ("rx", "ry"))
            )
            return compute_ellipse_box(x, y, radius_x, radius_y, math.degrees(float(shape.get("theta") or 0)))
        case "polygon" | "polyline" if shape["all_points_x"]:
            return compute_enclosing_box([*zip(shape["all_points_x"], shape["all_points_y"], strict=True)])
    return MISSING_BOX
