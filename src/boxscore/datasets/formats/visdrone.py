"""Read VisDrone-DET: one comma-separated text file per image.

A row has `xywh` pixels, a score, a class id, truncation and occlusion. In ground truth the score is 1, or 0
for a box to ignore. In a result file it is a confidence, and the last two fields are -1.
"""

import re

import pyarrow as pa

from boxscore.datasets.annotations.records import Labels, UnreadableLabelsError
from boxscore.datasets.annotations.shapes import Object, convert_to_corners, create_object, parse_number
from boxscore.datasets.annotations.text_rows import Row
from boxscore.datasets.listing.files import DatasetFiles
from boxscore.datasets.pairing.text_sidecars import NUMBER, find_text_sidecars, read_text_sidecars

FILE_DESCRIPTION = "VisDrone text files named like the images"

_IGNORED_REGION = 0
# A width or height of at least one pixel distinguishes it from a YOLO row with one keypoint.
_ROW = re.compile(rf"({NUMBER} ){{2}}([1-9][\d.]* ){{2}}{NUMBER} \d+(\.0*)?( (-1|[012])(\.0*)?){{2}}")


def find_files(files: DatasetFiles) -> pa.Table | None:
    return find_text_sidecars(files, _ROW)


def read_labels(files: DatasetFiles, format_files: pa.Table) -> Labels:
    return read_text_sidecars(files, format_files, _parse_object, _has_confidence)


def _has_confidence(row: Row) -> bool:
    return len(row) == 8 and parse_number(row[4]) not in (0, 1)


def _parse_object(row: Row) -> Object:
    if len(row) != 8 or not parse_number(row[5]).is_integer():
        raise UnreadableLabelsError("is not a VisDrone row of eight numbers")
    *numbers, score, class_id = map(parse_number, row[:6])
    box = create_object(f"{class_id:.0f}", convert_to_corners(numbers, "xywh"), ignore=score == 0)
    return box | {"crowd": class_id == _IGNORED_REGION}
