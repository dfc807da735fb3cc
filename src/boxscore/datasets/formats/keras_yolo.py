"""Read keras-yolo3's list: one line per image, with its path and `xmin,ymin,xmax,ymax,class_id` per box."""

import re
from functools import partial

import pyarrow.compute as pc

from boxscore.datasets.annotations.records import Labels
from boxscore.datasets.annotations.shapes import MISSING_BOX, Object, create_object, parse_number
from boxscore.datasets.listing.files import DatasetFiles, File
from boxscore.datasets.pairing.annotation_files import AnnotationFile, build_box_table, merge_annotation_files
from boxscore.datasets.paths import SPLIT_WORD, get_parent

FILE_DESCRIPTION = "keras-yolo3's text file with a line per image"

_FILE_NAME = rf"(?i)(^|[/_])(annotations?|{SPLIT_WORD})\.txt$"
_LINE_WITH_BOX = re.compile(rb"\.[A-Za-z]+ (-?[\d.]+,){4}\d+(\s|$)")
_MAX_FILE_COUNT = 20


def find_files(files: DatasetFiles) -> list[File]:
    paths = files.list_label_files(".txt")["path"]
    keys = paths.filter(pc.match_substring_regex(paths, _FILE_NAME))
    if len(keys) > _MAX_FILE_COUNT:  # these are sidecars, such as `0001_train.txt`
        return []
    return [
        file
        for file in map(files.get_label_file, keys.to_pylist())
        if _LINE_WITH_BOX.search(file.data, 0, 65536)
    ]


def read_labels(files: DatasetFiles, format_files: list[File]) -> Labels:
    return merge_annotation_files(files, files.parse_files(format_files, partial(_parse_file, files)))


def _parse_file(files: DatasetFiles, file: File) -> AnnotationFile:
    class_names = _read_class_names(files, file)
    names, objects = [], []
    for line in filter(str.strip, file.text.splitlines()):
        name, *boxes = re.split(r"\s+(?=-?[\d.]+,)", line.strip())
        names.append(name)
        objects.append([_parse_object(box.split(","), class_names) for box in boxes])
    return AnnotationFile(file, names, build_box_table(objects))


def _read_class_names(files: DatasetFiles, file: File) -> dict[str, str]:
    """Return the names by class id from the list beside `file`, or else from the dataset's only list."""
    lists = files.find_metadata_files(r"([^/]*_)?classes\.txt")
    lists = [other for other in lists if get_parent(other.key) == get_parent(file.key)] or lists
    if len(lists) != 1:
        return {}
    files.mark_used(*lists)
    return {str(index): name.strip() for index, name in enumerate(lists[0].text.strip().splitlines())}


def _parse_object(fields: list[str], class_names: dict[str, str]) -> Object:
    if len(fields) != 5:
        return create_object(None, MISSING_BOX)
    return create_object(
        class_names.get(fields[4]) if class_names else fields[4], [*map(parse_number, fields[:4])]
    )
