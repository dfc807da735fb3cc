"""Find the class names of each directory of YOLO labels."""

from collections.abc import Iterable
from typing import Any

from boxscore.artifacts.schemas import Problem
from boxscore.datasets.annotations.shapes import parse_number
from boxscore.datasets.annotations.text_rows import Sample
from boxscore.datasets.formats.yolo.config import Configs
from boxscore.datasets.listing.files import DatasetFiles, File
from boxscore.datasets.paths import get_parent, normalize_directory_key
from boxscore.errors import InputError

Names = dict[int, str]
"""Class names by id."""

NAMES_FILE_PATTERN = (
    r"[^/]*\.names|_darknet\.labels|(classes|labels|names|class_names|predefined_classes)\.txt"
)


def read_class_names(
    files: DatasetFiles, configs: Configs, directories: list[str]
) -> tuple[dict[str, Names], list[Problem]]:
    """Return the class names of each of the label `directories`, and the problems.

    A directory uses the nearest YAML file in or above it, or else the nearest names file. Without either, it
    uses the dataset's other lists, which must then agree.
    """
    names_files = [] if files.config_file else files.find_metadata_files(NAMES_FILE_PATTERN)
    own_lists = {
        directory: _find_nearest(configs, directory) or _find_nearest(names_files, directory)
        for directory in directories
    }
    applied = [*dict.fromkeys(file for lists in own_lists.values() for file in lists)]
    shared_lists = [*configs] or [file for file in names_files if file not in applied] or names_files
    names_by_file: dict[File, Names] = {}
    names_by_directory, problems = {}, []
    for directory, lists in own_lists.items():
        for file in lists or shared_lists:
            if file not in names_by_file:
                names_by_file[file] = _parse_names(file, configs.get(file))
        names_by_directory[directory] = _merge_names(
            {file: names_by_file[file] for file in lists or shared_lists}
        )
        if not lists and shared_lists and shared_lists[0] in applied:
            detail = (
                f"it has no class list, and uses {shared_lists[0].key}, which belongs to another directory"
            )
            problems.append(Problem(f"{directory or '.'}/", "borrowed_classes", "kept", detail))
    files.mark_used(*names_by_file)
    try:  # labelImg appends to each directory's list, so lists that agree may differ in length
        return dict.fromkeys(directories, _merge_names(names_by_file)), problems
    except InputError:
        return names_by_directory, problems


def resolve_first_class_id(
    names_by_directory: dict[str, Names], sample: Sample, first_class_id: int | None
) -> dict[str, Names]:
    """Renumber the names from `first_class_id`. If it is None, raise if the ids in `sample` start at 1."""
    if first_class_id is not None:
        if not all(names_by_directory.values()):
            raise InputError(
                f"--first-class-id {first_class_id} requires a class list, and the labels have none. "
                "Add data.yaml or classes.txt, or remove the flag."
            )
        return {
            directory: {index - min(names) + first_class_id: name for index, name in names.items()}
            for directory, names in names_by_directory.items()
        }
    class_ids: dict[tuple[tuple[int, str], ...], set[float]] = {}
    for directory, names in names_by_directory.items():
        rows = sample.rows_by_directory.get(directory, ())
        class_ids.setdefault(tuple(names.items()), set()).update(parse_number(row[0]) for row in rows)
    for items, ids in class_ids.items():
        if 0 in (names := dict(items)) and 0 not in ids and max(names) + 1 in ids:
            raise InputError(
                f"The YOLO class ids seem to start at 1: no sampled row has id 0 ({names[0]!r}), and some "
                f"have {max(names) + 1}, which is past the class list. Set --first-class-id to 1 if "
                f"{names[0]!r} has the id 1, otherwise to 0."
            )
    return names_by_directory


def _find_nearest(lists: Iterable[File], directory: str) -> list[File]:
    """Return the innermost of `lists` in or above `directory`, where `images` equals `labels`."""
    parts, depths = normalize_directory_key(directory), {}
    for file in lists:
        scope = normalize_directory_key(list_directory := get_parent(file.key))
        if parts[: len(scope)] == scope:
            depths[file] = len(scope), list_directory == directory
    return [file for file, depth in depths.items() if depth == max(depths.values())]


def _parse_names(file: File, config: dict[str, Any] | None) -> Names:
    if config is None:  # blank lines inside the list keep their class id
        return {index: name.strip() for index, name in enumerate(file.text.strip().splitlines())}
    names = dict(enumerate(config["names"])) if isinstance(config["names"], list) else config["names"]
    if not isinstance(names, dict) or not all(
        str(index).isdecimal() and isinstance(name, str) for index, name in names.items()
    ):
        raise InputError(f"`names` in {file} is not a list of classes. Write it as `names: [cat, dog]`.")
    return {int(index): name for index, name in names.items()}


def _merge_names(names_by_file: dict[File, Names]) -> Names:
    names: Names = {}
    for file, file_names in names_by_file.items():
        for index, name in file_names.items():
            if names.setdefault(index, name).casefold() != name.casefold():
                other = next(other for other in names_by_file if index in names_by_file[other])
                raise InputError(
                    f"Class {index} is {names[index]!r} in {other} and {name!r} in {file}, and both apply to "
                    "the same labels. Move each list into the directory of its labels, or pass one YAML file "
                    "as the dataset."
                )
    return names
