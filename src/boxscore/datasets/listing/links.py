"""Resolve symbolic links, which can give one image of a local dataset several keys."""

import os
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.schemas import Problem
from boxscore.core.spill import SpilledTable, iter_sorted
from boxscore.datasets.paths import get_directories
from boxscore.storage import Directory


def resolve_directory_link(root: Directory, directory: str) -> str:
    """Return the key under which a listing of all of `root` holds `directory`, which may be a link."""
    if not (root.is_local and directory):
        return directory
    target = os.path.relpath(os.path.realpath(root.get_uri(directory)), root.url)
    return directory if "/." in f"/{target}" else target  # hidden, or outside `root`


def is_below_link(root: Directory, directory: str) -> bool:
    """Return whether the key `directory` of the local `root` passes through a symbolic link."""
    return os.path.realpath(root.get_uri(directory)) != os.path.join(os.path.realpath(root.url), directory)


def drop_duplicate_links(root: Directory, entries: SpilledTable) -> tuple[SpilledTable, list[Problem]]:
    """Keep one of the `entries` that resolve to the same file, and return a problem for each other one.

    An entry with labels is preferred, then one with a split, then the file itself, then the first key.
    """
    if not (root.is_local and _has_links_nearby(root, entries)):
        return entries, []
    # A link has its target's version, so only entries that share a version need resolving.
    batches = iter_sorted(entries.iter_batches(["image", "version", "labels_version", "split"]), "version")
    if not (problems := [problem for batch in batches for problem in _find_duplicates(root, batch)]):
        return entries, []
    duplicates = pa.array([problem.path for problem in problems])
    return SpilledTable(
        batch.filter(pc.invert(pc.is_in(batch["image"], duplicates)))
        for batch in entries.iter_batches(min_rows=len(duplicates))
    ), problems


def _has_links_nearby(root: Directory, entries: SpilledTable) -> bool:
    """Return whether a directory of `entries` contains a link. This needs no system call per file."""
    directories: set[str] = set()
    for batch in entries.iter_batches(["image"]):
        previous, directories = directories, set(get_directories(batch[0]).unique().to_pylist())
        for directory in directories - previous:
            with suppress(OSError), os.scandir(root.get_uri(directory)) as files:
                if any(map(os.DirEntry.is_symlink, files)):
                    return True
    return False


def _find_duplicates(root: Directory, entries: pa.Table) -> list[Problem]:
    counts = pc.value_counts(entries["version"])
    shared_versions = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
    candidates = entries.filter(pc.is_in(entries["version"], shared_versions)).sort_by("image")
    # Files written within one clock tick also share a version.
    links = {key for key in candidates["image"].to_pylist() if os.path.islink(root.get_uri(key))}
    linked_versions = candidates["version"].filter(
        pc.is_in(candidates["image"], pa.array(links, pa.string()))
    )
    rows = candidates.filter(pc.is_in(candidates["version"], linked_versions)).to_pylist()
    rows.sort(key=lambda row: (row["labels_version"] is None, row["split"] is None, row["image"] in links))
    keys_by_target: dict[str, str] = {}
    problems = []
    for key in (row["image"] for row in rows):
        kept_key = keys_by_target.setdefault(os.path.realpath(root.get_uri(key)), key)
        if kept_key != key:
            problems.append(Problem(key, "duplicate_link", "skipped", f"it is the same file as {kept_key}"))
    return problems
