import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw
from support.blocks import build_model_card, build_voc_xml, encode_test_image, write_images, write_run
from support.training import TINY
from torchvision.models.detection import fasterrcnn_resnet50_fpn
from torchvision.transforms.v2.functional import pil_to_tensor

import boxscore
from boxscore.artifacts.tables import read_table
from boxscore.core.boxes import CORNERS
from boxscore.core.extras import require_extra
from boxscore.errors import BoxscoreError, InputError, ModelsFailedError
from boxscore.inference.engines import PackedModel
from boxscore.models.names import PRETRAINED_DETECTORS
from boxscore.models.pretrained import faster_rcnn, fetch_pretrained_model
from boxscore.models.weights import Weights
from boxscore.scoring import lazy_models
from boxscore.storage import Directory

STRIP_WH = (1333, 96)  # the detectors take it as it is, and are quick on so few pixels
CAT, DOG = 17, 18

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def strip(tmp_path_factory):
    directory = tmp_path_factory.mktemp("strip")
    image = Image.new("RGB", STRIP_WH, "skyblue")
    for left, color in ((200, "red"), (600, "orange"), (1000, "white")):
        ImageDraw.Draw(image).ellipse((left, 20, left + 60, 80), color, "black")
    image.save(directory / "strip.png")
    return directory


@pytest.fixture(scope="module")
def rcnn_weights(tmp_path_factory):
    """torchvision's network with weights that see cats and dogs everywhere, and their file."""
    torch.manual_seed(0)
    network = fasterrcnn_resnet50_fpn(weights=None, weights_backbone=None).eval()
    for name, layer in network.backbone.named_modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.eps = 1e-30
            layer.weight.data.fill_(0.1 if name.endswith("bn3") else 1)
    network.rpn.head.bbox_pred.bias.data.view(-1, 4)[:, 2:] = 2  # so that few regions are left to classify
    network.roi_heads.box_predictor.cls_score.bias.data[[CAT, DOG]] = torch.tensor([6, 5.5])
    file = tmp_path_factory.mktemp("rcnn") / "weights.pth"
    torch.save({key: value for key, value in network.state_dict().items() if "num_batches" not in key}, file)
    return network, file


@pytest.fixture
def no_download(monkeypatch, tmp_path):
    """torch's cache is this empty folder, and nothing is fetched into it."""

    def raise_connection_error(*arguments, **options):
        raise ConnectionError("no network")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", raise_connection_error)
    return tmp_path / "hub/checkpoints"


def read_detections(output_directory):
    return read_table(Directory(output_directory), "predictions")["detections"][0].as_py()


def assert_detections_match(actual, labels, scores, boxes):
    assert [detection["label"] for detection in actual] == labels
    np.testing.assert_allclose([detection["score"] for detection in actual], scores, atol=1e-3)
    np.testing.assert_allclose(
        [[detection[corner] for corner in CORNERS] for detection in actual], boxes, atol=0.5
    )


def test_faster_rcnn_matches_torchvision_without_a_run(rcnn_weights, strip, no_download, tmp_path):
    network, file = rcnn_weights
    call = {"models": "coco-faster-rcnn", "min_score": 0.5, "out": tmp_path / "scores"}
    with pytest.raises(BoxscoreError, match="--weights coco-faster-rcnn=FILE"):
        boxscore.score(strip, **call)
    assert boxscore.score(strip, weights=file, draw=tmp_path / "drawn", **call).new == 1
    assert (tmp_path / "drawn/coco-faster-rcnn/strip.png").exists()
    with torch.no_grad():
        (expected,) = network([pil_to_tensor(Image.open(strip / "strip.png")) / 255])
    labels = [{CAT: "cat", DOG: "dog"}[label] for label in expected["labels"][:3].tolist()]
    assert_detections_match(
        read_detections(call["out"])[:3], labels, expected["scores"][:3], expected["boxes"][:3]
    )

    shutil.copy(file, no_download / "fasterrcnn_resnet50_fpn_coco-258fb6c6.pth")
    assert boxscore.score(strip, **call).new == 0  # the same weights, now as the published ones


def test_faster_rcnn_returns_more_than_100_detections_and_reports_nan(rcnn_weights, tmp_path):
    card, weights = fetch_pretrained_model("coco-faster-rcnn", Weights("", rcnn_weights[1].read_bytes()))
    model = PackedModel(Directory(tmp_path), card, weights, on_gpu=False)
    engine, pixels = model.create_engine(), np.zeros((1, *STRIP_WH[::-1], 3), np.uint8)
    predictor = engine._network.detector.roi_heads.box_predictor
    predictor.cls_score.bias.data[13:26] = 9
    assert (engine(pixels, 400).scores > 0).sum() > 100
    engine._network.detector.rpn.head.cls_logits.bias.data[0] = torch.nan
    assert np.isnan(engine(pixels).scores).all()


