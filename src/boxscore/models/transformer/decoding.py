"""Decoding of a DETR's queries, which needs no non-maximum suppression."""

import torch
from torch import Tensor

from boxscore.core.boxes import MIN_STORED_SCORE
from boxscore.models.detector import DetectionTensors
from boxscore.models.nms import gather_boxes


def decode_queries(
    logits: Tensor, boxes: Tensor, input_wh: tuple[int, int], max_detections: int, *, uses_softmax: bool
) -> DetectionTensors:
    """Convert `logits` (N, Q, outputs) and cxcywh fractions `boxes` (N, Q, 4) to at most Q detections.

    With a softmax, each query has one class. With sigmoids, the best pairs of query and class are selected.
    """
    count = torch.sym_min(max_detections, logits.shape[1])
    if uses_softmax:
        query_scores, query_labels = logits.softmax(-1)[..., :-1].max(-1)  # the last output is "no object"
        scores, queries = query_scores.topk(count)
        labels = query_labels.gather(1, queries)
    else:
        scores, indices = logits.sigmoid().flatten(1).topk(count)
        queries, labels = indices // logits.shape[2], indices % logits.shape[2]
    centers, half_sizes = boxes[..., :2], boxes[..., 2:].relu() / 2
    corners = torch.cat([centers - half_sizes, centers + half_sizes], -1) * boxes.new_tensor(input_wh * 2)
    return gather_boxes(corners, queries), scores.where(~(scores < MIN_STORED_SCORE), 0), labels
