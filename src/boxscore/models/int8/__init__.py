"""Static int8 quantization of an ONNX graph. The prediction layers and the box decoding stay in float32.

This package exists because ONNX Runtime's `quantize_static` is less accurate. An int8 graph is stored only if
it passes the accuracy checks in `inference/graph_selection.py`, so a model that fails them loses the whole
int8 speedup. `quantize_static` lacks four steps:

- `equalization`: cross-layer equalization, for channels whose ranges differ widely, as in MobileNets.
- `rounding`: error-compensated weight rounding with bias correction.
- `rounding`: a limit on pairs of weights, which prevents saturation on x86 without VNNI and keeps nearly 8
  bits. The `reduce_range` option of `quantize_static` keeps 7.
- `stem`: a first convolution that reads the uint8 pixels directly, in a layout that the fast kernels support.

`benchmarks/optimizations.py quantizer` compares the accuracy and speed of the two on the same layers.
"""

from typing import NamedTuple

import numpy as np

from boxscore.models.int8.calibration import collect_activation_statistics
from boxscore.models.int8.equalization import equalize_channels
from boxscore.models.int8.graph import Graph
from boxscore.models.int8.quantization import quantize_layers
from boxscore.models.int8.speed import list_faster_cpu_features
from boxscore.models.int8.stem import fold_normalization, widen_stem


class QuantizedGraph(NamedTuple):
    data: bytes
    cpu_features: list[str]
    """The graph is faster than float32 on a CPU with one of these. The list can be empty."""


def quantize_model(serialized_graph: bytes, images: np.ndarray) -> QuantizedGraph:
    """Quantize the float32 ONNX `serialized_graph`, calibrated on uint8 `images` (N, H, W, 3)."""
    graph = Graph(serialized_graph)
    statistics = collect_activation_statistics(serialized_graph, graph.list_feature_maps(), images)
    layers = graph.prepare_layers(statistics)
    cpu_features = list_faster_cpu_features(graph, layers, statistics)
    stem = next(graph.convolutions[layer.name] for layer in layers if layer.op_type == "Conv")
    fold_normalization(graph, stem, statistics, images)
    equalize_channels(graph, layers, statistics)
    size_hw = statistics[stem.node.input[0]].size_hw
    quantize_layers(graph, layers, statistics)
    widen_stem(graph, stem.node, size_hw)
    return QuantizedGraph(graph.serialize_model(), cpu_features)
