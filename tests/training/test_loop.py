"""The training loop, its checkpoints and the model directory, without Ray."""

import numpy as np
import pytest
import torch
from support.training import (
    SINGLE_PROCESS,
    assert_same_weights,
    build_job,
    build_local_cache,
    build_training_config,
    create_synthetic_dataset,
)

from boxscore.artifacts.model_cards import load_stored_models
from boxscore.artifacts.tables import from_parquet
from boxscore.errors import BoxscoreError
from boxscore.inference.onnx_engine import OnnxEngine
from boxscore.inference.torch_engine import TorchEngine
from boxscore.models.presets import PRESETS
from boxscore.models.weights import fetch_hub_weights
from boxscore.storage import Directory
from boxscore.training import worker
from boxscore.training.job import LogMessage
from boxscore.training.step import TrainingStep
from boxscore.training.worker import train_model

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def small_dataset(tmp_path_factory):
    return create_synthetic_dataset(tmp_path_factory.mktemp("few"), 60)


@pytest.fixture
def skip_export(monkeypatch):
    monkeypatch.setattr(worker, "export_model_artifacts", lambda *_: {})


def run_training(dataset, output_directory, weights=None, emit_event=lambda event: None, **recipe):
    root, data = dataset
    config = build_training_config(data, **{"size": 96, "epochs": 3} | recipe)
    job, splits = (
        build_job(config, root, output_directory, weights),
        build_local_cache(*dataset, config.resize),
    )
    return splits, train_model(job, splits, SINGLE_PROCESS, emit_event)


@pytest.fixture(scope="module")
def trained_model(tmp_path_factory):
    backbone = PRESETS["mobilenetv4"].backbone
    dataset = create_synthetic_dataset(tmp_path_factory.mktemp("many"), 300, objects=3)
    weights = fetch_hub_weights("mobilenetv4", backbone).data
    run = tmp_path_factory.mktemp("run")
    splits, _ = run_training(dataset, run, weights, backbone=backbone, size=192, epochs=5)
    return splits.val.blocks[0].pixels.copy(), load_stored_models(Directory(run))["model"]


def test_training_learns_to_detect_several_objects(trained_model):
    _, model = trained_model
    history = from_parquet(model.read("history.parquet"), "").to_pylist()
    assert history[-1]["val_iou"] > 0.7
    assert [row["epoch"] for row in history if row["previews"]] == [2, 4]
    assert model.card.origin.licence == "apache-2.0"
    assert 0.05 < model.card.recipe["backbone_rate"] < 1  # chosen from the weights, and kept


def test_an_accurate_int8_graph_is_stored_for_the_cpus_on_which_it_is_faster(trained_model):
    engine = trained_model[1].card.engine
    assert engine.checks["int8_agreement"] >= 0.98, engine.checks
    assert max(engine.checks["int8_iou_loss"], engine.checks["int8_map_loss"]) < 0.002, engine.checks
    for feature in ("avx2", "vnni", "dotprod"):
        assert engine.select_graph(frozenset([feature])).file == "model.int8.onnx"
    assert engine.select_graph(frozenset()).file == "model.onnx"


def test_onnx_and_torch_agree(trained_model):
    pixels, model = trained_model
    exported = OnnxEngine(model.read("model.onnx"))(pixels)
    eager = TorchEngine(model, "cpu")(pixels)
    is_confident = eager.scores > 0.1
    assert is_confident.sum() >= len(is_confident)
    np.testing.assert_allclose(exported.boxes[is_confident], eager.boxes[is_confident], atol=0.01)
    np.testing.assert_array_equal(exported.labels[is_confident], eager.labels[is_confident])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_half_precision_on_a_gpu_agrees_with_the_cpu(trained_model):
    pixels, model = trained_model
    half, full = (TorchEngine(model, device)(pixels) for device in ("cuda", "cpu"))
    assert np.median(np.abs(half.boxes[:, 0] - full.boxes[:, 0])) < 0.25


