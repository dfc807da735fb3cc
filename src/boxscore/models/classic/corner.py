"""A head for objects of one size: two perceptrons predict the class and the box's top-left corner."""

from collections.abc import Hashable, Sequence
from typing import Self

import numpy as np
import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from boxscore.models.backbone import Backbone
from boxscore.models.classic.single_box import SingleBoxHead, build_mlp
from boxscore.models.head import HeadOptions, Outputs
from boxscore.models.spec import NetworkSpec

_SECOND_LAYER_GAIN = 0.2


class CornerOptions(HeadOptions):
    box_wh: tuple[PositiveFloat, PositiveFloat] | None = None
    """Every box's size in input pixels. Default: the median of the training boxes."""

    def fit_to_objects(self, objects_wh: np.ndarray) -> Self:
        median = tuple(np.median(objects_wh, axis=0).round(2).tolist())
        return self.model_copy(update={"box_wh": self.box_wh or median})


class CornerHead(SingleBoxHead):
    box_wh: Tensor

    def __init__(self, backbone: Backbone, spec: NetworkSpec) -> None:
        super().__init__()
        self.register_buffer("box_wh", torch.tensor(CornerOptions(**spec.options).box_wh))
        widths = [backbone.shapes_chw[-1].numel(), 1024, 512]
        self.classify = build_mlp(widths, torch.zeros(spec.class_count))
        _initialize_as_pooling(self.classify, channels=backbone.shapes_chw[-1][0])
        self.locate = build_mlp(widths, (torch.tensor([spec.width, spec.height]) - self.box_wh) / 2)

    def forward(self, levels: list[Tensor], input_hw: tuple[int, int]) -> Outputs:
        return self.classify(levels[-1]), self.locate(levels[-1])

    def label_class_rows(self, classes: Sequence[Hashable]) -> dict[str, Sequence[Hashable]]:
        return {f"classify.{len(self.classify) - 1}": classes}

    def compute_box_loss(self, estimates: Tensor, boxes: Tensor, labels: Tensor) -> Tensor:
        return (estimates - boxes[:, :2]).square().mean(1)

    def decode_boxes(self, estimates: Tensor, labels: Tensor) -> Tensor:
        return torch.cat([estimates, estimates + self.box_wh], dim=1)


@torch.no_grad()
def _initialize_as_pooling(layers: nn.Sequential, channels: int) -> None:
    """Initialize the first layer as a global pooling, so that classification starts translation-invariant."""
    first, second, _ = (layer.weight for layer in layers if isinstance(layer, nn.Linear))
    channel_weights, cell_count = torch.randn(len(first), channels, 1), first.shape[1] // channels
    channel_weights -= channel_weights.mean(1, keepdim=True)
    first.copy_(channel_weights.expand(-1, -1, cell_count).flatten(1))
    second *= _SECOND_LAYER_GAIN
