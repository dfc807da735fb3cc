"""`boxscore promote`: make a run's model the one that scores new images, if it is significantly better."""

import uuid
from dataclasses import dataclass, field, replace
from typing import Any

from boxscore.artifacts.execution import StoredSettings, read_settings
from boxscore.artifacts.lease import Lease, acquire_lease
from boxscore.artifacts.model_cards import StoredModel
from boxscore.artifacts.model_copies import save_model_copy
from boxscore.artifacts.promotions import PromotionHistory, append_promotions, load_promotions
from boxscore.artifacts.results import ExecutionResult, attach_result, describe_outcome
from boxscore.artifacts.training_images import save_training_hashes
from boxscore.core.progress import log_message
from boxscore.core.terminal import escape_control_characters
from boxscore.errors import CheckFailedError, InputError
from boxscore.evaluation.comparison import ModelComparison
from boxscore.evaluation.metrics import METRICS
from boxscore.evaluation.verdict import MIN_IMAGE_COUNT
from boxscore.inference.lookup import get_best_model, get_named_model, load_run_models
from boxscore.scoring.checks import require_passed_runs
from boxscore.scoring.held_out import compare_on_held_out_images
from boxscore.scoring.pins import PinnedModel, find_default_pins, load_pinned_model, load_pins
from boxscore.scoring.selection import create_pin
from boxscore.settings.data import DataSettings
from boxscore.settings.pipelines import load_settings
from boxscore.settings.promote import PromoteSettings
from boxscore.settings.score import parse_min_scores
from boxscore.storage import Directory

_COMPARISON_COLUMNS = ("metric", "margin", "margin_low", "margin_high", "images")


@dataclass(frozen=True, kw_only=True, repr=False)
class PromotionResult(ExecutionResult):
    """The result of `promote`. The attributes of the comparison are None if there was none."""

    promoted: bool = False
    model: str
    model_id: str
    previous_model: str
    previous_model_id: str
    metric: str | None = None
    margin: float | None = None
    margin_low: float | None = None
    margin_high: float | None = None
    images: int | None = None
    notes: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        model = f"{self.model} ({self.model_id})"
        if self.promoted:
            decision = f"{model} now scores new images in {self.out}. To rescore old ones: score --backfill"
        else:
            decision = self.reason or f"{model} already scores new images in {self.out}."
        return "\n".join(map(escape_control_characters, [*self.notes * (not self.reason), decision]))


def promote(settings: PromoteSettings) -> PromotionResult:
    """Compare the candidate with the model of `settings.to`, and switch. No prediction is read or changed."""
    output_directory = Directory(settings.to)
    _require_score_settings(output_directory)  # before the lease, which writes a file
    lease = acquire_lease(output_directory)
    try:
        return _promote_candidate(settings, lease)
    finally:
        lease.release()


def _promote_candidate(settings: PromoteSettings, lease: Lease) -> PromotionResult:
    # 1. Find both models. An error here leaves the output unchanged.
    output_directory = lease.token.directory
    stored, history = _require_score_settings(output_directory), load_promotions(output_directory)
    model_names = stored.settings.get("models", ["best"])
    pins = load_pins(output_directory, stored.remembered, model_names, history)
    baseline_pin = _find_baseline_pin(output_directory, pins, model_names, history)
    candidate, pin = _find_candidate(settings, output_directory, pins, stored)
    result = PromotionResult(
        command="promote",
        execution_id=settings.execution_id or uuid.uuid4().hex,
        out=output_directory.url,
        model=pin.model,
        model_id=pin.model_id,
        previous_model=baseline_pin.model,
        previous_model_id=baseline_pin.model_id,
    )
    if pin.model_id == baseline_pin.model_id:  # as in the retry of a promotion
        return result
    baseline = load_pinned_model(output_directory, baseline_pin)
    data = load_settings(DataSettings, settings.on, {}) if settings.on else None

    # 2. Record the first model, so that `score` keeps it if its run was replaced by a rejected candidate.
    alias = "best" if "best" in model_names else model_names[0]
    columns: dict[str, Any] = {
        "alias": history.rows[-1]["alias"] if history.rows else alias,
        "execution_id": result.execution_id,
        "tags": dict(pair.split("=", 1) for pair in settings.tag),
    }
    new_rows = [] if history.rows else [_convert_to_row(baseline_pin) | columns | {"reason": "initial"}]
    if baseline and new_rows:
        save_model_copy(output_directory, baseline)
        history, new_rows = append_promotions(lease, history, new_rows), []

    # 3. Compare them.
    is_better = False
    try:
        result = replace(result, checks=require_passed_runs([candidate.run], force=settings.force))
        result.notes.extend(_describe_class_changes(candidate, baseline))
        _require_threshold_classes(candidate, stored)
        if data or not settings.force:
            baseline = _require_baseline(baseline, baseline_pin)
            comparison = compare_on_held_out_images(candidate, baseline, data, output_directory)
            result = _add_comparison(result, comparison, settings.rank_by)
            _require_better(result, comparison, settings.rank_by)
            is_better = True
    except CheckFailedError as error:
        if not settings.force:
            lines = [*result.notes, str(error), f"{baseline_pin.model} stays. To switch anyway, add --force."]
            rejection = CheckFailedError("\n".join(lines))
            attach_result(rejection, replace(result, **describe_outcome(rejection)))
            raise rejection from None
        log_message(f"Warning: {error}")

    # 4. Copy the candidate, and then switch with one write.
    save_model_copy(output_directory, candidate)
    save_training_hashes(output_directory, candidate)
    columns |= {name: getattr(result, name) for name in _COMPARISON_COLUMNS}
    new_rows.append(_convert_to_row(pin) | columns | {"reason": "better" if is_better else "forced"})
    append_promotions(lease, history, new_rows)
    return replace(result, promoted=True)


