"""Find and pair the sidecar files of the text formats, which share a suffix and differ in their rows."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from boxscore.datasets.annotations.records import Annotation, Labels, UnreadableLabelsError
from boxscore.datasets.annotations.shapes import Object
from boxscore.datasets.annotations.text_rows import (
    Row,
    compute_directory_mask,
    get_sample,
    is_majority,
    parse_rows,
)
from boxscore.datasets.listing.files import DatasetFiles
from boxscore.datasets.pairing.sidecars import pair_sidecars
from boxscore.datasets.pairing.split_lists import SPLIT_LIST_PATTERN, assign_listed_splits, read_split_lists

NUMBER = r"[-+]?[\d.]+(?:[eE][-+]?\d+)?"


def find_text_sidecars(files: DatasetFiles, row_pattern: re.Pattern[str]) -> pa.Table | None:
    """Return the text sidecars, except in directories where most sampled rows do not match `row_pattern`.

    The pattern matches a row's fields joined by spaces. Return None if no directory matches.
    """
    sample = get_sample(files)
    matches = sample.find_directories(
        lambda rows: is_majority(rows, lambda row: row_pattern.fullmatch(" ".join(row)))
    )
    if not matches:
        return None
    listing = files.list_sidecars(".txt")
    others = [directory for directory in sample.rows_by_directory if directory not in matches]
    return listing.filter(pc.invert(compute_directory_mask(listing, others)))


@dataclass(frozen=True, repr=False)
class RowParser:
    """Parses a sidecar file whose rows are in pixels."""

    parse_row: Callable[[Row], Object | None]
    has_confidence: Callable[[Row], bool]
    accepts_confidence: bool

    def __repr__(self) -> str:
        """Return the text for `labels_version`, which has no function addresses."""
        format_name = self.parse_row.__module__.rpartition(".")[2]
        return f"RowParser({format_name}, accepts_confidence={self.accepts_confidence})"

    def __call__(self, data: bytes) -> Annotation:
        return parse_rows(data, self._parse_object, "pixels")

    def _parse_object(self, row: Row) -> Object | None:
        box = self.parse_row(row)
        if box and not self.accepts_confidence and self.has_confidence(row):
            raise UnreadableLabelsError("has a confidence score")
        return box


def read_text_sidecars(
    files: DatasetFiles,
    listing: pa.Table,
    parse_row: Callable[[Row], Object | None],
    has_confidence: Callable[[Row], bool],
) -> Labels:
    """Pair the files in `listing`, except predictions, and assign the splits that the dataset lists."""
    sample = get_sample(files, listing)
    predictions = sample.find_directories(lambda rows: is_majority(rows, has_confidence))
    parser = RowParser(parse_row, has_confidence, bool(files.settings.annotations))
    labels = pair_sidecars(files, drop_predictions(files, listing, predictions), parser)
    labels.fetched_sidecars = sample.contents
    assign_listed_splits(
        files, labels, read_split_lists(files, files.find_metadata_files(SPLIT_LIST_PATTERN))
    )
    return labels


def drop_predictions(files: DatasetFiles, listing: pa.Table, directories: Sequence[str]) -> pa.Table:
    """Return `listing` without the files in `directories`, which have confidence scores, unless named."""
    if not directories:
        return listing
    keys = listing["path"].filter(compute_directory_mask(listing, directories)).to_pylist()
    dropped = [key for key in keys if not files.accept_predictions(files.get_label_file(key))]
    return listing.filter(pc.invert(pc.is_in(listing["path"], pa.array(dropped, pa.string()))))
