import io
import os
import subprocess
import sys
from functools import partial

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from support.hub import start_model_hub

from boxscore.errors import BoxscoreError, InputError
from boxscore.inference.onnx_engine import OnnxEngine
from boxscore.models.backbone import Backbone
from boxscore.models.dense.assignment import assign_targets
from boxscore.models.dense.decoding import decode_heatmap_peaks
from boxscore.models.detector import sum_losses
from boxscore.models.export import export_onnx
from boxscore.models.geometry import Targets
from boxscore.models.network import Network, serialize_tensors
from boxscore.models.presets import resolve_preset
from boxscore.models.spec import NetworkSpec
from boxscore.models.weights import load_user_weights

TIMM_NAMES = ["legacy_xception", "test_convnext", "test_efficientnet", "swin_tiny_patch4_window7_224"]


def build_spec(name, stride=8):
    preset = resolve_preset(name, {})
    return NetworkSpec(preset.backbone, preset.cut_after, preset.head, 3, 96, 64, stride, 100)


@pytest.mark.integration
@pytest.mark.parametrize("name", TIMM_NAMES)  # test_presets.py covers the presets
def test_network_backpropagates_and_exports(name, monkeypatch):
    if name.startswith("swin"):  # 5 of its 12 blocks, one of which has shifted windows
        monkeypatch.setattr(timm, "create_model", partial(timm.create_model, depths=(2, 1, 1, 1)))
    torch.manual_seed(0)
    network = Network(build_spec(name))
    network.backbone.freeze_layers(8)
    images = torch.randint(0, 255, (3, 64, 96, 3), dtype=torch.uint8)
    labels = torch.tensor([[0], [2], [-1]])
    targets = Targets(torch.tensor([10.0, 12, 50, 60]).expand(3, 1, 4), labels, torch.zeros(3, 1, dtype=bool))
    sum_losses(network.train()(images, targets)).backward()
    trainable = [parameter for parameter in network.backbone.parameters() if parameter.requires_grad]
    assert 0 < len(trainable) < len(list(network.backbone.parameters()))
    # Data-parallel training waits for ever for a parameter that gets no gradient.
    assert all(parameter.grad.isfinite().all() for parameter in [*trainable, *network.head.parameters()])

    torch.nn.init.zeros_(network.head.classify.bias)  # so that an untrained head has detections
    with torch.no_grad():
        boxes, scores, _ = network.eval()(images)
    actual = OnnxEngine(export_onnx(network))(images.numpy())
    assert (scores[:, 0] > 0.1).all()
    np.testing.assert_allclose(actual.scores[:, 0], scores[:, 0], atol=1e-4)
    assert actual.boxes.shape == boxes.shape


@pytest.mark.integration
def test_a_graph_has_one_input_any_batch_size_an_overridable_limit_and_no_local_path():
    torch.manual_seed(0)
    network = Network(NetworkSpec("test_resnet.r160_in1k", None, "dense", 3, 128, 128, 8, 100)).eval()
    torch.nn.init.zeros_(network.head.classify.bias)
    graph, images = export_onnx(network), torch.randint(0, 255, (3, 128, 128, 3), dtype=torch.uint8)
    session = onnxruntime.InferenceSession(graph)
    assert [(value.name, value.shape) for value in session.get_inputs()] == [
        ("images", ["batch", 128, 128, 3])
    ]
    shapes = [
        output.shape for output in session.run(["boxes", "scores", "labels"], {"images": images.numpy()})
    ]
    assert shapes == [(3, 100, 4), (3, 100), (3, 100)]
    assert OnnxEngine(graph)(images.numpy(), max_detections=200).scores.shape == (3, 200)
    assert b"network.py" not in graph


@pytest.mark.integration
def test_a_huge_hub_timeout_does_not_overflow(tmp_path):
    program = (
        "from boxscore.models.weights import fetch_hub_file; "
        "print(fetch_hub_file('m', 'a/b', 'model.safetensors'))"
    )
    timeouts = dict.fromkeys(["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"], "1500000000")
    with start_model_hub(b"weights") as (environment, _):
        environment = os.environ | environment | timeouts | {"HF_HUB_CACHE": str(tmp_path)}
        assert subprocess.check_output([sys.executable, "-c", program], env=environment) == b"b'weights'\n"


@pytest.mark.parametrize("kind", ["safetensors", "torch"])
def test_a_weights_file_is_loaded(kind):
    saved = timm.create_model("resnet18").state_dict()
    torch.save(saved, pickled := io.BytesIO())
    network = Network(
        build_spec("resnet18"), serialize_tensors(saved) if kind == "safetensors" else pickled.getvalue()
    )
    assert torch.equal(network.backbone.body.layer4[1].conv2.weight, saved["layer4.1.conv2.weight"])


