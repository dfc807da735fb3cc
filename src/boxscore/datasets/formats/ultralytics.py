"""Read Ultralytics' NDJSON: a record for the dataset, then one per image with YOLO rows in fractions."""

import re
from collections import Counter

from boxscore.datasets.annotations.documents import decode_json_lines, require_structure
from boxscore.datasets.annotations.records import Labels
from boxscore.datasets.annotations.shapes import (
    MISSING_BOX,
    Object,
    compute_enclosing_box,
    convert_to_corners,
    create_object,
)
from boxscore.datasets.listing.files import DatasetFiles, File
from boxscore.datasets.pairing.annotation_files import AnnotationFile, build_box_table, merge_annotation_files
from boxscore.datasets.paths import infer_split_from_name

FILE_DESCRIPTION = "Ultralytics' NDJSON"

_SHAPE_KEYS = ("boxes", "pose", "segments", "obb")


def find_files(files: DatasetFiles) -> list[File]:
    return files.find_annotation_files((".ndjson", ".jsonl"), _has_shapes)


def read_labels(files: DatasetFiles, format_files: list[File]) -> Labels:
    return merge_annotation_files(files, files.parse_files(format_files, _parse_file))


def _has_shapes(data: bytes) -> bool:
    has_header = re.match(rb'\s*[^\n]*"type":\s*"dataset"', data[:1_000_000])
    return bool(has_header) and any(f'"{key}"'.encode() in data for key in _SHAPE_KEYS)


def _parse_file(file: File) -> AnnotationFile:
    with require_structure(file, "Ultralytics' NDJSON"):
        header, *images = decode_json_lines(file)
        class_names = header.get("class_names") or {}
        name_counts = Counter(image["file"] for image in images)
        annotations = [image.get("annotations") or {} for image in images]
        # An image may describe its objects in several ways, such as both boxes and polygons.
        keys = [next(filter(shapes.get, _SHAPE_KEYS), "") for shapes in annotations]
        return AnnotationFile(
            file,
            names=[
                f"{image.get('split', '.')}/{image['file']}"
                if name_counts[image["file"]] > 1
                else str(image["file"])
                for image in images
            ],
            boxes=build_box_table(
                [_parse_object(key, row, class_names) for row in shapes.get(key, [])]
                for key, shapes in zip(keys, annotations, strict=True)
            ),
            units="fractions",
            declared_wh=[
                (float(image.get("width") or 0), float(image.get("height") or 0)) for image in images
            ],
            splits=[infer_split_from_name(image.get("split") or "") for image in images],
        )


def _parse_object(shape_key: str, row: list[float], class_names: dict[str, str]) -> Object:
    class_id, numbers = str(int(row[0])), [*map(float, row[1:])]
    corners = MISSING_BOX
    if (shape_key == "boxes" and len(numbers) == 4) or (shape_key == "pose" and len(numbers) >= 4):
        corners = convert_to_corners(numbers[:4], "cxcywh")
    elif shape_key in ("segments", "obb") and len(numbers) >= 6 and len(numbers) % 2 == 0:
        corners = compute_enclosing_box(numbers)
    return create_object(class_names.get(class_id) if class_names else class_id, corners)
