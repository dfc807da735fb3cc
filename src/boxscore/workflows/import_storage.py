"""Store an imported model in a run, and update the ranking of a run that has a dataset."""

from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.execution import StoredSettings, open_execution, read_settings
from boxscore.artifacts.lease import acquire_lease
from boxscore.artifacts.model_cards import (
    CARD_FILE,
    TRAINING_IMAGES_FILE,
    ModelCard,
    get_model_key,
    load_stored_models,
    read_model,
)
from boxscore.artifacts.ownership import require_replaceable
from boxscore.artifacts.schemas import PROBLEMS
from boxscore.artifacts.tables import from_parquet, get_predictions_table_name, read_table, remove_table
from boxscore.artifacts.training_images import select_content_hashes
from boxscore.core.progress import log_message
from boxscore.datasets import open_dataset_root
from boxscore.datasets.classes import normalize_class_name
from boxscore.datasets.loader import ImageLoader, LoadFailure
from boxscore.errors import InputError
from boxscore.evaluation.ranking import Ranking
from boxscore.scoring.stages import MODEL_PROBLEM_KINDS
from boxscore.scoring.writer import delete_model_problems
from boxscore.settings.ranking import OutputSettings, RankSettings
from boxscore.settings.train import TrainSettings
from boxscore.storage import Directory
from boxscore.workflows.class_spellings import list_dataset_classes
from boxscore.workflows.run_results import score_and_report

_BATCH_ROWS = 1000


def add_model_to_run(
    run: Directory, card: ModelCard, files: Mapping[str, bytes], *, overwrite: bool
) -> tuple[ModelCard, Ranking | None]:
    """Write the model's `files` and `card`. Return the stored card, and the new ranking if `run` has one."""
    if (stored := read_settings(run)) and stored.command != "train":
        raise InputError(f"{run} holds the results of `boxscore {stored.command}`. Choose another --out.")
    if stored and _has_finished_training(run):
        return _add_and_rank(run, stored, card, files, overwrite=overwrite)
    lease = acquire_lease(run)
    try:
        _write_model(run, card, files, _find_replaced_card(run, card, files, overwrite=overwrite))
    finally:
        lease.release()
    if stored:
        log_message(
            f"{card.name} is not ranked yet, because training into {run} has not finished. Rerun train."
        )
    return card, None


def _has_finished_training(run: Directory) -> bool:
    runs = read_table(run, "runs", ["started_at", "command", "status"])
    trainings = runs.filter(pc.field("command") == "train").sort_by("started_at") if runs else None
    return bool(trainings and trainings["status"][-1].as_py() == "ok")


def _add_and_rank(
    run: Directory, stored: StoredSettings, card: ModelCard, files: Mapping[str, bytes], *, overwrite: bool
) -> tuple[ModelCard, Ranking | None]:
    """Add the model to a finished run, and repeat the last steps of `train` with its settings."""
    names = RankSettings.model_fields.keys() | OutputSettings.model_fields.keys()
    settings = TrainSettings.from_values(
        {name: stored.settings[name] for name in names & stored.settings.keys()}
    )
    data = open_dataset_root(stored.data)
    with open_execution(run, "import", settings, data, overwrite=False) as execution:
        manifest, problems = read_table(run, "manifest"), read_table(run, "problems")
        if manifest is None or problems is None:
            raise InputError(f"{run} lacks its manifest or problems table. Rerun its train command.")
        _require_shared_class(card, manifest, run)
        _require_held_out_images(card, files, manifest, run)
        _require_readable_images(data, manifest, run)
        replaced = _find_replaced_card(run, card, files, overwrite=overwrite)
        execution.start_writing()
        _write_model(run, card, files, replaced)
        problems = problems.filter(~pc.field("kind").isin(MODEL_PROBLEM_KINDS))
        score_and_report(execution, settings, manifest, problems, PROBLEMS.empty_table(), "")
        return load_stored_models(run)[card.name].card, execution.ranking


def _require_shared_class(card: ModelCard, manifest: pa.Table, run: Directory) -> None:
    dataset_classes = list_dataset_classes(manifest)
    if dataset_classes.keys().isdisjoint(map(normalize_class_name, card.classes)):
        raise InputError(
            f"{card.name} has none of the classes of {run}, such as {sorted(dataset_classes.values())[:10]}. "
            f"Its own include {card.classes[:10]}. Rename them with --classes, or choose another --out."
        )


def _require_held_out_images(
    card: ModelCard, files: Mapping[str, bytes], manifest: pa.Table, run: Directory
) -> None:
    """Raise if the model's training images would leave only `train` images to rank all models on."""
    if TRAINING_IMAGES_FILE not in files:
        return
    trained = select_content_hashes(
        from_parquet(files[TRAINING_IMAGES_FILE], TRAINING_IMAGES_FILE), ["train"]
    )
    held_out = manifest.filter(pc.field("split").isin(["val", "test"]))
    if held_out and not held_out.filter(~pc.field("content_hash").isin(trained)):
        raise InputError(
            f"With this --trained-on, {card.name} was trained on all {len(held_out):,} val and test images "
            f"of {run}, so none would remain to rank its models. Import into another --out, and compare the "
            "runs with `score` on other labelled images."
        )


def _require_readable_images(data: Directory, manifest: pa.Table, run: Directory) -> None:
    """Raise if the dataset has moved or changed, because an image that fails is a miss for every model."""
    entries = manifest.select(["image", "content_hash"]).drop_null()
    loader = ImageLoader(data)
    for batch in entries.to_batches(_BATCH_ROWS):
        rows = batch.to_pylist()
        for row, image in zip(rows, loader.prefetch_images(rows), strict=True):
            if isinstance(result := image.load(len, row["content_hash"]), LoadFailure):
                raise InputError(
                    f"The dataset of {run} has moved or changed: cannot read {data.get_uri(row['image'])} "
                    f"({result.message}). Restore it, or import into another --out and rank with `score`."
                )


def _find_replaced_card(
    run: Directory, card: ModelCard, files: Mapping[str, bytes], *, overwrite: bool
) -> ModelCard | None:
    """Return the card that the model's directory has now, if any. Raise if it must not be replaced."""
    contents = {get_model_key(card.name, file): data for file, data in files.items()}
    card_key = get_model_key(card.name, CARD_FILE)
    if not (existing := read_model(run, card.name) if run.has_key(card_key) else None):
        # Only the files of an interrupted import of the same model can be there.
        require_replaceable(run, [*contents, card_key], lambda _, key: run.read(key) == contents.get(key))
        return None
    if not existing.card.is_imported:
        raise InputError(f"{run} has a trained model named {card.name}. Choose another --name.")
    if existing.card.model_id != card.model_id and not overwrite:
        raise InputError(
            f"{run} has a model {card.name} that was imported from another graph or with other flags. "
            "Choose another --name, or replace it with --overwrite."
        )
    return existing.card


def _write_model(
    run: Directory, card: ModelCard, files: Mapping[str, bytes], replaced: ModelCard | None
) -> None:
    """Write the card last, because it marks a complete model."""
    if replaced and replaced.model_id != card.model_id:
        remove_table(run, get_predictions_table_name(replaced.model_id))
        delete_model_problems(run, [card.name])
        for file in replaced.sha256.keys() - files.keys():
            run.remove_key(get_model_key(card.name, file))
    for file, data in files.items():
        run.write(get_model_key(card.name, file), data)
    run.write(get_model_key(card.name, CARD_FILE), card.model_dump_json(indent=2).encode())
