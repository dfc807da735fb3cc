"""Resolution of `--models` and `--weights`. An invalid name is rejected before any image is read."""

from dataclasses import dataclass

from boxscore.errors import BoxscoreError, InputError
from boxscore.inference.engines import PackedModel
from boxscore.models.names import PRETRAINED_DETECTORS
from boxscore.models.presets import resolve_preset
from boxscore.models.pretrained import fetch_pretrained_model
from boxscore.models.transformer.checkpoints import derive_model_name, is_checkpoint
from boxscore.models.weights import Weights, load_user_weights
from boxscore.settings.import_model import RESERVED_NAMES
from boxscore.settings.presets import Preset
from boxscore.settings.train import TrainSettings
from boxscore.storage import Directory


@dataclass(frozen=True)
class RequestedModels:
    presets: dict[str, Preset]
    """The models to train."""
    user_weights: dict[str, Weights]
    pretrained_detectors: list[PackedModel]
    """The models that are ranked without training."""
    fetch_errors: dict[str, BoxscoreError]
    """The error for each model whose checkpoint could not be downloaded."""


def list_trainable_names(settings: TrainSettings) -> list[str]:
    return [name for name in settings.models if name in settings.presets or name not in PRETRAINED_DETECTORS]


def resolve_requested_models(settings: TrainSettings, output_directory: Directory) -> RequestedModels:
    values_by_name = _get_values_by_model_name(settings)
    weights = load_user_weights(settings.weights, [*values_by_name])
    trainable_values = list_trainable_names(settings)
    presets, detectors, fetch_errors = {}, [], {}
    for name, value in values_by_name.items():
        try:
            if value in trainable_values:
                presets[name] = _resolve_preset_with_flags(value, settings)
            else:
                card, content = fetch_pretrained_model(name, weights.get(name))
                detectors.append(PackedModel(output_directory, card, content, on_gpu=False))
        except InputError:
            raise
        except BoxscoreError as error:
            fetch_errors[name] = error
    return RequestedModels(presets, weights, detectors, fetch_errors)


def _get_values_by_model_name(settings: TrainSettings) -> dict[str, str]:
    """Return the values of `--models` by model name. Only a checkpoint's location differs from its name."""
    values_by_name: dict[str, str] = {}
    for value in settings.models:
        name = derive_model_name(value) if is_checkpoint(value) else value
        if name != value and name in (*RESERVED_NAMES, *PRETRAINED_DETECTORS):
            conflict = "is reserved"
        elif values_by_name.setdefault(name, value) != value:
            conflict = f"is also that of {values_by_name[name]}"
        else:
            continue
        raise InputError(
            f"The name of --models {value}, {name!r}, {conflict}. Define a preset with another name, and the "
            "checkpoint as its backbone."
        )
    return values_by_name


def _resolve_preset_with_flags(name: str, settings: TrainSettings) -> Preset:
    """Return the preset `name`, with its recipe overridden by the command's settings."""
    preset = resolve_preset(name, settings.presets)
    overrides = settings.model_dump(include={"epochs", "size", "seed", "flip", "tiles"}, exclude_none=True)
    return preset.model_copy(update={"recipe": preset.recipe.model_copy(update=overrides)})
