"""Plan a scoring pass: each model's device, the batch size and the workers, from measured costs."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.model_cards import StoredModel
from boxscore.core.baseline_jpeg import parse_baseline_jpeg
from boxscore.core.thresholds import Thresholds
from boxscore.core.tiles import Preprocessing
from boxscore.core.transforms import Resize
from boxscore.datasets.annotations import AnnotationReader
from boxscore.datasets.loader import ImageLoader, LoadedImage
from boxscore.inference.engines import MAX_BATCH_IMAGES, MAX_BATCH_PIXELS, PackedModel, supports_gpu
from boxscore.runtime import cluster
from boxscore.runtime.executors import StageConfig, run_stage, select_executor
from boxscore.scoring.loading import LoadingStage, decode_for_transforms
from boxscore.scoring.stages import InferenceStage, ScoringStage
from boxscore.storage import Directory

_MIN_IMAGES_TO_MEASURE = 2000  # measuring starts a process, which a shorter pass would not recover
_SAMPLE_SIZE = 8
_MIN_BATCH_SECONDS = 0.1
_DEFAULT_LATENCY_MS = 2000  # only pretrained detectors have no measured latency, and they are large
_GPU_SPEEDUP = 500  # the assumed speed of a fast GPU, relative to one CPU core
_LARGE_MODEL_SECONDS, _LARGE_MODEL_WORKER_BYTES = 0.5, 2 << 30
_GPU_WORKER_BYTES = 3 << 30  # torch and the CUDA libraries
_MAX_WORKERS_PER_GPU = 16


class DecodingCost(NamedTuple):
    """The mean CPU seconds to decode and resize one image. The defaults are those of a small JPEG."""

    seconds: float = 0.001
    jpeg_seconds: float = 0.001
    """The part of `seconds` that is spent on files that a GPU can decode."""


def plan_scoring(
    root: Directory,
    annotation_reader: AnnotationReader,
    models: Sequence[StoredModel],
    thresholds: Sequence[Thresholds],
    *,
    sample: pa.Table,
    listed_count: int,
    pending_count: int,
    compiled: bool = False,
) -> tuple[ScoringStage, StageConfig]:
    """Return the stage that runs `models` on `pending_count` entries like `sample`, and its requirements."""
    costs = {
        transform: measure_decoding_cost(root, transform, sample, pending_count)
        for transform in _list_transforms(models)
    }
    on_gpu = [
        should_use_gpu(model, listed_count, pending_count, costs[model.card.preprocessing])
        for model in models
    ]
    packed = [
        PackedModel.from_stored(model, on_gpu=is_on_gpu, compiled=compiled)
        for model, is_on_gpu in zip(models, on_gpu, strict=True)
    ]
    device_transforms = _list_transforms([model for model in packed if model.accepts_device_pixels])
    loading_stage = LoadingStage(
        root,
        annotation_reader,
        transforms=_list_transforms([model for model in packed if not model.accepts_device_pixels]),
        device_transforms=cast(list[Resize], device_transforms),
    )
    latencies = np.array([_get_latency_seconds(model) for model in models])
    gpu_seconds = float(latencies[on_gpu].sum()) / _GPU_SPEEDUP
    cpu_seconds = float(latencies[np.invert(on_gpu)].sum()) + sum(cost.seconds for cost in costs.values())
    seconds_per_row, is_large = cpu_seconds + gpu_seconds, float(latencies.sum()) > _LARGE_MODEL_SECONDS
    config = StageConfig(
        batch_rows=_compute_batch_rows(pending_count, list(costs), seconds_per_row),
        seconds_per_row=seconds_per_row,
        isolated=True,
        io_bound=not (root.is_local or is_large),
        bytes_per_worker=(_LARGE_MODEL_WORKER_BYTES * is_large + _GPU_WORKER_BYTES * any(on_gpu)) or None,
        workers_per_gpu=_count_workers_per_gpu(sum(on_gpu), cpu_seconds, gpu_seconds) if any(on_gpu) else 0,
    )
    return ScoringStage(loading_stage, InferenceStage(packed, thresholds)), config


def should_use_gpu(
    model: StoredModel, listed_count: int, pending_count: int, decoding_cost: DecodingCost | None = None
) -> bool:
    """Return whether to score `model` on a GPU, which also takes over the decoding of JPEGs.

    GPUs and CPUs round differently, so the cost is estimated for this model alone and from
    `listed_count`: reruns then select the same device. An autoscaling cluster uses `pending_count`, so
    that a few new images do not start a GPU node.
    """
    executor = select_executor()
    image_count = pending_count if executor.can_autoscale() else listed_count
    jpeg_seconds = (decoding_cost or DecodingCost()).jpeg_seconds
    cpu_seconds = image_count * (_get_latency_seconds(model) + jpeg_seconds)
    return executor.should_use_gpu(cpu_seconds) and supports_gpu(model.card)


def measure_decoding_cost(
    root: Directory, transform: Preprocessing, entries: pa.Table, pending_count: int
) -> DecodingCost:
    """Time `transform` on evenly spaced `entries`, in a child process, because a file can crash it."""
    if pending_count < _MIN_IMAGES_TO_MEASURE:
        return DecodingCost()
    sample = entries.take(np.unique(np.linspace(0, len(entries) - 1, _SAMPLE_SIZE, dtype=int)))
    config = StageConfig(batch_rows=len(sample), seconds_per_row=DecodingCost().seconds, isolated=True)
    costs = pa.concat_tables(run_stage(_DecodingTimer(root, transform), sample, config, local_only=True))
    return DecodingCost(*(pc.mean(column).as_py() for column in costs.columns)) if costs else DecodingCost()


@dataclass
class _DecodingTimer:
    """Maps entries to the `DecodingCost` of each readable image."""

    root: Directory
    transform: Preprocessing

    def __call__(self, entries: pa.Table) -> pa.Table:
        images = ImageLoader(self.root).prefetch_images(entries.to_pylist())
        self.transform.resize_image(np.zeros((2, 2, 3), np.uint8), (2, 2))  # imports the resizer
        results = [image.load(partial(_time_decoding, self.transform)) for image in images]
        costs = [result.decoded._asdict() for result in results if isinstance(result, LoadedImage)]
        return pa.Table.from_pylist(costs, pa.schema(dict.fromkeys(DecodingCost._fields, pa.float64())))


def _time_decoding(transform: Preprocessing, data: bytes) -> DecodingCost:
    start_time = time.thread_time()
    decode_for_transforms(data, [transform])
    seconds = time.thread_time() - start_time
    return DecodingCost(seconds, seconds if parse_baseline_jpeg(data) else 0.0)


def _list_transforms(models: Sequence[StoredModel]) -> list[Preprocessing]:
    return list(dict.fromkeys(model.card.preprocessing for model in models))


def _get_latency_seconds(model: StoredModel) -> float:
    return (model.card.latency_ms or _DEFAULT_LATENCY_MS) / 1000


def _count_workers_per_gpu(model_count: int, cpu_seconds: float, gpu_seconds: float) -> int:
    """Return enough workers to keep a GPU busy, given one image's seconds. Each one loads every model."""
    return min(1 + math.ceil(cpu_seconds / gpu_seconds), max(_MAX_WORKERS_PER_GPU // model_count, 1))


def _compute_batch_rows(image_count: int, transforms: Sequence[Preprocessing], seconds_per_row: float) -> int:
    """Return a batch size that fits in memory, takes at most a second, and gives each core a batch."""
    memory_limit = MAX_BATCH_PIXELS / sum(transform.max_pixel_count for transform in transforms)
    parallelism_limit = max(image_count / cluster.count_local_cpus(), _MIN_BATCH_SECONDS / seconds_per_row)
    return math.ceil(min(MAX_BATCH_IMAGES, memory_limit, 1 / seconds_per_row, parallelism_limit))
