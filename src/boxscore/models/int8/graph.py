"""An ONNX graph, indexed for rewriting."""

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import NodeProto, helper, numpy_helper

_PRODUCER_NAME = "boxscore"  # int8 graphs without a producer_name have weights that can saturate
_MERGING_OPERATORS = ("Add", "Sub", "Mul", "Div", "MatMul", "Concat", "Max", "Min", "Where")
_QUANTIZABLE_OPERATORS = ("Conv", "Add", "Mul", "MaxPool", "Resize", "ReduceMean", "GlobalAveragePool")


@dataclass
class Convolution:
    """A Conv node with a working copy of its weights, which `quantize_layers` writes to the graph."""

    node: NodeProto
    weight: np.ndarray  # (filters, channels per group, rows, columns)
    bias: np.ndarray

    @property
    def is_depthwise(self) -> bool:
        group_count = next((attribute.i for attribute in self.node.attribute if attribute.name == "group"), 1)
        return group_count > 1 and self.weight.shape[:2] == (group_count, 1)

    def expand_to_filters(self, channel_values: np.ndarray) -> np.ndarray:
        """Expand `channel_values` (input channels,) to shape (filters, channels per group)."""
        by_group = channel_values.reshape(-1, self.weight.shape[1])
        return np.repeat(by_group, len(self.weight) // len(by_group), axis=0)


class Graph:
    """A mutable list of `nodes` in topological order, with `constants` and `convolutions` by name."""

    def __init__(self, serialized_graph: bytes) -> None:
        self._model = onnx.load_from_string(serialized_graph)
        self.nodes, self.input_name = list(self._model.graph.node), self._model.graph.input[0].name
        self.constants = {
            tensor.name: numpy_helper.to_array(tensor) for tensor in self._model.graph.initializer
        }
        self.convolutions = {
            node.name: self._read_convolution(node) for node in self.nodes if node.op_type == "Conv"
        }

    def _read_convolution(self, node: NodeProto) -> Convolution:
        weight, *bias = (self.constants[name] for name in node.input[1:])
        return Convolution(node, weight, bias[0] if bias else np.zeros(len(weight), np.float32))

    def index_producers(self) -> dict[str, NodeProto]:
        return {name: node for node in self.nodes for name in node.output}

    def index_consumers(self) -> dict[str, list[NodeProto]]:
        consumers = defaultdict(list)
        for node in self.nodes:
            for name in node.input:
                consumers[name].append(node)
        return consumers

    def add_constant(self, name: str, values: ArrayLike) -> str:
        self.constants[name] = np.asarray(values)
        return name

    def list_feature_maps(self) -> set[str]:
        """Return the names of the inputs and outputs of the quantizable layers."""
        names = {
            name
            for node, last_node in self._find_quantizable_layers()
            for name in (*get_operands(node), last_node.output[0])
        }
        return names - self.constants.keys()

    def prepare_layers(self, calibrated: Container[str]) -> list[NodeProto]:
        """Return the quantizable layers whose tensors are all `calibrated`, and remove their activations.

        Clipping to the quantization range replaces each ReLU or ReLU6.
        """
        layers = []
        for node, last_node in self._find_quantizable_layers():
            if all(name in calibrated for name in (*get_operands(node), last_node.output[0])):
                layers.append(node)
                if last_node is not node:
                    node.output[0] = last_node.output.pop()
        return layers

    def _find_quantizable_layers(self) -> list[tuple[NodeProto, NodeProto]]:
        """Return each quantizable layer with its last node: its activation, or else the layer itself."""
        consumers, hidden_tensors, layers = self.index_consumers(), self.find_hidden_tensors(), []
        for node in self.nodes:
            if node.op_type in _QUANTIZABLE_OPERATORS and node.output[0] in hidden_tensors:
                next_nodes = consumers[node.output[0]]
                is_activated = [next_node.op_type for next_node in next_nodes] in (["Relu"], ["Clip"])
                last_node = next_nodes[0] if is_activated and node.op_type in ("Conv", "Add") else node
                layers.append((node, last_node))
        return layers

    def find_hidden_tensors(self) -> set[str]:
        """Return the tensors that follow a convolution and precede another convolution or a linear layer.

        That excludes the input normalization, the prediction layers and the box decoding.
        """
        downstream: set[str] = set()
        for node in self.nodes:
            if node.op_type == "Conv" or downstream.intersection(_get_data_inputs(node)):
                downstream.update(node.output)
        upstream: set[str] = set()
        for node in reversed(self.nodes):
            if node.op_type in ("Conv", "Gemm") or upstream.intersection(node.output):
                upstream.update(_get_data_inputs(node))
        return downstream & upstream

    def serialize_model(self) -> bytes:
        """Serialize the graph without the nodes and constants that no output depends on."""
        graph, live_nodes = self._model.graph, []
        live_names = {output.name for output in graph.output}
        for node in reversed(self.nodes):
            if live_names.intersection(node.output):
                live_nodes.append(node)
                live_names.update(_list_all_inputs(node))
        constants = [
            numpy_helper.from_array(values, name)
            for name, values in self.constants.items()
            if name in live_names
        ]
        rewritten = helper.make_graph(live_nodes[::-1], graph.name, graph.input, graph.output, constants)
        model = helper.make_model(
            rewritten,
            ir_version=self._model.ir_version,
            opset_imports=self._model.opset_import,
            producer_name=_PRODUCER_NAME,
        )
        return model.SerializeToString()


def get_operands(node: NodeProto) -> list[str]:
    """Return the activation inputs of `node`, without its weights and parameters."""
    return node.input[: 2 if node.op_type in ("Add", "Mul") else 1]


def _get_data_inputs(node: NodeProto) -> list[str]:
    """Return the inputs whose values reach `node`'s output, without weights, shapes, indices and regions."""
    return node.input[:] if node.op_type in _MERGING_OPERATORS else node.input[:1]


def _list_all_inputs(node: NodeProto) -> list[str]:
    """Return the inputs of `node` and of all nodes in its subgraphs."""
    subgraph_nodes = (inner for attribute in node.attribute for inner in attribute.g.node)
    return [*node.input, *(name for inner in subgraph_nodes for name in _list_all_inputs(inner))]
