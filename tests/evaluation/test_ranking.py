from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from support.blocks import build_model_card, write_run
from support.results import (
    build_images_table,
    build_model_rows,
    generate_scene,
    generate_single_object_scene,
    make_box_record,
    store_rows,
)

from boxscore.artifacts.schemas import MISTAKES, RANKING_TABLES
from boxscore.artifacts.sql import run_query
from boxscore.artifacts.tables import read_table, to_parquet, write_table
from boxscore.core.thresholds import Thresholds
from boxscore.errors import InputError
from boxscore.evaluation import matcher, scratch, stored
from boxscore.evaluation.ranking import rank_models, select_best_model
from boxscore.settings.ranking import RankSettings
from boxscore.storage import Directory


@pytest.fixture
def output_directory(tmp_path):
    return Directory(tmp_path / "out")


def read_rows(output_directory, name, **expected):
    return [row for row in read_table(output_directory, name).to_pylist() if expected.items() <= row.items()]


def build_execution_models(**latencies):
    return [
        {"model_id": f"id-{name}", "latency_ms": ms, "images_per_second": 1000 / ms}
        for name, ms in latencies.items()
    ]


def store_two_models(output_directory):
    objects, predict = generate_single_object_scene(np.random.default_rng(0), 300)
    splits = ["train"] * 100 + ["val"] * 100 + ["test"] * 100
    store_rows(output_directory, build_images_table(objects, split=splits), big=predict(2), small=predict(6))


def test_the_better_model_ranks_first_and_its_margin_is_reported_on_test(output_directory):
    store_two_models(output_directory)
    ranking = rank_models(
        output_directory, RankSettings(rank_by="mean_iou"), build_execution_models(big=60, small=10)
    )
    assert [row["model"] for row in read_rows(output_directory, "summary", split="val")] == [
        "big",
        "small",
        "constant",
    ]
    assert len(ranking.summary) == 9
    [margin] = read_rows(output_directory, "comparisons", model="small", split="test", metric="mean_iou")
    assert ranking.verdict == (
        "On 100 test images, big leads small by {margin:.3f} mean IoU ({margin_low:.3f} to {margin_high:.3f})"
        " and is 6x slower.".format(**margin)
    )
    assert ranking.best == select_best_model(output_directory) == "big"
    assert "constant" in str(ranking) and ranking.verdict in str(ranking)


def test_summary_equals_sql_over_the_rows(output_directory):
    objects, detections = generate_scene(np.random.default_rng(1), 80)
    store_rows(output_directory, build_images_table(objects), model=detections)
    summary = rank_models(output_directory, RankSettings(), []).summary.to_pylist()
    [expected] = run_query(
        output_directory,
        """SELECT count(*) AS images, avg(iou) AS mean_iou, avg(correct::int) AS accuracy,
                  avg((iou >= 0.5)::int) AS iou50, avg((iou >= 0.75)::int) AS iou75,
                  count(*) FILTER (iou IS NULL AND count > 0) AS false_alarms FROM predictions""",
    ).to_pylist()
    [row] = [row for row in summary if row["model"] == "model"]
    assert {name: row[name] for name in expected} == pytest.approx(expected)


def test_the_latency_limit_selects_best_and_is_stored(output_directory):
    store_two_models(output_directory)
    ranking = rank_models(
        output_directory, RankSettings(max_latency_ms=20), build_execution_models(big=60, small=10)
    )
    assert ranking.verdict.endswith("Within 20 ms, the best is small.")
    assert (select_best_model(output_directory), select_best_model(output_directory, 100)) == ("small", "big")
    with pytest.raises(InputError, match=r"the fastest, small, takes 10\.0 ms"):
        select_best_model(output_directory, 5)


def test_the_order_of_rows_and_files_changes_nothing(tmp_path):
    objects, detections = generate_scene(np.random.default_rng(2), 60)
    rows = build_model_rows(build_images_table(objects), detections)
    ordered, shuffled = Directory(tmp_path / "tidy"), Directory(tmp_path / "shuffled")
    write_table(ordered, "predictions/id-model", rows)
    for part, index in enumerate(np.split(np.random.default_rng(0).permutation(60), 3)):
        shuffled.write(f"predictions/id-model/{part:06}.parquet", to_parquet(rows.take(index)))
    assert rank_models(ordered, RankSettings(), []) == rank_models(shuffled, RankSettings(), [])


