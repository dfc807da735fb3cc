"""Rewrites of the stem, a graph's first convolution, whose RGB input is slow in int8 kernels."""

from dataclasses import replace

import numpy as np
from onnx import NodeProto, helper

from boxscore.models.int8.calibration import ActivationStatistics
from boxscore.models.int8.graph import Convolution, Graph
from boxscore.models.int8.quantization import get_quantized_name

_PIXELS_PER_GROUP = 4
_TO_NHWC, _TO_NCHW = [0, 2, 3, 1], [0, 3, 1, 2]


def fold_normalization(
    graph: Graph, stem: Convolution, statistics: dict[str, ActivationStatistics], images: np.ndarray
) -> None:
    """Fold the input normalization into `stem`, so that the uint8 pixels are not quantized a second time.

    Do nothing unless the statistics of `images` show that only a per-channel affine map precedes `stem`.
    """
    normalized = statistics[stem.node.input[0]]
    channels = images.transpose(3, 0, 1, 2).reshape(3, -1)
    if (*normalized.size_hw, len(normalized.mean)) != images.shape[1:] or not np.ptp(channels, axis=1).all():
        return
    gains = (normalized.high - normalized.low) / np.ptp(channels, axis=1)
    zero_points = channels.min(1) - normalized.low / gains
    if not np.allclose(normalized.mean / gains + zero_points, channels.mean(1), atol=0.01):
        return
    zero_point = float(zero_points.mean().round())  # the padding becomes this grey instead of the mean colour
    stem.weight = stem.weight * gains[:, None, None]
    stem.bias = stem.bias + stem.weight.sum((2, 3)) @ (zero_point - zero_points)
    pixels, limits = normalized.scale_channels(1 / gains), np.array([[0], [255]], np.float32) - zero_point
    statistics[graph.input_name] = replace(
        pixels, low=limits[0], high=limits[1], mean=pixels.mean + zero_points - zero_point
    )
    stem.node.input[0] = graph.input_name
    graph.nodes.insert(
        0,
        helper.make_node(
            "Transpose", [graph.input_name], [get_quantized_name(graph.input_name)], perm=_TO_NCHW
        ),
    )


def widen_stem(graph: Graph, stem: NodeProto, size_hw: tuple[int, ...]) -> None:
    """Rewrite the quantized `stem` to read four adjacent RGB pixels as 12 channels, with identical results.

    The fast kernels require a multiple of four input channels, and the others are several times slower. The
    regrouping needs no copy, and the widened filters compute two adjacent outputs at once. Do nothing unless
    `stem` has stride 2, an odd kernel size and "same" padding.
    """
    producers, (height, width) = graph.index_producers(), size_hw
    pixels, weight, bias = (producers[name] for name in stem.input)
    filters, channels, _, size = graph.constants[weight.input[0]].shape
    attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in stem.attribute}
    is_supported = (
        channels == 3 and attributes.get("strides") == [2, 2] and attributes.get("pads") == [size // 2] * 4
    )
    if not is_supported or size % 2 == 0 or height % 2 or width % _PIXELS_PER_GROUP:
        return

    graph.constants[weight.input[0]], left_padding, right_padding = _widen_filters(
        graph.constants[weight.input[0]]
    )
    for name in (*weight.input[1:], *bias.input):
        graph.constants[name] = np.tile(graph.constants[name], 2)
    del stem.attribute[:]
    stem.attribute.append(helper.make_attribute("strides", [2, 1]))
    stem.attribute.append(helper.make_attribute("pads", [size // 2, left_padding, size // 2, right_padding]))

    (features,) = graph.index_consumers()[stem.output[0]]
    input_name, output_name = pixels.input[0], features.output[0]
    pixels.input[0], features.output[0] = "stem/grouped", "stem/paired"
    grouped_hwc = [height, width // _PIXELS_PER_GROUP, 3 * _PIXELS_PER_GROUP]
    features_hwc = [height // 2, width // 2, filters]
    _insert_reshape(graph, graph.nodes.index(pixels), input_name, "stem/grouped", grouped_hwc)
    _insert_reshape(graph, graph.nodes.index(features) + 1, "stem/paired", output_name, features_hwc)


def _widen_filters(weight: np.ndarray) -> tuple[np.ndarray, int, int]:
    """Return `weight` as filters over pixel groups, and their left and right padding in groups."""
    filters, _, rows, size = weight.shape
    radius = size // 2
    left_padding, right_padding = -(-radius // _PIXELS_PER_GROUP), (2 + radius) // _PIXELS_PER_GROUP
    group_count = left_padding + 1 + right_padding
    widened = np.zeros((2, filters, 3, rows, group_count * _PIXELS_PER_GROUP), weight.dtype)
    for output in range(2):
        start = left_padding * _PIXELS_PER_GROUP + 2 * output - radius
        widened[output, ..., start : start + size] = weight
    by_group = widened.reshape(2 * filters, 3, rows, group_count, _PIXELS_PER_GROUP).transpose(0, 4, 1, 2, 3)
    return by_group.reshape(2 * filters, -1, rows, group_count), left_padding, right_padding


def _insert_reshape(graph: Graph, index: int, source: str, target: str, shape_hwc: list[int]) -> None:
    """Insert a channels-last reshape at `index`. The runtime uses that layout, so the transposes cancel."""
    shape = graph.add_constant(f"{target}/shape", [-1, *shape_hwc])
    graph.nodes[index:index] = [
        helper.make_node("Transpose", [source], [f"{source}/nhwc"], perm=_TO_NHWC),
        helper.make_node("Reshape", [f"{source}/nhwc", shape], [f"{target}/nhwc"]),
        helper.make_node("Transpose", [f"{target}/nhwc"], [target], perm=_TO_NCHW),
    ]
