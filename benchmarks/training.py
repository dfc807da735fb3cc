"""Time whole `boxscore train` commands and print their metrics: the training table of docs/benchmarks.md.

    python benchmarks/training.py DATA RUNS [CASE ...]

DATA contains the directories pets, airplanes, bccd and raccoon. Each case trains a new run in RUNS/CASE.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import boxscore
from boxscore.training.job import WORKER_ENVIRONMENT

DEFAULT_FLAGS = "--models mobilenetv2"
CASES = {
    "classic": ("pets", "--models classic-mobilenetv2"),
    "fast": ("pets", "fast.yaml"),
    "pets": ("pets", DEFAULT_FLAGS),
    "two-workers": ("pets", f"{DEFAULT_FLAGS} --workers 2"),
    "accurate": ("pets", "accurate.yaml"),
    "airplanes": ("airplanes", DEFAULT_FLAGS),
    "bccd": ("bccd", DEFAULT_FLAGS),
    **{f"raccoon-{seed}": ("raccoon", f"{DEFAULT_FLAGS} --split-seed {seed}") for seed in range(3)},
    "synth": ("synth", DEFAULT_FLAGS),
}
PEERS = ["ssdlite320_mobilenet_v3_large", "fasterrcnn_mobilenet_v3_large_320_fpn"]
METRICS_SQL = """
    SELECT model, split, images, mean_iou, accuracy, map, map50 FROM summary
    WHERE split IN ('val', 'test') ORDER BY model = 'constant', split DESC
"""
METRICS_FORMAT = (
    "  {model}, {images} {split}: IoU {mean_iou:.4f}, accuracy {accuracy:.1%}, mAP {map:.3f}/{map50:.3f}"
)
TIMES_SQL = "SELECT sum(seconds) AS epochs, sum(data_wait_seconds) AS waiting FROM history"


def time_training(data, output_directory, arguments):
    shutil.rmtree(output_directory, ignore_errors=True)
    command = [
        sys.executable,
        "-m",
        "boxscore",
        "train",
        *arguments.split(),
        "--data",
        data,
        "--out",
        output_directory,
    ]
    started = time.perf_counter()
    with output_directory.with_suffix(".log").open("w") as log:
        subprocess.run(command, stdout=log, stderr=log, check=True)
    return time.perf_counter() - started


def print_metrics(case, output_directory, seconds):
    (times,) = boxscore.query(output_directory, TIMES_SQL).to_pylist()
    print(
        f"{case}: {seconds:.0f} s, {times['epochs'] / seconds:.0%} of it in epochs, "
        f"which wait for data {times['waiting'] / times['epochs']:.1%} of the time"
    )
    for row in boxscore.query(output_directory, METRICS_SQL).to_pylist():
        print(METRICS_FORMAT.format(**row), flush=True)


def train_peers(output_directory, seconds):
    """Train each torchvision detector for `seconds`, with boxscore's allocator and thread settings."""
    for name in PEERS:
        script = Path(__file__).parent / "peers" / "torchvision_detector.py"
        subprocess.run(
            [sys.executable, script, name, output_directory, str(seconds)],
            env=os.environ | WORKER_ENVIRONMENT,
            check=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--peers", action="store_true", help="also train torchvision's detectors")
    arguments = parser.parse_args()
    arguments.runs.mkdir(parents=True, exist_ok=True)
    for case in arguments.cases:
        dataset, flags = CASES[case]
        data, output_directory = arguments.data / dataset, arguments.runs / case
        if dataset == "synth":
            boxscore.synth(data := arguments.runs / "sprites", objects=8)
        print_metrics(case, output_directory, seconds := time_training(data, output_directory, flags))
        if arguments.peers:
            train_peers(output_directory, seconds)


if __name__ == "__main__":
    main()
