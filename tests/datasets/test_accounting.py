"""Every listed file is accounted for, predictions are not ground truth, and names never match wrongly."""

import random

import pytest
from support.blocks import write_images, write_run
from support.formats import SIZE, WRITERS, ParsedDataset, build_voc_xml, write_files

import boxscore
from boxscore.artifacts.tables import read_table
from boxscore.errors import InputError
from boxscore.storage import Directory

CAT, DOG = ("cat", 10, 20, 50, 60), ("dog", 0, 0, 100, 40)
YOLO_ROW = "0 0.3 0.5 0.4 0.5"
STRAY_FILES = {
    "scan.jp2": (b"\0\0\0\x0cjP  ", "unsupported_image"),
    "clip.MP4": (b"\0\0\0\x18ftyp", "video_file"),
    "shard.tar": (bytes(512), "archive_file"),
    "backup.tar.gz": (b"\x1f\x8b", "archive_file"),
    "events.jsonl": ('{"time": 1}\n{"time": 2}\n', "unknown_file"),
    "camera.json": ({"exposure": 3}, "unknown_file"),
    "log.csv": ("time,battery\n1,80\n", "unknown_file"),
    "export": ("no suffix", "unknown_file"),
    "labels.tfrecord": (b"\x01\x02", "unknown_file"),
    "fold2_train.txt": ("absent.jpg\n", None),
    "device.xml": ("<device/>", None),
}
"""Each file's content, and its problem kind if that is the same beside every format."""
HARMLESS_FILES = {"README.md": "", "LICENSE": "", "Thumbs.db": b"", ".DS_Store": b"", "convert.py": ""}


def get_kinds_by_path(problems):
    return dict(zip(problems["path"].to_pylist(), problems["kind"].to_pylist(), strict=True))


@pytest.mark.parametrize("seed", range(21))
def test_every_file_is_an_image_a_used_annotation_harmless_or_a_problem(tmp_path, seed):
    rng, format_name = random.Random(seed), [*WRITERS, None][seed % (len(WRITERS) + 1)]
    images = {f"images/{index}.jpg": (SIZE, [rng.choice([CAT, DOG])]) for index in range(rng.randint(1, 4))}
    annotations = WRITERS[format_name](images) if format_name else {}
    directories = ["", "images/", "labels/", "other/deep/"]
    strays = {rng.choice(directories) + name: STRAY_FILES[name] for name in rng.sample([*STRAY_FILES], 6)}
    harmless = {rng.choice(directories) + name: content for name, content in HARMLESS_FILES.items()}
    deleted = {f"$RECYCLE.BIN/S-1/{index}.jpg": b"" for index in range(rng.randint(1, 3))}
    contents = {key: content for key, (content, _) in strays.items()}
    dataset = ParsedDataset(
        write_files(tmp_path, dict.fromkeys(images) | annotations | contents | harmless | deleted)
    )

    assert dataset.boxes == {key: boxes if format_name else None for key, (_, boxes) in images.items()}
    assert sorted(dataset.problems["path"].to_pylist()) == sorted([*strays, "$RECYCLE.BIN/"])
    assert f"(files: {len(deleted)})" in dataset.problems["detail"][0].as_py()
    kinds = get_kinds_by_path(dataset.problems)
    assert all(expected in (None, kinds[key]) for key, (_, expected) in strays.items())


