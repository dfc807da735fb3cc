"""Read Hugging Face datasets: an image folder's `metadata` table, or Parquet files with embedded images.

Both have one row per image, with lists of boxes and classes. `csv` reads them like any other table.
"""

import re

from boxscore.datasets.annotations.records import Labels
from boxscore.datasets.formats import csv
from boxscore.datasets.formats.csv.tables import sample_parquet_names
from boxscore.datasets.listing.embedded import group_shards
from boxscore.datasets.listing.files import DatasetFiles, File

FILE_DESCRIPTION = "Hugging Face's metadata.jsonl or Parquet files"

_METADATA_KEY = r"(^|/)metadata\.(jsonl|csv)$"
_NESTED_BOX_KEY = re.compile(rb"""box(es)?["']+\s*:""")


def find_files(files: DatasetFiles) -> list[File]:
    keys = files.list_label_files("metadata.jsonl", "metadata.csv")["path"].to_pylist()
    candidates = [files.get_label_file(key) for key in keys if re.search(_METADATA_KEY, key)]
    format_files = [
        *(file for file in candidates if b"file_name" in file.data and _NESTED_BOX_KEY.search(file.data)),
        *csv.find_parquet_files(files, lambda names: "file_name" in names or _has_images(names)),
    ]
    # Shards with images and no boxes are used too. `csv` reports the first, with an example of --columns.
    for first, *others in group_shards(files.list_label_files(".parquet")):
        file = files.get_label_file(first)
        if others and file not in format_files and _has_images(sample_parquet_names(file)):
            files.mark_used(*map(files.get_label_file, others))
    return format_files


def read_labels(files: DatasetFiles, format_files: list[File]) -> Labels:
    return csv.read_labels(files, format_files)


def _has_images(field_names: list[str]) -> bool:
    return any(name.endswith(".bytes") for name in field_names)
