from collections import Counter

import pyarrow as pa
import pytest
from support.formats import ParsedDataset, build_voc_xml, encode_seeded_image, write_files

from boxscore.datasets.splits import assign_missing_splits
from boxscore.settings.data import DataSettings


def assign_splits(images, declared=None, contents=None, **options):
    table = {
        "image": images,
        "content_hash": contents or images,
        "split": pa.array(declared or [None] * len(images), pa.string()),
        "count": [1] * len(images),
    }
    return [*assign_missing_splits(pa.table(table), DataSettings(**options))]


def generate_names(count):
    return [f"video{index % 50}/{index}.jpg" for index in range(count)]


def test_splits_are_80_10_10_and_new_images_move_no_old_ones():
    splits = assign_splits(generate_names(5000))
    assert Counter(splits) == pytest.approx({"train": 4000, "val": 500, "test": 500}, abs=70)
    assert assign_splits(generate_names(300)) == splits[:300]
    assert assign_splits(generate_names(300), split_seed=1) != splits[:300]


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        (["train", "val", "test"], [{"train"}, {"val"}, {"test"}]),
        (["train", "test"], [{"train", "val"}, {"test"}]),
        (["train", "val"], [{"train", "test"}, {"val"}]),
        ([None, "test"], [{"train", "val"}, {"test"}]),
        ([None, "train", "val", "test"], [{"train"}, {"train"}, {"val"}, {"test"}]),
        (["val", "test"], [{"train", "val"}, {"test"}]),
        (["val"], [{"train", "val", "test"}]),
    ],
)
def test_declared_splits_are_kept_and_missing_ones_assigned(declared, expected):
    splits = assign_splits(generate_names(100 * len(declared)), declared * 100)
    assert [set(splits[start :: len(declared)]) for start in range(len(declared))] == expected


def test_copies_stay_together_whatever_their_names():
    splits = assign_splits(generate_names(400), contents=generate_names(200) * 2)
    assert splits[:200] == splits[200:]
    splits = assign_splits(
        generate_names(400), [None] * 200 + ["test"] * 100 + [None] * 100, generate_names(200) * 2
    )
    assert set(splits[:100]) == {"test"}


@pytest.mark.parametrize("split_by", ["folder", r"video(\d+)"])
def test_groups_stay_together(split_by):
    splits = assign_splits(generate_names(500), split_by=split_by)
    assert splits == splits[:50] * 10
    assert set(splits) == {"train", "val", "test"}


def test_roboflows_augmented_copies_stay_together():
    splits = assign_splits([f"train/{index % 100}_jpg.rf.{index:032x}.jpg" for index in range(300)])
    assert splits == splits[:100] * 3


@pytest.mark.parametrize("count", [2, 3, 5])
def test_a_tiny_dataset_gets_a_train_and_a_val(count):
    for seed in range(300):
        assert {"train", "val"} <= set(assign_splits(generate_names(count), split_seed=seed))


def test_copies_that_span_declared_splits_are_reported(tmp_path):
    files = {"train/a.jpg": encode_seeded_image(0), "val/b.jpg": encode_seeded_image(0)}
    files |= dict.fromkeys(["train/a.xml", "val/b.xml"], build_voc_xml(("cat", 1, 1, 9, 9)))
    dataset = ParsedDataset(write_files(tmp_path, files))
    assert (dataset.problem_kinds, dataset.problems["path"].to_pylist()) == (
        ["copy_across_splits"],
        ["val/b.jpg"],
    )


def test_a_val_split_equal_to_train_is_reassigned(tmp_path):
    files = {"data.yaml": "names: [cat]\ntrain: images\nval: images"}
    for index in range(6):
        files |= {f"images/{index}.jpg": None, f"labels/{index}.txt": "0 0.5 0.5 0.2 0.2"}
    dataset = ParsedDataset(write_files(tmp_path, files))
    assert {"train", "val"} <= set(dataset.splits.values())
    assert dataset.problem_kinds == ["in_two_splits"] * 6
