"""The operators that convert `images` to the inputs that a graph expects."""

import numpy as np
from onnx import TensorProto, helper

from boxscore.models.imported.builder import GraphBuilder
from boxscore.models.imported.spec import GraphSpec, ImageInput, get_shape, list_inputs


def add_preprocessing(builder: GraphBuilder, spec: GraphSpec, image_input: ImageInput) -> str:
    """Replace the graph's inputs with `images` (1, H, W, 3). Return the name of its float32 size (W, H)."""
    graph, (width, height) = builder.graph, spec.size_wh
    original_inputs, original_node_count = list_inputs(graph), len(graph.node)
    size_wh = builder.Cast(builder.Gather(builder.Shape("images"), [2, 1]), to=TensorProto.FLOAT)
    for value in original_inputs:
        if value.name == image_input.name:
            tensor = _normalize_pixels(builder, spec, image_input)
        else:
            tensor = builder.Reshape(size_wh, [1, 2] if len(get_shape(value)) == 2 else [2])
        graph.node.append(
            helper.make_node("Cast", [tensor], [value.name], to=value.type.tensor_type.elem_type)
        )

    nodes = [*graph.node[original_node_count:], *graph.node[:original_node_count]]
    del graph.node[:], graph.input[:]
    graph.node.extend(nodes)
    element_type = TensorProto.FLOAT if spec.interpolation == "torch" else TensorProto.UINT8
    shape: list[int | str] = [1, "height", "width", 3] if spec.pad_multiple else [1, height, width, 3]
    graph.input.append(helper.make_tensor_value_info("images", element_type, shape))
    return size_wh


def _normalize_pixels(builder: GraphBuilder, spec: GraphSpec, image_input: ImageInput) -> str:
    pixels, channel_axis, channel_shape = "images", 3, (1, 1, 3)
    if image_input.is_channels_first:
        pixels, channel_axis, channel_shape = builder.Transpose(pixels, perm=[0, 3, 1, 2]), 1, (3, 1, 1)
    if spec.channel_order == "bgr":
        pixels = builder.Gather(pixels, [2, 1, 0], axis=channel_axis)
    pixels = builder.Cast(pixels, to=TensorProto.FLOAT)
    if spec.pixel_range == "0-1":
        pixels = builder.Div(pixels, 255.0)
    if spec.mean != (0, 0, 0):
        pixels = builder.Sub(pixels, np.array(spec.mean, np.float32).reshape(channel_shape))
    if spec.std != (1, 1, 1):
        pixels = builder.Div(pixels, np.array(spec.std, np.float32).reshape(channel_shape))
    return pixels if image_input.has_batch_axis else builder.Squeeze(pixels, [0])
