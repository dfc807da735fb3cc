"""Several formats and several locations in one dataset, and sources labelled for some classes only."""

import pickle
import shutil

import numpy as np
import pytest
import torch
from support.blocks import build_voc_xml as build_block_xml
from support.blocks import generate_box, write_images, write_run
from support.formats import SIZE, WRITERS, ParsedDataset, encode_seeded_image, write_files
from support.training import build_blank_block

import boxscore
from boxscore.cli.commands import main
from boxscore.core.transforms import Resize
from boxscore.datasets import build_manifest, discover_source
from boxscore.errors import InputError
from boxscore.models.geometry import Targets
from boxscore.models.network import Network
from boxscore.models.spec import NetworkSpec
from boxscore.settings.data import DataSettings

CAT, DOG = ("cat", 10, 20, 50, 60), ("dog", 0, 0, 100, 40)
UNLABELLED_DOG = ("dog", 0, 0, *SIZE)


def write_source(root, format_name, **boxes_by_stem):
    """Write images and their labels. Images with equal stems are identical."""
    images = {f"images/{stem}.jpg": (SIZE, boxes) for stem, boxes in boxes_by_stem.items()}
    return write_files(root, {key: encode_seeded_image(key) for key in images} | WRITERS[format_name](images))


@pytest.mark.parametrize("formats", [("yolo", "label_studio"), ("voc", "coco"), ("csv", "cvat")])
def test_formats_are_joined_by_image_unless_they_disagree(tmp_path, formats):
    write_source(tmp_path, formats[0], a=[CAT], b=[CAT, DOG])
    write_source(tmp_path, formats[1], b=[DOG, CAT], c=[DOG])
    dataset = ParsedDataset(write_files(tmp_path, {"images/d.jpg": None}))
    assert [boxes and sorted(boxes) for boxes in dataset.boxes.values()] == [[CAT], [CAT, DOG], [DOG], None]
    assert (set(dataset.source.format.split("+")), dataset.problem_kinds) == (set(formats), [])

    write_source(tmp_path, formats[1], b=[DOG], c=[DOG])
    settings = DataSettings(data=tmp_path)
    with pytest.raises(InputError, match=r"different labels to 1 images, such as images/b\.jpg"):
        build_manifest(discover_source(settings), settings, previous=dataset.manifest)


def test_an_image_without_a_yolo_file_takes_the_labels_of_another_format(tmp_path):
    files = dict.fromkeys(f"train/images/{stem}.jpg" for stem in "abc")
    files |= {"train/labels/a.txt": "0 0.3 0.5 0.4 0.5", "classes.txt": "cat"}
    dataset = ParsedDataset(write_files(tmp_path, files | {"more.csv": "b.jpg,dog,0,0,100,40"}))
    assert [*dataset.boxes.values()] == [[CAT], [DOG], []]


def test_a_partial_copy_in_another_format_does_not_change_the_manifest(tmp_path):
    expected = ParsedDataset(write_source(tmp_path, "voc", a=[CAT], b=[DOG])).manifest
    assert ParsedDataset(write_files(tmp_path, {"x.csv": "a.jpg,cat,11,21,50,60"})).manifest == expected


def test_locations_are_joined_by_class_name(tmp_path, capsys):
    first = write_source(tmp_path / "first", "yolo", a=[DOG])
    write_files(write_source(tmp_path / "second", "yolo", b=[CAT, DOG]), {"clip.mp4": b""})
    second = shutil.make_archive(str(tmp_path / "zips/second"), "zip", tmp_path / "second")
    dataset = ParsedDataset(first, more_data=[second])
    assert dataset.boxes == {"first/images/a.jpg": [DOG], "zips/second.zip/images/b.jpg": [CAT, DOG]}
    assert dataset.problems["path"].to_pylist() == ["zips/second.zip/clip.mp4"]
    assert pickle.loads(pickle.dumps(dataset.source.root)).read("zips/second.zip/clip.mp4") == b""
    assert boxscore.inspect(first, second).manifest == dataset.manifest
    with pytest.raises(SystemExit, match="0"):
        main(["inspect", str(first), second, "--labelled-classes", f"{first}=dog"])
    assert "2 images: 2 with objects" in capsys.readouterr().out


