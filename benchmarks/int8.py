"""Print each model's int8 checks, and what its int8 graph loses on `test`, which the checks never see.

    python benchmarks/int8.py RUN [RUN ...]

The dataset of each RUN must still be on the local disk.
"""

import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.compute as pc

from boxscore.artifacts.model_cards import INT8_GRAPH_FILE, load_stored_models
from boxscore.artifacts.tables import read_table
from boxscore.core.images import decode_image
from boxscore.inference.graph_validation import ValidationSet, validate_graph
from boxscore.inference.onnx_engine import OnnxEngine
from boxscore.storage import Directory


def iter_test_batches(run, transform):
    rows = read_table(run, "manifest").filter(pc.field("split") == "test")
    for index, row in enumerate(rows.select(["uri", "width", "height"]).to_pylist()):
        size_wh = row["width"], row["height"]
        pixels = decode_image(Path(row["uri"]).read_bytes(), transform.decode_wh).pixels
        yield SimpleNamespace(
            pixels=transform.resize_image(pixels, size_wh)[None],
            sizes_wh=np.array([size_wh]),
            objects=rows["objects"].slice(index, 1).combine_chunks(),
        )


def print_losses(run, model):
    card = model.card
    checks = ", ".join(f"{name} {value:.4f}" for name, value in card.engine.checks.items() if "int8" in name)
    is_accepted = INT8_GRAPH_FILE in card.sha256
    print(f"{run}, {card.name}: {'accepted' if is_accepted else 'rejected'} ({checks})", flush=True)
    if not is_accepted:
        return
    test_set = ValidationSet([*iter_test_batches(run, card.preprocessing)], card.preprocessing, card.classes)
    float32, int8 = (
        validate_graph(OnnxEngine(model.read(file)), test_set) for file in (card.engine.file, INT8_GRAPH_FILE)
    )
    print(
        f"  {len(int8.objects)} test images: mAP {float32.metrics.map:.4f} > {int8.metrics.map:.4f}, "
        f"mean IoU {float32.metrics.mean_iou:.4f} > {int8.metrics.mean_iou:.4f}, "
        f"{float32.latency_ms / int8.latency_ms:.2f}x as fast",
        flush=True,
    )


if __name__ == "__main__":
    for run in map(Directory, sys.argv[1:]):
        for model in load_stored_models(run).values():
            print_losses(run, model)
