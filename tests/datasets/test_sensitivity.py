"""Detection of the classes that a flip or a colour jitter would change, from the images alone."""

from contextlib import nullcontext

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image, ImageDraw
from support.training import SINGLE_PROCESS, TINY, build_local_cache

from boxscore.artifacts.schemas import MANIFEST
from boxscore.core.boxes import CORNERS
from boxscore.core.images import compute_content_hash
from boxscore.datasets.box_crops import load_box_crops
from boxscore.datasets.sensitivity import SensitiveClasses, select_sensitive_classes
from boxscore.models.weights import load_user_weights
from boxscore.settings.presets import Preset
from boxscore.storage import Directory
from boxscore.training import loop
from boxscore.training.config import TrainingData
from boxscore.training.requested_models import RequestedModels
from boxscore.training.run_plan import RunPlan

SIDE = 64
LEFT, RIGHT = [(0, 0.5), (1, 0), (1, 1)], [(1, 0.5), (0, 0), (0, 1)]
UP, SQUARE = [(0.5, 0), (0, 1), (1, 1)], [(0, 0), (1, 0), (1, 1), (0, 1)]
RED, DARK_RED, BLUE, WHITE = (220, 60, 60), (175, 48, 48), (60, 60, 220), (240, 240, 240)


def draw_dataset(directory, shapes, image_count):
    """Write images with one object each, and return their manifest rows. The last 30% are `val`.

    `shapes` has a polygon, a colour and optionally a range of horizontal positions for each class.
    """
    rng, rows = np.random.default_rng(0), []
    for index in range(image_count):
        polygon, color, *x_range = shapes[label := index % len(shapes)]
        size_wh = rng.integers(18, 26, 2)
        origin = ((SIDE - size_wh) * [rng.uniform(*x_range), rng.uniform()]).round()
        image = Image.fromarray(rng.integers(0, 110, (4, 4, 3), np.uint8)).resize((SIDE, SIDE))
        ImageDraw.Draw(image).polygon((origin + polygon * (size_wh - 1)).flatten().tolist(), color)
        image.save(path := directory / f"{index}.png")
        box = dict(zip(CORNERS, [*origin, *origin + size_wh], strict=True))
        objects = [box | {"label": "abcdef"[label], "ignore": False}]
        rows.append(
            {"image": path.name, "content_hash": compute_content_hash(path.read_bytes()), "objects": objects}
            | {"width": SIDE, "height": SIDE, "split": "train" if index < 0.7 * image_count else "val"}
        )
    return rows


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ([(LEFT, RED), (RIGHT, RED), (UP, RED)], SensitiveClasses(flip=("a", "b"))),
        ([(UP, RED, 0, 0.4), (UP, RED, 0.6, 1), (SQUARE, RED)], SensitiveClasses(flip=("a", "b"))),
        ([(UP, RED), (UP, DARK_RED), (UP, BLUE)], SensitiveClasses(color=("a", "b"))),
        ([(LEFT, RED), (UP, RED)], SensitiveClasses()),
        ([(LEFT, RED), (SQUARE, DARK_RED)], SensitiveClasses()),
        ([(LEFT, RED), (LEFT, RED)], SensitiveClasses()),
    ],
    ids=["mirror images", "sides of the image", "shades", "no mirror class", "shade and shape", "identical"],
)
def test_only_classes_that_an_augmentation_swaps_are_sensitive(tmp_path, shapes, expected):
    rows = pa.Table.from_pylist(draw_dataset(tmp_path, shapes, 20 * len(shapes)), MANIFEST)
    assert select_sensitive_classes(Directory(tmp_path), rows, None) == expected


def test_the_sample_has_every_class_and_spreads_over_the_images(tmp_path):
    rows = draw_dataset(tmp_path, [(UP, RED)], 40)
    box = rows[0]["objects"][0]
    rows[0]["objects"] *= 100
    rows[39]["objects"] += [box | {"label": "rare"}, box | {"label": "ignored", "ignore": True}]
    crops = load_box_crops(Directory(tmp_path), pa.Table.from_pylist(rows, MANIFEST), None)
    assert crops.labels.tolist() == ["a"] * 32 + ["rare"]
    expected_x = [(row["objects"][0]["xmin"] + row["objects"][0]["xmax"]) / SIDE - 1 for row in rows[:32]]
    np.testing.assert_allclose(crops.center_x[:32], expected_x)


@pytest.mark.integration
def test_default_augmentation_preserves_mirror_classes_and_shades(tmp_path):
    rows = draw_dataset(tmp_path, [(LEFT, WHITE), (RIGHT, WHITE), (UP, RED), (UP, DARK_RED)], 160)
    root, data = Directory(tmp_path), TrainingData(pa.Table.from_pylist(rows, MANIFEST))
    # 24 epochs have the full augmentation strength.
    preset = Preset(backbone=TINY, recipe={"size": SIDE, "epochs": 24, "frozen_stride": 0})
    requested = RequestedModels({"toy": preset}, load_user_weights(["random"], ["toy"]), [], {})
    (job,) = RunPlan(requested, data, {}, Directory(tmp_path / "run")).build_jobs(root)
    config, splits = job.config, build_local_cache(root, data, job.config.resize)
    assert config.sensitive_classes == SensitiveClasses(flip=("a", "b"), color=("c", "d"))

    state = loop.initialize_state(config, None, SINGLE_PROCESS.device)
    loop.fit_model(state, config, splits, SINGLE_PROCESS, loop.Observer())
    result = loop.evaluate_model(state.network, splits.val, config, SINGLE_PROCESS, nullcontext)
    assert result.metrics.map50 >= 0.95
