"""The layouts and special cases of each format."""

import json

import pytest
from support.formats import SIZE, ParsedDataset, build_coco_json, build_voc_xml, write_files

from boxscore.artifacts.tables import write_table
from boxscore.errors import InputError
from boxscore.storage import Directory

CAT, DOG = ("cat", 10, 20, 50, 60), ("dog", 0, 0, 100, 40)
CAT_ROW, DOG_ROW = "0 0.3 0.5 0.4 0.5\n", "1 0.5 0.25 1 0.5\n"


def test_voc_is_read_by_tag_name_and_paired_by_stem(tmp_path):
    xml = """\ufeff<?xml version="1.0"?>\r\n<annotation><object><difficult>1</difficult>
        <part><name>head</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax></bndbox></part>
        <bndbox><ymax>60.5</ymax><xmax> 50,5 </xmax><ymin>0</ymin><xmin>11.25</xmin></bndbox><name>cat</name>
        </object><filename>other.jpg</filename><size><width>0</width><height>0</height></size></annotation>"""
    dataset = ParsedDataset(
        write_files(tmp_path, {"my cat.v1.JPG": None, "other.jpg": None, "My Cat.v1.XML": xml})
    )
    assert dataset.boxes == {"my cat.v1.JPG": [("cat", 10.25, 0, 50.5, 60.5)], "other.jpg": None}
    assert (dataset.rows["my cat.v1.JPG"]["objects"][0]["ignore"], dataset.problem_kinds) == (True, [])


def test_a_voc_devkit_keeps_its_main_splits_and_its_masks_are_not_images(tmp_path):
    files = {
        "ImageSets/Segmentation/train.txt": "c",
        "ImageSets/Main/cat_val.txt": "a -1",
        "SegmentationClass/a.png": None,
    }
    for stem, split in zip("abc", ("train", "val", "test"), strict=True):
        files |= {f"JPEGImages/{stem}.jpg": None, f"Annotations/{stem}.xml": build_voc_xml(CAT)}
        files[f"ImageSets/Main/{split}.txt"] = f"\ufeff{stem}\r\nabsent\r\n"
    dataset = ParsedDataset(write_files(tmp_path / "VOC2007", files).parent)
    assert [*dataset.splits.values()] == ["train", "val", "test"]


@pytest.mark.parametrize(
    ("xml", "reason"),
    [
        ('<!DOCTYPE a [<!ENTITY e "cat">]>' + build_voc_xml(CAT).replace("cat", "&e;"), "entities"),
        (('<!DOCTYPE a [<!ENTITY e "cat">]>' + build_voc_xml(CAT)).encode("utf-16"), "entities"),
        (build_voc_xml(CAT)[:-9], "not valid XML"),
        (build_voc_xml(CAT) + " " * 16_000_000, "16 MB"),
        (build_voc_xml(*[CAT] * 10_001), "10,000 objects"),
    ],
    ids=["entity", "utf-16 entity", "cut", "large", "crowded"],
)
def test_an_unusable_label_file_is_one_problem(tmp_path, xml, reason):
    dataset = ParsedDataset(
        write_files(tmp_path, {"a.jpg": None, "a.xml": xml, "b.jpg": None, "b.xml": build_voc_xml(DOG)})
    )
    assert (dataset.boxes, dataset.problem_kinds) == ({"a.jpg": None, "b.jpg": [DOG]}, ["unreadable_labels"])
    assert reason in dataset.problems["detail"][0].as_py()


def test_coco_classes_join_by_name_across_splits(tmp_path):
    files = {
        "train2017/1.jpg": None,
        "val2017/1.jpg": None,
        "annotations/instances_train2017.json": build_coco_json(
            {"1.jpg": (SIZE, [CAT])}, {"cat": 0, "dog": 90}
        ),
        "annotations/instances_val2017.json": build_coco_json({"1.jpg": (SIZE, [DOG])}, {"dog": 0, "cat": 1}),
        "annotations/person_keypoints_val2017.json": build_coco_json({"1.jpg": (SIZE, [])}, {}),
    }
    dataset = ParsedDataset(write_files(tmp_path, files))
    assert dataset.boxes == {"train2017/1.jpg": [CAT], "val2017/1.jpg": [DOG]}
    assert ([*dataset.splits.values()], dataset.problem_kinds) == (["train", "val"], ["unused_labels"])


