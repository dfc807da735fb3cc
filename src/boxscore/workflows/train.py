"""`boxscore train`: read, fine-tune, score, rank and report. Work that the run has stored is skipped."""

from contextlib import closing

import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.checks import store_checks
from boxscore.artifacts.execution import Execution, open_execution, read_settings
from boxscore.artifacts.lease import LEASE_KEY
from boxscore.artifacts.results import CheckResult, ExecutionResult
from boxscore.artifacts.schemas import build_problem_table
from boxscore.artifacts.tables import read_table, write_table
from boxscore.core.progress import log_message
from boxscore.datasets import (
    Source,
    build_manifest,
    describe_image_counts,
    discover_source,
    get_class_rules,
    get_dataset_name,
)
from boxscore.datasets.checking import SignatureCache
from boxscore.datasets.formats import describe_expected_files
from boxscore.datasets.seen_images import AncestorImages
from boxscore.datasets.splits import INHERITED_SPLIT, NEAR_DUPLICATE_KINDS
from boxscore.datasets.summary import append_class_problems, describe_untrained_classes
from boxscore.errors import CheckFailedError, InputError
from boxscore.runtime.executors import select_executor
from boxscore.scoring.checks import validate_checks
from boxscore.scoring.writer import delete_model_problems, update_uris
from boxscore.settings.ranking import ERROR_RATE_CHECK
from boxscore.settings.synth import SynthSettings
from boxscore.settings.train import TrainSettings
from boxscore.storage import Directory
from boxscore.training.config import TrainingData
from boxscore.training.launcher import Launcher
from boxscore.training.parents import find_parents, inherit_settings, list_parent_runs, needs_stored_ancestors
from boxscore.training.requested_models import list_trainable_names, resolve_requested_models
from boxscore.training.reruns import list_repeated_models
from boxscore.training.run_plan import RunPlan
from boxscore.workflows.run_results import score_and_report, select_hashed_images, select_unreadable_images
from boxscore.workflows.synth import synth

_MAX_UNLABELLED_IMAGES = 1000


def train(settings: TrainSettings) -> ExecutionResult | str:
    """Train the requested models that the output directory lacks. A dry run returns the plan as text.

    `RunPlan` decides which models to train, and `Launcher` decides where and trains them.
    """
    settings = inherit_settings(settings)
    has_trainable_models = bool(list_trainable_names(settings))
    # Created first, so that the training process imports torch while this one reads the dataset.
    launcher = Launcher(settings, has_trainable_models=has_trainable_models)
    with closing(launcher):
        output_directory = _resolve_output_directory(settings)
        validate_checks(settings.checks, output_directory, settings.slice)
        requested_models = resolve_requested_models(settings, output_directory)
        parents = find_parents(settings, requested_models)
        parent_runs = list_parent_runs(settings, parents, output_directory)
        settings = _generate_missing_data(settings, output_directory)
        source = _discover_labelled_source(settings, output_directory)

        with open_execution(
            output_directory,
            "train",
            settings,
            source.root,
            overwrite=settings.overwrite,
            dry_run=settings.dry_run,
        ) as execution:
            signature_cache = SignatureCache(output_directory)
            keep_stored = needs_stored_ancestors(settings, requested_models, output_directory)
            ancestors = AncestorImages(parent_runs, output_directory, keep_stored=keep_stored)
            manifest, problems = _build_validated_manifest(
                source, settings, execution, signature_cache, ancestors
            )
            data = TrainingData(manifest)
            run_plan = RunPlan(
                requested_models,
                data,
                get_class_rules(settings),
                output_directory,
                settings.time_limit_seconds,
                parents=parents,
                repeated_names=list_repeated_models(settings, output_directory),
            )
            if not settings.overwrite:
                run_plan.require_no_outdated_models()
            run_plan.validate_destinations()
            jobs = run_plan.build_jobs(source.root)
            plan_description = "\n".join(
                [launcher.plan_training(jobs, data), *run_plan.describe_weights(jobs)]
            )
            if settings.dry_run:
                return plan_description
            log_message(plan_description)

            # Everything is validated. Stored results change only from here on.
            if execution.data_moved:
                update_uris(output_directory, source.root)
            execution.start_writing()
            if settings.checks and not run_plan.kept_cards:
                _store_pending_checks(execution, settings)
            delete_model_problems(output_directory, run_plan.outdated_names)
            run_plan.remove_outdated()
            ancestors.save_images()
            write_table(output_directory, "manifest", manifest)
            write_table(output_directory, "problems", problems)
            signature_cache.save_signatures()
            run_plan.store_baselines()
            for name, error in launcher.train_models():
                run_plan.record_failure(name, error)
            run_plan.remove_stale_checkpoints()
            if run_plan.adds_models:
                _store_pending_checks(execution, settings)
            training_problems = build_problem_table(launcher.problems.values())
            score_and_report(
                execution, settings, manifest, problems, training_problems, "\n".join(run_plan.failures)
            )
    return execution.build_result()


