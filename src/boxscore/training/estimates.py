"""Estimates of training time from a few timed steps, and the division of a time limit between models."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from boxscore.runtime.placement import Placement
from boxscore.training.job import TrainingJob
from boxscore.training.schedule import compute_input_wh

_MAX_CPU_BATCH_PIXELS = 1 << 20  # beyond this, a CPU's time is proportional to the batch size
_MIN_CALLS, _MAX_CALLS, _MAX_TIMING_SECONDS = 2, 8, 1.5
# Some schedules depend on the epoch count. It errs on the high side, because the deadline ends them anyway.
_EPOCH_MARGIN = 1.5
_MIN_SHARE_FRACTION = 0.5


class TimeEstimate(NamedTuple):
    seconds: float
    """For all epochs, including their validation."""
    validation_seconds: float
    """For one validation."""

    def __str__(self) -> str:
        return f"about {format_duration(self.seconds)}"


def estimate_time(
    job: TrainingJob, placement: Placement, image_count: int, val_input_count: int
) -> TimeEstimate | None:
    """Time `job`'s network on one worker's hardware. Return None for a method without gradient steps."""
    import torch

    from boxscore.models.geometry import Targets
    from boxscore.training.autocast import create_autocast
    from boxscore.training.collectives import DistributedContext
    from boxscore.training.features import HeadOnlyNetwork, count_features, should_cache_features
    from boxscore.training.loop import initialize_state
    from boxscore.training.step import TrainingStep

    config, device = job.config, torch.device("cuda" if placement.on_gpus else "cpu")
    state = initialize_state(config, job.weights.data, device)
    network, autocast = state.network, create_autocast(state.network, device)
    if not network.uses_gradient_descent:
        return None
    width, height = config.resize.width, config.resize.height
    count = math.ceil(config.batch_size / placement.worker_count)
    count = count if placement.on_gpus else min(count, max(_MAX_CPU_BATCH_PIXELS // (width * height), 2))
    inputs = torch.randint(256, (count, height, width, 3), dtype=torch.uint8, device=device)
    box = torch.tensor([width, height, 3 * width, 3 * height], device=device) / 4
    labels = torch.zeros(count, 1, dtype=torch.long, device=device)
    targets = Targets(box.repeat(count, 1, 1), labels, labels.bool())

    def time_inference() -> float:
        with torch.no_grad(), autocast():
            return _time_call(lambda: network.eval().evaluate_batch(inputs, targets)) / count

    feature_seconds = 0.0
    if should_cache_features(network, config, image_count):
        feature_seconds = time_inference() * image_count
        network, inputs = HeadOnlyNetwork(network), torch.rand(count, count_features(network), device=device)
    validation_seconds = time_inference() * val_input_count
    step = TrainingStep(replace(state, network=network.train()), config, DistributedContext(device), autocast)
    # The steps are timed at the final input size. Progressive resizing makes earlier ones cheaper.
    areas = [math.prod(compute_input_wh(config, fraction)) for fraction in np.linspace(0, 0.99, 20)]
    step_seconds = _time_call(lambda: step(inputs, targets, 0.99).item())
    sample_seconds = step_seconds / count * np.mean(areas) / areas[-1]
    seconds = feature_seconds + config.epochs * (sample_seconds * config.epoch_images + validation_seconds)
    return TimeEstimate(float(seconds) / placement.worker_count, validation_seconds / placement.worker_count)


def _time_call(function: Callable[[], object]) -> float:
    """Return the shortest duration of a few calls, because the first ones allocate and compile."""
    durations: list[float] = []
    while len(durations) < (_MAX_CALLS if sum(durations[1:]) < _MAX_TIMING_SECONDS else _MIN_CALLS):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def _compute_time_shares(
    estimates: Sequence[TimeEstimate | None], seconds: float, concurrent_count: int
) -> list[float]:
    """Divide `seconds` between models in proportion to their `estimates`. None counts as the mean."""
    mean = np.mean([estimate.seconds for estimate in estimates if estimate] or [1])
    weights = np.array([estimate.seconds if estimate else mean for estimate in estimates])
    return (seconds * np.minimum(concurrent_count * weights / weights.sum(), 1)).tolist()


def assign_deadlines(
    jobs: Sequence[TrainingJob], estimates: Sequence[TimeEstimate | None], concurrent_count: int
) -> Iterator[TrainingJob]:
    """Yield each of `jobs`, when it can start, with a deadline for its share of the remaining time."""
    if not (limit := jobs[0].time_limit):
        yield from jobs
        return
    end_time, planned_shares = time.time() + limit, _compute_time_shares(estimates, limit, concurrent_count)
    for index, (job, estimate) in enumerate(zip(jobs, estimates, strict=True)):
        share = _compute_time_shares(estimates[index:], end_time - time.time(), concurrent_count)[0]
        share = max(share, _MIN_SHARE_FRACTION * planned_shares[index])  # even if earlier exports overran
        epochs = job.config.epochs
        if estimate and not job.checkpoint.read_version():  # a resumed model may be past the smaller count
            epochs = min(epochs, math.ceil(_EPOCH_MARGIN * epochs * share / estimate.seconds))
        share = max(share - (estimate.validation_seconds if estimate else 0), _MIN_SHARE_FRACTION * share)
        yield replace(job, config=replace(job.config, epochs=epochs), deadline=time.time() + share)


def describe_estimates(
    estimates: Sequence[TimeEstimate | None], limit: float | None, concurrent_count: int
) -> list[str]:
    """Return the plan's line about the total time, if it is known."""
    if not (durations := [estimate.seconds for estimate in estimates if estimate]):
        return []
    total = max(sum(durations) / concurrent_count, *durations)
    if limit and total > limit:
        durations_text = f"from about {format_duration(total)} to {format_duration(limit)}"
        return [f"The schedules are shortened {durations_text}."]
    hint = "" if limit else " --time-limit shortens it."
    return [f"The estimated training time is {format_duration(total)}.{hint}"]


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{math.ceil(seconds)} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"