@pytest.mark.usefixtures("skip_export")
def test_resumed_training_equals_uninterrupted_training(small_dataset, tmp_path):
    def stop_after_first_epoch(event):
        if isinstance(event, LogMessage) and "epoch 1/" in event.text:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_training(small_dataset, tmp_path / "resumed", emit_event=stop_after_first_epoch)
    events = []
    _, resumed = run_training(small_dataset, tmp_path / "resumed", emit_event=events.append)
    assert events[0] == LogMessage("model: resuming after epoch 1")
    assert not [*(tmp_path / "resumed").rglob("*.safetensors")]
    assert_same_weights(resumed.network, run_training(small_dataset, tmp_path / "undisturbed")[1].network)
    with pytest.raises(AssertionError):
        assert_same_weights(
            resumed.network, run_training(small_dataset, tmp_path / "other", seed=1)[1].network
        )


@pytest.mark.usefixtures("skip_export")
def test_training_resumes_inside_an_epoch(small_dataset, tmp_path, monkeypatch):
    def record_step(self, images, targets, progress_fraction):
        if len(fractions) == 7 and not events:
            raise KeyboardInterrupt
        fractions.append(progress_fraction)
        return take_step(self, images, targets, progress_fraction)

    fractions, events, take_step = [], [], TrainingStep.__call__
    monkeypatch.setattr(TrainingStep, "__call__", record_step)
    monkeypatch.setenv("BOXSCORE_CHECKPOINT_SECONDS", "0")
    recipe = {"size": 64, "epochs": 2, "epoch_steps": 5, "batch_size": 4}
    with pytest.raises(KeyboardInterrupt):
        run_training(small_dataset, tmp_path, **recipe)
    _, state = run_training(small_dataset, tmp_path, emit_event=events.append, **recipe)
    assert events[0] == LogMessage("model: resuming after epoch 1 and step 2")
    assert fractions == pytest.approx((np.arange(10) + 0.5) / 10)
    assert [row["epoch"] for row in state.history] == [1, 2]


@pytest.mark.usefixtures("skip_export")
def test_weight_average_is_stored_and_resumes(small_dataset, tmp_path, monkeypatch):
    def record_step(self, *arguments):
        if len(biases) == 3 and not interruptions:
            interruptions.append(KeyboardInterrupt)
            raise KeyboardInterrupt
        loss = take_step(self, *arguments)
        biases.append(self.network.head.classify.bias.detach().clone())
        return loss

    biases, interruptions, take_step = [], [], TrainingStep.__call__
    monkeypatch.setattr(TrainingStep, "__call__", record_step)
    recipe = {"size": 64, "epochs": 2, "epoch_steps": 3, "batch_size": 4, "keep_best": False}
    with pytest.raises(KeyboardInterrupt):
        run_training(small_dataset, tmp_path, ema_decay=0.9, ema_warmup_steps=2, **recipe)
    _, state = run_training(small_dataset, tmp_path, ema_decay=0.9, ema_warmup_steps=2, **recipe)

    expected = np.log(0.01)  # the initial bias
    for step, bias in enumerate(biases, 1):
        decay = 0.9 * (1 - np.exp(-step / 2))
        expected = decay * expected + (1 - decay) * bias.numpy()
    assert len(biases) == 6 and not np.allclose(biases[-1], expected, rtol=0, atol=1e-4)
    np.testing.assert_allclose(state.network.head.classify.bias.detach(), expected, rtol=0, atol=1e-5)


@pytest.mark.usefixtures("skip_export")
def test_gradients_are_clipped(small_dataset, tmp_path):
    recipe = {"size": 64, "epochs": 1, "epoch_steps": 1, "optimizer": "adam", "max_gradient_norm": 0.01}
    parameters = run_training(small_dataset, tmp_path, **recipe)[1].network.parameters()
    squares = [parameter.grad.square().sum().item() for parameter in parameters if parameter.requires_grad]
    assert sum(squares) ** 0.5 == pytest.approx(0.01, rel=1e-3)


def test_non_finite_loss_stops_training(small_dataset, tmp_path):
    with pytest.raises(BoxscoreError, match=r"train_loss=(nan|inf) in epoch 1 with learning_rate=1e\+30"):
        run_training(small_dataset, tmp_path, learning_rate=1e30)
    assert not load_stored_models(Directory(tmp_path))
