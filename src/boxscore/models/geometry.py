"""Box geometry on tensors, differentiable and exportable."""

from typing import NamedTuple

import torch
from torch import Tensor

from boxscore.models.spec import UNLABELLED_CLASS_BASE


class Targets(NamedTuple):
    """The ground truth of N images, padded to M objects each. Boxes are xyxy in input pixels."""

    boxes: Tensor  # (N, M, 4)
    labels: Tensor  # (N, M); -1 marks padding, and lower values an unlabelled class
    ignore: Tensor  # (N, M); neither foreground nor background

    @property
    def valid_mask(self) -> Tensor:
        """The mask (N, M) of targets that are neither padding nor ignored."""
        return (self.labels >= 0) & ~self.ignore

    def compute_unlabelled_mask(self, class_count: int) -> Tensor:
        """Return the mask (N, classes) of the classes that each image was not labelled for."""
        columns = (UNLABELLED_CLASS_BASE + 1 - self.labels).clamp(min=0)  # 0 for every other target
        return self.ignore.new_zeros(len(columns), class_count + 1).scatter_(1, columns, True)[:, 1:]


def compute_area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def compute_intersection(a: Tensor, b: Tensor) -> Tensor:
    """Compute the intersection area of the boxes `a` and `b` (..., 4), with broadcasting."""
    width = torch.minimum(a[..., 2], b[..., 2]) - torch.maximum(a[..., 0], b[..., 0])
    height = torch.minimum(a[..., 3], b[..., 3]) - torch.maximum(a[..., 1], b[..., 1])
    return width.relu() * height.relu()


def compute_iou(a: Tensor, b: Tensor) -> Tensor:
    """Compute the IoU of the boxes `a` and `b` (..., 4), with broadcasting."""
    intersection = compute_intersection(a, b)
    return intersection / (compute_area(a) + compute_area(b) - intersection).clamp(min=1e-6)


def compute_cell_centers(rows: int, columns: int, stride: int, device: torch.device | None = None) -> Tensor:
    """Return the xy centers (rows × columns, 2) of a grid's cells in pixels, in row-major order."""
    ys, xs = torch.meshgrid(
        torch.arange(rows, device=device), torch.arange(columns, device=device), indexing="ij"
    )
    return (torch.stack([xs, ys], dim=-1).flatten(0, 1) + 0.5) * stride
