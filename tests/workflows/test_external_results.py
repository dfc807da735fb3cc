import json
import re

import numpy as np
import pytest
from PIL import Image

import boxscore
from boxscore.errors import InputError

pytestmark = pytest.mark.integration

CLASSES = ["stoat", "badger", "vole"]
SIZE_WH = np.array([200, 120])
# The file stem, class index and xywh box of each image's object.
OBJECTS = [
    (f"{index + 1:03}", index % 3, np.array([20 + 13 * index, 70 - 5 * index, 24, 30])) for index in range(12)
]


def convert_to_centre(box):
    return np.array([*(box[:2] + box[2:] / 2), *box[2:]])


def convert_to_fractions(box):
    return box / np.tile(SIZE_WH, 2)


def write_image(path, index):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", tuple(SIZE_WH), (index * 20, 0, 0)).save(path)


def write_text_rows(directory, suffix="", convert=lambda box: convert_to_fractions(convert_to_centre(box))):
    directory.mkdir(parents=True)
    for stem, label, box in OBJECTS:
        (directory / f"{stem}.txt").write_text(f"{label} {' '.join(map(str, convert(box)))}{suffix}\n")
    return directory


@pytest.fixture
def yolo(tmp_path):
    for index, (stem, _, _) in enumerate(OBJECTS):
        write_image(tmp_path / f"data/images/val/{stem}.png", index)
    write_text_rows(tmp_path / "data/labels/val")
    (tmp_path / "data/data.yaml").write_text(f"val: images/val\nnames: {CLASSES}")
    return tmp_path / "data"


@pytest.fixture
def coco(tmp_path):
    """A dataset whose image ids descend by file name, and whose category 0 has no box."""
    for index, (stem, _, _) in enumerate(OBJECTS):
        write_image(tmp_path / f"data/{stem}.png", index)
    content = {
        "images": [{"id": 13 - int(stem), "file_name": f"{stem}.png"} for stem, _, _ in OBJECTS],
        "categories": [{"id": index, "name": name} for index, name in enumerate(["mammals", *CLASSES])],
        "annotations": [
            {"id": index, **{key: entry[key] for key in ("image_id", "category_id", "bbox")}}
            for index, entry in enumerate(build_results())
        ],
    }
    (tmp_path / "data/labels.json").write_text(json.dumps(content))
    return tmp_path / "data"


def build_results(image=lambda stem: 13 - int(stem), category=lambda label: label + 1, box=lambda box: box):
    return [
        {"image_id": image(stem), "category_id": category(label), "bbox": box(xywh).tolist(), "score": 0.9}
        for stem, label, xywh in OBJECTS
    ]


def compute_map(data, results, **settings):
    if isinstance(results, list):
        (file := data.parent / "results.json").write_text(json.dumps(results))
        results = file
    ranking = boxscore.evaluate(
        data, predictions={"m": results}, out=data.parent / "out", overwrite=True, **settings
    )
    [value] = [row["map"] for row in ranking.summary.to_pylist() if row["model"] == "m"]
    return round(value, 6)


def read_problems(data):
    rows = boxscore.query(data.parent / "out", "SELECT kind, detail FROM problems").to_pylist()
    return {row["kind"]: row["detail"] for row in rows}


@pytest.mark.parametrize("first_id", [0, 1])
def test_ultralytics_json_is_read_on_a_yolo_dataset(yolo, first_id):
    assert compute_map(yolo, build_results(image=int, category=lambda label: label + first_id)) == 1


def test_class_ids_that_can_start_at_0_or_1_require_a_flag_or_file_names(yolo):
    results = [entry for entry in build_results(image=int) if entry["category_id"] < 3]
    with pytest.raises(InputError, match="m=from_0 or --prediction-classes m=from_1"):
        compute_map(yolo, results)
    assert compute_map(yolo, results, prediction_classes="from_1") == pytest.approx(2 / 3)
    named = [entry | {"file_name": f"{entry['image_id']:03}.png"} for entry in results]
    assert compute_map(yolo, named) == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    ("dataset", "suffix"), [("yolo", " 0.8"), ("yolo", " 0.8 7"), ("yolo", ""), ("coco", " 0.8")]
)
def test_a_directory_of_yolo_text_predictions_is_read(request, tmp_path, dataset, suffix):
    data = request.getfixturevalue(dataset)
    write_text_rows(tmp_path / "predict/labels", suffix)
    assert compute_map(data, tmp_path / "predict") == 1
    assert ("no_scores" in read_problems(data)) == (not suffix)


