"""Recognition of a repeated `train` command, whose models an earlier release trained with other defaults."""

from typing import Any

from boxscore.artifacts.execution import read_settings
from boxscore.settings.presets import Recipe
from boxscore.settings.train import TrainSettings
from boxscore.storage import Directory


def list_repeated_models(settings: TrainSettings, output_directory: Directory) -> list[str]:
    """Return the models that `settings` and the last `train` into `output_directory` request alike.

    A newly added `--overwrite` repeats nothing: it asks for the current defaults.
    """
    if not (stored := read_settings(output_directory)):
        return []
    previous, current = stored.settings, settings.model_dump(mode="json")
    flag_names = [*current.keys() & Recipe.model_fields.keys(), "init"]
    if any(previous.get(name) != current[name] for name in flag_names):
        return []
    if settings.overwrite and not previous.get("overwrite"):
        return []
    # A stored preset includes the defaults of its release, so only the keys that the user sets are compared.
    presets = settings.model_dump(mode="json", exclude_unset=True).get("presets", {})
    return [
        name
        for name in settings.models
        if name in previous.get("models", ())
        and _select_weights(previous, name) == _select_weights(current, name)
        and _is_subset(presets.get(name), previous.get("presets", {}).get(name))
    ]


def _select_weights(values: dict[str, Any], name: str) -> list[str]:
    """Return the `--weights` files of the model `name`. A value without `NAME=` is for the only model."""
    pairs = (pair.split("=", 1) for pair in values.get("weights", ()))
    return [file for *names, file in pairs if names in ([], [name])]


def _is_subset(value: Any, other: Any) -> bool:
    """Return whether `value` equals `other`, apart from the keys that only the mappings of `other` have."""
    if isinstance(value, dict) and isinstance(other, dict):
        return all(_is_subset(item, other.get(key)) for key, item in value.items())
    return bool(value == other)
