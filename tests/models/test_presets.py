"""Every preset, from training steps to scoring, with random weights and small inputs."""

import sys

import numpy as np
import pytest
import torch
from support.training import SINGLE_PROCESS, build_job, build_local_cache, create_synthetic_dataset

import boxscore
from boxscore.artifacts.model_cards import load_stored_models
from boxscore.errors import InputError
from boxscore.inference import torch_engine
from boxscore.inference.engines import PackedModel
from boxscore.inference.torch_engine import TorchEngine
from boxscore.models.presets import PRESETS, resolve_preset
from boxscore.models.transformer.families import TRANSFORMER_PRESETS
from boxscore.settings.pipelines import load_settings
from boxscore.settings.presets import Preset
from boxscore.settings.train import TrainSettings
from boxscore.training import export, loop
from boxscore.training.blocks import load_first_images
from boxscore.training.config import resolve_training_config
from boxscore.training.worker import train_model
from boxscore.workflows.models import describe_models

SMALL_OPTIONS = {"svm": {"proposals": 300, "crop": 64}, "window": {"window": 48, "scales": [1, 2]}}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    root, data = create_synthetic_dataset(tmp_path_factory.mktemp("sprites"), 40, objects=2)
    data.train, data.val = data.train[:8], data.val[:3]
    return root, data


@pytest.mark.integration
@pytest.mark.parametrize("name", [name for name in PRESETS if name not in TRANSFORMER_PRESETS])
def test_a_preset_trains_is_stored_and_scores(name, dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(
        export, "build_int8_model", lambda *_: None
    )  # slow, and tested on a model that has learned
    root, data = dataset
    recipe = {
        "size": 112 if name in ("classic-cnn", "rcnn") else 64,
        "epochs": 1,
        "epoch_steps": 3,
        "batch_size": 4,
    }
    small = Preset(like=name, recipe=recipe, options=SMALL_OPTIONS.get(PRESETS[name].head, {}))
    config = resolve_training_config(name, resolve_preset(name, {name: small}), data, "random")
    job, splits = build_job(config, root, tmp_path), build_local_cache(root, data, config.resize)
    initial = loop.initialize_state(config, None, SINGLE_PROCESS.device).network
    trained = train_model(job, splits, SINGLE_PROCESS, lambda event: None).network

    for before, after in zip(initial.head.parameters(), trained.head.parameters(), strict=True):
        assert after.isfinite().all() and not torch.equal(before, after)
    backbone_learns = not all(map(torch.equal, initial.backbone.parameters(), trained.backbone.parameters()))
    assert backbone_learns == (config.recipe.frozen_stride < 32)

    stored, pixels = (
        load_stored_models(job.output_directory)[name],
        load_first_images(splits.val, 3),
    )
    monkeypatch.setattr(
        torch_engine, "TorchEngine", lambda model, device, compiled: TorchEngine(model, "cpu")
    )
    exported, eager = (
        PackedModel.from_stored(stored, on_gpu=on_gpu).create_engine()(pixels) for on_gpu in (False, True)
    )
    assert exported.boxes.shape == eager.boxes.shape
    np.testing.assert_allclose(exported.scores[:, 0], eager.scores[:, 0], atol=1e-3)

    detections = boxscore.load(tmp_path, name).predict(root.read(data.val["image"][0].as_py()), min_score=0)
    assert detections[0].label in data.classes
    assert detections[0].score == pytest.approx(exported.scores[0, 0], abs=1e-5)


def resolve_pipeline_preset(tmp_path, text):
    (file := tmp_path / "pipeline.yaml").write_text(f"presets:\n  mine: {text}")
    return resolve_preset("mine", load_settings(TrainSettings, str(file), {}).presets)


def test_a_pipeline_defines_a_preset_from_parts_or_like_another(tmp_path):
    parts = resolve_pipeline_preset(tmp_path, "{backbone: resnet18, head: per-class, options: {loss: l2}}")
    assert (parts.backbone, parts.options) == ("resnet18.a1_in1k", {"box": "corners", "loss": "l2"})
    like = resolve_pipeline_preset(tmp_path, "{like: classic-cnn, recipe: {epochs: 3}}")
    assert (like.backbone, like.head) == ("plain_cnn", "corner")
    assert like.recipe == PRESETS["classic-cnn"].recipe.model_copy(update={"epochs": 3})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{head: window}", "give it a 'backbone'"),
        ("{like: yolo}", "like='yolo' is not a built-in preset. Valid values: mobilenetv2"),
        ("{backbone: resnet18, head: mask}", "head='mask' is unknown. Valid values: dense"),
        (
            "{backbone: resnet18, options: {crop: 64}}",
            "presets.mine.options is set, but head='dense' has no options",
        ),
        ("{like: rcnn, options: {crops: 64}}", "'crops' in the options of mine. Did you mean 'crop'"),
        ("{like: per-class, options: {loss: huber}}", "'loss' in the options of mine cannot be 'huber'"),
    ],
)
def test_invalid_preset_is_rejected(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        resolve_pipeline_preset(tmp_path, text)


def test_a_missing_extra_gives_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    monkeypatch.delitem(sys.modules, "cv2.ximgproc", raising=False)
    with pytest.raises(InputError, match=r"pip install 'boxscore\[rcnn\]'"):
        resolve_preset("rcnn", {})


def test_every_name_is_listed_on_one_line():
    assert [line.split()[0] for line in describe_models().splitlines()[2:]] == [
        *PRESETS,
        "coco-faster-rcnn",
        "coco-detr",
    ]
