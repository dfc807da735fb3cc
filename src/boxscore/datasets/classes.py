"""Map the labels in annotation files to class names."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.schemas import OBJECTS, Problem
from boxscore.errors import InputError
from boxscore.settings.data import DataSettings

_RULES = ("label_from", "rename_classes", "drop_classes", "keep_classes")
_INVISIBLE = re.compile("[\0\u200b\ufeff]")


def get_class_rules(settings: DataSettings) -> dict[str, Any]:
    """Return the settings that map labels to classes. A model stores them for use in scoring."""
    return {name: getattr(settings, name) for name in _RULES if getattr(settings, name)}


@lru_cache(maxsize=65536)
def clean_label(label: str) -> str:
    """Return `label` in NFC form, without invisible characters or redundant whitespace."""
    return " ".join(_INVISIBLE.sub("", unicodedata.normalize("NFC", label)).split())


@lru_cache(maxsize=65536)
def normalize_class_name(label: str) -> str:
    """Return a comparison key that ignores case, spacing, character width and a final period."""
    return re.sub(r"(?<=\w)\.$", "", unicodedata.normalize("NFKC", clean_label(label)).casefold())


def extract_first_group(pattern: str, path: str) -> str | None:
    """Return the first group of `pattern` in `path`, or the whole match if it has no group."""
    match = re.search(pattern, path)
    return (match and match.group(min(1, match.re.groups))) or None


class ClassRules:
    """Renames classes, then filters them. The filters match either the old or the new name."""

    def __init__(self, settings: DataSettings, spellings: Sequence[str]) -> None:
        self.label_from = settings.label_from
        self._renamed = {
            normalize_class_name(old_names): clean_label(new_names)
            for old_names, new_names in settings.rename_classes.items()
        }
        self._dropped = set(map(normalize_class_name, settings.drop_classes))
        self._kept = set(map(normalize_class_name, settings.keep_classes))
        self._spellings = {normalize_class_name(name): name for name in spellings}

    def resolve_class(self, label: str) -> str | None:
        """Return the class name for `label`, or None if the class is dropped."""
        name = self._renamed.get(normalize_class_name(label), clean_label(label))
        keys = {normalize_class_name(label), normalize_class_name(name)}
        if keys & self._dropped or (self._kept and not keys & self._kept):
            return None
        return self._spellings.get(normalize_class_name(name), name)


def validate_class_rules(settings: DataSettings, labels: Collection[str]) -> None:
    """Raise `InputError` if a class rule names a class that is not among `labels`."""
    old_names = {normalize_class_name(label): clean_label(label) for label in sorted(labels)}
    new_names = {
        normalize_class_name(name): name
        for label, name in settings.rename_classes.items()
        if normalize_class_name(label) in old_names
    }
    for rule, known in (
        ("rename_classes", old_names),
        ("drop_classes", new_names | old_names),
        ("keep_classes", new_names | old_names),
    ):
        for name in getattr(settings, rule):
            if normalize_class_name(name) not in known:
                nearest = get_close_matches(normalize_class_name(name), known, n=5, cutoff=0)
                raise InputError(
                    f"{rule} names {name!r}, but no box in {settings.data} has that class. Correct or "
                    f"remove it; the nearest classes are {', '.join(repr(known[key]) for key in nearest)}."
                )


def count_values(texts: pa.Array) -> dict[str, int]:
    return {entry["values"]: entry["counts"] for entry in pc.value_counts(texts).to_pylist()}


def find_spelling_variants(counts: Mapping[str, int]) -> dict[str, str]:
    """Map each less frequent spelling of a class to its most frequent one, by the labels' `counts`."""
    ranked = sorted(
        counts, key=lambda label: (counts[label], label == normalize_class_name(label), -len(label), label)
    )
    most_frequent = {normalize_class_name(label): label for label in ranked}
    return {
        label: most_frequent[normalize_class_name(label)]
        for label in counts
        if most_frequent[normalize_class_name(label)] != label
    }


def apply_spellings(objects: pa.ListArray, spellings: dict[str, str]) -> pa.ListArray:
    labels, *others = objects.flatten().flatten()
    new_names = pa.array([*spellings.values()]).take(pc.index_in(labels, pa.array([*spellings])))
    boxes = pa.StructArray.from_arrays([pc.coalesce(new_names, labels), *others], fields=OBJECTS.value_type)
    return pa.ListArray.from_arrays(objects.offsets, boxes, OBJECTS, mask=objects.is_null())


def create_spelling_problem(image: str, label: str, name: str) -> Problem:
    return Problem(image, "class_spelling", "repaired", f"{label!r} is read as the class {name!r}")