@pytest.mark.parametrize("other", ["resnet10t", "mobilenetv2_100", None])
def test_weights_of_another_network_are_rejected(other):
    data = serialize_tensors(timm.create_model(other).state_dict()) if other else b"not a weights file"
    with pytest.raises(BoxscoreError, match="its weights file"):
        Network(build_spec("resnet18"), data)


def test_weights_are_named_by_model(tmp_path):
    (file := tmp_path / "w.safetensors").write_bytes(b"weights")
    assert load_user_weights([str(file)], ["a"])["a"].data == b"weights"
    assert load_user_weights([f"b={file}", "a=random"], ["a", "b"])["a"].data is None
    with pytest.raises(InputError, match="NAME is one of a, b"):
        load_user_weights([str(file)], ["a", "b"])


def test_peak_decoding_suppresses_duplicates():
    scores, boxes = torch.zeros(1, 2, 8, 8), torch.zeros(1, 8, 8, 4)
    for label, row, column, score, box in [
        (0, 1, 1, 0.9, [0, 0, 30, 30]),
        (0, 1, 2, 0.9 / 2**0.5, [3, 0, 33, 30]),  # its neighbour, which votes with half the weight
        (0, 4, 4, 0.8, [2, 2, 31, 31]),  # another peak on the same object
        (1, 6, 1, 0.7, [0, 0, 30, 22]),  # another class, which may overlap that much
        (0, 6, 6, 0.6, [40, 40, 60, 60]),
    ]:
        scores[0, label, row, column], boxes[0, row, column] = score, torch.tensor(box)
    actual, actual_scores, labels = decode_heatmap_peaks(scores, boxes.flatten(1, 2), 5)
    assert actual_scores[0].tolist() == pytest.approx([0.9, 0.7, 0.6, 0, 0])
    assert labels[0, :3].tolist() == [0, 1, 0]
    np.testing.assert_allclose(actual[0, :3], [[1, 0, 31, 30], [0, 0, 30, 22], [40, 40, 60, 60]], atol=1e-3)


def test_every_target_is_assigned_a_cell_and_ignored_boxes_are_not_background():
    boxes = torch.tensor([[[0.0, 0, 64, 64], [14, 14, 17, 17], [80, 0, 128, 32], [0, 0, 0, 0]]])
    targets = Targets(boxes, torch.tensor([[0, 1, 0, -1]]), torch.tensor([[False, False, True, False]]))
    target_index, center_weight, ignored = assign_targets(targets, 4, 8, 16)
    assert set(target_index[center_weight == 1].tolist()) == {0, 1}
    assert ignored.view(4, 8).nonzero().tolist() == [[row, column] for row in (0, 1) for column in (5, 6, 7)]


@pytest.mark.parametrize("has_frozen_statistics", [True, False])
def test_backbone_chunks_change_no_output_and_no_gradient(monkeypatch, has_frozen_statistics):
    backbone = Backbone("test_resnet.r160_in1k", (64, 64), None, None)
    backbone.freeze_layers(0, statistics=has_frozen_statistics)
    images, batch_sizes = torch.randn(5, 3, 64, 64, dtype=torch.float64), []
    backbone.double().train().body.register_forward_pre_hook(lambda _, x: batch_sizes.append(len(x[0])))

    def compute_results():
        levels = backbone(images)
        return levels, torch.autograd.grad(levels[-1].square().sum(), list(backbone.parameters()))

    expected = compute_results()
    monkeypatch.setattr("boxscore.models.backbone._MAX_CPU_CHUNK_PIXELS", 2 * 64 * 64)
    torch.testing.assert_close(compute_results(), expected)
    assert batch_sizes == ([5, 2, 2, 1] if has_frozen_statistics else [5, 5])


def test_fast_nms_in_chunks_equals_fast_nms_at_once(monkeypatch):
    torch.manual_seed(0)
    scores, corners = torch.rand(3, 2, 8, 8), torch.rand(3, 64, 2) * 20
    boxes = torch.cat([corners, corners + 30], 2)
    expected = decode_heatmap_peaks(scores, boxes, 10)
    assert (expected[1] == 0).any()
    monkeypatch.setattr("boxscore.models.dense.decoding._MAX_IOU_PAIRS", 200)
    torch.testing.assert_close(decode_heatmap_peaks(scores, boxes, 10), expected, rtol=0, atol=0)
