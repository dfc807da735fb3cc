"""A model's training images stay out of its ranking after its run is retrained."""

import pyarrow as pa
from support.blocks import build_model_card, write_run
from support.scores import read_rows, run_score, write_labelled_images

from boxscore.artifacts.schemas import MANIFEST
from boxscore.artifacts.tables import write_table
from boxscore.artifacts.training_images import load_training_hashes
from boxscore.core.images import compute_content_hash
from boxscore.storage import Directory


def write_trained_run(model_name, training_image):
    """Replace the model and the manifest of `run`, as `train --overwrite` does."""
    Directory("run").remove_key("models")
    run = write_run("run", build_model_card(model_name))
    row = {"content_hash": compute_content_hash(training_image), "split": "train"}
    write_table(run, "manifest", pa.Table.from_pylist([row], MANIFEST))
    return run


def test_the_old_models_training_images_stay_in_train_after_retraining(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = write_labelled_images("data", range(4))
    run_score(write_trained_run("old", data.read("0.png")), models="old")
    run_score(write_trained_run("new", data.read("1.png")), models="new")
    assert [row["split"] for row in read_rows("scores", "ranked")] == ["train", "train", "all", "all"]


def test_a_manifest_describes_only_the_models_that_its_run_contains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run, output_directory = write_trained_run("new", b"image"), Directory("scores")
    assert load_training_hashes(output_directory, "id-old", run) is None
    hashes = load_training_hashes(output_directory, "id-new", run)
    assert hashes.to_pylist() == [compute_content_hash(b"image")]
