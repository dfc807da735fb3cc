"""Box validation against the image, and the mapping from labels to classes."""

import io
import pickle

import pytest
from PIL import Image
from support.formats import SIZE, ParsedDataset, build_voc_xml, encode_seeded_image, write_files

from boxscore.core.images import ImageMetadata, decode_image
from boxscore.datasets import build_manifest, discover_source, get_class_rules
from boxscore.errors import InputError
from boxscore.settings.data import DataSettings

CAT = ("cat", 10, 20, 50, 60)


@pytest.mark.parametrize(
    ("numbers", "box", "kind", "action"),
    [
        ("-5,20,130,60", (0, 20, 100, 60), "box_past_edge", "repaired"),
        ("50,60,10,20", (10, 20, 50, 60), "swapped_corners", "repaired"),
        ("10,20,10,60", None, "empty_box", "skipped"),
        ("110,20,150,60", None, "empty_box", "skipped"),
        ("10,20,inf,60", None, "unreadable_box", "skipped"),
    ],
)
def test_an_invalid_box_is_reported(tmp_path, numbers, box, kind, action):
    dataset = ParsedDataset(
        write_files(tmp_path, {"a.jpg": None, "x.csv": f"file,class,x1,y1,x2,y2\na.jpg,cat,{numbers}"})
    )
    assert dataset.boxes["a.jpg"] == (box and [("cat", *box)])  # without its only box, it is not background
    assert dataset.problems.drop_columns("detail").to_pylist() == [
        {"path": "a.jpg", "kind": kind, "action": action}
    ]


def test_voc_corners_are_swapped_before_they_are_counted_from_zero(tmp_path):
    assert ParsedDataset(
        write_files(tmp_path, {"a.jpg": None, "a.xml": build_voc_xml(("cat", 49, 59, 11, 21))})
    ).boxes == {"a.jpg": [CAT]}


def test_many_inverted_boxes_in_sidecar_files_raise(tmp_path):
    write_files(
        tmp_path,
        {"a.jpg": None, "a.xml": build_voc_xml(*[("cat", 49, 39, 20 + index, 10) for index in range(4)])},
    )
    with pytest.raises(InputError, match=r"4 of the 4 boxes.*--box-format"):
        ParsedDataset(tmp_path)
    assert ParsedDataset(tmp_path, box_format="xywh").boxes["a.jpg"][0] == ("cat", 50, 40, 70, 50)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_on_the_stored_pixels_rotate_with_the_image(tmp_path, orientation):
    stored, exif = Image.new("RGB", SIZE), Image.Exif()
    stored.paste("white", (10, 5, 40, 25))
    exif[0x0112] = orientation
    stored.save(png := io.BytesIO(), "PNG", exif=exif)
    box = ("cat", 10, 5, 40, 25)
    files = {
        "a.png": png.getvalue(),
        "a.xml": build_voc_xml(box),
        "b.png": png.getvalue(),
        "b.xml": build_voc_xml(box, size=SIZE[::-1]),
    }
    dataset = ParsedDataset(write_files(tmp_path, files))
    assert dataset.boxes == {
        "a.png": [("cat", *decode_image(png.getvalue()).image.getbbox())],
        "b.png": [box],
    }
    assert dataset.problem_kinds == ["turned_boxes"]


def test_unreadable_images_and_labels_without_an_image_are_reported(tmp_path):
    files = {
        "a.jpg": encode_seeded_image(0, image_format="GIF"),
        "b.jpg": b"",
        "c.jpg": encode_seeded_image(0)[:-200],
        "d.jpg": "text",
    }
    dataset = ParsedDataset(
        write_files(tmp_path, files | {f"{stem}.xml": build_voc_xml(CAT) for stem in "abe"})
    )
    assert (dataset.boxes, dataset.problem_kinds) == (
        {"a.jpg": [CAT]},
        ["no_image"] + ["unreadable_image"] * 3,
    )


