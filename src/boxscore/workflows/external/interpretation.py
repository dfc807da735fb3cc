"""Decide once per results file what its ids and coordinates mean, and resolve them against the dataset."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice

import numpy as np

from boxscore.artifacts.schemas import Problem
from boxscore.datasets.classes import ClassRules
from boxscore.datasets.result_ids import ClassIds
from boxscore.errors import InputError
from boxscore.evaluation.columns import Predictions, take_or_default
from boxscore.settings.results import EvaluateSettings
from boxscore.workflows.external.conventions import Conventions, format_flag
from boxscore.workflows.external.dataset import EvaluationDataset
from boxscore.workflows.external.diagnosis import diagnose_conventions
from boxscore.workflows.external.image_ids import ImageIds, ImageMatches
from boxscore.workflows.external.reading import ExternalModel

_MAX_FRACTION = 1.01
_SAMPLE_BOX_COUNT = 1000


@dataclass(frozen=True)
class ResolvedResults:
    model: ExternalModel
    conventions: Conventions
    image_indices: np.ndarray
    """The index in the listing for each of `model.results.images`, or -1 if it is not listed."""
    classes: list[str | None]
    """The class name for each of `model.results.classes`, or None if it is dropped or unknown."""
    problems: list[Problem]

    def iter_entries(self, dataset: EvaluationDataset) -> Iterator[Predictions]:
        """Yield the entries in chunks, with `image` from `image_indices`, and `box` as xywh in pixels."""
        for entries in self.model.results.entries:
            image, boxes = self.image_indices[entries.image], entries.box
            if (self.conventions.box_format, self.conventions.box_units) != ("xywh", "pixels"):
                boxes = self.conventions.convert_boxes(boxes, take_or_default(dataset.sizes_wh, image, 1))
                boxes[:, 2:] -= boxes[:, :2]
            yield replace(entries, image=image, box=boxes)


def resolve_results(
    model: ExternalModel,
    image_ids: ImageIds,
    class_ids: ClassIds,
    dataset: EvaluationDataset,
    settings: EvaluateSettings,
) -> ResolvedResults:
    """Raise `InputError` if the results do not fit the dataset, unless one of the model's flags decides."""
    matches, rules = image_ids.match_references(model.results), ClassRules(settings, [*dataset.classes])
    conventions = _infer_conventions(model, image_ids.infer_scheme(matches), class_ids)
    _validate_images(model, conventions.image_ids, matches[conventions.image_ids], dataset, settings)
    mismatches = [*diagnose_conventions(model, conventions, matches, class_ids, dataset, rules)]
    candidates = class_ids.find_classes(model.results.classes, conventions.classes, dataset.classes)
    labels = _resolve_labels(model, candidates, settings)
    classes = [label and rules.resolve_class(label) for label in labels]
    resolved = ResolvedResults(model, conventions, matches[conventions.image_ids].first_index, classes, [])
    return replace(resolved, problems=[*_iter_problems(resolved, labels, dataset), *mismatches])


def _infer_conventions(model: ExternalModel, image_scheme: str, class_ids: ClassIds) -> Conventions:
    """Return the model's flags, completed from its format and value ranges without the ground truth boxes."""
    results, flags = model.results, model.flags
    image_ids = flags.get("image_ids") or ("stem" if model.is_text else image_scheme)
    classes = flags.get("classes") or class_ids.infer_class_scheme(
        chain.from_iterable(results.iter_image_references()), results.classes, is_text=model.is_text
    )
    if classes is None:
        raise InputError(
            f"The class ids in {results.uri} can start at 0, as in YOLOv5 and older Ultralytics versions, "
            f"or at 1, as in newer ones. Set {format_flag('classes', model.name, 'from_0')} or "
            f"{format_flag('classes', model.name, 'from_1')}."
        )
    step = len(results.entries) // _SAMPLE_BOX_COUNT + 1
    boxes = np.concatenate([np.zeros((0, 4)), *(chunk.box[::step].copy() for chunk in results.entries)])
    maxima = boxes.max(axis=1)[boxes.any(axis=1)]  # some detectors pad their output with zeros
    units = "fractions" if len(maxima) and np.median(maxima) <= _MAX_FRACTION else "pixels"
    return Conventions(
        image_ids, classes, flags.get("box_format", model.default_box_format), flags.get("box_units", units)
    )


