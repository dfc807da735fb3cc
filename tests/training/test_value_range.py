import base64
import io
import re

import numpy as np
import pytest
from PIL import Image
from released.make import FIXTURE_DIRECTORY
from support.formats import write_files
from support.in_process_trainer import train_in_process

import boxscore
from boxscore.core.boxes import CORNERS

pytestmark = pytest.mark.integration

GROUND, TARGET = 29_000, 29_200


def write_thermal_dataset(root, image_count):
    rng = np.random.default_rng(0)
    write_files(root, {"classes.txt": "person"})
    for index in range(image_count):
        samples, (left, top) = (
            rng.integers(GROUND, GROUND + 10, (64, 64), np.uint16),
            rng.integers(40, size=2),
        )
        samples[top : top + 24, left : left + 24] = TARGET
        Image.fromarray(samples).save(root / f"{index}.png")
        write_files(root, {f"{index}.txt": f"0 {(left + 12) / 64} {(top + 12) / 64} 0.375 0.375"})
    return root


def assert_report_has_contrast(path):
    thumbnails = re.findall(r"image/jpeg;base64,([\w+/=]+)", path.read_text())
    assert thumbnails
    for thumbnail in thumbnails:
        assert np.ptp(np.asarray(Image.open(io.BytesIO(base64.b64decode(thumbnail))))) > 200


def test_inspect_shows_a_narrow_range_with_full_contrast(tmp_path):
    boxscore.inspect(write_thermal_dataset(tmp_path / "data", 2), out=tmp_path / "out")
    assert_report_has_contrast(tmp_path / "out/report.html")


def test_the_range_of_the_training_images_is_stored_and_used_everywhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train_in_process(monkeypatch)
    data = write_thermal_dataset(tmp_path / "labelled", 40)
    recipe = (FIXTURE_DIRECTORY / "inputs/tiny.yaml").read_text()
    write_files(tmp_path, {"tiny.yaml": recipe.replace("epochs: 40", "epochs: 20")})
    boxscore.train("tiny.yaml")
    model = boxscore.load("run")
    assert model.card.preprocessing.value_range == (GROUND, TARGET)
    assert (
        boxscore.query("run", "FROM summary WHERE model = 'tiny' AND split = 'train'")["mean_iou"][0].as_py()
        > 0.5
    )
    assert_report_has_contrast(tmp_path / "run/report.html")
    assert boxscore.train("tiny.yaml", dry_run=True) == "Nothing is left to train."

    boxscore.score(data, run="run", out="scores", draw="drawn")
    [row] = boxscore.query("scores", "FROM predictions WHERE image = '0.png'").to_pylist()
    image = Image.open(data / "0.png")
    for source in (data / "0.png", image, np.asarray(image)):
        assert model.predict(source, 0)[0][2:] == pytest.approx([row[corner] for corner in CORNERS], abs=0.1)
    assert np.median(np.asarray(Image.open("drawn/tiny/0.png"))) < 20
