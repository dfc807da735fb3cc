"""Pretrained detectors, which score without training. Importing this package does not import torch."""

import json

from boxscore.artifacts.model_cards import WEIGHTS_FILE, EngineConfig, ModelCard, compute_sha256
from boxscore.core.images import compute_content_hash
from boxscore.core.transforms import Resize
from boxscore.errors import InputError
from boxscore.models.names import PRETRAINED_DETECTORS
from boxscore.models.registry import ARCHITECTURES, PRETRAINED_ENGINE, import_class
from boxscore.models.weights import Weights

_PREPROCESSING = Resize(1333, 800, "unpadded")  # the size at which COCO detectors are trained and measured
_THRESHOLD = 0.5
_PLACEHOLDER_LABELS = ("N/A", "__background__")  # COCO's category numbers have gaps


def fetch_pretrained_model(name: str, user_weights: Weights | None) -> tuple[ModelCard, bytes]:
    """Return the model card and the safetensors file of `name`, with `user_weights` if they are given."""
    if user_weights and user_weights.data is None:
        raise InputError(
            f"--weights {name}=random is invalid, because {name} is never trained. Specify a file."
        )
    architecture, _ = PRETRAINED_DETECTORS[name]
    checkpoint = import_class(ARCHITECTURES[architecture].detector).fetch_checkpoint(name, user_weights)
    network = {"architecture": architecture, "labels": checkpoint.labels, "config": checkpoint.config}
    card = ModelCard(
        name=name,
        model_id=compute_content_hash(
            json.dumps([name, compute_content_hash(checkpoint.weights), network]).encode()
        )[:16],
        classes=[label for label in dict.fromkeys(checkpoint.labels) if label not in _PLACEHOLDER_LABELS],
        preprocessing=_PREPROCESSING,
        threshold=_THRESHOLD,
        engine=EngineConfig(name=PRETRAINED_ENGINE, file=WEIGHTS_FILE),
        origin=checkpoint.origin,
        network=network,
        recipe={},
        parameters=checkpoint.parameter_count,
        train_seconds=0,
        latency_ms=None,
        sha256={WEIGHTS_FILE: compute_sha256(checkpoint.weights)},
    )
    return card, checkpoint.weights
