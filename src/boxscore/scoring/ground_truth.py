"""The class names and class rules with which `score` reads the ground truth."""

from contextlib import suppress
from itertools import chain

from boxscore.artifacts.model_cards import StoredModel
from boxscore.datasets import Source
from boxscore.datasets.classes import normalize_class_name, validate_class_rules
from boxscore.errors import InputError
from boxscore.settings.score import ScoreSettings


def apply_model_class_rules(settings: ScoreSettings, models: list[StoredModel]) -> ScoreSettings:
    """Return `settings` with the class rules of `models`. Raise if any two rules conflict."""
    # An imported model has rules only if it is in a run that was trained with some.
    if not (models := [model for model in models if model.card.class_rules or not model.card.is_imported]):
        return settings
    first = models[0].card
    if other := next((model.card for model in models if model.card.class_rules != first.class_rules), None):
        raise InputError(
            f"{first.name} and {other.name} were trained with different class rules ({first.class_rules} and "
            f"{other.class_rules}), so they cannot share ground truth. "
            "Score each into a separate --out."
        )
    return settings.apply_class_rules(first.class_rules, f"the model {first.name}")


def validate_class_spellings(classes: list[str], source: Source) -> None:
    """Raise if `source` has labels and `classes` has two spellings of one class.

    The ground truth uses one spelling, so detections with the other would count as false positives.
    """
    if not source.labelled_count:
        return
    spellings: dict[str, str] = {}
    for name in classes:
        if (first := spellings.setdefault(normalize_class_name(name), name)) != name:
            raise InputError(
                f"The models spell one class {first!r} and {name!r}, so they cannot share ground truth. "
                "Score each into a separate --out, or rename an imported model's class with import --classes."
            )


def validate_rule_names(settings: ScoreSettings, classes: list[str], source: Source) -> None:
    """Raise if a class rule names a class that is neither in `classes` nor in the labels of `source`.

    Labels are read only until every name has been found. Data without labels is not checked.
    """
    if not source.labelled_count:
        return
    labels = set(classes)
    for batch_labels in chain([set()], source.iter_labels()):
        labels |= batch_labels
        with suppress(InputError):
            validate_class_rules(settings, labels)
            return
    # No batch supplied every name, so this raises with the complete label set.
    validate_class_rules(settings, labels)
