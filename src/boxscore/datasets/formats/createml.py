"""Read Create ML's JSON, whose boxes are a centre and a size. labelImg writes one such file per image."""

from functools import partial
from pathlib import PureWindowsPath

from boxscore.datasets.annotations.decoding import decode_json
from boxscore.datasets.annotations.documents import Json, get_directory_glob, group_entries, require_structure
from boxscore.datasets.annotations.records import Labels
from boxscore.datasets.annotations.shapes import Object, convert_to_corners, create_object, parse_number
from boxscore.datasets.listing.files import DatasetFiles, File
from boxscore.datasets.pairing.annotation_files import (
    AnnotationFile,
    build_box_table,
    merge_annotation_files,
)

FILE_DESCRIPTION = "Create ML's JSON"

_IMAGE_KEYS = ("image", "imagefilename", "imageFilename")


def find_files(files: DatasetFiles) -> list[File]:
    return files.find_annotation_files((".json",), _is_createml)


def read_labels(files: DatasetFiles, format_files: list[File]) -> Labels:
    groups = group_entries(files.parse_files(format_files, partial(_parse_file, files)))
    return merge_annotation_files(
        files,
        [
            AnnotationFile(
                file,
                [name for name, _ in images],
                build_box_table(objects for _, objects in images),
                units=None,
            )
            for file, images in groups.items()
        ],
    )


def _is_createml(data: bytes) -> bool:
    has_image = any(f'"{key}"'.encode() in data[:65536] for key in _IMAGE_KEYS)
    has_boxes = b'"coordinates"' in data or b'"verified"' in data  # labelImg's file may have no box
    return has_image and b'"annotation' in data[:65536] and has_boxes


def _parse_file(files: DatasetFiles, file: File) -> tuple[File, list[tuple[str, list[Object]]]] | None:
    """Return `file` with the name and the objects of each image, or None if it contains predictions."""
    with require_structure(file, "Create ML's JSON"):
        entries = decode_json(file, list[Json], "Create ML")
        names = [str(entry[next(filter(entry.get, _IMAGE_KEYS), "image")]) for entry in entries]
        boxes = [entry["annotation" if "annotation" in entry else "annotations"] for entry in entries]
        has_scores = any(box.get("confidence") not in (None, 1) for image in boxes for box in image)
        if has_scores and not files.accept_predictions(file):
            return None
        is_sidecar = len(names) == 1 and PureWindowsPath(names[0]).stem == file.stem
        return get_directory_glob(file) if is_sidecar else file, [
            (name, [*map(_parse_object, image)]) for name, image in zip(names, boxes, strict=True)
        ]


def _parse_object(box: Json) -> Object:
    numbers = [parse_number(str(box["coordinates"].get(key))) for key in ("x", "y", "width", "height")]
    label = box.get("label")
    return create_object(None if label is None else str(label), convert_to_corners(numbers, "cxcywh"))
