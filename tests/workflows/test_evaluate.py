import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.oracle import COCO_METRIC_NAMES, as_coco, compute_pycocotools_metrics
from support.results import CLASSES, build_images_table, generate_scene, make_box_record, store_rows

import boxscore
from boxscore.artifacts.tables import read_table
from boxscore.errors import InputError
from boxscore.evaluation import coco_export, coco_results
from boxscore.evaluation.ranking import rank_models
from boxscore.settings.ranking import RankSettings
from boxscore.storage import Directory
from boxscore.workflows.external import reading
from boxscore.workflows.external import rows as external_rows


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def write_coco(directory, seed=0, images=25):
    """Write a COCO dataset whose ids descend by file name, to test the order of equal scores."""
    objects, detections = generate_scene(np.random.default_rng(seed), images)
    annotations, results = as_coco(objects, detections, CLASSES)
    directory.mkdir(parents=True)
    for image in annotations["images"]:
        image |= {"file_name": f"{900 - image['id']}.png", "width": 200, "height": 200}
        Image.new("RGB", (200, 200), (image["id"], seed, 0)).save(directory / image["file_name"])
    for index, annotation in enumerate(annotations["annotations"]):
        annotation["id"] = index
    write_json(directory / "labels.json", annotations)
    return annotations, results


def run_evaluate(data, output_directory, results, **settings):
    file = write_json(output_directory.parent / "results" / f"{output_directory.name}.json", results)
    return boxscore.evaluate(data, predictions=[f"theirs={file}"], out=output_directory, **settings)


def get_coco_metrics(ranking):
    [row] = [
        row
        for row in ranking.summary.to_pylist()
        if (row["model"], row["split"]) == ("theirs", ranking.split)
    ]
    return {name: row[name] for name in COCO_METRIC_NAMES}


def test_evaluate_and_export_agree_with_pycocotools(tmp_path, monkeypatch):
    monkeypatch.setattr(external_rows, "_IMAGES_PER_BATCH", 7)
    monkeypatch.setattr(reading, "_BLOCK_BYTES", 1000)
    for module in (coco_results, coco_export):
        monkeypatch.setattr(module, "_ENTRIES_PER_BATCH", 50)
    annotations, results = write_coco(tmp_path / "data")
    # Exceed COCO's limit of 100 detections per image and class, with the highest score.
    results += [results[0] | {"bbox": [190, 190, 5, 5], "score": 0.95}] * 105
    expected = pytest.approx(compute_pycocotools_metrics(annotations, results), abs=1e-9)
    ranking = run_evaluate(tmp_path / "data", tmp_path / "scores", results)
    assert (ranking.split, get_coco_metrics(ranking)) == ("all", expected)
    assert (tmp_path / "scores/report.html").exists() and (tmp_path / "scores/_SUCCESS").exists()

    files = boxscore.export(tmp_path / "scores", format="coco", out=tmp_path / "export").files
    ground_truth, exported = (json.loads(Path(file).read_text()) for file in files)
    assert compute_pycocotools_metrics(ground_truth, exported) == expected
    assert get_coco_metrics(run_evaluate(tmp_path / "data", tmp_path / "again", exported)) == expected
    by_ids = [{key: entry[key] for key in ("image_id", "category_id", "bbox", "score")} for entry in exported]
    assert (
        get_coco_metrics(run_evaluate(tmp_path / "data", tmp_path / "ids", by_ids, annotations=files[0]))
        == expected
    )


