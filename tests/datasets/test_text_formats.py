"""The text formats: the decisions that YOLO makes once per dataset, and the formats that share its suffix."""

from collections import Counter

import pytest
from support.formats import ParsedDataset, write_files

from boxscore.datasets import discover_source
from boxscore.errors import InputError
from boxscore.settings.data import DataSettings
from boxscore.storage import Directory

BOX = (10, 20, 50, 60)
CAT, DOG = ("cat", *BOX), ("dog", *BOX)
NUMBERS = "0.3 0.5 0.4 0.5"
POLYGON = "0 0.1 0.25 0.5 0.3 0.4 0.75 0.3 0.7 0.2 0.6"


def write_yolo(root, texts, directory="", **other_files):
    files = {f"{directory}classes.txt": "cat\ndog"} | other_files
    for index, text in enumerate(texts):
        files |= {f"{directory}images/{index}.jpg": None, f"{directory}labels/{index}.txt": text}
    return write_files(root, files)


@pytest.mark.parametrize(
    ("texts", "options"),
    [
        ([f"0 {NUMBERS} 0.2 0.3 2 0.4 0.6 1", f"0 {NUMBERS} 0.2 0.3 1 0 0 0"], {}),
        ([f"0 {NUMBERS} 1", f"0 {NUMBERS} 17"], {}),
        ([f"0 {NUMBERS} 1 0", f"0 {NUMBERS} 17 1"], {}),
        (["0 0.1 0.25 0.5 0.25 0.5 0.75 0.1 0.75"], {}),
        ([f"0 {NUMBERS}", f"0 {NUMBERS}", POLYGON], {}),
        ([f"0 {NUMBERS} 0.87 1", f"0 {NUMBERS} 0.5 7"], {"annotations": "labels"}),
        ([f"{POLYGON} 0.87"], {"annotations": "labels"}),
        (["0 0.1 0.25 0.4 0.5"], {"box_format": "xywh"}),
    ],
    ids=["poses", "track", "two ids", "oriented", "mixed", "named boxes", "named polygons", "xywh"],
)
def test_yolo_layouts_give_the_same_box(tmp_path, texts, options):
    dataset = ParsedDataset(write_yolo(tmp_path, texts), **options)
    assert ([*dataset.boxes.values()], dataset.problem_kinds) == ([[CAT]] * len(texts), [])


@pytest.mark.parametrize("misfit", [f"0 {NUMBERS} 0.87", f"0 {NUMBERS} 0.87 1", f"0 {NUMBERS} 0 {NUMBERS}"])
def test_a_yolo_row_that_does_not_fit_the_dataset_is_a_problem(tmp_path, misfit):
    dataset = ParsedDataset(write_yolo(tmp_path, [f"0 {NUMBERS}", f"0 {NUMBERS}", misfit]))
    assert ([*dataset.boxes.values()], dataset.problem_kinds) == ([[CAT], [CAT], None], ["unreadable_box"])


@pytest.mark.parametrize(
    ("texts", "flag", "options", "expected"),
    [
        ([f"0 {NUMBERS} 0.2 0.3 0.4 0.6"], "--yolo-rows", {"yolo_rows": "boxes"}, [CAT]),
        ([f"0 {NUMBERS} 0.2 0.3"], "--yolo-rows", {"yolo_rows": "polygons"}, [("cat", 20, 24, 40, 40)]),
        ([f"0 {NUMBERS} -1.57"], "--yolo-rows", {"yolo_rows": "boxes"}, [CAT]),
        (["0 10 20 50 60"], "--box-units", {"box_units": "pixels", "box_format": "xyxy"}, [CAT]),
        ([f"2 {NUMBERS}", f"1 {NUMBERS}"], "--first-class-id", {"first_class_id": 1}, [DOG]),
        ([f"1 {NUMBERS}", f"2 {NUMBERS}"], "--first-class-id", {"first_class_id": 0}, [DOG]),
    ],
)
def test_ambiguous_yolo_rows_raise_with_the_flag_that_settles_them(tmp_path, texts, flag, options, expected):
    with pytest.raises(InputError, match=flag):
        ParsedDataset(write_yolo(tmp_path, texts))
    assert ParsedDataset(tmp_path, **options).boxes["images/0.jpg"] == expected


