"""Detect results that contradict their assumed conventions, by comparing a sample with the ground truth.

The comparison can only reject the results or warn. It never selects the conventions.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np
import pyarrow as pa

from boxscore.artifacts.schemas import Problem
from boxscore.datasets.classes import ClassRules
from boxscore.datasets.result_ids import ClassIds
from boxscore.errors import InputError
from boxscore.evaluation.agreement import compute_agreement, estimate_frame_size, select_top_detections
from boxscore.evaluation.columns import GroundTruth, Predictions, Vocabulary, take_or_default
from boxscore.workflows.external.conventions import Conventions, format_flag
from boxscore.workflows.external.dataset import EvaluationDataset
from boxscore.workflows.external.image_ids import ImageMatches
from boxscore.workflows.external.reading import ExternalModel

_SAMPLE_IMAGE_COUNT = 128
_MIN_AGREEMENT_RATIO = 1.5
_MIN_AGREEMENT_FRACTION = 0.1
"""An alternative must exceed the assumed conventions by that ratio, and by this fraction of the sample."""
_NEGLIGIBLE_FRACTION = 0.05
_MIN_EVIDENCE_COUNT = 10
_CAUSES = {
    "image_ids=stem": "its image ids look like file names",
    "image_ids=coco": "its image ids look like the ids of the COCO file",
    "classes=dataset": "its class ids look like the dataset's own ids",
    "classes=from_0": "its class ids seem to count the classes from 0, so they may be off by one",
    "classes=from_1": "its class ids seem to count the classes from 1, so they may be off by one",
    "box_format=xywh": "its boxes look like a top-left corner and a size",
    "box_format=xyxy": "its boxes look like two corners",
    "box_format=cxcywh": "its boxes look like a centre and a size",
}


class _Sample:
    """The top detections of evenly spaced images of a results file, under one scheme of image ids."""

    def __init__(self, model: ExternalModel, matches: ImageMatches, dataset: EvaluationDataset) -> None:
        image_indices, self.vocabulary = np.where(matches.is_unique, matches.first_index, -1), Vocabulary()
        indices = np.unique(image_indices[take_or_default(dataset.object_counts, image_indices, 0) > 0])
        self.referenced_count = len(indices)
        indices = indices[:: len(indices) // _SAMPLE_IMAGE_COUNT + 1]
        images, self.sizes_wh = dataset.rows.take_rows(indices, ["objects"]), dataset.sizes_wh[indices]
        self.objects = GroundTruth.from_arrow(images["objects"], self.vocabulary).drop_ignored()
        is_sampled = np.isin(image_indices, indices)
        entries = Predictions.concat_parts(
            [Predictions.create_empty(), *(chunk[is_sampled[chunk.image]] for chunk in model.results.entries)]
        )
        entries = replace(entries, image=np.searchsorted(indices, image_indices[entries.image]))
        self.entries = select_top_detections(entries, self.objects, len(images))

    def interpret_entries(self, conventions: Conventions, classes: list[str | None]) -> Predictions:
        labels = self.vocabulary.encode_names(pa.array(classes, pa.string()))
        boxes = conventions.convert_boxes(self.entries.box, self.sizes_wh[self.entries.image])
        return replace(self.entries, label=labels[self.entries.label], box=boxes)


def diagnose_conventions(
    model: ExternalModel,
    assumed: Conventions,
    image_matches: dict[str, ImageMatches],
    class_ids: ClassIds,
    dataset: EvaluationDataset,
    rules: ClassRules,
) -> Iterator[Problem]:
    """Raise `InputError` if the results contradict `assumed`. Yield a problem instead if flags decide."""
    uri = model.results.uri
    samples = {scheme: _Sample(model, matches, dataset) for scheme, matches in image_matches.items()}
    names_by_scheme = {
        scheme: [
            name and rules.resolve_class(name)
            for name in _select_unique(class_ids.find_classes(model.results.classes, scheme, dataset.classes))
        ]
        for scheme in (assumed.classes, "dataset", "from_0", "from_1")
    }

    def measure_agreement(conventions: Conventions, *, by_class: bool = True) -> float:
        sample = samples[conventions.image_ids]
        predictions = sample.interpret_entries(conventions, names_by_scheme[conventions.classes])
        return compute_agreement(predictions, sample.objects, by_class=by_class) / max(len(predictions), 1)

    agreement, sample = measure_agreement(assumed), samples[assumed.image_ids]
    required = max(_MIN_AGREEMENT_RATIO * agreement, agreement + _MIN_AGREEMENT_FRACTION)
    if required > 1 or not len(model.results.entries):
        return
    # The other scheme of image ids is no alternative if it matches only a few images by coincidence.
    samples = {
        key: other for key, other in samples.items() if 2 * other.referenced_count >= sample.referenced_count
    }
    agreements = {
        item: measure_agreement(item) for item in _iter_alternatives(assumed, samples, names_by_scheme)
    }
    if (best := max(agreements.values(), default=0)) >= required:
        plausible = [item for item, value in agreements.items() if value >= max(0.9 * best, required)]
        changes = min((_find_changes(assumed, item) for item in plausible), key=len)
        detail = _describe_changes(model.name, assumed, changes)
        if not changes.keys() & model.flags.keys():
            raise InputError(f"{uri} does not fit the labels: {detail}.")
        yield Problem(uri, "unmatched_results", "kept", detail)
        return

    predictions = sample.interpret_entries(assumed, names_by_scheme[assumed.classes])
    centres = (predictions.box[:, :2] + predictions.box[:, 2:]) / 2
    outside_count = (centres > sample.sizes_wh[predictions.image]).any(axis=1).sum()
    box_agreement = measure_agreement(assumed, by_class=False)
    if box_agreement >= _MIN_AGREEMENT_FRACTION and agreement < box_agreement / 2:
        has_ids = not all(name for _, name in model.results.classes)
        is_certain = has_ids and agreement < _NEGLIGIBLE_FRACTION * box_agreement
        flag, value = "classes", "FIRST,SECOND,..."
        cause = "its boxes match objects, but mostly of other classes. Map names with --rename-classes"
    elif agreement < _NEGLIGIBLE_FRACTION:
        is_certain, flag, value = 2 * outside_count > len(predictions), "box_units", "WIDTHxHEIGHT"
        cause = (
            f"almost none of {len(predictions):,} sampled detections matches an object, and "
            f"{outside_count:,} are outside their image. Check the image ids, class ids, column order and "
            "any letterbox padding"
        )
    else:
        return
    detail = f"{cause}, or set {format_flag(flag, model.name, value)}"
    if is_certain and len(predictions) >= _MIN_EVIDENCE_COUNT and flag not in model.flags:
        confirmation = format_flag(flag, model.name, getattr(assumed, flag))
        raise InputError(
            f"{uri} does not fit the labels: {detail}. To evaluate it as it is, set {confirmation}."
        )
    yield Problem(uri, "unmatched_results", "kept", detail)


def _iter_alternatives(
    assumed: Conventions, samples: dict[str, _Sample], names_by_scheme: dict[str, list[str | None]]
) -> Iterator[Conventions]:
    for image_ids, classes, box_format in product(samples, names_by_scheme, ("xywh", "xyxy", "cxcywh")):
        conventions, sample = Conventions(image_ids, classes, box_format, "pixels"), samples[image_ids]
        if len(sample.entries):
            predictions = sample.interpret_entries(conventions, names_by_scheme[classes])
            width, height = estimate_frame_size(predictions, sample.objects, sample.sizes_wh).clip(min=1)
            for units in dict.fromkeys(
                [assumed.box_units, "pixels", "fractions", f"{width:.0f}x{height:.0f}"]
            ):
                yield conventions._replace(box_units=units)


def _find_changes(assumed: Conventions, other: Conventions) -> dict[str, str]:
    return {name: value for name, value in other._asdict().items() if value != getattr(assumed, name)}


def _describe_changes(model_name: str, assumed: Conventions, changes: dict[str, str]) -> str:
    causes = [
        _CAUSES.get(f"{name}={value}", f"its coordinates seem to have another scale ({value})")
        for name, value in changes.items()
    ]
    suggestion = " ".join(format_flag(name, model_name, value) for name, value in changes.items())
    confirmation = " ".join(format_flag(name, model_name, getattr(assumed, name)) for name in changes)
    return f"{', and '.join(causes)}. If so, set {suggestion}; otherwise {confirmation}"


def _select_unique(candidates: list[set[str]]) -> list[str | None]:
    return [next(iter(names)) if len(names) == 1 else None for names in candidates]
