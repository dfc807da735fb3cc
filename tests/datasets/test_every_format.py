"""A dataset yields the same manifest in every format and storage backend."""

import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.formats import SIZE, WRITERS, ParsedDataset, as_caltech, encode_seeded_image, write_files

from boxscore.artifacts.tables import write_table
from boxscore.storage import Directory

pytestmark = pytest.mark.integration

CLASSES = ["cat", "no", "traffic light", 'a, "b" <c>', "Größe", "12"]


@st.composite
def datasets(draw, *, class_is_directory=False):
    images = {}
    for index in range(draw(st.integers(2, 6))):
        size = draw(st.integers(20, 120)), draw(st.integers(20, 120))
        directory = draw(st.sampled_from(["train/", "val/", "a b/", "a b/c.d/", ""]))
        name = draw(st.sampled_from([f"{index}.jpg", f"photo {index}.v2.JPG", f"é{index}.png"]))
        labels = st.sampled_from(CLASSES)
        if class_is_directory:
            directory, name = f"{CLASSES[index % 3]}/", f"image_{index // 3:04d}.jpg"
            labels = st.just(directory[:-1])
        boxes = []
        for _ in range(draw(st.integers(1 if index == 0 else 0, 3))):
            left, top = (draw(st.integers(0, 4 * side - 12)) for side in size)
            right, bottom = draw(st.integers(left + 8, 4 * size[0])), draw(st.integers(top + 8, 4 * size[1]))
            boxes.append((draw(labels), left / 4, top / 4, right / 4, bottom / 4))
        images[f"images/{directory}{name}"] = size, [*dict.fromkeys(boxes)]
    return images


def encode_images(images):
    return {image: encode_seeded_image(image, size) for image, (size, _) in images.items()}


def assert_equal_manifests(root, images, writers):
    parsed = {
        name: ParsedDataset(write_files(root / name, encode_images(images) | writer(images)))
        for name, writer in writers.items()
    }
    assert [dataset.source.format for dataset in parsed.values()] == [*writers]
    write_table(Directory(root / "inspected"), "manifest", parsed["voc"].manifest)
    parsed["manifest"] = ParsedDataset(root / "inspected")
    parsed["zip"] = ParsedDataset(shutil.make_archive(root / "packed", "zip", root, "coco"))
    image_columns = ["image", "content_hash", "split", "width", "height"]
    for name, dataset in parsed.items():
        assert dataset.boxes == {image: boxes for image, (_, boxes) in images.items()}, name
        assert dataset.manifest.select(image_columns) == parsed["voc"].manifest.select(image_columns), name
        assert dataset.problem_kinds == [], name


@given(images=datasets())
def test_every_format_yields_the_same_manifest(tmp_path_factory, images):
    assert_equal_manifests(tmp_path_factory.mktemp("formats"), images, WRITERS)


@settings(max_examples=8)
@given(images=datasets(class_is_directory=True))
def test_caltech_yields_the_same_manifest(tmp_path_factory, images):
    assert_equal_manifests(tmp_path_factory.mktemp("formats"), images, WRITERS | {"caltech": as_caltech})


SMALL = {f"images/{split}/a[1].jpg": (SIZE, [(split, 10, 20, 50, 60)]) for split in ("train", "val")}


@pytest.mark.parametrize("name", WRITERS)
def test_s3_is_listed_once_and_each_file_fetched_once(name, bucket, tmp_path, monkeypatch):
    write_files(tmp_path, encode_images(SMALL) | WRITERS[name](SMALL))
    keys = Directory(tmp_path).list_files()["path"].to_pylist()
    for key in keys:
        Directory(bucket).write(key, (tmp_path / key).read_bytes())
    calls = Counter()
    for method in ("iter_files", "read"):

        def count_call(directory, key="", method=method, original=getattr(Directory, method)):  # noqa: B008
            calls[method, key] += 1
            return original(directory, key)

        monkeypatch.setattr(Directory, method, count_call)
    assert ParsedDataset(bucket).boxes == {image: boxes for image, (_, boxes) in SMALL.items()}
    assert calls == {("iter_files", ""): 1} | {("read", key): 1 for key in keys}
    assert ParsedDataset(bucket, include="images/val/**").boxes == {
        "images/val/a[1].jpg": [("val", 10, 20, 50, 60)]
    }


def test_a_zip_on_s3(bucket, tmp_path):
    write_files(tmp_path / "set", encode_images(SMALL) | WRITERS["yolo"](SMALL))
    shutil.make_archive(tmp_path / "set", "zip", tmp_path / "set")
    Directory(bucket).write("set.zip", (tmp_path / "set.zip").read_bytes())
    assert ParsedDataset(f"{bucket}/set.zip").boxes == ParsedDataset(tmp_path / "set").boxes


@pytest.mark.parametrize(
    ("directory", "name", "images", "labelled", "boxes"),
    [
        ("pets", "voc", 3773, 3671, 3672),
        ("airplanes", "csv", 800, 799, 800),
        ("bccd", "voc", 364, 364, 4888),
        ("raccoon", "voc", 200, 200, 217),
        ("coco", "coco", 50, 50, 382),
        ("tumor_yolo", "yolo", 58, 58, 62),
    ],
)
def test_public_datasets_need_no_flag(real_data, directory, name, images, labelled, boxes):
    dataset = ParsedDataset(real_data / directory)
    labelled_boxes = [image_boxes for image_boxes in dataset.boxes.values() if image_boxes is not None]
    assert (dataset.source.format, len(dataset.rows), len(labelled_boxes)) == (name, images, labelled)
    assert sum(map(len, labelled_boxes)) + dataset.problem_kinds.count("empty_box") == boxes
    assert {"train", "val", "test"} <= set(dataset.splits.values())


@pytest.mark.parametrize(
    ("directory", "options"),
    [
        ("airplanes", {"annotations": "airplanes_pyimagesearch.csv"}),
        ("airplanes", {"format": "caltech"}),
        ("raccoon", {"format": "csv"}),
    ],
)
def test_public_sources_of_the_same_boxes_agree_to_a_pixel(real_data, directory, options):
    first, other = ParsedDataset(real_data / directory), ParsedDataset(real_data / directory, **options)
    assert first.boxes.keys() == other.boxes.keys()
    for image, boxes in first.boxes.items():
        for box, other_box in zip(boxes or [], other.boxes[image] or [], strict=True):
            assert box[0] == other_box[0]
            np.testing.assert_allclose(box[1:], other_box[1:], atol=1)


def test_pets_paths_give_37_breeds(real_data):
    dataset = ParsedDataset(real_data / "pets", label_from=r"([^/]+)_\d+\.jpg", include="images/*_1??.jpg")
    assert len({box[0] for boxes in dataset.boxes.values() for box in boxes or []}) == 37
