"""Detection on blocks of images, and the metrics of the results."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from boxscore.core.boxes import CORNERS, Detections, concat_detections
from boxscore.evaluation.validation import ValidationMetrics, compute_validation_metrics
from boxscore.inference.detection import predict_detections
from boxscore.models.geometry import Targets
from boxscore.models.network import TrainableDetector
from boxscore.training.autocast import Autocast
from boxscore.training.blocks import Block, pad_objects

_PREVIEW_IMAGE_COUNT = 6
_CPU_BATCH_PIXELS = 1 << 20  # larger batches are no faster, and the loss needs memory for each cell


class BlockResult(NamedTuple):
    rows: pa.Table
    detections: Detections
    losses: list[float]
    """One per model input, or none for a method that has no loss."""


@dataclass(frozen=True)
class ValidationResult:
    loss: float | None
    metrics: ValidationMetrics
    previews: list[dict[str, Any]]


@torch.no_grad()
def evaluate_block(
    network: TrainableDetector, device: torch.device, autocast: Autocast, block: Block
) -> BlockResult:
    """Detect the objects in the whole images of `block`, as scoring does."""

    def run_network(pixels: np.ndarray, max_detections: int | None = None) -> Detections:
        batch_detections = []
        for images in iter_device_batches(pixels, device):
            arrays = pad_objects([*islice(input_objects, len(images))])
            targets = Targets(*(torch.from_numpy(array).to(device) for array in arrays))
            with autocast():
                loss, detections = network.evaluate_batch(images, targets)
            batch_detections.append(detections)
            losses.extend([] if loss is None else [loss] * len(images))
        return concat_detections(batch_detections)

    input_objects, losses = iter(block.input_objects), list[float]()
    result = predict_detections(run_network, block.resize, block.pixels, block.sizes_wh)
    return BlockResult(block.rows, result.detections, losses)


def iter_device_batches(pixels: np.ndarray, device: torch.device) -> Iterator[torch.Tensor]:
    """Slice `pixels` (N, ...) into batches on `device`. A GPU takes all of them at once."""
    cpu_batch_size = math.ceil(_CPU_BATCH_PIXELS / math.prod(pixels.shape[1:3]))
    batch_size = len(pixels) if device.type == "cuda" else cpu_batch_size
    for start in range(0, len(pixels), batch_size):
        yield torch.tensor(pixels[start : start + batch_size], device=device)


def summarize_results(results: Iterable[BlockResult], classes: list[str]) -> ValidationResult:
    """Compute the mean loss, the metrics and the previews of `results`, whatever their order."""
    results = sorted(results, key=lambda result: result.rows["content_hash"][0].as_py())
    rows = pa.concat_tables(result.rows for result in results)
    detections = concat_detections([result.detections for result in results])
    losses = [loss for result in results for loss in result.losses]
    metrics = compute_validation_metrics(rows["objects"].combine_chunks(), detections, classes)
    thresholds = metrics.thresholds.to_array(classes)
    previews = [
        {
            "image": image,
            "detections": [
                {"label": classes[label], "score": score, **dict(zip(CORNERS, box, strict=True))}
                for box, score, label in zip(*(array[index].tolist() for array in detections), strict=True)
                if score >= thresholds[label]
            ],
        }
        for index, image in enumerate(rows["image"][:_PREVIEW_IMAGE_COUNT].to_pylist())
    ]
    return ValidationResult(sum(losses) / len(losses) if losses else None, metrics, previews)
