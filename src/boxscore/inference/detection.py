"""The path from pixels to image-space detections, for validation, int8 checks, `predict` and `score`."""

from typing import NamedTuple

import numpy as np

from boxscore.core.boxes import MIN_STORED_SCORE, Detections, concat_detections
from boxscore.core.transforms import ImageBatch, InputTransform
from boxscore.inference.engines import Engine
from boxscore.models.spec import MAX_DETECTIONS

NON_FINITE_MESSAGE = "returned NaN or infinity. Check its weights, or retrain it with train --overwrite."

MIN_CROWDED_COUNT = 50  # half of the smallest default slot count; excludes heads that return one box
_SLOT_GROWTH_FACTOR = 4


class InferenceResult(NamedTuple):
    detections: Detections
    """In image pixels. An image with a non-finite output has none."""
    is_finite: np.ndarray  # (N,)
    is_truncated: np.ndarray  # (N,); the model may have discarded detections at or above the threshold


def predict_detections(
    engine: Engine,
    transform: InputTransform,
    pixels: ImageBatch,
    sizes_wh: np.ndarray,
    threshold: float | None = None,
    is_decoded: np.ndarray | None = None,
) -> InferenceResult:
    """Run `engine` on `pixels`, which `transform` produced from images of `sizes_wh` (N, 2).

    With a `threshold`, crowded model inputs run again with more output slots, so that every detection at or
    above it is returned. Images outside the mask `is_decoded` (N,) are placeholders, and get no detections.
    """
    image_count = len(sizes_wh)
    is_decoded = np.ones(image_count, bool) if is_decoded is None else is_decoded
    image_indices = np.repeat(np.arange(image_count), transform.count_model_inputs(sizes_wh))  # of each input
    is_truncated, batches, input_count, slot_count = np.zeros(image_count, bool), [], 0, 0
    for model_inputs in transform.iter_model_inputs(pixels, sizes_wh):
        detections = engine(model_inputs)
        slot_count = detections.scores.shape[1]
        batch_image_indices = image_indices[input_count : (input_count := input_count + len(model_inputs))]
        if threshold is not None:
            is_crowded = _is_crowded(detections.scores, threshold) & is_decoded[batch_image_indices]
            for index in np.flatnonzero(is_crowded).tolist():
                complete = _rerun_with_more_slots(
                    engine, model_inputs[index : index + 1], slot_count, threshold
                )
                is_truncated[batch_image_indices[index]] |= _is_truncated(complete.scores, threshold)
                detections = _replace_row(detections, index, _limit_slots(complete, slot_count, threshold))
        batches.append(detections)

    # Checked before merging, because suppressing duplicates could discard a NaN.
    boxes, scores, labels = concat_detections(batches)
    is_finite = np.ones(image_count, bool)
    is_finite[image_indices[~(np.isfinite(scores).all(1) & np.isfinite(boxes).all((1, 2)))]] = False
    scores = np.where((is_finite & is_decoded)[image_indices, None], scores, 0)
    detections = transform.merge_detections(Detections(boxes, scores, labels), sizes_wh)
    return InferenceResult(
        _limit_slots(detections, slot_count, threshold), is_finite | ~is_decoded, is_truncated
    )


def describe_truncation(scores: np.ndarray, threshold: float) -> str:
    """Return the message for a truncated image with `scores` (K,), to follow the model's name."""
    return (
        f"reached its output limit with {(scores >= threshold).sum()} detections at threshold={threshold:g}, "
        "so the count is a lower bound. Raise the threshold, split the image, or use a model with more slots."
    )


def _is_crowded(scores: np.ndarray, threshold: float) -> np.ndarray:
    """Return whether each input's detections fill over half of the slots of `scores` (N, K).

    Suppressed duplicates also occupy slots, so the output can be exhausted before all K are filled.
    """
    return (scores >= threshold).sum(1) > max(scores.shape[1] / 2, MIN_CROWDED_COUNT)


def _is_truncated(scores: np.ndarray, threshold: float) -> bool:
    """Return whether one input's `scores` (1, K) are crowded and end before they fall below `threshold`."""
    return (
        _is_crowded(scores, threshold).item()
        and not ((scores >= MIN_STORED_SCORE) & (scores < threshold)).any()
    )


def _rerun_with_more_slots(
    engine: Engine, pixels: np.ndarray, slot_count: int, threshold: float
) -> Detections:
    """Raise the slot count for one input until it suffices or `engine` cannot return more."""
    while True:
        slot_count = min(slot_count * _SLOT_GROWTH_FACTOR, MAX_DETECTIONS)
        detections = engine(pixels, slot_count)
        is_at_limit = detections.scores.shape[1] < slot_count or slot_count == MAX_DETECTIONS
        if is_at_limit or not _is_truncated(detections.scores, threshold):
            return detections


def _replace_row(batch: Detections, index: int, row: Detections) -> Detections:
    """Store one model input's detections, `row`, at `index`, and widen `batch` if it has too few slots."""
    batch = batch.pad_slots(row.scores.shape[1])
    for target, values in zip(batch, row.pad_slots(batch.scores.shape[1]), strict=True):
        target[index] = values[0]
    return batch


def _limit_slots(detections: Detections, slot_count: int, threshold: float | None) -> Detections:
    """Keep each row's detections at or above `threshold`, and `slot_count` more, as an uncrowded row has."""
    kept_counts = slot_count + (detections.scores >= (np.inf if threshold is None else threshold)).sum(1)
    boxes, scores, labels = (array[:, : kept_counts.max()] for array in detections)
    return Detections(boxes, np.where(np.arange(scores.shape[1]) < kept_counts[:, None], scores, 0), labels)
