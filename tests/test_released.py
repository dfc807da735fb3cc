"""Results that released versions stored must open in this one. `released/make.py` creates the fixtures."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from released.make import FIXTURE_DIRECTORY, WORKING_DIRECTORY, compute_default_head_detections, copy_inputs
from support.scores import run_workers_in_threads

import boxscore
from boxscore.artifacts.model_cards import load_stored_models
from boxscore.storage import Directory

VERSIONS = sorted(path.parent.name for path in FIXTURE_DIRECTORY.glob("*/run"))
DETECTIONS = "SELECT image, label, score, xmin, ymin, xmax, ymax FROM detections ORDER BY image, score DESC"

pytestmark = pytest.mark.integration


@pytest.fixture(params=VERSIONS)
def version(request, tmp_path, monkeypatch):
    """Change to a copy of the directory in which that version ran."""
    directory = tmp_path / "workspace"
    copy_inputs(directory)
    shutil.copytree(FIXTURE_DIRECTORY / request.param, directory, dirs_exist_ok=True)
    for file in directory.glob("*/settings.yaml"):  # or the images would count as other data
        file.write_text(file.read_text().replace(str(WORKING_DIRECTORY), str(directory)))
    monkeypatch.chdir(directory)
    return request.param


def query_rows(results, sql):
    return [tuple(row.values()) for row in boxscore.query(results, sql).to_pylist()]


def assert_same_detections(actual, stored):
    assert stored
    assert [row[:2] for row in actual] == [row[:2] for row in stored]
    assert [row[2] for row in actual] == pytest.approx([row[2] for row in stored], abs=0.01)
    # One of the models is int8, which differs a little from its weights and between processors.
    np.testing.assert_allclose([row[3:] for row in actual], [row[3:] for row in stored], atol=0.5)


def test_every_stored_table_can_be_queried(version):
    counts = {
        name: query_rows("run", f"SELECT count(*) FROM {name}")[0][0]
        for [name] in query_rows("run", "SHOW TABLES")
    }
    assert counts["manifest"] == counts["predictions"] == 40
    assert all(counts[name] for name in ("summary", "history", "runs", "detections"))
    assert query_rows("run", "SELECT model FROM summary WHERE split = 'val' ORDER BY rank") == [
        ("tiny",),
        ("constant",),
    ]
    assert query_rows("scores", "SELECT command, status, new FROM runs") == [("score", "ok", 4)]


@pytest.mark.parametrize("results", ["run", "scores"])
def test_stored_results_can_be_reported_and_exported(version, results):
    with open(boxscore.report(results)) as report:
        assert "tiny" in report.read()
    assert boxscore.export(results, out="coco").files


def test_stored_graph_reproduces_the_stored_detections(version):
    stored, model = query_rows("scores", DETECTIONS), boxscore.load("run")
    images = sorted({row[0] for row in stored})
    assert_same_detections([(name, *box) for name in images for box in model.predict(f"new/{name}")], stored)
    boxscore.score("new", run="run", out="again")
    assert_same_detections(query_rows("again", DETECTIONS), stored)


def test_stored_weights_reproduce_the_stored_detections(version):
    from boxscore.inference.torch_engine import TorchEngine

    [model], stored = load_stored_models(Directory("run")).values(), query_rows("scores", DETECTIONS)
    images = np.stack([Image.open(f"new/{row[0]}") for row in stored])  # they have the input's size
    boxes, scores, labels = TorchEngine(model, "cpu")(images)
    actual = [
        (row[0], model.card.classes[label], score, *box.clip(0, 64))
        for row, box, score, label in zip(stored, boxes[:, 0], scores[:, 0], labels[:, 0], strict=True)
    ]
    assert_same_detections(actual, stored)


def test_default_head_keeps_its_state_dict_keys_and_outputs(version):
    actual, stored = (
        compute_default_head_detections(),
        json.loads((FIXTURE_DIRECTORY / version / "default_head.json").read_text()),
    )
    assert actual["names"] == stored["names"]
    assert actual["best"] == pytest.approx(stored["best"], abs=0.01)


def test_incremental_scoring_processes_only_the_new_image(version):
    stored = query_rows("scores", DETECTIONS)
    shutil.copy("new/0.jpg", "new/later.jpg")
    scores = boxscore.score("new", run="run", out="scores")
    assert (scores.new, scores.changed, scores.failed) == (1, 0, 0)
    assert query_rows("scores", DETECTIONS)[:-1] == stored


@pytest.mark.parametrize("version", [name for name in VERSIONS if name != "0.1.0"], indirect=True)
def test_stored_run_needs_no_retraining(version):
    """The splits and the `model_id` are still the same. 0.1.0 had another default recipe."""
    assert boxscore.train("tiny.yaml", dry_run=True) == "Nothing is left to train."


def test_a_model_can_be_promoted_into_stored_scores(version, run, monkeypatch):
    run_workers_in_threads(monkeypatch)
    stored = query_rows("scores", DETECTIONS)
    assert boxscore.promote(run.url, to="scores", force=True).previous_model == "tiny"
    shutil.copy("new/0.jpg", "new/later.jpg")
    assert boxscore.score("new", run="run", out="scores").new == 1
    assert query_rows("scores", "SELECT model FROM current ORDER BY image") == [("tiny",)] * 4 + [("blocks",)]
    assert query_rows("scores", DETECTIONS.replace("ORDER", "WHERE model = 'tiny' ORDER")) == stored
    assert boxscore.promote("run", to="scores", force=True).promoted
    assert boxscore.score("new", run="run", out="scores", backfill=True).new == 1