def _convert_to_row(pin: PinnedModel) -> dict[str, Any]:
    """Return the columns of `promotions` that identify the model of `pin`."""
    return pin.model_dump(exclude={"run", "is_best"}) | {"training_run": pin.run}


def _require_score_settings(output_directory: Directory) -> StoredSettings:
    stored = read_settings(output_directory)
    if stored is None or stored.command == "train":
        raise InputError(
            f"--to={output_directory} holds no settings.yaml of `boxscore score`. "
            "Specify the --out directory of score."
        )
    return stored


def _find_baseline_pin(
    output_directory: Directory, pins: list[PinnedModel], model_names: list[str], history: PromotionHistory
) -> PinnedModel:
    if history.rows:
        return next(pin for pin in pins if pin.model_id == history.model_ids[0])
    if len(default_pins := find_default_pins(pins, model_names)) != 1:
        raise InputError(
            f"The last score into {output_directory} selected {len(default_pins)} models, so there is no "
            "single model to replace. Run score with one --run and one model in --models."
        )
    return default_pins[0]


def _find_candidate(
    settings: PromoteSettings, output_directory: Directory, pins: list[PinnedModel], stored: StoredSettings
) -> tuple[StoredModel, PinnedModel]:
    """Return the model that `settings` selects, and its pin in `output_directory`."""
    pins_by_id, run = {pin.model_id: pin for pin in pins}, Directory(settings.run)
    if (pin := pins_by_id.get(settings.model)) and (model := load_pinned_model(output_directory, pin)):
        return model, pin
    models = load_run_models(run)
    if settings.model == "best":
        model = get_best_model(run, models, stored.settings.get("max_latency_ms"))
    else:
        model = get_named_model(run, models, settings.model)
    pin = pins_by_id.get(model.card.model_id) or create_pin(model, [model], pins)
    if not pin.is_pin_of(model):
        raise InputError(
            f"{model.card.name} in {run} has the model_id of other weights in {output_directory}, so their "
            "rows would mix. Train it again with this version of boxscore."
        )
    return model, pin.model_copy(update={"run": run.url})


def _require_baseline(baseline: StoredModel | None, pin: PinnedModel) -> StoredModel:
    if baseline is None:
        raise CheckFailedError(
            f"The models cannot be compared: the files of {pin.model} ({pin.model_id}) are not in {pin.run}, "
            "and the scores directory has no copy of them."
        )
    return baseline


def _require_threshold_classes(candidate: StoredModel, stored: StoredSettings) -> None:
    """Raise if the last `score` command would be invalid with `candidate`."""
    min_score = stored.settings.get("min_score")  # a number up to 0.3.0
    for name in parse_min_scores(min_score if isinstance(min_score, list) else None)[1]:
        if name not in candidate.card.classes:
            raise CheckFailedError(
                f"The last score had a --min-score for the class {name!r}, which {candidate.card.name} "
                "lacks. Remove that threshold from the score command."
            )


def _describe_class_changes(candidate: StoredModel, baseline: StoredModel | None) -> list[str]:
    new, old = set(candidate.card.classes), set((baseline or candidate).card.classes)
    changes = {"adds": new - old, "lacks": old - new}
    return [
        f"The candidate {verb} these classes: {', '.join(sorted(names))}."
        for verb, names in changes.items()
        if names
    ]


def _add_comparison(result: PromotionResult, comparison: ModelComparison, metric: str) -> PromotionResult:
    (margin, low, high), image_count = comparison.margins[metric], comparison.candidate["images"]
    interval = "" if low is None else f" (95% interval: {low:+.3f} to {high:+.3f})"
    summary = (
        f"{METRICS[metric].title} on {image_count:,} held-out images: {result.model} "
        f"{comparison.candidate[metric]:.3f}, {result.previous_model} {comparison.baseline[metric]:.3f}, "
        f"margin {margin:+.3f}{interval}."
    )
    values: dict[str, Any] = dict(
        zip(_COMPARISON_COLUMNS, (metric, margin, low, high, image_count), strict=True)
    )
    return replace(result, notes=[summary, *result.notes, *comparison.notes], **values)


def _require_better(result: PromotionResult, comparison: ModelComparison, metric: str) -> None:
    if not comparison.has_enough_images:
        raise CheckFailedError(
            f"A comparison needs at least {MIN_IMAGE_COUNT} held-out images with objects. "
            "Specify more labelled images with --on."
        )
    if not comparison.is_significantly_better(metric):
        raise CheckFailedError(f"{result.model} is not significantly better than {result.previous_model}.")
    # The baseline scores zero on an added class, which must not hide a regression on the other classes.
    if (shared := comparison.shared_class_margin) is None:
        return
    if shared.value is None:
        raise CheckFailedError("No held-out object has a class that both models detect.")
    if shared.excludes_zero and shared.value < 0:
        raise CheckFailedError(
            f"On the classes that both models detect, {result.model} is significantly worse: its margin is "
            f"{shared.value:+.3f} mAP (95% interval: {shared.low:+.3f} to {shared.high:+.3f})."
        )