def test_verdict_reports_ties_too_few_images_and_baseline_level_models(output_directory):
    objects, predict = generate_single_object_scene(np.random.default_rng(0), 20)
    false_positives = [[make_box_record("cat", 0, 0, 5, 5, score=0.9)]] * 20
    store_rows(output_directory, build_images_table(objects), one=false_positives, two=false_positives)
    verdict = rank_models(output_directory, RankSettings(), []).verdict
    assert "only 20 val images, too few for a reliable ranking" in verdict
    assert "No model is significantly better than the constant baseline" in verdict
    assert "one and two do not differ significantly" in verdict
    store_rows(output_directory, build_images_table(objects), two=predict(1))
    assert "constant" not in rank_models(output_directory, RankSettings(), []).verdict


def test_constant_is_fitted_on_train_in_fractions_of_the_image(output_directory):
    train = [[make_box_record("dog", 0, 0, 100, 100)]] * 3 + [[make_box_record("cat", 100, 100, 200, 200)]]
    val = [[make_box_record("dog", 0, 0, 200, 50)]] + [[make_box_record("cat", 0, 0, 50, 100)]] * 3
    sizes = {"width": [200] * 4 + [400] + [200] * 3, "height": [200] * 4 + [100] + [200] * 3}
    store_rows(
        output_directory,
        build_images_table(train + val, split=["train"] * 4 + ["val"] * 4, **sizes),
        model=[[]] * 8,
    )
    rank_models(output_directory, RankSettings(), [])
    [row] = read_rows(output_directory, "summary", model="constant", split="val")
    assert (row["mean_iou"], row["accuracy"]) == pytest.approx(((1 + 3 * 0.5) / 4, 0.25))


def test_a_failed_image_is_a_miss_for_every_model(output_directory):
    cat = make_box_record("cat", 0, 0, 50, 50)
    objects, true_positive = [[cat], [cat], [cat], None], [cat | {"score": 0.9}]
    store_rows(
        output_directory,
        build_images_table(objects, status=["ok", "ok", "ok", "error"]),
        complete=[true_positive, true_positive, true_positive, []],
    )
    store_rows(
        output_directory,
        build_images_table(objects, status=["ok", "ok", "error", "error"]),
        failing=[true_positive, true_positive, [], []],
    )
    for row in rank_models(output_directory, RankSettings(), []).summary.to_pylist():
        assert (row["images"], row["errors"]) == (4, 2)
        assert (row["mean_iou"], row["accuracy"], row["recall"]) == (0.5, 0.5, 0.5)
        assert row["map"] == pytest.approx(51 / 101)


def test_error_types_and_confusion_matrix(output_directory):
    objects = [[make_box_record("cat", 0, 0, 100, 100)]] * 4 + [[]]
    detections = [
        [make_box_record("cat", 0, 0, 100, 100, score=0.9), make_box_record("cat", 0, 0, 100, 90, score=0.8)],
        [make_box_record("dog", 0, 0, 100, 100, score=0.9)],
        [make_box_record("cat", 0, 0, 100, 30, score=0.9)],
        [make_box_record("cat", 0, 0, 100, 100, score=0.1)],
        [make_box_record("dog", 0, 0, 10, 10, score=0.9)],
    ]
    store_rows(output_directory, build_images_table(objects), model=detections)
    rank_models(output_directory, RankSettings(), [])
    ones = dict.fromkeys(
        ["wrong_class", "poor_box", "duplicate", "background", "not_found", "false_alarms"], 1
    )
    assert read_rows(
        output_directory, "summary", model="model", precision=1 / 5, recall=1 / 4, f1=2 / 9, **ones
    )
    cells = {
        (row["true_label"], row["label"]): row["count"]
        for row in read_rows(output_directory, "confusion", model="model")
    }
    assert cells == {
        ("cat", "cat"): 1,
        ("cat", "dog"): 1,
        ("cat", None): 2,
        (None, "cat"): 2,
        (None, "dog"): 1,
    }
    assert read_rows(
        output_directory, "classes", model="model", label="cat", objects=4, precision=1 / 3, recall=1 / 4
    )
    assert read_rows(
        output_directory, "classes", model="model", label="dog", objects=0, precision=0, map=None
    )
    assert read_rows(output_directory, "sizes", model="model", size="large", objects=4, recall=1 / 4)