def write_labelled_images(tmp_path, *labels):
    files = {f"{label.strip()}_{index}.jpg": None for index, label in enumerate(labels)}
    return write_files(
        tmp_path,
        files
        | {
            f"{label.strip()}_{index}.xml": build_voc_xml((label, *CAT[1:]))
            for index, label in enumerate(labels)
        },
    )


def list_classes(dataset):
    return sorted(box[0] for boxes in dataset.boxes.values() for box in boxes or [])


@pytest.mark.parametrize("typed", ["cat.", "\uff43\uff41\uff54", "cat\u200b", "cat\xa0"])
def test_unicode_and_punctuation_variants_are_one_class(tmp_path, typed):
    assert list_classes(ParsedDataset(write_labelled_images(tmp_path, "cat", typed))) == ["cat"] * 2


def test_spellings_of_a_class_are_one_class(tmp_path):
    dataset = ParsedDataset(write_labelled_images(tmp_path, "Cat", "cat", "cat ", "RBC"))
    assert (list_classes(dataset), dataset.problem_kinds) == (
        ["RBC", "cat", "cat", "cat"],
        ["class_spelling"] * 2,
    )


@pytest.mark.parametrize(
    ("rules", "expected", "dropped"),
    [
        ({"rename_classes": {"CAT": "pet", "dog": "pet"}}, ["car", "pet", "pet"], 0),
        ({"rename_classes": {"cat": "dog", "dog": "cat"}, "keep_classes": ["car"]}, ["car"], 2),
        ({"drop_classes": ["Car"]}, ["cat", "dog"], 1),
        ({"label_from": r"_(\d)\.jpg", "rename_classes": {0: "zero"}}, ["1", "2", "zero"], 0),
    ],
)
def test_class_rules_apply_again_from_what_is_stored(tmp_path, rules, expected, dropped):
    dataset = ParsedDataset(
        write_labelled_images(tmp_path, "cat", "dog", "car"), **get_class_rules(DataSettings(**rules))
    )
    assert (list_classes(dataset), dataset.problem_kinds) == (expected, ["dropped_class"] * dropped)


def test_a_pattern_that_matches_no_path_raises(tmp_path):
    with pytest.raises(InputError, match=r"--label-from .* such as cat_0\.jpg"):
        ParsedDataset(write_labelled_images(tmp_path, "cat"), label_from="(.*)/")


@pytest.mark.parametrize(
    "labels", [{"a.xml": build_voc_xml(("CAT ", *CAT[1:]))}, {"boxes.csv": "a.jpg,10,20,50,60"}]
)
def test_a_pickled_reader_spells_classes_as_the_model_does(tmp_path, labels):
    source = discover_source(
        DataSettings(data=write_files(tmp_path, {"a.jpg": None} | labels)), classes=["Cat"]
    )
    (box,), _ = pickle.loads(pickle.dumps(source.annotation_reader)).read(
        source.entries.to_pylist()[0], ImageMetadata(*SIZE)
    )
    assert (box["label"], box["area"]) == ("Cat", 1600)


@pytest.mark.parametrize(
    "rules",
    [
        {"rename_classes": {"dgo": "pet"}},
        {"drop_classes": ["dgo"]},
        {"keep_classes": ["cat", "dgo"]},
        {"rename_classes": {"cat": "pet"}, "keep_classes": ["pet", "dgo"]},
    ],
)
def test_a_misspelt_class_in_a_rule_raises(tmp_path, rules):
    with pytest.raises(InputError, match=r"_classes names 'dgo'.* nearest classes are 'dog'"):
        ParsedDataset(write_labelled_images(tmp_path, "cat", "dog"), **rules)


def test_class_rules_hold_when_only_a_new_image_is_read(tmp_path):
    before = ParsedDataset(write_labelled_images(tmp_path, "cat", "dog"), drop_classes=["dog"])
    settings = DataSettings(
        data=write_files(tmp_path, {"b.jpg": None, "b.xml": build_voc_xml(CAT)}), drop_classes=["dog"]
    )
    manifest, _ = build_manifest(discover_source(settings), settings, previous=before.manifest)
    assert len(manifest) == 3
