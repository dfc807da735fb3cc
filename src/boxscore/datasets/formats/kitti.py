"""Read the 2D boxes of KITTI's object labels: one text file per image.

A row has a class, truncation, occlusion, observation angle, `xyxy` pixels from 0, and seven values of the
3D box. A result file adds a confidence score.
"""

import re

import pyarrow as pa

from boxscore.datasets.annotations.records import Labels, UnreadableLabelsError
from boxscore.datasets.annotations.shapes import Object, create_object, parse_number
from boxscore.datasets.annotations.text_rows import Row
from boxscore.datasets.listing.files import DatasetFiles
from boxscore.datasets.pairing.text_sidecars import NUMBER, find_text_sidecars, read_text_sidecars

FILE_DESCRIPTION = "KITTI text files named like the images"

_FIELD_COUNT = 15
_ROW = re.compile(rf"[^\W\d][^\s:]*( {NUMBER}){{14,15}}")


def find_files(files: DatasetFiles) -> pa.Table | None:
    return find_text_sidecars(files, _ROW)


def read_labels(files: DatasetFiles, format_files: pa.Table) -> Labels:
    return read_text_sidecars(files, format_files, _parse_object, _has_confidence)


def _has_confidence(row: Row) -> bool:
    # Some converters fill the score of ground truth with 0 or 1.
    return len(row) > _FIELD_COUNT and parse_number(row[-1]) not in (0, 1)


def _parse_object(row: Row) -> Object:
    if len(row) not in (_FIELD_COUNT, _FIELD_COUNT + 1):
        raise UnreadableLabelsError(f"has {len(row)} fields, and a KITTI row has {_FIELD_COUNT}")
    box = create_object(row[0], [*map(parse_number, row[4:8])])
    return box | {"crowd": row[0].lower() == "dontcare"}
