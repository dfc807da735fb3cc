"""The interface that the dense model, the classic methods and the pretrained detectors implement."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from boxscore.models.geometry import Targets

Losses = dict[str, Tensor]
"""Scalar losses by name. Training minimizes their sum."""
DetectionTensors = tuple[Tensor, Tensor, Tensor]
"""Boxes (N, K, 4) as xyxy in input pixels, scores (N, K) in descending order, and class indices (N, K).

Unused slots have score 0. An image's scores are NaN if the model computed NaN or infinity for it.
"""


class ParameterGroup(NamedTuple):
    parameters: list[nn.Parameter]
    lr_multiplier: float
    """The group's learning rate, as a multiple of the recipe's."""


class Detector(nn.Module, ABC):
    """An object detector, with torchvision's calling convention on padded batches."""

    def forward(
        self, images: Tensor, targets: Targets | None = None, *, max_detections: int | None = None
    ) -> Losses | DetectionTensors:
        """Return the losses for RGB `images` (N, H, W, 3) in [0, 255], or without `targets` the detections.

        `max_detections` overrides the detector's default bound on the number of output slots.
        """
        if targets is None:
            return self.compute_detections(images, max_detections)
        return self.compute_losses(images, targets)

    @abstractmethod
    def compute_detections(self, images: Tensor, max_detections: int | None) -> DetectionTensors:
        """Implement `forward` without targets."""

    def compute_losses(self, images: Tensor, targets: Targets) -> Losses:
        """Implement `forward` with targets. A detector that only runs inference need not override it."""
        raise NotImplementedError(f"{type(self).__name__} is inference-only. Call it with targets=None.")

    def label_class_rows(self, classes: Sequence[Hashable]) -> dict[str, Sequence[Hashable]]:
        """By module name, return a label for each row (dim 0) of the tensors that depend on `classes`.

        `models.transfer` copies rows with equal labels between detectors whose classes differ.
        """
        return {}

    @abstractmethod
    def export(self) -> bytes:
        """Serialize the detector as the file that its engine runs on a CPU."""


def sum_losses(losses: Losses) -> Tensor:
    return torch.stack(list(losses.values())).sum()
