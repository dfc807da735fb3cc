"""Sources that were labelled for some classes only, as --labelled-classes declares.

Their images get a crowd that covers the whole image for each other class. COCO's metrics, here and in other
tools, ignore the detections of that class on it, and training does not treat it as background.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.schemas import Problem
from boxscore.core.arrow import with_column
from boxscore.core.boxes import CORNERS
from boxscore.core.images import ImageMetadata, compute_content_hash
from boxscore.core.spill import SpilledTable
from boxscore.datasets.annotations.reader import AnnotationReader
from boxscore.datasets.annotations.shapes import Object, create_object
from boxscore.datasets.classes import ClassRules, normalize_class_name
from boxscore.datasets.paths import convert_glob_to_regex
from boxscore.errors import InputError
from boxscore.settings.data import DataSettings
from boxscore.storage import Directory


@dataclass(frozen=True)
class PartialAnnotationReader:
    """Appends a whole-image crowd for each of an entry's `unlabelled_classes`."""

    reader: AnnotationReader

    def read(
        self, entry: dict[str, Any], metadata: ImageMetadata, seen_labels: set[str] | None = None
    ) -> tuple[list[Object] | None, list[Problem]]:
        objects, problems = self.reader.read(entry, metadata, seen_labels)
        if objects is None:
            return None, problems
        corners = 0.0, 0.0, float(metadata.width), float(metadata.height)
        fields = {"crowd": True, "area": corners[2] * corners[3]}
        crowds = [create_object(name, corners, ignore=True) | fields for name in entry["unlabelled_classes"]]
        return objects + crowds, problems


def add_unlabelled_classes(
    entries: SpilledTable, root: Directory, settings: DataSettings, classes: Collection[str]
) -> SpilledTable:
    """Add the column `unlabelled_classes`: those of `classes` that an entry's `SOURCE=CLASSES` omits."""
    names_by_key = {normalize_class_name(name): name for name in sorted(classes)}
    matchers = []
    class_lists: list[list[str]] = [[]]
    rules = ClassRules(settings, ())
    for declaration in settings.labelled_classes:
        selector, _, names = declaration.rpartition("=")
        keys = {normalize_class_name(rules.resolve_class(name) or name) for name in names.split(",")}
        matchers.append(_resolve_selector(entries, root, selector, declaration))
        class_lists.append([name for key, name in names_by_key.items() if key not in keys])
    suffixes = [
        f"/{compute_content_hash(repr(names).encode())[:8]}" if names else "" for names in class_lists
    ]

    def add_column(batch: pa.Table) -> pa.Table:
        indices = np.zeros(len(batch), int)
        for index, compute_mask in enumerate(matchers, 1):
            indices[compute_mask(batch).to_numpy()] = index
        versions = pc.binary_join_element_wise(batch["labels_version"], pa.array(suffixes).take(indices), "")
        batch = with_column(batch, "labels_version", versions)
        return batch.append_column(
            "unlabelled_classes", pa.array(class_lists, pa.list_(pa.string())).take(indices)
        )

    return SpilledTable(map(add_column, entries.iter_batches()))


def validate_declared_classes(declarations: list[str], classes: Collection[str]) -> None:
    """Raise `InputError` if one of `declarations` names a class that is not among `classes`."""
    keys = set(map(normalize_class_name, classes))
    for declaration in declarations:
        for name in declaration.rpartition("=")[2].split(","):
            if normalize_class_name(name) not in keys:
                raise InputError(
                    f"--labelled-classes {declaration} names {name!r}, but no box has that class. "
                    f"The classes are {', '.join(sorted(classes))}."
                )


def is_unlabelled_class(box: Object, width: int, height: int) -> bool:
    """Return whether `box` is a crowd that covers its `width` × `height` image."""
    return bool(box["crowd"]) and [box[corner] for corner in CORNERS] == [0, 0, width, height]


def compute_unlabelled_class_mask(rows: pa.Table) -> np.ndarray:
    """Return `is_unlabelled_class` for each of the flattened `objects` of the manifest `rows`."""
    objects, image_indices = pc.list_flatten(rows["objects"]), pc.list_parent_indices(rows["objects"])
    mask = pc.struct_field(objects, "crowd")
    limits = 0, 0, rows["width"].take(image_indices), rows["height"].take(image_indices)
    for corner, limit in zip(CORNERS, limits, strict=True):
        mask = pc.and_(mask, pc.equal(pc.struct_field(objects, corner), limit))
    return mask.fill_null(False).to_numpy()


def _resolve_selector(
    entries: SpilledTable, root: Directory, selector: str, declaration: str
) -> Callable[[pa.Table], pa.ChunkedArray]:
    """Return a function that masks the entries of `selector`: a format name, a glob pattern or a location."""
    if (column := f"{selector} labels") in entries.schema.names:
        return lambda batch: batch[column].is_valid()

    def match_glob(batch: pa.Table) -> pa.ChunkedArray:
        return pc.match_substring_regex(batch["image"], convert_glob_to_regex(selector))

    def match_location(batch: pa.Table) -> pa.ChunkedArray:
        return pc.starts_with(root.get_uris(batch["image"]), Directory(selector).get_uri(""))

    for compute_mask in (match_glob, match_location):
        if any(pc.any(compute_mask(batch)).as_py() for batch in entries.iter_batches(["image"])):
            return compute_mask
    example = next(entries.iter_batches(["image"]))[0][0]
    raise InputError(
        f"In --labelled-classes {declaration}, {selector!r} matches no image of {root}. Specify a dataset, a "
        f"directory or glob pattern that matches keys such as {example}, or a joined format."
    )
