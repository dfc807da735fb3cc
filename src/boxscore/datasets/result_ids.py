"""Resolve the class ids in another tool's results to a dataset's classes."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import chain

from boxscore.datasets.classes import ClassRules
from boxscore.datasets.pairing.numbering import FileIds, Id, NamesById, normalize_id
from boxscore.datasets.source import Source
from boxscore.settings.data import DataSettings

type References = Sequence[tuple[Id, str | None]]
"""The distinct images or classes of a results file: an id, and a name if the entries have one."""

_COCO_CATEGORY_IDS = sorted({*range(1, 91)} - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})


class ClassIds:
    """Finds the candidates of each reference under a scheme. A name takes precedence over an id.

    The schemes are the values of `prediction_classes`. `files` are the COCO files that have a listed image.
    """

    def __init__(self, source: Source, settings: DataSettings, files: Iterable[FileIds]) -> None:
        self._settings, numbering = settings, source.numbering
        class_lists = numbering.class_lists if numbering else ()
        self._is_yolo = bool(class_lists)
        self._has_image_ids = bool(numbering and any(len(file.image_ids) for file in numbering.files))
        classes = defaultdict(set)
        for class_id, name in chain(
            *(file.classes for file in files), *(names.items() for names in class_lists)
        ):
            classes[normalize_id(class_id)].add(name)
        self._classes: NamesById = dict(classes)

    def find_classes(self, references: References, scheme: str, classes: Collection[str]) -> list[set[str]]:
        """Return each reference's candidate labels. `classes` are those of the dataset's boxes."""
        rules = ClassRules(self._settings, [*classes])
        names_by_id = self._assign_class_ids(scheme, classes, rules)
        renamed_ids = self._settings.rename_classes.keys() - self.get_class_names([])
        is_single_class = len(classes) == len(references) == 1 and len(self._classes) <= 1

        def find_class(category: Id) -> set[str]:
            key = normalize_id(category)
            if self._is_yolo and scheme == "dataset" and key in renamed_ids:
                return {key}
            if names_by_id.get(key) or not key.lstrip("-").isdecimal():
                return names_by_id.get(key) or {key}
            if not names_by_id:  # the dataset's labels may themselves be numbers
                key = str(int(key) - (scheme == "from_1"))
                if rules.resolve_class(key) in classes or (self._is_yolo and not is_single_class):
                    return {key}
            return {*classes} if is_single_class and not self._has_image_ids else set()

        return [{name} if name else find_class(category) for category, name in references]

    def infer_class_scheme(
        self, images: Iterable[tuple[Id, str | None]], classes: References, *, is_text: bool
    ) -> str | None:
        """Return the scheme that the format and the range of ids imply, or None if two are possible."""
        keys = [normalize_id(category) for category, name in classes if not name]
        ids = {int(key) for key in keys if key.isdecimal() and key not in self._settings.rename_classes}
        if not self._is_yolo:
            return "from_0" if is_text and self._classes else "dataset"
        if is_text or not ids or 0 in ids or (self._classes and "0" not in self._classes):
            return "dataset"
        class_count = len(self._classes)
        if class_count == len(_COCO_CATEGORY_IDS) < max(ids) and ids <= {*_COCO_CATEGORY_IDS}:
            return "coco"
        # The versions of Ultralytics that write both `file_name` and its stem count classes from 1.
        if max(ids) == class_count or all(_has_stem_as_id(*image) for image in images):
            return "from_1"
        return None if class_count > 1 else "dataset"

    def get_class_names(self, references: References) -> set[str]:
        """Return every class name that `references` could resolve to."""
        return {name or normalize_id(category) for category, name in references}.union(
            *self._classes.values()
        )

    def _assign_class_ids(self, scheme: str, classes: Collection[str], rules: ClassRules) -> NamesById:
        if scheme == "dataset":
            return self._classes
        if scheme not in ("from_0", "from_1", "coco"):
            return {str(index): {name.strip()} for index, name in enumerate(scheme.split(",")) if name}
        ordered = [self._classes[key] for key in sorted(filter(str.isdecimal, self._classes), key=int)]
        if not self._is_yolo and (first := self._classes.get("0")):
            # Roboflow's category 0 is the parent of the others: it has no box, or repeats another's name.
            has_no_box = all(rules.resolve_class(name) not in {None, *classes} for name in first)
            ordered = ordered[1:] if has_no_box or first in ordered[1:] else ordered
        ids = _COCO_CATEGORY_IDS if scheme == "coco" else range(scheme == "from_1", len(ordered) + 1)
        return dict(zip(map(str, ids), ordered, strict=False))


def _has_stem_as_id(image_id: Id, name: str | None) -> bool:
    return bool(name and name.rpartition(".")[0].lstrip("0") == normalize_id(image_id).lstrip("0"))
