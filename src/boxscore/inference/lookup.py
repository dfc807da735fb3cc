"""Look up the stored models of a run, by name or by rank."""

import math

from boxscore.artifacts.model_cards import StoredModel, load_stored_models
from boxscore.errors import InputError
from boxscore.storage import Directory

Models = dict[str, StoredModel]
"""The models of one run, by name."""


def load_run_models(run: Directory) -> Models:
    """Return the models stored in `run`. Raise `InputError` if there are none."""
    if models := load_stored_models(run):
        return models
    raise InputError(f"{run} holds no trained model. Specify the --out directory of `boxscore train`.")


def get_named_model(run: Directory, models: Models, name: str) -> StoredModel:
    """Return `models[name]`. Raise `InputError` with the valid names if `run` has no such model."""
    if name not in models:
        raise InputError(f"{run} has no model '{name}'. Choose from {', '.join(models)}.")
    return models[name]


def get_best_model(run: Directory, models: Models, max_latency_ms: float | None) -> StoredModel:
    """Return the highest-ranked model of `run` whose latency is at most `max_latency_ms`."""
    # A run that `import` created has no dataset, and so no ranking.
    if len(models) == 1 and (first := next(iter(models.values()))).card.is_imported:
        if (first.card.latency_ms or 0) > (max_latency_ms or math.inf):
            raise InputError(
                f"The only model in {run}, {first.card.name}, takes {first.card.latency_ms:.1f} ms, which "
                f"exceeds --max-latency-ms={max_latency_ms:g}. Increase that limit."
            )
        return first
    from boxscore.evaluation.ranking import select_best_model

    return get_named_model(run, models, select_best_model(run, max_latency_ms))
