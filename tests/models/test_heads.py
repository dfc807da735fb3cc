"""The behavior specific to each classic head."""

import numpy as np
import pytest
import torch
from torchvision.ops import batched_nms

from boxscore.errors import NonRetryableError
from boxscore.inference.onnx_engine import OnnxEngine
from boxscore.models.detector import sum_losses
from boxscore.models.export import export_onnx
from boxscore.models.geometry import Targets, compute_area, compute_intersection
from boxscore.models.network import Network
from boxscore.models.nms import apply_batched_nms
from boxscore.models.presets import PRESETS
from boxscore.models.spec import NetworkSpec

TINY = "test_resnet.r160_in1k"


def build_network(head, backbone=TINY, cut_after=None, size_wh=(128, 96), **options):
    torch.manual_seed(0)
    return Network(NetworkSpec(backbone, cut_after, head, 3, *size_wh, 16, 100, options)).eval()


def build_targets(boxes, labels):
    labels = torch.tensor(labels)
    return Targets(torch.tensor(boxes).float(), labels, torch.zeros_like(labels, dtype=bool))


def generate_images(count):
    return torch.randint(0, 255, (count, 96, 128, 3), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("name", "size_wh", "shape_chw"),
    [
        ("classic-mobilenetv2", (224, 224), (64, 14, 14)),
        ("classic-resnet50", (224, 224), (1024, 14, 14)),
        ("classic-xception", (224, 224), (728, 14, 14)),
        ("classic-cnn", (500, 350), (64, 18, 27)),
    ],
)
def test_truncated_backbone_has_the_published_feature_shape(name, size_wh, shape_chw):
    network = build_network("regressor", PRESETS[name].backbone, PRESETS[name].cut_after, size_wh)
    assert network.backbone.shapes_chw[-1] == shape_chw


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"head": "regressor", "cut_after": "layer9"}, "no module 'layer9'.*layer4"),
        ({"head": "regressor", "cut_after": "fc"}, "'fc' of .* does not output a feature map"),
        ({"head": "regressor", "backbone": "plain_cnn", "size_wh": (64, 64)}, "64×64.*--size"),
        ({"head": "window", "scales": [1]}, "stride divides both.*is 32"),
    ],
)
def test_incompatible_backbone_and_head_are_rejected(arguments, message):
    with pytest.raises(NonRetryableError, match=message):
        build_network(**arguments)


@pytest.mark.parametrize(
    ("arguments", "layer"),
    [
        ({"head": "regressor"}, "regress"),
        ({"head": "window", "stride": 32, "scales": [1]}, "answer"),
        ({"head": "faster-rcnn"}, "rpn.head.cls_logits"),
        ({"head": "faster-rcnn"}, "roi_heads.box_predictor.cls_score"),
    ],
)
def test_nan_inside_a_head_reaches_the_scores(arguments, layer):
    network = build_network(**arguments).requires_grad_(False)
    assert network(generate_images(2))[1].isfinite().all()
    network.head.get_submodule(layer).bias[0] = torch.nan
    assert network(generate_images(2))[1].isnan().all()


@pytest.mark.parametrize(
    ("head", "options"),
    [
        ("regressor", {}),
        ("perceptron", {}),
        ("corner", {"box_wh": (50, 40)}),
        ("per-class", {"box": "corners", "loss": "l1"}),
        ("per-class", {"box": "centre", "loss": "l2"}),
    ],
)
def test_single_box_loss_is_minimal_at_the_largest_object(head, options):
    network = build_network(head, **options)
    targets = build_targets([[[0, 0, 9, 9], [20, 30, 70, 70], [0, 0, 0, 0]]], [[0, 2, -1]])
    outputs = [output.detach().requires_grad_() for output in network.compute_outputs(generate_images(1))]
    optimizer = torch.optim.Rprop(outputs)
    for _ in range(100):
        optimizer.zero_grad()
        sum_losses(network.head.compute_losses(outputs, targets)).backward()
        optimizer.step()
    boxes, _, labels = network.head.decode_outputs(outputs)
    assert labels.tolist() == [[2]]
    np.testing.assert_allclose(boxes.detach(), [[[20, 30, 70, 70]]], atol=0.1)
    assert sum_losses(network.head.compute_losses(outputs, targets._replace(ignore=targets.labels >= 0))) == 0


def test_only_the_target_class_box_gets_a_gradient():
    network = build_network("per-class")
    logits, boxes = network.compute_outputs(generate_images(1))
    loss = sum_losses(
        network.head.compute_losses((logits, boxes), build_targets([[[20, 30, 70, 70]]], [[1]]))
    )
    assert torch.autograd.grad(loss, boxes)[0].any(2).tolist() == [[False, True, False]]


