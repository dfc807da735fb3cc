"""Read Pascal VOC: one XML file per image, paired by file name because `<filename>` is often stale."""

import math
from dataclasses import dataclass, field
from xml.etree.ElementTree import Element

import pyarrow as pa

from boxscore.core.boxes import CORNERS
from boxscore.datasets.annotations.decoding import parse_xml
from boxscore.datasets.annotations.records import Annotation, Labels, UnreadableLabelsError
from boxscore.datasets.annotations.shapes import (
    MISSING_BOX,
    Object,
    compute_enclosing_box,
    convert_to_corners,
    create_object,
    parse_number,
    rotate_about_centre,
)
from boxscore.datasets.listing.files import SCORES_DETAIL, DatasetFiles
from boxscore.datasets.pairing.sidecars import pair_sidecars
from boxscore.datasets.pairing.split_lists import SPLIT_LIST_PATTERN, assign_listed_splits, read_split_lists
from boxscore.settings.data import BoxFormat

FILE_DESCRIPTION = "VOC XML files named like the images"


def find_files(files: DatasetFiles) -> pa.Table:
    return files.list_sidecars(".xml")


def read_labels(files: DatasetFiles, format_files: pa.Table) -> Labels:
    is_named = files.is_named(files.get_label_file(format_files["path"][0].as_py()))
    parser = Parser(files.settings.box_format or "xyxy", accepts_scores=is_named)
    labels = pair_sidecars(files, files.list_label_files(".xml"), parser)
    # A devkit's other lists are for other tasks. Images only in `trainval.txt` are split by hash.
    list_files = files.find_metadata_files(
        f"ImageSets/Main/{SPLIT_LIST_PATTERN}"
    ) or files.find_metadata_files(SPLIT_LIST_PATTERN)
    assign_listed_splits(files, labels, read_split_lists(files, list_files))
    return labels


@dataclass(frozen=True)
class Parser:
    box_format: BoxFormat
    accepts_scores: bool = field(default=False, repr=False)
    """It is not part of `labels_version`, so that stored runs keep theirs."""

    def __call__(self, data: bytes) -> Annotation:
        if not data.strip():
            raise UnreadableLabelsError("the file is empty")
        root = parse_xml(data)
        if root.tag != "annotation":
            raise UnreadableLabelsError(f"its root is <{root.tag}>, not VOC's <annotation>")
        if not self.accepts_scores and (b"<confidence" in data or b"<score" in data) and _has_scores(root):
            raise UnreadableLabelsError(SCORES_DETAIL)
        objects = [self._parse_object(element) for element in root.iter("object")]
        declared_wh = parse_number(root.findtext("size/width")), parse_number(root.findtext("size/height"))
        is_from_one = self.box_format == "xyxy" and not _is_cvat_export(root)
        return Annotation(objects, "pixels_from_one" if is_from_one else "pixels", declared_wh)

    def _parse_object(self, element: Element) -> Object:
        # The line breaks around an indented name are layout, not part of it.
        name = element.findtext("name", "")
        difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
        return create_object(
            name.strip() if "\n" in name else name, self._compute_corners(element), ignore=difficult
        )

    def _compute_corners(self, element: Element) -> list[float]:
        box = element.find("bndbox")  # a direct child, not the box of a <part>
        if box is not None:
            corners = convert_to_corners(
                [parse_number(box.findtext(name)) for name in CORNERS], self.box_format
            )
            if (attributes := element.find("attributes")) is None:
                return corners
            # CVAT writes the unrotated box, and its rotation in degrees as an attribute.
            return rotate_about_centre(
                corners, parse_number(attributes.findtext("*[name='rotation']/value") or "0")
            )
        if (box := element.find("robndbox")) is not None:  # roLabelImg's rotated box, in radians
            *numbers, angle = (parse_number(box.findtext(name)) for name in ("cx", "cy", "w", "h", "angle"))
            return rotate_about_centre(convert_to_corners(numbers, "cxcywh"), math.degrees(angle))
        return _compute_polygon_box(element)


def _has_scores(root: Element) -> bool:
    scores = (element.findtext("confidence") or element.findtext("score") for element in root.iter("object"))
    return any(0 < parse_number(score) != 1 for score in scores)


def _is_cvat_export(root: Element) -> bool:
    """Return whether `<source>` has the placeholders of CVAT's writer, which counts pixels from 0."""
    source = root.find("source")
    return source is not None and all(
        source.findtext(tag) == "Unknown" for tag in ("database", "annotation", "image")
    )


def _compute_polygon_box(element: Element) -> list[float]:
    """Return the box around a Roboflow (`<x1>`, `<y1>`, ...) or LabelMe (`<x>`, `<y>`) polygon."""
    parts = element.findall("polygon//*")
    xs, ys = (
        [parse_number(part.text) for part in parts if part.tag.rstrip("0123456789") == axis] for axis in "xy"
    )
    return compute_enclosing_box([*zip(xs, ys, strict=True)]) if xs and len(xs) == len(ys) else MISSING_BOX
