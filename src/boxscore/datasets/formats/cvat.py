"""Read CVAT XML for images and video. Polygons and rotated boxes become their enclosing box."""

import re
from collections import Counter
from itertools import compress
from xml.etree.ElementTree import Element

from boxscore.datasets.annotations.decoding import parse_xml
from boxscore.datasets.annotations.records import Labels, UnreadableLabelsError
from boxscore.datasets.annotations.shapes import (
    MISSING_BOX,
    Object,
    compute_ellipse_box,
    compute_enclosing_box,
    create_object,
    parse_number,
    rotate_about_centre,
)
from boxscore.datasets.listing.files import DatasetFiles, File
from boxscore.datasets.pairing.annotation_files import AnnotationFile, build_box_table, merge_annotation_files
from boxscore.datasets.pairing.image_index import NO_IMAGE
from boxscore.datasets.paths import infer_split_from_name
from boxscore.errors import InputError

FILE_DESCRIPTION = "CVAT's XML"

_SHAPES = ("box", "polygon", "polyline", "ellipse", "mask", "cuboid", "points", "skeleton")


def find_files(files: DatasetFiles) -> list[File]:
    return files.find_annotation_files(
        (".xml",), lambda data: bool(re.search(rb"(?i)<(\w+:)?annotations[\s>]", data[:4096]))
    )


def read_labels(files: DatasetFiles, format_files: list[File]) -> Labels:
    return merge_annotation_files(
        files, files.parse_files(format_files, lambda file: _parse_file(files, file))
    )


def _parse_file(files: DatasetFiles, file: File) -> AnnotationFile:
    try:
        root = parse_xml(file.data)
    except UnreadableLabelsError as error:
        raise InputError(f"Cannot read {file}: {error}. Export it from CVAT again.") from None
    images = root.findall("image")
    if not images:
        return _parse_video(files, file, root)
    return AnnotationFile(
        file,
        names=_list_image_names(images),
        boxes=build_box_table(
            [_parse_object(shape) for shape in image if shape.tag in _SHAPES] for image in images
        ),
        declared_wh=[
            (parse_number(image.get("width")), parse_number(image.get("height"))) for image in images
        ],
        splits=[infer_split_from_name(image.get("subset", "")) for image in images],
    )


def _list_image_names(images: list[Element]) -> list[str]:
    """Return the paths of `images`. A project's subsets have a directory each, and may repeat a name."""
    counts = Counter(image.get("name") for image in images)
    return [
        f"{subset}/{image.get('name', '')}"
        if counts[image.get("name")] > 1 and (subset := image.get("subset"))
        else image.get("name", "")
        for image in images
    ]


def _parse_video(files: DatasetFiles, file: File, root: Element) -> AnnotationFile:
    frames: dict[str, list[Object]] = {name: [] for name in _list_task_frames(files, file, root)}
    for track in root.findall("track"):
        for shape in track:
            objects = frames.setdefault(f"frame_{shape.get('frame', ''):0>6}", [])
            if shape.tag in _SHAPES and shape.get("outside") != "1":
                objects.append(_parse_object(shape) | {"label": track.get("label")})
    return AnnotationFile(file, [*frames], build_box_table(frames.values()))


def _list_task_frames(files: DatasetFiles, file: File, root: Element) -> list[str]:
    """Return the listed frames in the task's range. Those without a track are background."""
    task = root.find("meta/*[stop_frame]")
    if task is None:
        return []
    first, last = parse_number(task.findtext("start_frame", "0")), parse_number(task.findtext("stop_frame"))
    step = int(re.sub(r"\D", "", task.findtext("frame_filter", "")) or 1) or 1
    stems = files.index.find_stems(r"^frame_\d+$")
    frames = {stem: int(stem.removeprefix("frame_")) for stem in stems.to_pylist()}
    names = [stem for stem, frame in frames.items() if first <= frame <= last and (frame - first) % step == 0]
    return [*compress(names, files.index.match_names(names, file.key) != NO_IMAGE)]


def _parse_object(shape: Element) -> Object:
    flags = {attribute.get("name"): (attribute.text or "").strip().lower() for attribute in shape}
    return create_object(
        shape.get("label"), _compute_corners(shape), ignore=flags.get("difficult") in ("1", "true")
    )


def _compute_corners(shape: Element) -> list[float]:
    """Return the `xyxy` box that encloses `shape`, or NaNs if it has none."""

    def parse_attributes(*names: str) -> list[float]:
        return [parse_number(shape.get(name)) for name in names]

    if shape.tag == "mask":
        left, top, width, height = parse_attributes("left", "top", "width", "height")
        return [left, top, left + width, top + height]
    if shape.tag in ("polygon", "polyline"):
        points = [parse_number(value) for value in re.split("[,;]", shape.get("points", ""))]
        return compute_enclosing_box(points) if len(points) % 2 == 0 else MISSING_BOX
    degrees = parse_number(shape.get("rotation") or "0")
    if shape.tag == "ellipse":
        x, y, radius_x, radius_y = parse_attributes("cx", "cy", "rx", "ry")
        return compute_ellipse_box(x, y, radius_x, radius_y, degrees)
    return rotate_about_centre(parse_attributes("xtl", "ytl", "xbr", "ybr"), degrees)
