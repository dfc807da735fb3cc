"""Every engine returns all detections above the threshold, and never a NaN."""

from dataclasses import asdict, replace

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from support.blocks import build_model_card, write_run
from support.training import TINY
from torch.nn import functional as F

import boxscore
from boxscore.artifacts.model_cards import load_stored_models
from boxscore.core.boxes import Detections
from boxscore.core.transforms import Resize
from boxscore.errors import BoxscoreError
from boxscore.inference.detection import predict_detections
from boxscore.inference.torch_engine import TorchEngine
from boxscore.models.classic.regions import RegionEngine
from boxscore.models.export import export_onnx
from boxscore.models.network import Network, serialize_tensors
from boxscore.models.spec import MAX_DETECTIONS_NAME, NetworkSpec

SIDE, STRIDE = 256, 4
SPEC = NetworkSpec(TINY, None, "dense", 1, SIDE, SIDE, STRIDE, max_detections=100)
BOX_BIN = 1  # the edge distance bin that gives boxes too small to overlap


class DotNetwork(Network):
    """The dense head's decoding on hand-written logits. A red cell is an object; a blue pixel gives NaN."""

    def compute_outputs(self, images):
        cells = F.avg_pool2d(images.permute(0, 3, 1, 2).float(), STRIDE)
        class_logits = cells[:, :1] / 16 - 12 + (1 - cells[:, 2:]).sqrt()
        edge_logits = 50.0 * (torch.arange(80) % 20 == BOX_BIN)[:, None, None] + 1e-6 * cells[:, 1:2]
        return class_logits, edge_logits


