import dataclasses
import io
import os
import subprocess
import sys

import pyarrow.compute as pc
import pytest
from PIL import Image
from support.blocks import (
    build_model_card,
    build_voc_xml,
    encode_test_image,
    generate_box,
    write_images,
    write_run,
)
from support.fault_injection import FaultInjectingDirectory

import boxscore
from boxscore.artifacts.tables import read_table
from boxscore.core.boxes import CORNERS
from boxscore.core.drawing import BOX_COLOUR
from boxscore.core.transforms import Resize
from boxscore.errors import BoxscoreError, CheckFailedError, InputError
from boxscore.inference.engines import PackedModel
from boxscore.runtime.executors import LocalExecutor
from boxscore.scoring import placement
from boxscore.storage import Directory
from boxscore.workflows import score as workflow


@pytest.fixture
def data(tmp_path):
    return write_images(tmp_path / "data", range(4))


@pytest.fixture
def output_directory(tmp_path):
    return Directory(tmp_path / "scores")


@pytest.fixture
def score(data, run, output_directory):
    """Run the command, and return its counts of new, changed and failed images."""

    def run_score(**settings):
        scores = boxscore.score(**{"data": data.url, "run": run.url, "out": output_directory.url} | settings)
        return scores.new, scores.changed, scores.failed

    return run_score


def read_rows(output_directory, table="predictions", key="image"):
    stored = read_table(output_directory, table).to_pylist()
    by_key = {row[key]: row for row in stored}
    assert len(by_key) == len(stored)
    return by_key


def get_box(row):
    return tuple(row[corner] for corner in CORNERS)


def test_only_new_and_changed_images_are_fetched_and_deleted_ones_keep_rows(
    proxy, bucket, score, monkeypatch
):
    monkeypatch.setattr(
        "boxscore.reporting.write_report", lambda *_, **__: None
    )  # its galleries fetch a few images
    data, output_directory = write_images(f"{bucket}/data", range(4)), Directory(f"{bucket}/scores")
    data.write("empty.png", encode_test_image())
    assert score(data=data.url, out=output_directory.url) == (5, 0, 0)
    first = read_rows(output_directory)
    assert [get_box(first[f"{index}.png"]) for index in range(4)] == [
        generate_box(index) for index in range(4)
    ]
    assert (first["empty.png"]["count"], get_box(first["empty.png"])) == (0, (None,) * 4)

    data.write("1.png", encode_test_image(generate_box(11), colour=(0, 0, 255)))
    data.write("5.png", encode_test_image(generate_box(5)))
    data.write("2.xml", build_voc_xml(generate_box(2)))
    data.remove_key("3.png")
    proxy.requests.clear()
    assert score(data=data.url, out=output_directory.url) == (1, 1, 0)
    fetched = [path.rpartition("/")[2] for _, path in proxy.requests if path.endswith(".png")]
    assert sorted(fetched) == ["1.png", "5.png"]
    second = read_rows(output_directory)
    assert (second["1.png"]["label"], get_box(second["1.png"])) == ("blue", generate_box(11))
    assert (second["2.png"]["split"], second["2.png"]["iou"], second["2.png"]["correct"]) == ("all", 1, True)
    assert (second["0.png"], second["3.png"]) == (first["0.png"], first["3.png"])
    manifest = read_rows(output_directory, "manifest")
    assert manifest.keys() == second.keys()
    assert manifest["2.png"]["objects"] == second["2.png"]["objects"]
    assert read_table(output_directory, "runs")["new"].to_pylist() == [5, 1]


@pytest.mark.integration
def test_with_nothing_new_no_row_is_written_and_no_ray_or_model_loads(score, data, run, output_directory):
    score()
    before = output_directory.list_files("predictions"), output_directory.read_with_etag("report.html")
    script = (
        f"import sys, boxscore; boxscore.score({data.url!r}, run={run.url!r}, out={output_directory.url!r});"
        "print(sorted({'ray', 'torch', 'onnxruntime'} & sys.modules.keys()))"
    )
    environment = os.environ | {"RAY_ADDRESS": "127.0.0.1:0"}
    process = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert process.stdout == "[]\n", process.stderr
    assert "Scoring" not in process.stderr
    assert (
        output_directory.list_files("predictions"),
        output_directory.read_with_etag("report.html"),
    ) == before