def test_polygon_predictions_are_read_as_their_enclosing_boxes(yolo, tmp_path):
    def convert_to_polygon(box):
        x, y, width, height = convert_to_fractions(box)
        return [x, y, x + width, y, x + width, y + height, x, y + height]

    assert compute_map(yolo, write_text_rows(tmp_path / "predict", " 0.8", convert_to_polygon)) == 1


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("0 0.5 0.5", "001.txt: line 1"),
        ("0 .5 .5 .1 .1", "4 or 5 numbers"),
        ("0 .9 10 10 40 40", "confidence 40"),
    ],
)
def test_a_text_row_with_another_layout_is_rejected(yolo, tmp_path, row, message):
    (write_text_rows(tmp_path / "predict", " 0.8") / "001.txt").write_text(row)
    with pytest.raises(InputError, match=message):
        compute_map(yolo, tmp_path / "predict")


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"box": convert_to_centre}, {"box_format": "cxcywh"}),
        ({"box": lambda box: box + np.array([0, 0, *box[:2]])}, {"box_format": "xyxy"}),
        ({"box": lambda box: convert_to_fractions(box) * 640}, {"box_units": "640x640"}),
        ({"image": int}, {"image_ids": "stem"}),
        ({"category": int, "box": convert_to_centre}, {"classes": "from_0", "box_format": "cxcywh"}),
    ],
)
def test_results_in_another_convention_are_rejected_with_the_flags_that_read_them(coco, changes, expected):
    results = build_results(**changes)
    with pytest.raises(InputError, match="does not fit the labels") as error:
        compute_map(coco, results)
    suggested, assumed = (
        {name.replace("-", "_"): value for name, value in re.findall(r"--(prediction\S+) m=(\w+)", text)}
        for text in str(error.value).split("otherwise")
    )
    assert suggested == {f"prediction_{name}": value for name, value in expected.items()}
    assert compute_map(coco, results, **suggested) == 1
    assert compute_map(coco, results, **assumed) < 0.1
    assert "unmatched_results" in read_problems(coco)


@pytest.mark.parametrize("changes", [{"box": convert_to_fractions}, {"image": str}])
def test_results_with_only_one_possible_interpretation_need_no_flag(coco, changes):
    assert compute_map(coco, build_results(**changes)) == 1
    assert "unmatched_results" not in read_problems(coco)


def test_classes_in_another_order_are_listed_by_name(yolo):
    results = build_results(image=int, category=lambda label: (label + 2) % 3)
    with pytest.raises(InputError, match="--prediction-classes"):
        compute_map(yolo, results)
    assert compute_map(yolo, results, prediction_classes="m=badger,vole,stoat") == 1


def test_detections_of_unknown_class_ids_are_skipped_and_counted_with_a_flag(coco):
    results = [*build_results(), build_results()[0] | {"category_id": 44, "score": 0.3}]
    with pytest.raises(InputError, match=r"category_id 44.*--prediction-classes"):
        compute_map(coco, results)
    assert compute_map(coco, results, prediction_classes="dataset") == 1
    assert read_problems(coco)["unknown_class"].startswith(
        "1 detections have class ids that the dataset lacks (44)"
    )


def test_results_that_match_nothing_are_evaluated_with_a_warning(coco, capsys):
    assert compute_map(coco, build_results(box=lambda box: np.array([1, 1, 5, 5]))) == 0
    assert "almost none of 12 sampled detections" in capsys.readouterr().err


def test_the_file_name_of_an_excluded_image_does_not_fall_back_to_its_id(coco):
    results = [
        entry | {"file_name": f"{stem}.png", "image_id": 12}
        for entry, (stem, _, _) in zip(build_results(), OBJECTS, strict=True)
    ]
    assert compute_map(coco, results, include="00*") == 1
    assert read_problems(coco)["no_image"].startswith("3 detections")


@pytest.mark.parametrize("value", ["other=xyxy", "corners"])
def test_an_invalid_prediction_flag_is_rejected(coco, value):
    with pytest.raises(InputError, match=r"prediction.box.format"):
        compute_map(coco, [], prediction_box_format=value)
