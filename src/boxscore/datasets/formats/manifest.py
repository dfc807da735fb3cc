"""Read the boxes and splits of a `manifest/` table that boxscore wrote, and apply them to current images."""

from urllib.parse import urlsplit

import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.schemas import MANIFEST
from boxscore.artifacts.tables import InvalidTableError, from_parquet, select_table_files
from boxscore.datasets.annotations.records import Labels
from boxscore.datasets.listing.files import DatasetFiles, File
from boxscore.datasets.pairing.annotation_files import BOXES, AnnotationFile, merge_annotation_files
from boxscore.datasets.paths import SPLITS
from boxscore.errors import InputError
from boxscore.storage import Directory

FILE_DESCRIPTION = "a manifest/ that `boxscore inspect --out` wrote"


def find_files(files: DatasetFiles) -> list[File]:
    """Return the files of the dataset's `manifest/`, or of the one that --annotations selects."""
    format_files = [
        file for file in files.list_manifest_files() if files.settings.annotations or file.key.count("/") <= 1
    ]
    for file in format_files:  # a stray copy of a file would repeat its rows
        parent_url, _, name = str(file).rpartition("/manifest/")
        select_table_files(Directory(parent_url or "/"), "manifest", [f"manifest/{name}"])
    return format_files


def read_labels(files: DatasetFiles, format_files: list[File]) -> Labels:
    return merge_annotation_files(files, files.parse_files(format_files, _parse_file))


def find_manifest_image_root(files: DatasetFiles) -> str | None:
    """Return the image root recorded in a manifest that was passed as the data, or None.

    Raise `InputError` if that root is on another file system or bucket.
    """
    format_files = [] if files.settings.annotations else find_files(files)
    if not format_files or not len(table := _read_table(format_files[0])):
        return None
    root = table["uri"][0].as_py().removesuffix(f"/{table['image'][0]}")
    if urlsplit(root)[:2] != urlsplit(files.root.url)[:2] or "::" in root:
        raise InputError(
            f"{format_files[0]} refers to images at {root}, outside its own storage. To read them, pass "
            f"that location as the data, with --annotations {files.root}."
        )
    return root


def _read_table(file: File) -> pa.Table:
    try:
        return from_parquet(file.data, str(file)).select(MANIFEST.names).cast(MANIFEST)
    except (pa.ArrowException, KeyError, OSError, InvalidTableError) as error:
        raise InputError(
            f"{file} is not a boxscore manifest ({error}). Write it again with `boxscore inspect`."
        ) from None


def _parse_file(file: File) -> AnnotationFile:
    table = _read_table(file)
    table = table.filter(table["objects"].is_valid())
    objects = table["objects"].combine_chunks()
    return AnnotationFile(
        file,
        names=table["image"].to_pylist(),
        boxes=pa.table([pc.list_parent_indices(objects), *objects.flatten().flatten()], schema=BOXES),
        declared_wh=[*zip(table["width"].to_pylist(), table["height"].to_pylist(), strict=True)],
        splits=[split if split in SPLITS else None for split in table["split"].to_pylist()],
    )
