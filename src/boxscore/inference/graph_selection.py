"""Select the graphs that a model stores: float32, and int8 if it is accurate. Timing affects neither."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

import numpy as np

from boxscore.artifacts.model_cards import INT8_GRAPH_FILE, EngineConfig, GraphVariant
from boxscore.core.boxes import Detections, concat_detections
from boxscore.core.thresholds import Thresholds
from boxscore.evaluation.columns import GroundTruth, Predictions, Vocabulary
from boxscore.evaluation.perturbation import estimate_accuracy_loss, measure_agreement
from boxscore.inference.cpu_features import detect_cpu_features
from boxscore.inference.graph_validation import GraphValidation, ValidationSet, validate_graph
from boxscore.inference.onnx_engine import OnnxEngine
from boxscore.models.int8 import QuantizedGraph, quantize_model

CALIBRATION_INPUT_COUNT = 32
_AGREEMENT_INPUT_COUNT = 256

_MIN_AGREEMENT = 0.98
_MAX_SCORE_ERROR = 0.02
_MAX_METRIC_LOSS = 0.002

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SelectedGraphs:
    """The graph `files` by name, and the fields of the model card that describe them."""

    files: dict[str, bytes]
    engine: EngineConfig
    thresholds: Thresholds
    latency_ms: float
    """Of the graph that this machine's CPU runs."""


@dataclass(frozen=True)
class Int8Model:
    graph: QuantizedGraph
    checks: dict[str, float]
    latency_ms: float

    @property
    def is_accurate(self) -> bool:
        return (
            self.checks["int8_agreement"] >= _MIN_AGREEMENT
            and self.checks["int8_score_error"] <= _MAX_SCORE_ERROR
            and max(self.checks["int8_iou_loss"], self.checks["int8_map_loss"]) < _MAX_METRIC_LOSS
        )


def select_graphs(
    graph: bytes, engine: EngineConfig, reference: GraphValidation, int8: Int8Model | None
) -> SelectedGraphs:
    """Return the float32 `graph`, which `engine` names and `reference` measures, and `int8` if accurate."""
    files, latencies_ms, variants = {engine.file: graph}, {engine.file: reference.latency_ms}, []
    if int8 and int8.is_accurate:
        files[INT8_GRAPH_FILE], latencies_ms[INT8_GRAPH_FILE] = int8.graph.data, int8.latency_ms
        if features := int8.graph.cpu_features:
            variants.append(GraphVariant(file=INT8_GRAPH_FILE, precision="int8", cpu_features=features))
    checks = engine.checks | (int8.checks if int8 else {})
    engine = engine.model_copy(update={"checks": checks, "variants": variants})
    latency_ms = latencies_ms[engine.select_graph(detect_cpu_features()).file]
    return SelectedGraphs(files, engine, reference.metrics.thresholds, latency_ms)


def build_int8_model(
    name: str,
    graph: bytes,
    reference: GraphValidation,
    validation_set: ValidationSet,
    unlabelled_inputs: Iterable[np.ndarray],
) -> Int8Model | None:
    """Quantize and check the float32 `graph`, whose results on `validation_set` are `reference`.

    The first `unlabelled_inputs`, each uint8 (H, W, 3), are the calibration set. The rest supplement a small
    `validation_set`. If quantization fails, log the error under the model's `name` and return None.
    """
    inputs = iter(unlabelled_inputs)
    calibration_inputs = np.stack([*islice(inputs, CALIBRATION_INPUT_COUNT)])
    try:
        quantized = quantize_model(graph, calibration_inputs)
        engine = OnnxEngine(quantized.data)
        engine(calibration_inputs[:1])
    except Exception:  # such as an unsupported operator, which must not discard a trained model
        _logger.exception("%s: int8 quantization failed, so the model is stored in float32.", name)
        return None
    validation, reference_engine = validate_graph(engine, validation_set), OnnxEngine(graph)
    extra_inputs = islice(inputs, max(_AGREEMENT_INPUT_COUNT - validation.input_count, 0))
    extra_pairs = [(reference_engine(pixels[None]), engine(pixels[None])) for pixels in extra_inputs]
    checks = compute_checks(reference, validation, validation_set, extra_pairs)
    return Int8Model(quantized, checks, validation.latency_ms)


def compute_checks(
    reference: GraphValidation,
    quantized: GraphValidation,
    validation_set: ValidationSet,
    unlabelled_pairs: Iterable[tuple[Detections, Detections]] = (),
) -> dict[str, float]:
    """Compare `quantized` with `reference`. `unlabelled_pairs` are both graphs' results on further inputs."""
    thresholds = reference.metrics.thresholds.to_array(validation_set.classes)
    expected, actual = (
        Predictions.from_detections(concat_detections(batches))
        for batches in zip((reference.detections, quantized.detections), *unlabelled_pairs, strict=True)
    )
    agreement, image_count = measure_agreement(expected, actual, thresholds), len(reference.objects)
    loss = estimate_accuracy_loss(
        expected[expected.image < image_count],
        actual[actual.image < image_count],
        GroundTruth.from_arrow(reference.objects, Vocabulary(validation_set.classes)),
        image_count,
        thresholds,
        agreement,
    )
    return {
        "int8_agreement": agreement.iou,
        "int8_score_error": agreement.score_error,
        "int8_iou_loss": loss.mean_iou,
        "int8_map_loss": loss.map,
    }
