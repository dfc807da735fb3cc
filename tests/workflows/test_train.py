"""End-to-end tests of `boxscore train` on one machine, with the local backend and with a private Ray."""

import os
import shutil
import signal
import subprocess
import sys
from functools import partial

import psutil
import pytest
from PIL import Image
from support.command import call_boxscore, run_boxscore
from support.in_process_trainer import train_in_process
from support.training import TINY

import boxscore
from boxscore.errors import CheckFailedError, InputError
from boxscore.storage import Directory
from boxscore.training.job import CHECKPOINT_DIRECTORY

pytestmark = pytest.mark.integration

SMALL_TRAINING_FLAGS = ["--epochs", 2, "--size", 64]
BASE_FLAGS = ["--models", TINY, "--weights", "random", *SMALL_TRAINING_FLAGS]
BASE_SETTINGS = {"models": TINY, "weights": "random", "epochs": 2, "size": 64}


@pytest.fixture(scope="module")
def trained_workspace(tmp_path_factory):
    """A directory with the dataset `data` and the run `runs/data`, which contains one trained model."""
    directory = tmp_path_factory.mktemp("workspace")
    boxscore.synth(directory / "data", count=60)
    Image.new("RGB", (80, 60)).save(directory / "data/images/unlabelled.jpg")
    (directory / "data/images/corrupt.jpg").write_text("no image")
    result = run_boxscore("train", "data", *BASE_FLAGS, cwd=directory)
    assert result.returncode == 0, result.stderr
    (directory / "stdout").write_text(result.stdout)
    (directory / "stderr").write_text(result.stderr)
    return directory


def query_rows(run, sql):
    return [tuple(row.values()) for row in boxscore.query(run, sql).to_pylist()]


def snapshot_files(run, *directories):
    paths = [path for directory in directories for path in (run / directory).rglob("*") if path.is_file()]
    assert paths
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in paths}


def test_a_run_contains_the_documented_files_and_rows(trained_workspace):
    run = trained_workspace / "runs/data"
    for name in ("settings.yaml", "report.html", "_SUCCESS", f"models/{TINY}/model.onnx"):
        assert (run / name).is_file()
    assert query_rows(run, "SELECT count(*), count(DISTINCT image) FROM predictions") == [(61, 61)]
    assert query_rows(run, "SELECT image FROM predictions WHERE split = 'unlabelled'") == [
        ("images/unlabelled.jpg",)
    ]
    assert query_rows(run, "SELECT path FROM problems WHERE kind = 'unreadable_image'") == [
        ("images/corrupt.jpg",)
    ]
    assert query_rows(run, "SELECT epoch FROM history ORDER BY 1") == [(1,), (2,)]
    assert query_rows(run, "SELECT model FROM summary WHERE split = 'val' ORDER BY 1") == [
        ("constant",),
        (TINY,),
    ]


def test_stdout_has_the_results_and_stderr_only_progress(trained_workspace):
    assert (trained_workspace / "stdout").read_text().startswith("Ranked by mAP on val")
    progress = (trained_workspace / "stderr").read_text()
    assert f"{TINY} epoch 2/2" in progress
    assert not any(library_text in progress for library_text in ("INFO", "WARNING", "Warning", "pid="))


def test_predict_matches_the_stored_detections(trained_workspace):
    run, model = trained_workspace / "runs/data", boxscore.load(trained_workspace / "runs/data")
    stored = query_rows(
        run, "SELECT uri, detections[1].xmin FROM predictions WHERE len(detections) > 0 LIMIT 5"
    )
    assert stored
    for uri, xmin in stored:
        assert model.predict(uri, min_score=0)[0].xmin == pytest.approx(xmin, abs=0.01)


