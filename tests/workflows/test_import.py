"""`boxscore import`: an imported model is stored, ranked, promoted and scored like a trained one."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from released.make import FIXTURE_DIRECTORY, WORKING_DIRECTORY, copy_inputs
from support.command import call_boxscore
from support.in_process_trainer import train_in_process
from support.onnx_graphs import build_ultralytics_graph, save_graph
from support.scores import read_files, run_workers_in_threads, write_labelled_images

import boxscore
from boxscore.artifacts.model_cards import load_stored_models
from boxscore.errors import BoxscoreError, InputError
from boxscore.inference import onnx_engine
from boxscore.inference.engines import PackedModel
from boxscore.scoring import placement
from boxscore.scoring.ground_truth import apply_model_class_rules
from boxscore.settings.score import ScoreSettings
from boxscore.storage import Directory

BLOCKS_FLAGS = {"size": "128x96", "fit": "stretch", "box_format": "xyxy", "box_units": "pixels"} | {
    name: name for name in ("boxes", "scores", "labels")
}


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch, run):
    monkeypatch.chdir(tmp_path)
    run_workers_in_threads(monkeypatch)
    shutil.copy(run.get_uri("models/blocks/model.onnx"), "theirs.onnx")
    save_graph(
        build_ultralytics_graph([[32, 16, 16, 8, 0.9, 0]], names={0: "red", 1: "blue"}), Path("best.onnx")
    )


@pytest.fixture
def trained_run(tmp_path):
    """The finished run `run` of the model `tiny`, and its dataset `labelled`."""
    copy_inputs(directory := tmp_path / "inputs")
    shutil.copytree(directory, tmp_path, dirs_exist_ok=True)
    shutil.copytree(FIXTURE_DIRECTORY / "0.3.0/run", "run")
    settings = Path("run/settings.yaml")
    settings.write_text(settings.read_text().replace(str(WORKING_DIRECTORY), str(tmp_path)))


def import_blocks(out="run", classes="red,blue", **settings):
    return boxscore.import_model("theirs.onnx", out=out, classes=classes, **BLOCKS_FLAGS, **settings)


def query_rows(results, sql):
    return [tuple(row.values()) for row in boxscore.query(results, sql).to_pylist()]


def test_an_imported_model_is_scored_and_replaced_by_a_better_one():
    result = call_boxscore("import", "best.onnx", "--out", "old")
    assert "Imported ultralytics (Ultralytics)" in result.stdout and "AGPL-3.0" in result.stdout
    write_labelled_images("data", range(40))
    assert boxscore.score("data", run="old", out="scores").new == 40
    assert "AGPL-3.0" in Path("scores/report.html").read_text()

    import_blocks("new")
    assert boxscore.promote("new", to="scores", on="data").margin > 0.9
    shutil.rmtree("new")
    write_labelled_images("data", [40])
    assert boxscore.score("data", run="old", out="scores").new == 1
    assert query_rows("scores", "SELECT model, engine, iou FROM predictions WHERE image = '40.png'") == [
        ("theirs", "onnxruntime", 1)
    ]


def test_scoring_an_imported_model_needs_no_torch():
    write_labelled_images("data", [0])
    program = (
        "import sys, boxscore; boxscore.import_model('best.onnx', out='run');"
        "assert boxscore.load('run').predict('data/0.png') and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_an_imported_model_is_ranked_beside_trained_ones(trained_run):
    settings = Path("run/settings.yaml").read_text()
    result = import_blocks(classes="Red,Blue")
    assert result.card.classes == ["red", "blue"]
    assert {row["model"] for row in result.ranking.summary.to_pylist()} == {"theirs", "tiny", "constant"}
    assert any("--trained-on" in note for note in result.ranking.notes)
    assert "theirs" in Path("run/report.html").read_text()
    assert Path("run/settings.yaml").read_text() == settings and Path("run/_SUCCESS").exists()
    assert query_rows("run", "SELECT command FROM runs ORDER BY started_at") == [("train",), ("import",)]


def test_the_images_that_an_imported_model_was_trained_on_are_not_ranked(trained_run):
    [(image,), *_] = query_rows("run", "SELECT image FROM manifest WHERE split = 'val'")
    Path("seen").mkdir()
    shutil.copy(f"labelled/{image}", "seen/renamed.jpg")
    assert not any("--trained-on" in note for note in import_blocks(trained_on="seen").ranking.notes)
    assert query_rows("run", f"SELECT split FROM ranked WHERE image = '{image}'") == [("train",)]


@pytest.mark.parametrize(
    ("settings", "removed_path", "message"),
    [
        ({"name": "tiny", "overwrite": True}, None, "has a trained model named tiny"),
        ({"classes": "cat,dog"}, None, "none of the classes"),
        ({"trained_on": "labelled"}, None, "was trained on all"),
        ({}, "labelled/7.jpg", "has moved or changed"),
    ],
)
def test_a_refused_import_leaves_the_run_unchanged(trained_run, settings, removed_path, message):
    if removed_path:
        Path(removed_path).unlink()
    files = read_files("run")
    with pytest.raises(InputError, match=message):
        import_blocks(**settings)
    assert {key: data for key, data in read_files("run").items() if not key.startswith("_work")} == {
        key: data for key, data in files.items() if not key.startswith("_work")
    }


def test_an_imported_model_is_scored_with_the_class_rules_of_its_run(trained_run):
    path, rules = Path("run/models/tiny/model.json"), {"rename_classes": {"crimson": "red"}}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"class_rules": rules}))
    assert import_blocks().card.class_rules == rules
    model = load_stored_models(Directory("run"))["theirs"]
    settings = apply_model_class_rules(ScoreSettings.from_values({"data": "labelled"}), [model])
    assert settings.rename_classes == {"crimson": "red"}


def test_a_run_without_settings_remains_a_training_run_after_an_import(trained_run):
    import_blocks()
    Path("run/settings.yaml").unlink()
    with pytest.raises(InputError, match="holds the results of `boxscore train`"):
        boxscore.score("labelled", run=import_blocks("other").out, out="run")


def test_only_overwrite_replaces_an_imported_model(trained_run):
    model_id = import_blocks().card.model_id
    assert import_blocks(threshold=0.3).card.model_id == model_id
    with pytest.raises(InputError, match="--overwrite"):
        import_blocks(classes="blue,red")
    card = import_blocks(classes="blue,red", overwrite=True).card
    assert query_rows("run", "SELECT DISTINCT model_id FROM predictions WHERE model = 'theirs'") == [
        (card.model_id,)
    ]


def test_a_file_of_the_user_is_not_replaced():
    Directory("run").write("models/theirs/model.onnx", b"mine")
    with pytest.raises(InputError, match="was not written by boxscore"):
        import_blocks(overwrite=True)


@pytest.mark.integration
def test_train_ranks_a_model_that_was_imported_before(trained_run, monkeypatch):
    train_in_process(monkeypatch)
    import_blocks("other", classes="RED,Blue")
    ranking = boxscore.train("tiny.yaml", out="other", epochs=1, overwrite=True).ranking
    assert {row["model"] for row in ranking.summary.to_pylist()} == {"theirs", "tiny", "constant"}
    assert boxscore.load("other", "theirs").card.classes == ["red", "blue"]


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_gpu_is_used_only_with_the_cuda_provider(monkeypatch):
    [model] = load_stored_models(Directory(import_blocks().out)).values()
    monkeypatch.setattr(type(placement.select_executor()), "should_use_gpu", lambda *_: True)
    assert not placement.should_use_gpu(model, 10**6, 10**6)
    packed = PackedModel.from_stored(model, on_gpu=True)
    assert not packed.accepts_device_pixels
    with pytest.raises(BoxscoreError, match="could not load its CUDAExecutionProvider"):
        packed.create_engine()
    monkeypatch.setattr(onnx_engine, "has_cuda_provider", lambda: True)
    assert placement.should_use_gpu(model, 10**6, 10**6)
