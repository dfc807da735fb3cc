"""Selection of the training backend: one local child process if that suffices, otherwise Ray Train."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib import import_module
from threading import Thread
from typing import TYPE_CHECKING

from boxscore.artifacts.schemas import Problem
from boxscore.core.progress import log_message, show_progress
from boxscore.errors import BoxscoreError
from boxscore.runtime import cluster
from boxscore.runtime.executors import select_executor
from boxscore.runtime.placement import Placement, allocate_workers
from boxscore.settings.train import TrainSettings
from boxscore.training.blocks import count_decoded_bytes, get_sizes_wh
from boxscore.training.config import TrainingData
from boxscore.training.estimates import TimeEstimate, assign_deadlines, describe_estimates, estimate_time
from boxscore.training.job import Event, Finished, LogMessage, Progress, TrainingJob
from boxscore.training.local import LocalTrainer

if TYPE_CHECKING:
    from boxscore.training.distributed import RayTrainer

_MIN_STEPS_TO_ESTIMATE = 250  # timing would add noticeably to a shorter job


class Launcher:
    """Call `plan_training`, then `train_models`, then `close`."""

    def __init__(self, settings: TrainSettings, *, has_trainable_models: bool) -> None:
        """Start importing torch, which takes seconds: in the local training process, or here for Ray."""
        needs_ray = settings.workers or select_executor().is_distributed or cluster.is_ray_running()
        self._trainer: LocalTrainer | RayTrainer | None = (
            LocalTrainer() if has_trainable_models and not needs_ray else None
        )
        if has_trainable_models and needs_ray and not settings.dry_run:
            Thread(target=import_module, args=["torch"]).start()
        self._settings, self._jobs = settings, list[TrainingJob]()
        self._estimates: list[TimeEstimate | None] = []
        self.problems: dict[str, Problem] = {}
        """The images that could not be read during training, by key."""

    def plan_training(self, jobs: Sequence[TrainingJob], data: TrainingData) -> str:
        """Select the backend and describe the plan. Raise `InputError` if it cannot be scheduled."""
        if not jobs:
            self.close()
            return "Nothing is left to train."
        self._data = data
        trainer, self._placement = self._select_trainer(jobs)
        backend_name = "This machine" if isinstance(trainer, LocalTrainer) else "Ray"
        resizes, settings = [job.config.resize for job in jobs], self._settings
        limit = settings.time_limit_seconds
        step_count = sum(job.config.epochs * job.config.epoch_images / job.config.batch_size for job in jobs)
        should_estimate = limit or step_count >= _MIN_STEPS_TO_ESTIMATE
        lines = [f"{backend_name} has {trainer.resources}.", f"Training {self._placement}:"]
        # Models with the same input size share a cache, and only one cache exists at a time.
        for job in sorted(jobs, key=lambda job: resizes.index(job.config.resize)):
            size = sum(count_decoded_bytes(rows, job.config.resize) for rows in (data.train, data.val))
            is_cached = (
                size <= trainer.get_cache_limit() if settings.cache == "auto" else settings.cache == "always"
            )
            self._jobs.append(
                replace(job, is_cached=is_cached, max_error_rate=settings.max_error_rate, time_limit=limit)
            )
            estimate = self._estimate_time(trainer, job) if should_estimate else None
            self._estimates.append(estimate)
            source = f"{math.ceil(size / 1e6):,} MB {'cached' if is_cached else 'streamed'}"
            lines.append(f"  {job.config}, {source}{f', {estimate}' if estimate else ''}")
        lines += describe_estimates(self._estimates, limit, self._placement.concurrent_model_count)
        return "\n".join(lines)

    def train_models(self) -> Iterator[tuple[str, BoxscoreError]]:
        """Train the planned models, and yield `(model_name, error)` for each failure. The others continue."""
        if self._trainer:
            jobs = assign_deadlines(self._jobs, self._estimates, self._placement.concurrent_model_count)
            yield from self._handle_events(self._trainer.train_models(jobs, self._data, self._placement))
        self.close()

    def close(self) -> None:
        """Stop the training processes, if there are any."""
        if self._trainer:
            self._trainer.close()
            self._trainer = None

    def _select_trainer(self, jobs: Sequence[TrainingJob]) -> tuple["LocalTrainer | RayTrainer", Placement]:
        workload = self._settings.workers, min(job.config.batch_size for job in jobs), len(jobs)
        if self._trainer:
            placement = allocate_workers(self._trainer.resources, *workload)
            if placement.concurrent_model_count == placement.worker_count == 1:
                return self._trainer, placement
            self.close()
        resources = cluster.connect_to_ray()
        if resources.gpus and not self._settings.dry_run and not cluster.has_usable_gpu():
            resources = resources.drop_gpus()
        from boxscore.training.distributed import RayTrainer

        self._trainer = RayTrainer(resources)
        return self._trainer, allocate_workers(resources, *workload)

    def _estimate_time(self, trainer: "LocalTrainer | RayTrainer", job: TrainingJob) -> TimeEstimate | None:
        train, val = self._data.train, self._data.val
        val_input_count = int(job.config.resize.count_model_inputs(get_sizes_wh(val)).sum())
        estimate = partial(estimate_time, job, self._placement, len(train) + len(val), val_input_count)
        return trainer.call_function(estimate, self._placement)

    def _handle_events(self, events: Iterable[tuple[str, Event]]) -> Iterator[tuple[str, BoxscoreError]]:
        with ExitStack() as stack:
            bars = {job.config.name: stack.enter_context(_ProgressBar()) for job in self._jobs}
            for name, event in events:
                match event:
                    case Progress():
                        bars[name].update_count(event)
                    case LogMessage(text):
                        log_message(text)
                    case Problem():
                        self.problems.setdefault(event.path, event)
                    case Finished(error):
                        bars[name].close()
                        if isinstance(error, OSError):
                            raise error
                        if error:
                            yield name, error


class _ProgressBar(ExitStack):
    """Displays one model's current stage. It opens at the first event, so the rate excludes start-up time."""

    _stage, _image_count = "", 0

    def update_count(self, progress: Progress) -> None:
        stage, image_count, total = progress
        if stage != self._stage or image_count < self._image_count:  # a new stage, or a restart
            self.close()
            self._advance = self.enter_context(show_progress(stage, total, initial_count=image_count))
            self._stage, self._image_count = stage, image_count
        if image_count > self._image_count:
            self._advance(image_count - self._image_count)
        self._image_count = image_count
        if image_count == total:
            self.close()