def test_locations_that_disagree_about_a_copy_raise_unless_their_classes_differ(tmp_path):
    old, new = (
        write_source(tmp_path / "old", "voc", a=[CAT]),
        write_source(tmp_path / "new", "coco", a=[CAT, DOG]),
    )
    with pytest.raises(InputError, match="same image with different labels"):
        ParsedDataset(old, more_data=[new])
    dataset = ParsedDataset(old, more_data=[new], labelled_classes={"old": ["cat"]})
    assert dataset.boxes == {"new/images/a.jpg": [CAT, DOG], "old/images/a.jpg": [CAT, UNLABELLED_DOG]}


@pytest.mark.parametrize(
    ("more_data", "options", "message"),
    [
        ("old/images", {}, "already contains"),
        ("absent", {}, "does not exist"),
        ("new", {"annotations": "x.json"}, "cannot be combined"),
        ("new", {"labelled_classes": "cat"}, "SOURCE=CLASS"),
        ("new", {"labelled_classes": "older=cat"}, "matches no image"),
        ("new", {"labelled_classes": "old=kat"}, "no box has that class"),
    ],
)
def test_invalid_sources_raise(tmp_path, more_data, options, message):
    write_source(tmp_path / "new", "voc", b=[DOG])
    with pytest.raises(InputError, match=message):
        boxscore.inspect(write_source(tmp_path / "old", "voc", a=[CAT]), tmp_path / more_data, **options)


@pytest.mark.integration
def test_an_unlabelled_class_has_no_gradient_and_other_classes_keep_their_background(tmp_path):
    write_source(tmp_path, "yolo", a=[CAT])
    rows = ParsedDataset(write_source(tmp_path, "coco", b=[CAT, DOG]), labelled_classes="yolo=cat").manifest
    block = build_blank_block(rows, Resize(64, 64), ["cat", "dog"]).to_batch()
    head = Network(NetworkSpec("mobilenetv3_small_050", None, "dense", 2, 64, 64, 8, 10)).head
    class_logits = torch.zeros(2, 2, 8, 8, requires_grad=True)
    outputs = class_logits, torch.zeros(2, head.measure.out_channels, 8, 8)
    targets = Targets(*map(torch.from_numpy, (block.boxes, block.labels, block.ignore)))
    head.compute_losses(outputs, targets)["dense"].backward()
    has_background_gradient = class_logits.grad[:, :, -1, -1] > 0
    np.testing.assert_array_equal(has_background_gradient, [[True, False], [True, True]])


@pytest.mark.integration
def test_detections_of_an_unlabelled_class_are_not_false_positives(tmp_path):
    data, run = write_images(tmp_path / "data", [0], "new/"), write_run(tmp_path / "run")
    write_images(data.url, [1], "old/")
    data.write("new/0.xml", build_block_xml(generate_box(0)))
    data.write("old/1.xml", b"<annotation/>")
    precisions = [
        boxscore.score(data.url, run=run.url, out=tmp_path / "scores", labelled_classes=declarations)
        .ranking.summary["precision"][0]
        .as_py()
        for declarations in ([], ["old=blue"])
    ]
    assert precisions == [0.5, 1]


@pytest.mark.integration
def test_train_plans_on_several_locations_and_names_untrained_classes(tmp_path, capsys):
    old = write_source(tmp_path / "old", "yolo", **{f"a{index}": [CAT] for index in range(4)})
    new = write_source(tmp_path / "new", "voc", **{"train/b": [CAT], "val/c": [CAT, DOG]})
    boxscore.train(
        old, new, labelled_classes="old=cat", models="classic-cnn", out=tmp_path / "run", dry_run=True
    )
    messages = capsys.readouterr().err
    assert "6 images: 6 with objects" in messages and "no model can learn: 'dog'" in messages
