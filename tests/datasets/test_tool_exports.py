"""Directory layouts that labelling tools, trainers and competitions produce."""

import pytest
from support.formats import SIZE, ParsedDataset, build_coco_json, write_files

from boxscore.datasets import discover_source
from boxscore.errors import InputError
from boxscore.settings.data import DataSettings

BOX = (10, 20, 50, 60)
CAT = ("cat", *BOX)
YOLO_ROW = "0 0.3 0.5 0.4 0.5"
HEADER = "image,xmin,ymin,xmax,ymax\n"


def build_task(upload):
    box = {"x": 10, "y": 25, "width": 40, "height": 50, "rectanglelabels": ["cat"]}
    annotation = {"result": [{"value": box}]}
    return {"data": {"image": f"/data/upload/1/{upload}"}, "annotations": [annotation]}


def test_the_plots_and_predictions_of_a_yolo_trainer_are_excluded(tmp_path):
    files = {
        "images/train/a.jpg": None,
        "labels/train/a.txt": YOLO_ROW,
        "runs/detect/train/train_batch0.jpg": None,
        "runs/train/exp2/results.png": None,
        "runs/detect/predict/b.jpg": None,
        "runs/detect/predict/labels/b.txt": YOLO_ROW,
    }
    assert ParsedDataset(write_files(tmp_path, files)).boxes == {"images/train/a.jpg": [("0", *BOX)]}


@pytest.mark.parametrize("config", [{}, {"data.yaml": "train: images/train\nnames: [cat]"}])
def test_a_directory_only_named_like_a_yolo_split_is_not_background(tmp_path, config):
    images = ["images/train/a.jpg", "images/train/empty/b.jpg", "plots/train/c.jpg"]
    boxes = ParsedDataset(
        write_files(tmp_path, dict.fromkeys(images) | {"labels/train/a.txt": YOLO_ROW} | config)
    ).boxes
    assert [boxes[image] for image in images[1:]] == [[], None]


def test_yolo_keypoints_are_not_a_polygon_even_without_a_config(tmp_path):
    files = {"images/a.jpg": None, "labels/a.txt": f"{YOLO_ROW} 0.2 0.3 2.000000 0 0 0"}
    assert ParsedDataset(write_files(tmp_path, files)).boxes == {"images/a.jpg": [("0", *BOX)]}


def test_label_studio_uploads_find_their_originals(tmp_path):
    uploads = ["0a1b2c3d-my_cat.jpg", "0a1b2c3d-b_1.jpg", "0a1b2c3d-twice.jpg", "ffffffff-twice.jpg"]
    images = ["my cat.jpg", "b (1).jpg", "twice.jpg"]
    dataset = ParsedDataset(
        write_files(tmp_path, dict.fromkeys(images) | {"project.json": [*map(build_task, uploads)]})
    )
    assert (dataset.boxes, dataset.problem_kinds) == ({image: [CAT] for image in images}, ["repeated_labels"])


def test_escaped_names_find_their_images(tmp_path):
    rows = "my%20cat.jpg,10,20,50,60\n5%25.jpg,10,20,50,60"
    boxes = ParsedDataset(
        write_files(tmp_path, {"my cat.jpg": None, "5%25.jpg": None, "export.csv": HEADER + rows})
    ).boxes
    assert boxes == {"my cat.jpg": [("object", *BOX)], "5%25.jpg": [("object", *BOX)]}


def test_labels_of_two_directories_never_share_an_image(tmp_path):
    rows = "north/a.jpg,10,20,50,60\nsouth/a.jpg,1,2,30,40"
    with pytest.raises(InputError, match=r"north/a\.jpg and south/a\.jpg both match the image a\.jpg"):
        ParsedDataset(write_files(tmp_path, {"a.jpg": None, "boxes.csv": HEADER + rows}))


def test_two_entries_for_one_image_are_merged_and_reported(tmp_path):
    labels = build_coco_json({"a.jpg": (SIZE, [CAT]), "./a.jpg": (SIZE, [("cat", 1, 2, 30, 40)])}, {"cat": 1})
    labels["images"][1]["file_name"] = "a.jpg"
    dataset = ParsedDataset(write_files(tmp_path, {"a.jpg": None, "labels.json": labels}))
    assert (dataset.boxes, dataset.problem_kinds) == (
        {"a.jpg": [CAT, ("cat", 1, 2, 30, 40)]},
        ["merged_labels"],
    )


