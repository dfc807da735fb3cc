"""torchvision's Faster R-CNN (Ren et al., 2015) with an FPN, on any backbone.

torchvision computes the losses. Decoding runs its layers on whole batches, because its per-image loops would
export for one batch size only.
"""

from collections.abc import Hashable, Sequence
from itertools import product

import torch
from pydantic import Field
from torch import Tensor, nn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import RegionProposalNetwork, RPNHead
from torchvision.ops import FeaturePyramidNetwork, MultiScaleRoIAlign, clip_boxes_to_image, roi_align
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool

from boxscore.core.boxes import MIN_STORED_SCORE
from boxscore.models.backbone import Backbone
from boxscore.models.detector import DetectionTensors, Losses
from boxscore.models.geometry import Targets, compute_area, compute_intersection, compute_iou
from boxscore.models.head import Head, HeadOptions, Outputs
from boxscore.models.nms import apply_batched_nms, gather_boxes
from boxscore.models.spec import NetworkSpec

_POOLED_SIZE, _SAMPLING_RATIO = 7, 2
_COARSEST_ANCHORS, _ASPECT_RATIOS = (256, 360), (0.5, 1.0, 2.0)
_MIN_FOREGROUND_IOU = 0.5
_MAX_IGNORED_FRACTION = 0.5  # of a background region's area, as in COCO's matching of crowd boxes


class FasterRcnnOptions(HeadOptions):
    channels: int = Field(64, ge=8)
    """The FPN's channel count. The box head's layers are eight times as wide."""
    proposals: int = Field(100, ge=8)
    """The number of region proposals per image, which is raised if the images are crowded."""


