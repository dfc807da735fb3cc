"""Time `promote`, and the `score` after it, on an output with generated rows. Linux only.

    python benchmarks/promotion.py [--rows 1000 1000000] [--held-out 200]

The models are hand-written graphs, so the times exclude a real network's inference on the held-out images.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
from exports import write_rows
from timing import time_command

import boxscore
from boxscore.artifacts.schemas import MANIFEST
from boxscore.artifacts.tables import write_table
from boxscore.core.transforms import Resize
from boxscore.storage import Directory

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from support.blocks import build_model_card, write_images, write_run
from support.scores import write_labelled_images


def time_commands(directory, row_count, held_out_count):
    for name, fields in {"old": {"preprocessing": Resize(16, 12)}, "new": {}}.items():
        run = write_run(directory / name, build_model_card(name, **fields))
        write_table(run, "manifest", pa.Table.from_pylist([], MANIFEST))
    write_labelled_images(directory / "holdout", range(held_out_count))
    data, scores = write_images(directory / "data", [0]), Directory(directory / "scores")
    boxscore.score(data.url, run=directory / "old", out=scores.url)
    write_rows(scores, "old", 0, row_count, row_count, "hash")  # replaces the scored row

    commands = {
        f"promote, compared on {held_out_count:,} images": "promote new --to scores --on holdout",
        "score of one new image after it": "score data --run old --out scores",
        "rollback": "promote old --to scores --force",
    }
    for name, command in commands.items():
        timing = time_command(
            sys.executable, "-m", "boxscore", *command.split(), cwd=directory, watch_memory=True
        )
        figures = f"{timing.seconds:.1f} | {timing.cpu_seconds:.1f} | {timing.peak_mb:.0f}"
        print(f"| {name} | {row_count:,} | {figures} |", flush=True)
    assert boxscore.query(scores.url, "FROM promotions")["reason"].to_pylist() == [
        "initial",
        "better",
        "forced",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 1_000_000])
    parser.add_argument("--held-out", type=int, default=200)
    arguments = parser.parse_args()
    print("| command | stored rows | seconds | CPU seconds | peak MB |\n|---|---|---|---|---|")
    for row_count in arguments.rows:
        with tempfile.TemporaryDirectory() as directory:
            time_commands(Path(directory), row_count, arguments.held_out)