def test_coco_crowds_areas_and_unmatched_ids(tmp_path):
    labels = build_coco_json(
        {"C:\\photos\\a.jpg": (SIZE, [CAT] * 3), "gone.jpg": (SIZE, [DOG])}, {"cat": 1, "dog": 2}
    )
    labels["annotations"][0] |= {"iscrowd": 1, "area": 123.5, "image_id": "0", "bbox": ["10", 20, 40, 40]}
    labels["annotations"][1] |= {"image_id": 77}
    labels["annotations"][2] |= {"category_id": 5, "area": float("nan")}
    dataset = ParsedDataset(
        write_files(tmp_path, {"a.jpg": None, "labels.json": "\ufeff" + json.dumps(labels)})
    )
    assert (dataset.boxes, dataset.problem_kinds) == ({"a.jpg": [CAT]}, ["no_class", "no_image", "no_image"])
    assert (
        dataset.rows["a.jpg"]["objects"][0].items() >= {"ignore": True, "crowd": True, "area": 123.5}.items()
    )


GOOD_COCO = json.dumps(build_coco_json({"a.jpg": (SIZE, [CAT]), "b.jpg": (SIZE, [])}, {"cat": 1}))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GOOD_COCO[:-40], "not valid COCO"),
        (f"// labels\n{GOOD_COCO}", "not valid COCO"),
        (GOOD_COCO.encode("utf-16"), "UTF-8"),
        (GOOD_COCO.replace('"id": 1, "file', '"id": 0, "file'), "share the id 0"),
    ],
    ids=["cut", "comment", "utf-16", "ids"],
)
def test_an_unusable_coco_file_raises_with_its_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        ParsedDataset(write_files(tmp_path, {"a.jpg": None, "labels.json": text}))


@pytest.mark.parametrize(
    ("images", "labels", "extra", "classes"),
    [
        ("images/{}", "labels/{}", {"data.yaml": "names: {1: no, 0: cat}"}, ("cat", "no")),
        ("{}/images", "{}/labels", {"data.yaml": "val: ../valid/images\nnames: [cat, dog]"}, ("cat", "dog")),
        (
            "{}",
            "{}",
            {"train/_darknet.labels": "cat\ndog", "valid/_darknet.labels": "cat\ndog"},
            ("cat", "dog"),
        ),
        ("{}", "{}", {"obj.names": "\ufeffcat\r\ndog\r\n\r\n"}, ("cat", "dog")),
        ("{}", "{}", {}, ("0", "1")),
    ],
)
def test_yolo_layouts(tmp_path, images, labels, extra, classes):
    files = dict(extra)
    for split, row in (("train", CAT_ROW), ("valid", DOG_ROW)):
        files |= {f"{images.format(split)}/a.jpg": None, f"{labels.format(split)}/a.txt": row}
    dataset = ParsedDataset(write_files(tmp_path, files))
    assert [*dataset.boxes.values()] == [[(classes[0], *CAT[1:])], [(classes[1], *DOG[1:])]]
    assert ([*dataset.splits.values()], dataset.problem_kinds) == (["train", "val"], [])


@pytest.mark.parametrize(
    "lists",
    [
        {"train.txt": "data\\obj\\one\\b.jpg", "valid.txt": "/content/two/a.jpg"},
        {
            "data.yaml": "names: [cat]\npath: /gone\ntrain: [/gone/one]\nval: few.txt",
            "few.txt": "./two/a.jpg",
        },
    ],
)
def test_yolo_splits_from_lists_and_paths_of_another_machine(tmp_path, lists):
    files = {"one/b.jpg": None, "one/b.txt": CAT_ROW, "two/a.jpg": None, "two/a.txt": CAT_ROW}
    assert ParsedDataset(write_files(tmp_path, files | lists)).splits == {
        "one/b.jpg": "train",
        "two/a.jpg": "val",
    }


