"""Recognize the exports of Ultralytics, RF-DETR and D-FINE, and state the conventions of each tool."""

import ast
import re
from typing import Annotated, Any

import onnx
from onnx import numpy_helper
from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from boxscore.models.imported.spec import UnsupportedGraphError, get_shape, list_inputs

Conventions = dict[str, Any]
"""Fields of `GraphSpec`, and the tool's `threshold` and `licence`."""

_MAX_LITERAL_LENGTH = 1_000_000
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_ULTRALYTICS_HEADS = ("Detect", "v10Detect", "WorldDetect", "YOLOEDetect")


def _parse_literal(text: str) -> Any:
    """Parse the `repr` of plain Python data. A name, a call or an operator is an error."""
    try:
        return ast.literal_eval(text[:_MAX_LITERAL_LENGTH])
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        raise ValueError("it is not a literal") from None


_LITERAL = BeforeValidator(_parse_literal)
_ClassId = Annotated[int, Field(ge=0, lt=100_000)]
_Side = Annotated[int, Field(ge=1, le=4096)]


class _UltralyticsMetadata(BaseModel, coerce_numbers_to_str=True):
    task: str
    head: str = "Detect"
    description: str = ""
    license: str | None = None
    stride: _Side
    imgsz: Annotated[tuple[_Side, _Side], _LITERAL]
    names: Annotated[dict[_ClassId, str], _LITERAL]
    args: Annotated[dict[str, Any], _LITERAL] = {}
    end2end: bool = False


class _RfDetrMetadata(BaseModel):
    task: str = "detect"
    means: tuple[float, float, float] = _IMAGENET_MEAN
    stds: tuple[float, float, float] = _IMAGENET_STD
    resize_antialias: bool = False
    class_id_to_name: dict[_ClassId, str] = {}


def recognize_export(model: onnx.ModelProto) -> Conventions:
    """Return the conventions of the tool that exported `model`, or nothing if it is unknown."""
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    input_names = [value.name for value in list_inputs(model.graph)]
    output_names = [value.name for value in model.graph.output]
    try:
        if metadata.get("author") == "Ultralytics":
            return _describe_ultralytics(_UltralyticsMetadata.model_validate(metadata), model.graph)
        if "rfdetr_inference" in metadata or _has_rf_detr_signature(input_names, model.graph):
            text = metadata.get("rfdetr_inference", "{}")
            return _describe_rf_detr(_RfDetrMetadata.model_validate_json(text), output_names)
    except ValidationError as error:
        detail = error.errors()[0]
        key = ".".join(map(str, detail["loc"]))[:100]
        raise UnsupportedGraphError(
            f"its metadata {key!r} is invalid ({detail['msg']}). Export it again."
        ) from None
    if input_names == ["images", "orig_target_sizes"] and output_names == ["labels", "boxes", "scores"]:
        return _describe_d_fine()
    return {}


def _describe_ultralytics(metadata: _UltralyticsMetadata, graph: onnx.GraphProto) -> Conventions:
    _require_detection_task("Ultralytics", metadata.task)
    # Older releases have no key `head`. Their RT-DETR has 6 columns if it has two classes.
    head = "RTDETRDecoder" if re.match(r"(?i)Ultralytics rt-?detr", metadata.description) else metadata.head
    if head not in _ULTRALYTICS_HEADS:
        raise UnsupportedGraphError(
            f"its Ultralytics head {head[:50]!r} is not supported. Export a YOLO detector."
        )
    output, shape = graph.output[0].name, get_shape(graph.output[0])
    is_dynamic = None in get_shape(graph.input[0])[-2:] if graph.input else False
    conventions = {
        "exporter": "Ultralytics",
        "licence": metadata.license and metadata.license.partition(" License")[0],
        "threshold": 0.25,
        "class_names": metadata.names,
        "size_wh": metadata.imgsz[::-1],
        "fit": "letterbox",
        "pad_multiple": metadata.stride if is_dynamic else None,
        "pixel_range": "0-1",
        "boxes": f"{output}[0:4]",
        "box_units": "pixels",
    }
    # Releases without the keys `end2end` and `args` show the layout only in the output's shape.
    if metadata.end2end or metadata.args.get("nms") or shape[-1:] == [6]:
        return conventions | {"scores": f"{output}[4]", "labels": f"{output}[5]", "box_format": "xyxy"}
    return conventions | {
        "scores": f"{output}[4:]",
        "transposed": True,
        "box_format": "cxcywh",
        "nms_iou": 0.5,
    }


def _has_rf_detr_signature(input_names: list[str], graph: onnx.GraphProto) -> bool:
    """MMDetection's exports have the same names, but five columns in `dets` and one label per box."""
    outputs = {value.name: get_shape(value) for value in graph.output}
    return input_names == ["input"] and [*outputs][:2] == ["dets", "labels"] and len(outputs["labels"]) == 3


def _describe_rf_detr(metadata: _RfDetrMetadata, output_names: list[str]) -> Conventions:
    _require_detection_task("RF-DETR", output_names[2] if len(output_names) > 2 else metadata.task)
    class_names = {"class_names": metadata.class_id_to_name} if metadata.class_id_to_name else {}
    return class_names | {
        "exporter": "RF-DETR",
        "threshold": 0.5,
        "fit": "stretch",
        "interpolation": "pillow" if metadata.resize_antialias else "torch",
        "pixel_range": "0-1",
        "mean": metadata.means,
        "std": metadata.stds,
        "boxes": "dets",
        "scores": "labels",
        "activation": "sigmoid",
        "box_format": "cxcywh",
        "box_units": "fractions",
    }


def _describe_d_fine() -> Conventions:
    """D-FINE is trained and validated on stretched images, although its ONNX example letterboxes them."""
    return {
        "exporter": "D-FINE",
        "threshold": 0.4,
        "fit": "stretch",
        "interpolation": "pillow",
        "pixel_range": "0-1",
        "size_input": "orig_target_sizes",
        "boxes": "boxes",
        "scores": "scores",
        "labels": "labels",
        "box_format": "xyxy",
        "box_units": "pixels",
    }


def infer_class_count(graph: onnx.GraphProto, labels: str) -> int | None:
    """Return C if the output `labels` is `index % C` or `index - index // C * C`, as in D-FINE's exports."""
    producers = {name: node for node in graph.node for name in node.output}
    constants = {tensor.name: tensor for tensor in graph.initializer} | {
        node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"
    }
    node = producers.get(labels)
    if node and node.op_type == "Sub":
        node = producers.get(node.input[1])
    if node and node.op_type in ("Mul", "Mod") and (divisor := constants.get(node.input[1])):
        values = numpy_helper.to_array(divisor)
        return int(values.item()) if values.size == 1 else None
    return None


def _require_detection_task(exporter: str, task: str) -> None:
    if task != "detect":
        raise UnsupportedGraphError(
            f"it is an export of {exporter} for {task[:50]!r}, and only detection is supported. "
            "Export a detection model."
        )
