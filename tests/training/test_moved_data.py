"""`train` identifies its data by content, and replaces only its own files."""

import shutil
from pathlib import Path

import pytest
from support.in_process_trainer import train_in_process
from support.scores import read_files, read_rows, run_workers_in_threads
from support.training import TINY

import boxscore
from boxscore.errors import InputError
from boxscore.storage import Directory


def train_tiny_model(data, **settings):
    boxscore.train(data, out="run", models=TINY, weights="random", epochs=1, size=64, **settings)


@pytest.mark.integration
def test_train_continues_on_moved_data_and_replaces_only_its_files_for_other_data(
    tmp_path, monkeypatch, bucket
):
    monkeypatch.chdir(tmp_path)
    train_in_process(monkeypatch)
    run_workers_in_threads(monkeypatch)
    boxscore.synth("data", count=24)
    train_tiny_model("data")
    models, images = read_files("run/models"), [row["image"] for row in read_rows("run")]
    shutil.move("data", "moved")
    for key, content in read_files("moved").items():
        Directory(bucket).write(key, content)
    for data in (Directory("moved"), Directory(bucket)):
        train_tiny_model(data.url)
        assert read_files("run/models") == models
        for table in ("predictions", "manifest"):
            assert [row["uri"] for row in read_rows("run", table)] == [*map(data.get_uri, images)]
    assert boxscore.query("run", "FROM runs").num_rows == 3

    boxscore.synth("other", count=24, seed=1)
    with pytest.raises(InputError, match=r"different images or labels.*--overwrite"):
        train_tiny_model("other")
    [predictions_directory] = Path("run/predictions").iterdir()
    directories = ["run/models", f"run/models/{TINY}", f"run/tensorboard/{TINY}", predictions_directory]
    user_files = [Path(directory, "notes.txt") for directory in [*directories, "run/_work/checkpoints"]]
    for path in user_files:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    train_tiny_model("other", overwrite=True)
    assert [path for path in user_files if not path.exists()] == []
    assert [row["uri"] for row in read_rows("run")] == [*map(Directory("other").get_uri, images)]
