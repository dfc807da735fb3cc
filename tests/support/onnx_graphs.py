"""Tiny ONNX graphs with the signatures and metadata of other tools' exports."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

WIDTH, HEIGHT = 64, 32
RGB_INPUT = {"images": (np.float32, [1, 3, HEIGHT, WIDTH])}
ULTRALYTICS_METADATA = {
    "author": "Ultralytics",
    "license": "AGPL-3.0 License (https://ultralytics.com/license)",
    "task": "detect",
    "stride": 8,
    "imgsz": [HEIGHT, WIDTH],
    "names": {0: "cat", 1: "dog"},
}


def build_value_info(name, dtype, shape):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def build_constant_graph(outputs, inputs=RGB_INPUT, metadata=None, opset=17):
    """Return a model whose `outputs` are fixed arrays. A list becomes float32."""
    outputs = {
        name: np.float32(value) if isinstance(value, list) else value for name, value in outputs.items()
    }
    graph = helper.make_graph(
        [helper.make_node("Identity", [f"{name}_values"], [name]) for name in outputs],
        "constant",
        [build_value_info(name, *description) for name, description in inputs.items()],
        [build_value_info(name, values.dtype, values.shape) for name, values in outputs.items()],
        [numpy_helper.from_array(values, f"{name}_values") for name, values in outputs.items()],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", opset)])
    helper.set_model_props(model, {key: str(value) for key, value in (metadata or {}).items()})
    return model


def build_ultralytics_graph(
    rows, *, transposed=True, dtype=np.float32, inputs=RGB_INPUT, opset=17, **metadata
):
    """Return an export with one of `rows` for each box."""
    output = np.array(rows, dtype)
    outputs = {"output0": (output.T if transposed else output)[None]}
    return build_constant_graph(outputs, inputs, ULTRALYTICS_METADATA | metadata, opset)


def save_graph(model, path):
    """Write `model`, or its text form, without resolving its external data."""
    model = onnx.parser.parse_model(model) if isinstance(model, str) else model
    path.write_bytes(model.SerializeToString())
    return path


def write_manual_graphs(directory):
    """Write the files that docs/importing.md names."""
    save_graph(build_ultralytics_graph([[32, 16, 16, 8, 0.9, 0]]), directory / "yolo11n.onnx")
    save_graph(build_constant_graph({"output0": [[[32, 16, 16, 8, 0.9, 1, 0]]]}), directory / "yolov5s.onnx")
