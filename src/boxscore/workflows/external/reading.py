"""Read the files that --predictions names."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np

from boxscore.core.images import compute_content_hash
from boxscore.datasets.yolo_results import fetch_text_files, parse_text_results
from boxscore.errors import InputError
from boxscore.evaluation.coco_results import ResultsFile, build_results_file, read_results
from boxscore.evaluation.columns import Predictions
from boxscore.evaluation.constant import CONSTANT
from boxscore.settings.results import EvaluateSettings
from boxscore.storage import Directory

_BLOCK_BYTES = 4 << 20
_FLAGS = ("image_ids", "classes", "box_format", "box_units")


@dataclass(frozen=True)
class ExternalModel:
    """A model of another tool, given by its results."""

    name: str
    model_id: str
    results: ResultsFile
    """The boxes are as the files have them."""
    flags: dict[str, str]
    """The `prediction_*` settings for this model, by their name without that prefix."""
    default_box_format: str = "xywh"
    is_text: bool = False
    has_scores: bool = True


def read_models(settings: EvaluateSettings) -> list[ExternalModel]:
    locations: dict[str, str] = {}
    for argument in settings.predictions:
        name, is_named, location = argument.partition("=")
        if not is_named:
            name, location = PurePosixPath(argument).stem, argument
        if not name or name == CONSTANT or name in locations:
            raise InputError(
                f"--predictions {argument}: the model name {name!r} is empty, reserved or repeated. "
                f"Specify a unique name as NAME={location}."
            )
        locations[name] = location
    flags_by_model = _assign_flags(settings, [*locations])
    return [_read_model(name, location, flags_by_model[name]) for name, location in locations.items()]


def _assign_flags(settings: EvaluateSettings, names: list[str]) -> dict[str, dict[str, str]]:
    """Return each model's flags. A value for one model overrides a value for all."""
    flags_by_model: dict[str, dict[str, str]] = {name: {} for name in names}
    for flag in _FLAGS:
        values: dict[str, str] = {}
        for argument in getattr(settings, f"prediction_{flag}"):
            name, _, value = argument.rpartition("=")
            if name not in ("", *names) or name in values or not value:
                raise InputError(
                    f"prediction_{flag}={argument!r} is repeated or empty, or names no model. Specify it "
                    f"once as VALUE, or as NAME=VALUE with a NAME among {', '.join(names)}."
                )
            values[name] = value
        for name in names:
            if value := values.get(name) or values.get(""):
                flags_by_model[name][flag] = value
    return flags_by_model


def _read_model(name: str, location: str, flags: dict[str, str]) -> ExternalModel:
    salt = (name + (repr(flags) if flags else "")).encode()
    try:
        try:
            return _read_json_model(name, salt, location, flags)
        except OSError:
            if not (contents := fetch_text_files(Directory(location))):
                raise
            model_id = compute_content_hash(salt + repr(contents).encode())[:16]
            return _build_text_model(name, model_id, location, contents, flags)
    except OSError as error:
        raise InputError(
            f"Cannot read --predictions file {location}: {error}. Specify it as NAME=results.json, or as "
            "NAME=DIRECTORY with one YOLO .txt file per image."
        ) from None


def _read_json_model(name: str, salt: bytes, location: str, flags: dict[str, str]) -> ExternalModel:
    file, digest = Directory(location), hashlib.sha256(salt)

    def iter_blocks() -> Iterator[bytes]:
        with file.filesystem.open(file.url, "rb") as stream:
            while block := stream.read(_BLOCK_BYTES):
                digest.update(block)
                yield block

    results = read_results(iter_blocks(), location)
    return ExternalModel(name, digest.hexdigest()[:16], results, flags)


def _build_text_model(
    name: str, model_id: str, location: str, contents: dict[str, bytes], flags: dict[str, str]
) -> ExternalModel:
    rows = parse_text_results(contents, location)
    labels, label_indices = np.unique(rows.labels, return_inverse=True)
    scores = np.ones(len(rows.boxes)) if rows.scores is None else rows.scores
    entries = Predictions(rows.image_indices, label_indices.astype(np.int32), scores, rows.boxes)
    results = build_results_file(
        location,
        [(((stem, None) for stem in contents), entries)],
        [(label.removesuffix(".0"), None) for label in labels.tolist()],
    )
    box_format = "xyxy" if rows.has_polygons else "cxcywh"
    return ExternalModel(
        name, model_id, results, flags, box_format, is_text=True, has_scores=rows.scores is not None
    )