def test_yolo_predictions_are_not_the_labels_of_their_split(tmp_path):
    write_yolo(tmp_path, [f"0 {NUMBERS}"], "train/")
    dataset = ParsedDataset(write_yolo(tmp_path, [f"0 {NUMBERS} 0.9", ""], "test/"))
    assert dataset.boxes == {
        "test/images/0.jpg": None,
        "test/images/1.jpg": None,
        "train/images/0.jpg": [CAT],
    }
    assert "predictions" in dataset.problem_kinds


def test_discovery_fetches_a_bounded_sample_of_yolo_files(tmp_path, monkeypatch):
    files = {f"{index}.{suffix}": f"0 {NUMBERS}" for index in range(300) for suffix in ("jpg", "txt")}
    write_files(tmp_path, files)
    read_counts, read = Counter(), Directory.read
    monkeypatch.setattr(Directory, "read", lambda self, key: read_counts.update([key]) or read(self, key))
    discover_source(DataSettings(data=tmp_path))
    assert (len(read_counts), max(read_counts.values())) == (32, 1)


def test_a_yolo_class_list_applies_to_its_own_directory(tmp_path):
    write_yolo(tmp_path, [f"0 {NUMBERS}"], "north/")
    write_yolo(tmp_path, [f"0 {NUMBERS}"], "south/", **{"south/classes.txt": "dog\ncat"})
    dataset = ParsedDataset(tmp_path)
    assert ([*dataset.boxes.values()], dataset.problem_kinds) == ([[CAT], [DOG]], [])
    write_files(tmp_path, {"west/a.jpg": None, "west/a.txt": f"0 {NUMBERS}"})
    with pytest.raises(InputError, match="both apply to the same labels"):
        ParsedDataset(tmp_path)


def write_day_and_night(root, **other_files):
    files = {"images/day/a.jpg": None, "images/night/b.jpg": None}
    labels = dict.fromkeys(["labels/day/a.txt", "labels/night/b.txt"], f"0 {NUMBERS}")
    return write_files(root, files | labels | other_files)


def test_only_the_named_yolo_config_is_read(tmp_path):
    folds = {
        "fold1.yaml": "train: images/day\nval: images/night\nnames: [cat]",
        "fold2.yaml": "train: images/night\nval: images/day\nnames: [cat]",
    }
    with pytest.raises(InputError, match="Pass one of the YAML files"):
        ParsedDataset(write_day_and_night(tmp_path, **folds))
    assert [*ParsedDataset(tmp_path / "fold1.yaml").splits.values()] == ["train", "val"]
    assert [*ParsedDataset(tmp_path / "fold2.yaml").splits.values()] == ["val", "train"]


@pytest.mark.parametrize(
    ("paths", "kinds"),
    [
        ("train: Images\\Night\nval: Images\\Day", []),
        ("train: autosplit_train.txt\nval: autosplit_val.txt", []),
        ("path: /training/set\ntrain: images/night\nval: images/day\ntest: images/dusk", ["unmatched_split"]),
        ("train: images/night\nval: images/day\ntest: dusk/images", ["unmatched_split"]),
    ],
)
def test_yolo_split_paths_match_or_are_reported(tmp_path, paths, kinds):
    files = {"data.yaml": f"{paths}\nnames: [cat]"}
    if "autosplit" in paths:
        files |= {"autosplit_train.txt": "./images/night/b.jpg", "autosplit_val.txt": "./images/day/a.jpg"}
    dataset = ParsedDataset(write_day_and_night(tmp_path, **files))
    assert ([*dataset.splits.values()], dataset.problem_kinds) == (["val", "train"], kinds)


KITTI_ROW = "{} 0.00 0 1.5 {} 1.4 1.6 3.8 2.0 1.7 20.5 1.6"
KITTI = f"{KITTI_ROW.format('Car', '10 20 50 60')}\n{KITTI_ROW.format('DontCare', '0 0 9 9')}\n"
DOTA = "imagesource:GoogleEarth\ngsd:0.14\n30 20 50 40 30 60 10 40 storage tank 0\n0 0 9 0 9 9 0 9 ship 1\n"