def _store_pending_checks(execution: Execution, settings: TrainSettings) -> None:
    """Store the checks as errors until `run_checks` replaces them, so that `score` refuses a killed run."""
    definitions = {name: check.sql for name, check in settings.checks.items() if check.severity == "error"}
    definitions[ERROR_RATE_CHECK] = str(settings.max_error_rate)
    message = "The check '{}' has not run, because train was interrupted or is still running."
    results = [
        CheckResult(name, "error", None, message.format(name), text) for name, text in definitions.items()
    ]
    store_checks(execution.output_directory, execution.execution_id, results)


def _resolve_output_directory(settings: TrainSettings) -> Directory:
    return Directory(
        settings.out or f"runs/{get_dataset_name(Directory(settings.data)) if settings.data else 'synth'}"
    )


def _generate_missing_data(settings: TrainSettings, output_directory: Directory) -> TrainSettings:
    """Without `data`, generate the `synth` dataset next to the run and return settings that use it."""
    if settings.data or settings.synth is None:
        return settings
    synth_settings = SynthSettings.from_values(
        {"out": f"{output_directory}-data", **settings.synth}, origin="synth"
    )
    synth(synth_settings)
    return settings.model_copy(update={"data": synth_settings.out})


def _discover_labelled_source(settings: TrainSettings, output_directory: Directory) -> Source:
    source = discover_source(settings, outputs=[output_directory])
    if not source.entries["labels_version"].drop_null():
        raise InputError(
            f"{source.root} has images and no labels. Searched for {describe_expected_files()}. "
            "Specify their location with --annotations."
        )
    return source


def _build_validated_manifest(
    source: Source,
    settings: TrainSettings,
    execution: Execution,
    signature_cache: SignatureCache,
    ancestors: AncestorImages,
) -> tuple[pa.Table, pa.Table]:
    """Return the `manifest` and `problems` tables. Images that an earlier run hashed are not read again."""
    select_executor().validate_paths(*source.directories)
    select_executor().validate_paths(execution.output_directory.url, marker_file=LEASE_KEY)
    manifest, problems = (read_table(execution.output_directory, name) for name in ("manifest", "problems"))
    manifest, problems = build_manifest(
        source,
        settings,
        previous=manifest,
        previous_problems=problems,
        unlabelled_limit=_MAX_UNLABELLED_IMAGES,
        keep_splits=_has_same_split_settings(execution.output_directory, settings),
        compare_pixels=True,
        signature_cache=signature_cache,
        inherit_splits=ancestors.inherit_splits if ancestors else None,
    )
    problems = append_class_problems(manifest, problems)
    log_message(describe_image_counts(manifest))
    if message := describe_untrained_classes(problems):
        log_message(message)
    _log_near_duplicates(problems)
    if moved_count := len(problems.filter(pc.field("kind") == INHERITED_SPLIT)):
        log_message(
            f"{moved_count:,} images leave their declared split, because the initial weights were trained or "
            "selected on them. The problems table lists them."
        )
    unreadable = select_unreadable_images(problems)
    attempted_count = len(select_hashed_images(manifest)) + len(unreadable)
    if len(unreadable) / attempted_count > settings.max_error_rate:
        message = (
            f"{len(unreadable):,} of {attempted_count:,} images could not be read, which exceeds "
            f"--max-error-rate={settings.max_error_rate:g}, so nothing was trained. The first is "
            f"{unreadable['path'][0]}: {unreadable['detail'][0]}. "
            f"To list all of them: boxscore inspect {source.root}"
        )
        limit = str(settings.max_error_rate)
        execution.checks.append(CheckResult(ERROR_RATE_CHECK, "failed", len(unreadable), message, limit))
        raise CheckFailedError(message)
    return manifest, problems


def _has_same_split_settings(output_directory: Directory, settings: TrainSettings) -> bool:
    """Return whether the run in `output_directory` assigned its splits with the options in `settings`."""
    if not (stored := read_settings(output_directory)):
        return output_directory.has_key("models")  # otherwise the manifest is from `inspect`
    stored_options = stored.settings.get("split_by"), stored.settings.get("split_seed", 0)
    return stored_options == (settings.split_by, settings.split_seed)


def _log_near_duplicates(problems: pa.Table) -> None:
    grouped_count, cross_split_count = (
        len(problems.filter(pc.field("kind") == kind)) for kind in NEAR_DUPLICATE_KINDS
    )
    if grouped_count or cross_split_count:
        log_message(
            f"{grouped_count + cross_split_count:,} images are near-duplicates of another image, "
            f"{cross_split_count:,} of them across splits. The problems table lists them."
        )
