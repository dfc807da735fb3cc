"""Measure the driver's peak memory and CPU time at several dataset sizes. Linux only.

python benchmarks/listing.py discover 100000 10000000 --storage s3    # unlabelled images on a mock S3 server
python benchmarks/listing.py discover 100000 1000000 --flat           # empty files in one local directory
python benchmarks/listing.py inspect 10000 1000000 --format coco      # checking, near-duplicates and splits
"""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from stub_images import build_install_statement
from timing import time_command

STATEMENTS = {
    "discover": "from boxscore.datasets import discover_source;"
    "from boxscore.settings.data import DataSettings;"
    "sum(map(len, discover_source(DataSettings(data=sys.argv[1])).iter_entries()))",
    "inspect": "import boxscore; repr(boxscore.inspect(sys.argv[1]))",
}
PRINT_PEAK_KILOBYTES = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
SIDE, IMAGES_PER_DIRECTORY = 32, 5000
BITMAP_HEADER = (
    b"BM" + np.array([54 + 3 * SIDE**2, 0, 54, 40, SIDE, SIDE, 24 << 16 | 1, *[0] * 6], "<u4").tobytes()
)


def get_key(index: int, options: argparse.Namespace) -> str:
    return f"{'images' if options.flat else f'day{index // IMAGES_PER_DIRECTORY:04}'}/frame_{index:08}.bmp"


def iter_boxes(index: int, box_count: int) -> Iterator[tuple[int, int, int, int, int]]:
    """Yield `(class id, x, y, width, height)`, in pixels."""
    for seed in range(index * box_count, (index + 1) * box_count):
        yield seed % 20, seed % 13, seed % 17, 5 + seed % 7, 5 + seed % 11


def write_images(directory: Path, count: int, options: argparse.Namespace) -> None:
    rng = np.random.default_rng(0)
    for index in range(count):
        path = f"{directory}/{get_key(index, options)}"
        if index % IMAGES_PER_DIRECTORY == 0:
            Path(first_path := path).parent.mkdir(exist_ok=True)
        if options.benchmark == "inspect" and not options.stub_images:
            Path(path).write_bytes(BITMAP_HEADER + rng.bytes(3 * SIDE**2))
        elif path == first_path:
            Path(path).touch()
        else:
            os.link(first_path, path)


def write_yolo(directory: Path, count: int, options: argparse.Namespace) -> None:
    for index in range(count):
        rows = (
            f"{label} {(x + width / 2) / SIDE} {(y + height / 2) / SIDE} {width / SIDE} {height / SIDE}\n"
            for label, x, y, width, height in iter_boxes(index, options.boxes)
        )
        (directory / get_key(index, options)).with_suffix(".txt").write_text("".join(rows))


def write_csv(directory: Path, count: int, options: argparse.Namespace) -> None:
    with open(directory / "labels.csv", "w") as file:
        file.write("filename,class,xmin,ymin,xmax,ymax\n")
        for index in range(count):
            for label, x, y, width, height in iter_boxes(index, options.boxes):
                file.write(
                    f"{get_key(index, options)},class {label},{x}.5,{y}.5,{x + width}.5,{y + height}.5\n"
                )


def write_coco(directory: Path, count: int, options: argparse.Namespace) -> None:
    categories = json.dumps([{"id": label, "name": f"class {label}"} for label in range(20)])
    with open(directory / "labels.json", "w") as file:
        file.write(f'{{"categories":{categories},"images":[')
        for index in range(count):
            name = get_key(index, options)
            file.write(
                f'{"," * bool(index)}{{"id":{index},"file_name":"{name}","width":{SIDE},"height":{SIDE}}}'
            )
        file.write('],"annotations":[')
        boxes = ((index, box) for index in range(count) for box in iter_boxes(index, options.boxes))
        for box_id, (index, (label, x, y, width, height)) in enumerate(boxes):
            file.write(
                f'{"," * bool(box_id)}{{"id":{box_id},"image_id":{index},"category_id":{label},'
                f'"bbox":[{x}.5,{y}.5,{width},{height}],"area":{width * height},"iscrowd":0}}'
            )
        file.write("]}")


LABEL_WRITERS = {"yolo": write_yolo, "csv": write_csv, "coco": write_coco}


@contextmanager
def create_dataset(count: int, options: argparse.Namespace) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the location of `count` images, and the environment variables with which to read it."""
    if options.storage == "s3":
        sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
        from support.generated_s3 import GeneratedDataset, load_samples, start_generated_s3

        with start_generated_s3(GeneratedDataset(count, load_samples(), labels=None)) as server:
            yield server.url, server.environment
        return
    with tempfile.TemporaryDirectory() as directory:
        write_images(Path(directory), count, options)
        if options.benchmark == "inspect":
            LABEL_WRITERS[options.format](Path(directory), count, options)
        yield directory, {}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=STATEMENTS)
    parser.add_argument("sizes", type=int, nargs="+", help="numbers of images")
    parser.add_argument("--storage", choices=["disk", "s3"], default="disk", help="for discover")
    parser.add_argument("--flat", action="store_true", help="put all local images in one directory")
    parser.add_argument("--format", choices=LABEL_WRITERS, default="yolo", help="for inspect")
    parser.add_argument("--boxes", type=int, default=3, help="per image, for inspect")
    parser.add_argument("--stub-images", action="store_true", help="for inspect: read no image file")
    options = parser.parse_args()
    if (options.benchmark, options.storage) == ("inspect", "s3"):
        parser.error("inspect needs --storage disk")
    script = f"import sys; {STATEMENTS[options.benchmark]}; {PRINT_PEAK_KILOBYTES}"
    if options.stub_images:
        script = f"{build_install_statement(SIDE)}; {script}"
    for size in options.sizes:
        with create_dataset(size, options) as (location, environment):
            timing = time_command(sys.executable, "-c", script, location, env=os.environ | environment)
        print(
            f"{size:12,} images: {timing.seconds:6.1f} s, {timing.cpu_seconds:6.1f} s of CPU, "
            f"driver's peak {int(timing.last_line) / 1024:4.0f} MB",
            flush=True,
        )
