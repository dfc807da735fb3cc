"""The derived views, and queries over several output directories."""

import shutil
from pathlib import Path

import pyarrow as pa
import pytest
from click.testing import CliRunner
from support.exports import build_row, build_time, store_model_rows, store_promotions

import boxscore
from boxscore.artifacts import sql
from boxscore.artifacts.schemas import RUNS, SUMMARY
from boxscore.artifacts.slices import build_slice_table
from boxscore.artifacts.tables import write_table
from boxscore.cli.commands import cli
from boxscore.errors import InputError
from boxscore.storage import Directory

RELEASED = Path(__file__).parents[1] / "released"


def query_rows(results, text, **settings):
    return [tuple(row.values()) for row in boxscore.query(results, text, **settings).to_pylist()]


def store_runs(location, *rows):
    rows = [row | {"started_at": build_time(day)} for day, row in enumerate(rows, 1)]
    write_table(Directory(location), "runs", pa.Table.from_pylist(rows, RUNS))


def test_current_prefers_the_last_promoted_model_then_the_best_then_the_first_scored(tmp_path):
    def get_models():
        return "".join(model for (model,) in query_rows(tmp_path, "SELECT model FROM current ORDER BY image"))

    for model, images in {"a": "012", "b": "123", "c": "24"}.items():
        store_model_rows(tmp_path, model, [build_row(image, 1) for image in images])
    assert get_models() == "aaabc"
    store_runs(tmp_path, {"models": [{"model_id": "id-c"}, {"model_id": "id-a"}]}, {"models": []})
    assert get_models() == "aacbc"
    summary = pa.Table.from_pylist([{"model_id": "id-b", "best": True}] * 2, SUMMARY)
    write_table(Directory(tmp_path), "summary", summary)
    assert get_models() == "abbbc"
    store_promotions(tmp_path, "a", "c")
    assert get_models() == "aacbc"
    store_promotions(tmp_path, "a", "c", "a")  # a rollback
    assert get_models() == "aaabc"
    assert query_rows(tmp_path, "SELECT count(*) FROM current_detections") == [(10,)]


def test_new_predictions_has_the_rows_of_one_execution(tmp_path):
    store_model_rows(tmp_path, "a", [build_row(name, 1, execution_id=name) for name in ("it's", "last")])
    store_runs(tmp_path, {"execution_id": "it's"}, {"execution_id": "last"})
    assert query_rows(tmp_path, "SELECT image FROM new_predictions") == [("last",)]
    with sql.connect_sandboxed(Directory(tmp_path), execution_id="it's") as database:
        assert database.sql("SELECT image FROM new_predictions").fetchall() == [("it's",)]


def test_several_runs_and_globs_add_the_run_column(storage_url):
    runs = [f"{storage_url}/runs/{name}" for name in ("first", "it's")]
    for count, run in enumerate(runs, 1):
        store_model_rows(run, "a", [build_row(f"cam{index}/x.jpg", 1) for index in range(count)])
    Directory(storage_url).write("runs/notes/today.txt", b"")
    write_table(Directory(runs[1]), "slice_patterns", build_slice_table({"camera": r"(cam\d+)"}))
    text = "SELECT run, camera, count(*) FROM detections GROUP BY ALL ORDER BY ALL"
    expected = [(runs[0], "cam0", 2), (runs[1], "cam0", 2), (runs[1], "cam1", 2)]
    assert query_rows(runs, text) == expected
    assert query_rows([f"{storage_url}/runs/*", f"{runs[0]}/"], text) == expected
    assert query_rows(runs[1], text) == expected[1:]
    assert boxscore.query(f"{storage_url}/runs/f*", "FROM current").column_names[0] == "run"
    assert "run" not in boxscore.query(runs[0], "FROM current").column_names
    with pytest.raises(InputError, match="matches no directory with boxscore results"):
        boxscore.query(f"{storage_url}/runs/n*", text)
    result = CliRunner().invoke(cli, ["query", *runs, "SELECT count(*) AS n FROM current", "--format", "csv"])
    assert result.output == "n\n3\n"


def test_every_table_has_the_latest_value_of_each_tag(tmp_path):
    for name in "ab":
        store_model_rows(tmp_path / name, "a", [build_row("x.jpg", 1)])
    store_runs(tmp_path / "a", {"tags": [("git", "old"), ("site", "x")]}, {"tags": [("git", "new")]})
    text = "SELECT tags['git'] AS git, tags['site'] AS site FROM {} ORDER BY git"
    assert query_rows(tmp_path / "*", text.format("current")) == [("new", "x"), (None, None)]
    assert query_rows(tmp_path / "a", text.format("runs")) == [("new", None), ("old", "x")]


def test_released_outputs_have_current_rows_and_slices(tmp_path):
    for path in RELEASED.glob("*/scores"):
        shutil.copytree(path, tmp_path / path.parent.name)
    text = "SELECT run, list(digit ORDER BY digit) FROM current GROUP BY run ORDER BY run"
    assert query_rows(tmp_path / "*", text, slice=r"digit=(\d)") == [
        (str(tmp_path / version), [*"0123"]) for version in ("0.1.0", "0.2.0", "0.3.0", "0.4.0")
    ]
