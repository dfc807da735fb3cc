"""Failed reads, links and changed versions, in `score`."""

import os
import subprocess
import sys

import pyarrow as pa
import pytest
from support.blocks import (
    build_model_card,
    build_voc_xml,
    encode_test_image,
    generate_box,
    write_images,
    write_run,
)
from support.permissions import deny_listing
from support.proxy import shorten_retries
from support.scores import run_workers_in_threads

import boxscore
from boxscore.artifacts.lease import LEASE_KEY
from boxscore.artifacts.tables import read_table
from boxscore.core.arrow import with_column
from boxscore.core.boxes import CORNERS
from boxscore.datasets.annotations import RawAnnotationReader
from boxscore.errors import BoxscoreError
from boxscore.scoring.pending import Action, find_actions
from boxscore.scoring.writer import open_predictions, update_uris
from boxscore.storage import Directory


@pytest.fixture
def data(tmp_path):
    return write_images(tmp_path / "data", range(4))


@pytest.fixture
def output_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "boxscore.reporting.write_report", lambda *_, **__: None
    )  # its galleries fetch images
    return Directory(tmp_path / "scores")


@pytest.fixture
def score(run, output_directory, monkeypatch):
    """Run the command, and return its counts of new, changed and failed images."""
    run_workers_in_threads(monkeypatch)

    def run_score(data, **settings):
        scores = boxscore.score(data.url, **{"run": run.url, "out": output_directory.url} | settings)
        return scores.new, scores.changed, scores.failed

    return run_score


@pytest.fixture
def s3_data(proxy, bucket, monkeypatch):
    shorten_retries(monkeypatch)
    return write_images(f"{bucket}/data", range(4))


def fail_reads(proxy, fault, *keys):
    proxy.fault = lambda method, path: fault if method == "GET" and path.endswith(keys) else None


def write_labels(data, label="red"):
    for index in range(4):
        data.write(f"{index}.xml", build_voc_xml(generate_box(index), label))


def read_rows(output_directory, table="predictions"):
    rows = read_table(output_directory, table).to_pylist()
    assert len({row["image"] for row in rows}) == len(rows)
    return {row["image"]: row for row in rows}


def read_problem_kinds(output_directory):
    return {row["path"]: row["kind"] for row in read_table(output_directory, "problems").to_pylist()}


def get_box(row):
    return tuple(row[corner] for corner in CORNERS)


@pytest.mark.parametrize("fault", ["AccessDenied", "ExpiredToken"])
def test_a_failed_label_read_is_an_error_that_the_next_run_repairs(
    score, s3_data, proxy, output_directory, fault
):
    write_labels(s3_data)
    fail_reads(proxy, fault, "1.xml", "2.xml")
    with pytest.raises(BoxscoreError, match="2 of 4 images"):
        score(s3_data)
    assert read_problem_kinds(output_directory) == {"1.png": "read_failed", "2.png": "read_failed"}
    fail_reads(proxy, None)
    assert score(s3_data) == (0, 2, 0)
    assert [(row["split"], row["iou"]) for row in read_rows(output_directory).values()] == [("all", 1)] * 4
    assert not read_problem_kinds(output_directory)


def test_a_failed_read_of_new_labels_keeps_the_row_and_updates_the_others(
    score, s3_data, proxy, output_directory
):
    write_labels(s3_data)
    score(s3_data)
    before = read_rows(output_directory)["1.png"], read_rows(output_directory, "manifest")["1.png"]
    write_labels(s3_data, "blue")
    fail_reads(proxy, "AccessDenied", "1.xml")
    with pytest.raises(BoxscoreError, match="1 of 4 images"):
        score(s3_data)
    assert (read_rows(output_directory)["1.png"], read_rows(output_directory, "manifest")["1.png"]) == before
    assert (read_rows(output_directory)["2.png"]["true_label"], read_problem_kinds(output_directory)) == (
        "blue",
        {"1.png": "read_failed"},
    )
    fail_reads(proxy, None)
    assert score(s3_data) == (0, 0, 0)
    assert (read_rows(output_directory)["1.png"]["true_label"], read_problem_kinds(output_directory)) == (
        "blue",
        {},
    )


def test_labels_that_release_0_3_0_failed_to_read_are_repaired_for_every_model(
    score, data, output_directory, tmp_path, monkeypatch
):
    """That release stored the image as unlabelled, under the label file's current version."""
    run = write_run(tmp_path / "run", build_model_card("a"), build_model_card("b")).url
    write_labels(data)
    data.write("1.xml", b"damaged")
    score(data, run=run, models="all")
    data.write("1.xml", build_voc_xml(generate_box(1)))
    read = RawAnnotationReader.read

    def read_like_0_3_0(reader, entry, frame):
        detail = "1.xml: Access Denied; the image counts as unlabelled"
        denied = None, [("1.png", "unreadable_labels", "skipped", detail)]
        return denied if entry["image"] == "1.png" else read(reader, entry, frame)

    with monkeypatch.context() as patch:
        patch.setattr(RawAnnotationReader, "read", read_like_0_3_0)
        score(data, run=run, models="all")
    assert read_table(output_directory, "predictions")["split"].to_pylist().count("unlabelled") == 2
    assert score(data, run=run, models="a") == score(data, run=run, models="b") == (0, 0, 0)
    assert read_table(output_directory, "predictions")["iou"].to_pylist() == [1] * 8
    assert not read_problem_kinds(output_directory)


