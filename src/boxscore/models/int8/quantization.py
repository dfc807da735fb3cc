"""Write layers in ONNX's QDQ format: between QuantizeLinear and DequantizeLinear, which a runtime fuses."""

import numpy as np
from onnx import NodeProto, helper

from boxscore.models.int8.calibration import ActivationStatistics
from boxscore.models.int8.graph import Convolution, Graph, get_operands
from boxscore.models.int8.rounding import compute_min_scales, round_weights

_MAX_BIAS = 2**30  # leaves half of an int32 for the products
_SCALE_PRESERVING_OPERATORS = ("MaxPool", "Resize")


def get_quantized_name(feature_map: str) -> str:
    return f"{feature_map}/uint8"


def quantize_layers(
    graph: Graph, layers: list[NodeProto], statistics: dict[str, ActivationStatistics]
) -> None:
    """Rewrite `graph` in place, with uint8 activations and per-filter int8 weights for `layers`."""
    for layer in layers:
        if layer.op_type in _SCALE_PRESERVING_OPERATORS:
            statistics[layer.output[0]] = statistics[layer.input[0]]
    writer, layer_names = _QdqWriter(graph, statistics), {layer.name for layer in layers}
    for node in graph.nodes:
        if node.name in layer_names:
            writer.add_int8_node(node)
        else:
            writer.add_float_node(node)
    graph.nodes = writer.nodes


class _QdqWriter:
    def __init__(self, graph: Graph, statistics: dict[str, ActivationStatistics]) -> None:
        self.nodes: list[NodeProto] = []
        self._graph, self._statistics, self._producers = graph, statistics, graph.index_producers()
        self._dequantized_names: dict[str, str] = {}

    def add_int8_node(self, node: NodeProto) -> None:
        if convolution := self._graph.convolutions.get(node.name):
            node.input[1:] = self._quantize_weights(convolution)
        node.input[: len(get_operands(node))] = [*map(self._add_qdq_nodes, get_operands(node))]
        self.nodes.append(node)
        self._add_qdq_nodes(node.output[0])

    def add_float_node(self, node: NodeProto) -> None:
        if convolution := self._graph.convolutions.get(node.name):
            weights = {"weight": convolution.weight, "bias": convolution.bias}
            node.input[1:] = [self._graph.add_constant(f"{node.name}/{key}", weights[key]) for key in weights]
        node.input[:] = [self._dequantized_names.get(name, name) for name in node.input]
        self.nodes.append(node)

    def _add_qdq_nodes(self, name: str) -> str:
        """Quantize and dequantize the tensor `name`, at most once, and return the dequantized name."""
        if name not in self._dequantized_names:
            scale, zero_point = self._compute_scale_and_zero_point(name)
            parameter_names = self._add_quantization_parameters(name, scale, zero_point)
            if get_quantized_name(name) not in self._producers:
                self.nodes.append(
                    helper.make_node("QuantizeLinear", [name, *parameter_names], [get_quantized_name(name)])
                )
            self._dequantized_names[name] = self._add_dequantize_node(
                get_quantized_name(name), parameter_names
            )
        return self._dequantized_names[name]

    def _quantize_weights(self, convolution: Convolution) -> list[str]:
        name, input_name = convolution.node.name, convolution.node.input[0]
        input_scale, _ = self._compute_scale_and_zero_point(input_name)
        scales = np.maximum(
            compute_min_scales(convolution),
            np.abs(convolution.bias) / input_scale / _MAX_BIAS,
        ).clip(min=1e-12)
        weight, bias = round_weights(convolution, scales, self._statistics[input_name])
        quantized_bias = (bias / (scales * input_scale)).round().astype(np.int32)
        return [
            self._add_per_filter_constant(f"{name}/weight", weight, scales),
            self._add_per_filter_constant(f"{name}/bias", quantized_bias, scales * input_scale),
        ]

    def _add_per_filter_constant(self, name: str, quantized: np.ndarray, scales: np.ndarray) -> str:
        parameter_names = self._add_quantization_parameters(
            name, scales, np.zeros(len(quantized), quantized.dtype)
        )
        return self._add_dequantize_node(self._graph.add_constant(name, quantized), parameter_names)

    def _compute_scale_and_zero_point(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        low, high = self._statistics[name].compute_range()
        scale = (high - low) / 255
        return np.array(scale, np.float32), np.array(round(-low / scale), np.uint8)

    def _add_quantization_parameters(self, name: str, scale: np.ndarray, zero_point: np.ndarray) -> list[str]:
        return [
            self._graph.add_constant(f"{name}/scale", scale),
            self._graph.add_constant(f"{name}/zero_point", zero_point),
        ]

    def _add_dequantize_node(self, name: str, parameter_names: list[str]) -> str:
        self.nodes.append(
            helper.make_node("DequantizeLinear", [name, *parameter_names], [f"{name}/float"], axis=0)
        )
        return f"{name}/float"
