"""The training loop of every preset: train, validate, keep the best weights. It does not depend on Ray."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from boxscore.errors import NonRetryableError
from boxscore.models.geometry import Targets
from boxscore.models.network import Network, TrainableDetector, TrainingSet
from boxscore.models.transfer import create_initial_network
from boxscore.training.autocast import (
    Autocast,
    create_autocast,
    select_autocast_dtype,
    should_use_channels_first,
)
from boxscore.training.batches import count_steps_per_epoch, iter_batches
from boxscore.training.blocks import Block
from boxscore.training.collectives import DistributedContext
from boxscore.training.config import TrainingConfig
from boxscore.training.features import HeadOnlyNetwork, compute_feature_cache, should_cache_features
from boxscore.training.optimizers import create_optimizers, estimate_backbone_lr_multiplier
from boxscore.training.schedule import compute_lr_factor
from boxscore.training.splits import Splits
from boxscore.training.state import TrainingState
from boxscore.training.step import TrainingStep
from boxscore.training.validation import ValidationResult, evaluate_block, summarize_results
from boxscore.training.weight_average import WeightAverage

_PREVIEW_INTERVAL_EPOCHS = 2
_VAL_SCORE_NOISE = 0.15
"""Divided by the square root of the validation image count, the tolerance within which two scores tie."""


class Observer:
    """Receives the loop's progress. This base class ignores it."""

    def on_features_computed(self, image_count: int, total: int) -> None:
        """Receive the number of images whose frozen-backbone features are cached so far."""

    def on_progress(self, schedule_fraction: float) -> None:
        """Receive the completed fraction of all epochs."""

    def on_step_start(self, state: TrainingState) -> None:
        """Receive the `state` before a gradient step, from which training can resume."""

    def on_epoch_end(self, state: TrainingState) -> None:
        """Receive the `state` after an epoch's validation."""


def initialize_state(config: TrainingConfig, weights: bytes | None, device: torch.device) -> TrainingState:
    """Build the network and its optimizers on `device`. `weights` is the initial weights' file, or None."""
    recipe = config.recipe
    torch.manual_seed(recipe.seed)
    network = create_initial_network(config.spec, weights, config.classes, config.source_classes)
    if isinstance(network, Network):
        network.backbone.freeze_layers(
            recipe.frozen_stride or 0, statistics=bool(weights and recipe.frozen_statistics)
        )
    network.channels_first = should_use_channels_first(network, device)
    memory_format = torch.contiguous_format if network.channels_first else torch.channels_last
    network.to(device, memory_format=memory_format)  # type: ignore[call-overload]
    scaler = torch.amp.GradScaler(device.type, enabled=select_autocast_dtype(device) == torch.float16)
    backbone_rate = recipe.backbone_rate
    if backbone_rate is None:
        backbone_rate = estimate_backbone_lr_multiplier(network.backbone)
    optimizers = create_optimizers(network, recipe, backbone_rate)
    average = None
    if recipe.ema_decay and network.uses_gradient_descent:
        average = WeightAverage(network, recipe.ema_decay, recipe.ema_warmup_steps)
    return TrainingState(network, optimizers, scaler, backbone_rate, average)


class TimeLimit:
    """Measures the progress that the schedules need in order to end at the Unix time `deadline`."""

    def __init__(self, deadline: float | None, start_fraction: float, context: DistributedContext) -> None:
        self._deadline, self._start_fraction, self._context = deadline, start_fraction, context
        self._start_time: float | None = None

    def measure_fraction(self) -> float:
        """Return the same fraction on all ranks. Time counts from the first call, after the warm-up step."""
        if self._deadline is None:
            return 0
        now = time.time()
        self._start_time = self._start_time or now
        elapsed = (
            (now - self._start_time) / (self._deadline - self._start_time) if now < self._deadline else 1
        )
        return self._context.all_gather_objects(1 - (1 - elapsed) * (1 - self._start_fraction))[0]


