import numpy as np
import pytest
from PIL import Image
from support.formats import ParsedDataset, write_files

from boxscore.datasets.synthetic.sprites import draw_default_sprites
from boxscore.errors import InputError
from boxscore.settings.synth import SynthSettings
from boxscore.storage import Directory
from boxscore.workflows.synth import synth


def generate_dataset(out, **options):
    synth(SynthSettings(out=out, **{"count": 6} | options))
    return {path.relative_to(out): path.read_bytes() for path in out.rglob("*") if path.is_file()}


def test_the_default_sprites_fill_60_by_100_pixels():
    assert [(sprite.size, sprite.getbbox()) for sprite in draw_default_sprites().values()] == [
        ((60, 100), (0, 0, 60, 100))
    ] * 2


def test_images_have_from_one_to_objects_sprites(tmp_path):
    generate_dataset(tmp_path, count=40, objects=4)
    dataset = ParsedDataset(tmp_path)
    assert {len(boxes) for boxes in dataset.boxes.values()} == {1, 2, 3, 4}
    assert {box[0] for boxes in dataset.boxes.values() for box in boxes} == {"sailor", "scout"}
    assert (len(dataset.rows), dataset.problem_kinds) == (40, [])


def test_boxes_are_tight_around_a_custom_sprite(tmp_path):
    sprite = Image.new("RGBA", (90, 90))
    sprite.paste("white", (20, 10, 60, 70))
    for name, image in (("sprites/a & b.png", sprite), ("backgrounds/night.png", Image.new("RGB", (64, 64)))):
        (tmp_path / name).parent.mkdir()
        image.save(tmp_path / name)
    generate_dataset(tmp_path / "out", sprites=tmp_path / "sprites", backgrounds=tmp_path / "backgrounds")
    for image, boxes in ParsedDataset(tmp_path / "out").boxes.items():
        bright = Image.fromarray(np.asarray(Image.open(tmp_path / "out" / image).convert("L")) > 128)
        assert boxes == [("a & b", *bright.getbbox())]


def test_the_seed_determines_the_files_and_a_rerun_writes_only_what_is_missing(tmp_path):
    files = generate_dataset(tmp_path / "a")
    assert generate_dataset(tmp_path / "b") == files != generate_dataset(tmp_path / "c", seed=1)
    before = Directory(tmp_path / "a").list_files()
    assert generate_dataset(tmp_path / "a") == files
    assert Directory(tmp_path / "a").list_files() == before
    (tmp_path / "a/images/000002.jpg").unlink()
    (tmp_path / "a/annotations/000005.xml").unlink()
    assert generate_dataset(tmp_path / "a") == files


def test_restoring_a_deleted_image_keeps_its_edited_annotation(tmp_path):
    generate_dataset(tmp_path)
    (tmp_path / "images/000002.jpg").unlink()
    (tmp_path / "annotations/000002.xml").write_text("edited")
    generate_dataset(tmp_path)
    assert (tmp_path / "images/000002.jpg").exists()
    assert (tmp_path / "annotations/000002.xml").read_text() == "edited"


@pytest.mark.integration
def test_several_processes_draw_the_same_files_as_one(tmp_path, monkeypatch):
    monkeypatch.setattr("boxscore.workflows.synth._SECONDS_PER_IMAGE", 1)
    monkeypatch.setattr("boxscore.runtime.cluster.count_local_cpus", lambda: 1)
    single_process_files = generate_dataset(tmp_path / "a", count=20, objects=3)
    monkeypatch.setattr("boxscore.runtime.cluster.count_local_cpus", lambda: 2)
    assert generate_dataset(tmp_path / "b", count=20, objects=3) == single_process_files


@pytest.mark.parametrize(
    ("options", "message"), [({"seed": 1}, "other settings"), ({"count": 3}, "more than 3")]
)
def test_another_dataset_is_not_overwritten(tmp_path, options, message):
    files = generate_dataset(tmp_path)
    with pytest.raises(InputError, match=message):
        generate_dataset(tmp_path, **options)
    assert generate_dataset(tmp_path) == files


def test_a_directory_of_other_files_is_not_modified(tmp_path):
    with pytest.raises(InputError, match=r"other files, such as images/000000\.jpg"):
        generate_dataset(write_files(tmp_path, {"images/000000.jpg": "mine"}))
    assert [path.read_text() for path in tmp_path.rglob("*.*")] == ["mine"]


def test_sprites_can_keep_their_size_in_a_few_scenes(tmp_path):
    generate_dataset(tmp_path, count=12, vary_size=False, scenes=2)
    dataset = ParsedDataset(tmp_path)
    assert {(right - left, bottom - top) for [(_, left, top, right, bottom)] in dataset.boxes.values()} == {
        (60, 100)
    }
    pixels = [np.asarray(Image.open(tmp_path / image)) for image in sorted(dataset.boxes)]
    assert [(pixels[0] == other).mean() > 0.8 for other in pixels] == [True, False] * 6


def test_the_image_and_object_sizes_are_settings(tmp_path):
    generate_dataset(tmp_path, count=3, objects=9, width=1200, height=900, object_size=20)
    boxes = np.array([box[1:] for boxes in ParsedDataset(tmp_path).boxes.values() for box in boxes])
    sides = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1))
    assert Image.open(tmp_path / "images/000000.jpg").size == (1200, 900)
    assert 15 <= sides.min() < sides.max() <= 29
    assert (boxes[:, 2:].max(0) > (500, 350)).all()


def test_an_object_that_does_not_fit_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"84×140 pixels.*500×100"):
        generate_dataset(tmp_path, height=100)
