"""boxscore replaces or deletes only files that it wrote."""

import io
import json
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import yaml
from PIL import Image, features
from support.blocks import build_model_card, encode_test_image, generate_box, write_images, write_run
from support.scores import read_files, read_rows, run_score, write_labelled_images

import boxscore
from boxscore.artifacts.tables import to_parquet
from boxscore.core.arrow import with_column
from boxscore.datasets.loader import PendingImage
from boxscore.errors import InputError
from boxscore.scoring import drawing
from boxscore.storage import Directory


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_labelled_images("data", range(3))


def serialize_user_table():
    file = io.BytesIO()
    pq.write_table(pa.table({"image": ["mine.png"]}), file)
    return file.getvalue()


def assert_refused_without_changes(path, command):
    files = read_files(".")
    with pytest.raises(InputError, match=re.escape(f"{Path(path).resolve()} was not written by boxscore")):
        command()
    assert read_files(".") == files


def test_overwrite_keeps_user_files_inside_result_directories(run):
    run_score(run, out="p")
    output_directory = write_images("p", [7, 8], prefix="classes/")
    for key in ("models/my.pt", "predictions/notes.txt", "predictions/id-blocks/notes.txt", "_work/my/notes"):
        output_directory.write(key, b"mine")
    user_files = {key: data for key, data in read_files("p").items() if data == b"mine" or ".png" in key}
    assert len(user_files) == 6

    assert run_score(run, "p/classes", out="p", overwrite=True) == (2, 0)
    assert user_files.items() <= read_files("p").items()
    assert [row["image"] for row in read_rows("p")] == ["7.png", "8.png"]


def test_replacing_a_model_keeps_user_files_beside_its_rows(run):
    run_score(run)
    Path("scores/predictions/id-blocks/notes.txt").write_text("mine")
    run_score(write_run("retrained", build_model_card("blocks", model_id="retrained")), overwrite=True)
    assert read_files("scores/predictions/id-blocks") == {"notes.txt": b"mine"}
    assert {row["model_id"] for row in read_rows("scores")} == {"retrained"}


@pytest.mark.parametrize("name", ["summary", "problems", "runs", "predictions/id-blocks"])
def test_a_user_table_under_a_result_key_survives_overwrite(run, name):
    run_score(run)
    path = Path(f"scores/{name}/000000.parquet")
    path.write_bytes(serialize_user_table())
    with pytest.raises(InputError, match=f"{path} was not written by boxscore"):
        run_score(run, write_labelled_images("other", [5]).url, overwrite=True)
    assert path.read_bytes() == serialize_user_table()


@pytest.mark.parametrize("key", ["annotations.json", "results/blocks.json"])
@pytest.mark.parametrize("exported_before", [False, True])
def test_export_refuses_to_replace_a_user_file(run, key, exported_before):
    run_score(run)
    if exported_before:
        boxscore.export("scores", out="x")
    detection = {"image_id": 1, "category_id": 1, "bbox": [0, 0, 5, 5], "score": 0.5}
    Directory("x").write(key, json.dumps([detection], separators=(",", ":")).encode())
    assert_refused_without_changes(f"x/{key}", lambda: boxscore.export("scores", out="x"))


@pytest.mark.parametrize("key", ["report.html", "manifest/000000.parquet", "problems/000000.parquet"])
def test_inspect_refuses_to_replace_a_user_file(key):
    Directory("x").write(key, serialize_user_table() if key.endswith(".parquet") else b"<!doctype html>mine")
    assert_refused_without_changes(f"x/{key}", lambda: boxscore.inspect("data", out="x"))


def test_report_refuses_to_replace_a_user_file(run):
    run_score(run)
    Path("scores/report.html").write_text("<!doctype html><title>My notes on boxscore</title>")
    assert_refused_without_changes("scores/report.html", lambda: boxscore.report("scores"))


