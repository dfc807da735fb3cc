"""A classifier whose last layer also regresses one box per class."""

from collections.abc import Hashable, Sequence
from itertools import product
from typing import Literal

import torch
from torch import Tensor
from torchvision.ops import box_convert

from boxscore.models.backbone import Backbone
from boxscore.models.classic.single_box import INITIAL_BOX, Float32Linear, SingleBoxHead
from boxscore.models.head import HeadOptions, Outputs
from boxscore.models.nms import gather_boxes
from boxscore.models.spec import NetworkSpec

_FORMATS = {"corners": "xyxy", "centre": "cxcywh"}
_BOX_UNIT = 0.1  # of the input size, so that a typical box error is about 1, like the class loss


class PerClassOptions(HeadOptions):
    box: Literal["corners", "centre"] = "corners"
    """The box encoding: two corners, or the center and the size."""
    loss: Literal["l1", "l2"] = "l1"


class PerClassHead(SingleBoxHead):
    unit: Tensor

    def __init__(self, backbone: Backbone, spec: NetworkSpec) -> None:
        super().__init__()
        options = PerClassOptions(**spec.options)
        self.format, self.power = _FORMATS[options.box], {"l1": 1, "l2": 2}[options.loss]
        self.class_count = spec.class_count
        self.register_buffer("unit", torch.tensor([spec.width, spec.height] * 2) * _BOX_UNIT)
        initial_box = box_convert(torch.tensor(INITIAL_BOX) / _BOX_UNIT, "xyxy", self.format)
        initial_output = torch.cat([torch.zeros(spec.class_count), initial_box.repeat(spec.class_count)])
        self.last = Float32Linear(backbone.shapes_chw[-1][0], initial_output)

    def forward(self, levels: list[Tensor], input_hw: tuple[int, int]) -> Outputs:
        """Return class logits (N, classes) and boxes (N, classes, 4)."""
        outputs = self.last(levels[-1].mean((2, 3)))
        return outputs[:, : self.class_count], outputs[:, self.class_count :].reshape(-1, self.class_count, 4)

    def label_class_rows(self, classes: Sequence[Hashable]) -> dict[str, Sequence[Hashable]]:
        return {"last": [*classes, *product(classes, range(4))]}

    def compute_box_loss(self, estimates: Tensor, boxes: Tensor, labels: Tensor) -> Tensor:
        errors = gather_boxes(estimates, labels[:, None])[:, 0] - box_convert(
            boxes / self.unit, "xyxy", self.format
        )
        return errors.abs().pow(self.power).sum(1)

    def decode_boxes(self, estimates: Tensor, labels: Tensor) -> Tensor:
        return box_convert(gather_boxes(estimates, labels[:, None])[:, 0], self.format, "xyxy") * self.unit
