"""List a dataset once, excluding hidden files, masks and the outputs of earlier runs."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.schemas import Problem
from boxscore.core.images import IMAGE_SUFFIXES
from boxscore.core.spill import SpilledTable
from boxscore.datasets.listing.archive import ZipDirectory
from boxscore.datasets.listing.links import resolve_directory_link
from boxscore.datasets.paths import get_basename, get_directories, get_parent, has_suffix
from boxscore.errors import InputError
from boxscore.storage import UNKNOWN_VERSION, WORK_DIRECTORY, Directory
from boxscore.storage.disk import scan_directory
from boxscore.storage.driver import File
from boxscore.storage.fsspec_driver import get_modified_time
from boxscore.storage.listing import LISTING, iter_listing

_HIDDEN = rf"(^|/)(\.|(__MACOSX|@eaDir|lost\+found|{WORK_DIRECTORY})/)"
_EXCLUDED_DIRECTORIES = {
    r"Segmentation(?:Class|Object)(?:Aug)?|trimaps": "segmentation masks, which are named like their images",
    r"runs/(?:detect|segment|pose|obb|classify|(?:train|val)(?:-seg)?/exp\d*)": "a YOLO trainer's output",
    r"(?i:\$RECYCLE\.BIN|RECYCLER|#recycle|@Recycle|System Volume Information)": "deleted or system files",
}
"""The content of the directories that are not input, by the pattern of their path."""
_RUN_FILES = rf"(_SUCCESS|{WORK_DIRECTORY}/.*|(manifest|predictions|runs)/.*\.parquet)"
_LABEL_DIRECTORY = re.compile(r"annot|label|xml|box|imagesets|manifest|metadata|^(gt|anns?)$", re.IGNORECASE)


class Listing(NamedTuple):
    images: SpilledTable
    """`LISTING`, sorted by path."""
    other_files: pa.Table
    """`LISTING`, sorted by path."""
    unlisted: tuple[str, ...]
    """The directories that were not listed because of `include`."""
    excluded: tuple[Problem, ...]
    """One problem for each directory of another tool's files, with their count."""


def list_input(root: Directory, include: str | None = None, outputs: Sequence[Directory] = ()) -> Listing:
    """List the input files of `root`. A literal directory prefix in `include` restricts the listing."""
    prefix = _get_literal_prefix(include or "")
    is_narrowed = prefix and not isinstance(root, ZipDirectory)
    files, unlisted = _list_prefix_and_labels(root, prefix) if is_narrowed else (root.iter_files(), ())
    listing = SpilledTable(iter_listing(files), LISTING)
    output_keys = *_find_nested_outputs(root, outputs), *_find_run_directories(listing)
    ignored_pattern = "|".join([_HIDDEN, *(f"^{re.escape(key)}/" for key in output_keys)])
    excluded_pattern = f"{ignored_pattern}|(?:^|/)(?:{'|'.join(_EXCLUDED_DIRECTORIES)})/"
    other_files, excluded_counts = [], Counter[tuple[str, str]]()

    def select_images(batch: pa.Table) -> pa.Table:
        is_excluded = pc.match_substring_regex(batch["path"], excluded_pattern)
        if paths := batch["path"].filter(is_excluded):
            is_ignored = pc.match_substring_regex(paths, ignored_pattern)
            excluded_counts.update(_count_excluded_files(paths.filter(pc.invert(is_ignored))))
            batch = batch.filter(pc.invert(is_excluded))
        is_image = has_suffix(batch["path"], IMAGE_SUFFIXES)
        other_files.append(batch.filter(pc.invert(is_image)))
        return batch.filter(is_image)

    images = SpilledTable(map(select_images, listing.iter_batches()), LISTING)
    problems = (
        Problem(directory, "excluded_directory", "skipped", f"it contains {content} (files: {count:,})")
        for (directory, content), count in excluded_counts.items()
    )
    return Listing(images, pa.concat_tables(other_files), unlisted, tuple(problems))


