"""A sliding-window detector: a single-box localizer with a background class, trained on crops.

All layers are convolutions, so one pass over an image evaluates every window, as in OverFeat (Sermanet et
al., 2014). A window predicts the object whose size and position match its `core`, a square at its center.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import Self

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

from boxscore.errors import NonRetryableError
from boxscore.models.backbone import Backbone
from boxscore.models.detector import DetectionTensors, Losses
from boxscore.models.geometry import Targets, compute_cell_centers, compute_iou
from boxscore.models.head import Head, HeadOptions, Outputs
from boxscore.models.nms import apply_batched_nms, gather_boxes
from boxscore.models.spec import NetworkSpec

_CORE, _RIM, _OVERHANG = 5 / 8, 1 / 6, 1 / 3  # fractions of the window's side
_SCALE_COUNT, _MAX_SCALE = 6, 2.0
_MAX_BACKGROUND_IOU, _MIN_FOREGROUND_IOU, _NMS_IOU = 0.35, 0.5, 0.3
_OBJECT_CROP_COUNT, _RANDOM_CROP_COUNT = 5, 3
_MAX_SHIFT, _MAX_ZOOM = 0.8, 0.6  # of an object crop: in core sides, and as a natural logarithm
_CHANNELS, _BOX_WEIGHT = 128, 2.0


class WindowOptions(HeadOptions):
    window: int = Field(96, ge=32)
    """The window's side in pixels."""
    stride: int = Field(8, ge=1)
    """Pixels from one window to the next."""
    scales: list[PositiveFloat] = Field(default_factory=list)
    """How much the input is enlarged at each level. Default: six that span the training boxes' sizes."""

    def fit_to_objects(self, objects_wh: np.ndarray) -> Self:
        small, large = np.quantile(objects_wh.max(axis=1), [0.02, 0.98])
        scale_range = np.minimum(self.window * _CORE / np.array([small / 1.1, large * 1.1]), _MAX_SCALE)
        default_scales = np.geomspace(scale_range[0], scale_range[1], _SCALE_COUNT).round(3).tolist()
        return self.model_copy(update={"scales": self.scales or default_scales})