def test_ray_train_and_the_local_backend_produce_equal_weights(trained_workspace, tmp_path, monkeypatch):
    monkeypatch.setenv("BOXSCORE_RAY_DATA_MIN_SECONDS", "0")
    environment = dict(os.environ)
    boxscore.train(trained_workspace / "data", out=tmp_path, **BASE_SETTINGS, workers=1)
    assert os.environ == environment
    weights = f"models/{TINY}/model.safetensors"
    assert (tmp_path / weights).read_bytes() == (trained_workspace / "runs/data" / weights).read_bytes()


def test_one_worker_needs_neither_ray_nor_torch_in_the_callers_process(trained_workspace, tmp_path):
    script = """
import os, sys, boxscore, psutil
before = dict(os.environ)
# A built-in preset, because any other name is looked up in timm.
boxscore.train(sys.argv[1], out=sys.argv[2], models="mobilenetv4", weights="random", epochs=1, size=64)
print(sorted({"ray", "torch"} & sys.modules.keys()), psutil.Process().children(), os.environ == before)
"""
    result = subprocess.run(
        [sys.executable, "-c", script, trained_workspace / "data", tmp_path], capture_output=True, text=True
    )
    assert result.stdout == "[] [] True\n", result.stderr


def test_a_dry_run_returns_the_plan_and_writes_nothing(trained_workspace, tmp_path):
    plan = boxscore.train(trained_workspace / "data", out=tmp_path / "run", **BASE_SETTINGS, dry_run=True)
    assert "one model at a time on 1 worker" in plan
    assert f"{TINY}: input" in plan
    assert not (tmp_path / "run").exists()


def test_exceeding_max_error_rate_fails_before_training(trained_workspace, tmp_path):
    with pytest.raises(CheckFailedError, match=r"1 of 62 images .* nothing was trained.*images/corrupt.jpg"):
        boxscore.train(trained_workspace / "data", out=tmp_path / "run", **BASE_SETTINGS, max_error_rate=0.01)
    assert not (tmp_path / "run").exists()


def test_score_refuses_a_run_until_its_checks_pass(trained_workspace, tmp_path):
    run, data = shutil.copytree(trained_workspace / "runs/data", tmp_path / "run"), trained_workspace / "data"
    with pytest.raises(CheckFailedError) as failure:
        boxscore.train(data, out=run, **BASE_SETTINGS, checks={"perfect": "FROM summary WHERE map < 1"})
    assert [check.status for check in failure.value.result.checks] == ["passed", "failed"]
    with pytest.raises(CheckFailedError, match=r"failed its checks\. The check 'perfect'"):
        boxscore.score(data, run=run, out=tmp_path / "scores", dry_run=True)
    assert boxscore.train(data, out=run, **BASE_SETTINGS).status == "ok"
    assert "images to score" in boxscore.score(data, run=run, out=tmp_path / "scores", dry_run=True)


def test_only_checkpoints_that_could_be_resumed_are_kept(trained_workspace, tmp_path):
    run = Directory(shutil.copytree(trained_workspace / "runs/data", tmp_path / "run"))
    data_prefix = f"{CHECKPOINT_DIRECTORY}/{boxscore.load(run.url).card.data_id}"
    interrupted = f"{data_prefix}/resnet18/1.safetensors"
    for key in (
        interrupted,
        f"{data_prefix}/{TINY}/2.safetensors",
        f"{CHECKPOINT_DIRECTORY}/old/resnet18/3.safetensors",
    ):
        run.write(key, b"weights")
    boxscore.train(trained_workspace / "data", out=run.url, **BASE_SETTINGS)
    assert run.list_files(CHECKPOINT_DIRECTORY)["path"].to_pylist() == [interrupted]


def test_a_rerun_changes_nothing(trained_workspace):
    run = trained_workspace / "runs/data"
    before, summary = snapshot_files(run, "models", "predictions"), query_rows(run, "FROM summary")
    boxscore.train(trained_workspace / "data", out=run, **BASE_SETTINGS)
    assert snapshot_files(run, "models", "predictions") == before
    assert query_rows(run, "FROM summary") == summary


