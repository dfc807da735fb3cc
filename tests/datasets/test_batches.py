"""The result of reading a dataset does not depend on the sizes of batches and chunks."""

import json

import pytest
from support.formats import SIZE, WRITERS, ParsedDataset, encode_seeded_image, write_files

from boxscore.core import spill
from boxscore.datasets import build_spilled_manifest, near_duplicates
from boxscore.datasets.annotations import decoding
from boxscore.datasets.pairing import image_index
from boxscore.datasets.summary import append_class_problems, describe_dataset
from boxscore.errors import InputError
from boxscore.settings.data import DataSettings


def use_small_batches(monkeypatch):
    monkeypatch.setattr(spill, "BATCH_ROWS", 4)
    monkeypatch.setattr(image_index, "_NAME_BATCH_SIZE", 3)
    monkeypatch.setattr(near_duplicates, "_ROWS_PER_PARTITION", 5)
    monkeypatch.setattr(decoding, "_CHUNK_BYTES", 40)


def write_dataset(root, format_name):
    """Write images that share names, near-duplicates, a second spelling, unlabelled images and a link."""
    keys = [f"images/{directory}/{index}.jpg" for directory in ("a", "train", "z") for index in range(6)]
    labelled = {
        key: (SIZE, [("Dog" if index == 9 else ["cat", "dog"][index % 2], 10, 20, 50, 60)])
        for index, key in enumerate(keys)
        if index % 5
    }
    files = {key: encode_seeded_image(index % 8, quality=80 + index) for index, key in enumerate(keys)}
    files |= WRITERS[format_name](labelled)
    write_files(root, files)
    (root / "images/z/link.jpg").symlink_to(root / keys[1])
    return str(root)


@pytest.mark.parametrize("format_name", ["yolo", "voc", "coco", "csv"])
def test_small_batches_give_the_same_dataset(tmp_path, monkeypatch, format_name):
    data = write_dataset(tmp_path, format_name)
    expected = ParsedDataset(data)
    assert {"duplicate_link", "class_spelling", "near_duplicate"} <= set(expected.problem_kinds)
    use_small_batches(monkeypatch)
    actual = ParsedDataset(data)
    assert actual.source.entries.equals(expected.source.entries)
    assert (actual.manifest, actual.problems) == (expected.manifest, expected.problems)
    manifest, problems = build_spilled_manifest(actual.source, DataSettings(data=data))
    assert describe_dataset(manifest, append_class_problems(manifest, problems)) == describe_dataset(
        expected.manifest, append_class_problems(expected.manifest, problems)
    )


def test_small_batches_give_the_same_joined_dataset(tmp_path, monkeypatch):
    first, second = write_dataset(tmp_path / "b", "yolo"), write_dataset(tmp_path / "a", "yolo")
    options = {"more_data": [second], "labelled_classes": [f"{second}=cat"]}
    expected = ParsedDataset(first, **options)
    use_small_batches(monkeypatch)
    actual = ParsedDataset(first, **options)
    assert (actual.manifest, actual.problems) == (expected.manifest, expected.problems)
    assert actual.source.entries["image"].to_pylist() == sorted(actual.rows)


def test_a_coco_array_is_split_only_between_its_items(tmp_path, monkeypatch):
    use_small_batches(monkeypatch)
    decoys = {"note": '"}, {"' * 9, "parts": [{"x": 1}] * 9}
    boxes = [{"image_id": 1, "category_id": 1, "bbox": [x, 0, 9, 9], **decoys} for x in range(8)]
    dataset = {"images": [{"id": 1, "file_name": "a.jpg"}], "categories": [{"id": 1, "name": "cat"}]}
    write_files(tmp_path, {"a.jpg": encode_seeded_image(0)})
    (tmp_path / "labels.json").write_text(json.dumps(dataset | {"annotations": boxes}))
    assert ParsedDataset(str(tmp_path)).boxes == {"a.jpg": [("cat", x, 0, x + 9, 9) for x in range(8)]}
    boxes[6]["bbox"] = "none"
    (tmp_path / "labels.json").write_text(json.dumps(dataset | {"annotations": boxes}))
    with pytest.raises(InputError, match=r"at `\$\.annotations\[6\]\.bbox`"):
        ParsedDataset(str(tmp_path))
