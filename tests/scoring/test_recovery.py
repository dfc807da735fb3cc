"""Damaged and stray files in an output directory, and data that moved."""

import re
import shutil
from pathlib import Path

import pytest
from support.blocks import build_model_card, encode_test_image, generate_box, write_run
from support.scores import read_files, read_rows, run_score, run_workers_in_threads, write_labelled_images

import boxscore
from boxscore.artifacts import keyed_table
from boxscore.artifacts.schemas import RANKING_TABLES
from boxscore.artifacts.tables import read_table
from boxscore.errors import InputError
from boxscore.storage import Directory

PREDICTIONS_DIRECTORY = "scores/predictions/id-blocks"
EXECUTION_COLUMNS = ("scored_at", "execution_id")


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(keyed_table, "ROWS_PER_FILE", 2)
    run_workers_in_threads(monkeypatch)
    return write_labelled_images("data", range(5))


def truncate_file(path, kept_fraction):
    content = Path(path).read_bytes()
    Path(path).write_bytes(content[: int(len(content) * kept_fraction)])


def assert_all_refuse(commands, message):
    for command in commands:
        with pytest.raises(InputError, match=re.escape(message)):
            command()


def list_readers(run, table):
    """Return the commands that read `table` of `scores`."""
    commands = [
        lambda: run_score(run),
        lambda: boxscore.report("scores"),
        lambda: boxscore.query("scores", f"FROM {table}"),
    ]
    return commands + [lambda: boxscore.export("scores", out="export")] * (table == "predictions")


def drop_columns(rows, *names):
    return [{name: value for name, value in row.items() if name not in names} for row in rows]


@pytest.mark.parametrize("kept_fraction", [0, 0.5])
def test_deleting_a_damaged_predictions_file_scores_only_its_images_again(run, kept_fraction):
    run_score(run)
    rows, path = read_rows("scores"), f"{PREDICTIONS_DIRECTORY}/000001.parquet"
    truncate_file(path, kept_fraction)
    assert_all_refuse(list_readers(run, "predictions"), f"{path} is damaged")
    Path(path).unlink()
    assert run_score(run) == (2, 0)
    assert drop_columns(read_rows("scores"), *EXECUTION_COLUMNS) == drop_columns(rows, *EXECUTION_COLUMNS)
    assert sum(row in rows for row in read_rows("scores")) == 3


@pytest.mark.parametrize(("table", "kept_fraction"), [("runs", 0), ("manifest", 0.5), ("ranked", 0.5)])
def test_deleting_a_damaged_file_of_another_table_keeps_every_row(run, table, kept_fraction):
    run_score(run)
    rows, manifest = read_rows("scores"), read_rows("scores", "manifest")
    path = f"scores/{table}/000000.parquet"
    truncate_file(path, kept_fraction)
    assert_all_refuse(list_readers(run, table), f"{path} is damaged")
    Path(path).unlink()
    assert run_score(run) == (0, 0)
    assert (read_rows("scores"), read_rows("scores", "manifest")) == (rows, manifest)


def test_damaged_derived_tables_are_rewritten_by_the_next_run(run):
    run_score(run)
    names = {"problems", *RANKING_TABLES} - {"ranked", "slice_patterns"}  # the next ranking reads these
    tables = {name: read_table(Directory("scores"), name) for name in names}
    for name in tables:
        truncate_file(f"scores/{name}/000000.parquet", 0.5)
    assert_all_refuse([lambda: boxscore.query("scores", "FROM sizes")], "sizes/000000.parquet is damaged")
    assert run_score(run) == (0, 0)
    assert {name: read_table(Directory("scores"), name) for name in tables} == tables


@pytest.mark.parametrize("kept_fraction", [0, 0.5])
def test_deleting_damaged_settings_keeps_every_row_and_the_pinned_model(kept_fraction):
    run = write_run("run", build_model_card("first"), build_model_card("second"))
    run_score(run)
    rows = read_rows("scores")
    truncate_file("scores/settings.yaml", kept_fraction)
    commands = [lambda: run_score(run, overwrite=True), lambda: boxscore.report("scores")]
    assert_all_refuse(commands, "scores/settings.yaml is damaged")
    Path("scores/settings.yaml").unlink()

    shutil.copytree("data", "other")
    assert_all_refuse([lambda: run_score(run, "other")], "holds results for")
    retrained = write_run("retrained", build_model_card("first", model_id="retrained"))
    assert_all_refuse([lambda: run_score(retrained)], "a model that would replace it")
    write_run("run", build_model_card("second"), build_model_card("first"))
    assert run_score(run) == (0, 0)
    assert read_rows("scores") == rows


@pytest.mark.parametrize("directory", ["predictions/id-blocks", "manifest", "runs", "summary", "problems"])
def test_a_stray_copy_of_a_table_file_is_refused(run, directory):
    run_score(run)
    stray_path = shutil.copy(f"scores/{directory}/000000.parquet", f"scores/{directory}/000000 (1).parquet")
    assert_all_refuse(list_readers(run, directory.split("/")[0]), f"{stray_path} is not part of the table")
    Path(stray_path).unlink()
    assert run_score(run) == (0, 0)


@pytest.mark.parametrize("directory", [PREDICTIONS_DIRECTORY, "scores/manifest"])
def test_a_table_file_copied_to_a_valid_name_is_refused(run, directory):
    run_score(run)
    copy_path = shutil.copy(f"{directory}/000001.parquet", f"{directory}/000003.parquet")
    assert_all_refuse([lambda: run_score(run)], f"{copy_path} repeats the row of")
    Path(copy_path).unlink()
    assert run_score(run) == (0, 0)


def test_a_stray_copy_of_a_predictions_directory_is_refused(run):
    run_score(run)
    shutil.copytree(PREDICTIONS_DIRECTORY, f"{PREDICTIONS_DIRECTORY} (1)")
    assert_all_refuse(
        list_readers(run, "predictions"), "id-blocks (1)/000000.parquet is not part of the table"
    )


def test_a_training_run_below_runs_is_not_read_as_that_table(run):
    run_score(run)
    shutil.copytree(run.url, "scores/runs/pets")
    run_score(run)
    assert boxscore.query("scores", "FROM runs").num_rows == 2


def test_score_keeps_every_row_of_moved_data(run, data, storage_url):
    run_score(run)
    rows, moved = read_rows("scores"), Directory(f"{storage_url}/moved")
    for key, content in read_files("data").items():
        if not key.startswith("0."):
            moved.write(key, content)
    moved.write("4.png", encode_test_image(generate_box(20)))
    shutil.rmtree("data")
    assert_all_refuse([lambda: run_score(run, moved.url)], "--data-moved")

    assert run_score(run, moved.url, data_moved=True) == (0, 1)
    moved_rows, location_columns = read_rows("scores"), ("uri", "version", "labels_version")
    assert drop_columns(moved_rows[:4], *location_columns) == drop_columns(rows[:4], *location_columns)
    assert moved_rows[4]["xmin"] == generate_box(20)[0]
    for table in ("predictions", "manifest"):
        assert [row["uri"] for row in read_rows("scores", table)] == [
            moved.get_uri(f"{n}.png") for n in range(5)
        ]
    assert run_score(run, moved.url) == (0, 0)
    assert read_table(Directory("scores"), "runs")["data"].to_pylist() == [data.url, moved.url, moved.url]
