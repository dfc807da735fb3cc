"""Append operators to an ONNX graph with function calls."""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

MIN_OPSET = 13
"""The added operators have the same signature in all opsets from this one, except `ReduceMax`."""
_AXES_INPUT_OPSET = 18


def get_opset(model: onnx.ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)


class GraphBuilder:
    """`builder.Add(x, y)` appends an `Add` node to the graph, and returns the name of its output."""

    def __init__(self, model: onnx.ModelProto, prefix: str = "boxscore") -> None:
        self.graph, self._opset = model.graph, get_opset(model)
        self._names = (f"{prefix}/{index}" for index in count())

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        return partial(self.add_node, operator)

    def add_node(self, operator: str, *inputs: Any, output_count: int = 1, **attributes: Any) -> Any:
        """Return the output's name, or a list of several. An input is a tensor's name or a constant."""
        names = [value if isinstance(value, str) else self.add_constant(value) for value in inputs]
        outputs = [next(self._names) for _ in range(output_count)]
        self.graph.node.append(helper.make_node(operator, names, outputs, f"{outputs[0]}/node", **attributes))
        return outputs if output_count > 1 else outputs[0]

    def add_constant(self, value: Any, name: str | None = None) -> str:
        """Add `value` as an initializer. Floats become float32, and integers are int64."""
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.graph.initializer.append(numpy_helper.from_array(array, name := name or next(self._names)))
        return name

    def reduce_max(self, tensor: str, axis: int) -> str:
        if self._opset < _AXES_INPUT_OPSET:
            return self.ReduceMax(tensor, axes=[axis], keepdims=0)
        return self.ReduceMax(tensor, [axis], keepdims=0)

    def add_output(
        self, tensor: str, name: str, element_type: int, shape: list[int | str] | None = None
    ) -> None:
        self.graph.node.append(helper.make_node("Identity", [tensor], [name], f"{name}/node"))
        self.graph.output.append(helper.make_tensor_value_info(name, element_type, shape))