def test_the_ranking_is_recomputed_only_when_its_inputs_change(data, run, output_directory):
    def score_and_rank(**settings):
        return boxscore.score(
            data.url, run=run.url, out=output_directory.url, **settings
        ).ranking, output_directory.list_files("summary")

    data.write("0.xml", build_voc_xml(generate_box(0)))
    assert score_and_rank() == score_and_rank()
    assert score_and_rank(rank_by="mean_iou")[0].rank_by == "mean_iou"
    assert score_and_rank()[0].rank_by == "map"
    data.write("0.xml", build_voc_xml(generate_box(0), "blue"))
    assert score_and_rank()[0].summary.filter(pc.field("best"))["accuracy"].to_pylist() == [0]
    for lost in ("report.html", "summary", "verdict"):
        output_directory.remove_key(lost)
        score_and_rank()
        assert output_directory.has_key(lost)


def test_a_dry_run_counts_the_missing_images_and_changes_nothing(score, data, run, output_directory):
    score()
    write_images(data.url, [9])
    before = output_directory.list_files("predictions"), output_directory.list_files("runs")
    plan = boxscore.score(data.url, run=run.url, out=output_directory.url, dry_run=True)
    assert plan.startswith("blocks: 1 of 5 images to score, on this machine's")
    assert (
        output_directory.list_files("predictions"),
        output_directory.list_files("runs"),
    ) == before and output_directory.has_key("_SUCCESS")


def test_changed_labels_and_thresholds_update_rows_without_scoring(score, data, output_directory):
    data.write("dim.png", encode_test_image((10, 10, 50, 50), colour=(153, 0, 0)))
    data.write("dim.xml", build_voc_xml((10, 10, 50, 50)))
    score()
    data.write("dim.xml", build_voc_xml((10, 10, 50, 30), "blue"))
    assert score() == (0, 0, 0)
    assert (
        read_rows(output_directory)["dim.png"]["iou"],
        read_rows(output_directory)["dim.png"]["correct"],
    ) == (0.5, False)
    data.remove_key("0.png")
    assert score(min_score=0.7) == (0, 0, 0)
    assert {row["threshold"] for row in read_rows(output_directory).values()} == {0.7}
    assert (
        read_rows(output_directory)["dim.png"]["count"],
        read_rows(output_directory)["dim.png"]["iou"],
    ) == (0, 0)
    data.remove_key("dim.xml")
    assert score() == (0, 0, 0)
    dim = read_rows(output_directory)["dim.png"]
    assert (dim["count"], dim["split"], dim["objects"], dim["iou"]) == (1, "unlabelled", None, None)


def test_a_corrupt_file_keeps_one_problem_and_is_tried_again_only_when_it_changes(
    score, data, output_directory
):
    data.write("bad.png", encode_test_image(generate_box(9))[:60])
    with pytest.raises(BoxscoreError, match=r"1 of 5 images .* --max-error-rate 0\.05"):
        score()
    assert [row["status"] for row in read_rows(output_directory).values()].count("ok") == 4
    assert not output_directory.has_key("_SUCCESS")
    assert score() == (0, 0, 0)
    assert read_rows(output_directory, "problems", "path")["bad.png"]["kind"] == "unreadable_image"
    assert "bad.png" not in read_rows(output_directory, "manifest")
    data.write("bad.png", encode_test_image(generate_box(9)))
    assert score() == (0, 1, 0)
    assert not read_rows(output_directory, "problems", "path")


def test_a_broken_link_fails_once_and_is_scored_when_its_target_exists(
    score, data, output_directory, tmp_path
):
    os.symlink(tmp_path / "late.png", data.get_uri("link.png"))
    assert score(max_error_rate=1) == (5, 0, 1)
    assert score() == (0, 0, 0)
    (tmp_path / "late.png").write_bytes(encode_test_image(generate_box(9)))
    assert score() == (0, 1, 0)
    assert get_box(read_rows(output_directory)["link.png"]) == generate_box(9)