def test_paths_in_labels_are_not_followed_outside_the_data(tmp_path):
    write_files(tmp_path, {"outside/a.jpg": None, "outside/a.txt": CAT_ROW, "list.txt": "b.jpg"})
    config = f"names: [cat]\ntrain: {tmp_path}/outside\nval: ../list.txt\ndownload: rm -r ."
    dataset = ParsedDataset(
        write_files(tmp_path / "yolo", {"b.jpg": None, "b.txt": CAT_ROW, "data.yaml": config})
    )
    assert dataset.splits == {"b.jpg": "train"}
    dataset = ParsedDataset(
        write_files(tmp_path / "csv", {"b.jpg": None, "x.csv": "../outside/a.jpg,1,2,30,40\nb.jpg,1,2,30,40"})
    )
    assert ([*dataset.rows], dataset.problem_kinds) == (["b.jpg"], ["no_image"])


@pytest.mark.parametrize(
    ("rows", "config", "kinds"),
    [
        ("0 0.1 0.25 0.5 0.3 0.2 0.75", "", []),
        ("\ufeff\r\n0.0\t0,3  0,5 0,4 0,5 97\r\n\r\n", "", []),
        ("0 0.3 0.5 0.4 0.5 0.9 0.9 2", "kpt_shape: [1, 3]", []),
        (CAT_ROW + "0 0.5 0.5\n7 0.3 0.5 0.4 0.5\n0 30 40 40 40", "", ["unreadable_box"] * 3),
    ],
)
def test_yolo_rows(tmp_path, rows, config, kinds):
    dataset = ParsedDataset(
        write_files(tmp_path, {"a.jpg": None, "a.txt": rows, "data.yaml": f"names: [cat]\n{config}"})
    )
    assert (dataset.boxes, dataset.problem_kinds) == ({"a.jpg": [CAT]}, kinds)


def test_yolo_name_files_that_disagree_raise(tmp_path):
    files = {
        "train/a.jpg": None,
        "train/a.txt": CAT_ROW,
        "train/classes.txt": "cat",
        "train/obj.names": "dog",
    }
    with pytest.raises(InputError, match=r"Class 0 is 'cat' in .* and 'dog' in"):
        ParsedDataset(write_files(tmp_path, files))


@pytest.mark.parametrize(
    ("options", "empty", "missing_in_split", "missing_elsewhere"),
    [
        ({}, [], [], None),
        ({"empty_labels": "unlabelled"}, None, [], None),
        ({"missing_labels": "unlabelled"}, [], None, None),
        ({"missing_labels": "background"}, [], [], []),
    ],
)
def test_background_and_unlabelled(tmp_path, options, empty, missing_in_split, missing_elsewhere):
    images = ["train/images/empty.jpg", "train/images/missing.jpg", "test/images/a.jpg", "extra/b.jpg"]
    boxes = ParsedDataset(
        write_files(tmp_path, dict.fromkeys(images) | {"train/labels/empty.txt": ""}), **options
    ).boxes
    assert [boxes[image] for image in images] == [
        empty,
        missing_in_split,
        missing_elsewhere,
        missing_elsewhere,
    ]


def test_cvat_shapes_and_subsets(tmp_path):
    xml = """<annotations><image name="a.jpg" subset="Validation" width="100" height="80">
        <polygon label="cat" points="10,20;50,30;20,60"/><tag label="day"/><points label="eye" points="1,1"/>
        <box label="dog" xtl="30" ytl="30" xbr="70" ybr="50" rotation="90"/></image>
        <image name="b.jpg" subset="Train"><ellipse label="cat" cx="30" cy="40" rx="20" ry="20"/>
        </image></annotations>"""
    dataset = ParsedDataset(write_files(tmp_path, {"a.jpg": None, "b.jpg": None, "annotations.xml": xml}))
    assert dataset.boxes == {"a.jpg": [CAT, ("dog", 40, 20, 60, 60)], "b.jpg": [CAT]}
    assert (dataset.splits, dataset.problem_kinds) == ({"a.jpg": "val", "b.jpg": "train"}, ["unreadable_box"])


