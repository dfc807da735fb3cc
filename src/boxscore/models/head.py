"""The base class of heads, which turn a backbone's feature maps into losses and detections."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from boxscore.models.backbone import Backbone
from boxscore.models.detector import DetectionTensors, Losses
from boxscore.models.geometry import Targets
from boxscore.settings.base import Settings

Outputs = tuple[Tensor, ...]


def is_finite(outputs: Outputs) -> Tensor:
    """Return whether each image's `outputs` (N, ...) are free of NaN and infinity, as a mask (N, 1)."""
    return torch.stack([output.flatten(1).sum(1) for output in outputs], 1).sum(1, True).isfinite()


class HeadOptions(Settings):
    """The schema of a preset's `options`."""

    def fit_to_objects(self, objects_wh: np.ndarray) -> Self:
        """Return a copy with unset options derived from the box sizes (objects, 2), in input pixels."""
        return self

    def get_input_wh(self, image_wh: tuple[int, int]) -> tuple[int, int]:
        """Return the input size of the network for resized images of `image_wh`."""
        return image_wh


class Head(nn.Module, ABC):
    """A head is constructed from `(backbone, spec)`.

    Most heads implement only `forward`, `compute_losses` and `decode_outputs`.
    """

    has_fixed_shapes = False
    """Whether a CUDA graph can capture it: no shape depends on values, and no tensor is built from a list."""
    input_levels: Sequence[int] = ()
    """The indices of the feature maps that `forward` reads. If set, those of a frozen backbone are cached."""

    @abstractmethod
    def forward(self, levels: list[Tensor], input_hw: tuple[int, int]) -> Outputs:
        """Compute the raw outputs from the backbone's feature maps `levels`, ordered fine to coarse."""

    def compute_losses(self, outputs: Outputs, targets: Targets) -> Losses:
        """Compute the losses of the raw `outputs` against `targets`."""
        raise NotImplementedError(
            f"{type(self).__name__} is not fitted by gradient descent, so it has no loss."
        )

    @abstractmethod
    def decode_outputs(self, outputs: Outputs, max_detections: int | None = None) -> DetectionTensors:
        """Convert the raw `outputs` to detections, using only operators that export to ONNX.

        `max_detections` bounds the slot count. It defaults to the spec's, and is symbolic during export.
        """

    def label_class_rows(self, classes: Sequence[Hashable]) -> dict[str, Sequence[Hashable]]:
        """Implement `Detector.label_class_rows`. By default, the layer `classify` has one row per class."""
        return {"classify": classes}

    def is_finite(self, outputs: Outputs) -> Tensor:
        """Apply `is_finite` to those `outputs` that must be finite, which by default are all."""
        return is_finite(outputs)

    def sample_training_batch(self, images: Tensor, targets: Targets) -> tuple[Tensor, Targets]:
        """Return the samples of one training step, given augmented `images` (N, H, W, 3)."""
        return images, targets

    def forward_images(self, backbone: Backbone, images: Tensor) -> Outputs:
        """Run `backbone` and this head on normalized `images` (N, 3, H, W)."""
        return self(backbone(images), (int(images.shape[2]), int(images.shape[3])))
