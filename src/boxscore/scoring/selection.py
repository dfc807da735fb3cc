"""Resolve `--run` and `--models` to models and their names in the output, respecting its pins."""

from collections.abc import Sequence
from dataclasses import dataclass

from boxscore.artifacts.model_cards import StoredModel
from boxscore.artifacts.promotions import PromotionHistory
from boxscore.errors import InputError
from boxscore.inference.lookup import Models, get_best_model
from boxscore.models.names import validate_model_names
from boxscore.scoring.pins import PinnedModel, find_default_pins, is_same_model, load_pinned_model
from boxscore.storage import Directory


@dataclass(frozen=True)
class ModelSelection:
    models: list[StoredModel]
    """The models to score, with their names in the output directory."""
    pins: list[PinnedModel]
    """The pins to store for the next execution."""
    replaced: list[PinnedModel]
    """The pins whose rows must be deleted, because a selected model replaces them."""
    earlier_model_ids: dict[str, list[str]]
    """For a promoted model's id, the ids of the models that it succeeded, most recent first."""
    baseline: StoredModel | None
    """The model with which the first `promote` would compare its candidate, under its name in its run."""


@dataclass(frozen=True)
class _RenamedModel(StoredModel):
    original: StoredModel

    def read(self, file_name: str) -> bytes:
        return self.original.read(file_name)


def select_models(
    runs: Sequence[tuple[Directory, Models]],
    names: Sequence[str],
    pins: list[PinnedModel],
    *,
    output_directory: Directory,
    history: PromotionHistory,
    pretrained: Sequence[StoredModel],
    max_latency_ms: float | None,
    overwrite: bool,
) -> ModelSelection:
    """Resolve `names` against `runs` and `pretrained`. `best` keeps its pin unless `overwrite` is set.

    After a promotion, `best` is the promoted model, and no model of `history` is ever replaced.
    """
    promoted = (
        [_load_promoted_model(output_directory, history, runs, pins)] if history.aliases & {*names} else []
    )
    best_pins = [] if overwrite else [pin for pin in pins if pin.is_best]
    best_models = [
        _find_pinned_model(models, best_pins) or get_best_model(run, models, max_latency_ms)
        for run, models in runs
        if "best" in names and not is_run_in_history(run, models, history)
    ]
    other_names = [name for name in names if name not in history.aliases]
    named_models = _select_by_name(runs, other_names, pretrained) if other_names or not promoted else []
    selected = _deduplicate_models([*promoted, *best_models, *named_models])
    unselected_pins = [
        pin for pin in pins if not any(map(pin.is_pin_of, selected)) and pin.model_id not in history.model_ids
    ]
    replaced_pins = [
        pin
        for model in selected
        if model not in promoted
        for pin in _find_replaced_pins(model, model in best_models, pins, unselected_pins)
    ]
    replaced = list(dict.fromkeys(replaced_pins))
    pins_by_id = _update_pins(pins, replaced, selected, best_models)
    renamed: list[StoredModel] = [
        _RenamedModel(
            model.run, model.card.model_copy(update={"name": pins_by_id[model.card.model_id].model}), model
        )
        for model in selected
    ]
    new_pins = list(pins_by_id.values())
    default_pins = [] if history.rows else find_default_pins(new_pins, names)
    baseline = next(filter(default_pins[0].is_pin_of, selected), None) if len(default_pins) == 1 else None
    earlier_model_ids = {model.card.model_id: history.model_ids[1:] for model in promoted}
    return ModelSelection(renamed, new_pins, replaced, earlier_model_ids, baseline)


def is_run_in_history(run: Directory, models: Models, history: PromotionHistory) -> bool:
    """Return whether a model of `history` came from `run`. A moved run is recognized by its model."""
    return run.url in history.run_urls or any(
        model.card.model_id in history.model_ids for model in models.values()
    )


def create_pin(model: StoredModel, selected: list[StoredModel], pins: list[PinnedModel]) -> PinnedModel:
    """Return a pin for `model`, with a name that is unique among `selected` and `pins`."""
    return PinnedModel(
        model=_create_unique_name(model, selected, pins),
        trained_as=model.card.name,
        model_id=model.card.model_id,
        train_seconds=model.card.train_seconds,
        run=model.run.url,
        is_best=False,
    )


