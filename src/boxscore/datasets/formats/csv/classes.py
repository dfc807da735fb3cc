"""Infer class names for CSV files that have no class column, or that use Open Images ids."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import permutations

import pyarrow as pa
import pyarrow.compute as pc

from boxscore.datasets.formats.csv.layout import DELIMITERS
from boxscore.datasets.listing.files import DatasetFiles, File
from boxscore.datasets.paths import get_basename, get_parent, infer_split_from_word, is_role_word
from boxscore.errors import InputError

_GENERIC_WORDS = {"all", "data", "dataset", "part", "batch", "final", "new", "old", "v", "copy", "export"}
OPEN_IMAGES_ID = r"^/[mg]/\w+$"
_OPEN_IMAGES_NAMES = r"([^/]*class-descriptions[^/]*|classes)\.csv"


def infer_class_from_path(file: File) -> str:
    """Return `cat` for `cat_train.csv` or `cat/labels.csv`, or "" if the path has only generic words."""
    for name in (file.stem, get_basename(get_parent(file.key))):
        class_words = [word for word in re.findall(r"[^\W\d_]+", name) if not _is_generic_word(word.lower())]
        if class_words:
            return "_".join(class_words)
    return ""


def resolve_open_images_ids(files: DatasetFiles, labels: pa.Array) -> pa.Array:
    """Replace Open Images ids such as `/m/01yrx` with names, unless a model or class rule uses the id."""
    encoded, settings = labels.dictionary_encode(), files.settings
    in_use = {*files.classes, *settings.rename_classes, *settings.drop_classes, *settings.keep_classes}
    names: dict[str, str] = {}
    if pc.match_substring_regex(encoded.dictionary, OPEN_IMAGES_ID).true_count:
        id_name_pairs = []
        for file in files.find_metadata_files(_OPEN_IMAGES_NAMES):
            if pairs := [*_iter_class_descriptions(file)]:
                files.mark_used(file)
                id_name_pairs += pairs
        for key, name in id_name_pairs:
            if key in files.classes and name in files.classes:
                raise InputError(
                    f"The models call one class {key!r} and {name!r}, so they cannot share "
                    "annotations. Score each with a separate --out."
                )
            if key not in in_use:
                names[key] = name
    classes = [names.get(label, label) for label in encoded.dictionary.to_pylist()]
    return pa.array(classes, pa.string()).take(encoded.indices)


def _iter_class_descriptions(file: File) -> Iterator[tuple[str, str]]:
    for delimiter in DELIMITERS:  # only the correct delimiter yields a cell that is exactly an id
        for row in csv.reader(io.StringIO(file.text, newline=""), delimiter=delimiter, skipinitialspace=True):
            cells = [cell.strip() for cell in row if cell.strip()]
            for key, name in permutations(cells[:2], 2):
                if re.match(OPEN_IMAGES_ID, key):
                    yield key, name


def _is_generic_word(word: str) -> bool:
    return word in _GENERIC_WORDS or is_role_word(word) or infer_split_from_word(word) is not None
