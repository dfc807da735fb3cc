"""`boxscore score`: update the predictions for a directory of images, then rank, report and check."""

from contextlib import suppress

import pyarrow as pa

from boxscore.artifacts.execution import SUCCESS_FILE, Execution, open_execution
from boxscore.artifacts.model_cards import DamagedModelError, StoredModel, load_stored_models
from boxscore.artifacts.model_copies import remove_model_copies, save_model_copy
from boxscore.artifacts.promotions import PromotionHistory, load_promotions
from boxscore.artifacts.results import ExecutionResult
from boxscore.artifacts.schemas import PROBLEMS
from boxscore.artifacts.tables import (
    get_predictions_table_name,
    remove_table,
    write_table,
)
from boxscore.artifacts.training_images import save_training_hashes
from boxscore.datasets import (
    Source,
    discover_source,
    discover_uri_source,
    get_class_rules,
    get_dataset_name,
    is_uri_list,
    open_dataset_root,
)
from boxscore.datasets.listing.uri_root import UriRoot
from boxscore.errors import InputError
from boxscore.inference.lookup import Models, load_run_models
from boxscore.models.names import PRETRAINED_DETECTORS
from boxscore.scoring.checks import require_passed_checks, require_passed_runs, validate_checks
from boxscore.scoring.drawing import Drawings, get_drawing_directory, invalidate_drawings
from boxscore.scoring.ground_truth import (
    apply_model_class_rules,
    validate_class_spellings,
    validate_rule_names,
)
from boxscore.scoring.lazy_models import LazyPretrainedModel, load_lazy_models
from boxscore.scoring.pins import load_pins
from boxscore.scoring.pipeline import describe_work, score_images
from boxscore.scoring.selection import ModelSelection, is_run_in_history, select_models
from boxscore.scoring.thresholds import get_thresholds, validate_threshold_classes
from boxscore.scoring.writer import delete_model_problems, update_uris
from boxscore.settings.score import ScoreSettings
from boxscore.storage import Directory
from boxscore.workflows.score_results import rank_check_and_report

_LIST_SETTINGS = ("uri_column", "keep_columns")


def score(settings: ScoreSettings) -> ExecutionResult | str:
    """Score the new and changed images of `settings.data`. A dry run returns a description of the work."""
    data = _open_data(settings)
    output_directory = Directory(settings.out or f"scores/{get_dataset_name(data)}")
    runs = [(directory, load_stored_models(directory)) for directory in map(Directory, settings.run)]

    with open_execution(
        output_directory,
        "score",
        settings,
        data,
        overwrite=settings.overwrite,
        dry_run=settings.dry_run,
        data_moved=settings.data_moved,
    ) as execution:
        # 1. Select the models and list the images. An error here leaves the output unchanged.
        validate_checks(settings.checks, output_directory, settings.slice)
        history = PromotionHistory() if execution.clears_results else load_promotions(output_directory)
        _require_models(runs, history)
        execution.checks += require_passed_runs(
            _select_used_runs(runs, settings, history), force=settings.force
        )
        pretrained = _load_pretrained_models(settings, runs, output_directory)
        selection = _select_models(execution, settings, runs, pretrained, history)
        earlier_model_ids = None if settings.backfill else selection.earlier_model_ids
        validate_threshold_classes(selection.models, settings.min_score)
        trained_models = _get_trained_models(selection.models, pretrained)
        source = _discover_source(execution, settings, selection.models, trained_models)
        drawings = _plan_drawings(source, selection, execution, settings)
        if settings.dry_run:
            return describe_work(source, selection.models, execution, earlier_model_ids)

        # 2. Run the models, and write their rows to predictions/MODEL_ID/NNNNNN.parquet.
        _prepare_output(execution, selection, pretrained)
        for model_drawings in drawings:
            model_drawings.convert_version_stamps(execution.lease.token)
        image_problems = score_images(
            source,
            selection.models,
            output_directory,
            execution,
            min_score=settings.min_score,
            write_manifest=True,
            compiled=settings.compile,
            earlier_model_ids=earlier_model_ids,
        )

        # 3. Derive the drawings, the problems table, the ranking, the checks and the report from the rows.
        for model_drawings in drawings:
            model_drawings.draw_missing(execution.lease.token)
        problems = _deduplicate_problems(pa.concat_tables([source.problems, image_problems]))
        write_table(output_directory, "problems", problems)
        rank_check_and_report(execution, settings, problems, source)

        # 4. Raise for a failure. The rows stay, and `_SUCCESS` is not written.
        source.require_complete_listing()
        require_passed_checks(execution)
    return execution.build_result()


