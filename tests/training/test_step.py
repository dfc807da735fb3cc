"""The gradient step on one worker and on several, on the CPU and on a GPU if there is one."""

import contextlib
from dataclasses import asdict
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from support.nccl import fit_with_nccl
from support.training import (
    SINGLE_PROCESS,
    build_local_cache,
    build_training_config,
    create_synthetic_dataset,
)

from boxscore.artifacts.model_cards import ModelCard
from boxscore.inference.torch_engine import TorchEngine
from boxscore.models.fusion import BatchNormFolding
from boxscore.models.network import serialize_tensors
from boxscore.models.presets import PRESETS, resolve_preset
from boxscore.models.transformer.families import TRANSFORMER_PRESETS
from boxscore.settings.presets import Preset
from boxscore.training import autocast, loop, step
from boxscore.training.batches import count_steps_per_epoch, iter_batches
from boxscore.training.blocks import load_first_images
from boxscore.training.collectives import DistributedContext
from boxscore.training.config import resolve_training_config
from boxscore.training.cpu_overrides import CpuOverrides

FROZEN = {"frozen_stride": 32, "augment": False}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs one GPU per worker")
GPU = DistributedContext(torch.device("cuda", 0))

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return create_synthetic_dataset(tmp_path_factory.mktemp("sprites"), 160, objects=2)


def compute_step_losses(dataset, context, **recipe):
    """Of each step of one epoch, in float32."""
    root, data = dataset
    config = build_training_config(data, size=96, epochs=1, **recipe)
    state = loop.initialize_state(config, None, context.device)
    state.network.train()
    run_step = step.TrainingStep(state, config, context, contextlib.nullcontext)
    split = build_local_cache(root, data, config.resize).train
    batches = list(iter_batches(split, config, context, range(count_steps_per_epoch(config))))
    return [run_step(*batch, (index + 0.5) / len(batches)).item() for index, batch in enumerate(batches)]


@pytest.mark.parametrize("backbone", ["mobilenetv2_100", "resnet18", "densenet121"])
def test_folding_changes_no_output_and_no_weight(dataset, backbone):
    network = loop.initialize_state(
        build_training_config(dataset[1], backbone, size=64), None, SINGLE_PROCESS.device
    ).network
    images = torch.randint(0, 255, (4, network.spec.height, network.spec.width, 3), dtype=torch.uint8)
    with torch.no_grad():
        for _ in range(10):  # so that the batch norms have statistics of their own
            network.train().compute_outputs(images)
        folding = BatchNormFolding(network)
        before = network.compute_outputs(images)
        with folding:
            during = network.compute_outputs(images)
        torch.testing.assert_close(during, before, atol=1e-3, rtol=1e-3)
        assert not torch.equal(during[1], before[1])
        assert all(map(torch.equal, network.compute_outputs(images), before))


def test_folding_changes_no_gradient(dataset):
    network = loop.initialize_state(
        build_training_config(dataset[1], size=64, frozen_stride=0), None, SINGLE_PROCESS.device
    ).network
    network.backbone.freeze_layers(0, statistics=True)
    network.double()
    images = torch.randn(4, 3, network.spec.height, network.spec.width, dtype=torch.float64)
    trainable = [parameter for parameter in network.backbone.parameters() if parameter.requires_grad]
    with torch.no_grad():
        for parameter in trainable:  # so that no batch norm starts as the identity or as zero
            parameter += 0.1 * torch.randn_like(parameter)

    def compute_gradients():
        return torch.autograd.grad(network.train().backbone(images)[-1].square().mean(), trainable)

    plain = compute_gradients()
    with BatchNormFolding(network):
        folded = compute_gradients()
    torch.testing.assert_close(folded, plain)
    assert not all(map(torch.equal, folded, plain))


@pytest.mark.parametrize("backbone", ["convnext_atto", "resnet18"])
def test_feature_map_at_stride_4_is_trainable(dataset, backbone):
    network = loop.initialize_state(
        build_training_config(dataset[1], backbone, size=64, stride=4), None, SINGLE_PROCESS.device
    ).network
    levels = network.backbone(torch.zeros(2, 3, network.spec.height, network.spec.width))
    assert levels[network.backbone.strides.index(4)].requires_grad


@needs_cuda
def test_gpu_losses_match_cpu_losses(dataset, monkeypatch):
    monkeypatch.setattr(autocast, "has_bfloat16", lambda device: False)
    plain = {"augment": False, "first_scale": 1, "learning_rate": 3e-4}
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert compute_step_losses(dataset, GPU, **plain) == pytest.approx(
            compute_step_losses(dataset, SINGLE_PROCESS, **plain), rel=0.005
        )


