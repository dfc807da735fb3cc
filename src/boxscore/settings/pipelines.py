"""Pipeline files: settings stored as YAML, either the user's or the built-in ones."""

from pathlib import Path
from typing import Any

from boxscore.errors import InputError
from boxscore.settings.base import Settings, validate_location
from boxscore.storage import read_file


def load_settings[S: Settings](settings_class: type[S], target: str | None, overrides: dict[str, Any]) -> S:
    """Build a command's settings from `target` (a dataset or a pipeline file) and `overrides`."""
    if target is None:
        return settings_class.from_values(overrides)
    if not target.lower().endswith((".yaml", ".yml")):
        return settings_class.from_values(_add_data(overrides, target))
    values = _read_pipeline(target)
    if "names" in values:  # YOLO's data.yaml describes a dataset, not a pipeline
        return settings_class.from_values(_add_data(overrides, target))
    settings_class.from_values(values, origin=target)  # so that an error in the file names the file
    return settings_class.from_values(values | overrides)


def list_builtin_pipelines() -> dict[str, Path]:
    """Return the paths by file name. They are inside the package in a wheel, and at a checkout's root."""
    package = Path(__file__).parents[1]
    root = package if (package / "pipelines").is_dir() else package.parents[1]
    return {path.name: path for path in sorted(root.glob("pipelines/*.yaml"))}


def _add_data(overrides: dict[str, Any], data: str) -> dict[str, Any]:
    if "data" in overrides:
        raise InputError(
            f"The dataset is given twice, as {validate_location(data)} and with --data. Remove one."
        )
    return {"data": data, **overrides}


def _read_pipeline(name: str) -> dict[str, Any]:
    from boxscore.settings.yaml_loader import load_yaml

    values = load_yaml(_read_pipeline_bytes(name), name)
    if not isinstance(values, dict | None):
        raise InputError(f"{name} must be a YAML mapping of settings, such as 'data: my/images'.")
    settings: dict[str, Any] = {}
    for key, value in (values or {}).items():
        if (setting := str(key).replace("-", "_")) in settings:
            raise InputError(f"The key {setting!r} is given twice in {name}, once as {key!r}. Remove one.")
        settings[setting] = value
    return settings


def _read_pipeline_bytes(name: str) -> bytes:
    try:
        return read_file(name)
    except FileNotFoundError:
        builtin_pipelines = list_builtin_pipelines()
        if path := builtin_pipelines.get(name.removeprefix("pipelines/")):
            return path.read_bytes()
        raise InputError(
            f"The pipeline file {name} does not exist. Built-in pipelines: {', '.join(builtin_pipelines)}."
        ) from None
