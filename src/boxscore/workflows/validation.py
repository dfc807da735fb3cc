"""Argument validation that needs no heavy import, so that a mistake is reported immediately."""

import glob
import os
from collections import Counter

from boxscore.errors import InputError
from boxscore.models.names import PRETRAINED_DETECTORS, list_trained_models, validate_model_names
from boxscore.settings.base import Settings
from boxscore.settings.data import DataSettings
from boxscore.settings.results import EvaluateSettings, QuerySettings
from boxscore.settings.score import ScoreSettings
from boxscore.settings.train import TrainSettings
from boxscore.storage import Directory

_INPUT_DESCRIPTIONS = {
    "data": "a directory, ZIP file or URL with images",
    "more_data": "a directory, ZIP file or URL with images",
    "run": "the --out directory of train",
    "results": "the --out directory of train, score, evaluate or inspect",
    "to": "the --out directory of score",
    "on": "a directory, ZIP file or URL with labelled images",
    "sprites": "a directory of images",
    "backgrounds": "a directory of images",
}


def validate_arguments(settings: Settings) -> None:
    """Raise `InputError` for a missing local input, or for settings that conflict or have no effect."""
    if isinstance(settings, DataSettings) and not settings.data and getattr(settings, "synth", None) is None:
        raise InputError(
            f"No data was given. Specify {_INPUT_DESCRIPTIONS['data']}, as the argument or with --data."
        )
    for name, description in _INPUT_DESCRIPTIONS.items():
        if name == "run" and _has_local_promotions(settings):  # the promoted model outlives its run
            continue
        locations = getattr(settings, name, None) or []
        for directory in map(Directory, [locations] if isinstance(locations, str) else locations):
            is_pattern = isinstance(settings, QuerySettings) and glob.has_magic(directory.url)
            if directory.is_local and not (is_pattern or os.path.exists(directory.url)):
                raise InputError(f"{directory} does not exist. `{name}` must be {description}.")
    if isinstance(settings, DataSettings) and settings.format == "images" and settings.annotations:
        raise InputError(
            f"annotations={settings.annotations!r} has no effect with format='images', which ignores all "
            "labels. Remove one of them."
        )
    if isinstance(settings, DataSettings) and settings.more_data:
        _validate_more_data(settings)
    if isinstance(settings, ScoreSettings | EvaluateSettings):
        _validate_no_split_settings(settings)
    if isinstance(settings, TrainSettings | ScoreSettings):
        _validate_unique_weights(settings.weights, settings.models)
    if isinstance(settings, ScoreSettings):
        _validate_scoring_models(settings)


def _has_local_promotions(settings: Settings) -> bool:
    out = settings.out if isinstance(settings, ScoreSettings) else None
    return out is not None and os.path.exists(Directory(out).get_uri("promotions"))


def _validate_more_data(settings: DataSettings) -> None:
    if isinstance(settings, ScoreSettings | EvaluateSettings):
        raise InputError(
            f"more_data={settings.more_data!r} applies only to train and inspect. Pass one dataset, or the "
            "directory that contains all of them."
        )
    if settings.annotations or not settings.data:
        raise InputError(
            f"more_data={settings.more_data!r} requires `data`, and cannot be combined with --annotations. "
            "Pass datasets that each contain their own labels."
        )


def _validate_no_split_settings(settings: DataSettings) -> None:
    """Reject non-default split settings. The pipeline file in a report states the defaults."""
    if split_settings := settings.model_dump(include={"split_by", "split_seed"}, exclude_defaults=True):
        name, value = next(iter(split_settings.items()))
        raise InputError(
            f"{name}={value!r} has no effect: score and evaluate use the dataset's own splits and assign "
            f"none. Remove {name}; it applies to train and inspect."
        )


def _validate_unique_weights(weights: list[str], models: list[str]) -> None:
    """Reject two weights for one model. A value without `NAME=` applies to the only model."""
    names = [pair.partition("=")[0] if "=" in pair else ",".join(models) for pair in weights]
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise InputError(f"--weights is given {count} times for {name}. Give one NAME=FILE per model.")


def _validate_scoring_models(settings: ScoreSettings) -> None:
    if not (settings.run or set(settings.models or [""]) <= PRETRAINED_DETECTORS.keys()):
        raise InputError(
            "--run is required: boxscore score DATA --run RUN. "
            f"Only --models {' and '.join(PRETRAINED_DETECTORS)} need no run."
        )
    runs = [Directory(run) for run in settings.run]
    trained_names = list_trained_models(runs)
    # Remote or empty runs are validated when the workflow opens them.
    if trained_names and all(run.is_local for run in runs):
        validate_model_names(settings.models, [*trained_names, *PRETRAINED_DETECTORS], runs)
