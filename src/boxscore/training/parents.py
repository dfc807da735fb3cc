"""Warm starts: the trained models that `--init` and `--weights` name, and what new models inherit."""

import re
from dataclasses import dataclass, replace
from typing import Any

import pyarrow.compute as pc

from boxscore.artifacts.execution import read_settings
from boxscore.artifacts.model_cards import (
    CARD_FILE,
    HISTORY_FILE,
    WEIGHTS_FILE,
    ModelCard,
    StoredModel,
    get_model_key,
    list_model_directories,
    read_model,
)
from boxscore.artifacts.tables import from_parquet, read_table
from boxscore.artifacts.training_images import has_training_images
from boxscore.core.progress import log_message
from boxscore.core.tiles import Preprocessing
from boxscore.errors import InputError
from boxscore.inference.lookup import load_run_models
from boxscore.models.names import PRETRAINED_DETECTORS
from boxscore.models.presets import PRESETS
from boxscore.models.weights import RANDOM, Weights
from boxscore.settings.presets import Preset, Recipe
from boxscore.settings.train import TrainSettings
from boxscore.storage import Directory
from boxscore.training.config import estimate_epochs
from boxscore.training.requested_models import RequestedModels

_SCHEDULE_FRACTION = 0.2
"""The epochs of a warm start, as a fraction of those of a training from pretrained weights."""
_ARCHITECTURE_FIELDS = ("backbone", "cut_after", "head")
_INPUT_FIELDS = {"size", "input_wh", "tiles"}
_RUN_WEIGHTS_URL = re.compile(rf"(?P<run>.+)/models/(?P<name>[^/]+)/{re.escape(WEIGHTS_FILE)}")


@dataclass(frozen=True)
class Parent:
    """The trained model from whose weights a requested model starts."""

    model: StoredModel
    weights: Weights
    explicit_fields: frozenset[str]
    """The recipe fields that the command sets for the new model, which are not inherited."""

    def adapt_preset(self, preset: Preset, image_count: int) -> tuple[Preset, Preprocessing | None]:
        """Return `preset` with the inherited recipe for `image_count` training images, and its input.

        The input is None unless it is inherited. A preset with another architecture inherits nothing.
        """
        card = self.model.card
        if not _has_architecture(card, preset):
            return preset, None
        inherited: dict[str, object] = {
            name: card.recipe[name] for name in ("stride", "flip") if name in card.recipe
        }
        inherited["epochs"] = self._select_epochs(image_count)
        updates = {name: value for name, value in inherited.items() if name not in self.explicit_fields}
        preset = preset.model_copy(update={"recipe": preset.recipe.model_copy(update=updates)})
        is_input_explicit = self.explicit_fields & _INPUT_FIELDS or preset.recipe.fit != card.recipe["fit"]
        return preset, None if is_input_explicit else replace(card.preprocessing, value_range=None)

    def _select_epochs(self, image_count: int) -> int:
        """Scale the parent's epochs to `image_count`, and shorten them unless the parent's already were."""
        card, manifest = self.model.card, read_table(self.model.run, "manifest", ["split"])
        parent_count = len(manifest.filter(pc.field("split") == "train")) if manifest else 0
        scale = estimate_epochs(image_count) / estimate_epochs(parent_count or image_count)
        fraction = 1 if card.origin.parent_model_id else _SCHEDULE_FRACTION
        epochs = card.recipe["epochs"]
        if card.recipe.get("time_limit"):  # the limit may have ended the schedule after fewer epochs
            uri = self.model.run.get_uri(get_model_key(card.name, HISTORY_FILE))
            epochs = len(from_parquet(self.model.read(HISTORY_FILE), uri, ["epoch"]))
        return max(1, round(epochs * scale * fraction))


def inherit_settings(settings: TrainSettings) -> TrainSettings:
    """Complete `settings` with the models, custom presets and split options of the run `settings.init`."""
    if not settings.init:
        return settings
    run = Directory(settings.init)
    cards = {name: model.card for name, model in load_run_models(run).items()}
    if not (trained := {name: card for name, card in cards.items() if _is_trained(card)}):
        raise InputError(
            f"--init={run} holds no model that boxscore trained, only {', '.join(cards)}. Use another run."
        )
    stored_settings = stored.settings if (stored := read_settings(run)) else {}
    inherited: dict[str, Any] = {
        "models": [name for name in cards if name in {*trained, *PRETRAINED_DETECTORS}]
    }
    inherited |= {name: value for name in ("split_by", "split_seed") if (value := stored_settings.get(name))}
    updates = {name: value for name, value in inherited.items() if name not in settings.model_fields_set}
    for name in sorted(updates.keys() - {"models"}):
        log_message(f"{name}={updates[name]!r} is inherited from {run}. Its flag overrides it.")
    builtin_names = PRESETS.keys() - stored_settings.get("presets", {}).keys()
    presets = {
        name: _rebuild_preset(card)
        for name, card in trained.items()
        if name in updates.get("models", settings.models)
        and not (name in builtin_names and _has_architecture(card, PRESETS[name]))
    }
    return settings.model_copy(update=updates | {"presets": presets | settings.presets})