@pytest.mark.skipif(sys.platform == "darwin", reason="its disks take only UTF-8 names")
def test_a_name_that_is_not_utf8_is_scored_like_any_other(score, data, output_directory):
    data.write(os.fsdecode(b"\xe9t\xe9/caf\xe9.png"), encode_test_image(generate_box(7)))
    data.write(r"typed\xe9.png", encode_test_image(generate_box(8)))
    assert score() == (6, 0, 0)
    assert get_box(read_rows(output_directory)[r"\xe9t\xe9/caf\xe9.png"]) == generate_box(7)
    assert get_box(read_rows(output_directory)[r"typed\xe9.png"]) == generate_box(8)


@pytest.fixture
def storage_faults(monkeypatch, data):
    discover_source = workflow.discover_source

    def discover_faulty_source(*arguments, **options):
        source = discover_source(*arguments, **options)
        data.remove_key("vanishing.png")
        return dataclasses.replace(source, root=FaultInjectingDirectory(data.url))

    monkeypatch.setattr(workflow, "discover_source", discover_faulty_source)
    return monkeypatch


def test_a_transient_failure_is_retried(score, data, output_directory, storage_faults):
    data.write("flaky.png", encode_test_image(generate_box(7)))
    assert score(max_error_rate=1) == (5, 0, 1)
    assert (
        read_rows(output_directory)["flaky.png"]["error"],
        read_rows(output_directory)["flaky.png"]["retry"],
    ) == ("timed out", True)
    storage_faults.undo()
    assert score() == (0, 1, 0)
    assert get_box(read_rows(output_directory)["flaky.png"]) == generate_box(7)


@pytest.mark.integration
def test_an_image_whose_worker_is_killed_is_tried_again(score, data, output_directory, storage_faults):
    data.write("huge.png", encode_test_image(generate_box(7)))
    assert score(max_error_rate=1, include="huge.png") == (1, 0, 1)
    assert read_rows(output_directory, "problems", "path")["huge.png"]["kind"] == "out_of_memory"
    storage_faults.undo()
    assert score() == (4, 1, 0)
    assert get_box(read_rows(output_directory)["huge.png"]) == generate_box(7)
    assert not read_rows(output_directory, "problems", "path")


def test_an_outage_stops_the_run_early(score, data, output_directory, storage_faults):
    write_images(data.url, range(100), prefix="flaky")
    storage_faults.setattr(placement, "MAX_BATCH_IMAGES", 4)
    storage_faults.setattr("boxscore.scoring.outages.MAX_CONSECUTIVE_UNAVAILABLE", 8)
    with pytest.raises(BoxscoreError, match=r"is unavailable: \d+ consecutive reads failed"):
        score()
    assert 8 <= len(read_rows(output_directory)) < 100


def test_an_image_deleted_during_scoring_keeps_its_row(score, data, output_directory, request):
    data.write("vanishing.png", encode_test_image(generate_box(1)))
    score()
    data.write("vanishing.png", encode_test_image(generate_box(2)))
    request.getfixturevalue("storage_faults")
    assert score(max_error_rate=1) == (0, 1, 1)
    assert get_box(read_rows(output_directory)["vanishing.png"]) == generate_box(1)


def test_include_narrows_the_work_and_keeps_keys_relative_to_the_root(score, data, output_directory):
    write_images(data.url, [1], prefix="2027/01/")
    write_images(data.url, [2], prefix="2027/02/")
    score(include="2027/01/**")
    assert list(read_rows(output_directory)) == ["2027/01/1.png"]
    assert score() == (5, 0, 0)


