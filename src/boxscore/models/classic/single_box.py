"""The base class and the layers of heads that predict one class and one box per image."""

from abc import abstractmethod
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from boxscore.models.detector import DetectionTensors, Losses
from boxscore.models.geometry import Targets, compute_area
from boxscore.models.head import Head, Outputs

INITIAL_BOX = (0.25, 0.25, 0.75, 0.75)
"""The box that an untrained head predicts, in fractions of the input size."""


class SingleBoxHead(Head):
    """Reads the last feature map. Outputs class logits (N, classes) and box estimates in any encoding."""

    has_fixed_shapes = True
    input_levels = (-1,)
    class_loss_weight = 1.0

    @abstractmethod
    def compute_box_loss(self, estimates: Tensor, boxes: Tensor, labels: Tensor) -> Tensor:
        """Return each image's loss (N,) against its target in `boxes` (N, 4) and `labels` (N,)."""

    @abstractmethod
    def decode_boxes(self, estimates: Tensor, labels: Tensor) -> Tensor:
        """Return each image's box (N, 4) in input pixels, for its predicted class in `labels` (N,)."""

    def compute_losses(self, outputs: Outputs, targets: Targets) -> Losses:
        """Compute the loss against each image's largest object. An image without objects contributes 0."""
        logits, estimates = outputs
        image_indices = torch.arange(len(logits), device=logits.device)
        largest = (compute_area(targets.boxes) * targets.valid_mask).argmax(1)
        labels = targets.labels[image_indices, largest].clamp(min=0)
        class_loss = F.cross_entropy(logits, labels, reduction="none")
        box_loss = self.compute_box_loss(estimates, targets.boxes[image_indices, largest], labels)
        image_loss = (self.class_loss_weight * class_loss + box_loss) * targets.valid_mask.any(1)
        return {"single_box": image_loss.mean()}

    def decode_outputs(self, outputs: Outputs, max_detections: int | None = None) -> DetectionTensors:
        logits, estimates = outputs
        scores, labels = logits.softmax(1).max(1, keepdim=True)
        boxes = self.decode_boxes(estimates, labels[:, 0])
        ordered = torch.cat([boxes[:, :2], torch.maximum(boxes[:, :2], boxes[:, 2:])], dim=1)
        return ordered[:, None], scores, labels


class Float32Linear(nn.Linear):
    """An output layer with the bias `initial_output`, in float32 to represent pixel coordinates."""

    def __init__(self, input_count: int, initial_output: Tensor) -> None:
        super().__init__(input_count, len(initial_output))
        self.get_parameter("bias").data.copy_(initial_output)

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return super().forward(features.float())


def build_mlp(widths: list[int], initial_output: Tensor) -> nn.Sequential:
    """Build a multilayer perceptron with ReLU between `widths`, followed by a `Float32Linear`."""
    hidden = (layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU()))
    return nn.Sequential(nn.Flatten(), *hidden, Float32Linear(widths[-1], initial_output))
