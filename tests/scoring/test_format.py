"""The columns of format version 2, and the migration of the files that releases wrote."""

import json
import shutil
from pathlib import Path

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from released.make import FIXTURE_DIRECTORY
from support.blocks import encode_test_image, write_images
from support.scores import read_files, read_rows, run_score, run_workers_in_threads, write_labelled_images

import boxscore
from boxscore.artifacts import keyed_table
from boxscore.artifacts.keyed_table import KeyedTable
from boxscore.artifacts.schemas import PREDICTIONS
from boxscore.artifacts.tables import read_table
from boxscore.core import spill
from boxscore.core.drawing import BOX_COLOUR
from boxscore.errors import InputError
from boxscore.scoring.migration import upgrade_predictions
from boxscore.scoring.writer import load_failed_images
from boxscore.storage import Directory

GLOB = "old/predictions/*/*.parquet"


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("boxscore.reporting.write_report", lambda *_, **__: None)
    run_workers_in_threads(monkeypatch)


@pytest.mark.parametrize("version", ["0.1.0", "0.2.0", "0.3.0"])  # the releases with format version 1
def test_an_interrupted_migration_is_readable_and_resumes(version, monkeypatch):
    shutil.copytree(FIXTURE_DIRECTORY / version / "run", "old")
    [path] = Path().glob(GLOB)
    old_rows = pq.read_table(path)
    for index in range(3):
        pq.write_table(old_rows.slice(index * 14, 14), path.with_stem(f"{index:06d}"))
    files, expected = read_files("old"), read_rows("old")
    assert boxscore.query("old", "FROM predictions WHERE execution_id IS NULL").num_rows == 40
    assert read_files("old") == files
    update_file = KeyedTable.update_file

    def interrupt_last_write(table, file_index, transform):
        if not file_index:
            raise KeyboardInterrupt
        update_file(table, file_index, transform)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(KeyedTable, "update_file", interrupt_last_write)
        upgrade_predictions(Directory("old"))
    assert len(duckdb.sql(f"FROM '{GLOB}'").to_arrow_table()) == len(pd.read_parquet("old/predictions")) == 40
    assert boxscore.query("old", "FROM predictions").num_rows == 40

    upgrade_predictions(Directory("old"))
    assert pl.read_parquet(GLOB).shape == pd.read_parquet("old/predictions").shape == (40, len(PREDICTIONS))
    assert duckdb.sql(f"FROM '{GLOB}'").columns == PREDICTIONS.names
    rows = read_rows("old")
    assert "true_positive" in {box["outcome"] for row in rows for box in row["detections"]}
    for row in rows:
        row["detections"] = [box | {"outcome": None} for box in row["detections"]]
    assert rows == expected


def test_rows_and_failures_name_their_execution(run):
    data = write_images("data", range(2))
    data.write("corrupt.png", b"no image")
    run_score(run, max_error_rate=1)
    write_images("data", [5])
    run_score(run)
    first, second = read_table(Directory("scores"), "runs")["execution_id"].to_pylist()
    assert [row["execution_id"] for row in read_rows("scores")] == [first, first, second, first]
    assert [len(load_failed_images(Directory("scores"), name)) for name in (first, second)] == [1, 0]
    assert len(Directory("scores").list_files("predictions")) == 1


def test_a_class_threshold_updates_rows_views_and_drawings(run):
    def list_detected():
        labels = boxscore.query("scores", "SELECT label FROM detections ORDER BY label")["label"].to_pylist()
        assert [row["label"] for row in read_rows("scores") if row["count"]] == labels
        drawings = {name: Image.open(f"drawn/blocks/{name}.png") for name in ("blue", "red")}
        assert [name for name, image in drawings.items() if image.getpixel((49, 49)) == BOX_COLOUR] == labels
        return labels

    for name, colour in {"red": (153, 0, 0), "blue": (0, 0, 153)}.items():  # both score 0.6
        Directory("data").write(f"{name}.png", encode_test_image((10, 10, 50, 50), colour=colour))
    assert (run_score(run, draw="drawn", min_score="red=0.7"), list_detected()) == ((2, 0), ["blue"])
    assert (run_score(run, draw="drawn", min_score=[0.9, {"red": 0.1}]), list_detected()) == ((0, 0), ["red"])
    files = Directory("scores").list_files("predictions")
    run_score(run, min_score=["red=0.1", "0.9"])
    assert Directory("scores").list_files("predictions") == files
    assert (run_score(run, draw="drawn"), list_detected()) == ((0, 0), ["blue", "red"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"min_score": "helmet=0.7"}, "The classes are: red, blue"),
        ({"min_score": "red=2"}, "from 0 to 1"),
        ({"min_score": [0.1, 0.2]}, "two thresholds"),
        ({"keep_columns": "camera"}, "has no effect"),
    ],
)
def test_invalid_settings_are_refused(run, settings, message):
    write_images("data", [0])
    with pytest.raises(InputError, match=message):
        run_score(run, **settings)


def test_the_columns_of_a_uri_list_follow_the_list(run):
    data = write_images("data", range(2))
    uris = [data.get_uri(f"{index}.png") for index in range(2)]
    images = pa.table({"uri": uris, "camera": ["a", "b"], "score": [1, None]})
    assert run_score(run, images, keep_columns="*", draw="drawn") == (2, 0)
    assert [json.loads(row["attributes"]) for row in read_rows("scores")] == images.drop_columns(
        "uri"
    ).to_pylist()
    assert Path(f"drawn/blocks{uris[0]}").exists()
    Path("list.csv").write_text("uri,camera\ndata/1.png,c\n")
    assert run_score(run, "list.csv", keep_columns="camera") == (0, 0)
    cameras = boxscore.query("scores", "SELECT attributes->>'camera' FROM detections ORDER BY image")
    assert cameras[0].to_pylist() == ["a", "c"]
    assert run_score(run, []) == (0, 0)


def test_planning_in_many_batches_finds_interleaved_changes(run, monkeypatch):
    monkeypatch.setattr(spill, "BATCH_ROWS", 4)
    monkeypatch.setattr(keyed_table, "ROWS_PER_FILE", 3)
    data = write_labelled_images("data", range(0, 30, 2))
    assert run_score(run) == (15, 0)
    write_labelled_images("data", range(1, 30, 4))
    data.write("4.png", data.read("6.png"))
    for key in ("10.png", "10.xml", "20.xml"):
        data.remove_key(key)
    assert run_score(run) == (8, 1)
    run_score(run, out="fresh")
    for table, columns in {"predictions": ["image", "xmin", "iou"], "manifest": ["image", "objects"]}.items():
        actual, expected = (
            read_table(Directory(name), table, columns).sort_by("image") for name in ("scores", "fresh")
        )
        assert [row for row in actual.to_pylist() if row["image"] != "10.png"] == expected.to_pylist()


@pytest.mark.integration
def test_the_driver_writes_an_output_without_conditional_writes(run, tmp_path, monkeypatch):
    monkeypatch.undo()  # worker processes cannot see this process's memory:// files
    data, output_url = write_labelled_images(tmp_path / "data", range(3)), f"memory://{tmp_path.name}/scores"
    assert run_score(run, data.url, output_url) == (3, 0)
    data.remove_key("0.xml")
    assert run_score(run, data.url, output_url, min_score=0.7) == (0, 0)
    assert [(row["threshold"], row["iou"]) for row in read_rows(output_url)] == [
        (0.7, None),
        (0.7, 1),
        (0.7, 1),
    ]
