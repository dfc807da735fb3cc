"""Run two models on labelled images that neither was trained or selected on, and compare them."""

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.execution import open_execution, read_settings
from boxscore.artifacts.model_cards import StoredModel
from boxscore.artifacts.schemas import MANIFEST
from boxscore.artifacts.tables import conform_table, list_table_files, open_parquet, read_table
from boxscore.artifacts.training_images import has_training_images, read_imported_images
from boxscore.core.spill import SpilledTable
from boxscore.datasets import Source, build_source_from_manifest, discover_source, open_dataset_root
from boxscore.datasets.checking import SignatureCache
from boxscore.datasets.seen_images import SEEN_IMAGES, load_seen_images, match_splits
from boxscore.datasets.source import select_labelled
from boxscore.errors import BoxscoreError, CheckFailedError, InputError
from boxscore.evaluation.comparison import ModelComparison, compare_models
from boxscore.evaluation.stored import load_stored_predictions
from boxscore.scoring.ground_truth import validate_class_spellings
from boxscore.scoring.pipeline import score_images
from boxscore.settings.data import DataSettings
from boxscore.storage import WORK_DIRECTORY, Directory

_SCRATCH_KEY = f"{WORK_DIRECTORY}/comparison"
_MAX_ERROR_RATE = 0.05


def compare_on_held_out_images(
    candidate: StoredModel, baseline: StoredModel, data: DataSettings | None, output_directory: Directory
) -> ModelComparison:
    """Compare the models on `data`, or else on the `test` split of the candidate's run.

    `val` images are excluded like `train` images, because they selected a model's checkpoint, thresholds and
    rank. So are their near-duplicates, and those of the runs that a model was initialized from. The caller
    holds the lease of `output_directory`, which stores the temporary rows, because a cluster's workers can
    write there. Raise `CheckFailedError` if no image remains.
    """
    for model in (candidate, baseline):
        _require_training_images(model)
    classes = list(dict.fromkeys([*candidate.card.classes, *baseline.card.classes]))
    shared_classes = {*candidate.card.classes} & {*baseline.card.classes}
    if data:
        data = data.apply_class_rules(candidate.card.class_rules, f"the model {candidate.card.name}")
        source = discover_source(data, outputs=[output_directory], classes=classes)
        source.require_complete_listing()
        source = replace(source, entry_table=SpilledTable(map(select_labelled, source.iter_entries())))
    else:
        source = _build_test_source(candidate.run)
    validate_class_spellings(classes, source)
    scratch, comparison = Directory(output_directory.get_uri(_SCRATCH_KEY)), None
    output_directory.remove_key(_SCRATCH_KEY)  # the rows of a killed comparison
    try:
        if source.image_count:
            _score_models(source, [candidate, baseline], scratch)
            rows = {stored.model_id: stored for stored in load_stored_predictions(scratch)}
            comparison = compare_models(
                rows[candidate.card.model_id],
                rows[baseline.card.model_id],
                excluded_hashes=[_find_seen_hashes(source.root, scratch, [candidate, baseline])],
                shared_classes=shared_classes if len(shared_classes) < len(classes) else None,
            )
    finally:
        output_directory.remove_key(_SCRATCH_KEY)
    if comparison is None:
        origin = source.root if data else f"The test split of {candidate.run}"
        raise CheckFailedError(
            f"{origin} has no image with a labelled object outside both models' train and val images. "
            "Specify other labelled images with --on."
        )
    return comparison


def _require_training_images(model: StoredModel) -> None:
    if not has_training_images(model):
        raise CheckFailedError(
            f"The training images of {model.card.name} ({model.card.model_id}) are unknown, because "
            f"{model.run} lacks its manifest or its ancestors' images, so a comparison could be biased."
        )


def _find_seen_hashes(root: Directory, scratch: Directory, models: list[StoredModel]) -> pa.ChunkedArray:
    """Return the hashes of the images in `scratch` that match a `train` or `val` image of `models`."""
    images = conform_table(read_table(scratch, "manifest") or MANIFEST.empty_table(), SEEN_IMAGES)
    images = images.filter(pc.field("content_hash").is_valid() & pc.field("objects").is_valid())
    images = SignatureCache(models[0].run).fill_signatures(root, images)
    seen: list[pa.Table] = []
    for model in models:
        seen += [load_seen_images(model.run, seen), conform_table(read_imported_images(model), SEEN_IMAGES)]
    development_images = pa.concat_tables(seen).filter(pc.field("split").isin(["train", "val"]))
    return images["content_hash"].filter(match_splits(images, development_images).is_valid())


def _build_test_source(run: Directory) -> Source:
    if not (stored := read_settings(run)):
        raise InputError(f"{run} does not record its dataset. Specify labelled images with --on.")
    tables = [MANIFEST.empty_table()]
    for key in list_table_files(run, "manifest"):
        with open_parquet(run, key) as file:
            for batch in file.iter_batches(columns=MANIFEST.names):
                rows = pa.table(batch).filter(pc.field("split") == "test").cast(MANIFEST)
                tables.append(rows.filter(rows["content_hash"].is_valid()))
    return build_source_from_manifest(
        open_dataset_root(stored.data), pa.concat_tables(tables).sort_by("image")
    )


def _score_models(source: Source, models: list[StoredModel], scratch: Directory) -> None:
    with open_execution(scratch, "score", DataSettings(), source.root, overwrite=False) as execution:
        problems = score_images(source, models, scratch, execution, write_manifest=True)
    if execution.failed > _MAX_ERROR_RATE * source.image_count:
        examples = "".join(f" {row['path']}: {row['detail']}." for row in problems[:1].to_pylist())
        raise BoxscoreError(
            f"{execution.failed:,} of the {source.image_count:,} images for the comparison could not be read "
            f"from {source.root}.{examples} Restore them, or specify other labelled images with --on."
        )
