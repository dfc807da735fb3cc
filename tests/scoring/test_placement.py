"""A scoring plan follows the measured decoding cost, and its stage selects the graph for its own CPU."""

import pickle
from datetime import UTC, datetime
from types import SimpleNamespace

import onnx
import pyarrow as pa
import pytest
from support.blocks import build_model_card, encode_test_image, generate_box, write_run

from boxscore.artifacts.model_cards import EngineConfig, GraphVariant, get_model_key, load_stored_models
from boxscore.core.tiles import Tiles
from boxscore.inference import cpu_features, engines
from boxscore.runtime.executors import LocalExecutor
from boxscore.scoring import placement
from boxscore.scoring.placement import DecodingCost, measure_decoding_cost, plan_scoring
from boxscore.storage import Directory

MODIFIED_AT = datetime(2025, 1, 2, tzinfo=UTC)
CARD = build_model_card("blocks")


def write_entries(location, files):
    root, entry = Directory(location), {"version": "1", "labels_version": None, "is_new": True}
    for name, data in files.items():
        root.write(name, data)
    return root, pa.Table.from_pylist([entry | {"image": name, "modified_at": MODIFIED_AT} for name in files])


def create_plan(run, root, entries, image_count=1):
    [model] = load_stored_models(run).values()
    counts = {"listed_count": image_count, "pending_count": image_count}
    return plan_scoring(root, None, [model], [model.card.thresholds], sample=entries, **counts)


@pytest.mark.parametrize(
    ("features", "precision", "score"),
    [([], "float32", 1), (["avx2"], "int8", 0.5), (["avx2", "vnni"], "int8", 0.75)],
)
def test_a_worker_runs_the_first_graph_that_suits_its_cpu(tmp_path, monkeypatch, features, precision, score):
    variants = [
        GraphVariant(file="a.onnx", precision="int8", cpu_features=["vnni", "dotprod"]),
        GraphVariant(file="b.onnx", precision="int8", cpu_features=["avx2"]),
    ]
    run = write_run(tmp_path / "run", build_model_card("blocks", engine=EngineConfig(variants=variants)))
    for file_name, factor in (("a.onnx", 0.75), ("b.onnx", 0.5)):  # each graph scales the scores differently
        graph = onnx.load_from_string(run.read(get_model_key("blocks", "model.onnx")))
        next(tensor for tensor in graph.graph.initializer if tensor.name == "white").float_data[0] /= factor
        run.write(get_model_key("blocks", file_name), graph.SerializeToString())
    root, entries = write_entries(tmp_path / "data", {"a.png": encode_test_image(generate_box(0))})
    sent_stage = pickle.dumps(create_plan(run, root, entries)[0])

    monkeypatch.setattr(engines, "detect_cpu_features", lambda: frozenset(features))
    [row] = pickle.loads(sent_stage)(entries)[CARD.model_id].to_pylist()
    assert (row["engine"], row["precision"], row["score"]) == ("onnxruntime", precision, score)
    assert row["captured_at"] == MODIFIED_AT


@pytest.mark.parametrize(
    ("cpu_info", "expected"),
    [
        ("processor : 0\nflags : sse avx2 avx512f\n", {"avx2"}),
        ("flags : avx2 avx_vnni\n", {"avx2", "vnni"}),
        ("Features : fp asimd asimddp\n", {"dotprod"}),
        ("", set()),
    ],
)
def test_cpu_features_are_parsed(tmp_path, monkeypatch, cpu_info, expected):
    (tmp_path / "cpuinfo").write_text(cpu_info)
    monkeypatch.setattr(cpu_features, "_CPU_INFO_PATH", tmp_path / "cpuinfo")
    monkeypatch.setattr(cpu_features.platform, "system", lambda: "Linux")
    assert cpu_features.detect_cpu_features.__wrapped__() == expected


def test_a_tiled_model_scores_images_of_different_sizes_in_one_batch(tmp_path):
    run = write_run(tmp_path / "run", build_model_card("blocks", preprocessing=Tiles(128, 96, 1, 32)))
    box = (300, 200, 320, 220)
    files = {"a.png": encode_test_image(box, size_wh=(400, 300)), "b.png": b"", "c.png": encode_test_image()}
    root, entries = write_entries(tmp_path / "data", files)
    rows = create_plan(run, root, entries)[0](entries)[CARD.model_id].to_pylist()
    assert [(row["status"], row["count"]) for row in rows] == [("ok", 1), ("error", 0), ("ok", 0)]
    assert [rows[0][corner] for corner in ("xmin", "ymin", "xmax", "ymax")] == pytest.approx(box, abs=2)


def test_the_decoding_cost_separates_jpegs_and_omits_unreadable_files(tmp_path):
    files = {name: encode_test_image(size_wh=(1000, 1000), format=name) for name in ("JPEG", "PNG")}
    root, entries = write_entries(tmp_path, files | {"empty": b""})
    cost = measure_decoding_cost(root, CARD.preprocessing, entries, pending_count=10_000)
    assert 0 < cost.jpeg_seconds < cost.seconds
    assert measure_decoding_cost(root, CARD.preprocessing, entries[2:], 10_000) == DecodingCost()


@pytest.mark.parametrize(
    ("cost", "batch_rows", "on_gpu"),
    [
        (DecodingCost(0.001, 0.001), 128, False),
        (DecodingCost(0.05, 0.05), 20, True),
        (DecodingCost(0.05, 0), 20, False),
    ],
)
def test_the_decoding_cost_sets_the_batch_size_and_the_device(
    tmp_path, monkeypatch, cost, batch_rows, on_gpu
):
    monkeypatch.setattr(placement, "measure_decoding_cost", lambda *arguments: cost)
    monkeypatch.setattr(LocalExecutor, "should_use_gpu", lambda _, cpu_seconds: cpu_seconds > 1000)
    run = write_run(tmp_path / "run")
    run.write(get_model_key("blocks", "model.safetensors"), b"unused")
    monkeypatch.setattr("boxscore.artifacts.model_cards._is_well_formed", lambda *arguments: True)
    stage, config = create_plan(run, Directory(tmp_path), None, image_count=100_000)
    assert (config.batch_rows, config.workers_per_gpu > 0) == (batch_rows, on_gpu)
    assert stage.loading_stage.device_transforms == [CARD.preprocessing] * on_gpu
    assert stage.loading_stage.transforms == [CARD.preprocessing] * (not on_gpu)


@pytest.mark.parametrize(("latencies_ms", "expected"), [([20], 16), ([250], 3), ([None], 2), ([10, 10], 8)])
def test_slow_or_several_models_get_fewer_workers_per_gpu(tmp_path, monkeypatch, latencies_ms, expected):
    monkeypatch.setattr(LocalExecutor, "should_use_gpu", lambda *arguments: True)
    models = [
        SimpleNamespace(run=None, card=build_model_card("a", latency_ms=latency_ms), read=lambda _: b"")
        for latency_ms in latencies_ms
    ]
    _, config = plan_scoring(
        Directory(tmp_path), None, models, [], sample=None, listed_count=1, pending_count=1
    )
    assert config.workers_per_gpu == expected
