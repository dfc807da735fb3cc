"""DETR (Carion et al., 2020): `facebook/detr-resnet-50`, through transformers."""

import json
import posixpath
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torchvision.transforms.v2.functional import normalize

from boxscore.artifacts.model_cards import Origin
from boxscore.errors import BoxscoreError, InputError, NonRetryableError
from boxscore.models.backbone import read_tensors
from boxscore.models.network import serialize_tensors
from boxscore.models.pretrained.base import PretrainedCheckpoint, PretrainedDetector
from boxscore.models.transformer.decoding import decode_queries
from boxscore.models.transformer.families import FAMILIES
from boxscore.models.transformer.loading import list_labels, load_model
from boxscore.models.weights import Weights, fetch_hub_file
from boxscore.storage import read_file

_REPOSITORY = "facebook/detr-resnet-50"
_FAMILY = FAMILIES["detr"]


class PretrainedDetr(PretrainedDetector):
    def __init__(
        self, config: dict[str, Any], weights: dict[str, Tensor], class_indices: Sequence[int] = ()
    ) -> None:
        super().__init__(class_indices)
        detector = load_model(config | {"model_type": "detr"}, weights)
        self.detector, self.max_detections = detector, detector.config.num_queries

    @classmethod
    def fetch_checkpoint(cls, name: str, user_weights: Weights | None) -> PretrainedCheckpoint:
        """Read `user_weights` and the `config.json` in the same directory, or download both."""
        if user_weights is None:
            return _download_checkpoint(name)
        config_path = posixpath.join(posixpath.dirname(user_weights.source), "config.json")
        try:
            checkpoint = _parse_checkpoint(
                user_weights.data or b"", read_file(config_path), Origin(source=user_weights.source)
            )
            cls(checkpoint.config, read_tensors(checkpoint.weights))
        except (
            NonRetryableError,
            RuntimeError,
            FileNotFoundError,
            LookupError,
            ValueError,
            TypeError,
        ) as error:
            raise InputError(
                f"{user_weights.source} and {config_path} hold no DETR for {name}. "
                "Pass to --weights the model.safetensors that transformers' save_pretrained wrote."
            ) from error
        return checkpoint

    def detect_image(self, image: Tensor, max_detections: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return a box, a score and an output index per query, for `image` (3, H, W) from 0 to 1."""
        result = self.detector(normalize(image, [*_FAMILY.mean], [*_FAMILY.std])[None])
        input_wh = image.shape[2], image.shape[1]
        boxes, scores, outputs = decode_queries(
            result.logits, result.pred_boxes, input_wh, self.max_detections, uses_softmax=True
        )
        return boxes[0], scores[0], outputs[0]


def _download_checkpoint(name: str) -> PretrainedCheckpoint:
    try:
        weights, config = (
            fetch_hub_file(name, _REPOSITORY, file) for file in ("model.safetensors", "config.json")
        )
    except BoxscoreError as error:
        raise BoxscoreError(f"{name} cannot run: {error}") from error
    return _parse_checkpoint(
        weights, config, Origin(source=f"https://huggingface.co/{_REPOSITORY}", licence="apache-2.0")
    )


def _parse_checkpoint(weights_file: bytes, config_file: bytes, origin: Origin) -> PretrainedCheckpoint:
    weights, config = read_tensors(weights_file), json.loads(config_file)
    labels = list_labels(config | {"model_type": "detr"})
    parameter_count = sum(tensor.numel() for tensor in weights.values())
    return PretrainedCheckpoint(serialize_tensors(weights), parameter_count, labels, config, origin)
