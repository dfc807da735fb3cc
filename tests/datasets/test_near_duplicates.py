import io
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from support.formats import write_files

from boxscore.core.arrow import with_column
from boxscore.datasets import build_manifest, checking, discover_source
from boxscore.datasets.loader import ImageLoader
from boxscore.settings.data import DataSettings
from boxscore.storage import Directory

SIDE, BOX_SIDE = 96, 20


def build_frame(name, scene, left, top):
    """Return the files of an image with the background `scene` and one box."""
    colours = np.random.default_rng(scene).integers(256, size=(5, 5, 3), dtype=np.uint8)
    image = Image.fromarray(colours).resize((SIDE, SIDE))
    image.paste("grey", (left, top, left + BOX_SIDE, top + BOX_SIDE))
    image.save(file := io.BytesIO(), "JPEG", comment=name)
    box = np.array([left + BOX_SIDE / 2, top + BOX_SIDE / 2, BOX_SIDE, BOX_SIDE]) / SIDE
    return {f"{name}.jpg": file.getvalue(), f"{name}.txt": f"0 {' '.join(map(str, box))}"}


def write_clips(root, clips, frames, directory=""):
    for clip in clips:
        for frame in frames:
            write_files(root, build_frame(f"{directory}{clip}-{frame}", clip, 10 + 2 * frame, 10 + clip))
    write_files(root, {"classes.txt": "box"})


def read_dataset(root, options=None, **arguments):
    settings = DataSettings(data=root, **options or {})
    return build_manifest(discover_source(settings), settings, **arguments)


def get_splits(manifest):
    return dict(zip(manifest["image"].to_pylist(), manifest["split"].to_pylist(), strict=True))


def count_clip_splits(manifest):
    return len({(image.split("-")[0], split) for image, split in get_splits(manifest).items()})


def count_kinds(problems):
    return Counter(problems["kind"].to_pylist())


def test_the_frames_of_a_clip_share_a_split(tmp_path):
    write_clips(tmp_path, range(20), range(10))
    manifest, problems = read_dataset(tmp_path)
    assert count_clip_splits(manifest) == 20
    assert {"train", "val"} <= set(get_splits(manifest).values())
    assert count_kinds(problems) == {"near_duplicate": 180}


def test_the_scenes_of_a_fixed_camera_stay_separate(tmp_path):
    for index in range(49):
        write_files(tmp_path, build_frame(str(index), 0, index % 7 * 12, index // 7 * 12))
    manifest, problems = read_dataset(write_files(tmp_path, {"classes.txt": "box"}))
    assert not count_kinds(problems)
    assert manifest == read_dataset(tmp_path, compare_pixels=False)[0]


def test_a_single_clip_is_still_split(tmp_path):
    write_clips(tmp_path, [0], range(30))
    assert {"train", "val"} <= set(get_splits(read_dataset(tmp_path)[0]).values())


def test_new_frames_join_their_clip_and_move_no_stored_image(tmp_path, tmp_path_factory, monkeypatch):
    write_clips(tmp_path, range(20), range(2))
    cache = checking.SignatureCache(Directory(tmp_path_factory.mktemp("run")))
    previous, problems = read_dataset(tmp_path, signature_cache=cache)
    cache.save_signatures()
    write_clips(tmp_path, range(20), range(2, 6))
    monkeypatch.delattr(checking, "_SignatureStage")  # no stored image is fetched
    manifest, _ = read_dataset(tmp_path, previous=previous, previous_problems=problems, signature_cache=cache)
    assert get_splits(previous).items() <= get_splits(manifest).items()
    assert count_clip_splits(manifest) == 20


def test_a_run_stored_without_grouping_keeps_its_splits(tmp_path):
    write_clips(tmp_path, range(10), range(6))
    previous, _ = read_dataset(tmp_path, compare_pixels=False)
    assert count_clip_splits(previous) > 10
    write_clips(tmp_path, range(10), [6])
    rerun = {"previous": previous, "signature_cache": checking.SignatureCache(Directory(tmp_path / "run"))}
    manifest, problems = read_dataset(tmp_path, **rerun)
    assert get_splits(previous).items() <= get_splits(manifest).items()
    assert count_kinds(problems)["near_duplicate_across_splits"]
    assert count_clip_splits(read_dataset(tmp_path, **rerun, keep_splits=False)[0]) == 10


def test_an_unchanged_dataset_keeps_its_problems_without_a_fetch(tmp_path, monkeypatch):
    write_clips(tmp_path, range(6), range(2))
    pages = [Image.new("L", (8, 8))] * 3
    pages[0].save(tmp_path / "pages.tif", save_all=True, append_images=pages[1:])
    manifest, problems = read_dataset(tmp_path)
    assert count_kinds(problems) == {"near_duplicate": 6, "extra_pages": 1}
    monkeypatch.delattr(ImageLoader, "_fetch_bytes")
    assert read_dataset(tmp_path, previous=manifest, previous_problems=problems) == (manifest, problems)


def test_declared_splits_are_compared_only_on_request_and_never_changed(tmp_path, monkeypatch):
    for frame, split in enumerate(["train", "val", "test"]):
        write_clips(tmp_path, range(4), [frame], f"{split}/")
    manifest, problems = read_dataset(tmp_path, compare_pixels=True)
    assert count_kinds(problems) == {"near_duplicate_across_splits": 8}
    monkeypatch.delattr(checking, "compute_signature")
    assert read_dataset(tmp_path)[0] == manifest


def test_a_training_frame_near_a_declared_test_image_is_not_held_out(tmp_path):
    write_clips(tmp_path, range(30), [0], "test/")
    write_clips(tmp_path, range(40), [1], "train/")
    splits = get_splits(read_dataset(tmp_path)[0])
    assert {splits[f"train/{clip}-1.jpg"] for clip in range(30)} == {"train"}
    assert "val" in splits.values()


@pytest.mark.parametrize(("is_marked", "expected"), [(False, 1), (True, 6)])
def test_an_orientation_that_may_be_from_xmp_is_read_again(tmp_path, is_marked, expected):
    write_clips(tmp_path, [0], [0])
    previous = with_column(read_dataset(tmp_path)[0], "orientation", pa.array([6]))
    manifest, _ = read_dataset(
        tmp_path, previous=previous if is_marked else previous.replace_schema_metadata()
    )
    assert manifest["orientation"].to_pylist() == [expected]
