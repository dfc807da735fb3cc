import io
import logging
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

from boxscore.artifacts.model_cards import EngineConfig
from boxscore.inference import graph_selection, onnx_engine
from boxscore.models import int8
from boxscore.models.export import INPUT, export_onnx
from boxscore.models.int8.calibration import ActivationStatistics
from boxscore.models.int8.graph import Convolution
from boxscore.models.int8.rounding import round_weights
from boxscore.models.network import Network
from boxscore.models.presets import resolve_preset
from boxscore.models.spec import NetworkSpec
from boxscore.models.weights import fetch_hub_weights

EDGE_LOGITS = "edge_logits"
RELEASED_MODEL = Path(__file__).parents[1] / "released/0.2.0/run/models/tiny"
_PATCHES = np.random.default_rng(0).integers(256, size=(40, 8, 12, 3), dtype=np.uint8)
IMAGES = np.stack([Image.fromarray(patches).resize((128, 96)) for patches in _PATCHES])
CALIBRATION_IMAGES, HELD_OUT_IMAGES = IMAGES[:32], IMAGES[32:]


@cache
def export_float_graph(name):
    """Export a pretrained backbone, which has realistic channel ranges, with the edge logits as an output."""
    torch.manual_seed(0)
    backbone = resolve_preset(name, {}).backbone
    network = Network(
        NetworkSpec(backbone, None, "dense", 3, 128, 96, 16, 100), fetch_hub_weights(name, backbone).data
    )
    model = onnx.load_from_string(export_onnx(network.eval()))
    (layer,) = (node for node in model.graph.node if "network.head.measure.weight" in node.input)
    model.graph.node.append(onnx.helper.make_node("Identity", layer.output, [EDGE_LOGITS]))
    model.graph.output.append(onnx.ValueInfoProto(name=EDGE_LOGITS))
    return model.SerializeToString()


@cache
def quantize_graph(name):
    return int8.quantize_model(export_float_graph(name), CALIBRATION_IMAGES).data


def compute_edge_logits(graph):
    """Return the edge logits under ONNX Runtime's default options."""
    return onnxruntime.InferenceSession(graph).run([EDGE_LOGITS], {INPUT: HELD_OUT_IMAGES})[0]


@pytest.mark.integration
@pytest.mark.parametrize("name", ["mobilenetv2", "resnet18"])
def test_int8_stays_close_to_float32_on_held_out_images(name):
    expected, actual = (
        compute_edge_logits(export_float_graph(name)),
        compute_edge_logits(quantize_graph(name)),
    )
    assert (actual - expected).std() < 0.11 * (expected - expected.mean((0, 2, 3), keepdims=True)).std()


@pytest.mark.integration
@pytest.mark.parametrize("name", ["mobilenetv2", "resnet18"])
def test_no_pair_of_products_can_saturate_int16_and_depthwise_weights_keep_8_bits(name):
    graph = onnx.load_from_string(quantize_graph(name)).graph
    tensors = map(onnx.numpy_helper.to_array, graph.initializer)
    weights = [tensor.astype(int) for tensor in tensors if tensor.dtype == np.int8 and tensor.ndim == 4]
    assert len(weights) > 20
    for weight in weights:
        if weight.shape[1] == 1:
            assert np.abs(weight).max() == 127
        else:
            assert 255 * np.abs(weight[:, ::2] + weight[:, 1::2]).max() <= np.iinfo(np.int16).max


@pytest.mark.integration
@pytest.mark.parametrize("name", ["mobilenetv2", "resnet18"])
def test_the_default_kernels_give_the_result_of_the_kernels_that_cannot_saturate(name):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    (expected,) = onnxruntime.InferenceSession(quantize_graph(name), options).run(
        [EDGE_LOGITS], {INPUT: HELD_OUT_IMAGES}
    )
    np.testing.assert_array_equal(compute_edge_logits(quantize_graph(name)), expected)


