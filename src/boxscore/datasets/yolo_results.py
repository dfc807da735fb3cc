"""Read a directory of YOLO text predictions: one file per image, and one row per detection."""

import math
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from boxscore.datasets.annotations.records import UnreadableLabelsError
from boxscore.datasets.annotations.shapes import compute_enclosing_box, parse_number
from boxscore.datasets.annotations.text_rows import iter_rows
from boxscore.datasets.formats.yolo.classes import NAMES_FILE_PATTERN
from boxscore.errors import InputError
from boxscore.storage import Directory

_MAX_CONCURRENT_READS = 32
_ROW_FORMAT = (
    "Write each row as `class cx cy width height confidence`, or as a class, a polygon and a confidence."
)


class TextResults(NamedTuple):
    image_indices: np.ndarray  # (N,), the position of each row's file
    labels: list[str]
    boxes: np.ndarray  # (N, 4) as written, or xyxy for polygons
    scores: np.ndarray | None  # (N,)
    has_polygons: bool


def fetch_text_files(directory: Directory) -> dict[str, bytes]:
    """Return the content of each prediction file in `directory`, by its key without the suffix."""
    keys = [
        key
        for key in directory.list_files()["path"].to_pylist()
        if key.lower().endswith(".txt") and not re.search(rf"(?i)(^|/)(\.|({NAMES_FILE_PATTERN})$)", key)
    ]
    with ThreadPoolExecutor(_MAX_CONCURRENT_READS) as pool:
        contents = (map if directory.is_local else pool.map)(directory.read, keys)
        return {key.rpartition(".")[0]: data for key, data in zip(keys, contents, strict=True)}


def parse_text_results(contents: Mapping[str, bytes], uri: str) -> TextResults:
    """Parse the files `contents` of the directory `uri`. All rows must have the same layout."""
    image_indices, labels, rows = [], [], []
    for image_index, (stem, data) in enumerate(contents.items()):
        try:
            for line_number, (label, *fields) in iter_rows(data):
                values = np.array([*map(parse_number, fields)])
                if len(values) < 4 or not math.isfinite(values.sum()):
                    raise UnreadableLabelsError(f"line {line_number} is not a class and at least 4 numbers")
                image_indices.append(image_index)
                labels.append(label)
                rows.append(values)
        except UnreadableLabelsError as error:
            raise InputError(f"Cannot read {uri}/{stem}.txt: {error}. {_ROW_FORMAT}") from None

    lengths = sorted({*map(len, rows)}) or [5]
    # Rows with keypoints have a constant length. Among polygons, only oriented boxes do.
    has_polygons = lengths[0] >= 6 and (len(lengths) > 1 or lengths[0] in (8, 9))
    if has_polygons and len({length % 2 for length in lengths}) == 1:
        boxes = [compute_enclosing_box(row[: len(row) // 2 * 2]) for row in rows]
        scores = np.array([row[-1] for row in rows]) if lengths[0] % 2 else None
    elif lengths in ([4], [5]) or (lengths[0] >= 5 and all(map(_has_optional_track_id, rows))):
        boxes = [list(row[:4]) for row in rows]
        scores = np.array([row[4] for row in rows]) if lengths != [4] else None
    else:
        raise InputError(
            f"The rows in {uri} have {' or '.join(map(str, lengths[:5]))} numbers after the class, which are "
            f"neither all boxes nor all polygons. {_ROW_FORMAT}"
        )
    if scores is not None and (invalid := scores[(scores < 0) | (scores > 1)]).size:
        raise InputError(f"A row in {uri} has the confidence {invalid[0]:g}, outside 0 to 1. {_ROW_FORMAT}")
    return TextResults(
        np.array(image_indices, np.int32), labels, np.reshape(boxes, (-1, 4)), scores, has_polygons
    )


def _has_optional_track_id(values: np.ndarray) -> bool:
    return len(values) == 5 or (len(values) == 6 and values[5].is_integer())
