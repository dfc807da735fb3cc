"""Which stored rows, problems and drawings a later execution keeps."""

import os

import numpy as np
import pyarrow as pa
import pytest
from support.blocks import build_model_card, encode_test_image, generate_box, write_images, write_run
from support.scores import run_workers_in_threads

import boxscore
from boxscore.artifacts.execution import SUCCESS_FILE, open_execution
from boxscore.artifacts.keyed_table import KeyedTable
from boxscore.artifacts.model_cards import load_stored_models
from boxscore.artifacts.tables import list_table_files, read_table, write_table
from boxscore.core.boxes import Detections
from boxscore.datasets import discover_source
from boxscore.errors import BoxscoreError
from boxscore.inference.engines import ENGINES
from boxscore.scoring import drawing, loading
from boxscore.scoring.writer import update_uris
from boxscore.settings.score import ScoreSettings
from boxscore.storage import Directory
from boxscore.workflows.run_results import _score_run_images


@pytest.fixture(autouse=True)
def outputs(tmp_path, monkeypatch):
    """Run the stages in this process. Return each model's detections, and a log of the models that ran."""
    outputs = {"a": (1, 0.9), "b": (1, 0.9), "is_fixed_size": False, "calls": []}

    def create_engine(model, thread_count):
        def run_engine(pixels, slot_count=None):
            outputs["calls"].append(model.card.name)
            object_count, confidence = outputs[model.card.name]
            indices = np.arange(100 if outputs["is_fixed_size"] else slot_count or 100)
            corners = np.stack([indices % 20 * 6, indices // 20 % 15 * 6], axis=1)
            boxes = np.hstack([corners, corners + 4]).astype("f")
            scores = np.where(indices < object_count, confidence, 0).astype("f")
            return Detections(*(np.stack([array] * len(pixels)) for array in (boxes, scores, 0 * indices)))

        return run_engine

    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(ENGINES, "onnxruntime", create_engine)
    run_workers_in_threads(monkeypatch)
    monkeypatch.setattr("boxscore.reporting.write_report", lambda *_, **__: None)
    write_run("run", build_model_card("a"), build_model_card("b"))
    write_images("data", range(3))
    return outputs


def score(**settings):
    result = boxscore.score("data", **{"run": "run", "out": "out"} | settings)
    return result.new, result.changed, result.failed


def read_column(table, name):
    return read_table(Directory("out"), table)[name].to_pylist()


def list_problem_models():
    return sorted(detail.split()[0] for detail in read_column("problems", "detail"))


def change_versions():
    for index in range(3):
        os.utime(f"data/{index}.png", (1, 1))


def test_a_lower_threshold_scores_crowded_images_again(outputs):
    outputs["a"] = 140, 0.4
    score()
    assert score(min_score=0.3) == (0, 3, 0)
    assert read_column("predictions", "count") == [140] * 3
    assert score(min_score=0.3) == score(min_score=0.35) == (0, 0, 0)


def test_a_lower_threshold_runs_no_model_on_uncrowded_images(outputs):
    outputs["a"] = 5, 0.4
    score()
    outputs["calls"].clear()
    assert score(min_score=0.3) == (0, 0, 0)
    assert (read_column("predictions", "count"), outputs["calls"]) == ([5] * 3, [])


def test_only_a_new_result_of_the_same_model_replaces_its_problem(outputs):
    outputs |= {"a": (140, 0.9), "is_fixed_size": True}
    score(models="a")
    score(models=["a", "b"])
    assert list_problem_models() == ["a"] * 3
    outputs["a"] = 1, 0.9
    Directory("data").write("0.png", encode_test_image(generate_box(9)))
    score(models=["a", "b"])
    assert sorted(read_column("problems", "path")) == ["1.png", "2.png"]


def test_a_replaced_model_loses_its_problems(outputs):
    outputs |= {"a": (140, 0.9), "is_fixed_size": True}
    score()
    assert list_problem_models() == ["a"] * 3
    write_run("other", build_model_card("b"))
    score(run="other", overwrite=True)
    assert list_problem_models() == []


def test_train_omits_the_problems_of_deleted_images(outputs):
    outputs |= {"a": (140, 0.9), "is_fixed_size": True}
    settings, model = ScoreSettings(data="data", run=["run"]), load_stored_models(Directory("run"))["a"]

    def list_problem_images():
        source = discover_source(settings, outputs=[])
        with open_execution(Directory("out"), "train", settings, source.root, overwrite=False) as execution:
            return sorted(_score_run_images(source, [model], execution)["path"].to_pylist())

    assert list_problem_images() == ["0.png", "1.png", "2.png"]
    os.remove("data/1.png")
    assert list_problem_images() == ["0.png", "2.png"]


def test_an_interrupted_uri_update_leaves_no_success_file(monkeypatch):
    def interrupt_update(*arguments):
        raise KeyboardInterrupt

    score()
    assert Directory("out").has_key(SUCCESS_FILE)
    monkeypatch.setattr(KeyedTable, "update_file", interrupt_update)
    with pytest.raises(KeyboardInterrupt):
        update_uris(Directory("out"), Directory("moved"))
    assert not Directory("out").has_key(SUCCESS_FILE)


def test_the_error_rate_message_covers_non_finite_outputs(outputs):
    outputs["a"] = 1, np.nan
    with pytest.raises(BoxscoreError, match=r"3 of 3 images .* could not be read or scored"):
        score()


def test_a_new_model_does_not_rerun_stored_models_on_equal_content(outputs):
    score(models="a")
    scored_at = read_column("predictions/id-a", "scored_at")
    change_versions()
    outputs["calls"].clear()
    assert score(models=["a", "b"]) == (3, 0, 0)
    assert (outputs["calls"], read_column("predictions/id-a", "scored_at")) == (["b"], scored_at)
    assert read_column("predictions/id-a", "version") == read_column("predictions/id-b", "version")


def convert_ledger_to_0_3_0():
    [key] = list_table_files(Directory("out"), "_work/drawn")
    rows = read_table(Directory("out"), "predictions").to_pylist()
    stamps = [{"image": row["image"], "stamp": f"{row['image']} {row['version']} 0.5"} for row in rows]
    write_table(
        Directory("out"), key.rpartition("/")[0], pa.Table.from_pylist(stamps, drawing._LEDGER_SCHEMA)
    )


@pytest.mark.parametrize("has_version_stamps", [False, True])
def test_only_changed_content_is_decoded_and_drawn_again(monkeypatch, has_version_stamps):
    score(draw="drawn")
    if has_version_stamps:
        convert_ledger_to_0_3_0()
    change_versions()
    changed_content, decoded, decode_image = encode_test_image(generate_box(9)), [], loading.decode_image
    Directory("data").write("0.png", changed_content)

    def record_decode(data, *arguments, **options):
        decoded.append(data)
        return decode_image(data, *arguments, **options)

    for module in (loading, drawing):
        monkeypatch.setattr(module, "decode_image", record_decode)
    assert score(draw="drawn") == (0, 1, 0)
    assert decoded == [changed_content] * 2
    assert read_column("manifest", "width") == [128] * 3
