"""Pretrained detectors as zero-shot baselines, ranked on the classes that they share with the dataset."""

import time
from dataclasses import replace
from typing import Any

import numpy as np

from boxscore.artifacts.model_cards import CARD_FILE, get_model_key
from boxscore.core.images import compute_content_hash
from boxscore.core.progress import log_message
from boxscore.core.transforms import Resize
from boxscore.datasets.classes import normalize_class_name
from boxscore.errors import InputError
from boxscore.inference.engines import PackedModel
from boxscore.storage import Directory
from boxscore.training.config import TrainingData


def build_zero_shot_baseline(
    detector: PackedModel, data: TrainingData, class_rules: dict[str, Any]
) -> PackedModel:
    """Return `detector` restricted to the dataset's classes, with the dataset's spelling of their names."""
    card, dataset_names = detector.card, {normalize_class_name(name): name for name in data.classes}
    labels = [dataset_names.get(normalize_class_name(label), label) for label in card.network["labels"]]
    detector_classes = {normalize_class_name(name) for name in card.classes}
    classes = [name for name in data.classes if normalize_class_name(name) in detector_classes]
    if not classes:
        raise InputError(
            f"{card.name} knows none of the classes {', '.join(data.classes[:10])}. Remove it from "
            f"--models, or use rename_classes to map them to its classes: {', '.join(card.classes)}."
        )
    card_updates = {
        "model_id": compute_content_hash(f"{card.model_id} {data.fingerprint}".encode())[:16],
        "data_id": data.fingerprint,
        "classes": classes,
        "class_rules": class_rules,
        "network": card.network | {"labels": labels},
    }
    return replace(detector, card=card.model_copy(update=card_updates))


def store_zero_shot_baseline(baseline: PackedModel, data: TrainingData, output_directory: Directory) -> None:
    """Copy `baseline` into the run, so that scoring needs no download. The card is written last."""
    card = baseline.card.model_copy(
        update={"latency_ms": _measure_latency_ms(baseline, data.mean_aspect_ratio)}
    )
    log_message(
        f"{card.name}: not fine-tuned, evaluated on {len(card.classes)} of the {len(data.classes)} classes"
    )
    output_directory.write(get_model_key(card.name, card.engine.file), baseline.weights)
    output_directory.write(get_model_key(card.name, CARD_FILE), card.model_dump_json(indent=2).encode())


def _measure_latency_ms(model: PackedModel, aspect_ratio: float) -> float:
    """Return the latency of `model` on one CPU core, for one image with `aspect_ratio`."""
    resize = model.card.preprocessing
    assert isinstance(resize, Resize)  # pretrained detectors are not tiled
    _, _, width, height = resize.compute_content_boxes(np.array([[aspect_ratio, 1]]))[0]
    image = np.random.default_rng(0).integers(256, size=(1, height, width, 3), dtype=np.uint8)
    engine = model.create_engine(threads=1)
    start_time = time.perf_counter()
    engine(image)
    return (time.perf_counter() - start_time) * 1000
