"""Run every annotation format on a listing, and decide which failures stop the command."""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa

from boxscore.artifacts.schemas import Problem
from boxscore.core.progress import log_message
from boxscore.datasets.annotations.records import Labels
from boxscore.datasets.formats import FORMATS, describe_expected_files, get_format
from boxscore.datasets.listing.files import UNREADABLE_FILE, DatasetFiles, File
from boxscore.datasets.listing.unused import HARMLESS_FILE
from boxscore.datasets.pairing.sidecars import UNPAIRED_DETAIL
from boxscore.errors import InputError
from boxscore.storage import Directory

_UNUSED_LABELS = "unused_labels"


def read_all_formats(
    files: DatasetFiles, *, skip_unreadable: bool
) -> tuple[dict[str, Labels], list[Problem]]:
    """Return the labels to join, by format name in order of precedence, and the formats' problems.

    An unreadable file raises `InputError` if --annotations or --format selects it, or if it may contain the
    dataset's first labels and `skip_unreadable` is not set. Otherwise it is a problem.
    """
    settings = files.settings
    is_explicit = bool(settings.format or settings.annotations)
    names = [name for name in FORMATS if settings.format in (None, name)]
    labels_by_format: dict[str, Labels] = {}
    problems: list[Problem] = []
    for name in names:
        files.is_strict = not labels_by_format and (is_explicit or not skip_unreadable)
        labels, format_files = _read_format(files, name, is_fallback=bool(labels_by_format))
        if labels is None:
            continue
        if not len(labels.table):
            problems += labels.problems
            if not labels.problems:
                _skip_files(files, format_files, f"it is in the {name} format, but labels no image")
        elif _is_alternative(files, name, labels, labels_by_format):
            log_message(f"Also found, and not used: {name} labels. Select them with --format.")
            detail = f"its images have {', '.join(labels_by_format)} labels; select it with --format {name}"
            _skip_files(files, format_files, detail)
        else:
            labels_by_format[name] = labels
            problems += labels.problems
        files.mark_used_keys(format_files)
        files.mark_used_keys(labels.table["annotation"].drop_null())

    encoding_errors = files.find_encoding_errors(all_suffixes=not labels_by_format)
    for key, error in encoding_errors.items():
        if is_explicit or (not skip_unreadable and (labels_by_format or not files.classes)):
            raise error
        files.skip_file(files.get_label_file(key), UNREADABLE_FILE, str(error))
    if names and is_explicit and not labels_by_format:
        examples = [f" {file.key}: {detail}." for file, (_, detail) in files.skipped_files.items()]
        examples += [f" {problem.path}: {problem.detail}." for problem in problems[:1]]
        raise InputError(
            f"Nothing in {settings.annotations or files.root} labels an image of {files.root}."
            f"{''.join(examples[:1])} Looked for {describe_expected_files(names)}. "
            "Check --annotations and --format."
        )
    if "yolo" in labels_by_format:
        problems += _find_parent_config(files)
    return labels_by_format, _drop_false_sidecars(files, problems + files.problems)


def _drop_false_sidecars(files: DatasetFiles, problems: list[Problem]) -> list[Problem]:
    """Omit the problems of unpaired files that are not sidecars, but have another use."""
    keys = {file.key for file in (*files.used_files, *files.skipped_files)}
    return [
        problem
        for problem in problems
        if problem.detail != UNPAIRED_DETAIL
        or not (problem.path in keys or re.search(HARMLESS_FILE, problem.path, re.IGNORECASE))
    ]


def _read_format(files: DatasetFiles, name: str, *, is_fallback: bool) -> tuple[Labels | None, pa.Array]:
    """Return the labels of the format `name`, or None if there are none, and the keys of its files."""
    keys = pa.array([], pa.string())
    try:
        if format_files := get_format(name).find_files(files):
            keys = _get_keys(format_files)
            labels = get_format(name).read_labels(files, format_files)
            if isinstance(format_files, list):
                files.mark_used(*format_files)
            return labels, keys
    except InputError as error:
        # An error about a whole format, such as two readings that both fit, is not about a stray file.
        if files.is_strict or (len(keys) and not is_fallback):
            raise
        log_message(f"Not read as {name} labels: {error}")
        _skip_files(files, keys, str(error), UNREADABLE_FILE)
    return None, keys


def _get_keys(format_files: list[File] | pa.Table) -> pa.Array:
    if isinstance(format_files, pa.Table):
        return format_files["path"].combine_chunks()
    return pa.array([file.key for file in format_files], pa.string())


def _skip_files(files: DatasetFiles, keys: pa.Array, detail: str, kind: str = _UNUSED_LABELS) -> None:
    for key in keys.to_pylist():
        files.skip_file(files.get_label_file(key), kind, detail)


def _is_alternative(files: DatasetFiles, name: str, labels: Labels, accepted: dict[str, Labels]) -> bool:
    """Return whether `labels` is another export of the `accepted` labels, and not a source to join.

    A format that labels exactly the same images is one, and so is a manifest, which may be stale. With a
    model's classes, so is a format that adds no image, because nothing is trained on the labels.
    """
    if not accepted:
        return False
    rows = labels.table["row"].to_numpy()
    accepted_rows = np.unique(np.concatenate([other.table["row"].to_numpy() for other in accepted.values()]))
    adds_no_image = bool(np.isin(rows, accepted_rows).all())
    return name == "manifest" or (adds_no_image and (len(rows) == len(accepted_rows) or bool(files.classes)))


def _find_parent_config(files: DatasetFiles) -> list[Problem]:
    """Return a problem if no class list was used and the directory above the dataset has a YOLO YAML file."""
    if files.config_file or files.find_metadata_files(r"[^/]*\.(ya?ml|names)|classes\.txt"):
        return []
    parent = Directory(files.root.url.rpartition("/")[0] or "/")
    with suppress(OSError, InputError):  # access may be granted for the dataset only
        for key in ("data.yaml", "dataset.yaml"):
            if "/" in files.root.url.rpartition("://")[2] and parent.has_key(key):
                detail = (
                    f"the classes are numbered, because {parent.get_uri(key)} is outside the dataset; "
                    "pass that file as the data to use its class names"
                )
                log_message(f"{files.root}: {detail}.")
                return [Problem(parent.get_uri(key), "numbered_classes", "kept", detail)]
    return []
