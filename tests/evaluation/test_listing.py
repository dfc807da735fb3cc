"""The ranking, the export and the report cover the labelled images of the current listing."""

import json
from pathlib import Path

import pytest
from support.blocks import build_model_card, build_voc_xml, generate_box, write_images, write_run
from support.oracle import COCO_METRIC_NAMES, compute_pycocotools_metrics

import boxscore

CORRECT, MISLABELLED = range(40), range(40, 60)


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    """60 labelled images, of which the 20 in `gold/bad/` have the wrong class."""
    monkeypatch.chdir(tmp_path)
    for prefix, indices, label in (("good/", CORRECT, "red"), ("bad/", MISLABELLED, "blue")):
        data = write_images("gold", indices, prefix)
        for index in indices:
            data.write(f"{prefix}{index}.xml", build_voc_xml(generate_box(index), label))
    write_run("run")


def run_score(**settings):
    return boxscore.score("gold", **{"run": "run", "out": "scores"} | settings).ranking


def run_evaluate(**settings):
    boxes = {index: generate_box(index) for index in CORRECT}
    results = [
        {"image_id": index, "category_id": "red", "bbox": [x0, y0, x1 - x0, y1 - y0], "score": 0.9}
        for index, (x0, y0, x1, y1) in boxes.items()
    ]
    Path("r.json").write_text(json.dumps(results))
    return boxscore.evaluate("gold", predictions="x=r.json", out="scores", **settings)


def get_metrics(ranking, *columns):
    rows = [
        row for row in ranking.summary.to_pylist() if row["split"] == "all" and row["model"] != "constant"
    ]
    return {row["model"]: tuple(row[column] for column in columns) for row in rows}


def count_rows(table):
    return len(boxscore.query("scores", f"SELECT image FROM {table}"))


def delete_mislabelled_images():
    for path in Path("gold/bad").iterdir():
        path.unlink()


def assert_export_matches(ranking, image_count):
    boxscore.export("scores", out="coco")
    annotations, results = (
        json.loads(Path("coco", name).read_text()) for name in ("annotations.json", "results/blocks.json")
    )
    assert len(annotations["images"]) == image_count
    expected = dict(zip(COCO_METRIC_NAMES, get_metrics(ranking, *COCO_METRIC_NAMES)["blocks"], strict=True))
    assert compute_pycocotools_metrics(annotations, results) == pytest.approx(expected)


def test_deleted_images_keep_their_rows_and_leave_the_ranking():
    assert get_metrics(run_score(), "images")["blocks"] == (60,)
    delete_mislabelled_images()
    ranking = run_score()
    assert get_metrics(ranking, "images", "map") == {"blocks": (40, 1)}
    assert "20 labelled images of earlier runs are not ranked" in str(ranking)
    assert (count_rows("predictions"), count_rows("ranked")) == (60, 40)
    assert_export_matches(ranking, 40)
    report = Path(boxscore.report("scores")).read_text()
    assert "good/" in report and "bad/" not in report
    assert "<td>40</td><td>0</td><td>40</td>" in report  # the dataset's images, backgrounds and objects
    assert get_metrics(run_evaluate(), "images", "map") == {"blocks": (40, 1), "x": (40, 1)}
    assert count_rows("manifest") == 60


def test_moved_images_are_ranked_once():
    run_score()
    Path("gold/good").rename("gold/moved")
    assert get_metrics(run_score(), "images") == {"blocks": (60,)}
    assert count_rows("predictions") == 100


def test_include_selects_the_ranked_images():
    unfiltered = get_metrics(run_score(), "images", "map")
    assert get_metrics(run_score(include="good/*"), "images", "map") == {"blocks": (40, 1)}
    assert get_metrics(run_score(), "images", "map") == unfiltered


def test_no_image_is_ranked_after_the_last_labelled_one_is_deleted():
    run_score(include="bad/*")
    delete_mislabelled_images()
    assert run_score(format="images").split is None
    assert (count_rows("predictions"), count_rows("ranked")) == (60, 0)


@pytest.mark.parametrize(
    "card_fields",
    [
        {},
        {"classes": ["Red", "Blue"]},
        {"classes": ["a", "blue"], "class_rules": {"rename_classes": {"red": "a"}}},
    ],
    ids=["same classes", "other spelling", "renamed class"],
)
def test_evaluate_after_score_ranks_all_models(card_fields):
    for name in "ab":
        write_run(f"run_{name}", build_model_card(name, **card_fields))
    scored = get_metrics(run_score(run=["run_a", "run_b"]), "images", "map")
    assert get_metrics(run_evaluate(), "images")["x"] == (60,)
    delete_mislabelled_images()
    assert scored["a"][0] == 60
    expected = dict.fromkeys("abx", (40, 1))
    assert get_metrics(run_evaluate(), "images", "map") == expected
    assert get_metrics(run_score(run=["run_a", "run_b"]), "images", "map") == expected


def test_pycocotools_ignores_the_exported_difficult_boxes():
    delete_mislabelled_images()
    # Found, missed, and around a false positive, which an `iscrowd` region would excuse.
    for index, box in {0: generate_box(0), 1: (120, 90, 128, 96), 2: (0, 0, 128, 96)}.items():
        Path(f"gold/good/{index}.xml").write_bytes(
            build_voc_xml(box).replace(b"<name>", b"<difficult>1</difficult><name>")
        )
    ranking = run_score()
    assert get_metrics(ranking, "objects", "precision") == {"blocks": (37, pytest.approx(37 / 39))}
    assert_export_matches(ranking, 40)