def test_weights_are_read_only_for_new_images_or_when_their_file_changes(tmp_path, monkeypatch):
    def fetch_model(name, user_weights):
        fetched.append(user_weights.data)
        return build_model_card(name, model_id=user_weights.data.decode()), graph

    fetched, graph = [], write_run(tmp_path / "run").read("models/blocks/model.onnx")
    monkeypatch.setattr(lazy_models, "fetch_pretrained_model", fetch_model)
    data, weights = write_images(tmp_path / "data", [0]), tmp_path / "weights"
    score = partial(boxscore.score, data.url, models="coco-detr", weights=weights, out=tmp_path / "scores")
    weights.write_text("first")
    assert (score().new, score().new, fetched) == (1, 0, [b"first"])
    write_images(data.url, [1])
    assert (score().new, fetched) == (1, [b"first"] * 2)
    weights.write_text("second")
    with pytest.raises(InputError, match="a model that would replace it"):
        score()

    weights.write_text("first")
    score()
    write_images(data.url, [2])
    monkeypatch.setattr(
        lazy_models, "load_user_weights", lambda *_: {"coco-detr": Weights("", b"changed-unseen")}
    )
    with pytest.raises(InputError, match=r"have changed .* --overwrite"):
        score()
    assert score(overwrite=True).new == 3


def test_detr_matches_transformers(strip, tmp_path):
    from transformers import DetrForObjectDetection, DetrImageProcessor

    boxscore.score(strip, models="coco-detr", out=tmp_path)
    directory = Path(hf_hub_download("facebook/detr-resnet-50", "config.json", local_files_only=True)).parent
    network, processor = DetrForObjectDetection.from_pretrained(directory), DetrImageProcessor()
    with torch.no_grad():
        outputs = network(**processor(Image.open(strip / "strip.png"), return_tensors="pt"))
    (expected,) = processor.post_process_object_detection(outputs, 0, [STRIP_WH[::-1]])
    best = expected["scores"].topk(3).indices
    labels = [network.config.id2label[label] for label in expected["labels"][best].tolist()]
    boxes = expected["boxes"][best].numpy().clip(0, STRIP_WH * 2)
    assert_detections_match(read_detections(tmp_path)[:3], labels, expected["scores"][best], boxes)
    assert (
        boxscore.score(strip, models="coco-detr", weights=directory / "model.safetensors", out=tmp_path).new
        == 0
    )


@pytest.mark.parametrize("name", PRETRAINED_DETECTORS)
def test_mismatched_weights_are_rejected(name, strip, tmp_path):
    torch.save({"weight": torch.zeros(3)}, tmp_path / "other.pth")
    (tmp_path / "config.json").write_text(json.dumps({"id2label": {"0": "cat"}, "backbone": "hf-hub:a/b"}))
    with pytest.raises(InputError, match=r"other\.pth .*holds? no"):
        boxscore.score(strip, models=name, weights=tmp_path / "other.pth", out=tmp_path / "scores")


def test_a_missing_extra_gives_its_install_command():
    with pytest.raises(InputError, match=r"pip install 'boxscore\[detr\]'"):
        require_extra("detr", "absent.part", "coco-detr")


def test_train_ranks_it_on_shared_classes_and_stores_it_in_the_run(rcnn_weights, tmp_path):
    data = Directory(tmp_path / "data")
    for split, label, width in (("train", "Cat", 1300), ("train", "newt", 1301), ("val", "Cat", 1302)):
        data.write(f"{split}/{width}.png", encode_test_image((9, 9, 40, 40), size_wh=(width, 50)))
        data.write(f"{split}/{width}.xml", build_voc_xml((9, 9, 40, 40), label))
    call = {"models": "coco-faster-rcnn", "weights": rcnn_weights[1], "out": tmp_path / "run"}
    with pytest.raises(InputError, match="knows none of the classes"):
        boxscore.train(data.url, drop_classes=["Cat"], **call)

    summary = boxscore.train(data.url, **call).ranking.summary.to_pylist()
    assert all(row["latency_ms"] > 0 for row in summary if row["model"] != "constant")
    assert {row["model"] for row in summary if row["rank"]} == {"coco-faster-rcnn", "constant"}
    assert {actual["label"] for actual in read_detections(call["out"])} == {"Cat"}
    first = boxscore.load(call["out"]).predict(data.get_uri("val/1302.png"), min_score=0)[0]
    assert first.label == "Cat"


def test_failed_download_does_not_stop_the_other_models(tmp_path, monkeypatch):
    def raise_fetch_error(name):
        raise BoxscoreError(f"The weights of {name} could not be fetched.")

    monkeypatch.setattr(faster_rcnn, "_download_weights", raise_fetch_error)
    boxscore.synth(tmp_path / "data", count=30)
    tiny = {"models": [TINY, "coco-faster-rcnn"], "weights": {TINY: "random"}, "size": 64, "epochs": 1}
    with pytest.raises(ModelsFailedError, match="coco-faster-rcnn failed: The weights"):
        boxscore.train(tmp_path / "data", out=tmp_path / "run", **tiny)
    assert boxscore.load(tmp_path / "run").card.name == TINY
