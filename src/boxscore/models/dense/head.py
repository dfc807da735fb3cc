"""The default head: fully convolutional and anchor-free, for any number of objects.

Each cell of one grid scores every class and predicts a distribution over its distance to each box edge. An
object's score peaks at its center, where it estimates the box's IoU. The quality focal loss and the
distribution focal loss (DFL) are those of Generalized Focal Loss (Li et al., 2020).
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from boxscore.models.backbone import Backbone
from boxscore.models.dense.assignment import assign_targets
from boxscore.models.dense.decoding import decode_heatmap_peaks
from boxscore.models.dense.fpn import SingleLevelFPN, build_conv_block
from boxscore.models.detector import DetectionTensors, Losses
from boxscore.models.geometry import Targets, compute_cell_centers, compute_iou
from boxscore.models.head import Head, Outputs
from boxscore.models.spec import NetworkSpec

_BIN_COUNT = 20
_PRIOR_SCORE = 0.01
_IOU_WEIGHT, _DFL_WEIGHT, _CROSS_ENTROPY_WEIGHT = 8.0, 0.5, 0.5


class DenseHead(Head):
    has_fixed_shapes = True
    distances: Tensor

    def __init__(self, backbone: Backbone, spec: NetworkSpec) -> None:
        super().__init__()
        self.stride, self.max_detections = spec.stride, spec.max_detections
        self.pyramid = SingleLevelFPN(backbone, spec.stride)
        self.input_levels = sorted({*self.pyramid.source_levels, len(backbone.strides) - 1})
        width = self.pyramid.width
        self.tower = build_conv_block(width, width)
        self.classify = nn.Conv2d(width, spec.class_count, 1)
        self.measure = nn.Conv2d(width, 4 * _BIN_COUNT, 1)
        nn.init.constant_(self.classify.get_parameter("bias"), math.log(_PRIOR_SCORE))
        # Bins are denser at short distances, where a pixel matters most. They start below zero because
        # the nearest cell's center may lie outside a tiny box.
        max_distance = max(spec.width, spec.height) * 0.75
        distances = torch.linspace(0, 1, _BIN_COUNT) ** 1.6 * max_distance - spec.stride / 2
        self.register_buffer("distances", distances)
        self.measure.get_parameter("bias").data = torch.linspace(0, -3, _BIN_COUNT).repeat(4)

    def forward(self, levels: list[Tensor], input_hw: tuple[int, int]) -> Outputs:
        """Return class logits (N, classes, rows, columns) and edge logits (N, 4 × bins, rows, columns)."""
        features = self.tower(self.pyramid(levels, input_hw))
        return self.classify(features), self.measure(features)

    def compute_losses(self, outputs: Outputs, targets: Targets) -> Losses:
        class_logits, edge_logits, centers = self._flatten_cells(*outputs)
        rows, columns = outputs[0].shape[2:]
        target_index, center_weight, is_ignored = assign_targets(targets, rows, columns, self.stride)
        target_boxes = targets.boxes.gather(1, target_index[..., None].expand(-1, -1, 4))
        classes = torch.arange(class_logits.shape[-1], device=target_index.device)
        is_target_class = targets.labels.gather(1, target_index)[..., None] == classes

        iou = compute_iou(self._decode_boxes(edge_logits, centers), target_boxes)
        distribution_focal_loss = self._compute_distribution_focal_loss(edge_logits, centers, target_boxes)
        # Scores are independent sigmoids; the softmax term ranks the target class above the others.
        cross_entropy_loss = -(class_logits.log_softmax(-1) * is_target_class).sum(-1)
        # Normalize per target, so that each has the same total weight whatever its cell count.
        weight_sums = torch.zeros_like(targets.labels, dtype=center_weight.dtype).scatter_add_(
            1, target_index, center_weight
        )
        cell_weight = center_weight / weight_sums.gather(1, target_index).clamp(min=1e-6)
        cell_loss = (
            _IOU_WEIGHT * (1 - iou)
            + _DFL_WEIGHT * distribution_focal_loss
            + _CROSS_ENTROPY_WEIGHT * cross_entropy_loss
        )

        quality = is_target_class * (center_weight * iou.detach().clamp(min=0.3))[..., None]
        # The modulating factor down-weights cells whose score is already near `quality`.
        bce_loss = F.binary_cross_entropy_with_logits(class_logits, quality, reduction="none")
        is_excluded = is_ignored[..., None] | targets.compute_unlabelled_mask(len(classes))[:, None]
        quality_focal_loss = (bce_loss * (class_logits.sigmoid() - quality).square() * ~is_excluded).sum()
        total_loss = quality_focal_loss + (cell_weight * cell_loss).sum()
        return {"dense": total_loss / targets.valid_mask.sum().clamp(min=1)}

    def decode_outputs(self, outputs: Outputs, max_detections: int | None = None) -> DetectionTensors:
        _, edge_logits, centers = self._flatten_cells(*outputs)
        slot_count = self.max_detections if max_detections is None else max_detections
        return decode_heatmap_peaks(
            outputs[0].sigmoid(), self._decode_boxes(edge_logits, centers), slot_count
        )

    def _flatten_cells(self, class_logits: Tensor, edge_logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return class logits (N, cells, classes), edge logits (N, cells, 4, bins) and centers (cells, 2)."""
        rows, columns = map(int, class_logits.shape[2:])
        return (
            class_logits.flatten(2).transpose(1, 2),
            edge_logits.permute(0, 2, 3, 1).reshape(-1, rows * columns, 4, _BIN_COUNT),
            compute_cell_centers(rows, columns, self.stride, class_logits.device),
        )

    def _decode_boxes(self, edge_logits: Tensor, centers: Tensor) -> Tensor:
        distances = (edge_logits.softmax(-1) * self.distances).sum(-1)
        return torch.cat([centers - distances[..., :2], centers + distances[..., 2:]], dim=-1)

    def _compute_distribution_focal_loss(self, edge_logits: Tensor, centers: Tensor, boxes: Tensor) -> Tensor:
        """Return the cross-entropy (N, cells) against the two bins that enclose each target distance."""
        target_distances = torch.cat([centers - boxes[..., :2], boxes[..., 2:] - centers], dim=-1)
        upper = torch.bucketize(target_distances, self.distances).clamp(1, _BIN_COUNT - 1)
        low, high = self.distances[upper - 1], self.distances[upper]
        upper_weight = ((target_distances - low) / (high - low)).clamp(0, 1)
        negative_log_probability = -edge_logits.log_softmax(-1).gather(
            -1, torch.stack([upper - 1, upper], dim=-1)
        )
        return negative_log_probability[..., 0].lerp(negative_log_probability[..., 1], upper_weight).mean(-1)