def _open_data(settings: ScoreSettings) -> Directory:
    """Return the root of the images. Raise for a setting that has no effect on this kind of data."""
    assert settings.data  # checked by `validate_arguments`
    is_list = is_uri_list(settings.get_data())
    for name in (
        ("annotations", "format", "include", "label_from", "data_moved") if is_list else _LIST_SETTINGS
    ):
        if value := getattr(settings, name):
            kind = "a list of image URIs" if is_list else "not a CSV or Parquet file that lists images"
            raise InputError(f"{name}={value!r} has no effect, because the data is {kind}. Remove it.")
    return UriRoot() if is_list else open_dataset_root(settings.data)


def _require_models(runs: list[tuple[Directory, Models]], history: PromotionHistory) -> None:
    """Raise for a run without models, unless one of its models was promoted, and therefore copied."""
    for run, models in runs:
        if not models and run.url not in history.run_urls:
            load_run_models(run)  # raises with the likely cause


def _select_used_runs(
    runs: list[tuple[Directory, Models]], settings: ScoreSettings, history: PromotionHistory
) -> list[Directory]:
    """Return the runs from which `--models` can select a model other than the promoted one."""
    has_only_aliases = history.aliases.issuperset(settings.models)
    return [run for run, models in runs if not (has_only_aliases and is_run_in_history(run, models, history))]


def _load_pretrained_models(
    settings: ScoreSettings, runs: list[tuple[Directory, Models]], output_directory: Directory
) -> list[LazyPretrainedModel]:
    """Return the pretrained detectors in `--models` that none of `runs` contains."""
    trained_names = {name for _, models in runs for name in models}
    names = [name for name in PRETRAINED_DETECTORS if name in settings.models and name not in trained_names]
    if settings.weights and not names:
        raise InputError(
            f"--weights applies only to {' and '.join(PRETRAINED_DETECTORS)}, and only if no --run contains "
            "a model of that name. Trained models use the weights of their run. Remove --weights."
        )
    return load_lazy_models(names, settings.weights, output_directory, overwrite=settings.overwrite)


def _select_models(
    execution: Execution,
    settings: ScoreSettings,
    runs: list[tuple[Directory, Models]],
    pretrained: list[LazyPretrainedModel],
    history: PromotionHistory,
) -> ModelSelection:
    """Resolve `--models`. Raise if a model would replace stored rows and `--overwrite` is not set."""
    output_directory = execution.output_directory
    selection = select_models(
        runs,
        settings.models,
        []
        if execution.clears_results
        else load_pins(output_directory, execution.remembered, settings.models, history),
        output_directory=output_directory,
        history=history,
        pretrained=pretrained,
        max_latency_ms=settings.max_latency_ms,
        overwrite=settings.overwrite,
    )
    if selection.replaced and not settings.overwrite:
        pin = selection.replaced[0]
        origin = "" if pin.run == output_directory.url else f" from {pin.run}"
        raise InputError(
            f"{output_directory} holds the scores of {pin.model} ({pin.model_id}){origin}, "
            "and --models now selects a model that would replace it. "
            "To switch to it and keep them, run `boxscore promote`. "
            "Choose a new --out, or replace them with --overwrite."
        )
    return selection


