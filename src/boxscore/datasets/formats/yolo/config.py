"""Load YOLO's dataset YAML files, and resolve the splits that they declare."""

import re
from collections.abc import Iterator
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from boxscore.artifacts.schemas import Problem
from boxscore.datasets.listing.files import DatasetFiles, File
from boxscore.datasets.pairing.split_lists import read_image_list
from boxscore.datasets.paths import get_parent, infer_split_from_word, normalize_separators
from boxscore.errors import InputError
from boxscore.settings.yaml_loader import load_yaml

Configs = dict[File, dict[str, Any]]


class _SplitPath(NamedTuple):
    """One path of a split in a YAML file, and the rows of its images."""

    file: File
    split: str
    path: str
    rows: np.ndarray
    is_exact: bool


def find_config_files(files: DatasetFiles) -> list[File]:
    """Return the YAML file that the user named, or else those that appear to have a `names` key."""
    if files.config_file:
        return [files.config_file]
    yaml_files = files.find_metadata_files(r"[^/]*\.ya?ml")
    return [file for file in yaml_files if re.search(r"""(?i)\bnames["']?\s*:""", file.text)]


def load_configs(files: DatasetFiles) -> Configs:
    """Return the YAML files with a `names` key. Scalars stay strings, so that a class can be named `no`."""
    configs = {}
    for file in find_config_files(files):
        config = load_yaml(file.text, str(file), scalars_as_text=True)
        config = {key.lower(): value for key, value in config.items()} if isinstance(config, dict) else {}
        if "names" in config:
            configs[file] = config
        elif file == files.config_file:
            raise InputError(f"{file} has no `names` key. Add its classes as `names: [cat, dog]`.")
    files.mark_used(*configs)
    return configs


def get_pose_value_count(configs: Configs) -> int | None:
    """Return the number of values after the class in a row, if a file declares `kpt_shape: [count, size]`."""
    for file, config in configs.items():
        match config.get("kpt_shape"):
            case None:
                continue
            case [str(count), str(size)] if count.isdecimal() and size.isdecimal():
                return 4 + int(count) * int(size)
        raise InputError(f"`kpt_shape` in {file} is not two integers. Write it as `kpt_shape: [17, 3]`.")
    return None


def read_config_splits(
    files: DatasetFiles, configs: Configs
) -> tuple[list[tuple[str, np.ndarray]], list[Problem]]:
    """Return `(split, image rows)` for each path in `configs`, and a problem for each that matches nothing.

    Raise `InputError` if two files, such as the folds of a cross-validation, assign an image differently.
    """
    split_paths = [path for file, config in configs.items() for path in _resolve_paths(files, file, config)]
    for first, second in combinations(split_paths, 2):
        if first.file != second.file and first.split != second.split and _has_common_images(first, second):
            raise InputError(
                f"{first.file} and {second.file} assign the same images to {first.split} and to "
                f"{second.split}. Pass one of the YAML files as the dataset."
            )
    rows_by_split, problems = [], []
    for entry in split_paths:
        # A suffix such as `images` is no match if it also selects the images of another split.
        is_ambiguous = not entry.is_exact and any(
            other.split != entry.split and other.path != entry.path and _has_common_images(entry, other)
            for other in split_paths
        )
        if len(entry.rows) and not is_ambiguous:
            rows_by_split.append((entry.split, entry.rows))
        elif not files.is_narrowed:
            detail = f"its {entry.split} path {entry.path} matches no images, so it defines no split"
            problems.append(Problem(entry.file.key, "unmatched_split", "skipped", detail))
    return rows_by_split, problems


def _has_common_images(first: _SplitPath, second: _SplitPath) -> bool:
    return bool(np.isin(first.rows, second.rows).any())


def _resolve_paths(files: DatasetFiles, file: File, config: dict[str, Any]) -> Iterator[_SplitPath]:
    root = config["path"] if isinstance(config.get("path"), str) else ""
    for key, value in config.items():
        for path in value if isinstance(value, list) else [value]:
            if (split := infer_split_from_word(key)) and path and isinstance(path, str):
                yield _SplitPath(file, split, path, *_find_rows(files, get_parent(file.key), root, path))


def _find_rows(files: DatasetFiles, config_directory: str, root: str, path: str) -> tuple[np.ndarray, bool]:
    """Return the rows of the images at `root/path`, and whether the match is exact or a list file.

    The path may come from another machine, so its longest suffix in the listing is used. It is never opened.
    """
    parts, is_list = _split_path(path), path.lower().endswith(".txt")
    suffixes = [[*_split_path(root)[start:], *parts] for start in range(len(_split_path(root)))] + [parts]
    is_split = [infer_split_from_word(part.lower()) for part in parts]
    for start in range(1, len(parts)):
        # The remainder after the last split name, such as `images`, would also match other splits.
        if is_split[start - 1] and not any(is_split[start:]) and not is_list:
            break
        suffixes.append(parts[start:])
    for suffix in suffixes:
        for prefix in dict.fromkeys([config_directory, ""]):
            location = "/".join(filter(None, [prefix, *suffix]))
            if len(rows := _match_location(files, location)):
                return rows, len(suffix) >= len(parts) or is_list
    # A list in another directory is used if no other has the same path suffix.
    lists = files.find_metadata_files(re.escape("/".join(parts))) if is_list else []
    return read_image_list(files, lists[0]) if len(lists) == 1 else np.array([], int), True


def _match_location(files: DatasetFiles, location: str) -> np.ndarray:
    """Return the rows of the images in the directory or list file `location`, ignoring case if needed."""
    if location.lower().endswith(".txt"):
        lists = [
            file for file in files.find_metadata_files(re.escape(location)) if len(file.key) == len(location)
        ]
        lists = [file for file in lists if file.key == location] or lists
        return read_image_list(files, lists[0]) if lists else np.array([], int)
    pattern = f"^{re.escape(location)}/" if location else ""
    rows = files.index.find_rows(pattern)
    return rows if len(rows) else files.index.find_rows(pattern, ignore_case=True)


def _split_path(path: str) -> list[str]:
    return [part for part in normalize_separators(path).split("/") if part not in ("", ".", "..")]
