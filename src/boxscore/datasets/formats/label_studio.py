"""Read Label Studio's JSON, JSON-MIN and CSV exports, and the file per annotation in its target storage.

Coordinates are percentages of the image size.
"""

import math
import re
from functools import partial
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.schemas import Problem
from boxscore.core.images import IMAGE_SUFFIXES
from boxscore.datasets.annotations.decoding import decode_json
from boxscore.datasets.annotations.documents import (
    Json,
    decode_csv_records,
    get_directory_glob,
    group_entries,
    has_csv_column,
    require_structure,
)
from boxscore.datasets.annotations.records import Labels
from boxscore.datasets.annotations.shapes import (
    Object,
    compute_ellipse_box,
    compute_enclosing_box,
    compute_rotated_enclosing_box,
    create_object,
)
from boxscore.datasets.listing.files import DatasetFiles, File
from boxscore.datasets.pairing.annotation_files import AnnotationFile, build_box_table, merge_annotation_files
from boxscore.datasets.pairing.image_index import compute_stems
from boxscore.datasets.paths import get_basename, get_parent, normalize_separators

FILE_DESCRIPTION = "Label Studio's JSON or CSV"

_UPLOAD_PREFIX = re.compile(r"^.*/upload/(\d+/)?[0-9a-f]{8}-")
_SHAPE_KEYS = {"x", "points", "rle"}
_CLASS_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "labels")
_SHAPE_MARKERS = (b'"rectanglelabels"', b'"polygonlabels"', b'"original_width"')


def find_files(files: DatasetFiles) -> list[File]:
    def has_shapes(data: bytes) -> bool:
        return any(marker in data for marker in _SHAPE_MARKERS)

    def is_candidate(data: bytes) -> bool:
        return has_shapes(data) or _is_stored_annotation(data)

    candidates = [
        *files.find_annotation_files((".json",), is_candidate),
        *files.find_annotation_files(
            (".csv", ".tsv"), lambda data: has_csv_column(data, "annotation_id") and has_shapes(data)
        ),
        *_find_files_without_suffix(files),
    ]
    # A stored annotation without shapes is background, unless the project has no shapes at all.
    directories = {get_parent(file.key) for file in candidates if has_shapes(file.data)}
    return [file for file in candidates if get_parent(file.key) in directories]


def read_labels(files: DatasetFiles, format_files: list[File]) -> Labels:
    annotation_files = []
    for file, tasks in group_entries(files.parse_files(format_files, partial(_decode_tasks, files))).items():
        with require_structure(file, "Label Studio tasks"):
            annotation_files.append(_parse_tasks(files, file, tasks))
    return merge_annotation_files(files, annotation_files)


def _is_stored_annotation(data: bytes) -> bool:
    return data[:100].lstrip().startswith(b"{") and b'"task"' in data and b'"result"' in data


def _find_files_without_suffix(files: DatasetFiles) -> list[File]:
    """Return the stored annotations that are named by their id alone, sampling one file per directory."""
    paths = files.list_label_files(*"0123456789")["path"]
    candidates = [
        *map(files.get_label_file, paths.filter(pc.match_substring_regex(paths, r"(^|/)\d+$")).to_pylist())
    ]
    samples = {get_parent(file.key): file for file in candidates}
    return [
        file
        for file in candidates
        if _is_stored_annotation(samples[get_parent(file.key)].data) and _is_stored_annotation(file.data)
    ]


def _decode_tasks(files: DatasetFiles, file: File) -> tuple[File, list[Json]] | None:
    """Return the tasks of `file`, each with its `data` and its submitted `annotations`.

    Return None if it has only predictions and --annotations does not name it.
    """
    with require_structure(file, "Label Studio tasks"):
        is_table = file.key.lower().endswith((".csv", ".tsv"))
        content: Any = decode_csv_records(file) if is_table else decode_json(file, object, "Label Studio")
        if isinstance(content, dict) and isinstance(content.get("task"), dict):
            return get_directory_glob(file), [content["task"] | {"annotations": [content]}]
        tasks = [*map(_normalize_task, content if isinstance(content, list) else [content])]
        if any(task["annotations"] for task in tasks) or not any(task.get("predictions") for task in tasks):
            return file, tasks
        if files.accept_predictions(file):
            return file, [task | {"annotations": task.get("predictions") or []} for task in tasks]
        return None


def _normalize_task(task: Json) -> Json:
    if "data" in task:
        return task | {"annotations": task.get("annotations") or task.get("completions") or []}
    # JSON-MIN and CSV have a flat entry for each annotation, and for each task that nobody has labelled.
    is_labelled = task.get("annotation_id") not in (None, "") or _extract_regions(task)
    return {"id": task.get("id"), "data": task, "annotations": [task] if is_labelled else []}


