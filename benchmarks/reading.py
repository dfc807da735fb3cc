"""Time the reading of datasets. Each measurement runs in its own process, on generated files.

python benchmarks/reading.py coco      # a file of train2017's size, beside pycocotools
python benchmarks/reading.py listing   # discovering 1,000,000 unlabelled images, beside the bare listing
"""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from timing import time_command

DISCOVER = (
    "from boxscore.datasets import discover_source; from boxscore.settings.data import DataSettings",
    "discover_source(DataSettings(data=path))",
)
LIST = "from boxscore.storage import Directory", "Directory(path).list_files()"
PYCOCOTOOLS = "from pycocotools.coco import COCO", "COCO(path + '/instances_train2017.json')"


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:6.2f} s, {self.cpu_seconds:6.2f} s of CPU, {self.megabytes:5.0f} MB"


def time_statement(imports: str, statement: str, path: Path) -> Cost:
    """Measure `statement` in a new process, excluding its `imports`."""
    clocks = "(time.perf_counter(), time.process_time())"
    script = f"import time; {imports}; path = {str(path)!r}; a = {clocks}; kept = {statement}; b = {clocks}"
    timing = time_command(
        sys.executable, "-c", f"{script}; print(b[0] - a[0], b[1] - a[1])", watch_memory=True
    )
    seconds, cpu_seconds = map(float, timing.last_line.split())
    return Cost(seconds, cpu_seconds, timing.peak_mb)


def benchmark_coco(directory: Path, scale: float) -> None:
    """Polygons of 28 points give train2017's file size, 470 MB. boxscore also lists and pairs the images."""
    rng, image_count, box_count = random.Random(0), round(118_000 * scale), round(860_000 * scale)
    (directory / "train2017").mkdir()
    for index in range(image_count):
        (directory / "train2017" / f"{index:012d}.jpg").touch()
    polygons = [[round(rng.uniform(0, 480), 2) for _ in range(56)] for _ in range(1000)]
    dataset = {
        "images": [
            {"id": n, "file_name": f"{n:012d}.jpg", "width": 640, "height": 480} for n in range(image_count)
        ],
        "annotations": [
            {
                "segmentation": [rng.choice(polygons)],
                "area": rng.uniform(1, 9000),
                "iscrowd": 0,
                "image_id": rng.randrange(image_count),
                "bbox": [round(rng.uniform(1, 240), 2) for _ in range(4)],
                "category_id": rng.randrange(80),
                "id": index,
            }
            for index in range(box_count)
        ],
        "categories": [{"id": index, "name": f"class {index}"} for index in range(80)],
    }
    size = (directory / "instances_train2017.json").write_text(json.dumps(dataset, separators=(",", ":")))
    del dataset
    print(f"{image_count:,} images, {box_count:,} boxes, {size / 1e6:.0f} MB")
    cost, pycocotools_cost = time_statement(*DISCOVER, directory), time_statement(*PYCOCOTOOLS, directory)
    print(f"boxscore:    {cost}\npycocotools: {pycocotools_cost}")
    print(f"ratio {cost.seconds / pycocotools_cost.seconds:.2f}")


def benchmark_listing(directory: Path, scale: float) -> None:
    count = round(1_000_000 * scale)
    for index in range(count):
        if index % 5000 == 0:
            (day := directory / f"day{index // 5000:03d}").mkdir()
        (day / f"{index:08d}.jpg").touch()
    print(f"{count:,} images\nlisting:  {time_statement(*LIST, directory)}")
    print(f"discover: {time_statement(*DISCOVER, directory)}")


if __name__ == "__main__":
    benchmarks = {"coco": benchmark_coco, "listing": benchmark_listing}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--scale", type=float, default=1, help="a fraction of the full size")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        benchmarks[options.benchmark](Path(scratch), options.scale)
