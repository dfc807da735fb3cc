"""The base class of pretrained detectors, which run inference on one image at a time."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from boxscore.artifacts.model_cards import Origin, StoredModel
from boxscore.core.boxes import MIN_STORED_SCORE
from boxscore.errors import InputError
from boxscore.models.detector import DetectionTensors, Detector
from boxscore.models.names import PRETRAINED_DETECTORS
from boxscore.models.network import serialize_tensors
from boxscore.models.registry import ARCHITECTURES, import_class
from boxscore.models.weights import Weights

_DEFAULT_MAX_DETECTIONS = 100


@dataclass(frozen=True)
class PretrainedCheckpoint:
    weights: bytes
    """A safetensors file."""
    parameter_count: int
    labels: list[str]
    """The name of each of the classifier's outputs."""
    config: dict[str, Any]
    origin: Origin


class PretrainedDetector(Detector):
    """Wraps a library's model. Subclasses are constructed from `(config, weights, class_indices)`."""

    detector: nn.Module
    max_detections: int
    """The most detections that the model can return for one image."""
    class_indices: Tensor
    """The class index of each of the classifier's outputs, or -1 to discard its detections."""

    def __init__(self, class_indices: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("class_indices", torch.tensor(class_indices, dtype=torch.long), persistent=False)

    @classmethod
    @abstractmethod
    def fetch_checkpoint(cls, name: str, user_weights: Weights | None) -> PretrainedCheckpoint:
        """Download the published checkpoint of the model `name`, or validate and convert `user_weights`."""

    @abstractmethod
    def detect_image(self, image: Tensor, max_detections: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return boxes (K, 4), scores (K,) and output indices (K,) for `image` (3, H, W) in [0, 1]."""

    def compute_detections(self, images: Tensor, max_detections: int | None) -> DetectionTensors:
        slot_count = min(max_detections or _DEFAULT_MAX_DETECTIONS, self.max_detections)
        all_boxes = torch.zeros(len(images), slot_count, 4, device=images.device)
        all_scores = torch.zeros(len(images), slot_count, device=images.device)
        all_labels = torch.zeros_like(all_scores, dtype=torch.long)
        for index, image in enumerate(images):
            boxes, scores, output_indices = self.detect_image(
                image.permute(2, 0, 1) / 255, max_detections or _DEFAULT_MAX_DETECTIONS
            )
            if not (boxes.isfinite().all() and scores.isfinite().all()):  # the score filter would discard NaN
                all_scores[index] = torch.nan
                continue
            labels, order = self.class_indices[output_indices], scores.argsort(descending=True, stable=True)
            kept = order[(labels[order] >= 0) & (scores[order] >= MIN_STORED_SCORE)][:slot_count]
            for padded, values in ((all_boxes, boxes), (all_scores, scores), (all_labels, labels)):
                padded[index, : len(kept)] = values[kept]
        return all_boxes, all_scores, all_labels

    def export(self) -> bytes:
        """Serialize the weights as safetensors, because the engine runs these models in torch."""
        return serialize_tensors(self.detector.state_dict())


def load_pretrained_network(model: StoredModel) -> PretrainedDetector:
    """Rebuild a pretrained `model` on the CPU, in eval mode. Its labels index `model.card.classes`."""
    card, name = model.card, model.card.network["architecture"]
    if all(name != architecture for architecture, _ in PRETRAINED_DETECTORS.values()):
        raise InputError(f"{card.name} has the unknown network.architecture={name!r}. Upgrade boxscore.")
    index_by_class = {label: index for index, label in enumerate(card.classes)}
    class_indices = [index_by_class.get(label, -1) for label in card.network["labels"]]
    weights = safetensors.torch.load(model.read(card.engine.file))
    return import_class(ARCHITECTURES[name].detector)(card.network["config"], weights, class_indices).eval()
