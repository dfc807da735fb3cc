"""The adapter that trains and exports a transformers detection model."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from copy import copy
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from boxscore.core.boxes import Detections
from boxscore.core.input_size import SIZE_STEP
from boxscore.errors import NonRetryableError
from boxscore.models.backbone import read_tensors
from boxscore.models.detector import DetectionTensors, Losses, ParameterGroup
from boxscore.models.geometry import Targets
from boxscore.models.head import Outputs, is_finite
from boxscore.models.network import TrainableDetector, convert_to_numpy
from boxscore.models.spec import NetworkSpec
from boxscore.models.transformer.decoding import decode_queries
from boxscore.models.transformer.families import FAMILIES
from boxscore.models.transformer.loading import create_model
from boxscore.models.transformer.losses import BatchLoss


class TransformerNetwork(TrainableDetector):
    """The model of the checkpoint configuration `spec.options["config"]`, for `spec.class_count` classes.

    Its weights are random, except for `backbone_weights`. `models.transfer` loads a checkpoint's.
    """

    supports_int8: ClassVar = False
    has_dynamic_batch: ClassVar = False  # tracing DETR or D-FINE fixes the batch size
    max_export_validation_images: ClassVar = 500  # each takes up to a second

    def __init__(self, spec: NetworkSpec, backbone_weights: bytes | None = None) -> None:
        self._family = family = FAMILIES[spec.options["config"]["model_type"]]
        super().__init__(spec, family.mean, family.std)
        self.detector = create_model(spec.options["config"], spec.class_count)
        self._loss_function = self.detector.loss_function
        self._model_hw = _select_model_hw(self.detector.config, spec.height, spec.width)
        for name, parameter in self.detector.named_parameters():
            if family.frozen_parameters and re.match(family.frozen_parameters, name):
                parameter.requires_grad_(False)
        if backbone_weights:
            self._load_backbone(backbone_weights)

    @property
    def backbone(self) -> nn.Module:  # type: ignore[override]
        return self.detector.get_submodule(self._family.backbone)

    def _load_backbone(self, weights: bytes) -> None:
        tensors = read_tensors(weights)
        for key, target in self.backbone.state_dict().items():
            if key not in tensors or tensors[key].shape != target.shape:
                raise NonRetryableError(
                    f"its weights file has no backbone tensor {key} of shape {tuple(target.shape)}. To start "
                    "from a whole checkpoint, give its directory to --models instead of using --weights."
                )
        self.backbone.load_state_dict(tensors, strict=False)

    def _run_model(self, images: Tensor, **arguments: Any) -> Any:
        pixels = self.normalize_images(images)
        if pixels.shape[2:] != self._model_hw:  # the model's boxes are fractions, so they are unaffected
            pixels = F.interpolate(pixels, self._model_hw, mode="bilinear")
        return self.detector(pixels, **arguments)

    def compute_outputs(self, images: Tensor) -> Outputs:
        """Return the logits (N, Q, outputs) and the cxcywh fractions (N, Q, 4) of the Q queries."""
        result = self._run_model(images)
        return result.logits.float(), result.pred_boxes.float()

    def decode_outputs(self, outputs: Outputs, max_detections: int | None = None) -> DetectionTensors:
        spec = self.spec
        boxes, scores, labels = decode_queries(
            outputs[0],
            outputs[1],
            (spec.width, spec.height),
            spec.max_detections if max_detections is None else max_detections,
            uses_softmax=self._family.uses_softmax,
        )
        return boxes, scores.where(is_finite(outputs), torch.nan), labels

    def compute_losses(self, images: Tensor, targets: Targets) -> Losses:
        """Return the training loss. With several workers, all must call this method together."""
        fractions = targets.boxes / targets.boxes.new_tensor([images.shape[2], images.shape[1]] * 2)
        loss = BatchLoss(self._loss_function, self._family, targets._replace(boxes=fractions))
        if self.detector.config.model_type == "detr" and not self.detector.config.auxiliary_loss:
            return {"total": self._compute_detr_loss(images, loss)}
        self.detector.loss_function = loss
        return {"total": self._run_model(images, labels=loss.labels).loss}

    def _compute_detr_loss(self, images: Tensor, loss: BatchLoss) -> Tensor:
        """Return the loss of every decoder layer's predictions, as in DETR's recipe.

        Setting `auxiliary_loss` in transformers would also normalize the input of each next layer, and so
        change the function that the checkpoint computes.
        """
        detector, result = self.detector, self._run_model(images, output_hidden_states=True)
        # The first hidden state is the decoder's input, and the last is already normalized.
        inner_states = map(detector.model.decoder.layernorm, result.decoder_hidden_states[1:-1])
        states = torch.stack([*inner_states, result.last_hidden_state])
        logits, boxes = detector.class_labels_classifier(states), detector.bbox_predictor(states).sigmoid()
        config = copy(detector.config)
        config.auxiliary_loss = True
        return loss(logits[-1], loss.labels, images.device, boxes[-1], config, logits, boxes)[0]

    def evaluate_batch(self, images: Tensor, targets: Targets) -> tuple[None, Detections]:
        """Return no loss, which needs the queries of training mode and a batch on every worker."""
        return None, convert_to_numpy(self.compute_detections(images, None))

    def list_parameter_groups(self, backbone_rate: float) -> list[ParameterGroup]:
        parameters_by_rate = defaultdict(list)
        for name, parameter in self.detector.named_parameters():
            if name.startswith(f"{self._family.backbone}."):
                rate = backbone_rate * self._compute_layer_decay(name)
            else:
                rate = self._family.decoder_rate if name.startswith("model.decoder.") else 1
            parameters_by_rate[rate].append(parameter)
        return [ParameterGroup(parameters, rate) for rate, parameters in parameters_by_rate.items()]

    def _compute_layer_decay(self, name: str) -> float:
        """Return the factor of the learning rate of the backbone's parameter `name`, from its depth."""
        layer = re.search(r"\.layer\.(\d+)\.", name)
        if not (layer or ".embeddings." in name):
            return 1
        depth = int(layer[1]) + 1 if layer else 0
        return self._family.layer_decay ** (self.detector.config.backbone_config.out_indices[-1] + 2 - depth)

    def label_class_rows(self, classes: Sequence[Hashable]) -> dict[str, Sequence[Hashable]]:
        return {
            f"detector.{name}": [*classes, None] if name == self._family.background_module else classes
            for name, _ in self.detector.named_modules()
            if re.fullmatch(self._family.class_modules, name)
        }


def _select_model_hw(config: Any, height: int, width: int) -> tuple[int, int]:
    """Return the size nearest to `height` × `width` that the model of `config` accepts.

    D-FINE and RF-DETR select their queries among the cells of their feature maps, so they need that many.
    """
    if config.model_type == "detr":
        return height, width
    if config.model_type == "d_fine":
        step, strides = SIZE_STEP, config.feat_strides
    else:  # the attention windows must tile the input, and transformers partitions only a square correctly
        backbone = config.backbone_config
        step, strides = backbone.patch_size * backbone.num_windows, [backbone.patch_size]
        height = width = round(math.sqrt(height * width))
    height, width = (math.ceil(side / step) * step for side in (height, width))
    while sum((height // stride) * (width // stride) for stride in strides) < config.num_queries:
        height, width = height + step, width + step
    return height, width
