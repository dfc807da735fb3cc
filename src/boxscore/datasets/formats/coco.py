"""Read COCO JSON, as one file or one per split. Classes are joined by name, never by id.

LVIS, COCO Camera Traps, and the COCO exports of CVAT and Label Studio are dialects of it.
"""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.schemas import Problem
from boxscore.core.arrow import with_column
from boxscore.core.boxes import CORNERS
from boxscore.datasets.annotations.decoding import decode_json, iter_json_chunks
from boxscore.datasets.annotations.records import Labels, create_padded_table
from boxscore.datasets.annotations.segmentation import compute_segmentation_box
from boxscore.datasets.annotations.shapes import (
    MISSING_BOX,
    convert_to_corners,
    parse_number,
    rotate_about_centre,
)
from boxscore.datasets.listing.files import DatasetFiles, File
from boxscore.datasets.pairing.annotation_files import BOXES, AnnotationFile, merge_annotation_files
from boxscore.datasets.pairing.numbering import FileIds, Id, Numbering, normalize_id
from boxscore.datasets.paths import infer_split_from_path
from boxscore.errors import InputError
from boxscore.settings.data import BoxFormat, DataSettings

FILE_DESCRIPTION = "COCO JSON"

_KEYS = (b'"images"', b'"annotations"', b'"categories"', b'"file_name"', b'"image_id"', b'"bbox"')
_OTHER_TASK = re.compile("person_keypoints|captions|stuff|panoptic")
_NULL = msgspec.Raw(b"null")


# Only these fields are decoded: skipping the polygons saves most of the time.
class _Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str = ""
    coco_url: str | None = None  # LVIS has no `file_name`
    width: float | None = None
    height: float | None = None
    not_exhaustive_category_ids: Any = None  # LVIS only


class _Annotation(msgspec.Struct, gc=False):
    image_id: Id = None
    category_id: Id = None
    bbox: tuple[float | None, ...] | None = None
    area: float | None = None
    iscrowd: bool | float | None = None
    ignore: bool | float | None = None
    score: Any = None
    confidence: Any = None
    attributes: Any = None
    segmentation: msgspec.Raw = _NULL

    @property
    def has_score(self) -> bool:
        """Whether it has a confidence other than the constant 1 that converters give to ground truth."""
        return self.score not in (None, 1) or self.confidence not in (None, 1)

    @property
    def is_from_cvat(self) -> bool:
        return isinstance(self.attributes, dict) and "occluded" in self.attributes


class _Category(msgspec.Struct, gc=False):
    id: Id
    name: str | int


class _Dataset(msgspec.Struct):
    images: msgspec.Raw
    annotations: msgspec.Raw = _NULL
    categories: list[_Category] = []
    info: Any = None


class _Images(NamedTuple):
    ids: list[Id]
    names: pa.Array
    sizes_wh: np.ndarray
    is_lvis: bool


@dataclass
class _Annotations:
    """The annotations of one file, which are added in chunks so that few Python objects exist at once."""

    image_indices: dict[Id, int]
    class_names: dict[Id, str]
    box_format: BoxFormat
    tables: list[pa.Table] = field(default_factory=lambda: [BOXES.empty_table()])
    unknown_id_counts: Counter[Id] = field(default_factory=Counter)
    area_mismatch_count: int = 0
    count: int = 0
    has_scores: bool = False
    has_shapes: bool = False
    is_from_cvat: bool = False
    has_both_id_types: bool = False

    def add_chunk(self, annotations: list[_Annotation]) -> None:
        images = self._find_images(annotations)
        classes, corners = self.class_names, _compute_corners(annotations, self.box_format)
        labels = pa.array(
            [classes.get(box.category_id) if classes else str(box.category_id) for box in annotations],
            pa.string(),
        )
        areas = pa.array([box.area for box in annotations], pa.float64())
        boxes = create_padded_table(
            BOXES,
            len(annotations),
            image=images,
            label=labels,
            **dict(zip(CORNERS, corners.T, strict=True)),
            ignore=np.fromiter([box.ignore for box in annotations], bool),
            crowd=np.fromiter([box.iscrowd for box in annotations], bool),
            area=areas,
        )
        # COCO Camera Traps marks an image without animals with a boxless annotation of the class `empty`.
        is_placeholder = np.isnan(corners).all(axis=1) & np.array(pc.equal(labels, "empty").fill_null(False))
        self.tables.append(boxes.filter((images >= 0) & ~is_placeholder))
        self.unknown_id_counts.update(annotations[index].image_id for index in np.flatnonzero(images < 0))
        self.area_mismatch_count += _count_area_mismatches(areas, corners)
        self.count += len(annotations)
        self.has_scores |= any(box.has_score for box in annotations if box.score or box.confidence)
        self.has_shapes |= not np.isnan(corners).all() or any(box.bbox is not None for box in annotations)
        self.is_from_cvat |= any(box.is_from_cvat for box in annotations if box.attributes)

    def _find_images(self, annotations: list[_Annotation]) -> np.ndarray:
        """Return the index of each annotation's image, or -1. Both id types are indexed only on a miss."""
        images = np.fromiter([self.image_indices.get(box.image_id, -1) for box in annotations], int)
        if self.has_both_id_types or (images >= 0).all():
            return images
        self.image_indices, self.has_both_id_types = _add_other_id_type(self.image_indices), True
        return self._find_images(annotations)


