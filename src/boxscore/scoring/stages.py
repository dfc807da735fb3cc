"""The second half of the scoring stage: run every model on the loaded pixels, and match the annotations."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.schemas import PREDICTIONS, Problem
from boxscore.core.arrow import with_column
from boxscore.core.thresholds import Thresholds
from boxscore.evaluation.rows import build_prediction_rows
from boxscore.inference.detection import (
    NON_FINITE_MESSAGE,
    InferenceResult,
    describe_truncation,
    predict_detections,
)
from boxscore.inference.engines import Engine, PackedModel
from boxscore.scoring.loading import LOADED_SCHEMA, LoadedBatch, LoadingStage, get_unchanged_mask

NON_FINITE, TRUNCATED = "non_finite_output", "truncated_detections"
MODEL_PROBLEM_KINDS = (NON_FINITE, TRUNCATED)


@dataclass
class InferenceStage:
    """Adds two columns per model: its prediction row as a struct, and its seconds per image."""

    models: Sequence[PackedModel]
    thresholds: Sequence[Thresholds]

    @cached_property
    def _engines(self) -> list[Engine]:
        return [model.create_engine() for model in self.models]

    def __call__(self, loaded: LoadedBatch) -> pa.Table:
        scored, images = loaded.rows, loaded.rows.select(LOADED_SCHEMA.names)
        is_decoded = pc.equal(images["status"], "ok").to_numpy(zero_copy_only=False)
        for index, (model, thresholds) in enumerate(zip(self.models, self.thresholds, strict=True)):
            card = model.card
            is_unchanged = get_unchanged_mask(scored, card.model_id).to_numpy(zero_copy_only=False)
            if is_unchanged.all():  # the stored rows stay, so no engine is needed
                scored = scored.append_column(card.model_id, pa.nulls(len(scored), pa.struct(PREDICTIONS)))
                scored = scored.append_column(get_seconds_column(card.model_id), pa.repeat(0.0, len(scored)))
                continue
            engine, start_time = self._engines[index], time.perf_counter()
            transform = card.preprocessing
            pixels = (loaded.device_pixels if model.accepts_device_pixels else loaded.pixels)[transform]
            result = predict_detections(
                engine, transform, pixels, loaded.sizes_wh, thresholds.lowest, is_decoded & ~is_unchanged
            )
            problems = _list_problems(images, result, card.name, thresholds.lowest)
            scored = _append_problems(scored, problems)
            rows = build_prediction_rows(
                _append_engine_columns(_mark_rows(images, problems), model),
                result.detections,
                model=card.name,
                model_id=card.model_id,
                classes=card.classes,
                threshold=thresholds,
            )
            seconds = np.full(len(rows), (time.perf_counter() - start_time) / len(rows))
            scored = scored.append_column(card.model_id, rows.to_struct_array())
            scored = scored.append_column(get_seconds_column(card.model_id), pa.array(seconds))
        return scored


def _list_problems(
    images: pa.Table, result: InferenceResult, model_name: str, threshold: float
) -> dict[int, Problem]:
    """Return one model's problems by row index."""
    problems = {}
    for index in np.flatnonzero(~result.is_finite | result.is_truncated).tolist():
        path = images["image"][index].as_py()
        if result.is_finite[index]:
            message = describe_truncation(result.detections.scores[index], threshold)
            problems[index] = Problem(path, TRUNCATED, "kept", f"{model_name} {message}")
        else:
            problems[index] = Problem(path, NON_FINITE, "skipped", f"{model_name} {NON_FINITE_MESSAGE}")
    return problems


def is_problem_of_model(problem: Mapping[str, str], model_names: Iterable[str]) -> bool:
    """Return whether one of the models `model_names` reported `problem`."""
    prefixes = tuple(f"{name} " for name in model_names)
    return problem["kind"] in MODEL_PROBLEM_KINDS and problem["detail"].startswith(prefixes)


def _mark_rows(images: pa.Table, problems: dict[int, Problem]) -> pa.Table:
    """Set `error` in the rows with `problems`, and also `status` and `retry` in those without a result."""
    if not problems:
        return images
    rows = images.to_pylist()
    for index, problem in problems.items():
        rows[index]["error"] = problem.detail
        if problem.kind == NON_FINITE:
            rows[index] |= {"status": "error", "retry": True}
    return pa.Table.from_pylist(rows, images.schema)


def _append_engine_columns(images: pa.Table, model: PackedModel) -> pa.Table:
    for name, value in model.describe_engine().items():
        images = images.append_column(name, pa.repeat(value, len(images)))
    return images


def _append_problems(scored: pa.Table, problems: dict[int, Problem]) -> pa.Table:
    if not problems:
        return scored
    problem_lists = scored["problems"].to_pylist()
    for index, problem in problems.items():
        problem_lists[index] = [*(problem_lists[index] or []), problem._asdict()]
    return with_column(scored, "problems", pa.array(problem_lists, scored["problems"].type))


def get_seconds_column(model_id: str) -> str:
    return f"seconds {model_id}"


@dataclass
class ScoringStage:
    """Runs both halves in one worker, so that no pixels are transferred between processes."""

    loading_stage: LoadingStage
    inference_stage: InferenceStage

    def __call__(self, entries: pa.Table) -> pa.Table:
        return self.inference_stage(self.loading_stage(entries))
