"""`boxscore evaluate`: rank the models of other tools from their results files."""

import re
from collections.abc import Iterator
from dataclasses import fields
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.execution import Execution, ImageCounts, open_execution
from boxscore.artifacts.large_tables import write_batches
from boxscore.artifacts.results import ExecutionResult
from boxscore.artifacts.schemas import MANIFEST, build_problem_table
from boxscore.artifacts.tables import (
    conform_table,
    get_predictions_table_name,
    list_table_files,
    open_parquet,
    read_table,
    remove_table,
    write_table,
)
from boxscore.core.arrow import release_unused_memory
from boxscore.core.progress import log_message
from boxscore.datasets import Source, build_spilled_manifest, discover_source, open_dataset_root
from boxscore.datasets.formats.csv.classes import OPEN_IMAGES_ID
from boxscore.datasets.result_ids import ClassIds
from boxscore.errors import InputError
from boxscore.evaluation.ranking import Ranking, rank_models
from boxscore.evaluation.scratch import Database, open_scratch_database
from boxscore.evaluation.stored import load_stored_predictions
from boxscore.reporting import write_report
from boxscore.scoring.checks import require_passed_checks, run_checks, validate_checks
from boxscore.settings.results import EvaluateSettings
from boxscore.settings.score import parse_min_scores
from boxscore.storage import Directory
from boxscore.workflows.external.dataset import EvaluationDataset
from boxscore.workflows.external.image_ids import ImageIds
from boxscore.workflows.external.interpretation import ResolvedResults, resolve_results
from boxscore.workflows.external.reading import ExternalModel, read_models
from boxscore.workflows.external.rows import RowBuilder


class EvaluationResult(ExecutionResult):
    """The result of `evaluate`, which also has the attributes of its `ranking`."""

    def __getattr__(self, name: str) -> Any:
        if name in {field.name for field in fields(Ranking)}:
            return getattr(self.ranking, name)
        raise AttributeError(name)

    def __repr__(self) -> str:
        return repr(self.ranking)


def evaluate(settings: EvaluateSettings) -> EvaluationResult:
    assert settings.data  # checked by argument validation
    output_directory = Directory(settings.out)
    with open_execution(
        output_directory, "evaluate", settings, open_dataset_root(settings.data), overwrite=settings.overwrite
    ) as execution:
        _validate_latency_limit(settings, execution)
        validate_checks(settings.checks, output_directory, settings.slice)
        with open_scratch_database() as database:
            image_count, labelled_images = _store_rows(database, settings, execution)
        release_unused_memory()
        execution.ranking = rank_models(output_directory, settings, execution.models, labelled_images)
        # Every attempt reads all images, so this one's counts are those of the execution.
        counts = ImageCounts(execution.new, execution.changed, execution.failed, processed=image_count)
        run_checks(execution, settings, counts)
        execution.record_status("unfinished")  # the report sees this attempt's counts and models
        release_unused_memory()
        write_report(output_directory, is_locked=True)
        require_passed_checks(execution)
    return EvaluationResult(**vars(execution.build_result()))


def _validate_latency_limit(settings: EvaluateSettings, execution: Execution) -> None:
    if settings.max_latency_ms and not execution.remembered.get("models"):
        raise InputError(
            f"max_latency_ms={settings.max_latency_ms:g} has no effect: results files contain no latency,"
            f" and {execution.output_directory} holds no model from `boxscore score`. "
            "Remove max_latency_ms."
        )


def _store_rows(
    database: Database, settings: EvaluateSettings, execution: Execution
) -> tuple[int, pa.ChunkedArray]:
    """Match the files' detections with the dataset, and store both.

    Return the number of evaluated images, and the names of all labelled images in the listing.
    """
    models, output_directory = read_models(settings), execution.output_directory
    replaced = (
        []
        if execution.clears_results
        else _find_replaced_model_ids(output_directory, models, settings.overwrite)
    )
    # Models that `score` stored here are comparable only on the ground truth that it read.
    ground_truth = execution.remembered.get("ground_truth", {})
    settings = settings.apply_class_rules(ground_truth.get("class_rules", {}), output_directory.url)
    classes = ground_truth.get("classes") or _find_open_images_ids(models)
    release_unused_memory()
    source = discover_source(settings, outputs=[output_directory], classes=classes)
    image_ids = ImageIds(database, source)
    class_ids = ClassIds(source, settings, image_ids.files)
    predicted = set().union(*(class_ids.get_class_names(model.results.classes) for model in models))
    predicted.update(name for model in models for name in model.flags.get("classes", "").split(","))
    dataset, problems = _read_dataset(source, image_ids, settings, execution, predicted - {""})
    resolved = [resolve_results(model, image_ids, class_ids, dataset, settings) for model in models]
    _validate_threshold_classes(settings, resolved, dataset)
    is_selected = _select_images(dataset, resolved, source)
    builders = [RowBuilder(database, item, dataset, is_selected) for item in resolved]
    thresholds = [builder.select_thresholds(settings.min_score) for builder in builders]
    result_problems = [problem for item in resolved for problem in item.problems]
    for problem in result_problems:
        log_message(f"{problem.path}: {problem.detail} ({problem.action})")

    execution.start_writing()
    for model_id in replaced:
        remove_table(output_directory, get_predictions_table_name(model_id))
    for builder, model_thresholds in zip(builders, thresholds, strict=True):
        builder.write_rows(model_thresholds, execution)
    execution.failed = int((is_selected & ~dataset.is_readable).sum())
    unlisted_rows = _iter_unlisted_rows(source, output_directory)
    write_batches(output_directory, "manifest", chain(dataset.iter_manifest(), unlisted_rows))
    _, *other_keys = list_table_files(output_directory, "manifest")  # `score` writes several files
    for key in other_keys:
        output_directory.remove_key(key)
    write_table(
        output_directory, "problems", pa.concat_tables([problems, build_problem_table(result_problems)])
    )
    return int(is_selected.sum()), source.get_labelled_images()


