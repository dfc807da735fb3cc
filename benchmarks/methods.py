"""Trains the classic methods on the data that they are known from, and times their optimizations.

    python benchmarks/methods.py DATA RUNS train [MODEL ...]   # prints its table in docs/benchmarks.md
    python benchmarks/methods.py DATA RUNS frozen              # classic-vgg16's epochs
    python benchmarks/methods.py DATA RUNS windows             # sliding-window beside cropping each window
    python benchmarks/methods.py DATA RUNS regions             # rcnn's seconds an image

DATA holds the directories pets, airplanes and raccoon. The runs stay in RUNS, so nothing is trained twice.
Without a MODEL, the default trains beside them all. Timings are CPU seconds on one thread.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.compute as pc
import torch

import boxscore
from boxscore.artifacts.model_cards import load_stored_models
from boxscore.artifacts.tables import from_parquet, read_table
from boxscore.core.boxes import Detections, concat_detections
from boxscore.evaluation.validation import compute_validation_metrics
from boxscore.inference.detection import predict_detections
from boxscore.inference.engines import PackedModel
from boxscore.inference.onnx_engine import OnnxEngine
from boxscore.models.network import load_network
from boxscore.storage import Directory
from boxscore.training.blocks import Block, DecodeImages

DEFAULT = "mobilenetv2"
METHODS = {
    "pets": ["classic-mobilenetv2", "classic-resnet50", "per-class"],
    "airplanes": ["classic-vgg16"],
    "one-sprite": ["classic-cnn"],
    "sprites": ["sliding-window"],
    "raccoon": ["rcnn", "faster-rcnn"],
}
SYNTHETIC = {
    "one-sprite": {"count": 20_000, "vary_size": False, "scenes": 1},
    "sprites": {"count": 500, "objects": 5},
}
TABLE = """
    SELECT model, images, mean_iou, map, map50, accuracy, latency_ms FROM summary
    WHERE split = 'val' ORDER BY model = 'constant', model = 'mobilenetv2', model
