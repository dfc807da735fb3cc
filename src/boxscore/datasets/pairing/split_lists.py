"""Read the splits that a dataset declares as lists of images, such as `train.txt`."""

import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from boxscore.artifacts.schemas import Problem
from boxscore.datasets.annotations.records import LISTED_SPLITS, Labels
from boxscore.datasets.listing.files import DatasetFiles, File
from boxscore.datasets.pairing.image_index import NO_IMAGE
from boxscore.datasets.paths import (
    IMAGE_SUFFIX_PATTERN,
    SPLIT_WORD,
    SPLITS,
    infer_split_from_name,
    normalize_separators,
)

SPLIT_LIST_PATTERN = rf"{SPLIT_WORD}([_-](list|files|images|ids))?\.txt"
_IMAGE_FIELD = re.compile(IMAGE_SUFFIX_PATTERN.removesuffix("$") + r"(?=\s)")


def read_split_lists(files: DatasetFiles, list_files: Iterable[File]) -> list[tuple[str, np.ndarray]]:
    """Return `(split, image rows)` for each list file whose name contains a split."""
    return [
        (split, read_image_list(files, file))
        for file in list_files
        if (split := infer_split_from_name(file.stem))
    ]


def read_image_list(files: DatasetFiles, file: File) -> np.ndarray:
    """Return the rows of the images in `file`, one per line, and record the lines that match no image.

    Fields after the image's name, such as the path of its mask, are ignored.
    """
    files.mark_used(file)
    lines = [normalize_separators(line) for line in file.text.splitlines() if line.strip() and line[0] != "#"]
    names = [line[: match.end()] if (match := _IMAGE_FIELD.search(line)) else line for line in lines]
    rows = files.index.match_names(names, file.key)
    retried = np.flatnonzero(rows == NO_IMAGE)
    if len(retried):
        for index in retried.tolist():
            names[index] = names[index].split()[0]
        rows = files.index.match_names(names, file.key)
    if len(unmatched := np.flatnonzero(rows == NO_IMAGE)):
        detail = (
            f"{len(unmatched):,} of its {len(lines):,} lines match no image, such as {lines[unmatched[0]]}"
        )
        files.problems.append(Problem(file.key, "no_image", "skipped", detail))
    return rows[rows != NO_IMAGE]


def assign_listed_splits(
    files: DatasetFiles, labels: Labels, rows_by_split: list[tuple[str, np.ndarray]]
) -> None:
    """Set `labels.listed_splits`. An image in several lists gets the first of train, val and test."""
    if rows_by_split:  # its images are those of no other split
        files.mark_used(*files.find_metadata_files(r"trainval\.txt"))
    listed = [
        (np.unique(rows), SPLITS.index(split))
        for split, rows in sorted(rows_by_split, key=lambda listed: SPLITS.index(listed[0]))
    ]
    if not listed:
        return
    rows = np.concatenate([rows for rows, _ in listed])
    codes = np.concatenate([np.full(len(rows), code, np.int8) for rows, code in listed])
    unique_rows, first_indices, inverse = np.unique(rows, return_index=True, return_inverse=True)
    conflicts = np.flatnonzero(codes != codes[first_indices][inverse])
    for index, image in zip(conflicts, files.index.get_keys(rows[conflicts]).to_pylist(), strict=True):
        first_split, split = SPLITS[codes[first_indices[inverse[index]]]], SPLITS[codes[index]]
        detail = f"it is listed for {first_split} and for {split}, and counts as {first_split}"
        labels.problems.append(Problem(image, "in_two_splits", "repaired", detail))
    splits = pa.array(SPLITS).take(codes[first_indices])
    labels.listed_splits = pa.table([unique_rows, splits], schema=LISTED_SPLITS)
