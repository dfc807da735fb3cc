"""The settings of `boxscore train`."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from boxscore.settings.base import Location, NamedLocations, Names
from boxscore.settings.data import DataSettings
from boxscore.settings.presets import Preset
from boxscore.settings.ranking import OutputSettings, RankSettings
from boxscore.settings.synth import SynthSettings


def _validate_preset_name(name: str) -> str:
    """Require a valid directory name that differs from the reserved model names."""
    if not re.fullmatch(r"\w[\w.-]*", name) or name in ("constant", "best", "all"):
        raise ValueError("use only letters, digits, dots and hyphens; constant, best and all are reserved")
    return name


def _parse_duration(text: str) -> float:
    """Return the seconds of a duration such as `90s`, `20m` or `1h30m`."""
    parts = re.findall(r"([0-9]+(?:\.[0-9]+)?)([hms])", text)
    seconds = sum(float(number) * {"h": 3600, "m": 60, "s": 1}[unit] for number, unit in parts)
    if not 1 <= seconds <= 1e9 or "".join(map("".join, parts)) != text:
        raise ValueError("specify a duration of at least 1s, with a unit, such as 90s, 20m or 1h30m")
    return seconds


def _validate_duration(text: str) -> str:
    _parse_duration(text)
    return text


def _validate_synth_settings(values: dict[str, Any]) -> dict[str, Any]:
    SynthSettings.from_values({"out": "", **values}, origin="synth")
    return values


class TrainSettings(OutputSettings, RankSettings, DataSettings):
    out: Location | None = None
    """The output directory for the models, predictions and report. Default: runs/NAME, where NAME is the
    dataset's name.
    """
    models: Names = Field(["mobilenetv2", "resnet18", "resnet50"], min_length=1)
    """The models to train: comma-separated preset names, timm model names, or detector checkpoints
    (`hf:ORG/NAME` or a directory). `boxscore models` lists the presets.
    """
    init: Location | None = None
    """An earlier run to continue from. Each model starts from that run's weights, and its images keep their
    splits. The default `models` and input sizes are that run's, with a shorter schedule.
    """
    epochs: int | None = Field(None, ge=1)
    """The number of training epochs. Default: derived from the number of training images."""
    time_limit: Annotated[str, AfterValidator(_validate_duration)] | None = None
    """The total training time of all models, such as `20m` or `1h30m`. Their schedules, including the
    learning-rate decay, are shortened to fit. Default: no limit.
    """
    size: int | None = Field(None, ge=32, le=2048)
    """The input resolution: images are resized to about `size` × `size` pixels. Default: derived from the
    sizes of the boxes.
    """
    tiles: bool | None = None
    """Cover each image with overlapping tiles. Default: only if the objects are too small for a whole-image
    input.
    """
    cache: Literal["auto", "always", "never"] = "auto"
    """Decode the images once and keep them in each worker's memory (`always`), or stream them from storage in
    every epoch (`never`). `auto` caches a dataset that fits.
    """
    workers: int | None = Field(None, ge=1)
    """The maximum number of data-parallel Ray Train workers per model. Default: derived from the available
    GPUs or CPUs.
    """
    dry_run: bool = False
    """Check the dataset and print the plan, without training or changing the output."""
    seed: int | None = Field(None, ge=0)
    """The random seed for the head's initial weights, the image order and the augmentation. Default: 0."""
    flip: bool | None = None
    """Randomly flip training images horizontally, except those with classes that are found to be mirror
    images. Default: on.
    """
    weights: NamedLocations = Field(default_factory=list)
    """NAME=FILE initializes the model NAME from FILE: a backbone's weights, or a run's `model.safetensors`.
    NAME=random trains it from scratch.
    """
    synth: Annotated[dict[str, Any], AfterValidator(_validate_synth_settings)] | None = None
    """Settings for `boxscore synth`. If no `data` is given, a synthetic dataset is generated with them and
    used for training.
    """
    presets: dict[Annotated[str, AfterValidator(_validate_preset_name)], Preset] = Field(default_factory=dict)
    """Custom presets by name. Each defines a backbone, a detection head and a training recipe."""

    @property
    def time_limit_seconds(self) -> float | None:
        return _parse_duration(self.time_limit) if self.time_limit else None
