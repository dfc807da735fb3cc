"""Checks and descriptions of a model's initial weights, before anything is trained."""

from contextlib import suppress
from dataclasses import replace

from safetensors import SafetensorError, deserialize

from boxscore.artifacts.licences import describe_restriction
from boxscore.artifacts.model_cards import Origin
from boxscore.core.progress import log_message
from boxscore.errors import InputError, NonRetryableError
from boxscore.models.weights import Weights, find_hub_checkpoint
from boxscore.training.config import TrainingConfig
from boxscore.training.parents import Parent

_NETWORK_KEYS = {"mean", "gain"}
"""Every trained `Network` has these tensors, and no backbone does."""
_MAX_LISTED_CLASSES = 10


def prepare_user_weights(config: TrainingConfig, weights: Weights) -> Weights:
    """Validate the `--weights` of a model without a parent, and add their licence and kind."""
    if weights.data is None:
        return weights
    with suppress(SafetensorError):
        if {key for key, _ in deserialize(weights.data)} >= _NETWORK_KEYS:
            log_message(
                f"Warning: {weights.source} is outside its run, so its classes are unknown, and its training "
                "images may be evaluated as unseen. Specify the file in the run, or the run with --init."
            )
            weights = replace(weights, classes=[])
    _require_loadable(config, weights)
    return replace(weights, licence=find_hub_checkpoint(config.spec.backbone).licence)


def prepare_parent_weights(config: TrainingConfig, parent: Parent) -> Weights:
    """Return the validated weights of `parent`. An unchanged network needs no trial, which imports torch."""
    stored_spec = parent.model.card.network
    fields = ("backbone", "cut_after", "head", "width", "height")
    if any(stored_spec[name] != getattr(config.spec, name) for name in fields):
        _require_loadable(config, parent.weights)
    return parent.weights


def describe_parent(config: TrainingConfig, parent: Parent) -> str:
    """Return the plan's line on the model that `config` starts from, and on the classes that differ."""
    card, line = parent.model.card, f"{config.name} starts from"
    line += f" {parent.model.run}" if card.name == config.name else f" {card.name} in {parent.model.run}"
    for verb, names, others in (
        ("adds", config.classes, card.classes),
        ("drops", card.classes, config.classes),
    ):
        shared = {name.casefold() for name in others}
        if changed := [name for name in names if name.casefold() not in shared]:
            remainder = ", …" if len(changed) > _MAX_LISTED_CLASSES else ""
            line += f"; it {verb} {', '.join(changed[:_MAX_LISTED_CLASSES])}{remainder}"
    return f"{line}."


def describe_licence(name: str, origin: Origin) -> str | None:
    """Return the plan's warning for the model `name`, or None if its licence is not restrictive."""
    if not (restriction := describe_restriction(origin.licence)):
        return None
    return (
        f"Restrictive licence: the weights of {name} derive from {origin.source}, whose licence, "
        f"{origin.licence}, {restriction}."
    )


def _require_loadable(config: TrainingConfig, weights: Weights) -> None:
    from boxscore.models.transfer import create_initial_network

    try:
        create_initial_network(config.spec, weights.data, config.classes, weights.classes)
    except NonRetryableError as error:
        raise InputError(f"{config.name} cannot be trained: {error}") from error
