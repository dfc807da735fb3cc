"""A head that regresses one box, in fractions of the image size, with a small perceptron and a sigmoid."""

import torch
from torch import Tensor, nn

from boxscore.models.backbone import Backbone
from boxscore.models.classic.single_box import INITIAL_BOX, SingleBoxHead, build_mlp
from boxscore.models.head import Outputs
from boxscore.models.spec import NetworkSpec


class PerceptronHead(SingleBoxHead):
    extent: Tensor

    def __init__(self, backbone: Backbone, spec: NetworkSpec) -> None:
        super().__init__()
        shape_chw = backbone.shapes_chw[-1]
        self.classify = nn.Linear(shape_chw[0], spec.class_count)  # with one class it has no effect
        self.regress = build_mlp([shape_chw.numel(), 128, 64, 32], torch.tensor(INITIAL_BOX).logit())
        self.register_buffer("extent", torch.tensor([spec.width, spec.height] * 2).float())

    def forward(self, levels: list[Tensor], input_hw: tuple[int, int]) -> Outputs:
        return self.classify(levels[-1].mean((2, 3))), self.regress(levels[-1]).sigmoid()

    def compute_box_loss(self, estimates: Tensor, boxes: Tensor, labels: Tensor) -> Tensor:
        return (estimates - boxes / self.extent).square().mean(1)

    def decode_boxes(self, estimates: Tensor, labels: Tensor) -> Tensor:
        return estimates * self.extent
