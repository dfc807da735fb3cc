"""Compare imported models with the tools that exported them: their boxes, or the time to score. Linux only.

    python benchmarks/importing.py boxes ultralytics VENV IMAGES FILE.onnx...
    python benchmarks/importing.py boxes d-fine VENV IMAGES FILE.onnx --classes cat,dog
    python benchmarks/importing.py speed ultralytics VENV JPEGS FILE.onnx... --images 500

VENV is the tool's own environment. The tools contact outside hosts unless they cannot, so this runs only
without a network: in `unshare --net`, after `ip link set lo up`. `boxes` fails if a box differs by over half
a pixel, or if only one side has it.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from timing import time_command

import boxscore

PEERS = Path(__file__).resolve().parent / "peers"
MAX_DISTANCE_PIXELS = 0.5
SCORE_MARGIN = 0.002  # a detection this close to --min-score may be on either side of it


def measure_distances(rows, other_rows, min_score):
    """Return the largest coordinate difference from each row to the nearest other row of its class."""
    return [
        min(
            (abs(np.subtract(row[:4], other[:4])).max() for other in other_rows if other[5] == row[5]),
            default=np.inf,
        )
        for row in rows
        if row[4] >= min_score + SCORE_MARGIN
    ]


def compare_boxes(options, python, work_directory):
    arguments = options.tool, options.min_score, options.data, *options.graphs
    expected = json.loads(time_command(python, PEERS / "exporter_boxes.py", *arguments).last_line)
    largest_distance = 0
    for index, (graph, rows_by_image) in enumerate(expected.items()):
        result = boxscore.import_model(graph, out=work_directory / str(index), classes=options.classes)
        model, names = boxscore.load(result.out), result.card.network["class_names"]
        distances, box_count = [], 0
        for image, rows in rows_by_image.items():
            rows = [[*row[:5], names[int(row[5])]] for row in rows if int(row[5]) in names]
            actual = [[*item[2:], item.score, item.label] for item in model.predict(image, options.min_score)]
            distances += measure_distances(rows, actual, options.min_score)
            distances += measure_distances(actual, rows, options.min_score)
            box_count += len(rows)
        distance = max(distances, default=np.inf)
        largest_distance = max(largest_distance, distance)
        print(
            f"{Path(graph).name:<28}{box_count:6,} boxes in {len(rows_by_image)} images, "
            f"within {distance:.4f} pixels"
        )
    if largest_distance > MAX_DISTANCE_PIXELS:
        sys.exit(f"A box differs by more than {MAX_DISTANCE_PIXELS} pixels.")


def compare_speed(options, python, work_directory):
    (images := work_directory / "images").mkdir()
    for index, path in enumerate(islice(cycle(sorted(Path(options.data).rglob("*.jp*g"))), options.images)):
        shutil.copy(path, images / f"{index:07d}.jpg")
    for index, graph in enumerate(options.graphs):
        result = boxscore.import_model(graph, out=work_directory / str(index))
        size = result.card.preprocessing
        command = sys.executable, "-m", "boxscore", "score", images, "--run", result.out
        own = time_command(*command, "--out", work_directory / f"scores{index}")
        assert f" {options.images:,} new, 0 changed, 0 failed" in own.last_line, own.last_line
        peer = time_command(
            python, PEERS / "ultralytics_predict.py", "predict", graph, size.height, size.width, images
        )
        print(f"{Path(graph).name}, {size.width}×{size.height}, {options.images:,} images")
        for name, timing in (
            ("boxscore score", own),
            (f"Ultralytics predict ({peer.last_line} images)", peer),
        ):
            print(f"  {name:<40}{timing.seconds:8.1f} s{timing.cpu_seconds:8.1f} CPU s")
        print(f"  boxscore is {peer.seconds / own.seconds:.2f}x as fast", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=["boxes", "speed"])
    parser.add_argument("tool", choices=["ultralytics", "rf-detr", "d-fine"])
    parser.add_argument("venv")
    parser.add_argument("data", help="a directory of images")
    parser.add_argument("graphs", nargs="+")
    parser.add_argument("--classes", help="for a file without class names")
    parser.add_argument("--min-score", type=float, default=0.05)
    parser.add_argument(
        "--images", type=int, default=500, help="the JPEGs are repeated to make up this count"
    )
    options = parser.parse_args()
    if options.part == "speed" and options.tool != "ultralytics":
        parser.error("the part speed applies only to ultralytics")
    if len(Path("/proc/net/route").read_text().splitlines()) > 1:
        parser.error("run it without a network: see --help")
    with tempfile.TemporaryDirectory(prefix="boxscore-benchmark-") as work_directory:
        os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=work_directory)
        compare = compare_boxes if options.part == "boxes" else compare_speed
        compare(options, Path(options.venv, "bin/python").absolute(), Path(work_directory))


if __name__ == "__main__":
    main()