def test_a_damaged_label_file_is_not_read_again(score, data, output_directory):
    data.write("1.xml", b"damaged")
    score(data)
    before = output_directory.list_files("predictions")
    assert score(data) == (0, 0, 0)
    assert (output_directory.list_files("predictions"), read_problem_kinds(output_directory)) == (
        before,
        {"1.png": "unreadable_labels"},
    )


def test_a_denied_fetch_of_a_new_version_keeps_the_row(score, s3_data, proxy, output_directory):
    score(s3_data)
    before = read_rows(output_directory), read_rows(output_directory, "manifest")
    s3_data.write("1.png", encode_test_image(generate_box(11)))
    fail_reads(proxy, "AccessDenied", ".png")
    with pytest.raises(BoxscoreError, match="could not be read"):
        score(s3_data)
    assert (read_rows(output_directory), read_rows(output_directory, "manifest")) == before
    assert read_problem_kinds(output_directory) == {"1.png": "read_failed"}
    assert read_table(output_directory, "runs")["failed"].to_pylist() == [0, 1]
    fail_reads(proxy, None)
    assert score(s3_data) == (0, 1, 0)
    assert (get_box(read_rows(output_directory)["1.png"]), read_problem_kinds(output_directory)) == (
        generate_box(11),
        {},
    )


def test_an_archived_image_fails_one_run_and_is_scored_once_restored(score, s3_data, proxy, output_directory):
    fail_reads(proxy, "InvalidObjectState", "1.png")
    with pytest.raises(BoxscoreError, match="1 of 4 images"):
        score(s3_data)
    before = output_directory.list_files("predictions")
    assert score(s3_data) == (0, 0, 0)
    assert (output_directory.list_files("predictions"), read_problem_kinds(output_directory)) == (
        before,
        {"1.png": "archived"},
    )
    fail_reads(proxy, None)
    assert score(s3_data) == (0, 1, 0)
    assert (get_box(read_rows(output_directory)["1.png"]), read_problem_kinds(output_directory)) == (
        generate_box(1),
        {},
    )


def test_a_moving_directory_link_adds_no_rows(score, output_directory, tmp_path):
    feed = write_images(tmp_path / "feed", range(2), prefix="2027-01-07/")
    latest = tmp_path / "feed/latest"
    latest.symlink_to("2027-01-07")
    assert score(feed) == (2, 0, 0)
    write_images(feed.url, [5], prefix="2027-01-08/")
    latest.unlink()
    latest.symlink_to("2027-01-08")
    assert score(feed, include="latest/**") == (1, 0, 0)
    assert score(feed) == (0, 0, 0)
    assert sorted(read_rows(output_directory)) == ["2027-01-07/0.png", "2027-01-07/1.png", "2027-01-08/5.png"]


def test_a_link_that_loses_its_target_keeps_its_row(score, data, output_directory, tmp_path):
    (tmp_path / "target.png").write_bytes(encode_test_image(generate_box(9)))
    os.symlink(tmp_path / "target.png", data.get_uri("link.png"))
    score(data)
    (tmp_path / "target.png").unlink()
    assert score(data) == (0, 0, 0)
    assert get_box(read_rows(output_directory)["link.png"]) == generate_box(9)


def test_an_unreadable_directory_fails_the_run_and_is_recorded(score, data, output_directory, monkeypatch):
    write_images(data.url, [7], prefix="private/")
    with monkeypatch.context() as patch:
        deny_listing(patch, "private")
        with pytest.raises(BoxscoreError, match="could not be listed, such as private/") as raised:
            score(data, max_error_rate=1)
    assert (
        raised.value.exit_status,
        output_directory.has_key("_SUCCESS"),
        len(read_rows(output_directory)),
    ) == (1, False, 4)
    assert read_problem_kinds(output_directory) == {"private/": "unreadable_directory"}
    assert score(data) == (1, 0, 0)
    assert not read_problem_kinds(output_directory)


