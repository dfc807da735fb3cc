"""The splits that a dataset inherits from the runs that training continues from."""

import io
import shutil

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from support.formats import write_files

from boxscore.artifacts.execution import open_execution
from boxscore.artifacts.tables import write_table
from boxscore.datasets import build_manifest, discover_source
from boxscore.datasets.checking import SignatureCache
from boxscore.datasets.seen_images import AncestorImages
from boxscore.datasets.splits import assign_missing_splits
from boxscore.settings.data import DataSettings
from boxscore.storage import Directory

SEEDS = range(40)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_images(root, seeds, prefix="", side=96, labels="0 0.3 0.3 0.2 0.2", classes="box\nother"):
    """Write `{prefix}{seed}.jpg`. Images of one seed are copies if `side` is equal, else near-duplicates."""
    files = {"classes.txt": classes}
    for seed in seeds:
        colours = np.random.default_rng(seed).integers(256, size=(5, 5, 3), dtype=np.uint8)
        Image.fromarray(colours).resize((side, side)).save(file := io.BytesIO(), "JPEG")
        files |= {f"{prefix}{seed}.jpg": file.getvalue(), f"{prefix}{seed}.txt": labels}
    write_files(Directory(root).url, files)


def write_run(name, *parents, has_signatures=True, **options):
    """Store the tables of the dataset `name` as `train` does. Return the splits by seed, and the problems."""
    run, settings = Directory(f"runs/{name}"), DataSettings(data=name, **options)
    source, cache = discover_source(settings), SignatureCache(run)
    with open_execution(run, "train", settings, source.root, overwrite=False):
        ancestors = AncestorImages([Directory(f"runs/{parent}") for parent in parents], run, keep_stored=True)
        manifest, problems = build_manifest(
            source,
            settings,
            compare_pixels=True,
            signature_cache=cache,
            inherit_splits=ancestors.inherit_splits,
        )
        write_table(run, "manifest", manifest)
        ancestors.save_images()
        if has_signatures:
            cache.save_signatures()
    rows = manifest.to_pylist()
    return {int(row["image"].rpartition("/")[2].removesuffix(".jpg")): row["split"] for row in rows}, problems


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"side": 80},
        {"side": 80, "labels": "0 0.3 0.3 0.2 0.2\n1 0.7 0.7 0.2 0.2\n1 0.7 0.2 0.2 0.2"},
        {"side": 80, "classes": "renamed"},
    ],
    ids=["copied", "resized", "resized with a new class", "resized with a renamed class"],
)
def test_moved_images_keep_their_splits_whatever_the_seed(changes):
    write_images("first", SEEDS)
    expected, _ = write_run("first")
    assert set(expected.values()) == {"train", "val", "test"}
    shutil.rmtree("first")
    write_images("second", SEEDS, "moved/", **changes)
    assert write_run("second", "first", split_seed=1)[0] == expected


def test_a_run_without_signatures_is_compared_through_its_dataset(capsys):
    write_images("first", SEEDS)
    expected, _ = write_run("first", has_signatures=False)
    for name in ("second", "third"):
        write_images(name, SEEDS, side=80)
    assert write_run("second", "first")[0] == expected
    assert "cannot be read" not in capsys.readouterr().err
    shutil.rmtree("first")
    write_run("third", "first")
    assert "40 images of" in capsys.readouterr().err


def test_the_images_of_a_deleted_grandparent_override_declared_splits():
    write_images("first", SEEDS)
    first_splits, _ = write_run("first")
    write_images("second", range(100, 110))
    write_run("second", "first")
    for directory in ("first", "runs/first"):
        shutil.rmtree(directory)
    write_images("third", range(200, 205), "train/")
    write_images("third", range(205, 210), "val/")
    write_images("third", [*SEEDS, 210], "test/", side=80)
    splits, problems = write_run("third", "second")
    assert {seed: splits[seed] for seed in SEEDS} == first_splits
    assert (splits[200], splits[205], splits[210]) == ("train", "val", "test")
    moved_count = sum(split != "test" for split in first_splits.values())
    assert problems["kind"].to_pylist() == ["inherited_split"] * moved_count

    shutil.rmtree("runs/second")  # a rerun uses the run's own copy
    assert write_run("third")[0] == splits


def assign_splits(images, inherited, **options):
    columns = {"image": images, "content_hash": images, "count": [1] * len(images)}
    columns |= {
        "split": pa.nulls(len(images), pa.string()),
        "inherited_split": pa.array(inherited, pa.string()),
    }
    return [*assign_missing_splits(pa.table(columns), DataSettings(**options))]


def test_a_new_image_joins_the_group_of_a_training_image():
    images = [f"video{index % 50}/{index}.jpg" for index in range(150)]
    splits = assign_splits(images, ["train"] * 40 + [None] * 110, split_by="folder")
    assert splits == splits[:50] * 3 and set(splits[:40]) == {"train"} and "val" in splits


def test_an_empty_val_split_is_not_filled_with_training_images():
    assert assign_splits([f"{index}.jpg" for index in range(50)], ["train"] * 50) == ["train"] * 50
