"""Compare `train --init` with a fresh training, after a dataset gains 25% more images and one class.

    python benchmarks/warm_start.py RUNS [--data DIRECTORY --new-class NAME] [--count N] [TRAIN_FLAG ...]

The old run trains on 80% of the images, without the boxes of the new class. The other two train on all of
them, with equal splits. Without `--data`, `--count` images of three classes are generated. Other flags, such
as `--size 160`, go to the old and the fresh training; the warm start has only `--init`.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from PIL import ImageOps
from timing import time_command

import boxscore
from boxscore.artifacts.tables import write_table
from boxscore.datasets.synthetic.sprites import draw_default_sprites
from boxscore.storage import Directory

OLD_FRACTION = 0.8
GENERATED_CLASS = "acrobat"
METRICS_SQL = """
    SELECT split, s.images, s.map, c.map AS new_class_map, (SELECT max(epoch) FROM history) AS epochs
    FROM summary s JOIN classes c USING (model, split)
    WHERE model != 'constant' AND split != 'train' AND label = '{}' ORDER BY split DESC
"""
METRICS_FORMAT = "  {images} {split} images: mAP {map:.3f}, new class {new_class_map:.3f}, {epochs} epochs"


def generate_dataset(directory, image_count):
    """Generate scenes with the two built-in figures, and a third that is one of them upside down."""
    sprites, sprite_directory = draw_default_sprites(), directory / "sprites"
    sprites[GENERATED_CLASS] = ImageOps.flip(sprites["scout"])
    sprite_directory.mkdir(parents=True, exist_ok=True)
    for name, sprite in sprites.items():
        sprite.save(sprite_directory / f"{name}.png")
    return boxscore.synth(directory / "data", count=image_count, objects=3, sprites=sprite_directory).out


def write_labels(data, directory):
    """Write the manifests `new`, with all images of `data`, and `old`, with a random part of them."""
    manifest = boxscore.inspect(data).manifest
    rows = np.random.default_rng(0).permutation(len(manifest))[: round(OLD_FRACTION * len(manifest))]
    for name, table in {"new": manifest, "old": manifest.take(np.sort(rows))}.items():
        write_table(Directory(directory / name), "manifest", table)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", type=Path, help="a new directory")
    parser.add_argument("--data")
    parser.add_argument("--new-class", default=GENERATED_CLASS)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--models", default="mobilenetv2", help="one model")
    arguments, flags = parser.parse_known_args()
    runs, flags = arguments.runs, ["--models", arguments.models, *flags]
    runs.mkdir(parents=True)
    data = arguments.data or generate_dataset(runs, arguments.count)
    write_labels(data, runs / "labels")

    def train_run(name, labels, *train_flags):
        command = ["train", data, "--annotations", runs / "labels" / labels, "--out", runs / name]
        timing = time_command(sys.executable, "-m", "boxscore", *command, *train_flags)
        print(f"{name}: {timing.cpu_seconds:.0f} CPU s, {timing.seconds:.0f} s", flush=True)
        for row in boxscore.query(runs / name, METRICS_SQL.format(arguments.new_class)).to_pylist():
            print(METRICS_FORMAT.format(**row), flush=True)
        return timing

    train_run("old", "old", "--drop-classes", arguments.new_class, *flags)
    warm, fresh = train_run("warm", "new", "--init", runs / "old"), train_run("fresh", "new", *flags)
    print(
        f"warm / fresh: {warm.cpu_seconds / fresh.cpu_seconds:.2f} of the CPU time, "
        f"{warm.seconds / fresh.seconds:.2f} of the wall time"
    )


if __name__ == "__main__":
    main()