def replace_preserving_time(path, content):
    """Act as `cp -p` does with a file of the same size and modification time."""
    status = os.stat(path)
    with open(path, "wb") as file:
        file.write(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert os.stat(path).st_size == status.st_size


def test_a_replacement_with_the_same_size_and_time_is_detected(score, data, output_directory):
    data.write("a.bmp", encode_test_image(generate_box(1), format="BMP"))
    data.write("0.xml", build_voc_xml(generate_box(0), "red"))
    score(data)
    replace_preserving_time(data.get_uri("a.bmp"), encode_test_image(generate_box(2), format="BMP"))
    replace_preserving_time(data.get_uri("0.xml"), build_voc_xml(generate_box(0), "tan"))
    assert score(data) == (0, 1, 0)
    assert (
        get_box(read_rows(output_directory)["a.bmp"]),
        read_rows(output_directory)["0.png"]["true_label"],
    ) == (
        generate_box(2),
        "tan",
    )


def test_a_new_version_with_equal_content_keeps_its_row(score, data, output_directory):
    write_labels(data)
    data.write("corrupt.png", b"not an image")
    score(data, max_error_rate=1)
    before = read_rows(output_directory)
    for key in data.list_files()["path"].to_pylist():
        os.utime(data.get_uri(key), (1, 1))
    assert score(data) == (0, 0, 0)
    for image, row in read_rows(output_directory).items():
        assert row["version"] != before[image]["version"]
        assert row | {name: before[image][name] for name in ("version", "labels_version")} == before[image]
    files = output_directory.list_files("predictions")
    assert score(data) == (0, 0, 0)
    assert output_directory.list_files("predictions") == files


def test_an_ok_row_with_an_error_text_is_not_a_failure(score, data, output_directory):
    """A row with truncated detections has `status='ok'` and a non-null `error`."""
    score(data)
    open_predictions(output_directory, "id-blocks").update_rows(
        pa.chunked_array([["1.png"]]), lambda rows: with_column(rows, "error", pa.array(["truncated"]))
    )
    write_labels(data)
    assert score(data) == (0, 0, 0)
    row = read_rows(output_directory)["1.png"]
    assert (row["status"], row["error"], row["iou"]) == ("ok", "truncated", 1)
    assert read_rows(output_directory, "manifest")["1.png"]["objects"] == row["objects"]


def test_uris_follow_moved_data(score, data, output_directory, tmp_path):
    score(data)
    moved = Directory(tmp_path / "moved")
    update_uris(output_directory, moved)
    for table in ("predictions", "manifest"):
        assert [row["uri"] for row in read_rows(output_directory, table).values()] == [
            moved.get_uri(f"{n}.png") for n in range(4)
        ]


_KILLED_SCORE = """
import contextlib, os, signal, sys, boxscore
from boxscore.artifacts.keyed_table import KeyedTable
from boxscore.runtime import cluster, local_pool
from boxscore.scoring import placement, scoring_pass
update_file, remaining = KeyedTable.update_file, [int(sys.argv[4])]

def update_then_kill(table, file_index, transform):
    update_file(table, file_index, transform)
    remaining[0] -= "detections" in table.schema.names
    if not remaining[0]:
        os.kill(os.getpid(), signal.SIGKILL)

KeyedTable.update_file = update_then_kill
local_pool.open_workers = lambda stage, environments: contextlib.nullcontext(stage)
cluster.count_local_cpus = lambda: 1
placement.MAX_BATCH_IMAGES = scoring_pass.MAX_ROWS_PER_WRITE = 1
boxscore.score(sys.argv[1], run=sys.argv[2], out=sys.argv[3], models="all")
"""


@pytest.mark.parametrize("write_count", [3, 4], ids=["between two models", "after both models"])
@pytest.mark.integration
def test_rows_written_before_a_kill_are_counted_once(score, data, output_directory, tmp_path, write_count):
    run = write_run(tmp_path / "run", build_model_card("a"), build_model_card("b")).url
    killed = subprocess.run(
        [sys.executable, "-c", _KILLED_SCORE, data.url, run, output_directory.url, str(write_count)]
    )
    assert killed.returncode == -9
    assert len(read_table(output_directory, "predictions")) == write_count
    assert read_table(output_directory, "runs")["new"].to_pylist() == [1]
    output_directory.remove_key(LEASE_KEY)
    score(data, run=run, models="all")
    assert read_table(output_directory, "runs")["new"].to_pylist() == [1, 3]


def test_a_manifest_image_that_gains_labels_under_the_same_version_is_relabelled():
    """A run's manifest changes in this way when labels that 0.3.0 failed to read are repaired."""
    entries = pa.table({"image": ["a.png"], "version": ["1"], "labels_version": ["1"], "split": ["test"]})
    stored = pa.Table.from_pylist(
        [entries.to_pylist()[0] | {"split": "unlabelled", "retry": False, "has_row": True}]
    )
    assert find_actions(entries, stored, has_final_splits=True).tolist() == [Action.RELABEL]
    assert find_actions(entries, stored).tolist() == [Action.NONE]
