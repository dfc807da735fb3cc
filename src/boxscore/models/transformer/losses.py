"""The losses of transformers, extended to ignored boxes, unlabelled classes and several workers."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torchvision.ops import box_convert

from boxscore.models.geometry import Targets, compute_area, compute_intersection, compute_iou
from boxscore.models.spec import UNLABELLED_CLASS_BASE
from boxscore.models.transformer.families import Family

_MIN_IGNORED_FRACTION = 0.5
_MIN_OBJECT_IOU = 0.3
_MAX_LOGIT = 15  # RF-DETR's loss takes the logarithm of 1 - sigmoid, which is 0 in float32 above 16
_EXCLUDED_LOGIT = -1e4


class BatchLoss:
    """The `loss_function` of a transformers model for one batch. It wraps the model's own `loss_function`.

    The boxes of `targets` are xyxy fractions of the input.
    """

    def __init__(self, loss_function: Callable[..., Any], family: Family, targets: Targets) -> None:
        self._loss_function, self._family = loss_function, family
        self._targets = targets
        self.labels = [
            {"class_labels": labels[mask], "boxes": box_convert(boxes[mask], "xyxy", "cxcywh")}
            for boxes, labels, mask in zip(targets.boxes, targets.labels, targets.valid_mask, strict=True)
        ]
        """The `labels` argument of the model."""

    def __call__(
        self,
        logits: Tensor,
        labels: Any,
        device: torch.device,
        boxes: Tensor,
        config: Any,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Tensor, dict[str, Tensor], None]:
        """Return the total loss and its terms, in float32.

        `args` are the logits and boxes of each decoder layer, and then RF-DETR's of its encoder.
        """
        with torch.autocast(device.type, enabled=False):
            logits, boxes = self._mask_predictions(logits, boxes)
            auxiliary = [*args]
            layer_axis = 1 if config.model_type == "d_fine" else 0
            if args[0] is not None:
                masked = self._mask_predictions(*(tensor.movedim(layer_axis, 0) for tensor in args[:2]))
                auxiliary[:2] = (tensor.movedim(0, layer_axis) for tensor in masked)
            if args[2:]:
                auxiliary[2:] = self._mask_predictions(*args[2:])
            kwargs = {
                name: value.float() if torch.is_tensor(value) else value for name, value in kwargs.items()
            }
            if "enc_topk_logits" in kwargs:
                kwargs["enc_topk_logits"], kwargs["enc_topk_bboxes"] = self._mask_predictions(
                    kwargs["enc_topk_logits"], kwargs["enc_topk_bboxes"]
                )
            loss, terms, _ = self._loss_function(logits, labels, device, boxes, config, *auxiliary, **kwargs)
            return self._normalize_over_workers(loss, terms), terms, None

    def _mask_predictions(self, logits: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Stop the gradient of the `logits` (..., N, Q, C) for which the ground truth is unknown.

        `boxes` (..., N, Q, 4) are cxcywh fractions. transformers would raise for a NaN in them, whereas one
        in `logits` gives a NaN loss, which the training loop reports.
        """
        logits, boxes = logits.float(), boxes.float().nan_to_num()
        class_count = logits.shape[-1] - self._family.uses_softmax
        is_unknown = self._compute_ignored_mask(boxes.detach())[..., None]
        is_unlabelled = self._targets.compute_unlabelled_mask(class_count)[:, None]
        if self._family.uses_softmax:  # the probability of an unlabelled class counts as "no object"
            classes, background = logits.split([class_count, 1], -1)
            pooled = torch.cat([classes.where(is_unlabelled, _EXCLUDED_LOGIT), background], -1).logsumexp(
                -1, True
            )
            logits = torch.cat([classes.where(~is_unlabelled, _EXCLUDED_LOGIT), pooled], -1)
        else:
            logits, is_unknown = logits.clamp(-_MAX_LOGIT, _MAX_LOGIT), is_unknown | is_unlabelled
        return logits.where(~is_unknown, logits.detach()), boxes

    def _compute_ignored_mask(self, boxes: Tensor) -> Tensor:
        """Return the mask (..., N, Q) of `boxes` that are mostly in an ignored box, and cover no object."""
        targets, queries = self._targets, box_convert(boxes, "cxcywh", "xyxy")[..., None, :]
        target_boxes = targets.boxes[:, None]
        is_ignored_box = (targets.ignore & (targets.labels > UNLABELLED_CLASS_BASE))[:, None]
        if not is_ignored_box.any():
            return torch.zeros_like(boxes[..., 0], dtype=torch.bool)
        is_inside = compute_intersection(queries, target_boxes) > _MIN_IGNORED_FRACTION * compute_area(
            queries
        )
        is_object = (compute_iou(queries, target_boxes) > _MIN_OBJECT_IOU) & targets.valid_mask[:, None]
        return (is_inside & is_ignored_box).any(-1) & ~is_object.any(-1)

    def _normalize_over_workers(self, loss: Tensor, terms: dict[str, Tensor]) -> Tensor:
        """Rescale `loss`, so that every box has the same weight in the mean of all workers' gradients."""
        if not (prefix := self._family.mean_loss_prefix) or not dist.is_initialized():
            return loss
        box_count = self._targets.valid_mask.sum().float()
        dist.all_reduce(total_count := box_count.clone())
        factor = box_count.clamp(min=1) * dist.get_world_size() / total_count.clamp(min=1)
        mean_loss = sum(term for name, term in terms.items() if name.startswith(prefix))
        return mean_loss + factor * (loss - mean_loss)