@pytest.mark.parametrize(
    "labels",
    [
        {"train.csv": HEADER + "a.jpg,10,20,50,60", "sample_submission.csv": HEADER + "b.jpg,0,0,1,1"},
        {
            "train.json": build_coco_json({"a.jpg": (SIZE, [("object", *BOX)])}, {"object": 1}),
            "test.json": build_coco_json({"b.jpg": (SIZE, [])}, {"object": 1}),
        },
    ],
)
def test_the_test_images_of_a_competition_are_unlabelled(tmp_path, labels):
    boxes = ParsedDataset(write_files(tmp_path, {"train/a.jpg": None, "test/b.jpg": None} | labels)).boxes
    assert boxes == {"train/a.jpg": [("object", *BOX)], "test/b.jpg": None}


def test_one_class_like_file_name_does_not_add_a_class(tmp_path):
    labels = {"planes_train.csv": HEADER + "a.jpg,10,20,50,60", "test.csv": HEADER + "b.jpg,10,20,50,60"}
    boxes = ParsedDataset(write_files(tmp_path, {"a.jpg": None, "b.jpg": None} | labels)).boxes
    assert boxes == {"a.jpg": [("object", *BOX)], "b.jpg": [("object", *BOX)]}


OPEN_IMAGES = """ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax,IsOccluded,IsGroupOf
0a1b,xclick,/m/01yrx,1,0.1,0.5,0.25,0.75,0,0
0a1b,xclick,/m/0zzzz,1,0.1,0.5,0.25,0.75,0,-1"""


@pytest.mark.parametrize(
    ("directory", "names", "text"),
    [
        ("data", "data/class-descriptions-boxable.csv", '/m/01yrx,"Cat, tame"\n\n'),
        ("data/labels", "data/metadata/classes.csv", "Cat, tame; /m/01yrx \r\n"),
        ("elsewhere", "elsewhere/oidv7-class-descriptions.csv", "LabelName\tName\n/m/01yrx\tCat, tame"),
    ],
)
def test_open_images_ids_take_their_listed_names(tmp_path, directory, names, text):
    boxes = f"{directory}/validation-annotations-bbox.csv"
    write_files(tmp_path, {"data/0a1b.jpg": None, boxes: OPEN_IMAGES, names: text})
    dataset = ParsedDataset(
        tmp_path / "data", annotations=tmp_path / boxes if directory == "elsewhere" else None
    )
    assert (dataset.boxes, dataset.problem_kinds) == (
        {"0a1b.jpg": [("Cat, tame", *BOX), ("/m/0zzzz", *BOX)]},
        [],
    )


def test_a_model_trained_on_open_images_ids_keeps_them(tmp_path):
    write_files(tmp_path, {"0a1b.jpg": None, "boxes.csv": OPEN_IMAGES, "classes.csv": "/m/01yrx,Cat"})
    source = discover_source(DataSettings(data=tmp_path), classes=["/m/01yrx"])
    assert source.entries["objects"][0][0]["label"].as_py() == "/m/01yrx"
    renamed = discover_source(
        DataSettings(data=tmp_path, rename_classes={"/m/01yrx": "pet"}), classes=["pet"]
    )
    assert renamed.entries["objects"][0][0]["label"].as_py() == "/m/01yrx"  # for the rule to rename
    with pytest.raises(InputError, match="call one class '/m/01yrx' and 'Cat'"):
        discover_source(DataSettings(data=tmp_path), classes=["/m/01yrx", "Cat"])


def test_include_does_not_hide_open_images_names(tmp_path):
    names = {"metadata/classes.csv": "/m/01yrx,Cat"}
    write_files(tmp_path, {"data/0a1b.jpg": None, "labels/detections.csv": OPEN_IMAGES, **names})
    assert ParsedDataset(tmp_path, include="data/**").boxes["data/0a1b.jpg"][0][0] == "Cat"
