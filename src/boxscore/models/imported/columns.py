"""Find the boxes, scores and labels in a graph's outputs, and check them against a trial run."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from boxscore.models.imported.builder import GraphBuilder
from boxscore.models.imported.spec import GraphSpec, UnsupportedGraphError

_SELECTOR = re.compile(r"(?P<output>.+?)(?:\[(?:(?P<index>\d{1,9})|(?P<start>\d{,9}):(?P<stop>\d{,9}))\])?")
_MAX_BOXES_WITHOUT_NMS = 1000
_MAX_FRACTION = 2
_TO_CORNERS = {
    "xywh": [[1.0, 0, 1, 0], [0, 1, 0, 1], [0, 0, 1, 0], [0, 0, 0, 1]],
    "cxcywh": [[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]],
}


@dataclass(frozen=True)
class OutputColumns:
    """The strings are the names of float32 tensors (columns, boxes)."""

    add_boxes: Callable[[GraphBuilder, str], str]
    """Return the corners (M, 4), in input pixels, of the boxes with the given indices (M,)."""
    scores: str
    labels: str | None
    objectness: str | None
    class_count: int
    """The number of columns of `scores`."""


def add_output_columns(
    builder: GraphBuilder,
    spec: GraphSpec,
    tensor_names: Mapping[str, str],
    samples: Mapping[str, np.ndarray],
    size_wh: str,
) -> OutputColumns:
    """Add the operators that select the columns in `spec`. Both mappings are by the name of an output."""
    tensors, values = dict[str, str](), dict[str, np.ndarray]()
    for role in ("boxes", "scores", "labels", "objectness"):
        if not (selector := getattr(spec, role)):
            continue
        output, columns = _parse_selector(selector, role, samples)
        sample = samples[output]
        # A tensor (boxes,) or (1, boxes) has no axis for the columns.
        is_vector = role != "boxes" and sample.shape in [(count := values["boxes"].shape[1],), (1, count)]
        is_transposed = spec.transposed and not is_vector
        if not is_vector and (sample.ndim < 2 or np.prod(sample.shape[:-2]) != 1):
            raise UnsupportedGraphError(
                f"--{role}={selector} has the shape {sample.shape}, but must have one row per box. "
                "Select another output."
            )
        column_count = 1 if is_vector else sample.shape[-2 if is_transposed else -1]
        tensor = builder.Cast(tensor_names[output], to=TensorProto.FLOAT)
        if is_vector or is_transposed:
            tensor, sample = builder.Reshape(tensor, [column_count, -1]), sample.reshape(column_count, -1)
        else:
            tensor = builder.Transpose(builder.Reshape(tensor, [-1, column_count]))
            sample = sample.reshape(-1, column_count).T
        start, stop, _ = columns.indices(column_count)
        tensors[role], values[role] = (
            builder.Slice(tensor, [start], [stop]),
            sample[columns].astype(np.float32),
        )
    _validate_shapes(spec, values)
    _validate_values(spec, values)

    def add_boxes(builder: GraphBuilder, indices: str) -> str:
        boxes = builder.Transpose(builder.Gather(tensors["boxes"], indices, axis=1))
        corners = convert_to_corners(builder, boxes, spec.box_format)
        return builder.Mul(corners, builder.Tile(size_wh, [2])) if spec.box_units == "fractions" else corners

    return OutputColumns(
        add_boxes,
        tensors["scores"],
        tensors.get("labels"),
        tensors.get("objectness"),
        len(values["scores"]),
    )


def convert_to_corners(builder: GraphBuilder, boxes: str, box_format: str) -> str:
    """Convert `boxes` (M, 4). A negative size becomes 0, because it would swap the corners."""
    if box_format == "xyxy":
        return boxes
    return builder.MatMul(builder.Max(boxes, [-np.inf, -np.inf, 0, 0]), _TO_CORNERS[box_format])


def _parse_selector(selector: str, role: str, samples: Mapping[str, np.ndarray]) -> tuple[str, slice]:
    match = _SELECTOR.fullmatch(selector)
    if not (match and isinstance(samples.get(match["output"]), np.ndarray)):
        raise UnsupportedGraphError(
            f"--{role}={selector} names none of its outputs. Specify NAME, NAME[INDEX] or NAME[START:STOP]."
        )
    if match["index"]:
        return match["output"], slice(int(match["index"]), int(match["index"]) + 1)
    return match["output"], slice(*(int(match[key]) if match[key] else None for key in ("start", "stop")))


def _validate_shapes(spec: GraphSpec, values: Mapping[str, np.ndarray]) -> None:
    box_count = values["boxes"].shape[1]
    expected_counts = {"boxes": 4, "scores": 1 if spec.labels else max(len(values["scores"]), 1)}
    for role, columns in values.items():
        if columns.shape != (expected_count := expected_counts.get(role, 1), box_count):
            raise UnsupportedGraphError(
                f"--{role}={getattr(spec, role)} selects {len(columns):,} columns for {columns.shape[1]:,} "
                f"boxes, instead of {expected_count} for {box_count:,}. Correct it, or --transposed."
            )
    if spec.labels:
        if spec.activation == "softmax":
            raise UnsupportedGraphError("--activation=softmax needs one score per class. Remove --labels.")
        return
    validate_class_count(spec, len(values["scores"]))
    if box_count > _MAX_BOXES_WITHOUT_NMS and not spec.nms_iou:
        raise UnsupportedGraphError(
            f"it returns {box_count:,} boxes, which probably include duplicates. Add --nms-iou, such as 0.5, "
            "or 1 to keep all of them."
        )


def validate_class_count(spec: GraphSpec, id_count: int) -> None:
    """Raise unless the class names fit a graph that has `id_count` class ids."""
    if max(spec.class_names) < id_count and id_count in (spec.class_id_counts or [id_count]):
        return
    listed_count = min(spec.class_id_counts or [max(spec.class_names) + 1])
    remedy = (
        "Add --first-class-id 0 if its last id is unused, or --first-class-id 1 if its first id is."
        if listed_count + 1 == id_count
        else "List them all in --classes, with an empty name for each unused id."
    )
    raise UnsupportedGraphError(f"it has {id_count:,} class ids, but {listed_count:,} are listed. {remedy}")


def _validate_values(spec: GraphSpec, values: Mapping[str, np.ndarray]) -> None:
    if not all(np.isfinite(columns).all() for role, columns in values.items() if role != "scores"):
        raise UnsupportedGraphError(
            "it returns NaN or infinity for a test image. Check --pixel-range and its weights."
        )
    scores = np.concatenate([values[role] for role in ("scores", "objectness") if role in values])
    if spec.activation == "none" and not ((scores >= 0) & (scores <= 1.001)).all():
        raise UnsupportedGraphError(
            f"its scores range from {scores.min():.3g} to {scores.max():.3g}, and are no probabilities. "
            "Correct --scores, or add --activation."
        )
    if spec.labels and (values["labels"] % 1).any():
        raise UnsupportedGraphError(
            f"--labels={spec.labels} selects values that are not integers. Correct it."
        )
    if spec.labels and (largest_id := values["labels"].max(initial=0)) >= max(
        spec.class_id_counts or [np.inf]
    ):
        raise UnsupportedGraphError(
            f"it returns the class id {largest_id:.0f}, which has no name. Correct --classes."
        )
    # The median ignores the boxes far outside the input that some models return with a low score.
    extents = abs(values["boxes"]).max(0)
    if extents.any():
        is_fractional = np.median(extents[extents > 0]) <= _MAX_FRACTION
        if is_fractional != (spec.box_units == "fractions"):
            raise UnsupportedGraphError(
                f"its largest coordinate is {extents.max():.3g}, which contradicts "
                f"--box-units={spec.box_units}. Correct --boxes or --box-units."
            )
