"""Read LabelMe, and tools that share its JSON, such as X-AnyLabeling: one file per image, paired by name."""

import codecs
import math
from contextlib import suppress
from dataclasses import dataclass

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from boxscore.datasets.annotations.reader import MAX_ANNOTATION_BYTES
from boxscore.datasets.annotations.records import Annotation, Labels, UnreadableLabelsError
from boxscore.datasets.annotations.shapes import MISSING_BOX, compute_enclosing_box, create_object
from boxscore.datasets.listing.files import MAX_UNRECOGNIZED_PER_DIRECTORY, SCORES_DETAIL, DatasetFiles
from boxscore.datasets.pairing.sidecars import pair_sidecars
from boxscore.datasets.paths import get_directories, get_parent

FILE_DESCRIPTION = "LabelMe JSON files named like the images"

Point = tuple[float, float]


class _Shape(msgspec.Struct):
    points: list[Point]
    label: str | None = None
    shape_type: str | None = None
    group_id: int | str | None = None
    score: float | None = None


class _Document(msgspec.Struct, rename="camel"):
    shapes: list[_Shape]
    image_width: float | None = None
    image_height: float | None = None

    @property
    def has_scores(self) -> bool:
        return any(shape.score not in (None, 1) for shape in self.shapes)


def find_files(files: DatasetFiles) -> pa.Table:
    """Return the JSON files of each directory in which a sample of them has a LabelMe file."""
    listing = files.list_label_files(".json")
    if not (directories := [*_sample_directories(files, listing)]):
        return listing.slice(0, 0)
    return listing.filter(pc.is_in(get_directories(listing["path"]), pa.array(directories, pa.string())))


def read_labels(files: DatasetFiles, format_files: pa.Table) -> Labels:
    scored_directories = {
        directory
        for directory, documents in _sample_directories(files, format_files).items()
        if {document.has_scores for document in documents if document.shapes} == {True}
    }
    label_files = [*map(files.get_label_file, format_files["path"].to_pylist())]
    is_used = [
        get_parent(file.key) not in scored_directories or files.accept_predictions(file)
        for file in label_files
    ]
    return pair_sidecars(files, format_files.filter(is_used), Parser(files.is_named(label_files[0])))


def _sample_directories(files: DatasetFiles, listing: pa.Table) -> dict[str, list[_Document]]:
    """Return the LabelMe documents among the first files of each directory, which are already fetched."""
    listing = listing.filter(pc.less_equal(listing["size"], MAX_ANNOTATION_BYTES))
    table = pa.table({"directory": get_directories(listing["path"]), "key": listing["path"]})
    groups = table.group_by("directory", use_threads=False).aggregate([("key", "list")])
    samples = pc.list_slice(groups["key_list"], 0, MAX_UNRECOGNIZED_PER_DIRECTORY).to_pylist()
    documents: dict[str, list[_Document]] = {}
    for key in [key for sample in samples for key in sample]:
        with suppress(UnreadableLabelsError):
            document = _decode_document(files.get_label_file(key).data)
            documents.setdefault(get_parent(key), []).append(document)
    return documents


@dataclass(frozen=True)
class Parser:
    accepts_scores: bool

    def __call__(self, data: bytes) -> Annotation:
        document = _decode_document(data)
        if document.has_scores and not self.accepts_scores:
            raise UnreadableLabelsError(SCORES_DETAIL)
        # The polygons of one class that share a `group_id` are the parts of one object.
        points_by_object: dict[tuple[str | None, int | str], list[Point]] = {}
        for index, shape in enumerate(document.shapes):
            is_grouped = shape.group_id is not None
            if shape.shape_type == "point" and is_grouped:  # a keypoint of another shape
                continue
            is_part = is_grouped and shape.shape_type in (None, "polygon", "mask")
            key = shape.label, str(shape.group_id) if is_part else index
            points_by_object.setdefault(key, []).extend(_compute_outline(shape))
        objects = [
            create_object(label, compute_enclosing_box(points) if points else MISSING_BOX)
            for (label, _), points in points_by_object.items()
        ]
        if document.shapes and not objects:
            raise UnreadableLabelsError("it has only keypoints")
        return Annotation(objects, "pixels", (document.image_width or 0, document.image_height or 0))


def _decode_document(data: bytes) -> _Document:
    try:
        return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=_Document, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UnreadableLabelsError(f"it is not valid LabelMe JSON in UTF-8 ({error})") from None


def _compute_outline(shape: _Shape) -> list[Point]:
    """Return points that have the same enclosing box as `shape`."""
    match shape.shape_type, shape.points:
        case "circle", [(x, y), edge]:
            radius = math.dist((x, y), edge)
            return [(x - radius, y - radius), (x + radius, y + radius)]
        case "mask", [first, (x, y)]:  # the first and the last pixel
            return [first, (x + 1, y + 1)]
    return shape.points