@pytest.mark.integration
@pytest.mark.parametrize("name", ["coco", "bccd"])
def test_metrics_on_real_labels_equal_pycocotools(real_data, tmp_path, name):
    """The reference ground truth is COCO's annotation file, or for VOC the `val` split of the export."""
    if name == "coco":
        [file] = (real_data / name).rglob("*.json")
    else:
        run_evaluate(real_data / name, tmp_path / "empty", [])
        file = boxscore.export(tmp_path / "empty", out=tmp_path / "export").files[0]
    annotations, rng = json.loads(Path(file).read_text()), np.random.default_rng(0)
    annotations["images"] = [image for image in annotations["images"] if image.get("split", "val") == "val"]
    names = {image["id"]: image["file_name"] for image in annotations["images"]}
    classes = {category["id"]: category["name"] for category in annotations["categories"]}
    annotations["annotations"] = [item for item in annotations["annotations"] if item["image_id"] in names]
    results = [
        {
            "image_id": item["image_id"],
            "category_id": item["category_id"] if rng.random() < 0.8 else int(rng.choice([*classes])),
            "bbox": (item["bbox"] + rng.normal(0, 0.08, 4) * np.tile(item["bbox"][2:], 2)).tolist(),
            "score": round(rng.random(), 2),
        }
        for item in annotations["annotations"] * 3
    ]
    if name == "bccd":
        for entry in results:
            entry |= {"file_name": names[entry["image_id"]], "category_name": classes[entry["category_id"]]}
    ranking = run_evaluate(real_data / name, tmp_path / "scores", results)
    assert get_coco_metrics(ranking) == pytest.approx(
        compute_pycocotools_metrics(annotations, results), abs=1e-6
    )


def test_a_stored_model_is_replaced_only_with_overwrite(tmp_path):
    data, output_directory = tmp_path / "data", tmp_path / "scores"
    _, results = write_coco(data)
    run_evaluate(data, output_directory, results)
    before = read_table(Directory(output_directory), "predictions")
    run_evaluate(data, output_directory, results)
    assert read_table(Directory(output_directory), "predictions").equals(before)
    with pytest.raises(InputError, match=r"under the name theirs.*--overwrite"):
        run_evaluate(data, output_directory, results[1:])
    run_evaluate(data, output_directory, results[1:], overwrite=True)
    ranking = boxscore.evaluate(
        data, predictions={"none": write_json(tmp_path / "none.json", [])}, out=output_directory
    )
    assert sorted(ranking.summary["model"].to_pylist()) == ["constant", "none", "theirs"]
    assert len(read_table(Directory(output_directory), "predictions")) == 50


def test_a_rerun_rewrites_only_batches_with_changed_images(tmp_path, monkeypatch):
    monkeypatch.setattr(external_rows, "_IMAGES_PER_BATCH", 7)
    data, output_directory = tmp_path / "data", tmp_path / "scores"
    _, results = write_coco(data)
    min_score = [0.5, "cat=0.3"]  # fitted thresholds would change with the images, and so would every row
    run_evaluate(data, output_directory, results, min_score=min_score)
    before = read_table(Directory(output_directory), "predictions").sort_by("image")
    Directory(output_directory).write(
        "manifest/000001.parquet", Directory(output_directory).read("manifest/000000.parquet")
    )
    (data / "900.png").unlink()
    Image.new("RGB", (200, 200), "white").save(data / "899.png")
    run_evaluate(data, output_directory, results, min_score=min_score)
    after = read_table(Directory(output_directory), "predictions").sort_by("image")
    assert len(after) == len(read_table(Directory(output_directory), "manifest")) == 24
    assert after[:21].equals(before[:21]) and after["version"][-1] != before["version"][-2]
    latest = boxscore.query(
        output_directory, "SELECT new, changed FROM runs ORDER BY started_at DESC"
    ).to_pylist()[0]
    assert latest == {"new": 0, "changed": 3}


