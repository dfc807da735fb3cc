"""Read YOLO: one text file per image, in the layouts of Ultralytics, Roboflow and Darknet."""

import re
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from boxscore.datasets.annotations.records import DirectoryParsers, Labels
from boxscore.datasets.annotations.shapes import parse_number
from boxscore.datasets.annotations.text_rows import Sample, get_sample
from boxscore.datasets.formats.yolo.classes import (
    NAMES_FILE_PATTERN,
    read_class_names,
    resolve_first_class_id,
)
from boxscore.datasets.formats.yolo.config import (
    find_config_files,
    get_pose_value_count,
    load_configs,
    read_config_splits,
)
from boxscore.datasets.formats.yolo.rows import create_parser, is_prediction_directory
from boxscore.datasets.listing.files import DatasetFiles
from boxscore.datasets.pairing.numbering import Numbering
from boxscore.datasets.pairing.sidecars import pair_sidecars
from boxscore.datasets.pairing.split_lists import SPLIT_LIST_PATTERN, assign_listed_splits, read_split_lists
from boxscore.datasets.pairing.text_sidecars import drop_predictions
from boxscore.datasets.paths import get_directories

FILE_DESCRIPTION = "YOLO text files named like the images"

_OTHER_TEXT = (
    f"(?i)(^|/)({NAMES_FILE_PATTERN}|{SPLIT_LIST_PATTERN}|"
    "(trainval|images|readme[^/]*|licen[cs]e|notes|requirements)\\.txt)$"
)
_FIRST_ROW = re.compile(rb"\W*(\S+([ \t,]+[-+.,\deE]+){4}|$)")
_CLASS_ID_SAMPLE_FILE_COUNT = 512


def find_files(files: DatasetFiles) -> pa.Table | None:
    format_files = files.list_sidecars(".txt")
    if (
        not format_files
        or "labels/" in format_files["path"][0].as_py()
        or files.find_metadata_files(NAMES_FILE_PATTERN)
        or find_config_files(files)
    ):
        return format_files
    # Without other evidence, check the content: image captions use the same file names.
    contents = get_sample(files, format_files).contents.values()
    return format_files if not contents or any(map(_FIRST_ROW.match, contents)) else None


def read_labels(files: DatasetFiles, format_files: pa.Table) -> Labels:
    configs = load_configs(files)
    rows_by_split, split_problems = read_config_splits(files, configs)
    if not rows_by_split and not files.config_file:
        rows_by_split = read_split_lists(files, files.find_metadata_files(SPLIT_LIST_PATTERN))

    sample, pose_value_count = get_sample(files, format_files), get_pose_value_count(configs)
    predictions = sample.find_directories(lambda rows: is_prediction_directory(rows, pose_value_count))
    sidecars = drop_predictions(files, format_files, predictions)
    directories = pc.unique(get_directories(sidecars["path"])).to_pylist()
    rows = [row for directory in directories for row in sample.rows_by_directory.get(directory, ())]
    parser = create_parser(rows, files.settings, pose_value_count)
    names_by_directory, class_problems = read_class_names(files, configs, directories)
    contents = sample.contents
    if any(names_by_directory.values()) and not any(parse_number(row[0]) == 0 for row in rows):
        # Only the last class shows that the ids start at 1, and it may be rare.
        sample = Sample(files, sidecars, _CLASS_ID_SAMPLE_FILE_COUNT)
    names_by_directory = resolve_first_class_id(names_by_directory, sample, files.settings.first_class_id)
    parsers = {directory: replace(parser, names=names) for directory, names in names_by_directory.items()}

    parser = next(iter(parsers.values()), parser)
    labels = pair_sidecars(
        files, pa.concat_tables([sidecars, _list_unpaired_files(files, format_files)]), parser
    )
    if any(other != parser for other in parsers.values()):
        labels.parse = DirectoryParsers(parsers)
    labels.problems += class_problems + split_problems
    labels.fetched_sidecars, labels.missing_is_background = contents | sample.contents, True
    labels.numbering = Numbering(files.index, class_lists=[*names_by_directory.values()])
    assign_listed_splits(files, labels, rows_by_split)
    return labels


def _list_unpaired_files(files: DatasetFiles, sidecars: pa.Table) -> pa.Table:
    """Return the text files that appear to be labels, and are not among `sidecars`."""
    listing = files.list_label_files(".txt")
    listing = listing.filter(pc.invert(pc.is_in(listing["path"], sidecars["path"])))
    is_used = pc.is_in(listing["path"], pa.array([file.key for file in files.used_files], pa.string()))
    return listing.filter(pc.invert(pc.or_(is_used, pc.match_substring_regex(listing["path"], _OTHER_TEXT))))
