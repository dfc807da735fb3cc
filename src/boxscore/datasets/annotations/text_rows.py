"""Split and sample text annotation files, which have one row of fields per object."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from boxscore.datasets.annotations.records import Annotation, Units, UnreadableLabelsError
from boxscore.datasets.annotations.shapes import Object
from boxscore.datasets.listing.files import DatasetFiles, File
from boxscore.datasets.paths import get_directories, get_parent
from boxscore.errors import BoxscoreError

Row = list[str]

_SAMPLE_FILE_COUNT = 32
_SAMPLE_DIRECTORY_COUNT = 16
_SAMPLE_ROWS_PER_FILE = 32
_MAX_SAMPLE_FILE_BYTES = 250_000
_MAX_CONCURRENT_READS = 32


def iter_rows(data: bytes) -> Iterator[tuple[int, Row]]:
    """Yield the line number and fields of each row. Commas separate fields only in a row without spaces."""
    try:
        lines = data.decode("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise UnreadableLabelsError("it is not UTF-8 text (save it as UTF-8)") from None
    for line_number, line in enumerate(lines, 1):
        fields = line.partition("#")[0].strip("\x1a").split()
        if len(fields) == 1:
            fields = fields[0].rstrip(",").split(",")
        if fields:
            yield line_number, [field.rstrip(",") for field in fields]


def parse_rows(data: bytes, parse_row: Callable[[Row], Object | None], units: Units) -> Annotation:
    """Parse each row of `data`. A row for which `parse_row` raises `UnreadableLabelsError` is a flaw."""
    objects, flaws = [], []
    for line_number, row in iter_rows(data):
        try:
            if parsed := parse_row(row):
                objects.append(parsed)
        except UnreadableLabelsError as error:
            flaws.append(f"line {line_number} of its label file, {' '.join(row)[:60]!r}, {error}")
    return Annotation(objects, units, flaws=flaws)


class Sample:
    """The first rows of a bounded selection of sidecar files, which depends only on the listing.

    The selection is evenly spaced, with additional files so that small directories are represented.
    """

    def __init__(self, files: DatasetFiles, listing: pa.Table, file_count: int = _SAMPLE_FILE_COUNT) -> None:
        self.listed_count = len(listing)
        is_usable = (pc.field("size") > 0) & (pc.field("size") <= _MAX_SAMPLE_FILE_BYTES)
        paths = listing.filter(is_usable)["path"].combine_chunks()
        directories = get_directories(paths)
        first_indices = pc.index_in(pc.unique(directories), directories).to_numpy()
        indices = np.union1d(
            _select_evenly(len(paths), file_count),
            first_indices[_select_evenly(len(first_indices), _SAMPLE_DIRECTORY_COUNT)],
        )
        selected = [*map(files.get_label_file, paths.take(indices).to_pylist())]
        with ThreadPoolExecutor(_MAX_CONCURRENT_READS) as pool:
            contents = [*(map if files.label_directory.is_local else pool.map)(_fetch_file, selected)]
        self.contents = {file.key: data for file, data in zip(selected, contents, strict=True) if data}
        self.rows_by_directory: dict[str, list[Row]] = defaultdict(list)
        for key, data in self.contents.items():
            with suppress(UnreadableLabelsError):
                for _, row in islice(iter_rows(data), _SAMPLE_ROWS_PER_FILE):
                    self.rows_by_directory[get_parent(key)].append(row)

    def find_directories(self, is_match: Callable[[Sequence[Row]], bool]) -> list[str]:
        """Return the sampled directories whose rows `is_match` accepts."""
        return [directory for directory, rows in self.rows_by_directory.items() if is_match(rows)]


_samples: WeakKeyDictionary[DatasetFiles, Sample] = WeakKeyDictionary()


def get_sample(files: DatasetFiles, listing: pa.Table | None = None) -> Sample:
    """Return a sample of the text sidecars, which the formats share, or of their subset `listing`."""
    if files not in _samples:
        _samples[files] = Sample(files, files.list_sidecars(".txt"))
    if listing is None or len(listing) == _samples[files].listed_count:
        return _samples[files]
    return Sample(files, listing)


def is_majority[Item](items: Sequence[Item], predicate: Callable[[Item], object]) -> bool:
    return 2 * sum(bool(predicate(item)) for item in items) > len(items)


def compute_directory_mask(listing: pa.Table, directories: Sequence[str]) -> pa.Array:
    """Return which files of `listing` are directly in one of `directories`."""
    return pc.is_in(get_directories(listing["path"]), pa.array(directories, pa.string()))


def _select_evenly(item_count: int, max_count: int) -> np.ndarray:
    return np.linspace(0, item_count - 1, min(item_count, max_count)).round().astype(int)


def _fetch_file(file: File) -> bytes | None:
    try:
        return file.data
    except BoxscoreError:  # the read is repeated with the image, where its failure is reported
        return None