def find_parents(settings: TrainSettings, requested_models: RequestedModels) -> dict[str, Parent]:
    """Return the parent of each requested model that has one. `--weights` takes precedence over `--init`."""
    initial_models = load_run_models(Directory(settings.init)) if settings.init else {}
    flags = settings.model_dump(include=set(Recipe.model_fields), exclude_none=True)
    parents = {}
    for name in requested_models.presets:
        if weights := requested_models.user_weights.get(name):
            model = _find_weights_owner(weights.source)
        elif not (model := initial_models.get(name)) and settings.init:
            log_message(f"{settings.init} has no model {name}, which starts from its pretrained weights.")
        if model and _is_trained(model.card):
            recipe = settings.presets[name].recipe if name in settings.presets else Recipe.from_values({})
            explicit_fields = flags | recipe.model_dump(exclude_defaults=True)
            parents[name] = Parent(model, _load_weights(model), frozenset(explicit_fields))
    return parents


def list_parent_runs(
    settings: TrainSettings, parents: dict[str, Parent], output_directory: Directory
) -> list[Directory]:
    """Return the runs whose images keep their splits. Raise if one is unusable as a parent."""
    models = [parent.model for parent in parents.values()]
    models += load_run_models(Directory(settings.init)).values() if settings.init else ()
    for model in filter(lambda model: _is_trained(model.card), models):
        if model.run.url == output_directory.url:
            raise InputError(
                f"--out={output_directory} is the run that training starts from, whose models an interrupted "
                "training would lose. Specify another --out."
            )
        if not has_training_images(model):
            raise InputError(
                f"The training images of {model.card.name} in {model.run} are unknown, so they could be "
                "evaluated as unseen. Restore the run's manifest and _work, or rerun its train command."
            )
    return list({model.run.url: model.run for model in models}.values())


def needs_stored_ancestors(
    settings: TrainSettings, requested_models: RequestedModels, output_directory: Directory
) -> bool:
    """Return False if `--overwrite` requests every warm-started model in `output_directory` anew."""
    if not settings.overwrite:
        return True
    names = set(list_model_directories(output_directory)) - requested_models.presets.keys()
    models = (read_model(output_directory, name) for name in names - PRETRAINED_DETECTORS.keys())
    return any(model and model.card.origin.parent_model_id for model in models)


def _is_trained(card: ModelCard) -> bool:
    """Return False for a zero-shot baseline and an imported graph."""
    return "epochs" in card.recipe


def _has_architecture(card: ModelCard, preset: Preset) -> bool:
    return all(card.network[name] == getattr(preset, name) for name in _ARCHITECTURE_FIELDS)


def _rebuild_preset(card: ModelCard) -> Preset:
    """Return the preset that `card` was trained with, without the fields that `adapt_preset` sets."""
    names = Recipe.model_fields.keys() - _INPUT_FIELDS - {"stride", "epochs"}
    values = {name: card.network[name] for name in (*_ARCHITECTURE_FIELDS, "options") if name in card.network}
    recipe = {name: value for name, value in card.recipe.items() if name in names}
    return Preset.from_values(values | {"recipe": recipe}, origin=f"the {CARD_FILE} of {card.name}")


def _find_weights_owner(location: str) -> StoredModel | None:
    """Return the model whose weights are at `location`, if that is inside a run."""
    if not (match := _RUN_WEIGHTS_URL.fullmatch(Directory(location).url)):
        return None
    run, name = Directory(match["run"]), match["name"]
    return read_model(run, name) if run.has_key(get_model_key(name, CARD_FILE)) else None


def _load_weights(model: StoredModel) -> Weights:
    card = model.card
    # Up to 0.3.0, a card states the backbone's licence even if no pretrained weights were used.
    licence = None if card.origin.source == RANDOM else card.origin.licence
    return Weights(card.origin.source, model.read(WEIGHTS_FILE), licence, card.model_id, card.classes)
