"""Checkpoints in the layout of the Hugging Face hub: in a repository (`hf:ORG/NAME`) or in a directory."""

import hashlib
import json
import re
from typing import Any

import yaml

from boxscore.core.extras import require_extra
from boxscore.errors import BoxscoreError, InputError
from boxscore.models.spec import NetworkSpec
from boxscore.models.transformer.families import FAMILIES, HUB_PREFIX, TRANSFORMER_HEAD
from boxscore.models.weights import Weights, fetch_hub_file, fetch_hub_weights
from boxscore.settings.presets import Preset, Recipe
from boxscore.storage import Directory

_CONFIG_FILE, _WEIGHTS_FILE, _CARD_FILE = "config.json", "model.safetensors", "README.md"
_UNKNOWN_LICENCE = "unknown"


def is_checkpoint(location: str) -> bool:
    """Return whether a value of `--models` or `backbone` is a checkpoint, and not a preset or timm name."""
    return location.startswith(HUB_PREFIX) or "/" in location


def derive_model_name(location: str) -> str:
    """Return the last path component of `location`, as a valid name for a model's directory."""
    path = _get_repository(location) or Directory(location).url
    return re.sub(r"[^\w.-]+", "-", path.rpartition("/")[2]).lstrip(".-") or TRANSFORMER_HEAD


def resolve_checkpoint_preset(name: str, preset: Preset) -> Preset:
    """Add to `preset` the configuration of the checkpoint `preset.backbone`, and its family's recipe."""
    require_extra("detr", "transformers", name)
    if "head" in preset.model_fields_set and preset.head != TRANSFORMER_HEAD:
        raise InputError(
            f"presets.{name}.head={preset.head!r} cannot be used with backbone={preset.backbone!r}, which is "
            "a whole detector. Remove head."
        )
    if preset.cut_after or (preset.options and "config" not in preset.options):
        raise InputError(f"presets.{name} is a whole detector, so remove its cut_after and options.")
    location = preset.backbone
    options: dict[str, Any] = preset.options  # set in a preset that `--init` rebuilds
    if not options:
        options = {"config": _parse_config(_read_checkpoint_file(name, location, _CONFIG_FILE), location)}
        if not _get_repository(location):  # unlike a repository's name, a path does not identify weights
            location = Directory(location).url
            weights = _read_checkpoint_file(name, location, _WEIGHTS_FILE)
            options["weights_hash"] = hashlib.sha256(weights).hexdigest()
    family = FAMILIES[options["config"]["model_type"]]
    recipe = Recipe.from_values(family.recipe | preset.recipe.model_dump(exclude_unset=True))
    return preset.model_copy(
        update={"backbone": location, "head": TRANSFORMER_HEAD, "options": options, "recipe": recipe}
    )


def fetch_pretrained_weights(name: str, spec: NetworkSpec) -> Weights:
    """Fetch the weights that `spec.backbone` names, for the model `name`."""
    if spec.head != TRANSFORMER_HEAD:
        return fetch_hub_weights(name, spec.backbone)
    from boxscore.models.transformer.loading import convert_checkpoint, list_labels

    location, config = spec.backbone, spec.options["config"]
    data = convert_checkpoint(config, _read_checkpoint_file(name, location, _WEIGHTS_FILE), location)
    source = f"https://huggingface.co/{repository}" if (repository := _get_repository(location)) else location
    return Weights(source, data, _read_licence(name, location), classes=list_labels(config))


def _get_repository(location: str) -> str | None:
    is_repository = location.startswith(HUB_PREFIX) and not location.startswith(f"{HUB_PREFIX}//")
    return location.removeprefix(HUB_PREFIX) if is_repository else None


def _read_checkpoint_file(name: str, location: str, file: str) -> bytes:
    if repository := _get_repository(location):
        remedy = f"give --models a directory with its {_CONFIG_FILE} and {_WEIGHTS_FILE}"
        return fetch_hub_file(name, repository, file, remedy)
    try:
        return Directory(location).read(file)
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(
            f"There is no {file} in {location}. Specify a directory that transformers' save_pretrained "
            f"wrote, or {HUB_PREFIX}ORG/NAME for a repository on the Hugging Face hub."
        ) from None


def _parse_config(data: bytes, location: str) -> dict[str, Any]:
    """Parse a `config.json`, and check the keys that are read before transformers validates it."""
    try:
        config = json.loads(data)
        model_type = config["model_type"]
        if model_type not in FAMILIES:
            raise InputError(
                f"{location} has model_type={model_type!r}. Use a checkpoint of {', '.join(FAMILIES)}."
            )
        if not FAMILIES[model_type].size and not isinstance(config["backbone_config"]["image_size"], int):
            raise ValueError("backbone_config.image_size must be an integer")
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"The {_CONFIG_FILE} of {location} does not describe a detector ({error!r}). Use the file that "
            "transformers' save_pretrained wrote."
        ) from error
    return config


def _read_licence(name: str, location: str) -> str | None:
    """Return the licence in the front matter of the checkpoint's README.

    A repository's is "unknown" if it cannot be read, so that a failed request does not hide a restriction.
    """
    try:
        metadata = next(yaml.safe_load_all(_read_checkpoint_file(name, location, _CARD_FILE)))
        return str(metadata.get("license_name") or metadata["license"])
    except (BoxscoreError, yaml.YAMLError, StopIteration, AttributeError, KeyError):
        return _UNKNOWN_LICENCE if _get_repository(location) else None
