"""Target assignment by Gaussian center weights, as in TTFNet (Liu et al., 2020)."""

import torch
from torch import Tensor

from boxscore.models.geometry import Targets
from boxscore.models.spec import UNLABELLED_CLASS_BASE

_SIGMA_FRACTION = 0.12  # of a box's width and height
_MIN_SIGMA_CELLS = 0.4
_MIN_CENTER_WEIGHT = 0.05
_OBJECTS_PER_CHUNK = 128  # bounds the one intermediate tensor of shape (N, objects, cells)


def assign_targets(targets: Targets, rows: int, columns: int, stride: int) -> tuple[Tensor, Tensor, Tensor]:
    """Assign each cell of a grid of `rows` × `columns` to the target with the largest Gaussian weight there.

    Return three tensors (N, cells): the target's index; its weight, from 1 at the target's best cell to 0 for
    background; and the mask of background cells inside an ignored box.
    """
    center_weight = targets.boxes.new_zeros(len(targets.boxes), rows * columns)
    target_index = torch.zeros_like(center_weight, dtype=torch.long)
    is_ignored = torch.zeros_like(center_weight, dtype=torch.bool)
    for start in range(0, targets.labels.shape[1], _OBJECTS_PER_CHUNK):
        chunk = Targets(*(tensor[:, start : start + _OBJECTS_PER_CHUNK] for tensor in targets))
        # The Gaussian and the box are both separable, so each axis is computed once.
        weight_x, is_inside_x = _compute_axis_weights(chunk.boxes[..., 0::2], columns, stride)
        weight_y, is_inside_y = _compute_axis_weights(chunk.boxes[..., 1::2], rows, stride)
        weight_y = weight_y * chunk.valid_mask[..., None]
        chunk_weight, chunk_index = (weight_y[..., None] * weight_x[:, :, None]).flatten(2).max(1)
        target_index = torch.where(chunk_weight > center_weight, chunk_index + start, target_index)
        center_weight = torch.maximum(center_weight, chunk_weight)

        is_ignored_box = chunk.ignore & (chunk.labels > UNLABELLED_CLASS_BASE)
        ignored_counts = (is_inside_y & is_ignored_box[..., None]).mT.float() @ is_inside_x.float()
        is_ignored |= ignored_counts.flatten(1) > 0
    center_weight = center_weight * (center_weight > _MIN_CENTER_WEIGHT)
    return target_index, center_weight, is_ignored & (center_weight == 0)


def _compute_axis_weights(intervals: Tensor, cell_count: int, stride: int) -> tuple[Tensor, Tensor]:
    """Return the weights (N, M, cell_count) of `intervals` (N, M, 2) on one axis, and their cell masks."""
    centers = (torch.arange(cell_count, device=intervals.device) + 0.5) * stride
    low, high = intervals[..., :1], intervals[..., 1:]
    sigma = ((high - low) * _SIGMA_FRACTION).clamp(min=_MIN_SIGMA_CELLS * stride)
    squared_offset = ((centers - (low + high) / 2) / sigma).square()
    # The clamp avoids subnormal products, which are slow on CPUs.
    squared_offset = (squared_offset - squared_offset.amin(2, keepdim=True)).clamp(max=60)
    return torch.exp(-0.5 * squared_offset), (centers > low) & (centers < high)
