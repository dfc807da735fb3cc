import json
from pathlib import Path

import pytest
import yaml
from support.blocks import write_images

import boxscore
from boxscore.artifacts import lease
from boxscore.artifacts.execution import open_execution
from boxscore.artifacts.schemas import PROBLEMS
from boxscore.artifacts.tables import read_table, write_table
from boxscore.errors import InputError, OutputBusyError
from boxscore.settings.score import ScoreSettings
from boxscore.storage import Directory


@pytest.fixture(autouse=True)
def short_lease(monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 2)


def open_test_execution(output_directory, data="/data", command="score", overwrite=False):
    return open_execution(
        output_directory, command, ScoreSettings(data=data), Directory(data), overwrite=overwrite
    )


def list_results(output_directory):
    return [row for row in output_directory.list_files().to_pylist() if not row["path"].startswith("_work/")]


def test_each_execution_records_one_row_and_only_success_writes_the_marker(storage_url):
    output_directory = Directory(storage_url)
    with open_test_execution(output_directory) as execution:
        execution.new = 7
    assert output_directory.has_key("_SUCCESS")
    for error in (ValueError, KeyboardInterrupt):
        with pytest.raises(error), open_test_execution(output_directory) as execution:
            execution.start_writing()
            assert read_table(output_directory, "runs")["status"][-1].as_py() == "unfinished"
            raise error
    assert not output_directory.has_key("_SUCCESS")
    runs = read_table(output_directory, "runs").to_pydict()
    assert (runs["status"], runs["new"]) == (["ok", "failed", "interrupted"], [7, 0, 0])
    assert yaml.safe_load(output_directory.read("settings.yaml"))["settings"]["data"] == "/data"


def test_a_refused_call_changes_nothing(tmp_path):
    output_directory = Directory(tmp_path / "new/out")
    with pytest.raises(InputError), open_test_execution(output_directory):
        raise InputError
    assert not list(tmp_path.iterdir())
    with open_test_execution(output_directory):
        pass
    before = list_results(output_directory)
    with pytest.raises(InputError), open_test_execution(output_directory, "/mistyped", overwrite=True):
        raise InputError
    assert list_results(output_directory) == before


def test_other_data_replaces_results_only_with_overwrite_and_keeps_user_files(storage_url):
    output_directory = Directory(storage_url)
    with open_test_execution(output_directory):
        for name in ("predictions/id", "_work/problems"):
            write_table(output_directory, name, PROBLEMS.empty_table())
        output_directory.write("notes.txt", b"old")
    with (
        pytest.raises(InputError, match="new --out, or replace them with --overwrite"),
        open_test_execution(output_directory, "/other"),
    ):
        pass
    with open_test_execution(output_directory, "/other", overwrite=True):
        pass
    assert not output_directory.list_files("predictions") and not output_directory.list_files(
        "_work/problems"
    )
    assert output_directory.read("notes.txt") == b"old"
    assert read_table(output_directory, "runs")["data"].to_pylist() == ["/other"]


def test_score_rejects_a_training_run_or_a_foreign_directory(tmp_path):
    with open_test_execution(Directory(tmp_path), command="train"):
        pass
    with (
        pytest.raises(InputError, match="boxscore train"),
        open_test_execution(Directory(tmp_path), "/other", overwrite=True),
    ):
        pass
    Path(tmp_path, "settings.yaml").write_text("theme: dark")
    with (
        pytest.raises(InputError, match="not written by boxscore"),
        open_test_execution(Directory(tmp_path), overwrite=True),
    ):
        pass


@pytest.mark.parametrize(
    "key", ["runs/pets/models/a/model.onnx", "models/mine.pt", "classes", "report.html", "_SUCCESS"]
)
def test_a_directory_with_user_files_at_result_paths_is_rejected(tmp_path, key):
    output_directory = Directory(tmp_path)
    output_directory.write(key, b"mine")
    with (
        pytest.raises(InputError, match="a separate output directory"),
        open_test_execution(output_directory, overwrite=True),
    ):
        pass
    assert [row["path"] for row in list_results(output_directory)] == [key]


def test_only_score_rejects_the_output_directory_of_inspect(tmp_path):
    output_directory = Directory(tmp_path / "out")
    boxscore.inspect(write_images(tmp_path / "data", [1]).url, out=output_directory.url)
    with (
        pytest.raises(InputError, match="a separate output directory"),
        open_test_execution(output_directory),
    ):
        pass
    with open_test_execution(output_directory, command="train"):
        pass
    assert output_directory.has_key("_SUCCESS")


def test_overwrite_keeps_a_training_run_inside_the_output(tmp_path):
    output_directory = Directory(tmp_path)
    output_directory.write("models.txt", b"mine")
    with open_test_execution(output_directory):
        output_directory.write("runs/pets/model.onnx", b"mine")
    with open_test_execution(output_directory, "/other", overwrite=True):
        pass
    assert output_directory.read("runs/pets/model.onnx") == b"mine"


def test_an_output_that_cannot_be_written_is_refused(tmp_path):
    Path(tmp_path, "file").touch()
    with (
        pytest.raises(InputError, match="Cannot write to"),
        open_test_execution(Directory(tmp_path / "file/out")),
    ):
        pass


def test_a_concurrent_execution_is_rejected_until_the_first_ends(storage_url):
    with (
        open_test_execution(Directory(storage_url)),
        pytest.raises(OutputBusyError),
        open_test_execution(Directory(storage_url)),
    ):
        pass
    with open_test_execution(Directory(storage_url)):
        pass
    assert len(read_table(Directory(storage_url), "runs")) == 2


def test_the_lease_of_a_dead_process_expires(storage_url):
    output_directory = Directory(storage_url)
    output_directory.write(lease.LEASE_KEY, json.dumps({"holder": "dead", "seconds": 0.3}).encode())
    with open_test_execution(output_directory):
        pass
    assert output_directory.has_key("_SUCCESS")


def test_an_execution_that_lost_its_lease_writes_neither_marker_nor_lease(storage_url):
    output_directory = Directory(storage_url)
    with pytest.raises(OutputBusyError), open_test_execution(output_directory) as execution:
        execution.start_writing()
        output_directory.write(lease.LEASE_KEY, b"taken over")
    assert not output_directory.has_key("_SUCCESS")
    assert output_directory.read(lease.LEASE_KEY) == b"taken over"
