import base64
import io
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
from IPython.core.formatters import DisplayFormatter
from PIL import Image
from support.blocks import build_model_card, encode_test_image, generate_box, write_images, write_run

from boxscore.artifacts.model_cards import EngineConfig
from boxscore.core.drawing import BOX_COLOUR
from boxscore.core.tiles import Tiles
from boxscore.errors import InputError
from boxscore.inference.predictor import Detection, load
from boxscore.storage import read_file

BOX = (20, 10, 100, 70)
EXPECTED_DETECTIONS = [Detection("red", 1.0, *BOX)]


def test_every_input_type_gives_the_same_box(run, tmp_path):
    data, path = encode_test_image(BOX), tmp_path / "image.png"
    path.write_bytes(data)
    pixels = np.asarray(Image.open(path))
    model, images = load(run.url), [data, path, str(path), path.as_uri(), Image.open(path), pixels]
    assert (
        [model.predict(image) for image in images]
        == model.predict(images)
        == [EXPECTED_DETECTIONS] * len(images)
    )
    assert model.predict(np.stack([pixels, pixels * 0])) == [EXPECTED_DETECTIONS, []]
    assert model.predict([]) == []


def test_results_keep_their_order_for_urls_and_for_frames_that_reuse_a_buffer(run, bucket):
    def iter_frames():
        frame = np.zeros((96, 128, 3), np.uint8)
        for url in urls:
            frame[:] = Image.open(io.BytesIO(read_file(url)))
            yield frame

    data = write_images(bucket, range(40))
    model, urls = load(run.url), [data.get_uri(f"{index}.png") for index in range(40)]
    expected = [[Detection("red", 1.0, *generate_box(index))] for index in range(40)]
    assert model.predict(urls) == model.predict(iter_frames()) == expected


def test_boxes_are_in_the_pixels_of_the_image_as_displayed(run):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    upright = Image.open(io.BytesIO(encode_test_image((160, 80, 800, 560), size_wh=(1024, 768))))
    upright.transpose(Image.Transpose.ROTATE_90).save(file, "JPEG", exif=exif)
    opened = Image.open(file)
    for (detection,) in load(run.url).predict([file.getvalue(), opened]):
        assert detection[2:] == (160, 80, 800, 560)
    assert opened.size == (768, 1024)


def test_min_score_defaults_to_the_model_threshold(tmp_path):
    write_run(tmp_path, build_model_card("strict", threshold=0.9), build_model_card("lenient"))
    low_score_image = encode_test_image(BOX, colour=(0, 0, 153))
    assert load(tmp_path).predict(low_score_image) == []
    assert [detection.label for detection in load(tmp_path, "lenient").predict(low_score_image)] == ["blue"]
    assert [detection.label for detection in load(tmp_path).predict(low_score_image, min_score=0)] == ["blue"]


@pytest.mark.parametrize(
    "image", [b"text", "/absent.jpg", np.zeros((8, 8, 3)), np.zeros((3, 8, 8), np.uint8)]
)
def test_an_invalid_image_raises_input_error(run, image):
    for images in (image, [encode_test_image(), image]):
        with pytest.raises(InputError, match="Cannot score"):
            load(run.url).predict(images)


def test_the_error_for_an_unknown_model_or_engine_names_the_fix(tmp_path):
    write_run(tmp_path, build_model_card("future", engine=EngineConfig(name="quantum")))
    with pytest.raises(InputError, match="Choose from future"):
        load(tmp_path, "past")
    with pytest.raises(InputError, match=r"'quantum'.*Upgrade"):
        load(tmp_path)


@pytest.mark.integration
def test_predict_imports_neither_ray_nor_torch(run):
    script = (
        f"import sys, boxscore; model = boxscore.load({run.url!r});"
        f"print(model.predict({encode_test_image(BOX)!r})[0].label,"
        "{'ray', 'torch', 'duckdb'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "red set()\n"


def test_each_class_has_its_own_threshold(tmp_path):
    write_run(tmp_path, build_model_card("blocks", class_thresholds={"blue": 0.7}))
    model, image = load(tmp_path), np.zeros((96, 128, 3), np.uint8)
    image[:20, :20, 0] = image[50:, 50:, 2] = 153  # a score of 0.6

    def predict_labels(min_score=None):
        return {detection.label for detection in model.predict(image, min_score)}

    assert predict_labels() == {"red"}
    assert predict_labels({"red": 0.7}) == set()
    assert predict_labels({"blue": 0.5}) == predict_labels(0.55) == {"red", "blue"}
    with pytest.raises(InputError, match=r"'green'.*Choose from red, blue"):
        predict_labels({"green": 0.5})


def test_a_tiled_model_finds_small_and_large_objects_in_images_of_any_size(tmp_path):
    write_run(tmp_path, build_model_card("tiled", preprocessing=Tiles(128, 96, scale=1, overlap=32)))
    cases = [((125, 90, 130, 95), (900, 700)), ((3, 4, 9, 8), (20, 10)), ((80, 80, 400, 320), (512, 384))]
    predictions = load(tmp_path).predict([encode_test_image(box, size_wh=size_wh) for box, size_wh in cases])
    assert predictions == [[Detection("red", 1.0, *box)] for box, _ in cases]


def test_a_pickled_model_runs_in_another_process_without_its_run(tmp_path):
    model, image = load(write_run(tmp_path / "run").url), encode_test_image(BOX)
    model.predict([image])  # creates the second engine
    shutil.rmtree(tmp_path / "run")
    script = (
        "import pickle, sys; model, image = pickle.load(sys.stdin.buffer);"
        "pickle.dump([model.predict(image), *model.predict([image])], sys.stdout.buffer)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps((model, image)))
    assert pickle.loads(output) == [EXPECTED_DETECTIONS] * 2


def test_a_prediction_displays_as_its_annotated_image(run, tmp_path):
    (path := tmp_path / "large.png").write_bytes(
        encode_test_image((400, 200, 2000, 1400), size_wh=(2560, 1920))
    )
    model, formatter = load(run.url), DisplayFormatter()
    for prediction in model.predict([path, path.read_bytes(), Image.open(path)]):
        jpeg = formatter.format(prediction)[0]["image/jpeg"]
        image = Image.open(io.BytesIO(jpeg if isinstance(jpeg, bytes) else base64.b64decode(jpeg)))
        assert image.size == (1280, 960)
        assert image.getpixel((998, 400)) == pytest.approx(BOX_COLOUR, abs=30)
        assert image.getpixel((600, 400)) == pytest.approx((255, 0, 0), abs=5)


def test_a_prediction_displays_as_text_once_its_image_is_unavailable(run, tmp_path, monkeypatch):
    monkeypatch.setattr("boxscore.inference.prediction._MAX_RETAINED_BYTES", 100_000)
    (path := tmp_path / "image.png").write_bytes(encode_test_image(BOX))
    model, frame = load(run.url), np.asarray(Image.open(path))
    predictions = [model.predict(image) for image in (path, frame, frame, frame)]
    path.unlink()
    formats = [DisplayFormatter().format(prediction)[0] for prediction in predictions]
    assert ["image/jpeg" in bundle for bundle in formats] == [False, False, True, True]
    assert "label='red'" in formats[0]["text/plain"]
    assert len(pickle.dumps(predictions[-1])) < 500