@pytest.mark.parametrize(
    ("name", "files", "classes"),
    [
        ("kitti", {"label_2/1.txt": KITTI}, ("Car", "DontCare")),
        ("visdrone", {"annotations/1.txt": "10,20,40,40,1,4,0,1,\r\n0,0,9,9,0,0,0,0\r\n"}, ("4", "0")),
        ("dota", {"labelTxt/1.txt": DOTA}, ("storage tank", "ship")),
        ("dota", {"labelTxt/1.txt": "30 20 50 40 30 60 10 40 3 0\n0 0 9 0 9 9 0 9 5 1"}, ("3", "5")),
        ("mot", {"gt/gt.txt": "1,7,11,21,40,40,1,1,0.5\n1,8,1,1,9,9,0,7,1"}, ("1", "7")),
    ],
)
def test_text_formats_give_a_box_and_an_ignored_box(tmp_path, name, files, classes):
    dataset = ParsedDataset(write_files(tmp_path, {"img1/1.jpg": None} | files))
    assert (dataset.source.format, dataset.problem_kinds) == (name, [])
    assert dataset.boxes == {"img1/1.jpg": [(classes[0], *BOX), (classes[1], 0, 0, 9, 9)]}
    assert [box["ignore"] for box in dataset.rows["img1/1.jpg"]["objects"]] == [False, True]


@pytest.mark.parametrize(
    "row",
    [
        KITTI_ROW.format("Car", "10 20 50 60") + " 0.8",
        "10,20,40,40,0.8,4,-1,-1",
        "30 20 50 40 30 60 10 40 ship 0.8",
    ],
    ids=["kitti", "visdrone", "dota"],
)
def test_result_files_are_labels_only_if_named(tmp_path, row):
    dataset = ParsedDataset(write_files(tmp_path, {"images/a.jpg": None, "results/a.txt": row}))
    assert (dataset.boxes, dataset.problem_kinds) == ({"images/a.jpg": None}, ["predictions"])
    assert ParsedDataset(tmp_path, annotations="results").boxes["images/a.jpg"][0][1:] == BOX


def test_kitti_calibration_files_are_not_labels(tmp_path):
    files = {"image_2/1.png": None, "label_2/1.txt": KITTI, "calib/1.txt": "P0:" + " 7.07e+02" * 12}
    dataset = ParsedDataset(write_files(tmp_path / "training", files).parent)
    assert dataset.boxes["training/image_2/1.png"][0] == ("Car", *BOX)


def test_mot_frames_belong_to_their_sequence(tmp_path):
    files = dict.fromkeys(f"{sequence}/img1/00000{frame}.jpg" for sequence in "ab" for frame in (1, 2))
    files |= {"a/gt/gt.txt": "1,1,11,21,40,40,1,-1,-1,-1", "b/gt/gt.txt": "2,1,11,21,40,40,1,-1,-1,-1"}
    boxes = ParsedDataset(write_files(tmp_path, files)).boxes
    assert [*boxes.values()] == [[("object", *BOX)], [], [], [("object", *BOX)]]


def test_keras_yolo_lines(tmp_path):
    lines = "my cat.jpg 10,20,50,60,0 10,20,50,60,1\nb.jpg\n"
    files = {"my cat.jpg": None, "b.jpg": None, "_annotations.txt": lines, "_classes.txt": "cat\ndog"}
    dataset = ParsedDataset(write_files(tmp_path, files))
    assert (dataset.boxes, dataset.problem_kinds) == ({"b.jpg": [], "my cat.jpg": [CAT, DOG]}, [])


def test_a_confidence_after_declared_keypoints_marks_predictions(tmp_path):
    config = {"data.yaml": "names: [cat]\nkpt_shape: [1, 3]"}
    dataset = ParsedDataset(write_yolo(tmp_path, [f"0 {NUMBERS} 0.2 0.3 0.99 0.8"], **config))
    assert dataset.boxes == {"images/0.jpg": None}
    assert "predictions" in dataset.problem_kinds


@pytest.mark.parametrize("text", ["", "1;1;11;21;40;40;1;1;1"])
def test_unreadable_mot_rows_are_not_background(tmp_path, text):
    with pytest.raises(InputError, match=r"gt\.txt"):
        ParsedDataset(write_files(tmp_path, {"img1/000001.jpg": None, "gt/gt.txt": text}))