@pytest.mark.parametrize("category", ["/m/01yrx", "Cat"])
def test_results_may_give_open_images_classes_by_id_or_by_name(tmp_path, category):
    (data := tmp_path / "data").mkdir()
    Image.new("RGB", (100, 100)).save(data / "a.jpg")
    rows = "ImageID,LabelName,XMin,XMax,YMin,YMax\na,/m/01yrx,0.1,0.5,0.1,0.5\na,/m/0bt9lr,0.6,0.9,0.6,0.9"
    (data / "boxes.csv").write_text(rows)
    (data / "classes.csv").write_text("/m/01yrx,Cat\n/m/0bt9lr,Dog")
    detection = {"image_id": "a", "category_id": category, "bbox": [10, 10, 40, 40], "score": 0.9}
    assert get_coco_metrics(run_evaluate(data, tmp_path / "scores", [detection]))["map"] == pytest.approx(0.5)


def test_an_unreadable_image_counts_as_a_miss_and_export_reports_its_omission(tmp_path):
    _, results = write_coco(tmp_path / "data")
    (tmp_path / "data/900.png").write_bytes(b"no image")
    for row in run_evaluate(tmp_path / "data", tmp_path / "scores", results).summary.to_pylist():
        assert (row["images"], row["errors"]) == (25, 1)
    exported = boxscore.export(tmp_path / "scores", out=tmp_path / "export")
    assert len(json.loads(Path(exported.files[0]).read_text())["images"]) == 24
    assert "1 labelled images could not be decoded and are not exported" in str(exported)


def test_ids_that_repeat_between_splits_require_annotations(tmp_path):
    write_coco(tmp_path / "data/train", seed=1)
    annotations, results = write_coco(tmp_path / "data/valid")
    with pytest.raises(InputError, match=r"matches train/\d+.png and valid/.*--annotations"):
        run_evaluate(tmp_path / "data", tmp_path / "scores", results)
    ranking = run_evaluate(
        tmp_path / "data", tmp_path / "scores", results, annotations=tmp_path / "data/valid/labels.json"
    )
    assert get_coco_metrics(ranking) == pytest.approx(compute_pycocotools_metrics(annotations, results))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_id": 999}, "refers to image 999"),
        ({"category_id": 80}, "refers to category_id 80"),
        ({"bbox": [1, 2]}, "is not a valid COCO results file: in entry 2,"),
    ],
)
def test_invalid_results_are_rejected_before_anything_is_written(tmp_path, change, message):
    _, results = write_coco(tmp_path / "data", images=4)
    with pytest.raises(InputError, match=re.escape(f"scores.json {message}")):
        run_evaluate(tmp_path / "data", tmp_path / "scores", [results[0], results[0] | change])
    assert not (tmp_path / "scores/predictions").exists()


def test_export_separates_unlabelled_images_and_overwrites_no_user_file(tmp_path):
    _, results = write_coco(tmp_path / "data", images=4)
    Image.new("RGB", (20, 20)).save(tmp_path / "data/new.png")
    run_evaluate(tmp_path / "data", tmp_path / "scores", [*results, results[0] | {"file_name": "new.png"}])
    assert len(boxscore.export(tmp_path / "scores", out=tmp_path / "export").files) == 4
    [entry] = json.loads((tmp_path / "export/unlabelled/results/theirs.json").read_text())
    assert (entry["file_name"], entry["bbox"]) == ("new.png", results[0]["bbox"])
    assert "new.png" not in (tmp_path / "export/annotations.json").read_text()
    with pytest.raises(InputError, match="would be lost"):
        boxscore.export(tmp_path / "scores", out=write_json(tmp_path / "mine/annotations.json", {}).parent)


def test_images_without_any_box_are_exported(tmp_path):
    store_rows(Directory(tmp_path), build_images_table([[]]), model=[[]])
    ground_truth, results = (
        json.loads(Path(file).read_text()) for file in boxscore.export(tmp_path, out=tmp_path).files
    )
    assert (
        len(ground_truth["images"]),
        ground_truth["categories"],
        ground_truth["annotations"],
        results,
    ) == (1, [], [], [])


