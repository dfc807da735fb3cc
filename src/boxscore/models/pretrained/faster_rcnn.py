"""torchvision's `fasterrcnn_resnet50_fpn`, with its COCO weights."""

import copy
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN, FasterRCNN_ResNet50_FPN_Weights
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops import FrozenBatchNorm2d

from boxscore.artifacts.model_cards import Origin
from boxscore.errors import BoxscoreError, InputError, NonRetryableError
from boxscore.models.backbone import read_tensors
from boxscore.models.pretrained.base import PretrainedCheckpoint, PretrainedDetector
from boxscore.models.weights import Weights

_COCO = FasterRCNN_ResNet50_FPN_Weights.COCO_V1


class PretrainedFasterRcnn(PretrainedDetector):
    detector: FasterRCNN
    max_detections = 1000
    """The number of region proposals per image."""

    def __init__(
        self, config: dict[str, Any], weights: dict[str, Tensor], class_indices: Sequence[int] = ()
    ) -> None:
        super().__init__(class_indices)
        # torchvision's own builder makes these norms only when it also downloads the weights.
        backbone = resnet_fpn_backbone(
            backbone_name="resnet50", weights=None, norm_layer=lambda width: FrozenBatchNorm2d(width, eps=0)
        )
        self.detector = FasterRCNN(backbone, config["outputs"])
        self.detector.load_state_dict(weights)
        for predictor in (self.detector.rpn.head, self.detector.roi_heads.box_predictor):
            predictor.register_forward_hook(_check_finite)

    @classmethod
    def fetch_checkpoint(cls, name: str, user_weights: Weights | None) -> PretrainedCheckpoint:
        labels = _COCO.meta["categories"]
        config, origin = (
            {"outputs": len(labels)},
            Origin(source=user_weights.source if user_weights else _COCO.url),
        )
        try:
            weights = read_tensors(user_weights.data or b"") if user_weights else _download_weights(name)
            network = cls(config, weights)
        except (NonRetryableError, RuntimeError) as error:
            raise InputError(
                f"{origin.source} holds no weights for {name}. Pass to --weights a state dict of "
                "torchvision's fasterrcnn_resnet50_fpn with COCO's classes, "
                "as safetensors or from torch.save."
            ) from error
        parameter_count = sum(parameter.numel() for parameter in network.parameters())
        return PretrainedCheckpoint(network.export(), parameter_count, labels, config, origin)

    def detect_image(self, image: Tensor, max_detections: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return boxes, scores and output indices for `image` (3, H, W) from 0 to 1."""
        roi_heads = copy.copy(self.detector.roi_heads)  # callers on other threads share `self.detector`
        roi_heads.detections_per_img = max_detections
        images, _ = self.detector.transform([image])
        features = self.detector.backbone(images.tensors)
        try:
            proposals, _ = self.detector.rpn(images, features)
            results, _ = roi_heads(features, proposals, images.image_sizes)
        except FloatingPointError:
            return torch.zeros(1, 4), torch.full((1,), torch.nan), torch.zeros(1, dtype=torch.long)
        (result,) = self.detector.transform.postprocess(results, images.image_sizes, [image.shape[1:]])
        return result["boxes"], result["scores"], result["labels"]


def _check_finite(module: nn.Module, inputs: Any, outputs: Any) -> None:
    """Raise if logits or box deltas are not finite, before torchvision's score filters discard them."""
    tensors = [tensor for output in outputs for tensor in (output if isinstance(output, list) else [output])]
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise FloatingPointError(f"{type(module).__name__} returned NaN or infinity")


def _download_weights(name: str) -> dict[str, Tensor]:
    """Download the COCO weights, or read them from torch's local cache."""
    try:
        with redirect_stdout(sys.stderr):  # torch announces the download
            return dict(_COCO.get_state_dict(progress=False, check_hash=True, weights_only=True))
    except Exception as error:
        raise BoxscoreError(
            f"The weights of {name} could not be fetched from {_COCO.url} ({error}). "
            f"Try again, or name a file with --weights {name}=FILE."
        ) from error