def test_a_models_rows_do_not_depend_on_the_models_beside_it(score, data, tmp_path):
    data.write("large.jpg", encode_test_image((301, 203, 777, 555), size_wh=(1024, 768), format="JPEG"))
    large = build_model_card("large", preprocessing=Resize(512, 512, "letterbox"))
    run = write_run(tmp_path / "run", build_model_card("small"), large)
    outputs = {}
    for models in ("small", "all"):
        score(run=run.url, models=models, out=tmp_path / models)
        outputs[models] = (
            read_table(Directory(tmp_path / models), "predictions")
            .drop_columns(["scored_at", "execution_id"])
            .to_pylist()
        )
    assert all(row in outputs["all"] for row in outputs["small"])
    (large_row,) = (row for row in outputs["all"] if (row["model"], row["image"]) == ("large", "large.jpg"))
    assert get_box(large_row) == pytest.approx((301, 203, 777, 555), abs=3)


def test_a_pinned_model_is_replaced_only_with_overwrite(score, output_directory, tmp_path):
    def list_model_ids():
        return sorted(set(read_table(output_directory, "predictions")["model_id"].to_pylist()))

    run = write_run(tmp_path / "run", build_model_card("a"), build_model_card("b")).url
    score(run=run)
    write_run(run, build_model_card("b"), build_model_card("a"))
    assert score(run=run) == (0, 0, 0)
    assert score(run=run, models="b") == (4, 0, 0)
    assert list_model_ids() == ["id-a", "id-b"]
    for retrained in (build_model_card("a", train_seconds=2.0), build_model_card("a", model_id="id-new")):
        write_run(run, retrained, build_model_card("b"))
        with pytest.raises(InputError, match="new --out, or replace them with --overwrite"):
            score(run=run)
    assert output_directory.has_key("_SUCCESS")
    assert score(run=run, overwrite=True) == (4, 0, 0)
    assert list_model_ids() == ["id-b", "id-new"]


def test_equal_model_names_from_two_runs_are_disambiguated(score, output_directory, tmp_path):
    runs = [write_run(tmp_path / name, build_model_card("a", model_id=name)).url for name in ("old", "new")]
    score(run=runs)
    assert set(read_table(output_directory, "predictions")["model"].to_pylist()) == {"a@old", "a@new"}
    assert score(run=runs[::-1]) == (0, 0, 0)


def test_a_retrained_run_replaces_only_its_pinned_model(score, data, output_directory, tmp_path):
    old, new = (
        write_run(tmp_path / name, build_model_card("a", model_id=name)).url for name in ("old", "new")
    )
    score(run=[old, new])
    write_images(data.url, [7])
    assert score(run=new) == score(run=old) == (1, 0, 0)
    write_run(new, build_model_card("a", model_id="retrained"))
    with pytest.raises(InputError, match=r"a@new \(new\)"):
        score(run=new)
    score(run=new, overwrite=True)
    assert set(read_table(output_directory, "predictions")["model_id"].to_pylist()) == {"old", "retrained"}


@pytest.fixture
def sent_to_gpu(monkeypatch):
    """Record the names of the models that are packed for a GPU, and run them on the CPU."""
    names, pack = [], PackedModel.from_stored

    def pack_and_record(model, on_gpu, compiled):
        names.extend([model.card.name] * on_gpu)
        return pack(model, on_gpu=False)

    monkeypatch.setattr(PackedModel, "from_stored", pack_and_record)
    return names


def test_device_selection_is_independent_of_the_other_models(
    score, output_directory, tmp_path, monkeypatch, sent_to_gpu
):
    monkeypatch.setattr(LocalExecutor, "should_use_gpu", lambda _, cpu_seconds: cpu_seconds > 0.3)
    heavy = build_model_card("heavy", latency_ms=100, preprocessing=Resize(256, 192))
    score(run=write_run(tmp_path / "run", build_model_card("light"), heavy).url, models="all")
    assert sent_to_gpu == ["heavy"]
    matching_rows = read_table(output_directory, "predictions").to_pylist()
    assert len(matching_rows) == 8
    assert all(
        get_box(row) == pytest.approx(generate_box(int(row["image"][0])), abs=0.5) for row in matching_rows
    )


