"""Measure the accuracy and the CPU latency of an ONNX graph on labelled images."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pyarrow as pa

from boxscore.core.boxes import Detections, concat_detections
from boxscore.core.transforms import ImageBatch, InputTransform
from boxscore.errors import NonRetryableError
from boxscore.evaluation.validation import ValidationMetrics, compute_validation_metrics
from boxscore.inference.detection import predict_detections
from boxscore.inference.engines import Engine

_MAX_DISTANCE_PIXELS = 0.01


class LabelledBatch(Protocol):
    """N images after `InputTransform.resize_image`, their original sizes (N, 2) and their object lists."""

    @property
    def pixels(self) -> ImageBatch: ...
    @property
    def sizes_wh(self) -> np.ndarray: ...
    @property
    def objects(self) -> pa.Array: ...


@dataclass(frozen=True)
class ValidationSet:
    """`batches` can be iterated repeatedly. A pass ends with the batch that reaches `max_input_count`."""

    batches: Iterable[LabelledBatch]
    transform: InputTransform
    classes: Sequence[str]
    max_input_count: int = 2000


@dataclass(frozen=True)
class GraphValidation:
    """One graph's results on a `ValidationSet`."""

    detections: Detections
    objects: pa.Array
    metrics: ValidationMetrics
    input_count: int
    latency_ms: float
    """The time for all model inputs of an image."""


class _TimedEngine(Engine):
    """Records the thread's CPU time for each input, which excludes the time of other processes."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.latencies_ms: list[float] = []

    def __call__(self, pixels: np.ndarray, max_detections: int | None = None) -> Detections:
        detections = []
        for image in pixels:
            start_time = time.thread_time()
            detections.append(self._engine(image[None], max_detections))
            self.latencies_ms.append((time.thread_time() - start_time) * 1000)
        return concat_detections(detections)


def validate_graph(engine: Engine, validation_set: ValidationSet) -> GraphValidation:
    """Run `engine`, which must use only the calling thread, on `validation_set`."""
    timed_engine, batch_detections, batch_objects = _TimedEngine(engine), [], []
    for batch in validation_set.batches:
        result = predict_detections(timed_engine, validation_set.transform, batch.pixels, batch.sizes_wh)
        batch_detections.append(result.detections)
        batch_objects.append(batch.objects)
        if len(timed_engine.latencies_ms) >= validation_set.max_input_count:
            break
    detections, objects = concat_detections(batch_detections), pa.concat_arrays(batch_objects)
    metrics = compute_validation_metrics(objects, detections, validation_set.classes)
    # The median is 0 where the CPU clock has a resolution of 10 ms.
    input_ms = np.median(timed_engine.latencies_ms) or np.mean(timed_engine.latencies_ms) or 1e-3
    input_count = len(timed_engine.latencies_ms)
    latency_ms = float(input_ms * input_count / len(objects))
    return GraphValidation(detections, objects, metrics, input_count, latency_ms)


def check_graph_matches_torch(engine: Engine, inputs: np.ndarray, torch_boxes: np.ndarray) -> float:
    """Return the pixels from `engine`'s top boxes for `inputs` to `torch_boxes` (N, K, 4). Raise if many."""
    # Compare with the nearest box, because rounding can reorder equal scores. Take the low median,
    # because it can also select the other of two equal cells.
    differences = abs(torch_boxes - engine(inputs).boxes[:, :1])
    distance = float(np.quantile(differences.max(2).min(1), 0.5, method="lower"))
    if not distance <= _MAX_DISTANCE_PIXELS:
        raise NonRetryableError(
            f"the ONNX graph's boxes are {distance:.2g} pixels from torch's, and the limit is "
            f"{_MAX_DISTANCE_PIXELS}. Use a different backbone."
        )
    return distance
