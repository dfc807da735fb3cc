"""Cross-layer equalization (Nagel et al., 2019), based on activation ranges.

A feature map has one quantization scale, so channels with a small range would lose their precision. The
convolutions that produce such a channel multiply it by a gain, and those that consume it divide by the gain.
"""

from collections.abc import Iterable

import numpy as np
from onnx import NodeProto

from boxscore.models.int8.calibration import ActivationStatistics
from boxscore.models.int8.graph import Graph, get_operands

_SCALE_EQUIVARIANT_OPERATORS = ("Add", "MaxPool", "Resize", "ReduceMean", "GlobalAveragePool")
_GAIN_EXPONENT = 0.75  # at 1, every channel would fill the calibrated range and be clipped on new images
_MIN_RANGE_FRACTION = 0.02


def equalize_channels(
    graph: Graph, layers: list[NodeProto], statistics: dict[str, ActivationStatistics]
) -> None:
    """Rescale the convolutions of `graph`, and their `statistics`, without changing its outputs."""
    equivariant_layers = [layer for layer in layers if layer.op_type in _SCALE_EQUIVARIANT_OPERATORS]
    adjustable_names = {layer.name for layer in equivariant_layers} | graph.convolutions.keys()
    producers, consumers = graph.index_producers(), graph.index_consumers()
    links = [[*get_operands(layer), *layer.output] for layer in equivariant_layers]
    for tensor_names in _find_connected_components([*links, *(layer.output for layer in layers)]):
        nodes = [node for name in tensor_names for node in (producers[name], *consumers[name])]
        channel_counts = {len(statistics[name].mean) for name in tensor_names}
        if len(channel_counts) > 1 or any(node.name not in adjustable_names for node in nodes):
            continue
        fractions = np.max([_compute_range_fractions(statistics[name]) for name in tensor_names], axis=0)
        gains = fractions.clip(min=_MIN_RANGE_FRACTION) ** -_GAIN_EXPONENT
        for name in sorted(tensor_names):
            statistics[name] = statistics[name].scale_channels(gains)
            if producer := graph.convolutions.get(producers[name].name):
                producer.weight, producer.bias = (
                    producer.weight * gains[:, None, None, None],
                    producer.bias * gains,
                )
            for consumer in filter(None, (graph.convolutions.get(node.name) for node in consumers[name])):
                consumer.weight = consumer.weight / consumer.expand_to_filters(gains)[:, :, None, None]


def _compute_range_fractions(statistics: ActivationStatistics) -> np.ndarray:
    """Return the fraction (channels,) of the feature map's range that component channel uses."""
    low, high = statistics.compute_range()
    return np.maximum(statistics.low / low, statistics.high / high)


def _find_connected_components(links: Iterable[Iterable[str]]) -> list[set[str]]:
    """Return the connected components of tensor names, where component of `links` connects its members."""
    components: list[set[str]] = []
    for link in map(set, links):
        linked = [component for component in components if component & link]
        components = [*(component for component in components if not component & link), link.union(*linked)]
    return components