class WindowHead(Head):
    """Outputs logits (N, windows, classes + background), boxes (N, windows, 4) and cores (windows, 4)."""

    grey: Tensor

    def __init__(self, backbone: Backbone, spec: NetworkSpec) -> None:
        super().__init__()
        self.spec, self.options = spec, WindowOptions(**spec.options)
        window, stride, backbone_stride = self.options.window, self.options.stride, backbone.strides[-1]
        if (
            window % backbone_stride
            or stride % backbone_stride
            or backbone.pretrained_config.fixed_input_size
        ):
            raise NonRetryableError(
                f"options.window={window} and options.stride={stride} require a convolutional backbone whose "
                f"stride divides both, but the stride of {spec.backbone} is {backbone_stride}. "
                "Change them, or cut_after."
            )
        # Cells at a crop's rim see padding where in a whole image they see pixels, so the head skips them.
        self.rim = int(window * _RIM / backbone_stride)
        self.tower = nn.Sequential(
            nn.Conv2d(
                backbone.shapes_chw[-1][0],
                _CHANNELS,
                window // backbone_stride - 2 * self.rim,
                stride // backbone_stride,
            ),
            nn.BatchNorm2d(_CHANNELS),
            nn.ReLU(),
            nn.Conv2d(_CHANNELS, _CHANNELS, 1),
            nn.ReLU(),
        )
        self.answer = nn.Conv2d(_CHANNELS, spec.class_count + 1 + 4, 1)
        self.register_buffer("grey", 255 * torch.tensor(backbone.pretrained_config.mean)[:, None, None])

    def forward(self, levels: list[Tensor], input_hw: tuple[int, int]) -> Outputs:
        return self.decode_windows(self.compute_window_maps(levels[-1]))

    def label_class_rows(self, classes: Sequence[Hashable]) -> dict[str, Sequence[Hashable]]:
        return {"answer": [*classes, None, *range(4)]}

    def compute_window_maps(self, features: Tensor) -> Tensor:
        """Return the logits and box offsets of every window (N, classes + 1 + 4, rows, columns)."""
        rows, columns = map(int, features.shape[2:])
        inner = features[:, :, self.rim : rows - self.rim, self.rim : columns - self.rim]
        return self.answer(self.tower(inner))

    def decode_windows(self, window_maps: Tensor) -> Outputs:
        window, stride = self.options.window, self.options.stride
        rows, columns = map(int, window_maps.shape[2:])
        centers = compute_cell_centers(rows, columns, stride, window_maps.device) + (window - stride) / 2
        cores = _build_squares(centers, window * _CORE)
        by_window = window_maps.flatten(2).transpose(1, 2).float()
        return by_window[..., :-4], cores + by_window[..., -4:] * (window * _CORE / 4), cores

    def forward_images(self, backbone: Backbone, images: Tensor) -> Outputs:
        if self.training:  # `images` are window-sized crops
            return super().forward_images(backbone, images)
        return self.merge_levels(
            [self.compute_window_maps(backbone(level)[-1]) for level in self.iter_image_pyramid(images)]
        )

    def iter_image_pyramid(self, images: Tensor) -> Iterator[Tensor]:
        """Yield `images` at each scale, padded so that a window can be centered on an object at the edge."""
        for size_wh in self._compute_level_sizes():
            yield F.pad(F.interpolate(images, size_wh[::-1], mode="bilinear"), [self._compute_padding()] * 4)

    def merge_levels(self, window_maps: list[Tensor]) -> Outputs:
        """Decode the `window_maps` of all pyramid levels to one list of windows, in input pixels."""
        levels = []
        for level, (width, height) in zip(window_maps, self._compute_level_sizes(), strict=True):
            logits, boxes, cores = self.decode_windows(level)
            scale_to_input = cores.new_tensor([self.spec.width / width, self.spec.height / height] * 2)
            levels.append(
                (
                    logits,
                    (boxes - self._compute_padding()) * scale_to_input,
                    (cores - self._compute_padding()) * scale_to_input,
                )
            )
        return tuple(torch.cat(parts, dim=-2) for parts in zip(*levels, strict=True))

    def sample_training_batch(self, images: Tensor, targets: Targets) -> tuple[Tensor, Targets]:
        """Sample window-sized crops, each with all the targets of its image in the crop's pixels."""
        window, count = self.options.window, _OBJECT_CROP_COUNT + _RANDOM_CROP_COUNT
        centers, sides = self._sample_crops(targets)
        corners, pixel_size = centers - sides / 2, sides / window
        points = (
            corners[:, :, None]
            + compute_cell_centers(window, window, 1, images.device) * pixel_size[:, :, None]
        )
        grid = points / points.new_tensor([self.spec.width, self.spec.height]) * 2 - 1
        crops = F.grid_sample(images.permute(0, 3, 1, 2) - self.grey, grid, align_corners=False) + self.grey
        boxes = (targets.boxes[:, None] - corners.repeat(1, 1, 2)[:, :, None]) / pixel_size[:, :, None]
        labels, ignore = (values.repeat_interleave(count, 0) for values in targets[1:])
        pixels = crops.permute(0, 2, 3, 1).reshape(-1, window, window, 3)
        return pixels, Targets(boxes.flatten(0, 1), labels, ignore)

    def compute_losses(self, outputs: Outputs, targets: Targets) -> Losses:
        """Compute the loss, labeling each window by its core's IoU with the square around each object."""
        logits, boxes, cores = outputs
        centers, sides = _compute_centers_and_sides(cores[:, None])
        iou = compute_iou(cores[:, None], _build_squares(*_compute_centers_and_sides(targets.boxes))[:, None])
        best_iou, target_index = (iou * targets.valid_mask[:, None]).max(2)
        is_object, is_near = best_iou >= _MIN_FOREGROUND_IOU, best_iou >= _MAX_BACKGROUND_IOU
        top_left, bottom_right = targets.boxes[:, None].chunk(2, dim=3)
        is_inside = ((centers >= top_left) & (centers <= bottom_right)).all(3)
        is_background = ~is_near & ~(is_inside & targets.ignore[:, None]).any(2)

        labels = torch.where(is_object, targets.labels.gather(1, target_index), self.spec.class_count)
        class_loss = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
        box_loss = (boxes - gather_boxes(targets.boxes, target_index)).abs().sum(2) / sides.flatten()
        window_loss = class_loss * (is_object | is_background) + _BOX_WEIGHT * box_loss * is_near
        return {"window": window_loss.mean()}

    def decode_outputs(self, outputs: Outputs, max_detections: int | None = None) -> DetectionTensors:
        logits, boxes, _ = outputs
        scores, labels = logits.softmax(2)[..., :-1].max(2)
        top_left = boxes[..., :2].clamp(min=0)
        ordered = torch.cat([top_left, torch.maximum(top_left, boxes[..., 2:])], dim=2)
        slot_count = self.spec.max_detections if max_detections is None else max_detections
        return apply_batched_nms(ordered, scores, labels, _NMS_IOU, slot_count)

    def is_finite(self, outputs: Outputs) -> Tensor:
        return super().is_finite(outputs[:2])  # the cores are constants with no batch dimension

    def _sample_crops(self, targets: Targets) -> tuple[Tensor, Tensor]:
        """Sample centers (N, crops, 2) and sides (N, crops, 1), some near objects and the rest uniformly."""
        images, device = len(targets.boxes), targets.boxes.device
        random_values = torch.rand(images, _OBJECT_CROP_COUNT + _RANDOM_CROP_COUNT, 3, device=device)
        scales = random_values.new_tensor(self.options.scales)
        centers = random_values[..., :2] * random_values.new_tensor([self.spec.width, self.spec.height])
        sides = self.options.window / scales[(random_values[..., 2:] * len(scales)).long()]

        target_index = torch.multinomial(targets.valid_mask + 1e-9, random_values.shape[1], replacement=True)
        object_centers, object_sides = _compute_centers_and_sides(gather_boxes(targets.boxes, target_index))
        jitter = (random_values * 2 - 1) ** 3  # mostly small
        is_near = torch.arange(random_values.shape[1], device=device) < _OBJECT_CROP_COUNT
        is_near = (is_near & targets.valid_mask.gather(1, target_index))[..., None]
        return (
            torch.where(is_near, object_centers + jitter[..., :2] * _MAX_SHIFT * object_sides, centers),
            torch.where(is_near, object_sides / _CORE * (jitter[..., 2:] * _MAX_ZOOM).exp(), sides),
        )

    def _compute_padding(self) -> int:
        return round(self.options.window * _OVERHANG / self.options.stride) * self.options.stride

    def _compute_level_sizes(self) -> list[tuple[int, ...]]:
        stride, min_side = self.options.stride, self.options.window - self._compute_padding()
        return [
            tuple(
                max(round(side * scale / stride) * stride, min_side)
                for side in (self.spec.width, self.spec.height)
            )
            for scale in self.options.scales
        ]


def _compute_centers_and_sides(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the center (..., 2) and the longer side (..., 1) of `boxes` (..., 4)."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2, (boxes[..., 2:] - boxes[..., :2]).amax(-1, keepdim=True)


def _build_squares(centers: Tensor, sides: Tensor | float) -> Tensor:
    return torch.cat([centers - sides / 2, centers + sides / 2], dim=-1)
