"""R-CNN's head: for one warped region, a linear SVM's score and a refined box per class."""

import math
from collections.abc import Hashable, Sequence
from itertools import product

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from boxscore.models.backbone import Backbone
from boxscore.models.detector import DetectionTensors
from boxscore.models.head import Head, HeadOptions, Outputs
from boxscore.models.nms import gather_boxes
from boxscore.models.spec import NetworkSpec

_MAX_LOG_SCALE = math.log(1000 / 16)  # keeps exp from overflowing
_LOGITS_PER_MARGIN = 3  # margins of -1 and 1 score 0.05 and 0.95


class SvmOptions(HeadOptions):
    proposals: int = Field(2000, ge=1)
    """The maximum number of selective-search regions per image."""
    crop: int = Field(96, ge=32)
    """The side in pixels that each region is warped to."""
    context: float = Field(0.07, ge=0, lt=0.5)
    """The fraction of a crop's side, at each edge, that lies outside its region."""
    cost: float = Field(1, gt=0)
    """The SVMs' C, for features of unit norm."""
    ridge: float = Field(1, gt=0)
    """The penalty on the box regressions' weights."""

    def get_input_wh(self, image_wh: tuple[int, int]) -> tuple[int, int]:
        return self.crop, self.crop


class SvmHead(Head):
    """Outputs margins (N, classes), box deltas (N, classes × 4) and their input features (N, features)."""

    region: Tensor

    def __init__(self, backbone: Backbone, spec: NetworkSpec) -> None:
        super().__init__()
        self.options, self.class_count = SvmOptions(**spec.options), spec.class_count
        channels, side, _ = backbone.shapes_chw[-1]
        # Pooling each quadrant separately keeps the spatial information that box regression needs.
        self.pool = nn.AvgPool2d((side + 1) // 2, max(side // 2, 1))
        feature_count = channels * min(side, 2) ** 2
        self.svms, self.regressions = (
            nn.Linear(feature_count, spec.class_count),
            nn.Linear(feature_count, 4 * spec.class_count),
        )
        for parameter in self.parameters():
            nn.init.zeros_(parameter)
        start, end = self.options.context, 1 - self.options.context
        self.register_buffer("region", torch.tensor([[start, start, end, end]]) * self.options.crop)

    def forward(self, levels: list[Tensor], input_hw: tuple[int, int]) -> Outputs:
        with torch.autocast(levels[-1].device.type, enabled=False):
            features = F.normalize(self.pool(levels[-1].float()).flatten(1))
            return self.svms(features), self.regressions(features), features

    def label_class_rows(self, classes: Sequence[Hashable]) -> dict[str, Sequence[Hashable]]:
        return {"svms": classes, "regressions": list(product(classes, range(4)))}

    def decode_outputs(self, outputs: Outputs, max_detections: int | None = None) -> DetectionTensors:
        margins, deltas, _ = outputs
        boxes = _decode_box_deltas(deltas.reshape(-1, self.class_count, 4), self.region)
        scores, labels = (margins * _LOGITS_PER_MARGIN).sigmoid().topk(self.class_count)
        return gather_boxes(boxes, labels), scores, labels


def encode_box_deltas(boxes: Tensor, regions: Tensor) -> Tensor:
    """Return the regression targets (dx, dy, log dw, log dh) that transform `regions` to `boxes` (N, 4)."""
    centers, sizes = _compute_centers_and_sizes(boxes)
    region_centers, region_sizes = _compute_centers_and_sizes(regions)
    return torch.cat([(centers - region_centers) / region_sizes, (sizes / region_sizes).log()], dim=-1)


def _decode_box_deltas(deltas: Tensor, regions: Tensor) -> Tensor:
    """Invert `encode_box_deltas`, for `deltas` and `regions` (..., 4) that broadcast."""
    region_centers, region_sizes = _compute_centers_and_sizes(regions)
    centers = deltas[..., :2] * region_sizes + region_centers
    half_sizes = 0.5 * (deltas[..., 2:].clamp(max=_MAX_LOG_SCALE).exp() * region_sizes)
    return torch.cat([centers - half_sizes, centers + half_sizes], dim=-1)


def _compute_centers_and_sizes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    sizes = boxes[..., 2:] - boxes[..., :2]
    return boxes[..., :2] + 0.5 * sizes, sizes