def fit_model(
    state: TrainingState,
    config: TrainingConfig,
    splits: Splits,
    context: DistributedContext,
    observer: Observer,
    deadline: float | None = None,
    report_metrics: Callable[[dict[str, float]], None] = lambda metrics: None,
) -> None:
    """Train `state` to the end of its schedules or to `deadline`, then load the best epoch's weights."""
    start_time = time.perf_counter()
    network, autocast = state.network, create_autocast(state.network, context.device)
    if should_cache_features(network, config, splits.image_count):
        with autocast():
            splits = compute_feature_cache(network, splits, context, observer.on_features_computed)
        network = HeadOnlyNetwork(network)
    step = TrainingStep(replace(state, network=network), config, context, autocast)
    step_count = count_steps_per_epoch(config)
    steps = range(len(state.history) * step_count + state.epoch_step, config.epochs * step_count)
    batches = iter_batches(splits.train, config, context, steps)
    time_limit = TimeLimit(deadline, state.schedule_fraction, context)
    training_set = TrainingSet(
        lambda process: context.map_shards(lambda b: process(b.to_batch()), splits.train.iter_shard(context)),
        splits.train.partition.block_count,
        config.recipe.flip and not config.sensitive_classes.flip,
        autocast,
        lambda fraction: observer.on_progress((len(state.history) + fraction) / config.epochs),
    )

    while not _is_finished(state, config):
        epoch, previous_seconds = len(state.history) + 1, state.epoch_seconds
        seeds = np.random.SeedSequence([config.recipe.seed, epoch, context.rank, state.epoch_step])
        torch.manual_seed(int(seeds.generate_state(1)[0]))

        # `fit_epoch` calls `train_one_epoch`, unless the detector overrides it with its own solver.
        row = network.fit_epoch(
            partial(train_one_epoch, state, step, batches, config, context, observer, time_limit),
            training_set,
        )
        _check_loss_is_finite("train_loss", row["train_loss"], epoch, config)

        with state.average.use_averages() if state.average else nullcontext():
            if state.average:
                context.sync_batch_norm_buffers(network)
            val = evaluate_model(network, splits.val.iter_shard(context), config, context, autocast)
            first_block = islice(splits.train, 1 if context.is_main_process else 0)
            train = evaluate_model(network, first_block, config, context, autocast)
            _check_loss_is_finite("val_loss", val.loss, epoch, config)

            state.history.append(
                row
                | {"epoch": epoch, "seconds": previous_seconds + time.perf_counter() - start_time}
                | {"train_iou": train.metrics.mean_iou, "train_accuracy": train.metrics.accuracy}
                | {
                    "val_loss": val.loss,
                    "val_iou": val.metrics.mean_iou,
                    "val_accuracy": val.metrics.accuracy,
                }
                | {"val_map": val.metrics.map}
                | {"previews": val.previews if epoch % _PREVIEW_INTERVAL_EPOCHS == 0 else None}
            )
            state.epoch_step, state.epoch_seconds = 0, 0.0
            val_image_count = splits.val.partition.image_count
            if not config.recipe.keep_best or _is_within_noise_of_best(state.history, val_image_count):
                state.save_best_weights()
        observer.on_epoch_end(state)
        report_metrics({name: value for name, value in state.history[-1].items() if name != "previews"})
        start_time = time.perf_counter()
    state.network.load_state_dict(state.best_weights)


def train_one_epoch(
    state: TrainingState,
    step: TrainingStep,
    batches: Iterator[tuple[Tensor, Targets]],
    config: TrainingConfig,
    context: DistributedContext,
    observer: Observer,
    time_limit: TimeLimit,
) -> dict[str, float]:
    """Take the epoch's remaining gradient steps, and return the training columns of its history row."""
    step_count, first_step = count_steps_per_epoch(config), state.epoch_step
    total_loss, data_wait_seconds = torch.zeros((), device=context.device), 0.0
    step.network.train()
    step_end_time = time.perf_counter()
    for images, targets in islice(batches, step_count - first_step):
        data_wait_seconds += time.perf_counter() - step_end_time
        observer.on_step_start(state)
        step_fraction = (len(state.history) + (state.epoch_step + 0.5) / step_count) / config.epochs
        progress_fraction = max(step_fraction, state.schedule_fraction)
        total_loss += step(images, targets, progress_fraction)

        state.epoch_step += 1
        if state.average:
            state.average.update_tensors(len(state.history) * step_count + state.epoch_step)
        step_start_time, step_end_time = step_end_time, time.perf_counter()
        state.epoch_seconds += step_end_time - step_start_time
        step_fraction = (len(state.history) + state.epoch_step / step_count) / config.epochs
        state.schedule_fraction = max(state.schedule_fraction, step_fraction, time_limit.measure_fraction())
        observer.on_progress(state.schedule_fraction)
        if state.schedule_fraction >= 1:
            break
    context.sync_batch_norm_buffers(step.network)

    mean_loss = total_loss.item() / (state.epoch_step - first_step)
    return {
        "train_loss": float(np.mean(context.all_gather_objects(mean_loss))),
        "learning_rate": config.recipe.learning_rate * compute_lr_factor(config, progress_fraction),
        "data_wait_seconds": data_wait_seconds,
    }


def evaluate_model(
    network: TrainableDetector,
    blocks: Iterable[Block],
    config: TrainingConfig,
    context: DistributedContext,
    autocast: Autocast,
) -> ValidationResult:
    """Compute the loss, metrics and previews over the `blocks` of all ranks. Each image counts once."""
    network.eval()
    results = context.map_shards(partial(evaluate_block, network, context.device, autocast), blocks)
    return summarize_results(results, config.classes)


def _check_loss_is_finite(loss_name: str, loss: float | None, epoch: int, config: TrainingConfig) -> None:
    if loss is not None and not math.isfinite(loss):
        raise NonRetryableError(
            f"{loss_name}={loss} in epoch {epoch} with learning_rate={config.recipe.learning_rate:g}. "
            "Reduce the recipe's learning_rate."
        )


def _is_within_noise_of_best(history: list[dict[str, Any]], val_image_count: int) -> bool:
    """Return whether the last epoch's validation score is within sampling noise of the best score.

    The last epoch is then preferred, because it has had more training.
    """
    scores = [(row["val_map"] + row["val_iou"]) / 2 for row in history]
    return scores[-1] >= max(scores) - _VAL_SCORE_NOISE / math.sqrt(val_image_count)


def _is_finished(state: TrainingState, config: TrainingConfig) -> bool:
    """Return whether the schedules have ended, or `max(5, epochs // 2)` epochs have passed since the best.

    That interval is long because much of the gain comes late, as the learning rate decays.
    """
    is_stagnant = len(state.history) - state.best_epoch >= max(5, config.epochs // 2)
    return len(state.history) >= config.epochs or state.schedule_fraction >= 1 or is_stagnant