def draw_dots(count):
    cells = np.zeros((SIDE // STRIDE // 2) ** 2, np.uint8)
    cells[:count] = 255
    pixels = np.zeros((SIDE, SIDE, 3), np.uint8)
    pixels[..., 0] = np.kron(cells.reshape(SIDE // STRIDE // 2, -1), np.pad(np.ones((4, 4)), (0, 4)))
    return pixels


def write_dot_images(directory, counts):
    directory.mkdir()
    for count in counts:
        Image.fromarray(draw_dots(count)).save(directory / f"{count}.png")
    return directory


def write_model(directory, file, content):
    fields = {"classes": ["dot"], "preprocessing": Resize(SIDE, SIDE), "network": asdict(SPEC)}
    run = write_run(directory, build_model_card("dots", **fields))
    run.write(f"models/dots/{file}", content)
    return run


def query_rows(directory, sql):
    return [tuple(row.values()) for row in boxscore.query(directory, sql).to_pylist()]


@pytest.fixture(scope="module")
def dot_graph():
    return export_onnx(DotNetwork(SPEC).eval())


@pytest.mark.integration
def test_score_and_predict_count_every_object(dot_graph, tmp_path):
    run, counts = write_model(tmp_path / "run", "model.onnx", dot_graph), [0, 30, 100, 120, 140, 1000]
    boxscore.score(write_dot_images(tmp_path / "data", counts), run=run.url, out=tmp_path / "out")
    rows = query_rows(tmp_path / "out", "SELECT count, len(detections), error FROM predictions ORDER BY 1")
    assert rows == [(count, count, None) for count in counts]
    assert query_rows(tmp_path / "out", "FROM problems") == []
    assert [*map(len, boxscore.load(run.url).predict(map(draw_dots, counts)))] == counts


@pytest.mark.integration
def test_a_graph_with_a_fixed_slot_count_reports_truncation(dot_graph, tmp_path):
    fixed_graph = dot_graph.replace(MAX_DETECTIONS_NAME.encode(), b"x" * len(MAX_DETECTIONS_NAME))
    onnx.checker.check_model(fixed_graph)
    run = write_model(tmp_path / "run", "model.onnx", fixed_graph)
    data = write_dot_images(tmp_path / "data", [30, 140])
    assert boxscore.score(data, run=run.url, out=tmp_path / "out", draw=tmp_path / "drawn").failed == 0
    assert sorted(path.name for path in tmp_path.glob("drawn/dots/*.png")) == ["140.png", "30.png"]
    sql = "SELECT count, status, error LIKE '%lower bound%' FROM predictions ORDER BY 1"
    assert query_rows(tmp_path / "out", sql) == [(30, "ok", None), (100, "ok", True)]
    assert query_rows(tmp_path / "out", "SELECT path, kind FROM problems") == [
        ("140.png", "truncated_detections")
    ]
    with pytest.warns(UserWarning, match="100 detections .* lower bound"):
        boxscore.load(run.url).predict(draw_dots(140))


@pytest.mark.integration
def test_nan_in_one_cell_is_an_error_for_that_image_only(dot_graph, tmp_path):
    run = write_model(tmp_path / "run", "model.onnx", dot_graph)
    data = write_dot_images(tmp_path / "data", [3])
    pixels = draw_dots(5)
    pixels[200, 200, 2] = 255
    Image.fromarray(pixels).save(data / "nan.png")
    assert boxscore.score(data, run=run.url, out=tmp_path / "out", max_error_rate=1).failed == 1
    sql = "SELECT image, status, retry, count FROM predictions ORDER BY 1"
    assert query_rows(tmp_path / "out", sql) == [("3.png", "ok", False, 3), ("nan.png", "error", True, 0)]
    assert query_rows(tmp_path / "out", "SELECT path, kind FROM problems") == [
        ("nan.png", "non_finite_output")
    ]
    assert boxscore.score(data, run=run.url, out=tmp_path / "out", max_error_rate=1).failed == 1
    with pytest.raises(BoxscoreError, match=r"nan\.png: dots returned NaN"):
        boxscore.load(run.url).predict(data / "nan.png")


def test_the_region_engine_reports_nan_in_one_crop():
    def score_crops(crops):
        scores = np.full((len(crops), 1), 0.9)
        scores[-1] = np.nan
        return Detections(np.zeros((len(crops), 1, 4)), scores, np.zeros((len(crops), 1), int))

    engine = RegionEngine(score_crops, replace(SPEC, options={"proposals": 10, "context": 0}))
    assert np.isnan(engine(draw_dots(100)[None, :64, :64]).scores).any()


def test_only_crowded_images_run_again_and_few_low_scores_are_kept():
    def run_engine(pixels, max_detections=None):
        calls.append((len(pixels), max_detections))
        slots = np.arange(max_detections or 100)
        scores = np.where(slots < pixels[:, :1, 0, 0].astype(int) * 10, 0.9, 0.1)
        return Detections(np.zeros((*scores.shape, 4)), scores, np.zeros(scores.shape, int))

    calls, pixels = [], np.zeros((3, 8, 8, 3), np.uint8)
    pixels[:, 0, 0, 0] = [5, 50, 0]
    result = predict_detections(run_engine, Resize(8, 8), pixels, np.full((3, 2), 8), 0.5)
    assert calls == [(3, None), (1, 400), (1, 1600)]
    assert (result.detections.scores >= 0.5).sum(1).tolist() == [50, 500, 0]
    assert (result.detections.scores > 0).sum(1).tolist() == [100, 600, 100]


@pytest.mark.integration
@pytest.mark.parametrize(("bias", "expected_count"), [(5, 256), (torch.inf, None), (-torch.inf, None)])
def test_the_torch_engine_counts_every_object_and_reports_infinity(tmp_path, bias, expected_count):
    network = Network(SPEC).eval().requires_grad_(False)
    network.head.classify.weight.zero_()
    network.head.classify.bias.fill_(bias)  # every cell is an object
    network.head.measure.weight.zero_()
    network.head.measure.bias.copy_(50.0 * (torch.arange(80) % 20 == BOX_BIN))
    run = write_model(tmp_path, "model.safetensors", serialize_tensors(network.state_dict()))
    engine, pixels = TorchEngine(load_stored_models(run)["dots"], "cpu"), np.zeros((1, 64, 64, 3), np.uint8)
    result = predict_detections(engine, Resize(64, 64), pixels, np.array([[64, 64]]), 0.5)
    assert result.is_finite.tolist() == [expected_count is not None]
    assert (result.detections.scores > 0).sum() == (expected_count or 0)