def test_evaluate_refuses_a_user_report_in_an_inspected_directory():
    boxscore.inspect("data", out="x")
    Path("x/report.html").write_text("mine")
    Path("results.json").write_text("[]")
    assert_refused_without_changes(
        "x/report.html", lambda: boxscore.evaluate("data", predictions="a=results.json", out="x")
    )


@pytest.mark.parametrize("drawn_before", [False, True])
def test_draw_refuses_to_replace_a_user_image(run, data, drawn_before):
    if drawn_before:
        run_score(run, draw="x")
        data.write("0.png", encode_test_image(generate_box(20)))
    Directory("x").write("blocks/0.png", encode_test_image())
    assert_refused_without_changes("x/blocks/0.png", lambda: run_score(run, draw="x", overwrite=True))


def test_each_command_replaces_its_own_earlier_output(run, data, storage_url):
    def run_commands(out):
        run_score(run, out=out, draw=f"{storage_url}/drawn")
        boxscore.export(out, out=f"{storage_url}/export")
        boxscore.inspect("data", out=f"{storage_url}/inspection")
        boxscore.report(f"{storage_url}/inspection")
        return read_files(storage_url)

    before = run_commands("scores")
    data.write("0.png", encode_test_image(generate_box(20)))
    after = run_commands("other-scores")
    for key in ("drawn/blocks/0.png", "export/results/blocks.json", "inspection/manifest/000000.parquet"):
        assert after[key] != before[key]


def test_unsigned_drawings_are_recognised_by_their_ledger(run, data):
    """Releases up to 0.3.0 wrote neither the signature nor the stamp prefix."""
    run_score(run, draw="x")
    for path in Path("x/blocks").iterdir():
        path.write_bytes(path.read_bytes().removesuffix(drawing._SIGNATURE))
    [ledger_path] = Path("scores/_work/drawn").rglob("*.parquet")
    ledger = pq.read_table(ledger_path)
    stamps = pc.replace_substring(ledger["stamp"], drawing._SIGNED_PREFIX, "")
    ledger_path.write_bytes(to_parquet(with_column(ledger, "stamp", stamps)))
    unsigned = read_files("x")

    data.write("0.png", encode_test_image(generate_box(20)))
    run_score(run, draw="x")
    assert [key for key, content in read_files("x").items() if content != unsigned[key]] == ["blocks/0.png"]
    retrained = write_run("retrained", build_model_card("blocks", model_id="retrained"))
    run_score(retrained, overwrite=True)
    run_score(retrained, draw="x")
    assert all(content.endswith(drawing._SIGNATURE) for content in read_files("x").values())


@pytest.mark.parametrize("extension", ["jpg", "png", "bmp", "gif", "tiff", "webp", "avif"])
def test_the_signature_leaves_a_drawing_decodable(extension):
    if extension == "avif" and not features.check("avif"):
        pytest.skip("Pillow was built without AVIF")
    source = encode_test_image(generate_box(0))
    content = drawing._draw_image(
        {"image": f"0.{extension}", "detections": [], "threshold": 0.5}, PendingImage(lambda: source), None
    )["file"]
    unsigned = content.removesuffix(drawing._SIGNATURE)
    assert len(content) - len(unsigned) == int.from_bytes(drawing._SIGNATURE[:4])
    assert Image.open(io.BytesIO(content)).tobytes() == Image.open(io.BytesIO(unsigned)).tobytes()


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("model_id", "../../victim"),
        ("model_id", ""),
        ("model_id", ".."),
        ("model", "../victim"),
        ("run", None),
    ],
)
def test_an_invalid_pin_is_refused(run, field, value):
    run_score(run)
    Directory("victim").write("000000.parquet", Path("scores/runs/000000.parquet").read_bytes())
    settings = yaml.safe_load(Path("scores/settings.yaml").read_text())
    settings["remembered"]["models"][0][field] = value
    Path("scores/settings.yaml").write_text(yaml.safe_dump(settings))
    files = read_files(".")
    with pytest.raises(
        InputError, match=re.escape(f"settings.yaml has an invalid models.0.{field}={value!r}")
    ):
        run_score(run, overwrite=True)
    assert read_files(".") == files
