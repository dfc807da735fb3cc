"""A `score` with a few new images reads and ranks no more than it must, and gives the same results."""

import shutil
from pathlib import Path

import pytest
from support.blocks import build_model_card, build_voc_xml, encode_test_image, write_images, write_run
from support.scores import read_rows, run_score, run_workers_in_threads, write_labelled_images

import boxscore
from boxscore.artifacts import keyed_table, sql
from boxscore.artifacts.keyed_table import KeyedTable
from boxscore.artifacts.lease import LEASE_KEY
from boxscore.artifacts.tables import list_table_files, read_table, write_table
from boxscore.errors import InputError, OutputBusyError
from boxscore.reporting import counts
from boxscore.scoring import drawing
from boxscore.storage import Directory
from boxscore.workflows import score_results


@pytest.fixture(autouse=True)
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_workers_in_threads(monkeypatch)
    monkeypatch.setattr(keyed_table, "ROWS_PER_FILE", 2)
    return write_run("run", build_model_card("blocks", model_id="old"))


@pytest.fixture
def without_report(monkeypatch):
    monkeypatch.setattr("boxscore.reporting.write_report", lambda *_, **__: None)


def record_calls(monkeypatch, owner, name):
    """Return a list that receives the positional arguments of each call of `owner.name`."""
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(args) or function(*args, **kwargs))
    return calls


def promote_new_model():
    write_run("new", build_model_card("blocks", model_id="new"))
    boxscore.promote("new", to="scores", force=True)


def assert_report_equals_an_uncached_one(output_directory):
    report = output_directory.read("report.html").decode()
    output_directory.remove_key(counts._CACHE_KEY)
    boxscore.report(output_directory.url)
    sections = [
        page.split('<section class="drift">')[1].split("</section>")[0]
        for page in (report, output_directory.read("report.html").decode())
    ]
    assert sections[0] == sections[1]


def test_unlabelled_images_update_the_summary_without_a_new_ranking(run, without_report, monkeypatch):
    monkeypatch.setattr(keyed_table, "ROWS_PER_FILE", 100)  # labelled and unlabelled rows share a file
    calls, data = (
        record_calls(monkeypatch, score_results, "rank_models"),
        write_labelled_images("data", [0, 1]),
    )
    run_score(run)
    data.write("bad.png", b"corrupt")
    write_images("data", [2, 3])
    summary = boxscore.score("data", run=run.url, out="scores", max_error_rate=1).ranking.summary
    assert len(calls) == 1
    assert summary.select(["split", "images", "errors"]).to_pylist()[-1] == {
        "split": "unlabelled",
        "images": 3,
        "errors": 1,
    }
    Directory("scores").remove_key("curves")
    run_score(run)
    assert len(calls) == 2 and read_table(Directory("scores"), "summary").equals(summary)
    data.write("0.xml", build_voc_xml((1, 1, 9, 9)))
    run_score(run)
    assert len(calls) == 3 and not read_table(Directory("scores"), "summary").equals(summary)


def test_training_images_that_become_known_cause_a_new_ranking(run, without_report):
    run.remove_key("manifest")
    write_labelled_images("data", [0, 1])
    assert "are unknown" in str(boxscore.score("data", run=run.url, out="scores").ranking)
    manifest = read_table(Directory("scores"), "manifest", ["image", "content_hash"])
    write_table(run, "manifest", manifest.append_column("split", [["train", "test"]]))
    write_images("data", [2])
    ranking = boxscore.score("data", run=run.url, out="scores").ranking
    assert ranking.notes == ["1 images count as train here, because a model was trained on them."]


def test_the_report_counts_only_the_files_that_changed(run, storage_url, monkeypatch):
    monkeypatch.setattr(sql, "_MAX_COPIED_BYTES", 0)
    calls, output_directory = (
        record_calls(monkeypatch, counts, "_count_files"),
        Directory(f"{storage_url}/out"),
    )
    data = write_images("data", range(6))
    run_score(run, out=output_directory.url)
    write_images("data", [6])
    data.write("0.png", encode_test_image((0, 0, 0, 0), (0, 0, 255)))
    run_score(run, out=output_directory.url)
    assert sorted(calls[-1][1]) == ["predictions/old/000000.parquet", "predictions/old/000003.parquet"]
    assert_report_equals_an_uncached_one(output_directory)


def test_the_report_recounts_a_file_whose_row_a_promoted_model_replaced(run, monkeypatch):
    calls, data = record_calls(monkeypatch, counts, "_count_files"), write_images("data", range(6))
    run_score(run)
    promote_new_model()
    write_images("data", [6])
    Directory("scores").write(counts._CACHE_KEY, b"damaged")
    run_score(run)
    data.write("2.png", encode_test_image((1, 1, 90, 90), (0, 0, 255)))
    run_score(run)
    assert sorted(calls[-1][1]) == ["predictions/new/000000.parquet", "predictions/old/000001.parquet"]
    assert_report_equals_an_uncached_one(Directory("scores"))


def test_files_outside_the_listing_are_not_read_but_are_still_checked(run, without_report, monkeypatch):
    write_images("data", range(6))
    run_score(run)
    calls = record_calls(monkeypatch, KeyedTable, "read_columns")
    assert run_score(run, include="3.png") == (0, 0)
    assert [(table.name, index) for table, _, index, _ in calls] == [("manifest", 1), ("predictions/old", 1)]
    run_score(run, include="3.png", min_score={"red": 0.9})
    assert [dict(row["class_thresholds"])["red"] for row in read_rows("scores")] == [0.9] * 6
    assert len(read_rows("scores", "manifest")) == 6
    shutil.copy("scores/predictions/old/000000.parquet", "scores/predictions/old/000009.parquet")
    with pytest.raises(InputError, match="one file is a copy of the other"):
        run_score(run, include="3.png")


def test_no_drawing_is_recorded_after_the_lease_has_ended(run, without_report, monkeypatch):
    def lose_lease(rows, stage):
        Directory("scores").remove_key(LEASE_KEY)
        return rows

    monkeypatch.setattr(drawing, "_draw_rows", lose_lease)
    write_images("data", [0])
    with pytest.raises(OutputBusyError):
        run_score(run, draw="drawings")
    assert not list_table_files(Directory("scores"), drawing._LEDGER_PREFIX)


def test_moved_images_keep_the_rows_of_a_replaced_model(run, without_report):
    write_images("data", range(3))
    run_score(run)
    promote_new_model()
    shutil.copytree("data", "moved")
    Path("moved/1.png").write_bytes(encode_test_image((1, 1, 90, 90)))
    assert run_score(run, "moved", data_moved=True) == (0, 1)
    current = boxscore.query("scores", "SELECT model_id, version FROM current ORDER BY image")
    assert current["model_id"].to_pylist() == ["old", "new", "old"]
    versions = Directory("moved").list_files()["version"].to_pylist()
    assert (
        current["version"].to_pylist()
        == [row["version"] for row in read_rows("scores", "manifest")]
        == versions
    )
