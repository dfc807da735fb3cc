"""A head that predicts one class from pooled features and one box from a linear layer."""

import torch
from torch import Tensor, nn

from boxscore.models.backbone import Backbone
from boxscore.models.classic.single_box import INITIAL_BOX, Float32Linear, SingleBoxHead
from boxscore.models.head import Outputs
from boxscore.models.spec import NetworkSpec


class RegressorHead(SingleBoxHead):
    class_loss_weight = 800.0  # the box's loss is in squared pixels

    def __init__(self, backbone: Backbone, spec: NetworkSpec) -> None:
        super().__init__()
        shape_chw = backbone.shapes_chw[-1]
        self.classify = nn.Linear(shape_chw[0], spec.class_count)
        # A corner that started below zero would never get a gradient through the ReLU.
        initial_box = torch.tensor(INITIAL_BOX) * torch.tensor([spec.width, spec.height] * 2)
        self.regress = Float32Linear(shape_chw.numel(), initial_box)

    def forward(self, levels: list[Tensor], input_hw: tuple[int, int]) -> Outputs:
        return self.classify(levels[-1].mean((2, 3))), self.regress(levels[-1].flatten(1)).relu()

    def compute_box_loss(self, estimates: Tensor, boxes: Tensor, labels: Tensor) -> Tensor:
        return (estimates - boxes).square().mean(1)

    def decode_boxes(self, estimates: Tensor, labels: Tensor) -> Tensor:
        return estimates
