"""`score` from end to end on a list of URIs, and with models for small and for crowded objects."""

import json
from itertools import chain
from pathlib import Path

import pytest
from PIL import Image
from support.blocks import build_model_card, encode_test_image, generate_box, write_images, write_run
from support.scores import read_rows, run_score, run_workers_in_threads

import boxscore
from boxscore.artifacts import keyed_table
from boxscore.core.boxes import CORNERS
from boxscore.core.tiles import Tiles
from boxscore.storage import Directory


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_workers_in_threads(monkeypatch)


def test_a_uri_list_with_any_file_names_is_scored_drawn_and_reported(run):
    data = write_images("data", [0])
    for name in ("no_suffix", "upload.bin", "é😀.png"):
        data.write(name, data.read("0.png"))
    names = ["0.png", "missing.png", "no_suffix", "upload.bin", "é😀.png"]
    Path("list.csv").write_text("uri,name\n" + "".join(f"data/{name},{name}\n" for name in reversed(names)))
    settings = {"keep_columns": "name", "draw": "drawn", "max_error_rate": 1}

    assert run_score(run, "list.csv", **settings) == (5, 0)
    rows = read_rows("scores")
    assert [json.loads(row["attributes"])["name"] for row in rows] == names
    assert "does not exist" in rows.pop(1)["error"]
    assert {tuple(row[name] for name in CORNERS) for row in rows} == {generate_box(0)}
    formats = [Image.open(f"drawn/blocks{row['uri']}").format for row in rows]
    assert formats == ["PNG", "JPEG", "JPEG", "PNG"]
    assert "data:image/" in Path("scores/report.html").read_text()

    assert run_score(run, "list.csv", **settings) == (0, 0)
    data.write("missing.png", data.read("0.png"))
    assert run_score(run, "list.csv", **settings) == (0, 1)
    assert {row["status"] for row in read_rows("scores")} == {"ok"}


def test_a_tiled_model_stores_one_box_per_object_as_predict_returns_it(monkeypatch):
    monkeypatch.setattr("boxscore.reporting.write_report", lambda *_, **__: None)
    run, data = (
        write_run("run", build_model_card("blocks", preprocessing=Tiles(128, 96, 1, 32))),
        Directory("data"),
    )
    boxes = {
        "across_seams.png": (90, 60, 140, 100),
        "empty.png": None,
        "small_object.png": (301, 203, 306, 208),
    }
    for name, box in boxes.items():
        data.write(name, encode_test_image(box, size_wh=(400, 300)))
    data.write("unreadable.png", b"no image")

    assert run_score(run, max_error_rate=1) == (4, 0)
    *rows, unreadable_row = read_rows("scores")
    assert (unreadable_row["status"], [row["count"] for row in rows]) == ("error", [1, 0, 1])
    stored_boxes = [tuple(row[name] for name in CORNERS) for row in rows if row["count"]]
    assert stored_boxes == [pytest.approx(box, abs=1) for box in boxes.values() if box]
    predictions = boxscore.load(run.url).predict([*map(data.get_uri, boxes)])
    assert stored_boxes == [tuple(getattr(box, name) for name in CORNERS) for box in chain(*predictions)]


@pytest.mark.parametrize(("slot_count", "file_count"), [(100, 1), (2000, 3)])
def test_the_first_files_of_a_model_for_crowded_images_have_fewer_rows(slot_count, file_count, monkeypatch):
    monkeypatch.setattr("boxscore.reporting.write_report", lambda *_, **__: None)
    monkeypatch.setattr(keyed_table, "MAX_FILE_BYTES", 64_000)
    run = write_run("run", build_model_card("blocks", network={"max_detections": slot_count}))
    write_images("data", range(6))
    assert run_score(run) == (6, 0)
    assert (len(Directory("scores").list_files("predictions")), len(read_rows("scores"))) == (file_count, 6)
