"""Compares each hand-written optimization with its plain alternative, which it must beat by 10%.

    python benchmarks/optimizations.py quantizer DATA RUN   # int8 graphs of RUN's models, trained on DATA
    python benchmarks/optimizations.py folding              # a training step with folded batch norms
    python benchmarks/optimizations.py overrides            # the same for the overrides of CPU kernels
    python benchmarks/optimizations.py export               # the time of an ONNX export

Times are CPU seconds on one thread: the median over rounds in which the alternatives take turns.
"""

import argparse
import os
import sys
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before onnxruntime loads

import numpy as np
import pyarrow.compute as pc
import torch
from onnxruntime import quantization

import boxscore
from boxscore.artifacts.model_cards import GRAPH_FILE, load_stored_models
from boxscore.inference.graph_selection import CALIBRATION_INPUT_COUNT, compute_checks
from boxscore.inference.graph_validation import ValidationSet, validate_graph
from boxscore.inference.onnx_engine import OnnxEngine
from boxscore.models.export import INPUT, export_onnx
from boxscore.models.fusion import BatchNormFolding
from boxscore.models.int8 import quantize_model
from boxscore.models.int8.graph import Graph
from boxscore.models.network import Network, load_network
from boxscore.models.presets import PRESETS
from boxscore.models.spec import NetworkSpec
from boxscore.storage import Directory
from boxscore.training.autocast import select_autocast_dtype
from boxscore.training.blocks import Block, DecodeImages, Partition, load_first_images
from boxscore.training.cpu_overrides import CpuOverrides
from boxscore.training.job import WORKER_ENVIRONMENT

CPU = torch.device("cpu")


def time_interleaved(functions, round_count):
    """Return the median CPU seconds of each of `functions` by name, after one warm-up round."""
    seconds = {name: [] for name in functions}
    for _ in range(1 + round_count):
        for name, function in functions.items():
            start = time.process_time()
            function()
            seconds[name].append(time.process_time() - start)
    return {name: float(np.median(values[1:])) for name, values in seconds.items()}


def quantize_with_onnxruntime(graph, images):
    """Quantize the layers that `quantize_model` selects, with `quantize_static` and its preprocessing."""
    batches = iter({INPUT: image[None]} for image in images)
    with tempfile.TemporaryDirectory() as directory:
        source, prepared, quantized = (Path(directory, f"{index}.onnx") for index in range(3))
        source.write_bytes(graph)
        quantization.quant_pre_process(source, prepared, skip_symbolic_shape=True)
        indexed = Graph(prepared.read_bytes())
        hidden_tensors = indexed.find_hidden_tensors()
        quantization.quantize_static(
            prepared,
            quantized,
            SimpleNamespace(get_next=lambda: next(batches, None)),
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            nodes_to_quantize=[node.name for node in indexed.nodes if node.output[0] in hidden_tensors],
        )
        return quantized.read_bytes()


def load_blocks(rows, data, config):
    tables = map(
        DecodeImages(Directory(data), config.resize), Partition.from_rows(rows, config.resize).blocks
    )
    return [Block(table, config.resize, config.classes) for table in tables]


def compare_quantizers(arguments):
    manifest = boxscore.query(arguments.run, "SELECT * FROM manifest ORDER BY content_hash")
    for name, model in load_stored_models(Directory(arguments.run)).items():
        config = SimpleNamespace(resize=model.card.preprocessing, classes=model.card.classes)
        train_rows, val_rows = (manifest.filter(pc.field("split") == split) for split in ("train", "val"))
        train = load_blocks(train_rows[:CALIBRATION_INPUT_COUNT], arguments.data, config)
        val = ValidationSet(load_blocks(val_rows, arguments.data, config), config.resize, config.classes)
        images = load_first_images(train, CALIBRATION_INPUT_COUNT)

        graph = export_onnx(load_network(model))
        graphs = {
            "float32": graph,
            "float32, as stored": model.read(GRAPH_FILE),
            "quantize_model": quantize_model(graph, images).data,
            "quantize_static": quantize_with_onnxruntime(graph, images),
        }
        seconds = time_interleaved(
            {key: partial(OnnxEngine(value), images) for key, value in graphs.items()}, arguments.rounds
        )
        results = {key: validate_graph(OnnxEngine(value), val) for key, value in graphs.items()}
        print(f"{name}, {config.resize.width}×{config.resize.height}, {len(val_rows)} val images")
        for key, result in results.items():
            checks = compute_checks(results["float32"], result, val)
            values = ", ".join(f"{check} {value:.4f}" for check, value in checks.items())
            print(f"  {key}: {1000 * seconds[key] / len(images):.2f} ms, {values}", flush=True)


def create_network(name):
    """Create a preset's network at 256×256, frozen as in the default recipe."""
    network = Network(NetworkSpec(PRESETS[name].backbone, None, "dense", 3, 256, 256, 16, 100))
    network.backbone.freeze_layers(8, statistics=True)
    return network.to(memory_format=torch.channels_last)


def compare_training_steps(network, name, contexts, round_count):
    """Time a forward and backward pass of 16 images in the "plain" and "optimized" pairs of `contexts`."""
    images, dtype = torch.randint(0, 255, (16, 256, 256, 3), dtype=torch.uint8), select_autocast_dtype(CPU)
    parameters = [parameter for parameter in network.train().parameters() if parameter.requires_grad]

    def run_step(overrides, folding):
        with torch.autocast("cpu", dtype, enabled=dtype is not None), overrides, folding:
            outputs = network.compute_outputs(images)
        torch.autograd.grad(sum(output.square().mean() for output in outputs), parameters)

    seconds = time_interleaved({key: partial(run_step, *pair) for key, pair in contexts.items()}, round_count)
    plain, optimized = seconds["plain"], seconds["optimized"]
    print(f"{name}, {dtype or torch.float32}: {plain:.3f} s to {optimized:.3f} s, {plain / optimized:.2f}x")


def compare_folding(arguments):
    overrides = CpuOverrides()
    for name in arguments.models:
        folding = BatchNormFolding(network := create_network(name), select_autocast_dtype(CPU))
        contexts = {"plain": (overrides, nullcontext()), "optimized": (overrides, folding)}
        compare_training_steps(network, name, contexts, arguments.rounds)


def compare_overrides(arguments):
    for name in arguments.models:
        folding = BatchNormFolding(network := create_network(name), select_autocast_dtype(CPU))
        contexts = {"plain": (nullcontext(), folding), "optimized": (CpuOverrides(), folding)}
        compare_training_steps(network, name, contexts, arguments.rounds)


def time_export(arguments):
    for name in arguments.models:
        seconds = time_interleaved({name: partial(export_onnx, create_network(name))}, 1)
        print(f"{name}: {seconds[name]:.1f} s")


def main():
    if not WORKER_ENVIRONMENT.items() <= os.environ.items():  # the allocator reads its settings at start-up
        os.execve(sys.executable, sys.orig_argv, os.environ | WORKER_ENVIRONMENT)
    commands = {
        "quantizer": compare_quantizers,
        "folding": compare_folding,
        "overrides": compare_overrides,
        "export": time_export,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("data", nargs="?")
    parser.add_argument("run", nargs="?")
    parser.add_argument("--models", nargs="+", default=["mobilenetv2", "mobilenetv4", "resnet18"])
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    if arguments.command == "quantizer" and not arguments.run:
        parser.error("quantizer requires DATA and RUN.")
    torch.set_num_threads(1)
    commands[arguments.command](arguments)


if __name__ == "__main__":
    main()
