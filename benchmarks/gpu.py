"""Measures scoring on a GPU, beside eager float32 torch, and compares the boxes with the CPU's.

    python benchmarks/gpu.py RUN PHOTOS [--images 400000] [--parts engine,command,baseline]

The JPEGs in PHOTOS are re-encoded with a long side of 640 pixels, and linked until there are `--images`.
The part `parent` needs no GPU: it measures the parent process's CPU time per image with a stub model.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import duckdb
import numpy as np
from PIL import Image
from timing import time_command

from boxscore.artifacts.model_cards import load_stored_models
from boxscore.core.boxes import CORNERS, compute_box_iou
from boxscore.storage import Directory

BENCHMARKS = Path(__file__).resolve().parent
LONG_SIDE, JPEG_QUALITY = 640, 95
MAX_PHOTO_COUNT = 256
MIN_MEAN_IOU = 0.99
SCORE_AND_PRINT_CPU_SECONDS = """
import sys, time, boxscore
boxscore.score(sys.argv[1], run=sys.argv[2], out=sys.argv[3])
print(time.process_time())
"""


def encode_photos(source_directory, directory, long_side=LONG_SIDE):
    """Write the first photos in `source_directory` to `directory`, with their aspect ratios."""
    directory.mkdir()
    for index, path in enumerate(sorted(source_directory.glob("*.jpg"))[:MAX_PHOTO_COUNT]):
        image = Image.open(path).convert("RGB")
        size_wh = [round(side * long_side / max(image.size)) for side in image.size]
        image.resize(size_wh).save(directory / f"{index}.jpg", quality=JPEG_QUALITY)
    return directory


def link_photos(photos, directory, image_count):
    """Fill `directory` with subdirectories of hard links to `photos`, named by their index."""
    names = sorted(os.listdir(photos))
    for index in range(image_count):
        copy_index, name = index // len(names), names[index % len(names)]
        if name == names[0]:
            os.makedirs(f"{directory}/{copy_index}")
        os.link(f"{photos}/{name}", f"{directory}/{copy_index}/{name}")
    return directory


def measure_images_per_second(function, images):
    """Return the median throughput of `function(images)`, which must synchronize, after a warm-up."""
    seconds = []
    for _ in range(9):
        start_time = time.perf_counter()
        function(images)
        seconds.append(time.perf_counter() - start_time)
    return len(images) / statistics.median(seconds[3:])


def benchmark_engine(model, photos):
    """Time the engine and the eager network on the same pixels, which are already on the GPU."""
    import torch

    from boxscore.inference.torch_engine import TorchEngine
    from boxscore.models.network import convert_to_numpy, load_network

    size_wh = model.card.preprocessing.width, model.card.preprocessing.height
    pixels = np.stack([Image.open(path).resize(size_wh) for path in photos.iterdir()])
    images = torch.tensor(np.resize(pixels, (1024, *pixels.shape[1:])), device="cuda")
    network = load_network(model).cuda().requires_grad_(False)
    eager_rate = max(
        measure_images_per_second(lambda batch: convert_to_numpy(network(batch)), images[:batch_size])
        for batch_size in (128, 512)
    )
    rate = measure_images_per_second(TorchEngine(model, "cuda"), images)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(f"engine: {rate:,.0f} images/s, eager float32 {eager_rate:,.0f}: {rate / eager_rate:.1f}x")


def time_score(data, run, model_name, output_directory, **environment):
    command = ["score", data, "--run", run, "--models", model_name, "--out", output_directory]
    return time_command(sys.executable, "-m", "boxscore", *command, env=os.environ | environment)


def query_predictions(output_directory, sql):
    predictions = duckdb.read_parquet(f"{output_directory}/predictions/*/*.parquet")
    return predictions.query("predictions", sql).fetchall()


def compute_mean_iou(actual_directory, expected_directory):
    """Return the mean IoU of each counted detection in `expected_directory` with the closest of its class."""
    corners = ", ".join(f"d.{corner}" for corner in CORNERS)
    sql = f"SELECT parse_filename(image), d.label, [{corners}] FROM predictions, unnest(detections) AS t(d)"
    boxes = {}
    for name, label, box in query_predictions(actual_directory, f"{sql} WHERE image LIKE '0/%'"):
        boxes.setdefault((name, label), []).append(box)
    return statistics.mean(
        float(compute_box_iou(np.array(box), np.array(boxes.get((name, label), [[0] * 4]))).max())
        for name, label, box in query_predictions(expected_directory, f"{sql} WHERE d.score >= threshold")
    )


def benchmark_command(run, model_name, photos, data, image_count):
    """Time the whole `score` command, and check its rows against those of the CPU."""
    gpu_scores, cpu_scores = data.with_name("gpu"), data.with_name("cpu")
    timing = time_score(data, run, model_name, gpu_scores)
    print(
        f"boxscore score: {image_count:,} images in {timing.seconds:.1f} s, "
        f"{image_count / timing.seconds:,.0f} images/s, {timing.cpu_seconds:.0f} CPU seconds"
    )
    [(row_count, engines, seconds)] = query_predictions(
        gpu_scores,
        "SELECT count(*), list(DISTINCT engine), epoch(max(scored_at) - min(scored_at)) "
        "FROM predictions WHERE status = 'ok'",
    )
    print(f"  {row_count / seconds:,.0f} images/s between the first and the last batch, on {engines}")
    time_score(photos, run, model_name, cpu_scores, CUDA_VISIBLE_DEVICES="")
    mean_iou = compute_mean_iou(gpu_scores, cpu_scores)
    print(f"  boxes agree with the CPU's at a mean IoU of {mean_iou:.4f}")
    assert row_count == image_count and mean_iou >= MIN_MEAN_IOU


def benchmark_baseline(run, model_name, data, image_count):
    timing = time_command(sys.executable, BENCHMARKS / "peers/torch_loader.py", run, model_name, data)
    print(
        f"eager DataLoader: {image_count:,} images in {timing.seconds:.1f} s, "
        f"{image_count / timing.seconds:,.0f} images/s\n  {timing.last_line}"
    )


def benchmark_parent(source_directory, scratch, image_count):
    """Print the parent's CPU time per image, as the slope between a tenth of `image_count` and all of it."""
    sys.path.append(str(BENCHMARKS.parent / "tests"))
    from support.blocks import write_run

    run, photos = write_run(scratch / "stub").url, encode_photos(source_directory, scratch / "thumbnails", 64)
    counts, seconds = (image_count // 10, image_count), []
    for count in counts:
        data = link_photos(photos, scratch / f"data-{count}", count)
        timing = time_command(sys.executable, "-c", SCORE_AND_PRINT_CPU_SECONDS, data, run, f"{data}-scores")
        seconds.append(float(timing.last_line))
    print(f"parent process: {1e3 * (seconds[1] - seconds[0]) / (counts[1] - counts[0]):.3f} CPU ms per image")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--model", default="mobilenetv2")
    parser.add_argument("--images", type=int, default=400_000)
    parser.add_argument("--parts", default="engine,command,baseline")
    options = parser.parse_args()
    parts = options.parts.split(",")
    with tempfile.TemporaryDirectory() as scratch:
        photos = encode_photos(options.photos, Path(scratch, "photos"))
        mean_bytes = statistics.mean(path.stat().st_size for path in photos.iterdir())
        print(f"{os.cpu_count()} CPUs, JPEGs of {mean_bytes / 1e3:.0f} kB")
        if "command" in parts or "baseline" in parts:
            data = link_photos(photos, Path(scratch, "data"), options.images)
        if "command" in parts:
            benchmark_command(options.run, options.model, photos, data, options.images)
        if "baseline" in parts:
            benchmark_baseline(options.run, options.model, data, options.images)
        if "parent" in parts:
            benchmark_parent(options.photos, Path(scratch), options.images)
        if "engine" in parts:  # last, because this process then keeps GPU memory
            benchmark_engine(load_stored_models(Directory(options.run))[options.model], photos)


if __name__ == "__main__":
    main()