def _iter_unlisted_rows(source: Source, output_directory: Directory) -> Iterator[pa.Table]:
    """Yield the stored manifest rows of images that left the listing and still have predictions."""
    listed = source.entry_table.read_all(["image"])["image"]
    unlisted = [pa.array([], pa.string())]
    for model in load_stored_predictions(output_directory):
        predicted = pa.concat_tables(model.iter_columns(["image"]))["image"]
        unlisted += predicted.filter(pc.invert(pc.is_in(predicted, listed))).chunks
    if images := pa.chunked_array(unlisted):
        for key in list_table_files(output_directory, "manifest"):
            for batch in open_parquet(output_directory, key).iter_batches():
                yield conform_table(pa.table(batch).filter(pc.is_in(batch["image"], images)), MANIFEST)


def _find_open_images_ids(models: list[ExternalModel]) -> list[str]:
    """Return the Open Images class ids in the results. Such classes are matched by id, not by name."""
    class_names = {name or str(category) for model in models for category, name in model.results.classes}
    return sorted(label for label in class_names if re.match(OPEN_IMAGES_ID, label))


def _find_replaced_model_ids(
    output_directory: Directory, models: list[ExternalModel], overwrite: bool
) -> list[str]:
    """Return the ids of stored models that have the name of one of `models` but other detections."""
    ids = {model.name: model.model_id for model in models}
    replaced = [
        rows
        for rows in load_stored_predictions(output_directory)
        if ids.get(rows.model, rows.model_id) != rows.model_id
    ]
    if replaced and not overwrite:
        raise InputError(
            f"{output_directory} contains different detections under the name {replaced[0].model}."
            " Specify another name or --out, or replace them with --overwrite."
        )
    return [rows.model_id for rows in replaced]


def _read_dataset(
    source: Source,
    image_ids: ImageIds,
    settings: EvaluateSettings,
    execution: Execution,
    predicted_classes: set[str],
) -> tuple[EvaluationDataset, pa.Table]:
    """Return the dataset and its problems. Class rules may name `predicted_classes`, which it may lack."""
    previous, problems = (
        None if execution.clears_results else read_table(execution.output_directory, name)
        for name in ("manifest", "problems")
    )
    manifest, problems = build_spilled_manifest(
        source,
        settings,
        previous=previous,
        previous_problems=problems,
        other_labels=predicted_classes,
        compare_pixels=False,
    )
    return EvaluationDataset(source, manifest, problems, image_ids.get_integer_ids()), problems


def _validate_threshold_classes(
    settings: EvaluateSettings, resolved: list[ResolvedResults], dataset: EvaluationDataset
) -> None:
    classes = dataset.classes.union(name for item in resolved for name in item.classes if name)
    if unknown := parse_min_scores(settings.min_score)[1].keys() - classes:
        raise InputError(
            f"--min-score names the class {min(unknown)!r}, which neither the labels nor --predictions have. "
            f"The classes are: {', '.join(sorted(classes))}."
        )


def _select_images(dataset: EvaluationDataset, resolved: list[ResolvedResults], source: Source) -> np.ndarray:
    """Return the mask of all images, readable or not, of the splits that any results refer to.

    An image that a results file omits counts as a miss.
    """
    indices = np.concatenate([item.image_indices for item in resolved])
    splits = dataset.split[indices[indices >= 0]]
    is_selected = np.isin(dataset.split, splits if len(splits) else dataset.split)
    if not (is_selected & dataset.is_labelled).any():
        raise InputError(
            f"No image in --predictions has labels in {source.root}. Specify them with --annotations."
        )
    return is_selected