def find_files(files: DatasetFiles) -> list[File]:
    return files.find_annotation_files((".json",), _is_coco)


def read_labels(files: DatasetFiles, format_files: list[File]) -> Labels:
    # COCO's own download has files for other tasks beside `instances_*`.
    has_instances = any(file.stem.startswith("instances") for file in format_files)
    other_tasks = [file for file in format_files if has_instances and _OTHER_TASK.match(file.stem)]
    for file in other_tasks:
        files.skip_file(file, "unused_labels", "it is for another task, and the instances file has the boxes")
    contents = files.parse_files(
        [file for file in format_files if file not in other_tasks], partial(_parse_file, files)
    )
    annotation_files = [annotation_file for _, annotation_file in contents if annotation_file]
    _validate_crowds(annotation_files, files.settings)
    labels = merge_annotation_files(files, annotation_files)
    labels.numbering = Numbering(files.index, [ids for ids, _ in contents])
    return labels


def _is_coco(data: bytes) -> bool:
    """Return whether `data` has three of COCO's keys, so that a truncated file fails and is not ignored."""
    is_results = data[:4096].lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n").startswith(b"[")
    return not is_results and any(sum(key in part for key in _KEYS) >= 3 for part in (data[:65536], data))


def _parse_file(files: DatasetFiles, file: File) -> tuple[FileIds, AnnotationFile | None] | None:
    """Return the ids and annotations of `file`, or None if it has predictions.

    The annotations are None for captions and test image lists.
    """
    dataset = decode_json(file, _Dataset, "COCO")
    images = _read_images(file, dataset.images)
    classes = [(category.id, str(category.name)) for category in dataset.categories]
    category_ids, class_names = [key for key, _ in classes], [name for _, name in classes]
    image_indices, category_indices = _index_by_id(images.ids), _index_by_id(category_ids)
    annotations = _Annotations(
        image_indices,
        {key: class_names[index] for key, index in _add_other_id_type(category_indices).items()},
        files.settings.box_format or "xywh",
    )
    if has_list := dataset.annotations != _NULL:
        for chunk in iter_json_chunks(file, dataset.annotations, _Annotation, "COCO", "annotations"):
            annotations.add_chunk(chunk)
    info = dataset.info
    del dataset  # it refers to the file's content
    file.release_data()
    if annotations.has_scores and not files.accept_predictions(file):
        return None
    names = images.names.to_pylist()
    if "" in names:
        image_id = images.ids[names.index("")]
        raise InputError(f"In {file}, the image with the id {image_id!r} has no file_name. Add it.")
    ids = FileIds(
        file.key,
        pa.array(map(normalize_id, images.ids), pa.string()),
        images.names,
        classes,
    )
    # An empty list means images without objects, but in a test file it means that their labels are withheld.
    is_background = has_list and not annotations.count and infer_split_from_path(file.key) != "test"
    if not (is_background or annotations.has_shapes):
        files.skip_file(file, "unused_labels", "it lists images, and has no bbox or segmentation")
        return ids, None
    _require_unique_ids(file, "images", images.ids, names, image_indices)
    _require_unique_ids(file, "categories", category_ids, class_names, category_indices)
    return ids, _build_annotation_file(file, info, images, names, annotations, files.settings)


def _read_images(file: File, array: msgspec.Raw) -> _Images:
    ids, names, sizes, is_lvis = [], [], [], False
    for images in iter_json_chunks(file, array, _Image, "COCO", "images"):
        ids += [image.id for image in images]
        # Only the path of a URL is used. It is never fetched.
        paths = [
            image.file_name or re.sub(r"^\w+://[^/]*/|\?.*", "", image.coco_url or "") for image in images
        ]
        names.append(pa.array(paths, pa.string()))
        sizes.append(
            np.array([(image.width or 0, image.height or 0) for image in images], np.float32).reshape(-1, 2)
        )
        is_lvis |= any(image.not_exhaustive_category_ids is not None for image in images)
    return _Images(ids, pa.concat_arrays(names), np.concatenate(sizes), is_lvis)


def _compute_corners(annotations: list[_Annotation], box_format: BoxFormat) -> np.ndarray:
    """Return the `(N, 4)` `xyxy` boxes: each `bbox`, or else the box that encloses the segmentation."""
    bboxes = [box.bbox if box.bbox and len(box.bbox) == 4 else MISSING_BOX for box in annotations]
    # In column-major order, reductions over each box's coordinates are several times faster.
    numbers = np.asfortranarray(np.fromiter(chain.from_iterable(bboxes), float).reshape(-1, 4))
    corners = np.stack(convert_to_corners(numbers.T, box_format)).T
    # CVAT's `bbox` is the rectangle before its rotation. Its masks (`iscrowd`) are already rotated.
    for index, box in enumerate(annotations):
        if box.attributes and box.is_from_cvat and not box.iscrowd:
            degrees = parse_number(str(box.attributes.get("rotation") or 0))
            corners[index] = rotate_about_centre(corners[index].tolist(), degrees)
    for index in np.flatnonzero(np.isnan(numbers).all(axis=1) | ~numbers.any(axis=1)).tolist():
        if segmentation := msgspec.json.decode(annotations[index].segmentation):
            corners[index] = compute_segmentation_box(segmentation)
    return corners


def _build_annotation_file(
    file: File,
    info: Any,
    images: _Images,
    names: list[str],
    annotations: _Annotations,
    settings: DataSettings,
) -> AnnotationFile:
    boxes = pa.concat_tables(annotations.tables)
    problems = [
        Problem(file.key, "no_image", "skipped", f"no image has the id {key!r} (boxes: {count})")
        for key, count in annotations.unknown_id_counts.items()
    ]
    if images.is_lvis:
        detail = "LVIS labels each image for only some classes; objects of the others count as background"
        problems.append(Problem(file.key, "partial_labels", "kept", detail))
    # CVAT sets `iscrowd` on every mask and ellipse, because it writes them run-length encoded.
    if not (settings.iscrowd == "crowd" if settings.iscrowd else not annotations.is_from_cvat):
        boxes = with_column(boxes, "crowd", pa.repeat(False, len(boxes)))
    if (mismatch_count := annotations.area_mismatch_count) > annotations.count / 2:
        detail = f"the area of {mismatch_count:,} of its {annotations.count:,} objects does not fit their box"
        problems.append(Problem(file.key, "area_mismatch", "repaired", f"{detail}; the box's area is used"))
        boxes = with_column(boxes, "area", pa.nulls(len(boxes), pa.float64()))
    return AnnotationFile(
        file,
        names=names,
        boxes=boxes,
        units=None,
        declared_wh=images.sizes_wh,
        # Label Studio declares the size of the stored image, and draws on the displayed one.
        is_displayed=isinstance(info, dict) and info.get("contributor") == "Label Studio",
        problems=problems,
    )


def _count_area_mismatches(areas: pa.Array, corners: np.ndarray) -> int:
    """Count the `areas` that cannot be their object's area in pixels."""
    values: np.ndarray = areas.to_numpy(zero_copy_only=False)
    signed_wh = corners[:, 2:] - corners[:, :2]
    sizes_wh: np.ndarray = np.abs(signed_wh)
    exceeds_box = values > 1.1 * (sizes_wh + 1).prod(axis=1)
    is_fraction = (values > 0) & (values < 1) & (sizes_wh.prod(axis=1) > 4)
    return int(np.sum(exceeds_box | is_fraction))


def _validate_crowds(annotation_files: list[AnnotationFile], settings: DataSettings) -> None:
    """Raise `InputError` if every box is a crowd, which leaves nothing to train on or to measure."""
    files_with_boxes = [content for content in annotation_files if len(content.boxes)]
    if (
        files_with_boxes
        and not settings.iscrowd
        and all(pc.all(content.boxes["crowd"]).as_py() for content in files_with_boxes)
    ):
        raise InputError(
            f"Every annotation in {files_with_boxes[0].file} has iscrowd=1, so all would be ignored. "
            "Some tools set it on every mask. Set --iscrowd object to read them as objects, or "
            "--iscrowd crowd to ignore them."
        )


def _index_by_id(ids: list[Id]) -> dict[Id, int]:
    """Map each id to its first index."""
    return dict(zip(reversed(ids), reversed(range(len(ids))), strict=True))


def _require_unique_ids(
    file: File, kind: str, ids: list[Id], names: list[str], indices: dict[Id, int]
) -> None:
    for index, key in enumerate(ids):
        if names[first := indices[key]] != names[index]:
            raise InputError(
                f"In {file}, the {kind} {names[first]} and {names[index]} share the id {key}. "
                "Ids must be unique: assign a different id to one of them."
            )


def _add_other_id_type(indices: dict[Id, int]) -> dict[Id, int]:
    """Index each id both as a number and as a string, since exporters mix the two."""
    other_type: dict[Id, int] = {
        int(key) if isinstance(key, str) and key.isdecimal() else str(key): index
        for key, index in indices.items()
    }
    return other_type | indices