def _count_excluded_files(paths: pa.Array) -> dict[tuple[str, str], int]:
    """Count `paths` by their excluded directory and the description of its content."""
    counts = {}
    for pattern, content in _EXCLUDED_DIRECTORIES.items():
        matches = pc.extract_regex(paths, f"^(?P<directory>(?:.*?/)??(?:{pattern})/)")
        for entry in pc.value_counts(pc.struct_field(matches.drop_null(), "directory")).to_pylist():
            counts[entry["values"], content] = entry["counts"]
        paths = paths.filter(matches.is_null())
    return counts


def resolve_include(root: Directory, include: str) -> str:
    """Return the glob `include` with a leading link, such as `latest/`, replaced by its target in `root`."""
    prefix = _get_literal_prefix(include)
    target = resolve_directory_link(root, prefix)
    return target + include.removeprefix(prefix) if _get_literal_prefix(f"{target}/") == target else include


def find_unreadable_directories(listing: pa.Table) -> list[str]:
    """Return the keys in `listing` that stand for directories which could not be listed."""
    keys = listing["path"].filter(pc.equal(listing["version"], UNKNOWN_VERSION)).to_pylist()
    return [key for key in keys if key.endswith("/")]


def _get_literal_prefix(glob: str) -> str:
    return get_parent(re.split(r"[*?\[]", glob)[0])


def list_level(root: Directory, directory: str = "") -> tuple[list[File], list[str]]:
    """Return the files directly in `directory`, and the keys of its subdirectories."""
    if root.is_local:
        entries_by_key: dict[str, os.DirEntry[str]] = {}
        local_files = [*scan_directory(root.get_uri(directory), f"{directory}/".lstrip("/"), entries_by_key)]
        return local_files, [*entries_by_key]
    try:
        entries = root.filesystem.ls(root.get_uri(directory), detail=True)
    except (FileNotFoundError, NotADirectoryError):
        entries = []
    files, subdirectories = [], []
    for entry in entries:
        key = f"{directory}/{get_basename(entry['name'].rstrip('/'))}".lstrip("/")
        if entry["type"] == "directory":
            subdirectories.append(key)
        else:
            version = entry.get("ETag") or f"{entry['size']}-{entry.get('mtime')}"
            files.append((key, entry["size"], version, get_modified_time(entry)))
    return files, subdirectories


def _list_prefix_and_labels(root: Directory, prefix: str) -> tuple[Iterator[File], tuple[str, ...]]:
    """Return the files below `prefix` and its ancestors' files and labels, and the unlisted directories."""
    parts = prefix.split("/")
    listings, unlisted = [root.iter_files(prefix)], []
    for depth, part in enumerate(parts):
        files, subdirectories = list_level(root, "/".join(parts[:depth]))
        listings.append(iter(files))
        for directory in subdirectories:
            name = get_basename(directory)
            if name != part and _LABEL_DIRECTORY.search(name):
                listings.append(root.iter_files(directory))
            elif name != part:
                unlisted.append(directory)
    return chain(*listings), tuple(unlisted)


def _find_nested_outputs(root: Directory, outputs: Sequence[Directory]) -> list[str]:
    if any(output.url == root.url for output in outputs):
        raise InputError(
            f"{root} is both the data directory and an output directory. Specify a different output "
            "directory."
        )
    return [
        output.url.removeprefix(root.get_uri("")) for output in outputs if root.contains_directory(output)
    ]


def _find_run_directories(listing: SpilledTable) -> list[str]:
    """Return the subdirectories that contain a run or scores.

    `_SUCCESS` alone is not sufficient, because Spark also writes it.
    """
    settings_files = listing.filter_rows(lambda batch: pc.ends_with(batch[0], "/settings.yaml"), ["path"])
    if not (candidates := get_directories(settings_files[0]).to_pylist()):
        return []
    marker_paths = listing.filter_rows(
        lambda batch: pc.match_substring_regex(batch[0], f"/{_RUN_FILES}$"), ["path"]
    )[0]
    marked = set(pc.replace_substring_regex(marker_paths, f"/{_RUN_FILES}$", "").to_pylist())
    return [directory for directory in candidates if directory in marked]