@needs_cuda
def test_cuda_graph_replay_matches_eager_augmentation(dataset, monkeypatch):
    replayed = compute_step_losses(dataset, GPU, first_scale=1, learning_rate=3e-4)
    monkeypatch.setattr(step, "CudaGraphFunction", lambda function: function)
    assert replayed == pytest.approx(
        compute_step_losses(dataset, GPU, first_scale=1, learning_rate=3e-4), rel=0.005
    )


@needs_cuda
def test_a_gpu_without_bfloat16_learns_in_float16(dataset, monkeypatch):
    monkeypatch.setattr(autocast, "has_bfloat16", lambda device: False)
    root, data = dataset
    config = build_training_config(data, size=96, epochs=10)
    state = loop.initialize_state(config, None, GPU.device)
    loop.fit_model(state, config, build_local_cache(root, data, config.resize), GPU, loop.Observer())
    assert state.scaler.is_enabled()
    assert state.history[-1]["train_loss"] < 0.8 * state.history[0]["train_loss"]


@needs_cuda
@pytest.mark.parametrize("backend", [pytest.param("nccl", marks=needs_two_gpus), "gloo"])
def test_all_gpu_workers_end_with_the_same_weights(dataset, backend, tmp_path):
    work = partial(fit_with_nccl, world_size=2, backend=backend, dataset=dataset, directory=tmp_path)
    torch.multiprocessing.spawn(work, nprocs=2)


@pytest.mark.parametrize("activation", [torch.nn.ReLU, torch.nn.ReLU6])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_override_of_an_activation_changes_no_value_and_no_gradient(activation, dtype):
    layer, values = activation(inplace=True), (torch.randn(4000) * 5).to(dtype).requires_grad_()
    plain = layer(values.clone())
    with CpuOverrides():
        optimized = layer(values.clone())
    assert type(optimized.grad_fn) is not type(plain.grad_fn)
    assert torch.equal(optimized, plain)
    assert torch.equal(*(torch.autograd.grad(result.sum(), values)[0] for result in (optimized, plain)))


@pytest.mark.parametrize(("stride", "is_overridden"), [(1, False), (2, True)])
def test_a_strided_depthwise_convolution_runs_in_float32(stride, is_overridden):
    layer, features = torch.nn.Conv2d(8, 8, 3, stride, groups=8), torch.randn(2, 8, 16, 16).bfloat16()
    with torch.autocast("cpu", torch.bfloat16), CpuOverrides():
        output = layer(features)
    assert torch.equal(output, layer(features.float()).bfloat16()) == is_overridden


def test_folding_compiles_without_a_graph_break(dataset):
    network = loop.initialize_state(
        build_training_config(dataset[1], size=64), None, SINGLE_PROCESS.device
    ).network.requires_grad_(False)
    images = torch.randint(0, 255, (1, network.spec.height, network.spec.width, 3), dtype=torch.uint8)
    operators = []

    def record_operators(graph, example_inputs):
        operators.extend(node.target for node in graph.graph.nodes)
        return graph

    with BatchNormFolding(network):
        actual = torch.compile(network.compute_outputs, backend=record_operators, fullgraph=True)(images)
    torch.testing.assert_close(actual, network.compute_outputs(images), atol=1e-3, rtol=1e-3)
    assert torch.conv2d in operators and torch.nn.functional.batch_norm not in operators


@needs_cuda
@pytest.mark.parametrize(
    ("name", "recipe"),
    [*((name, {}) for name in PRESETS if name not in TRANSFORMER_PRESETS), ("mobilenetv4", FROZEN)],
)
def test_a_preset_trains_on_a_gpu_and_scores_there_as_on_the_cpu(dataset, name, recipe):
    if name == "rcnn":
        pytest.importorskip("cv2.ximgproc")
    root, data = dataset
    small = Preset(like=name, recipe={"size": 128, "epochs": 2, "first_scale": 1} | recipe)
    config = resolve_training_config(name, resolve_preset(name, {name: small}), data, "random")
    state, cache = (
        loop.initialize_state(config, None, GPU.device),
        build_local_cache(root, data, config.resize),
    )
    loop.fit_model(state, config, cache, GPU, loop.Observer())

    weights, spec = serialize_tensors(state.network.state_dict()), config.spec
    model = SimpleNamespace(card=ModelCard.model_construct(network=asdict(spec)), read=lambda file: weights)
    pixels = load_first_images(cache.val, 5)[:, : spec.height, : spec.width]
    half, full = (TorchEngine(model, device)(pixels) for device in ("cuda", "cpu"))
    assert half.scores[:, 0] == pytest.approx(full.scores[:, 0], abs=0.03)
