"""The values of `--models` other than presets. Resolving them imports neither timm, torch nor Arrow."""

import difflib
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from boxscore.errors import InputError
from boxscore.storage import Directory

PRETRAINED_DETECTORS = {
    "coco-faster-rcnn": ("faster_rcnn", "torchvision's Faster R-CNN for COCO's 80 classes, as published"),
    "coco-detr": ("detr", "DETR for COCO's 80 classes, as published"),
}
"""By model name: the architecture's name in the registry, and a one-line description."""


def list_trained_models(runs: Iterable[Directory]) -> list[str]:
    """Return the names of the finished models in those `runs` that are on a local disk."""
    cards = [card for run in runs if run.is_local for card in Path(run.url).glob("models/*/model.json")]
    return sorted({card.parent.name for card in cards})


def validate_model_names(names: Sequence[str], available: Iterable[str], runs: Iterable[Directory]) -> None:
    """Raise `InputError` unless `names` is non-empty and each is `best`, `all` or in `available`."""
    valid_names = dict.fromkeys(["best", "all", *available])
    for name in names or [""]:
        if name not in valid_names:
            locations = " or ".join(map(str, runs))
            raise InputError(
                f"There is no model '{name}' in {locations}. Give --models from {', '.join(valid_names)}."
            )


def create_unknown_model_error(
    name: str, presets: Collection[str], timm_names: Collection[str]
) -> InputError:
    valid_names = [*presets, *PRETRAINED_DETECTORS]
    matches = difflib.get_close_matches(name.lower(), valid_names, n=1) or difflib.get_close_matches(
        name, timm_names, n=1
    )
    hint = f"Did you mean '{matches[0]}'? " if matches else ""
    return InputError(f"Unknown model '{name}'. {hint}Use {', '.join(valid_names)} or any timm name.")