def test_a_time_limit_shortens_a_model_that_a_rerun_keeps_unless_it_allows_more_time(
    trained_workspace, tmp_path, monkeypatch
):
    train_in_process(monkeypatch)
    data, settings = trained_workspace / "data", BASE_SETTINGS | {"out": tmp_path, "epochs": 100_000}
    plan = boxscore.train(data, **settings, time_limit="3s", dry_run=True)
    assert " MB cached, about " in plan and plan.endswith(" to 3 s.")
    boxscore.train(data, **settings, time_limit="3s")
    assert boxscore.train(data, **settings, time_limit="3s", dry_run=True) == "Nothing is left to train."
    with pytest.raises(InputError, match=r"trained with --time-limit=3s.*--overwrite"):
        boxscore.train(data, **settings)


def test_a_different_recipe_is_rejected(trained_workspace):
    with pytest.raises(InputError, match=r"different recipe.*--overwrite"):
        boxscore.train(
            trained_workspace / "data",
            out=trained_workspace / "runs/data",
            models=TINY,
            weights="random",
            epochs=3,
            size=64,
        )
    assert (trained_workspace / "runs/data/_SUCCESS").exists()


def test_a_model_is_added_although_another_fails_to_download(trained_workspace, tmp_path):
    run, second = (
        shutil.copytree(trained_workspace / "runs/data", tmp_path / "run"),
        "test_efficientnet.r160_in1k",
    )
    before = snapshot_files(run, "models", "predictions")
    models = [
        "--models",
        f"{TINY},xception,{second}",
        f"--weights={TINY}=random",
        f"--weights={second}=random",
    ]
    result = run_boxscore(
        "train",
        trained_workspace / "data",
        "--out",
        run,
        *models,
        *SMALL_TRAINING_FLAGS,
        HF_HUB_OFFLINE="1",
        HF_HOME=str(tmp_path),
    )
    assert result.returncode == 3, result.stderr
    assert "xception failed: its weights could not be fetched" in result.stderr.splitlines()[-1]
    assert f"{TINY} epoch" not in result.stderr
    assert second in result.stdout
    assert before.items() < snapshot_files(run, "models", "predictions").items()
    assert query_rows(run, "SELECT model, count(*) FROM predictions GROUP BY 1 ORDER BY 1") == [
        (second, 61),
        (TINY, 61),
    ]
    assert not (run / "_SUCCESS").exists()


def test_changed_labels_replace_a_model_only_with_overwrite(trained_workspace, tmp_path, monkeypatch):
    train_in_process(monkeypatch)
    run = shutil.copytree(trained_workspace / "runs/data", tmp_path / "run")
    arguments = ["train", trained_workspace / "data", "--out", run, *BASE_FLAGS, "--drop-classes", "scout"]
    rejected = call_boxscore(*arguments)
    assert rejected.returncode == 2
    assert "different images or labels" in rejected.stderr
    assert call_boxscore(*arguments, "--overwrite").returncode == 0
    card = boxscore.load(run).card
    assert card.classes == ["sailor"]
    assert query_rows(run, "SELECT model_id, count(*) FROM predictions GROUP BY 1") == [(card.model_id, 61)]


def test_a_damaged_model_is_named_and_retrained_without_touching_other_files(
    trained_workspace, tmp_path, monkeypatch
):
    train_in_process(monkeypatch)
    run = shutil.copytree(trained_workspace / "runs/data", tmp_path / "run")
    directory, expected_id = run / "models" / TINY, boxscore.load(run).card.model_id
    shutil.copytree(directory, run / "models/backup")
    (directory / "notes.txt").write_text("the user's own")
    backup = snapshot_files(run, "models/backup")
    for file in ("model.onnx", "model.safetensors", "model.json"):
        content = (directory / file).read_bytes()
        (directory / file).write_bytes(content[:100])
        with pytest.raises(InputError, match=f"{TINY}/{file} .* --overwrite"):
            boxscore.train(trained_workspace / "data", out=run, **BASE_SETTINGS)
        (directory / file).write_bytes(content)

    (directory / "model.json").write_bytes(b"")
    boxscore.train(trained_workspace / "data", out=run, **BASE_SETTINGS, seed=1, overwrite=True)
    model_id = boxscore.load(run).card.model_id
    assert model_id != expected_id
    assert query_rows(run, "SELECT model_id, count(*) FROM predictions GROUP BY 1") == [(model_id, 61)]
    assert query_rows(run, "SELECT DISTINCT model_id FROM history") == [(model_id,)]
    assert snapshot_files(run, "models/backup") == backup
    assert (directory / "notes.txt").exists()