@pytest.mark.integration
def test_only_released_int8_graphs_need_the_slow_exact_kernels(monkeypatch):
    monkeypatch.setattr(onnx_engine, "detect_cpu_features", frozenset)

    def get_precision_option(graph):
        options = onnx_engine.OnnxEngine(graph)._session.get_session_options()
        return options.get_session_config_entry("session.x64quantprecision")

    assert get_precision_option((RELEASED_MODEL / "model.int8.onnx").read_bytes()) == "1"
    with pytest.raises(RuntimeError, match="x64quantprecision"):
        get_precision_option(quantize_graph("resnet18"))


@pytest.mark.parametrize(
    ("failed_check", "cpu_features", "is_stored", "is_selected"),
    [
        ({}, ["vnni"], True, True),
        ({}, [], True, False),
        ({"int8_agreement": 0.979}, ["vnni"], False, False),
        ({"int8_score_error": 0.021}, ["vnni"], False, False),
        ({"int8_iou_loss": 0.002}, ["vnni"], False, False),
        ({"int8_map_loss": 0.002}, ["vnni"], False, False),
    ],
)
def test_only_accuracy_decides_whether_int8_is_stored(failed_check, cpu_features, is_stored, is_selected):
    checks = {"int8_agreement": 0.99, "int8_score_error": 0.01, "int8_iou_loss": 0, "int8_map_loss": 0}
    graph = int8.QuantizedGraph(b"int8", cpu_features)
    slower_model = graph_selection.Int8Model(graph, checks | failed_check, latency_ms=9)
    reference = SimpleNamespace(latency_ms=1, metrics=SimpleNamespace(thresholds=None))
    selected = graph_selection.select_graphs(b"float32", EngineConfig(), reference, slower_model)
    assert ("model.int8.onnx" in selected.files) == is_stored
    assert (selected.engine.select_graph(frozenset(["avx2", "vnni"])).precision == "int8") == is_selected
    assert selected.engine.select_graph(frozenset(["avx2"])).file == "model.onnx"


def test_a_quantization_failure_is_logged(monkeypatch):
    log = io.StringIO()
    monkeypatch.setattr(logging.getLogger(graph_selection.__name__), "handlers", [logging.StreamHandler(log)])
    assert graph_selection.build_int8_model("tiny", b"not a graph", None, None, CALIBRATION_IMAGES) is None
    assert "tiny: int8 quantization failed" in log.getvalue() and "DecodeError" in log.getvalue()


@pytest.mark.integration
@pytest.mark.parametrize("name", ["mobilenetv2", "resnet18"])
def test_only_the_prediction_layers_stay_float32_and_the_widened_stem_changes_no_result(
    name, monkeypatch, tmp_path
):
    widened_graph, options = (
        int8.quantize_model(export_float_graph(name), CALIBRATION_IMAGES[:4]).data,
        onnxruntime.SessionOptions(),
    )
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(widened_graph, options)
    fused = onnx.load(tmp_path / "fused.onnx").graph
    assert sum(node.op_type in ("Conv", "FusedConv") for node in fused.node) == 2
    assert any(tensor.dims[1:2] == [12] for tensor in fused.initializer)
    monkeypatch.setattr(int8, "widen_stem", lambda *arguments: None)
    np.testing.assert_array_equal(
        compute_edge_logits(widened_graph),
        compute_edge_logits(int8.quantize_model(export_float_graph(name), CALIBRATION_IMAGES[:4]).data),
    )


def test_rounding_errors_cancel_where_inputs_are_correlated():
    rng = np.random.default_rng(0)
    inputs = (rng.normal(size=(100, 10)) @ rng.normal(size=(10, 500)) + 3).astype(np.float32)
    weight, mean = rng.uniform(-50, 50, (16, 100)).astype(np.float32), inputs.mean(1)
    statistics = ActivationStatistics(inputs.min(1), inputs.max(1), mean, inputs - mean[:, None], (1, 500))
    layer = Convolution(onnx.NodeProto(op_type="Conv"), weight[:, :, None, None], np.zeros(16, np.float32))
    quantized, bias = round_weights(layer, np.ones(16, np.float32), statistics)
    error = (quantized[:, :, 0, 0] - weight) @ inputs + bias[:, None]
    assert np.abs(error).mean() < 0.4 * np.abs((weight.round() - weight) @ statistics.deviations).mean()