class FasterRcnnHead(Head):
    """Outputs the FPN's feature maps, fine to coarse."""

    anchors: Tensor

    def __init__(self, backbone: Backbone, spec: NetworkSpec) -> None:
        super().__init__()
        options = FasterRcnnOptions(**spec.options)
        self.spec, self.input_hw = spec, (spec.height, spec.width)
        self.proposals_per_100_detections = options.proposals
        shapes_chw = backbone.shapes_chw[-4 if spec.stride == 4 else -3 :]
        self.pyramid = FeaturePyramidNetwork(
            [shape[0] for shape in shapes_chw], options.channels, LastLevelMaxPool(), nn.BatchNorm2d
        )
        self.level_count = len(shapes_chw)
        self.rpn, self.roi_heads = _build_stages(
            self.level_count, options.channels, self._count_proposals(spec.max_detections), spec
        )

        with torch.no_grad():  # torchvision derives the anchors and the maps' scales from an example
            maps = self.eval()([torch.zeros(1, *shape) for shape in shapes_chw], self.input_hw)
            self.roi_heads.box_roi_pool(_index_levels_by_name(maps), [torch.zeros(0, 4)], [self.input_hw])
            self.register_buffer(
                "anchors", self.rpn.anchor_generator(self._create_image_list(maps), maps)[0], False
            )

    def forward(self, levels: list[Tensor], input_hw: tuple[int, int]) -> Outputs:
        return tuple(self.pyramid(_index_levels_by_name(tuple(levels[-self.level_count :]))).values())

    def label_class_rows(self, classes: Sequence[Hashable]) -> dict[str, Sequence[Hashable]]:
        return {
            "roi_heads.box_predictor.cls_score": [None, *classes],
            "roi_heads.box_predictor.bbox_pred": list(product([None, *classes], range(4))),
        }

    def compute_losses(self, outputs: Outputs, targets: Targets) -> Losses:
        ground_truth = [
            # torchvision's label 0 is the background.
            {"boxes": boxes[is_valid], "labels": labels[is_valid] + 1, "ignored_boxes": boxes[is_ignored]}
            for boxes, labels, is_ignored, is_valid in zip(*targets, targets.valid_mask, strict=True)
        ]
        images, maps = self._create_image_list(outputs), _index_levels_by_name(outputs)
        # These modules return losses only in training mode, which changes none of their layers.
        proposals, rpn_losses = self.rpn.train()(images, maps, ground_truth)
        proposals = list(map(_drop_ignored_proposals, proposals, ground_truth))
        if not any(map(len, proposals)) and not targets.valid_mask.any():  # a mean over no samples is NaN
            return rpn_losses
        _, box_losses = self.roi_heads.train()(maps, proposals, images.image_sizes, ground_truth)
        return rpn_losses | box_losses

    def decode_outputs(self, outputs: Outputs, max_detections: int | None = None) -> DetectionTensors:
        slot_count = self.spec.max_detections if max_detections is None else max_detections
        (proposals, objectness, _), rpn_is_finite = self._propose_regions(
            outputs, self._count_proposals(slot_count)
        )
        heads, count, classes = self.roi_heads, proposals.shape[1], self.spec.class_count
        logits, deltas = heads.box_predictor(heads.box_head(self._pool_regions(outputs, proposals)))
        boxes = heads.box_coder.decode_single(deltas[:, 4:], proposals.flatten(0, 1))
        boxes = clip_boxes_to_image(boxes.reshape(-1, count * classes, 4), self.input_hw)
        scores = (logits.softmax(1)[:, 1:] * (objectness > 0).reshape(-1, 1)).reshape(-1, count * classes)
        labels = torch.arange(classes, device=scores.device).repeat(count).expand_as(scores)
        is_finite = rpn_is_finite & self.is_finite((scores, deltas.reshape(scores.shape[0], -1)))
        boxes, scores, labels = apply_batched_nms(boxes, scores, labels, heads.nms_thresh, slot_count)
        return boxes, scores.where(is_finite, torch.nan), labels

    def _count_proposals(self, max_detections: int) -> int:
        return self.proposals_per_100_detections * max_detections // 100

    def _propose_regions(
        self, maps: Outputs, proposal_count: int
    ) -> tuple[tuple[Tensor, Tensor, Tensor], Tensor]:
        """Decode each level's best anchors and apply NMS per level. Also return the RPN's `is_finite`."""
        levels, anchor_offset = [], 0
        level_logits, level_deltas = self.rpn.head(list(maps))
        for level, (logits, deltas) in enumerate(zip(level_logits, level_deltas, strict=True)):
            length = int(logits.shape[1] * logits.shape[2] * logits.shape[3])
            count = torch.sym_min(2 * proposal_count, length)
            logits, top_indices = logits.permute(0, 2, 3, 1).reshape(-1, length).topk(count)
            deltas = gather_boxes(deltas.permute(0, 2, 3, 1).reshape(-1, length, 4), top_indices).flatten(
                0, 1
            )
            boxes = self.rpn.box_coder.decode_single(
                deltas, self.anchors[anchor_offset + top_indices.flatten()]
            )
            levels.append(
                (boxes.reshape(-1, count, 4), logits.sigmoid(), torch.full_like(top_indices, level))
            )
            anchor_offset += length
        boxes, scores, level_indices = (torch.cat(parts, dim=1) for parts in zip(*levels, strict=True))
        boxes = clip_boxes_to_image(boxes, self.input_hw)
        proposals = apply_batched_nms(
            boxes, scores, level_indices, self.rpn.nms_thresh, proposal_count, min_score=0
        )
        return proposals, self.is_finite((*level_logits, *level_deltas))

    def _pool_regions(self, maps: Outputs, proposals: Tensor) -> Tensor:
        """Apply RoIAlign to each proposal at its size's level, giving (N × proposals, channels, 7, 7)."""
        pool = self.roi_heads.box_roi_pool
        images = torch.ones_like(proposals[..., :1]).cumsum(0) - 1
        regions = torch.cat([images, proposals], dim=2).flatten(0, 1)
        levels = pool.map_levels([regions[:, 1:]])
        members = [(levels == level).nonzero()[:, 0] for level in range(self.level_count)]
        pooled = [
            roi_align(features, regions[indices], _POOLED_SIZE, scale, _SAMPLING_RATIO)
            for features, indices, scale in zip(maps[:-1], members, pool.scales, strict=True)
        ]
        # The inverse permutation, in a tensor whose length torch.export knows.
        order = torch.cat(members)
        inverse = torch.zeros_like(levels).scatter(
            0, order, torch.arange(order.shape[0], device=order.device)
        )
        return torch.cat(pooled)[inverse]

    def _create_image_list(self, maps: Outputs) -> ImageList:
        """Create placeholder images for `maps`. torchvision reads only their sizes."""
        return ImageList(torch.empty(len(maps[0]), 0, *self.input_hw), [self.input_hw] * len(maps[0]))


