"""Predict from a graph's structure on which CPUs int8 is faster than float32.

int8 saves time on each multiply-accumulate (MAC) of a convolution. It costs time on each value that is
converted to or from float32, for an operator without an int8 kernel, such as HardSwish, SiLU or GELU.
"""

import math

from onnx import NodeProto

from boxscore.models.int8.calibration import ActivationStatistics
from boxscore.models.int8.graph import Graph, get_operands

# On x86 without VNNI, int8 breaks even near 180. Dot-product instructions about double the gain per MAC.
_MIN_MACS_PER_CONVERSION = {"vnni": 150, "dotprod": 150, "avx2": 300}


def list_faster_cpu_features(
    graph: Graph, layers: list[NodeProto], statistics: dict[str, ActivationStatistics]
) -> list[str]:
    """Return the CPU features with which `graph` is faster if its `layers` are quantized."""
    ratio = _compute_macs_per_conversion(graph, layers, statistics)
    return [feature for feature, minimum in _MIN_MACS_PER_CONVERSION.items() if ratio >= minimum]


def _compute_macs_per_conversion(
    graph: Graph, layers: list[NodeProto], statistics: dict[str, ActivationStatistics]
) -> float:
    layer_names, consumers = {layer.name for layer in layers}, graph.index_consumers()
    outputs = {layer.output[0] for layer in layers}
    converted = {name for layer in layers for name in get_operands(layer)} - outputs
    converted |= {name for name in outputs if any(node.name not in layer_names for node in consumers[name])}
    value_count = sum(len(statistics[name].mean) * math.prod(statistics[name].size_hw) for name in converted)
    mac_count = sum(
        graph.convolutions[layer.name].weight.size * math.prod(statistics[layer.output[0]].size_hw)
        for layer in layers
        if layer.op_type == "Conv"
    )
    return mac_count / value_count