def _validate_images(
    model: ExternalModel,
    scheme: str,
    matches: ImageMatches,
    dataset: EvaluationDataset,
    settings: EvaluateSettings,
) -> None:
    """Raise `InputError` for the first reference that is ambiguous, or unknown and not to be skipped."""
    is_invalid = matches.first_index != matches.last_index
    if not (settings.include or "image_ids" in model.flags):
        is_invalid |= ~matches.is_known
    if not is_invalid.any():
        return
    uri, index = model.results.uri, int(is_invalid.argmax())
    image_id, name = next(islice(chain.from_iterable(model.results.iter_image_references()), index, None))
    if not matches.is_known[index]:
        raise InputError(
            f"{uri} refers to image {name or image_id!r}, which is not in {settings.data}. Specify the "
            "COCO file that defines its ids with --annotations, or skip unknown images with "
            f"{format_flag('image_ids', model.name, scheme)}."
        )
    first, last = map(dataset.get_image_name, (matches.first_index[index], matches.last_index[index]))
    raise InputError(
        f"The image_id {image_id!r} in {uri} is ambiguous: it matches {first} and {last}. "
        "Select the images with --include, or the COCO file that defines its ids with --annotations."
    )


def _resolve_labels(
    model: ExternalModel, candidates_by_class: list[set[str]], settings: EvaluateSettings
) -> list[str | None]:
    """Return the label of each class of the results, before the class rules apply."""
    uri = model.results.uri
    remedy = f"List the model's classes from id 0 as {format_flag('classes', model.name, 'FIRST,SECOND,...')}"
    for (category, _), candidates in zip(model.results.classes, candidates_by_class, strict=True):
        if len(candidates) > 1:
            first, second, *_ = sorted(candidates)
            raise InputError(
                f"The category_id {category!r} in {uri} is ambiguous: it matches {first} and {second}. "
                f"{remedy}, or specify the file that defines its ids with --annotations."
            )
        if not candidates and "classes" not in model.flags:
            raise InputError(
                f"{uri} refers to category_id {category!r}, which is not in {settings.data}. {remedy}. "
                "If the dataset has numbered classes, set that flag to `dataset` (the same ids), `from_0` "
                "or `from_1` to skip the detections of unknown ids."
            )
    return [next(iter(candidates), None) for candidates in candidates_by_class]


def _iter_problems(
    resolved: ResolvedResults, labels: list[str | None], dataset: EvaluationDataset
) -> Iterator[Problem]:
    model, classes, uri = resolved.model, dataset.classes, resolved.model.results.uri
    counts, missing_count, inverted_count = np.zeros(len(labels), int), 0, 0
    for entries in resolved.iter_entries(dataset):
        counts += np.bincount(entries.label, minlength=len(labels))
        missing_count += int((entries.image < 0).sum())
        inverted_count += int((entries.box[:, 2:] < 0).any(axis=1).sum())
    if missing_count:
        yield Problem(uri, "no_image", "skipped", f"{missing_count:,} detections refer to missing images")

    if unknown := [index for index, label in enumerate(labels) if label is None]:
        examples = ", ".join(str(model.results.classes[index][0]) for index in unknown[:5])
        detail = f"{counts[unknown].sum():,} detections have class ids that the dataset lacks ({examples})"
        yield Problem(uri, "unknown_class", "skipped", detail)
    if absent := [index for index, name in enumerate(resolved.classes) if name and name not in classes]:
        examples = ", ".join(repr(resolved.classes[index]) for index in absent[:5])
        detail = f"{counts[absent].sum():,} detections have classes that no labelled box has ({examples})"
        yield Problem(uri, "unknown_class", "kept", detail)

    if inverted_count:
        detail = f"{inverted_count:,} detections have a negative width or height, which counts as 0"
        yield Problem(uri, "negative_size", "repaired", detail)
    if not model.has_scores:
        detail = (
            "its rows have no confidence, so all score 1, which distorts mAP (in Ultralytics, set save_conf)"
        )
        yield Problem(uri, "no_scores", "repaired", detail)