def _discover_source(
    execution: Execution,
    settings: ScoreSettings,
    models: list[StoredModel],
    trained_models: list[StoredModel],
) -> Source:
    """List the data, to be labelled with the classes and class rules of `models`."""
    excluded_directories = [execution.output_directory]
    if settings.draw:
        excluded_directories += [
            get_drawing_directory(Directory(settings.draw), model, execution.data) for model in models
        ]
    classes = list(dict.fromkeys(name for model in models for name in model.card.classes))
    data_settings = apply_model_class_rules(settings, trained_models)
    if isinstance(execution.data, UriRoot):
        source = discover_uri_source(
            settings.get_data(), uri_column=settings.uri_column, columns=settings.keep_columns
        )
    else:
        source = discover_source(
            data_settings, outputs=excluded_directories, classes=classes, skip_unreadable=True
        )
    _validate_and_store_ground_truth_settings(execution, data_settings, models, classes, source)
    return source


def _validate_and_store_ground_truth_settings(
    execution: Execution,
    settings: ScoreSettings,
    models: list[StoredModel],
    classes: list[str],
    source: Source,
) -> None:
    """Validate `classes` and the class rules against `source`, and add both to `execution.remembered`."""
    validate_class_spellings(classes, source)
    class_rules = get_class_rules(settings)
    # Rules that `train` or an earlier execution validated need no second pass over the labels.
    validated_rules = [
        execution.remembered.get("ground_truth", {}).get("class_rules"),
        *(model.card.class_rules for model in models),
    ]
    if class_rules not in validated_rules:
        validate_rule_names(settings, classes, source)
    execution.remembered["ground_truth"] = {"classes": classes, "class_rules": class_rules}


def _get_trained_models(
    models: list[StoredModel], pretrained: list[LazyPretrainedModel]
) -> list[StoredModel]:
    pretrained_ids = {detector.card.model_id for detector in pretrained}
    return [model for model in models if model.card.model_id not in pretrained_ids]


def _plan_drawings(
    source: Source, selection: ModelSelection, execution: Execution, settings: ScoreSettings
) -> list[Drawings]:
    """Return each model's `Drawings` for `--draw`. Raise if one would replace a user's file."""
    if not settings.draw:
        return []
    redraw_all = execution.clears_results or bool(selection.replaced)
    drawings = [
        Drawings(
            source,
            model,
            get_thresholds(model, settings.min_score),
            execution.output_directory,
            Directory(settings.draw),
        )
        for model in selection.models
    ]
    for model_drawings in drawings:
        model_drawings.require_replaceable(redraw_all=redraw_all)
    return drawings


def _prepare_output(
    execution: Execution, selection: ModelSelection, pretrained: list[LazyPretrainedModel]
) -> None:
    """Delete the rows of replaced models, and then store the new pins, so that a crash cannot mix them."""
    for pin in selection.replaced:
        execution.output_directory.remove_key(SUCCESS_FILE)
        remove_table(execution.output_directory, get_predictions_table_name(pin.model_id))
        delete_model_problems(execution.output_directory, [pin.model])
        invalidate_drawings(execution.lease.token, pin.model_id)
        remove_model_copies(execution.output_directory, pin.model_id)
    if execution.clears_results:
        remove_model_copies(execution.output_directory)
        invalidate_drawings(execution.lease.token)
    if execution.data_moved:  # before the new location is stored, so that a rerun finishes the update
        update_uris(execution.output_directory, execution.data)
    execution.remembered["models"] = [pin.model_dump() for pin in selection.pins]
    execution.start_writing()
    for model in _get_trained_models(selection.models, pretrained):
        save_training_hashes(execution.output_directory, model)
    if selection.baseline and selection.baseline not in pretrained:
        with suppress(DamagedModelError):  # scoring reports a damaged file if it needs that file
            save_model_copy(execution.output_directory, selection.baseline)
    for detector in pretrained:
        detector.cache_card()


def _deduplicate_problems(problems: pa.Table) -> pa.Table:
    return problems.group_by(PROBLEMS.names, use_threads=False).aggregate([]).cast(PROBLEMS)
