"""Greedy non-maximum suppression (NMS) of a whole batch, using only operators that export to ONNX."""

import torch
from torch import Tensor
from torchvision.ops import batched_nms, nms

from boxscore.core.boxes import MIN_STORED_SCORE

_CANDIDATES_PER_SLOT = 30


def apply_batched_nms(
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor,
    iou_threshold: float,
    max_detections: int,
    min_score: float = MIN_STORED_SCORE,
) -> tuple[Tensor, Tensor, Tensor]:
    """Apply NMS per image and label to `boxes` (N, K, 4), whose coordinates must not be negative.

    Return at most `max_detections` boxes, scores and labels per image, by descending score. Unused slots have
    score 0.
    """
    count = torch.sym_min(max_detections * _CANDIDATES_PER_SLOT, scores.shape[1])
    boxes, scores, labels = _select_top_k(boxes, scores, labels, count)
    image_indices = torch.arange(scores.shape[0], device=scores.device)[:, None]
    groups, flat_scores = (labels * scores.shape[0] + image_indices).flatten(), scores.flatten()
    candidates = (flat_scores >= min_score).nonzero()[:, 0]
    if torch.compiler.is_exporting():  # batched_nms branches on the box count, so offset each group instead
        offset_boxes = boxes.flatten(0, 1) + groups[:, None] * (boxes.max() + 1)
        kept = candidates[nms(offset_boxes[candidates], flat_scores[candidates], iou_threshold)]
    else:
        kept = candidates[
            batched_nms(
                boxes.flatten(0, 1)[candidates], flat_scores[candidates], groups[candidates], iou_threshold
            )
        ]
    kept_scores = torch.zeros_like(flat_scores).scatter(0, kept, flat_scores[kept]).view_as(scores)
    boxes, scores, labels = _select_top_k(boxes, kept_scores, labels, torch.sym_min(max_detections, count))
    return boxes * (scores > 0)[..., None], scores, labels


def _select_top_k(
    boxes: Tensor, scores: Tensor, labels: Tensor, count: int | torch.SymInt
) -> tuple[Tensor, Tensor, Tensor]:
    scores, order = scores.topk(count)
    return gather_boxes(boxes, order), scores, labels.gather(1, order)


def gather_boxes(boxes: Tensor, indices: Tensor) -> Tensor:
    """Select from `boxes` (N, K, 4) the `indices` (N, M) of each image."""
    return boxes.gather(1, indices[..., None].expand(-1, -1, 4))