@pytest.mark.parametrize("can_autoscale", [False, True])
def test_a_rerun_uses_the_same_device_unless_the_cluster_autoscales(
    score, data, monkeypatch, sent_to_gpu, can_autoscale
):
    heavy = write_run(f"{data}-run", build_model_card("heavy", latency_ms=100)).url
    monkeypatch.setattr(LocalExecutor, "should_use_gpu", lambda _, cpu_seconds: cpu_seconds > 0.3)
    monkeypatch.setattr(LocalExecutor, "can_autoscale", lambda _: can_autoscale)
    score(run=heavy)
    write_images(data.url, [10])
    score(run=heavy)
    assert sent_to_gpu == ["heavy"] * (1 if can_autoscale else 2)


def test_a_deleted_ranking_table_is_rewritten(score, output_directory):
    score()
    output_directory.remove_key("curves")
    score()
    assert output_directory.has_key("curves")


def test_models_with_different_class_spellings_cannot_share_ground_truth(score, data, tmp_path):
    run = write_run(
        tmp_path / "run", build_model_card("a"), build_model_card("b", classes=["Red", "blue"])
    ).url
    assert score(run=run, models="all") == (4, 0, 0)
    data.write("0.xml", build_voc_xml(generate_box(0)))
    with pytest.raises(InputError, match="'red' and 'Red'"):
        score(run=run, models="all")


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"models": "yolo"}, "best, all, blocks"),
        ({"run": []}, "--run RUN"),
        ({"weights": "blocks=/absent"}, "Remove --weights"),
        ({"run": [], "models": "coco-detr", "weights": "random"}, "Specify a file"),
        ({"run": os.path.dirname(__file__)}, "holds no trained model"),
        ({"data": "/absent"}, "/absent"),
    ],
)
def test_invalid_arguments_name_the_fix_and_write_nothing(score, output_directory, settings, remedy):
    with pytest.raises(InputError, match=remedy):
        score(**settings)
    assert not output_directory.has_key("")


def test_drawings_follow_their_rows_and_are_never_input(score, data, tmp_path):
    def is_outlined(key, box):
        drawing = Image.open(io.BytesIO(data.read(f"drawn/blocks/{key}")))
        return drawing.getpixel((box[2] - 1, box[3] - 1)) == BOX_COLOUR

    score()
    assert score(draw=data.get_uri("drawn")) == (0, 0, 0)
    assert all(is_outlined(f"{index}.png", generate_box(index)) for index in range(4))
    untouched = os.stat(data.get_uri("drawn/blocks/0.png"))
    data.write("1.png", encode_test_image(generate_box(21)))
    data.remove_key("drawn/blocks/2.png")
    assert score(draw=data.get_uri("drawn")) == (0, 1, 0)
    assert is_outlined("1.png", generate_box(21)) and is_outlined("2.png", generate_box(2))
    assert os.stat(data.get_uri("drawn/blocks/0.png")).st_mtime_ns == untouched.st_mtime_ns
    assert score(out=tmp_path / "other") == (4, 0, 0)


def test_drawings_go_from_a_bucket_to_a_bucket(score, bucket):
    data = write_images(f"{bucket}/data", range(40))
    score(data=data.url, draw=f"{bucket}/drawn")
    for index in range(40):
        drawing, (_, _, right, bottom) = (
            Directory(bucket).read(f"drawn/blocks/{index}.png"),
            generate_box(index),
        )
        assert Image.open(io.BytesIO(drawing)).getpixel((right - 1, bottom)) == BOX_COLOUR


def test_drawings_never_replace_images(score, data, output_directory):
    write_images(data.url, [1], prefix="blocks/")
    with pytest.raises(InputError, match="could overwrite the data"):
        score(draw=data.url)
    assert not output_directory.has_key("")


def test_checks_see_this_run_and_fail_it_by_name(score, output_directory):
    checks = {"feed is alive": "SELECT * FROM (FROM runs ORDER BY started_at DESC LIMIT 1) WHERE new = 0"}
    score(checks=checks)
    with pytest.raises(CheckFailedError, match="'feed is alive' failed"):
        score(checks=checks)
    assert read_table(output_directory, "runs")["status"].to_pylist() == ["ok", "failed"]
    with pytest.raises(InputError, match="'typo' cannot run"):
        score(checks={"typo": "SELECT * FROM prediction"})
