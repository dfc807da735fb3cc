"""The operators that convert a graph's own outputs to `boxes`, `scores` and `labels`."""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from boxscore.core.boxes import MIN_STORED_SCORE
from boxscore.models.imported.builder import GraphBuilder
from boxscore.models.imported.columns import OutputColumns
from boxscore.models.imported.spec import GraphSpec
from boxscore.models.spec import MAX_DETECTIONS_NAME

SLOT_COUNT = 300


class _Candidates(NamedTuple):
    """The names of three tensors (M,), for the detections with at least `MIN_STORED_SCORE`."""

    box_indices: str
    scores: str
    class_ids: str


def add_postprocessing(
    builder: GraphBuilder, spec: GraphSpec, columns: OutputColumns, label_by_id: np.ndarray
) -> None:
    """Add the three outputs. `label_by_id` has each class id's label, or -1 to discard it."""
    probabilities = _compute_probabilities(builder, spec, columns)
    box_indices, scores, class_ids = _select_candidates(builder, spec, columns, probabilities)
    boxes = columns.add_boxes(builder, box_indices)
    # An id outside the table selects its appended last entry, as does -1.
    labels = builder.Gather(np.append(label_by_id, -1), builder.Clip(class_ids, -1, len(label_by_id)))
    scores = builder.Where(builder.Less(labels, 0), 0.0, scores)

    max_detections = builder.Reshape(builder.add_constant(SLOT_COUNT, MAX_DETECTIONS_NAME), [1])
    if spec.nms_iou:
        offsets = builder.Mul(builder.Cast(labels, to=TensorProto.FLOAT), 4.0 * max(spec.size_wh))
        separated = builder.Unsqueeze(builder.Add(boxes, builder.Unsqueeze(offsets, [1])), [0])
        selected = builder.NonMaxSuppression(
            separated, builder.Unsqueeze(scores, [0, 1]), max_detections, [spec.nms_iou], [0.0]
        )
        order = builder.Gather(selected, 2, axis=1)
    else:
        _, order = builder.TopK(scores, builder.Min(builder.Shape(scores), max_detections), output_count=2)

    # Having fewer slots than `max_detections` tells the caller that the graph has reached its own limit.
    box_count = builder.Gather(builder.Shape(probabilities), [1])
    slot_count = builder.Min(max_detections, builder.Max(box_count, [SLOT_COUNT]))
    order = builder.Slice(order, [0], slot_count)
    unused_count = builder.Sub(slot_count, builder.Shape(order))

    def fill_slots(values: str, rank: int = 1) -> str:
        """Return the rows `order` of `values` (M, ...), padded with zeros to (1, K, ...)."""
        padding = builder.Mul(unused_count, np.eye(2 * rank, dtype=np.int64)[rank])
        return builder.Unsqueeze(builder.Pad(builder.Gather(values, order), padding), [0])

    total = builder.ReduceSum(probabilities, keepdims=0)
    zero_or_nan = builder.Sub(total, total)  # a comparison with `MIN_STORED_SCORE` hides a NaN
    builder.add_output(fill_slots(boxes, rank=2), "boxes", TensorProto.FLOAT, [1, "slots", 4])
    builder.add_output(
        builder.Add(fill_slots(scores), zero_or_nan), "scores", TensorProto.FLOAT, [1, "slots"]
    )
    builder.add_output(fill_slots(builder.Max(labels, 0)), "labels", TensorProto.INT64, [1, "slots"])


def _compute_probabilities(builder: GraphBuilder, spec: GraphSpec, columns: OutputColumns) -> str:
    """Return the scores (classes, boxes), or (1, boxes) if the graph has labels."""
    scores = columns.scores
    if spec.activation == "softmax":
        scores = builder.Softmax(scores, axis=0)
        # DETR reports each box's best class, also where "no object" is more probable.
        is_named = np.isin(np.arange(columns.class_count), [*spec.class_names])
        scores = builder.Mul(scores, is_named[:, None].astype(np.float32))
    elif spec.activation == "sigmoid":
        scores = builder.Sigmoid(scores)
    return builder.Mul(scores, columns.objectness) if columns.objectness else scores


def _select_candidates(
    builder: GraphBuilder, spec: GraphSpec, columns: OutputColumns, probabilities: str
) -> _Candidates:
    """Select each box's best class, or all of its classes if scores are independent and there is no NMS."""
    if not (columns.labels or spec.nms_iou or spec.activation == "softmax"):
        is_candidate = builder.GreaterOrEqual(probabilities, MIN_STORED_SCORE)
        indices = builder.NonZero(is_candidate)
        scores = builder.GatherND(probabilities, builder.Transpose(indices))
        return _Candidates(builder.Gather(indices, 1), scores, builder.Gather(indices, 0))
    best_scores = builder.reduce_max(probabilities, axis=0)
    box_indices = builder.Gather(builder.NonZero(builder.GreaterOrEqual(best_scores, MIN_STORED_SCORE)), 0)
    if columns.labels:
        all_ids = builder.Cast(builder.Gather(columns.labels, 0), to=TensorProto.INT64)
        class_ids = builder.Gather(all_ids, box_indices)
    else:
        class_ids = builder.ArgMax(builder.Gather(probabilities, box_indices, axis=1), axis=0, keepdims=0)
    return _Candidates(box_indices, builder.Gather(best_scores, box_indices), class_ids)