@pytest.mark.parametrize(
    "annotations",
    [
        {"a.xml": build_voc_xml()},
        {"labels/a.txt": ""},
        {"labels/other.txt": YOLO_ROW},
        {"a.json": {"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [], "categories": []}},
        {"a.json": {"images": [], "annotations": [], "categories": []}},
        {"SegmentationClass/a.png": b""},
    ],
)
def test_annotation_files_without_a_box_are_a_problem(tmp_path, annotations):
    assert "No problems" not in str(boxscore.inspect(write_files(tmp_path, {"a.jpg": None} | annotations)))


def test_a_directory_without_images_names_its_content(tmp_path):
    with pytest.raises(InputError, match=r"clip\.mp4: videos are not decoded"):
        ParsedDataset(write_files(tmp_path, {"clip.mp4": b""}))


def test_classes_without_a_training_example_are_named(tmp_path):
    labels = {"train/a.xml": build_voc_xml(CAT), "val/b.xml": build_voc_xml(CAT, DOG)}
    result = boxscore.inspect(write_files(tmp_path, dict.fromkeys(["train/a.jpg", "val/b.jpg"]) | labels))
    assert get_kinds_by_path(result.problems) == {"dog": "no_training_example"}
    assert "no model can learn: 'dog'" in str(result)


@pytest.mark.integration
def test_stray_files_do_not_stop_score_and_its_outputs_are_not_ground_truth(tmp_path):
    data, run = write_images(tmp_path / "feed", range(3)), write_run(tmp_path / "run")
    strays = {
        "log.csv": b"file,iso,shutter,lat,lon,battery\n0.png,100,250,51,7,80\n1.png,200,125,52,8,79\n",
        "upload.json": b'{"images": [], "annotations": [], "categories": [',
        "notes.csv": "caf\xe9".encode("cp1252"),
    }
    write_files(data.url, strays)
    (tmp_path / "feed/latest.csv").symlink_to("absent.csv")
    assert boxscore.score(data.url, run=run.url, out=tmp_path / "scores").new == 3
    problems = read_table(Directory(tmp_path / "scores"), "problems")
    assert sorted(problems["path"].to_pylist()) == sorted([*strays, "latest.csv"])
    with pytest.raises(InputError, match=r"upload\.json"):
        boxscore.score(data.url, run=run.url, out=tmp_path / "scores", annotations="upload.json")

    for key in [*strays, "latest.csv"]:
        (tmp_path / "feed" / key).unlink()
    data.write("0.xml", build_voc_xml(("red", 10, 20, 50, 60)).encode())
    boxscore.score(data.url, run=run.url, out=tmp_path / "scores")
    data.remove_key("0.xml")
    boxscore.export(tmp_path / "scores", out=data.get_uri("exported"))
    dataset = ParsedDataset(data.url)
    assert set(dataset.splits.values()) == {"unlabelled"}
    assert get_kinds_by_path(dataset.problems)["exported/annotations.json"] == "exported_file"
    assert ParsedDataset(data.url, annotations="exported/annotations.json").boxes["0.png"]


@pytest.mark.parametrize("annotations", [None, "tables", "tables/found.csv"])
def test_a_table_with_scores_is_ground_truth_only_if_it_is_named(tmp_path, annotations):
    tables = {
        "tables/labels.csv": "image,label,xmin,ymin,xmax,ymax\na.jpg,cat,10,20,50,60",
        "tables/found.csv": "image,label,score,xmin,ymin,xmax,ymax\nb.jpg,dog,0.9,0,0,100,40",
    }
    write_files(tmp_path, dict.fromkeys(["a.jpg", "b.jpg"]) | tables)
    dataset = ParsedDataset(tmp_path, annotations=annotations)
    expected = ([DOG], []) if annotations == "tables/found.csv" else (None, ["predictions"])
    assert (dataset.boxes["b.jpg"], dataset.problem_kinds) == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"a.jpg.jpg": None, "a.jpg": None, "a.jpg.xml": build_voc_xml(CAT)}, "a.jpg.jpg"),
        ({"a.jpg": None, "a.jpg.xml": build_voc_xml(CAT)}, "a.jpg"),
        ({"a.jpg": None, "0123abcd-a.xml": build_voc_xml(CAT)}, "a.jpg"),
        ({"a.jpg": None, "a.xml": build_voc_xml(CAT), "0123abcd-a.xml": build_voc_xml(DOG)}, "a.jpg"),
        ({"007.jpg": None, "x.csv": "image,label,xmin,ymin,xmax,ymax\n7,cat,10,20,50,60"}, "007.jpg"),
        ({"007.jpg": None, "07.jpg": None, "x.csv": "image,xmin,ymin,xmax,ymax\n7,10,20,50,60"}, None),
        ({"007.jpg": None, "x.csv": "7.jpg,cat,10,20,50,60"}, None),
    ],
)
def test_a_name_matches_exactly_then_loosely_and_never_ambiguously(tmp_path, files, expected):
    boxes = ParsedDataset(write_files(tmp_path, files)).boxes
    assert {key: value for key, value in boxes.items() if value} == ({expected: [CAT]} if expected else {})


@pytest.mark.parametrize("include", ["incoming/**", "images/**"])
def test_include_does_not_give_an_image_the_boxes_of_another(tmp_path, include):
    write_files(tmp_path, {"images/a.jpg": None, "incoming/a.jpg": None, "labels/a.xml": build_voc_xml(CAT)})
    assert ParsedDataset(tmp_path, include=include).boxes.items() < ParsedDataset(tmp_path).boxes.items()


def test_a_split_list_uses_its_first_field_and_reports_unmatched_lines(tmp_path):
    files = {f"{stem}.xml": build_voc_xml(CAT) for stem in "abc"} | {f"{stem}.jpg": None for stem in "abc"}
    lists = {"train_list.txt": "a.jpg c.png", "val_list.txt": "b.jpg b.xml\nd.jpg", "test_list.txt": "c 1"}
    dataset = ParsedDataset(write_files(tmp_path, files | lists))
    assert dataset.splits == {"a.jpg": "train", "b.jpg": "val", "c.jpg": "test"}
    assert get_kinds_by_path(dataset.problems) == {"val_list.txt": "no_image"}


@pytest.mark.parametrize("as_annotations", [False, True])
def test_a_named_yaml_file_is_the_only_one_read(tmp_path, as_annotations):
    files = {f"images/{key}.jpg": None for key in ("x/a", "y/b")}
    files |= {f"labels/{key}.txt": YOLO_ROW for key in ("x/a", "y/b")}
    files["fold1.yaml"] = "names: [cat]\ntrain: images/y\nval: images/x"
    files["fold2.yaml"] = "names: [dog]\ntrain: images/x\nval: images/y"
    config = write_files(tmp_path, files) / "fold1.yaml"
    result = boxscore.inspect(tmp_path, annotations=config) if as_annotations else boxscore.inspect(config)
    rows = result.manifest.to_pylist()
    assert [(row["split"], row["objects"][0]["label"]) for row in rows] == [("val", "cat"), ("train", "cat")]


def test_a_yaml_file_above_the_dataset_is_named(tmp_path):
    files = {"data.yaml": "names: [cat]", "train/images/a.jpg": None, "train/labels/a.txt": YOLO_ROW}
    problems = ParsedDataset(write_files(tmp_path, files) / "train").problems
    assert get_kinds_by_path(problems) == {str(tmp_path / "data.yaml"): "numbered_classes"}