def test_batched_nms_equals_per_image_nms():
    torch.manual_seed(0)
    corners, scores, labels = torch.rand(3, 200, 2) * 50, torch.rand(3, 200), torch.randint(0, 2, (3, 200))
    boxes = torch.cat([corners, corners + 20 + torch.rand(3, 200, 2) * 9], dim=2)
    scores[2] = 0
    actual_boxes, actual_scores, actual_labels = apply_batched_nms(boxes, scores, labels, 0.3, 100)
    for image in range(2):
        kept = batched_nms(boxes[image], scores[image], labels[image], 0.3)
        kept = kept[scores[image, kept] >= 0.01]
        assert 10 < len(kept) == actual_scores[image].count_nonzero() < 100
        assert torch.equal(actual_boxes[image, : len(kept)], boxes[image, kept])
        assert torch.equal(actual_labels[image, : len(kept)], labels[image, kept])
    assert not actual_scores[2].any()


def test_window_crops_contain_their_boxes():
    head = build_network("window", cut_after="layer2", window=48, scales=[1, 2]).head
    image = torch.zeros(1, 96, 128, 3)
    image[0, 20:60, 70:90] = 255
    crops, targets = head.sample_training_batch(image, build_targets([[[70, 20, 90, 60]]], [[1]]))
    visible = targets.boxes[:, 0].clamp(0, 48)
    assert (visible[:, 2:] - visible[:, :2]).prod(1).max() > 200
    for crop, (left, top, right, bottom) in zip(crops, visible.round().long().tolist(), strict=True):
        bright = crop[..., 0] > 200
        assert bright[top + 1 : max(bottom - 1, 0), left + 1 : max(right - 1, 0)].all()
        bright[max(top - 1, 0) : bottom + 1, max(left - 1, 0) : right + 1] = False
        assert not bright.any()


@torch.no_grad()
def test_window_output_on_an_image_equals_the_output_on_its_crop():
    """Exactly so here, where the backbone sees no further than the rim that the head skips."""
    network = build_network("window", "plain_cnn", "block2", window=48, scales=[1, 0.5])
    images = generate_images(1)
    logits, boxes, cores = network.compute_outputs(images)
    index = int((cores[:, :2] - torch.tensor([40 + 9, 24 + 9])).abs().sum(1).argmin())
    crop = network.normalize_images(images[:, 24:72, 40:88])
    crop_logits, crop_boxes, _ = network.head(network.backbone(crop), (48, 48))
    np.testing.assert_allclose(logits[0, index], crop_logits[0, 0], atol=1e-6)
    np.testing.assert_allclose(boxes[0, index], crop_boxes[0, 0] + torch.tensor([40, 24] * 2), atol=1e-4)


@pytest.mark.integration
@torch.no_grad()
def test_faster_rcnn_matches_torchvision_at_any_batch_size():
    network, images = build_network("faster-rcnn", proposals=30), generate_images(3)
    for _ in range(20):  # untrained batch norms would leave every anchor with the same score
        network.train().compute_outputs(images)
    head, maps = network.eval().head, network.compute_outputs(images)
    features_by_level, image_list = (
        {str(level): features for level, features in enumerate(maps)},
        head._create_image_list(maps),
    )
    expected, _ = head.roi_heads(
        features_by_level, head.rpn(image_list, features_by_level)[0], image_list.image_sizes
    )

    session = OnnxEngine(export_onnx(network))._session
    for boxes, scores, labels in (head.decode_outputs(maps), session.run(None, {"images": images.numpy()})):
        for image, reference in enumerate(expected):
            count = len(reference["boxes"])
            assert count > 10 and not scores[image, count:].any()
            np.testing.assert_allclose(boxes[image, :count], reference["boxes"], atol=0.01)
            np.testing.assert_array_equal(labels[image, :count], reference["labels"] - 1)


@pytest.mark.parametrize("is_ignored", [False, True])
def test_faster_rcnn_samples_no_background_inside_an_ignored_box(is_ignored):
    network = build_network("faster-rcnn")
    head, sampled = network.head, {}
    crowd_box = torch.tensor([0.0, 0, 64, 96])
    targets = build_targets([[crowd_box.tolist(), [90, 30, 120, 70]]], [[0 if is_ignored else -1, 1]])
    targets.ignore[0, 0] = is_ignored  # otherwise the box is padding, and its area is background

    def record_anchor_logits(module, inputs, outputs):
        sampled["logits"] = outputs[0]

    head.rpn.head.register_forward_hook(record_anchor_logits)
    head.roi_heads.box_roi_pool.register_forward_pre_hook(lambda _, inputs: sampled.update(rois=inputs[1][0]))
    losses = network(generate_images(1), targets)
    gradients = torch.autograd.grad(losses["loss_objectness"], sampled["logits"])
    is_negative = torch.cat([gradient.permute(0, 2, 3, 1).flatten() for gradient in gradients]) > 0

    for regions in (head.anchors[is_negative], sampled["rois"]):
        is_inside = compute_intersection(regions, crowd_box) > 0.5 * compute_area(regions)
        assert is_inside.any() != is_ignored
        assert not is_inside.all()


def test_faster_rcnn_loss_is_finite_when_a_whole_image_is_ignored():
    targets = build_targets([[[0, 0, 128, 96]]], [[0]])._replace(ignore=torch.tensor([[True]]))
    assert sum_losses(build_network("faster-rcnn")(generate_images(1), targets)).isfinite()