def test_a_file_that_no_card_lists_is_not_replaced(trained_workspace, tmp_path):
    run = shutil.copytree(trained_workspace / "runs/data", tmp_path / "run")
    Directory(run).write("models/resnet18/model.onnx", b"the user's own")
    with pytest.raises(InputError, match=r"resnet18/model\.onnx was not written by boxscore"):
        boxscore.train(
            trained_workspace / "data", out=run, models="resnet18", weights="random", overwrite=True
        )


def test_different_weights_from_one_configuration_are_compared(trained_workspace, tmp_path, monkeypatch):
    train_in_process(monkeypatch)
    runs = [trained_workspace / "runs/data", tmp_path / "streamed"]
    boxscore.train(trained_workspace / "data", out=runs[1], **BASE_SETTINGS, cache="never")
    first, second = (boxscore.load(run).card for run in runs)
    assert first.config_id == second.config_id
    assert first.model_id != second.model_id
    boxscore.score(trained_workspace / "data", run=runs, out=tmp_path / "scores")
    assert set(query_rows(tmp_path / "scores", "SELECT model FROM summary")) == {
        ("constant",),
        (f"{TINY}@data",),
        (f"{TINY}@streamed",),
    }


def test_predictions_of_removed_images_are_deleted(trained_workspace, tmp_path):
    run = shutil.copytree(trained_workspace / "runs/data", tmp_path / "run")
    (run / "predictions/.DS_Store").write_text("from a file browser")
    boxscore.train(trained_workspace / "data", out=run, **BASE_SETTINGS, include="images/[0-9]*")
    assert query_rows(run, "SELECT count(*), count(objects) FROM predictions") == [(60, 60)]


def test_training_resumes_after_each_interruption_and_leaves_no_process(trained_workspace, tmp_path):
    def start_training(*flags, is_resumed=True):
        """Start `train`, and return its process after an epoch."""
        arguments = [trained_workspace / "data", f"--out={tmp_path}", f"--models={TINY}", *flags]
        arguments += ["--weights=random", "--epochs=40", "--size=64"]
        command = [sys.executable, "-m", "boxscore", "train", *map(str, arguments)]
        # A shell starts background jobs with SIGINT ignored, and their children inherit that.
        restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=restore_sigint)
        log = ""
        while f"{TINY} epoch " not in log:
            log += (line := process.stderr.readline())
            assert line, log
        assert ("resuming after epoch" in log) == ("epoch 1/40" not in log) == is_resumed, log
        return process

    interruptions = [(signal.SIGINT, 1, []), (signal.SIGKILL, -9, []), (signal.SIGTERM, 1, ["--workers=2"])]
    for stop_signal, status, flags in interruptions:
        with start_training(*flags, is_resumed=stop_signal != signal.SIGINT) as process:
            descendants = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(stop_signal)
            assert process.wait() == status
            assert "Traceback" not in process.stderr.read()
        assert not psutil.wait_procs(descendants, timeout=20)[1]
        assert not (tmp_path / "_SUCCESS").exists()

    with start_training() as process:
        [trainer] = psutil.Process(process.pid).children()
        trainer.kill()
        log = process.stderr.read()
    assert process.returncode == 0, log
    assert "resuming after epoch" in log