def test_runs_are_compared_on_the_images_that_neither_trained_on(output_directory, tmp_path):
    objects, predict = generate_single_object_scene(np.random.default_rng(0), 100)
    images = build_images_table(objects, split="all")
    store_rows(output_directory, images, old=predict(5), new=predict(2))
    execution_models = []
    for name, rows in {"old": images[:30], "new": images[20:60]}.items():
        manifest = rows.select(["image", "content_hash"]).append_column("split", [["train"] * len(rows)])
        write_table(write_run(tmp_path / name, build_model_card(name)), "manifest", manifest)
        execution_models.append({"model_id": f"id-{name}", "run": str(tmp_path / name)})
    ranking = rank_models(output_directory, RankSettings(), execution_models)
    assert {(row["split"], row["images"]) for row in ranking.summary.to_pylist()} == {
        ("all", 40),
        ("train", 60),
    }
    assert ranking.verdict.startswith("On 40 labelled images, new leads old")
    assert "60 images count as train" in str(ranking)

    store_rows(output_directory, images[:50], old=predict(5)[:50], new=predict(2)[:50])
    assert (
        "Only training images are labelled"
        in rank_models(output_directory, RankSettings(), execution_models).verdict
    )
    Directory(tmp_path / "old").remove_key("manifest")
    ranking = rank_models(output_directory, RankSettings(), execution_models)
    assert "training images of model_id=id-old are unknown" in str(ranking)
    assert {(row["split"], row["images"]) for row in ranking.summary.to_pylist()} == {("train", 50)}


def test_images_that_only_some_models_scored_are_excluded_with_a_note(output_directory):
    objects, predict = generate_single_object_scene(np.random.default_rng(0), 50)
    store_rows(output_directory, build_images_table(objects), early=predict(2))
    store_rows(output_directory, build_images_table(objects)[10:], late=predict(2)[10:])
    ranking = rank_models(output_directory, RankSettings(), [])
    assert set(ranking.summary["images"].to_pylist()) == {40}
    assert "10 labelled images are not ranked" in str(ranking)


@pytest.mark.parametrize(("objects", "split"), [(None, "unlabelled"), ([], "all")])
def test_without_objects_there_is_no_ranking(output_directory, objects, split):
    assert rank_models(output_directory, RankSettings(), []).best is None
    store_rows(
        output_directory,
        build_images_table([objects] * 3, split=split),
        model=[[make_box_record("cat", 0, 0, 9, 9, score=0.9)]] * 3,
    )
    ranking = rank_models(output_directory, RankSettings(), [])
    assert ranking.best is None and "no ranking" in str(ranking)
    assert read_rows(output_directory, "summary", model="model", split=split, images=3, rank=None)
    for name, schema in RANKING_TABLES.items():
        assert read_table(output_directory, name).schema == schema


def test_corrupted_labels_are_the_top_suspects(output_directory):
    objects, predict = generate_single_object_scene(np.random.default_rng(0), 200)
    one, two = predict(2), predict(3)
    objects[3] = [objects[3][0] | {"label": "fox"}]
    objects[5] = [objects[5][0] | {"xmin": objects[5][0]["xmin"] + 40}]
    objects[7] = []
    objects[9] = [*objects[9], make_box_record("cat", 195, 195, 200, 200)]
    store_rows(output_directory, build_images_table(objects), one=one, two=two)
    rank_models(output_directory, RankSettings(), [])
    assert {row["image"]: row["reason"] for row in read_rows(output_directory, "suspects")[:4]} == {
        "00003.jpg": "other class",
        "00005.jpg": "other box",
        "00007.jpg": "missing label",
        "00009.jpg": "nothing there",
    }


def test_the_title_mentions_intervals_only_if_the_table_has_them(output_directory):
    store_two_models(output_directory)
    ranking = rank_models(output_directory, RankSettings(), [])
    assert "on val, with 95% intervals:" in str(ranking)
    rows = [
        {name: None if name.endswith(("_low", "_high")) else value for name, value in row.items()}
        for row in ranking.summary.to_pylist()
    ]
    assert "on val:" in str(replace(ranking, summary=pa.Table.from_pylist(rows)))


