"""Export of a trained network as a model directory: weights, checked graphs, history and model card."""

from dataclasses import asdict

import pyarrow as pa
import torch

from boxscore.artifacts.model_cards import (
    CARD_FILE,
    HISTORY_FILE,
    WEIGHTS_FILE,
    ModelCard,
    compute_sha256,
)
from boxscore.artifacts.schemas import HISTORY
from boxscore.artifacts.tables import to_parquet
from boxscore.inference.graph_selection import SelectedGraphs, build_int8_model, select_graphs
from boxscore.inference.graph_validation import ValidationSet, check_graph_matches_torch, validate_graph
from boxscore.inference.onnx_engine import OnnxEngine
from boxscore.models.network import TrainableDetector, serialize_tensors
from boxscore.training.blocks import iter_inputs, load_first_images
from boxscore.training.config import TrainingConfig
from boxscore.training.job import TrainingJob
from boxscore.training.splits import Splits
from boxscore.training.state import TrainingState

_COMPARISON_INPUT_COUNT = 8


def export_model_artifacts(state: TrainingState, job: TrainingJob, splits: Splits) -> dict[str, bytes]:
    """Return the model directory's files by name, in write order. The card, the commit marker, is last."""
    network, history, config = state.network.cpu().eval(), state.history, job.config
    exported = _export_graphs(network, config, splits)
    files = {WEIGHTS_FILE: serialize_tensors(network.state_dict()), **exported.files}
    hashes = {file: compute_sha256(data) for file, data in files.items()}

    card = ModelCard(
        name=config.name,
        model_id=compute_sha256(f"{config.config_id} {hashes[WEIGHTS_FILE]}".encode())[:16],
        config_id=config.config_id,
        data_id=config.data_id,
        classes=config.classes,
        class_rules=job.class_rules,
        preprocessing=config.resize,
        threshold=exported.thresholds.common,
        class_thresholds=dict(exported.thresholds.by_class),
        engine=exported.engine,
        origin=job.weights.origin,
        network=asdict(config.spec),
        recipe=config.recipe.model_dump()
        | {"backbone_rate": state.backbone_rate, "time_limit": job.time_limit},
        parameters=sum(parameter.numel() for parameter in network.parameters()),
        train_seconds=sum(row["seconds"] for row in history),
        latency_ms=exported.latency_ms,
        sha256=hashes,
    )
    rows = [row | {"model": config.name, "model_id": card.model_id} for row in history]
    files[HISTORY_FILE] = to_parquet(pa.Table.from_pylist(rows, HISTORY))
    return files | {CARD_FILE: card.model_dump_json(indent=2).encode()}


def _export_graphs(network: TrainableDetector, config: TrainingConfig, splits: Splits) -> SelectedGraphs:
    """Export and check the float32 graph, and add an int8 graph if it is accurate."""
    engine = OnnxEngine(graph := network.export())
    inputs = network.sample_graph_inputs(load_first_images(splits.val, _COMPARISON_INPUT_COUNT))
    with torch.no_grad():
        distance = check_graph_matches_torch(engine, inputs, network(torch.tensor(inputs))[0].numpy())
    val = ValidationSet(splits.val, config.resize, config.classes, network.max_export_validation_images)
    reference, int8 = validate_graph(network.wrap_engine(engine), val), None
    if network.supports_int8:
        int8 = build_int8_model(config.name, graph, reference, val, iter_inputs(splits.train))
    engine_config = network.engine_config.model_copy(update={"checks": {"pixels_from_torch": distance}})
    return select_graphs(graph, engine_config, reference, int8)
