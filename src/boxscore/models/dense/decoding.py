"""Heatmap peak decoding as in CenterNet (Zhou et al., 2019), using only operators that export to ONNX."""

import torch
from torch import Tensor
from torch.nn import functional as F

from boxscore.core.boxes import MIN_STORED_SCORE
from boxscore.models.geometry import compute_iou
from boxscore.models.nms import gather_boxes

_SAME_CLASS_IOU, _ANY_CLASS_IOU = 0.6, 0.85
_MAX_IOU_PAIRS = 1 << 22  # per chunk of images


def decode_heatmap_peaks(scores: Tensor, boxes: Tensor, max_detections: int) -> tuple[Tensor, Tensor, Tensor]:
    """Decode `scores` (N, classes, rows, columns) and `boxes` (N, cells, 4) to sorted detections."""
    rows, columns = map(int, scores.shape[2:])
    count = torch.sym_min(max_detections, rows * columns)
    peaks = scores * (scores >= F.max_pool2d(scores, 3, stride=1, padding=1))
    peak_scores, peak_labels = peaks.flatten(2).max(1)
    top_scores, cells = peak_scores.topk(count)
    labels = peak_labels.gather(1, cells)
    voted_boxes = _apply_box_voting(
        scores.flatten(2).amax(1), boxes, cells, _compute_neighbor_indices(rows, columns, scores.device)
    )

    kept_scores = top_scores * (
        ~_compute_fast_nms_mask(voted_boxes, labels, count) & (top_scores >= MIN_STORED_SCORE)
    )
    kept_scores, order = kept_scores.topk(count)
    return (
        gather_boxes(voted_boxes, order) * (kept_scores > 0)[..., None],
        kept_scores,
        labels.gather(1, order),
    )


def _apply_box_voting(scores: Tensor, boxes: Tensor, cells: Tensor, neighbor_indices: Tensor) -> Tensor:
    """Average each peak's box with the overlapping boxes of its 3×3 cells (Gidaris and Komodakis, 2015).

    The average is more accurate than one cell's box, and stable when rounding moves the peak by a cell.
    """
    voters = neighbor_indices[cells]  # (N, K, 9)
    votes = gather_boxes(boxes, voters.flatten(1)).unflatten(1, (-1, 9))
    agreement = (compute_iou(votes, gather_boxes(boxes, cells)[:, :, None]) - 0.5).clamp(1e-6, 0.2)
    weights = (scores.gather(1, voters.flatten(1)).view_as(agreement).square() + 1e-12) * agreement
    voted_boxes = (weights[:, :, None] @ votes)[:, :, 0] / weights.sum(2, keepdim=True)
    return torch.cat(
        [voted_boxes[..., :2], torch.maximum(voted_boxes[..., :2], voted_boxes[..., 2:])], dim=-1
    )


def _compute_fast_nms_mask(boxes: Tensor, labels: Tensor, count: int | torch.SymInt) -> Tensor:
    """Return the mask (N, count) of boxes that a higher-scoring box suppresses.

    This is Fast NMS (Bolya et al., 2019), in which suppressed boxes still suppress others.
    """
    if not torch.compiler.is_exporting() and len(boxes) > (length := max(1, _MAX_IOU_PAIRS // count**2)):
        chunks = zip(boxes.split(length), labels.split(length), strict=True)
        return torch.cat([_compute_fast_nms_mask(*chunk, count) for chunk in chunks])
    iou = compute_iou(boxes[:, :, None], boxes[:, None]) * boxes.new_ones(count, count).triu(1)
    iou_threshold = torch.where(labels[:, :, None] == labels[:, None], _SAME_CLASS_IOU, _ANY_CLASS_IOU)
    return (iou - iou_threshold).amax(1) > 0


def _compute_neighbor_indices(rows: int, columns: int, device: torch.device) -> Tensor:
    """Return the indices (cells, 9) of each cell's 3×3 neighborhood, clamped to the grid."""
    offsets = torch.arange(-1, 2, device=device)
    neighbor_rows = (torch.arange(rows, device=device)[:, None] + offsets).clamp(0, rows - 1)
    neighbor_columns = (torch.arange(columns, device=device)[:, None] + offsets).clamp(0, columns - 1)
    return (neighbor_rows[:, None, :, None] * columns + neighbor_columns[None, :, None, :]).reshape(
        rows * columns, 9
    )
