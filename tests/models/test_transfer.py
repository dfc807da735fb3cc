"""Initial weights: a trained model's, whose classes are joined by name, and timm's."""

import pytest
import timm
import torch
from support.training import TINY

from boxscore.artifacts.licences import describe_restriction
from boxscore.errors import BoxscoreError, NonRetryableError
from boxscore.models import weights
from boxscore.models.network import create_network, serialize_tensors
from boxscore.models.spec import NetworkSpec
from boxscore.models.transfer import create_initial_network, transfer_weights

OPTIONS_BY_HEAD = {
    "dense": {},
    "regressor": {},
    "perceptron": {},
    "corner": {"box_wh": (20, 20)},
    "per-class": {},
    "window": {"window": 64, "stride": 32, "scales": [1]},
    "svm": {"crop": 64},
    "faster-rcnn": {},
}


def build_spec(head, class_count, side=64, backbone=TINY):
    return NetworkSpec(backbone, None, head, class_count, side, side, 16, 100, OPTIONS_BY_HEAD[head])


def build_trained_network(spec):
    torch.manual_seed(0)
    network = create_network(spec).eval()
    for parameter in network.head.parameters():
        parameter.data += 0.03 * torch.randn_like(parameter)
    return network


@pytest.mark.parametrize("head", OPTIONS_BY_HEAD)
@torch.no_grad()
def test_reordered_classes_give_the_same_detections(head):
    spec, classes, new_classes = build_spec(head, 3), ["ant", "bee", "cat"], ["Cat", "ant", "bee"]
    source = build_trained_network(spec)
    network = create_initial_network(
        spec, serialize_tensors(source.state_dict()), new_classes, classes
    ).eval()
    images = torch.randint(255, (2, 64, 64, 3), dtype=torch.uint8)
    actual, expected = ([tensor[:, 0] for tensor in detector(images)] for detector in (network, source))
    assert expected[1].all()
    torch.testing.assert_close(actual[:2], expected[:2], atol=1e-3, rtol=1e-4)
    assert [new_classes[label].lower() for label in actual[2]] == [classes[label] for label in expected[2]]

    extended = create_network(build_spec(head, 4))
    assert transfer_weights(extended, source.state_dict(), classes, ["ape", *classes]) == []


def test_a_new_class_and_the_buffers_of_a_new_input_size_keep_their_initial_values():
    source, spec = build_trained_network(build_spec("dense", 2)), build_spec("dense", 2, side=128)
    data = serialize_tensors(source.state_dict())
    head, initial_head = (
        create_initial_network(spec, data, ["b", "c"], ["a", "b"]).head,
        create_network(spec).head,
    )
    assert head.classify.bias.tolist() == [source.head.classify.bias[1], initial_head.classify.bias[1]]
    assert torch.equal(head.measure.weight, source.head.measure.weight)
    assert torch.equal(head.distances, initial_head.distances)


def test_the_weights_of_another_backbone_are_rejected():
    data = serialize_tensors(create_network(build_spec("regressor", 1)).state_dict())
    spec = build_spec("regressor", 1, backbone="test_efficientnet.r160_in1k")
    with pytest.raises(NonRetryableError, match=r"no tensor backbone\..*test_efficientnet"):
        create_initial_network(spec, data, ["a"], ["a"])


def test_the_builtin_licences_are_those_of_timm_and_permissive(monkeypatch):
    checkpoints = {name: weights.find_hub_checkpoint(name) for name in weights.BUILTIN_LICENCES}
    monkeypatch.setattr(weights, "BUILTIN_LICENCES", {})
    assert checkpoints == {name: weights.find_hub_checkpoint(name) for name in checkpoints}
    assert not any(describe_restriction(checkpoint.licence) for checkpoint in checkpoints.values())


def test_weights_are_fetched_from_the_repository_that_timm_names(monkeypatch):
    monkeypatch.setattr(weights, "fetch_hub_file", lambda name, repository, file: f"{repository} {file}")
    fetched = weights.fetch_hub_weights("mine", "rdnet_tiny.nv_in1k")
    assert fetched.data == "naver-ai/rdnet_tiny.nv_in1k model.safetensors"
    untrained = min(set(timm.list_models()) - {name.partition(".")[0] for name in timm.list_pretrained()})
    with pytest.raises(BoxscoreError, match=r"timm has no weights for .* --weights mine=random"):
        weights.fetch_hub_weights("mine", untrained)