def test_exact_copies_of_an_earlier_split_are_not_ranked(output_directory):
    splits = ["train", "val", "val", "test", "test", "test"]
    images = build_images_table([[]] * 6, image=[*"123456"], content_hash=[*"aababc"], split=splits)
    store_rows(output_directory, images, model=[[]] * 6)
    ranking = rank_models(output_directory, RankSettings(), [])
    assert read_table(output_directory, "ranked")["image"].to_pylist() == ["1", "3", "6"]
    assert ranking.notes == ["3 images are not ranked, because an earlier split has an exact copy."]


def test_the_tables_do_not_depend_on_the_chunk_sizes(output_directory, monkeypatch):
    objects, detections = generate_scene(np.random.default_rng(3), 40)
    store_rows(output_directory, build_images_table(objects, split=["train", "val"] * 20), model=detections)

    def rank_and_read_tables():
        rank_models(output_directory, RankSettings(), [])
        names = ("summary", "classes", "sizes", "confusion", "curves", "suspects", "ranked")
        return [row for name in names for row in read_rows(output_directory, name)]

    expected = rank_and_read_tables()
    monkeypatch.setattr(scratch, "ROWS_PER_CHUNK", 16)
    monkeypatch.setattr(matcher, "_IMAGES_PER_BLOCK", 11)
    monkeypatch.setattr(stored, "_ROWS_PER_BATCH", 7)
    for row, expected_row in zip(rank_and_read_tables(), expected, strict=True):
        if "map_low" in row:  # its bias correction interpolates within a chunk
            assert row.pop("map_low") == pytest.approx(expected_row.pop("map_low"), abs=0.02)
        assert row == pytest.approx(expected_row)


@pytest.mark.parametrize("thresholds", [Thresholds(0.5), Thresholds(0.5, {"cat": 0.2, "owl": 0.8})])
def test_outcomes_error_counts_and_the_confusion_matrix_agree(output_directory, thresholds):
    objects, detections = generate_scene(np.random.default_rng(4), 80)
    rows = build_model_rows(build_images_table(objects), detections, threshold=thresholds)
    write_table(output_directory, "predictions/id-model", rows)
    rank_models(output_directory, RankSettings(), [])
    [summary] = read_rows(output_directory, "summary", model="model")
    classes = read_rows(output_directory, "classes", model="model")

    counts = ", ".join(f"count(*) FILTER (outcome = '{name}') AS {name}" for name in MISTAKES[:4])
    totals = run_query(
        output_directory,
        f"""SELECT label, avg((outcome = 'true_positive')::int) AS precision, {counts}
            FROM detections GROUP BY ROLLUP (label) ORDER BY label NULLS FIRST""",
    ).to_pylist()
    for row, expected in zip([summary | {"label": None}, *classes], totals, strict=True):
        assert {name: row[name] for name in expected} == pytest.approx(expected)
    assert all(summary[name] > 0 for name in (*MISTAKES, "nearly_found"))
    assert sum(rows["count"].to_pylist()) == sum(
        item["score"] >= thresholds.get_threshold(item["label"]) for items in detections for item in items
    )

    [sums] = run_query(
        output_directory,
        """SELECT sum(count) FILTER (label <> true_label) AS off_diagonal,
                  sum(count) FILTER (true_label IS NULL) AS unmatched,
                  sum(count) FILTER (label IS NULL) AS missed
           FROM confusion WHERE model = 'model'""",
    ).to_pylist()
    assert sums == {
        "off_diagonal": summary["wrong_class"],
        "unmatched": summary["poor_box"] + summary["duplicate"] + summary["background"],
        "missed": summary["not_found"] + summary["nearly_found"],
    }


def test_the_metrics_of_the_classes_add_up_to_the_summary(output_directory):
    objects, detections = generate_scene(np.random.default_rng(5), 60)
    store_rows(output_directory, build_images_table(objects), model=detections)
    rank_models(output_directory, RankSettings(), [])
    [summary] = read_rows(output_directory, "summary", model="model")
    [totals] = run_query(
        output_directory,
        """SELECT avg(map75) AS map75, avg(mar10) AS mar10, sum(not_found)::int AS not_found,
                  weighted_avg(mean_iou, images) AS mean_iou, weighted_avg(accuracy, images) AS accuracy,
                  (SELECT avg(list_avg(precision50)) FROM class_curves WHERE model = 'model') AS map50,
                  (SELECT avg(map) FROM class_sizes WHERE model = 'model' AND size = 'medium') AS map_medium
           FROM classes WHERE model = 'model'""",
    ).to_pylist()
    assert totals == pytest.approx({name: summary[name] for name in totals})
