"""The last stages of a training run: score its dataset with every stored model, rank, check and report."""

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.execution import Execution
from boxscore.artifacts.model_cards import StoredModel
from boxscore.artifacts.tables import write_table
from boxscore.datasets import Source, build_source_from_manifest
from boxscore.datasets.failures import SKIPPED_IMAGE_KINDS
from boxscore.errors import BoxscoreError, ModelsFailedError
from boxscore.evaluation.ranking import rank_models
from boxscore.reporting import write_report
from boxscore.scoring.checks import require_passed_checks, run_checks
from boxscore.scoring.counts import count_execution_images
from boxscore.scoring.pipeline import score_images
from boxscore.scoring.stages import MODEL_PROBLEM_KINDS
from boxscore.scoring.writer import open_predictions
from boxscore.settings.train import TrainSettings
from boxscore.workflows.class_spellings import apply_dataset_classes


def score_and_report(
    execution: Execution,
    settings: TrainSettings,
    manifest: pa.Table,
    problems: pa.Table,
    training_problems: pa.Table,
    failure_message: str,
) -> None:
    """Score the dataset with every stored model, then rank, run the checks and write the report."""
    output_directory = execution.output_directory
    hashed_images = select_hashed_images(manifest)
    unreadable_count = len(select_unreadable_images(problems))
    if training_problems:
        write_table(output_directory, "problems", problems := pa.concat_tables([problems, training_problems]))
    if not (models := apply_dataset_classes(output_directory, manifest)):
        raise BoxscoreError(failure_message)
    if model_problems := _score_run_images(
        build_source_from_manifest(execution.data, hashed_images), models, execution
    ):
        write_table(output_directory, "problems", pa.concat_tables([problems, model_problems]))
    execution.ranking = rank_models(output_directory, settings, execution.models)
    counts = count_execution_images(execution)
    execution.totals = replace(
        counts, failed=counts.failed + unreadable_count, processed=len(hashed_images) + unreadable_count
    )
    run_checks(execution, settings, execution.totals)
    execution.record_status("unfinished")  # the report sees this attempt's counts and models
    write_report(output_directory)
    require_passed_checks(execution)
    if failure_message:
        raise ModelsFailedError(failure_message)


def select_hashed_images(manifest: pa.Table) -> pa.Table:
    return manifest.filter(manifest["content_hash"].is_valid())


def select_unreadable_images(problems: pa.Table) -> pa.Table:
    return problems.filter(pc.field("kind").isin(SKIPPED_IMAGE_KINDS))


def _score_run_images(source: Source, models: list[StoredModel], execution: Execution) -> pa.Table:
    """Score `source` and return the models' problems. Delete the predictions of images not in `source`."""
    for model in models:
        table = open_predictions(execution.output_directory, model.card.model_id, execution.lease.token)
        table.delete_rows_except(source.entries["image"])
    problems = score_images(source, models, execution.output_directory, execution)
    return problems.filter(
        pc.field("kind").isin(MODEL_PROBLEM_KINDS) & pc.field("path").isin(source.entries["image"])
    )
