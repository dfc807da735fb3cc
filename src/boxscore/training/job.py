"""The job that the driver sends to a model's workers, and the events that they send back."""

import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow.compute as pc

from boxscore.artifacts.schemas import Problem
from boxscore.errors import BoxscoreError
from boxscore.models.weights import Weights
from boxscore.storage import WORK_DIRECTORY, Directory
from boxscore.training.config import TrainingConfig

CHECKPOINT_DIRECTORY = f"{WORK_DIRECTORY}/checkpoints"
_MAX_CONSECUTIVE_CRASHES = 4

WORKER_ENVIRONMENT = {
    # OpenMP's default spin-wait is very slow when other processes compete for the CPUs.
    "GOMP_SPINCOUNT": "10000",
    # glibc returns large blocks to the kernel, and every step would fault them in again. Only its main
    # arena keeps blocks above 64 MB, and Ray trains on another thread.
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_THRESHOLD_": str(1 << 31),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 32),
}


class CheckpointFile(NamedTuple):
    directory: Directory
    key: str

    def read_version(self) -> str:
        """Return a value that changes with each write, or "" if the file does not exist."""
        files = self.directory.list_files(self.key.rpartition("/")[0])
        return "".join(files.filter(pc.field("path") == self.key)["version"].to_pylist())

    def compute_shuffle_seed(self, seed: int) -> int:
        """Return `seed` for a new run, and another seed after a resume, whose stream must not repeat."""
        return zlib.crc32(self.read_version().encode()) + seed


@dataclass(frozen=True)
class TrainingJob:
    """Everything that a worker needs to train and store one model, except the rows of the dataset."""

    config: TrainingConfig
    root: Directory
    """The dataset's directory."""
    output_directory: Directory
    weights: Weights
    class_rules: dict[str, Any] = field(default_factory=dict)
    is_cached: bool = True
    """Whether the images are decoded once and kept in memory, instead of once per epoch."""
    max_error_rate: float = 0
    checkpoint_seconds: float = field(
        default_factory=lambda: float(os.environ.get("BOXSCORE_CHECKPOINT_SECONDS", 120))
    )
    """The interval between checkpoints inside an epoch."""
    time_limit: float | None = None
    """The `--time-limit` of all models, in seconds."""
    deadline: float | None = None
    """The Unix time at which the schedules must end."""

    @property
    def checkpoint(self) -> CheckpointFile:
        config = self.config
        key = f"{CHECKPOINT_DIRECTORY}/{config.data_id}/{config.name}/{config.config_id}.safetensors"
        return CheckpointFile(self.output_directory, key)


class CrashCounter:
    """Limits a model's restarts. A new checkpoint resets the count, so a long job survives any number."""

    def __init__(self, job: TrainingJob) -> None:
        self._name, self._checkpoint, self._version, self._count = job.config.name, job.checkpoint, "", 0

    def record_crash(self, reason: str) -> "LogMessage":
        """Return the message that announces the retry. Raise `BoxscoreError` if there must be none."""
        version = self._checkpoint.read_version()
        self._count, self._version = self._count + 1 if version == self._version else 1, version
        if self._count == _MAX_CONSECUTIVE_CRASHES:
            raise BoxscoreError(f"its workers crashed {self._count} consecutive times: {reason}")
        return LogMessage(f"{self._name}: retrying, because its workers crashed: {reason}")


class Progress(NamedTuple):
    """The cumulative number of images that `stage` has processed."""

    stage: str
    image_count: int
    total: int


class LogMessage(NamedTuple):
    text: str


class Finished(NamedTuple):
    """A model's last event. An `OSError` comes from storage, so it would fail every model."""

    error: BoxscoreError | OSError | None = None


Event = Progress | LogMessage | Problem | Finished
EmitEvent = Callable[[Event], None]
