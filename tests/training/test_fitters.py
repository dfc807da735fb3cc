"""The feature cache, epochs with a fixed step count, and R-CNN's hard negative mining."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
import torch
from PIL import Image
from support.training import SINGLE_PROCESS, TINY, build_local_cache, create_synthetic_dataset

from boxscore.core.boxes import Detections
from boxscore.models.classic.regions import RegionEngine, propose_regions
from boxscore.models.presets import resolve_preset
from boxscore.models.weights import fetch_hub_weights
from boxscore.settings.presets import Preset
from boxscore.training import features, loop
from boxscore.training.blocks import load_first_images
from boxscore.training.collectives import DistributedContext
from boxscore.training.config import resolve_training_config
from boxscore.training.features import compute_feature_cache
from boxscore.training.step import TrainingStep

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    root, data = create_synthetic_dataset(tmp_path_factory.mktemp("sprites"), 80)
    data.train = data.train[:48]
    return root, data


def prepare_training(dataset, weights=None, **preset):
    root, data = dataset
    config = resolve_training_config("mine", resolve_preset("mine", {"mine": Preset(**preset)}), data, "")
    return (
        loop.initialize_state(config, weights, SINGLE_PROCESS.device),
        config,
        build_local_cache(root, data, config.resize),
    )


def fit_history(state, config, cache):
    loop.fit_model(state, config, cache, SINGLE_PROCESS, loop.Observer())
    return state.history


@pytest.mark.parametrize("head", ["perceptron", "dense"])
def test_cached_features_are_computed_once_and_give_the_same_losses(dataset, monkeypatch, head):
    preset = {"like": "classic-vgg16", "backbone": TINY, "head": head, "recipe": {"size": 64, "epochs": 4}}
    state, config, cache = prepare_training(dataset, **preset)
    recorded = []
    state.network.backbone.register_forward_hook(lambda _, images, maps: recorded.append(len(maps[-1])))
    cached_history = fit_history(state, config, cache)
    assert (
        sum(recorded) == 48 + cache.val.partition.image_count + 1
    )  # and the trial pass that finds batch norms to fold

    monkeypatch.setattr(features, "_MAX_CACHE_BYTES", 1000)
    state, config, cache = prepare_training(dataset, **preset)
    state.network.backbone.register_forward_hook(lambda _, images, maps: recorded.append(len(maps[-1])))
    uncached_history = fit_history(state, config, cache)
    assert sum(recorded) > 5 * 48
    assert cached_history[-1]["train_loss"] < cached_history[0]["train_loss"]
    for name in ("train_loss", "val_loss"):
        assert [row[name] for row in cached_history] == pytest.approx(
            [row[name] for row in uncached_history], rel=1e-3
        )


def test_epoch_steps_continue_through_the_images_with_step_decay(dataset, monkeypatch):
    recorded = []
    monkeypatch.setattr(
        TrainingStep, "__call__", lambda _, images, *rest: recorded.extend(images.numpy()) or 0
    )
    drop = {"every": 2, "factor": 0.2, "lowest": 1e-4}
    recipe = {"size": 64, "epochs": 4, "epoch_steps": 3, "batch_size": 8, "rate_drop": drop}
    history = fit_history(*prepare_training(dataset, like="classic-cnn", backbone=TINY, recipe=recipe))
    first, second = ([image.tobytes() for image in part] for part in (recorded[:48], recorded[48:]))
    assert len(set(first)) == 48 and sorted(first) == sorted(second) and first != second
    assert [row["learning_rate"] for row in history] == pytest.approx([1e-3, 2e-4, 2e-4, 1e-4])


def test_rcnn_learns_to_localize_and_classify_sprites(tmp_path):
    (tmp_path / "backgrounds").mkdir()
    Image.new("RGB", (64, 64), "seagreen").save(tmp_path / "backgrounds/plain.png")
    root, data = create_synthetic_dataset(tmp_path / "data", 40, backgrounds=tmp_path / "backgrounds")
    data.train, data.val = data.train[:20], data.train[20:26]
    weights = fetch_hub_weights("rcnn", resolve_preset("rcnn", {}).backbone).data
    preset = {
        "like": "rcnn",
        "recipe": {"size": 160, "flip": False},
        "options": {"proposals": 60, "crop": 64},
    }
    [row] = fit_history(*prepare_training((root, data), weights, **preset))
    assert row["val_iou"] > 0.85 and row["val_accuracy"] == 1


def test_regions_are_deterministic_and_crop_boxes_map_to_the_image(dataset):
    state, config, cache = prepare_training(dataset, like="rcnn", backbone=TINY, recipe={"size": 96})
    image = load_first_images(cache.val, 1)[0]
    regions = propose_regions(image, 2000)
    assert len(regions) > 50 and np.array_equal(propose_regions(image, 2000), regions)

    def detect_tenth_crop(crops):
        scores = ((np.arange(len(crops)) == 9) & (not crop_batches)).astype(np.float32)[:, None]
        crop_batches.append(crops)
        boxes = state.network.head.region.expand(len(crops), 1, 4).numpy()
        return Detections(boxes, scores, torch.zeros(len(crops), 1).long().numpy())

    crop_batches = []
    detections = RegionEngine(detect_tenth_crop, config.spec)(image[None])
    assert detections.scores[0, :2].tolist() == [1, 0]
    np.testing.assert_allclose(detections.boxes[0, 0], regions[9], atol=1e-3)


def test_sharded_feature_cache_equals_the_single_process_cache(dataset):
    barrier, slots = Barrier(2, timeout=120), [None, None]

    class ThreadContext(DistributedContext):
        def all_gather_objects(self, local_value):
            slots[self.rank] = local_value
            barrier.wait()
            values = list(slots)
            barrier.wait()
            return values

    def compute_features(context):
        blocks = compute_feature_cache(state.network, cache, context, print).train
        return [(block.rows, block.pixels.tobytes()) for block in blocks]

    state, _, cache = prepare_training(dataset, like="classic-vgg16", backbone=TINY, recipe={"size": 64})
    with ThreadPoolExecutor(2) as pool:
        sharded = list(
            pool.map(compute_features, [ThreadContext(SINGLE_PROCESS.device, rank, 2) for rank in range(2)])
        )
    assert len(sharded[0]) == 3  # so one worker has no block in the last round
    assert sharded[0] == sharded[1] == compute_features(SINGLE_PROCESS)