def _index_levels_by_name(maps: Outputs) -> dict[str, Tensor]:
    return {str(level): features for level, features in enumerate(maps)}


class _IgnoreAwareRpn(RegionProposalNetwork):
    """Excludes the background anchors inside a target's "ignored_boxes" from the loss."""

    def assign_targets_to_anchors(
        self, anchors: list[Tensor], targets: list[dict[str, Tensor]]
    ) -> tuple[list[Tensor], list[Tensor]]:
        all_labels, matched_boxes = super().assign_targets_to_anchors(anchors, targets)
        for labels, image_anchors, target in zip(all_labels, anchors, targets, strict=True):
            labels[(labels == 0) & _is_inside_any(image_anchors, target["ignored_boxes"])] = -1  # not sampled
        return all_labels, matched_boxes


def _drop_ignored_proposals(proposals: Tensor, target: dict[str, Tensor]) -> Tensor:
    """Remove the `proposals` (K, 4) that lie inside an ignored box and would be labeled as background."""
    is_foreground = (compute_iou(proposals[:, None], target["boxes"]) >= _MIN_FOREGROUND_IOU).any(1)
    return proposals[is_foreground | ~_is_inside_any(proposals, target["ignored_boxes"])]


def _is_inside_any(regions: Tensor, boxes: Tensor) -> Tensor:
    """Return the mask (K,) of `regions` (K, 4) that lie mostly inside one of `boxes` (M, 4)."""
    regions = regions[:, None]
    return (compute_intersection(regions, boxes) > _MAX_IGNORED_FRACTION * compute_area(regions)).any(1)


def _build_stages(
    level_count: int, channels: int, proposal_count: int, spec: NetworkSpec
) -> tuple[RegionProposalNetwork, RoIHeads]:
    """Build the two stages, with the IoU thresholds and sampling ratios of torchvision's `FasterRCNN`."""
    roi_heads = RoIHeads(
        MultiScaleRoIAlign([str(level) for level in range(level_count)], _POOLED_SIZE, _SAMPLING_RATIO),
        TwoMLPHead(channels * _POOLED_SIZE**2, 8 * channels),
        FastRCNNPredictor(8 * channels, spec.class_count + 1),
        fg_iou_thresh=_MIN_FOREGROUND_IOU,
        bg_iou_thresh=_MIN_FOREGROUND_IOU,
        batch_size_per_image=proposal_count * 2 // 3,
        positive_fraction=0.25,
        bbox_reg_weights=None,
        score_thresh=MIN_STORED_SCORE,
        nms_thresh=0.5,
        detections_per_img=spec.max_detections,
    )
    sides = [tuple(side / 2**level for side in _COARSEST_ANCHORS) for level in range(level_count, -1, -1)]
    rpn = _IgnoreAwareRpn(
        AnchorGenerator(sides, [_ASPECT_RATIOS] * len(sides)),
        RPNHead(channels, len(_COARSEST_ANCHORS) * len(_ASPECT_RATIOS)),
        fg_iou_thresh=0.7,
        bg_iou_thresh=0.3,
        batch_size_per_image=256,
        positive_fraction=0.5,
        pre_nms_top_n={"training": 2 * proposal_count, "testing": 2 * proposal_count},
        post_nms_top_n={"training": 2 * proposal_count, "testing": proposal_count},
        nms_thresh=0.7,
    )
    return rpn, roi_heads