def test_cvat_tracks(tmp_path):
    box = '<box frame="{}" outside="{}" xtl="10" ytl="20" xbr="50" ybr="60"/>'
    xml = f'<annotations><track label="cat">{box.format(7, 0)}{box.format(8, 1)}</track></annotations>'
    dataset = ParsedDataset(
        write_files(tmp_path, {"frame_000007.PNG": None, "frame_000008.PNG": None, "annotations.xml": xml})
    )
    assert [*dataset.boxes.values()] == [[CAT], []]


@pytest.mark.parametrize("part", ["task", "job"])
def test_cvat_frames_in_range_without_a_track_are_background(tmp_path, part):
    frames = (
        "<start_frame>2</start_frame><stop_frame>9999999999</stop_frame><frame_filter>step=2</frame_filter>"
    )
    track = '<track label="cat"><box frame="4" xtl="10" ytl="20" xbr="50" ybr="60"/></track>'
    xml = f"<annotations><meta><{part}>{frames}</{part}></meta>{track}</annotations>"
    images = [f"north/images/frame_{frame:06d}.PNG" for frame in (0, 2, 3, 4)] + ["south/frame_000006.PNG"]
    dataset = ParsedDataset(write_files(tmp_path, dict.fromkeys(images) | {"north/annotations.xml": xml}))
    assert ([*dataset.boxes.values()], dataset.problem_kinds) == ([None, [], None, [CAT], None], [])


REGION = {"x": 10, "y": 25, "width": 40, "height": 50, "rectanglelabels": ["cat"]}
ORIGINAL = {"original_width": 100, "original_height": 80}


def test_label_studio_takes_one_annotation_of_each_task(tmp_path):
    rotated = ORIGINAL | {"value": REGION | {"x": 50, "rotation": 90}}
    annotations = [{"result": [rotated], "ground_truth": True}, {"result": [], "updated_at": "2030"}]
    tasks = [
        {"data": {"photo": "/data/upload/3/0a1b2c3d-my%20cat.jpg"}, "annotations": annotations},
        {"data": {"photo": "s3://bucket/b.jpg"}, "annotations": [{"result": [], "was_cancelled": True}]},
    ]
    dataset = ParsedDataset(write_files(tmp_path, {"my cat.jpg": None, "b.jpg": None, "project.json": tasks}))
    assert (dataset.boxes, dataset.problem_kinds) == (
        {"b.jpg": None, "my cat.jpg": [CAT]},
        ["repeated_labels"],
    )


def test_label_studio_json_min(tmp_path):
    tasks = [{"id": 1, "image": "/data/upload/1/0a1b2c3d-a.jpg", "label": [REGION | ORIGINAL]}]
    assert ParsedDataset(write_files(tmp_path, {"0a1b2c3d-a.jpg": None, "min.json": tasks})).boxes == {
        "0a1b2c3d-a.jpg": [CAT]
    }


def test_a_manifest_is_not_followed_to_other_storage(tmp_path):
    manifest = ParsedDataset(
        write_files(tmp_path / "data", {"a.jpg": None, "a.xml": build_voc_xml(CAT)})
    ).manifest
    write_table(
        Directory(tmp_path / "out"), "manifest", manifest.set_column(1, "uri", [["memory://far/a.jpg"]])
    )
    with pytest.raises(InputError, match="outside its own storage"):
        ParsedDataset(tmp_path / "out")
    assert ParsedDataset(tmp_path / "data", annotations=tmp_path / "out", format="manifest").boxes == {
        "a.jpg": [CAT]
    }