def test_a_class_rule_may_name_a_class_that_only_the_results_have(tmp_path):
    annotations, results = write_coco(tmp_path / "data")
    names = {category["id"]: category["name"] for category in annotations["categories"]}
    renamed_results = [entry | {"category_name": f"their {names[entry['category_id']]}"} for entry in results]
    renames = {f"their {name}": name for name in {names[entry["category_id"]] for entry in results}}
    ranking = run_evaluate(tmp_path / "data", tmp_path / "scores", renamed_results, rename_classes=renames)
    assert get_coco_metrics(ranking) == pytest.approx(
        compute_pycocotools_metrics(annotations, results), abs=1e-9
    )


@pytest.mark.parametrize(("splits", "expected"), [(["test"], 0.5), (["train", "test"], 0.23)])
def test_the_threshold_is_never_fitted_on_test(tmp_path, splits, expected):
    results = []
    for index, split in enumerate(splits):
        box = {"image_id": index, "category_id": 0, "bbox": [10, 10, 40, 40]}
        annotations = {
            "images": [{"id": index, "file_name": f"{split}.png", "width": 99, "height": 99}],
            "categories": [{"id": 0, "name": "cat"}],
            "annotations": [box | {"id": 1}],
        }
        write_json(tmp_path / "data" / split / "labels.json", annotations)
        Image.new("RGB", (99, 99), (index, 0, 0)).save(tmp_path / "data" / split / f"{split}.png")
        # Fitting on the test image would lower the threshold below its detection's score.
        results.append(box | {"score": 0.1 if split == "test" else 0.9})
    run_evaluate(tmp_path / "data", tmp_path / "scores", results)
    rows = read_table(Directory(tmp_path / "scores"), "predictions")
    assert set(rows["threshold"].to_pylist()) == {expected}


def test_a_row_with_truncated_detections_is_ranked_and_exported_as_a_success(tmp_path):
    cat, scores = make_box_record("cat", 0, 0, 50, 50), Directory(tmp_path / "scores")
    images = build_images_table([[cat]], status="ok", error="count is a lower bound")
    store_rows(scores, images, model=[[cat | {"score": 0.9}]])
    summary = rank_models(scores, RankSettings(), []).summary.to_pylist()
    assert [(row["errors"], row["recall"]) for row in summary if row["model"] == "model"] == [(0, 1)]
    exported = boxscore.export(scores.url, out=tmp_path / "export")
    assert (len(json.loads(Path(exported.files[1]).read_text())), exported.notes) == (1, [])


def test_min_score_overrides_the_threshold_of_one_class(tmp_path):
    _, results = write_coco(tmp_path / "data")
    query = "SELECT label, min(score) AS score FROM detections GROUP BY label"
    run_evaluate(tmp_path / "data", tmp_path / "out", results, min_score=[0.3, "dog=0.8"])
    lowest = {row["label"]: row["score"] for row in boxscore.query(tmp_path / "out", query).to_pylist()}
    assert (lowest["cat"], lowest["dog"]) == (0.3, 0.8)
    with pytest.raises(InputError, match="--min-score names the class 'dgo'"):
        run_evaluate(tmp_path / "data", tmp_path / "out", results, min_score="dgo=0.8")


@pytest.mark.parametrize("block_size", [7, 100])
def test_results_are_read_in_blocks_whatever_their_strings_contain(block_size):
    def read_blocks(data):
        blocks = [data[start : start + block_size] for start in range(0, len(data), block_size)]
        return coco_results.read_results(blocks, "r.json")

    entry = {"category_id": 1, "bbox": [0, 0, 1, 1], "file_name": '}, {"', "keypoints": [{}, {}]}
    data = json.dumps([entry | {"image_id": index, "score": index} for index in range(50)]).encode()
    assert read_blocks(data).entries.read_all().score.tolist() == [*range(50)]
    position = data.index(b'"score": 40')
    with pytest.raises(InputError, match=rf"\(byte {position}\)"):
        read_blocks(data.replace(b'"score": 40', b"?"))