def _parse_tasks(files: DatasetFiles, file: File, tasks: list[Json]) -> AnnotationFile:
    annotations_by_image: dict[str, list[Json]] = {}
    names = _restore_original_names(files, [*map(_get_image_name, tasks)])
    for name, task in zip(names, tasks, strict=True):
        for annotation in task["annotations"]:
            if not annotation.get("was_cancelled"):
                annotations_by_image.setdefault(name, []).append(annotation)
    regions = [
        _extract_regions(max(annotations, key=_get_precedence))
        for annotations in annotations_by_image.values()
    ]
    sizes = [
        (image_regions[0].get("original_width"), image_regions[0].get("original_height"))
        if image_regions
        else (0, 0)
        for image_regions in regions
    ]
    detail = "{} has {} annotations; the one marked as ground truth, or else the latest, is used"
    return AnnotationFile(
        file,
        names=[*annotations_by_image],
        boxes=build_box_table(
            [_parse_object(region) for region in image_regions] for image_regions in regions
        ),
        units="fractions",
        declared_wh=sizes,
        problems=[
            Problem(file.key, "repeated_labels", "skipped", detail.format(name, len(annotations)))
            for name, annotations in annotations_by_image.items()
            if len(annotations) > 1
        ],
    )


def _get_image_name(task: Json) -> str:
    """Return the image path in the task's URL. The URL is never fetched."""
    texts = [value for value in task["data"].values() if isinstance(value, str)]
    paths = [unquote(text.rpartition("?d=")[2].partition("?")[0]) for text in texts]
    images = [path for path in paths if path.lower().endswith(IMAGE_SUFFIXES)]
    return normalize_separators(images[0]) if images else f"the image of task {task.get('id')}"


def _restore_original_names(files: DatasetFiles, names: list[str]) -> list[str]:
    """Map unmatched upload names, which Label Studio prefixes and sanitizes, to the original file names."""
    is_listed = files.index.has_stems(compute_stems(pa.array(names, pa.string()))).to_pylist()
    originals: dict[str, set[str]] = {
        _UPLOAD_PREFIX.sub("", name): set()
        for name, listed in zip(names, is_listed, strict=True)
        if not listed
    }
    for keys in files.index.iter_keys() if originals else ():
        for name in map(get_basename, keys.to_pylist()):
            if (sanitized := re.sub(r"[^-\w.]", "", name.replace(" ", "_"))) in originals:
                originals[sanitized].add(name)

    def restore_name(upload: str) -> str:
        name = _UPLOAD_PREFIX.sub("", upload)
        return min(originals[name]) if len(originals[name]) == 1 else name

    return [name if listed else restore_name(name) for name, listed in zip(names, is_listed, strict=True)]


def _get_precedence(annotation: Json) -> tuple[bool, str]:
    return bool(annotation.get("ground_truth")), annotation.get("updated_at") or ""


def _extract_regions(annotation: Json) -> list[Json]:
    """Return the shapes of `annotation`, merging results that share an id, such as a box and its class."""
    if "result" in annotation:
        by_id: dict[Any, Json] = {}
        for index, part in enumerate(annotation["result"]):
            by_id.setdefault(part.get("id", index), {}).update(part | part.get("value", {}))
        regions = [*by_id.values()]
    else:
        regions = [region for value in annotation.values() if isinstance(value, list) for region in value]
    return [region for region in regions if isinstance(region, dict) and region.keys() & _SHAPE_KEYS]


def _parse_object(region: Json) -> Object:
    names = next(filter(None, map(region.get, _CLASS_KEYS)), [None])
    return create_object(names[0], [percent / 100 for percent in _compute_corners(region)])


def _compute_corners(region: Json) -> list[float]:
    """Return the `xyxy` box that encloses `region`, in percent, or NaNs if it has none."""
    if region.get("points"):
        return compute_enclosing_box(region["points"])
    x, y, width, height = (
        math.nan if region.get(key) is None else float(region[key]) for key in ("x", "y", "width", "height")
    )
    box = [x, y, x + width, y + height]
    if not region.get("rotation") and "radiusX" not in region:
        return box
    # Rotate in pixels: percentages distort angles unless the image is square.
    size = np.array([region["original_width"], region["original_height"]] * 2, float)
    degrees = float(region.get("rotation") or 0)
    if "radiusX" in region:
        x, y, radius_x, radius_y = size * [x, y, region["radiusX"], region["radiusY"]]
        return [*(compute_ellipse_box(x, y, radius_x, radius_y, degrees) / size)]
    pixels = [*(size * box)]
    return [*(compute_rotated_enclosing_box(pixels, degrees, pixels[:2]) / size)]