def _load_promoted_model(
    output_directory: Directory,
    history: PromotionHistory,
    runs: Sequence[tuple[Directory, Models]],
    pins: list[PinnedModel],
) -> StoredModel:
    pin = next(pin for pin in pins if pin.model_id == history.model_ids[0])
    if runs and not any(is_run_in_history(run, models, history) for run, models in runs):
        raise InputError(
            f"{output_directory} uses the promoted model {pin.model}, and no model of --run={runs[0][0]} was "
            f"promoted there. Correct --run, or run: boxscore promote {runs[0][0]} --to {output_directory}"
        )
    if not (model := load_pinned_model(output_directory, pin)):
        raise InputError(
            f"The promoted model {pin.model} ({pin.model_id}) is neither in {output_directory} nor in "
            f"{pin.run}. Restore that run, or run: boxscore promote RUN --to {output_directory} --force"
        )
    return _RenamedModel(Directory(pin.run), model.card, model)


def _update_pins(
    pins: list[PinnedModel],
    replaced: list[PinnedModel],
    selected: list[StoredModel],
    best_models: list[StoredModel],
) -> dict[str, PinnedModel]:
    """Return the pins by `model_id`, without `replaced` and with a current one for each of `selected`."""
    pins_by_id = {pin.model_id: pin for pin in pins if pin not in replaced}
    for model in selected:
        card, is_best = model.card, any(best.card.model_id == model.card.model_id for best in best_models)
        pin = pins_by_id.get(card.model_id) or create_pin(model, selected, list(pins_by_id.values()))
        pins_by_id[card.model_id] = pin.model_copy(
            update={"run": model.run.url, "is_best": is_best if best_models else pin.is_best}
        )
    return pins_by_id


def _find_pinned_model(models: Models, pins: list[PinnedModel]) -> StoredModel | None:
    return next((model for pin in pins for model in models.values() if pin.is_pin_of(model)), None)


def _select_by_name(
    runs: Sequence[tuple[Directory, Models]], names: Sequence[str], pretrained: Sequence[StoredModel]
) -> list[StoredModel]:
    available = [*(model for _, models in runs for model in models.values()), *pretrained]
    validate_model_names(names, (model.card.name for model in available), (run for run, _ in runs))
    return [model for model in available if "all" in names or model.card.name in names]


def _deduplicate_models(models: list[StoredModel]) -> list[StoredModel]:
    by_id: dict[str, StoredModel] = {}
    for model in models:
        first = by_id.setdefault(model.card.model_id, model)
        if not is_same_model(model.card, first.card.model_id, first.card.train_seconds):
            raise InputError(
                f"{model.card.name} has the same data and recipe in {first.run} and {model.run}, so their "
                "rows would mix. Score each into a separate --out, or train one with another --seed."
            )
    return list(by_id.values())


def _find_replaced_pins(
    model: StoredModel, is_best: bool, pins: list[PinnedModel], unselected_pins: list[PinnedModel]
) -> list[PinnedModel]:
    """Return the pins whose name, `best` flag or `model_id` now refers to `model`.

    A model of a pinned run replaces only that run's pins. A model of a new run can replace any pin.
    """
    card = model.card
    # A run that has moved is recognized by its model.
    run_urls = {pin.run for pin in pins if pin.run == model.run.url or pin.is_pin_of(model)}
    candidates = [pin for pin in unselected_pins if pin.run in run_urls or not run_urls]
    superseded_pins = [pin for pin in candidates if pin.trained_as == card.name or (pin.is_best and is_best)]
    return superseded_pins + [pin for pin in unselected_pins if pin.model_id == card.model_id]


def _create_unique_name(model: StoredModel, selected: list[StoredModel], pins: list[PinnedModel]) -> str:
    name, used_names = model.card.name, {pin.model for pin in pins}
    if name not in used_names and sum(other.card.name == name for other in selected) == 1:
        return name
    qualified_name = f"{name}@{model.run.url.rpartition('/')[2]}"
    return qualified_name if qualified_name not in used_names else f"{name}@{model.card.model_id}"
