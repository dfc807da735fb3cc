"""Read one image's annotations, validate its boxes against the image, and resolve its classes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.schemas import Problem
from boxscore.core.boxes import CORNERS
from boxscore.core.images import ImageMetadata
from boxscore.datasets.annotations.conventions import Conventions, Frame, get_conventions
from boxscore.datasets.annotations.records import (
    Annotation,
    DirectoryParsers,
    Labels,
    Parse,
    UnreadableLabelsError,
)
from boxscore.datasets.annotations.shapes import Object, create_object
from boxscore.datasets.classes import (
    ClassRules,
    clean_label,
    create_spelling_problem,
    extract_first_group,
    normalize_class_name,
)
from boxscore.datasets.listing.archive import ZipDirectory
from boxscore.datasets.paths import get_parent
from boxscore.errors import InputError
from boxscore.settings.data import DataSettings
from boxscore.storage import BROKEN_LINK, Directory

MAX_OBJECTS = 10_000
MAX_ANNOTATION_BYTES = 16_000_000
ANNOTATION_PROBLEM_KINDS = (
    "conflicting_labels",
    *("unreadable_labels", "unreadable_box", "swapped_corners", "empty_box", "box_past_edge"),
    *("turned_boxes", "size_mismatch", "no_class", "class_spelling", "dropped_class", "repeated_box"),
)
"""The problem kinds that `AnnotationReader.read` reports. Their `path` is the image key."""

_ROUNDING_PIXELS = 0.05
"""A box that exceeds the image by less than this is a rounding error, and is clipped silently."""

Box = tuple[float, float, float, float]


class ManifestAnnotationReader:
    """Reader for manifest entries, whose objects are already validated."""

    def read(
        self, entry: dict[str, Any], metadata: ImageMetadata, seen_labels: set[str] | None = None
    ) -> tuple[list[Object] | None, list[Problem]]:
        return entry["objects"], []


@dataclass(frozen=True)
class RawAnnotationReader:
    """Reader for entries that contain unvalidated objects, or the key of a sidecar file."""

    label_directory: Directory
    parse: Parse | DirectoryParsers | None
    rules: ClassRules
    empty_is_background: bool
    conventions: Conventions = field(default_factory=Conventions)
    fetched_sidecars: Mapping[str, bytes] = field(default_factory=dict, repr=False)

    @classmethod
    def from_labels(
        cls, label_directory: Directory, labels: Labels, settings: DataSettings, classes: Sequence[str]
    ) -> Self:
        return cls(
            label_directory,
            labels.parse,
            ClassRules(settings, classes),
            settings.empty_labels == "background",
            get_conventions(settings, labels),
            labels.fetched_sidecars,
        )

    def read(
        self, entry: dict[str, Any], metadata: ImageMetadata, seen_labels: set[str] | None = None
    ) -> tuple[list[Object] | None, list[Problem]]:
        """Return the validated objects of `entry`, or None if it is unlabelled, and its problems.

        Add the labels to which the class rules were applied to `seen_labels`. Raise `OSError` if a read
        fails.
        """
        image = entry["image"]
        if entry["labels_version"] is None:
            return None, []
        try:
            annotation = self._load_annotation(entry)
            problems = [Problem(image, "unreadable_box", "skipped", defect) for defect in annotation.flaws]
            if not annotation.objects and not problems:
                has_labels = entry["annotation"] is not None or entry["objects"] is not None
                return [] if self.empty_is_background or not has_labels else None, []
            frame = self.conventions.resolve_frame(annotation, metadata, image, problems)
        except UnreadableLabelsError as error:
            detail = f"{entry['annotation'] or 'its labels'}: {error}; the image is treated as unlabelled"
            return None, [Problem(image, "unreadable_labels", "skipped", detail)]
        objects = _validate_boxes(annotation.objects, frame, image, problems)
        objects = self._assign_labels(entry, _check_repeated_boxes(entry, objects, problems), problems)
        if seen_labels is not None:
            seen_labels.update(box["label"] for box in objects)
        # An image that lost all its boxes still contains objects, so it is unlabelled and not background.
        return self._apply_class_rules(image, objects, problems) if objects else None, problems

    def _load_annotation(self, entry: dict[str, Any]) -> Annotation:
        if self.parse and entry["annotation"]:
            if entry["annotation_bytes"] > MAX_ANNOTATION_BYTES:
                raise UnreadableLabelsError(f"larger than the limit of {MAX_ANNOTATION_BYTES / 1e6:g} MB")
            parse = self.parse
            if isinstance(parse, DirectoryParsers):
                parse = parse.parsers[get_parent(entry["annotation"])]
            annotation = parse(self._read_label_file(entry))
        else:
            declared_wh = entry["declared_width"] or 0, entry["declared_height"] or 0
            annotation = Annotation(entry["objects"] or [], entry["units"], declared_wh)
        if len(annotation.objects) + len(annotation.flaws) > MAX_OBJECTS:
            raise UnreadableLabelsError(f"more than the limit of {MAX_OBJECTS:,} objects")
        return annotation

    def _read_label_file(self, entry: dict[str, Any]) -> bytes:
        """Return the sidecar's bytes.

        Raise `UnreadableLabelsError` only for failures that persist until the file's version changes.
        """
        if entry["labels_version"].startswith(f"{BROKEN_LINK}/"):
            raise UnreadableLabelsError("it is a broken symbolic link")
        if entry["annotation"] in self.fetched_sidecars:
            return self.fetched_sidecars[entry["annotation"]]
        try:
            return self.label_directory.read(entry["annotation"])
        except FileNotFoundError as error:
            if isinstance(self.label_directory, ZipDirectory):  # the member cannot be unpacked
                raise UnreadableLabelsError(str(error)) from error
            raise

    def _assign_labels(
        self, entry: dict[str, Any], objects: list[Object], problems: list[Problem]
    ) -> list[Object]:
        image, pattern = entry["image"], self.rules.label_from
        labelled = []
        for box in objects:
            label = extract_first_group(pattern, image) if pattern else box["label"] or entry["implied_class"]
            if label and clean_label(label):
                labelled.append(box | {"label": label})
            else:
                reason = f"--label-from {pattern} does not match the path" if pattern else "it has no class"
                problems.append(Problem(image, "no_class", "skipped", f"{_describe_box(box)}: {reason}"))
        return labelled

    def _apply_class_rules(self, image: str, objects: list[Object], problems: list[Problem]) -> list[Object]:
        classes = {box["label"]: self.rules.resolve_class(box["label"]) for box in objects}
        for label, name in classes.items():
            if name is None:
                problems.append(Problem(image, "dropped_class", "skipped", f"the class rules drop {label!r}"))
            elif name != label and normalize_class_name(name) == normalize_class_name(label):
                problems.append(create_spelling_problem(image, label, name))
        return [box | {"label": classes[box["label"]]} for box in objects if classes[box["label"]]]


class AnnotationReader(Protocol):
    """A reader is small, picklable and thread-safe, so that workers can use it."""

    def read(
        self, entry: dict[str, Any], metadata: ImageMetadata, seen_labels: set[str] | None = None
    ) -> tuple[list[Object] | None, list[Problem]]:
        """Return the validated objects of `entry`, or None if it is unlabelled, and its problems."""


def find_unverified_labels(problems: pa.Table) -> pa.ChunkedArray:
    """Return the images in stored `problems` whose label file must be read again.

    Releases up to 0.3.0 recorded a denied read in the same way as a damaged file, with this `detail`.
    """
    return problems["path"].filter(pc.ends_with(problems["detail"], "; the image counts as unlabelled"))


def validate_corner_order(inverted_count: int, box_count: int, origin: str) -> None:
    """Raise `InputError` if so many boxes are inverted that the box format is probably wrong."""
    if inverted_count >= 3 and inverted_count > 0.15 * box_count:
        raise InputError(
            f"{inverted_count:,} of the {box_count:,} boxes in {origin} have xmin > xmax or ymin > ymax, "
            "which suggests another box format. Set --box-format to xyxy, xywh or cxcywh. If the "
            "current format is correct, set it explicitly to have the corners swapped."
        )


def _validate_boxes(
    raw_objects: list[Object], frame: Frame, image: str, problems: list[Problem]
) -> list[Object]:
    """Return the objects with a valid box, as `xyxy` pixels of the displayed image. Append to `problems`."""
    objects = []
    area_scale = 0 if frame.units == "fractions" else math.prod(frame.scale_xy)
    for raw_object in raw_objects:
        box, flaws = _validate_box(raw_object, frame)
        action: Any = "repaired" if box else "skipped"
        problems += [
            Problem(image, kind, action, f"{_describe_box(raw_object)} {defect}") for kind, defect in flaws
        ]
        if box:
            box = _apply_orientation(box, frame)
            declared_area = (raw_object["area"] or 0) * area_scale
            area = declared_area if declared_area > 0 else (box[2] - box[0]) * (box[3] - box[1])
            flags = {
                "ignore": bool(raw_object["ignore"] or raw_object["crowd"]),
                "crowd": bool(raw_object["crowd"]),
            }
            objects.append(create_object(raw_object["label"], box) | flags | {"area": area})
    return objects


def _check_repeated_boxes(
    entry: dict[str, Any], objects: list[Object], problems: list[Problem]
) -> list[Object]:
    """Report objects that occur more than once, and return the distinct ones of a sidecar file.

    The repeats in a multi-image file are kept, because COCO's own evaluation counts them.
    """
    distinct = {tuple(box.values()): box for box in objects} if len(objects) > 1 else None
    if distinct is None or len(distinct) == len(objects):
        return objects
    detail = f"{len(objects) - len(distinct):,} of its boxes repeat the class and coordinates of another"
    problems.append(
        Problem(entry["image"], "repeated_box", "skipped" if entry["annotation"] else "kept", detail)
    )
    return [*distinct.values()] if entry["annotation"] else objects


def _validate_box(raw_object: Object, frame: Frame) -> tuple[Box | None, list[tuple[str, str]]]:
    """Return the clipped `xyxy` box in pixels, or None if invalid, and each defect's kind and detail."""
    xmin, ymin, xmax, ymax = corners = [raw_object[corner] for corner in CORNERS]
    if None in corners or not math.isfinite(sum(corners)):
        return None, [("unreadable_box", "has a missing or non-finite coordinate")]
    offset = (
        1 if frame.units == "pixels_from_one" else 0
    )  # these include both ends, so one pixel has equal corners
    if not offset and (xmin == xmax or ymin == ymax):
        return None, [("empty_box", "has no area")]
    flaws = []
    if xmin > xmax or ymin > ymax:
        (xmin, xmax), (ymin, ymax) = sorted((xmin, xmax)), sorted((ymin, ymax))
        flaws.append(("swapped_corners", "had its corners swapped"))
    (width, height), (scale_x, scale_y) = frame.size_wh, frame.scale_xy
    xmin, ymin, xmax, ymax = xmin * scale_x, ymin * scale_y, xmax * scale_x, ymax * scale_y
    overshoot = max(-xmin, -ymin, xmax - width, ymax - height)
    # The offset follows the overshoot, because many tools write 0 for the edge regardless.
    xmin, ymin = xmin - offset * scale_x, ymin - offset * scale_y
    box = max(xmin, 0.0), max(ymin, 0.0), min(xmax, float(width)), min(ymax, float(height))
    if box[0] >= box[2] or box[1] >= box[3]:
        return None, [("empty_box", f"lies outside the {width}×{height} image")]
    if overshoot > _ROUNDING_PIXELS:
        flaws.append(("box_past_edge", f"is clipped to the {width}×{height} image"))
    return box, flaws


def _apply_orientation(box: Box, frame: Frame) -> Box:
    """Map `box` from `frame` to the displayed image."""
    (xmin, ymin, xmax, ymax), (width, height) = box, frame.size_wh
    if frame.orientation > 4:
        xmin, ymin, xmax, ymax, width, height = ymin, xmin, ymax, xmax, height, width
    if frame.orientation in (2, 3, 6, 7):
        xmin, xmax = width - xmax, width - xmin
    if frame.orientation in (3, 4, 7, 8):
        ymin, ymax = height - ymax, height - ymin
    return xmin, ymin, xmax, ymax


def _describe_box(box: Object) -> str:
    corners = ", ".join("?" if box[corner] is None else f"{box[corner]:g}" for corner in CORNERS)
    return f"the {box['label'] + ' ' if box['label'] else ''}box ({corners})"