"""


def train_methods(data, runs, names):
    for dataset, methods in METHODS.items():
        if models := [name for name in names or [*methods, DEFAULT] if name in (*methods, DEFAULT)]:
            if dataset in SYNTHETIC:
                boxscore.synth(get_data_directory(dataset, data, runs), **SYNTHETIC[dataset])
            boxscore.train(get_data_directory(dataset, data, runs), out=runs / dataset, models=models)

    print("| data | model | `val` images | mean IoU | mAP | mAP50 | accuracy | ms |\n" + "|---" * 8 + "|")
    for dataset in (dataset for dataset in METHODS if (runs / dataset / "summary").exists()):
        for row in boxscore.query(runs / dataset, TABLE).to_pylist():
            metrics = " | ".join(f"{row[name]:.3f}" for name in ("mean_iou", "map", "map50"))
            latency = f"{row['latency_ms']:,.1f}" if row["latency_ms"] else ""
            accuracy = f"{row['accuracy']:.1%}"
            print(f"| {dataset} | `{row['model']}` | {row['images']} | {metrics} | {accuracy} | {latency} |")


def time_feature_cache(data, runs, _):
    model = load_stored_models(Directory(runs / "airplanes"))["classic-vgg16"]
    seconds = from_parquet(model.read("history.parquet"), "history")["seconds"].to_pylist()
    first, total = seconds[0], sum(seconds)
    print(
        f"the first epoch takes {first:.1f} s and all {len(seconds)} take {total:.1f} s: {total / first:.2f}x"
    )


def time_sliding_window(data, runs, _):
    model, val = load_model_and_val("sprites", "sliding-window", data, runs)
    cropping = CroppingEngine(load_network(model))
    cropping.select_batch_size()
    shared = time_engine("shared", OnnxEngine(model.read("model.onnx")), model, val)  # both in float32
    cropped = time_engine("cropped", cropping, model, val)
    print(f"{cropping.windows:,} windows an image, cropped {cropping.batch} at a time")
    print(f"sharing is {cropped / shared:.0f}x as fast")


def time_rcnn(data, runs, _):
    from boxscore.models.classic.regions import propose_regions

    model, val = load_model_and_val("raccoon", "rcnn", data, runs)
    counts = [len(propose_regions(image, model.card.network["options"]["proposals"])) for image in val.pixels]
    print(f"proposals an image: from {min(counts)} to {max(counts)}, median {np.median(counts):.0f}")
    time_engine("rcnn", PackedModel.from_stored(model, on_gpu=False).create_engine(), model, val)


class CroppingEngine:
    """The same weights, pyramid, stride and runtime, but every window goes through the network by itself."""

    def __init__(self, network):
        self.network, self.window = network, network.head.options.window
        example = torch.zeros(2, 3, self.window, self.window)
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                OneWindow(network).eval(),
                (example,),
                input_names=["crops"],
                dynamic_shapes=({0: "batch"},),
                verbose=False,
            )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)

    def select_batch_size(self):
        crops, seconds = torch.zeros(256, 3, self.window, self.window), {}
        for self.batch in (1, 1, 2, 4, 16, 64):  # the first warms up
            started = time.process_time()
            self.compute_window_maps(crops)
            seconds[self.batch] = time.process_time() - started
        self.batch = min(seconds, key=seconds.get)

    def compute_window_maps(self, crops):
        parts = [
            self.session.run(None, {"crops": part.contiguous().numpy()})[0]
            for part in crops.split(self.batch)
        ]
        return torch.from_numpy(np.concatenate(parts))[:, :, 0, 0]

    @torch.no_grad()
    def __call__(self, pixels):
        head, levels = self.network.head, []
        for level in head.iter_image_pyramid(self.network.normalize_images(torch.tensor(pixels))):
            crops = (
                level[0]
                .unfold(1, self.window, head.options.stride)
                .unfold(2, self.window, head.options.stride)
            )
            rows = [self.compute_window_maps(row) for row in crops.permute(1, 2, 0, 3, 4)]
            levels.append(torch.stack(rows).permute(2, 0, 1)[None])
        outputs = head.merge_levels(levels)
        self.windows = outputs[0].shape[1]
        return Detections(*(tensor.numpy() for tensor in head.decode_outputs(outputs)))


class OneWindow(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, crops):
        return self.network.head.compute_window_maps(self.network.backbone(crops)[-1])


def get_data_directory(dataset, data, runs):
    return runs / f"{dataset}-data" if dataset in SYNTHETIC else data / dataset


def load_model_and_val(dataset, name, data, runs):
    model = load_stored_models(Directory(runs / dataset))[name]
    rows = read_table(model.run, "manifest").filter(pc.field("split") == "val").combine_chunks()
    decoded = DecodeImages(Directory(get_data_directory(dataset, data, runs)), model.card.preprocessing)(rows)
    return model, Block(decoded, model.card.preprocessing, model.card.classes)


def time_engine(name, engine, model, val):
    def run_each_image(pixels):
        return concat_detections(engine(image[None]) for image in pixels)

    started = time.process_time()
    detections = predict_detections(
        run_each_image, model.card.preprocessing, val.pixels, val.sizes_wh
    ).detections
    seconds = (time.process_time() - started) / len(val.pixels)
    metrics = compute_validation_metrics(
        pa.concat_arrays(val.rows["objects"].chunks), detections, model.card.classes
    )
    print(f"{name}: {seconds:.3f} s an image, mAP {metrics.map:.3f}, mAP50 {metrics.map50:.3f}", flush=True)
    return seconds


if __name__ == "__main__":
    parts = {
        "train": train_methods,
        "frozen": time_feature_cache,
        "windows": time_sliding_window,
        "regions": time_rcnn,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("part", choices=parts)
    parser.add_argument("models", nargs="*")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    parts[arguments.part](arguments.data, arguments.runs, arguments.models)
