"""Pinned models: the record of which models have rows in an output directory, and under which names."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import BaseModel, StringConstraints, ValidationError

from boxscore.artifacts.execution import SETTINGS_FILE
from boxscore.artifacts.model_cards import ModelCard, PathSegment, StoredModel, load_stored_models
from boxscore.artifacts.model_copies import load_model_copy
from boxscore.artifacts.promotions import PromotionHistory
from boxscore.artifacts.tables import read_table
from boxscore.errors import InputError
from boxscore.scoring.tables import find_scored_models
from boxscore.storage import Directory

_KEY_SEGMENT = r"[^/\x00]*[^/.\x00][^/\x00]*"  # not empty, `.` or `..`


class PinnedModel(BaseModel, extra="forbid", frozen=True, defer_build=True):
    """An entry of `remembered.models` in `settings.yaml`. `model` and `model_id` form storage keys."""

    model: Annotated[str, StringConstraints(pattern=rf"^{_KEY_SEGMENT}(/{_KEY_SEGMENT})*$")]
    """The name in the output directory: `trained_as`, or `trained_as@RUN` if that is ambiguous."""
    trained_as: str
    model_id: PathSegment
    train_seconds: float
    """Distinguishes models of 0.3.0 or earlier that share a `model_id`."""
    run: str
    is_best: bool
    """Whether `--models best` resolves to this model."""

    def is_pin_of(self, model: StoredModel) -> bool:
        return is_same_model(model.card, self.model_id, self.train_seconds)


def is_same_model(card: ModelCard, model_id: str, train_seconds: float) -> bool:
    """Return whether `card` describes those weights.

    If `card.config_id` is None, `model_id` does not include the weights' hash, so `train_seconds` is
    compared too.
    """
    return card.model_id == model_id and (card.config_id is not None or card.train_seconds == train_seconds)


class _RememberedState(BaseModel, defer_build=True):
    models: list[PinnedModel]


def load_pins(
    output_directory: Directory,
    remembered: Mapping[str, Any],
    model_names: Sequence[str],
    history: PromotionHistory,
) -> list[PinnedModel]:
    """Return the pins in `remembered`, or else in `runs`, and those of the promoted models.

    `model_names` is `--models`.
    """
    if "models" in remembered:
        pins = _parse_pins(remembered["models"], output_directory.get_uri(SETTINGS_FILE))
    else:
        recovered = _recover_pins(output_directory, "best" in model_names)
        pins = _parse_pins(recovered, output_directory.get_uri("runs"))
    promoted = [
        {name: row.get(name, False) for name in PinnedModel.model_fields} | {"run": row["training_run"]}
        for row in history.rows
    ]
    promoted_pins = _parse_pins(promoted, output_directory.get_uri("promotions"))
    return list({pin.model_id: pin for pin in (*pins, *promoted_pins)}.values())


def find_default_pins(pins: list[PinnedModel], model_names: Sequence[str]) -> list[PinnedModel]:
    """Return the pins that `--models` selects, or only those of `best` if it has that."""
    if "best" in model_names:
        return [pin for pin in pins if pin.is_best]
    return [pin for pin in pins if pin.trained_as in model_names or "all" in model_names]


def load_pinned_model(output_directory: Directory, pin: PinnedModel) -> StoredModel | None:
    """Return the model of `pin` from its copy in `output_directory`, else from its run, else None."""
    if (copy := load_model_copy(output_directory, pin.model_id, pin.trained_as)) and pin.is_pin_of(copy):
        return copy
    return next(filter(pin.is_pin_of, load_stored_models(Directory(pin.run)).values()), None)


def _parse_pins(entries: Any, uri: str) -> list[PinnedModel]:
    try:
        return _RememberedState(models=entries).models
    except ValidationError as error:
        first_error = error.errors()[0]
        raise InputError(
            f"{uri} has an invalid "
            f"{'.'.join(map(str, first_error['loc']))}={first_error['input']!r}: {first_error['msg']}. "
            f"Correct it, or delete {SETTINGS_FILE} and rerun the command: every row is kept."
        ) from None


def _recover_pins(output_directory: Directory, requests_best: bool) -> list[dict[str, Any]]:
    """Rebuild the pins of the models that have rows, assuming that this call repeats the last one."""
    runs = read_table(output_directory, "runs", ["started_at", "command", "models"])
    executions = [] if runs is None else runs.sort_by("started_at").to_pylist()
    model_lists = [row["models"] for row in executions if row["command"] == "score" and row["models"]]
    if not model_lists:
        return []
    # An execution lists each training run's best model before its other models.
    first_id_by_run = {model["run"]: model["model_id"] for model in reversed(model_lists[-1])}
    first_id_by_run.pop(output_directory.url, None)  # pretrained detectors have no training run
    stored_ids = find_scored_models(output_directory)
    latest_by_id = {model["model_id"]: model for models in model_lists for model in models}
    return [
        {name: model[name] for name in ("model", "model_id", "train_seconds", "run")}
        | {
            "trained_as": model["model"].partition("@")[0],
            "is_best": requests_best and model_id in first_id_by_run.values(),
        }
        for model_id, model in latest_by_id.items()
        if model_id in stored_ids
    ]
