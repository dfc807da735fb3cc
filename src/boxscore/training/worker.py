"""One worker's part in training a model: resume, fit and, on rank 0, store the result."""

import time
from collections.abc import Callable

from boxscore.artifacts.model_cards import get_model_key
from boxscore.artifacts.tensorboard import get_tensorboard_key, serialize_tensorboard_events
from boxscore.training import loop
from boxscore.training.collectives import DistributedContext
from boxscore.training.export import export_model_artifacts
from boxscore.training.job import EmitEvent, LogMessage, Progress, TrainingJob
from boxscore.training.splits import Splits
from boxscore.training.state import TrainingState

_PROGRESS_INTERVAL_SECONDS = 0.5


def train_model(
    job: TrainingJob,
    splits: Splits,
    context: DistributedContext,
    emit_event: EmitEvent,
    report_metrics: Callable[[dict[str, float]], None] = lambda metrics: None,
) -> TrainingState:
    """Train `job`, from its checkpoint if it has one. Each rank calls `report_metrics` after each epoch."""
    name, output_directory = job.config.name, job.output_directory
    state = loop.initialize_state(job.config, job.weights.data, context.device)
    if output_directory.has_key(job.checkpoint.key):
        state.load_checkpoint(output_directory.read(job.checkpoint.key))
        if context.is_main_process:
            step = f" and step {state.epoch_step}" if state.epoch_step else ""
            emit_event(LogMessage(f"{name}: resuming after epoch {len(state.history)}{step}"))
    context.all_gather_objects(None)  # a barrier, because rank 0 replaces and finally deletes the checkpoint
    observer = _CheckpointingObserver(job, emit_event) if context.is_main_process else loop.Observer()
    loop.fit_model(state, job.config, splits, context, observer, job.deadline, report_metrics)

    if context.is_main_process:
        for file, data in export_model_artifacts(state, job, splits).items():
            output_directory.write(get_model_key(name, file), data)
        output_directory.remove_key(job.checkpoint.key)
        emit_event(LogMessage(f"{name}: kept epoch {state.best_epoch}"))
    return state


class _CheckpointingObserver(loop.Observer):
    """Emits rank 0's progress events, and writes the checkpoints and the TensorBoard log."""

    def __init__(self, job: TrainingJob, emit_event: EmitEvent) -> None:
        self._job, self._config, self._emit_event = job, job.config, emit_event
        self._progress_time, self._checkpoint_time = 0.0, time.monotonic()

    def on_features_computed(self, image_count: int, total: int) -> None:
        self._emit_event(Progress(f"Features of {self._config.name}", image_count, total))

    def on_progress(self, schedule_fraction: float) -> None:
        if schedule_fraction >= 1 or time.monotonic() - self._progress_time > _PROGRESS_INTERVAL_SECONDS:
            self._progress_time, total = time.monotonic(), self._config.epochs * self._config.epoch_images
            image_count = round(min(schedule_fraction, 1) * total)
            self._emit_event(Progress(f"Training {self._config.name}", image_count, total))

    def on_step_start(self, state: TrainingState) -> None:
        if state.epoch_step and time.monotonic() - self._checkpoint_time > self._job.checkpoint_seconds:
            self._write_checkpoint(state)

    def on_epoch_end(self, state: TrainingState) -> None:
        name, row = self._config.name, state.history[-1]
        self._write_checkpoint(state)
        events = serialize_tensorboard_events(state.history)
        self._job.output_directory.write(get_tensorboard_key(name), events)
        message = (
            f"{name} epoch {row['epoch']}/{self._config.epochs}: loss {row['train_loss']:.4g}, "
            f"val IoU {row['val_iou']:.3f}, mAP {row['val_map']:.3f}, accuracy {row['val_accuracy']:.1%}, "
            f"{row['seconds']:.1f} s"
        )
        self._emit_event(LogMessage(message))

    def _write_checkpoint(self, state: TrainingState) -> None:
        self._job.output_directory.write(self._job.checkpoint.key, state.to_bytes())
        self._checkpoint_time = time.monotonic()
