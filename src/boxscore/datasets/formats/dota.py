"""Read DOTA: one text file per image, whose rows have four corners in pixels, a class and a difficulty.

An oriented box becomes its enclosing box.
"""

import re

import pyarrow as pa

from boxscore.datasets.annotations.records import Labels, UnreadableLabelsError
from boxscore.datasets.annotations.shapes import Object, compute_enclosing_box, create_object, parse_number
from boxscore.datasets.annotations.text_rows import Row
from boxscore.datasets.listing.files import DatasetFiles
from boxscore.datasets.pairing.text_sidecars import NUMBER, find_text_sidecars, read_text_sidecars

FILE_DESCRIPTION = "DOTA text files named like the images"

_HEADER = "(imagesource|gsd|acquisition dates):.*"
# A numeric class requires a difficulty, without which the row could be a YOLO polygon.
_ROW = re.compile(rf"{_HEADER}|({NUMBER} ){{8}}((?!{NUMBER}( |$)).+|\d+ [012])")


def find_files(files: DatasetFiles) -> pa.Table | None:
    return find_text_sidecars(files, _ROW)


def read_labels(files: DatasetFiles, format_files: pa.Table) -> Labels:
    return read_text_sidecars(files, format_files, _parse_object, _has_confidence)


def _has_confidence(row: Row) -> bool:
    return len(row) > 9 and 0 < parse_number(row[-1]) < 1


def _parse_object(row: Row) -> Object | None:
    if re.match(_HEADER, " ".join(row)):
        return None
    if len(row) < 9:
        raise UnreadableLabelsError("is not a DOTA row of eight coordinates and a class")
    words = row[8:]
    difficulty = parse_number(words.pop()) if len(words) > 1 and re.fullmatch(NUMBER, words[-1]) else 0
    corners = compute_enclosing_box([*map(parse_number, row[:8])])
    return create_object(" ".join(words), corners, ignore=difficulty >= 1)
