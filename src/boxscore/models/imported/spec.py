"""The description of a graph's input and outputs, from its exporter's conventions and the user's flags."""

from collections.abc import Iterable, Mapping
from dataclasses import MISSING, dataclass, fields
from typing import Any, Literal

import onnx

from boxscore.core.exact_resize import Alignment, ExactResize, Interpolation

_MAX_LISTED_TENSORS = 12


class UnsupportedGraphError(Exception):
    """The graph does not fit its description. The message follows the file's name, and gives the fix."""


@dataclass(frozen=True, kw_only=True)
class GraphSpec:
    """`ImportSettings` documents the fields that are flags. `model.json` stores them in `network`."""

    exporter: str | None = None
    class_names: Mapping[int, str]
    """By the graph's class id. Detections with any other id are discarded."""
    class_id_counts: tuple[int, ...] = ()
    """The numbers of class ids that are consistent with `--classes`. Empty for names from the metadata."""
    size_wh: tuple[int, int]
    fit: Literal["stretch", "letterbox"]
    align: Alignment = "centre"
    pad_value: int = 114
    pad_multiple: int | None = None
    interpolation: Interpolation = "opencv"
    channel_order: Literal["rgb", "bgr"] = "rgb"
    pixel_range: Literal["0-1", "0-255"]
    mean: tuple[float, float, float] = (0, 0, 0)
    std: tuple[float, float, float] = (1, 1, 1)
    size_input: str | None = None
    boxes: str
    scores: str
    labels: str | None = None
    objectness: str | None = None
    transposed: bool = False
    box_format: Literal["xyxy", "xywh", "cxcywh"]
    box_units: Literal["pixels", "fractions"]
    activation: Literal["none", "sigmoid", "softmax"] = "none"
    nms_iou: float | None = None

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> "GraphSpec":
        """Select the fields from `values`. Raise with the flags of the missing ones."""
        flag_names = {"class_names": "classes", "size_wh": "size"}
        if missing := [
            item.name for item in fields(cls) if item.default is MISSING and item.name not in values
        ]:
            flags = ", ".join(f"--{flag_names.get(name, name).replace('_', '-')}" for name in missing)
            origin = (
                f"an export of {values['exporter']}" if "exporter" in values else "not a recognized export"
            )
            raise UnsupportedGraphError(f"it is {origin}, and its description is incomplete. Add {flags}.")
        return cls(**{item.name: values[item.name] for item in fields(cls) if item.name in values})

    def build_transform(self) -> ExactResize:
        return ExactResize(
            *self.size_wh,
            self.fit,
            interpolation=self.interpolation,
            align=self.align,
            pad_value=self.pad_value,
            pad_multiple=self.pad_multiple,
        )


@dataclass(frozen=True)
class ImageInput:
    """The graph's input for the pixels. A dynamic side is None."""

    name: str
    element_type: int
    has_batch_axis: bool
    is_channels_first: bool
    size_wh: tuple[int | None, int | None]

    @classmethod
    def from_graph(cls, graph: onnx.GraphProto, size_input: str | None) -> "ImageInput":
        inputs = {value.name: value for value in list_inputs(graph)}
        if size_input and not inputs.pop(size_input, None):
            raise UnsupportedGraphError(f"it has no input {size_input!r}. Correct --size-input.")
        if len(inputs) != 1:
            raise UnsupportedGraphError(
                "it must have one input for the image, and at most one more, which --size-input names."
            )
        [value] = inputs.values()
        shape = get_shape(value)
        if len(shape) not in (3, 4) or 3 not in (shape[-3], shape[-1]):
            raise UnsupportedGraphError(
                "its input must be a 3-channel image, of shape (1, 3, H, W) or (1, H, W, 3). "
                "Export a model for RGB images."
            )
        if shape[:-3] not in ([], [1], [None]):
            raise UnsupportedGraphError(
                f"its batch size is fixed at {shape[0]}. Export it with a batch size of 1, or a dynamic one."
            )
        height, width = shape[-2:] if shape[-3] == 3 else shape[-3:-1]
        return cls(
            value.name, value.type.tensor_type.elem_type, len(shape) == 4, shape[-3] == 3, (width, height)
        )


def list_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Return the inputs of `graph` that need a value. Older exporters also list the weights as inputs."""
    initializer_names = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in initializer_names]


def get_shape(value: onnx.ValueInfoProto) -> list[int | None]:
    return [axis.dim_value if axis.dim_value > 0 else None for axis in value.type.tensor_type.shape.dim]


def describe_signature(graph: onnx.GraphProto) -> str:
    """Return one line for each input and output of `graph`."""

    def iter_lines(kind: str, values: list[onnx.ValueInfoProto]) -> Iterable[str]:
        type_names = {number: name.lower() for name, number in onnx.TensorProto.DataType.items()}
        for value in values[:_MAX_LISTED_TENSORS]:
            shape = ", ".join(str(length or "?") for length in get_shape(value))
            yield f"  {kind} {value.name!r}: {type_names.get(value.type.tensor_type.elem_type)} ({shape})"
        if len(values) > _MAX_LISTED_TENSORS:
            yield f"  and {len(values) - _MAX_LISTED_TENSORS:,} more {kind}s"

    return "\n".join([*iter_lines("input", list_inputs(graph)), *iter_lines("output", [*graph.output])])
