"""Measure the driver of `boxscore score` on large inputs. Linux only.

    python benchmarks/scale.py nightly 100000 10000000   # peak memory with 1,000 new images, and with none
    python benchmarks/scale.py driver 1000000            # CPU seconds per million rows, with a stub stage
    python benchmarks/scale.py driver 1000000 --ray      # the same on a private Ray

`nightly` runs the whole command on a generated bucket, with a local output that has a row for all but
the new images. `driver` runs `score_images` on a prepared listing. Its workers read no image, and write real
rows.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from boxscore.artifacts import keyed_table
from boxscore.artifacts.tables import conform_table, read_table, to_parquet
from boxscore.core.arrow import with_column
from boxscore.core.boxes import Detections
from boxscore.core.spill import BATCH_ROWS, SpilledTable
from boxscore.evaluation.rows import build_prediction_rows
from boxscore.scoring.loading import LOADED_SCHEMA
from boxscore.storage import Directory

NEW_IMAGE_COUNT = 1000
MODEL_ID = "id-blocks"
ROWS_PER_FILE = BATCH_ROWS // 2
_SCORE = """
import json, re, sys, time, boxscore
from boxscore.workflows import score
discover_source, figures = score.discover_source, {}

def discover_and_time(*arguments, **options):
    start_time = time.process_time()
    source = discover_source(*arguments, **options)
    figures["listing_cpu_seconds"] = round(time.process_time() - start_time, 1)
    return source

score.discover_source = discover_and_time
result = boxscore.score(sys.argv[1], run=sys.argv[2], out=sys.argv[3], include=sys.argv[4] or None)
peak_mb = int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) // 1024
figures |= {"new": result.new, "peak_mb": peak_mb, "cpu_seconds": round(time.process_time(), 1)}
print(json.dumps(figures))
"""


def run_score(*arguments):
    start_time = time.monotonic()
    output = subprocess.check_output([sys.executable, "-c", _SCORE, *arguments])
    return json.loads(output.splitlines()[-1]) | {"seconds": round(time.monotonic() - start_time, 1)}


def measure_nightly(image_count, directory):
    from support.blocks import write_run
    from support.generated_s3 import GeneratedDataset, load_samples, start_generated_s3

    import boxscore

    run, output_directory = write_run(directory / "run").url, Directory(directory / "scores")
    dataset = GeneratedDataset(image_count, load_samples(), labels=None)
    stored_count = image_count - NEW_IMAGE_COUNT - 1
    with start_generated_s3(dataset) as server:
        os.environ.update(server.environment)
        boxscore.score(server.url, run=run, out=output_directory.url, include=dataset[0])
        copy_rows(output_directory, dataset, stored_count)
        for title, include, expected_count in [
            ("the first report of all rows", dataset[0], 0),
            ("one new image, with --include", dataset[image_count - 1], 1),
            (f"{NEW_IMAGE_COUNT:,} new images", "", NEW_IMAGE_COUNT),
            ("nothing new", "", 0),
        ]:
            result = run_score(server.url, run, output_directory.url, include)
            assert result["new"] == expected_count, result
            print(f"{image_count:,} images, {title}: {result}", flush=True)


def copy_rows(output_directory, dataset, row_count):
    """Replace the only stored row with a copy for each of the first `row_count` images of `dataset`."""
    names, metadata = ("manifest", f"predictions/{MODEL_ID}"), {keyed_table.FROZEN_KEY: b"true"}
    templates = [read_table(output_directory, name).take(np.zeros(ROWS_PER_FILE, int)) for name in names]
    scored_at = templates[1]["scored_at"][0].as_py()
    for file_index, start in enumerate(range(0, row_count, ROWS_PER_FILE)):
        images = pa.array(map(dataset.get_image_key, range(start, min(start + ROWS_PER_FILE, row_count))))
        columns = {
            "image": images,
            "version": pc.binary_join_element_wise('"', pc.utf8_slice_codeunits(images, -12), '"', ""),
            "scored_at": pa.repeat(scored_at - timedelta(milliseconds=row_count - start), len(images)),
        }
        for name, template in zip(names, templates, strict=True):
            rows = template[: len(images)].replace_schema_metadata(metadata)
            for column in columns.keys() & rows.column_names:
                rows = with_column(rows, column, columns[column])
            output_directory.write(keyed_table.get_file_key(name, file_index), to_parquet(rows))


@dataclass
class StubStage:
    """Returns the output of the scoring stage for `entries`, with `detection_count` fixed detections each."""

    batch_rows: int
    detection_count: int

    @cached_property
    def _template(self):
        rng, shape = np.random.default_rng(0), (self.batch_rows, self.detection_count)
        row = {"image": "", "status": "ok", "split": "unlabelled", "retry": False, "is_unchanged": False}
        images = pa.Table.from_pylist([row | {"width": 640, "height": 480}] * self.batch_rows, LOADED_SCHEMA)
        boxes = np.sort(rng.uniform(0, 480, (*shape, 2, 2)), axis=2).reshape(*shape, 4)
        detections = Detections(boxes, -np.sort(-rng.uniform(0.02, 1, shape)), np.zeros(shape, int))
        options = {"model": "blocks", "model_id": MODEL_ID, "classes": ["red"], "threshold": 0.5}
        return images, build_prediction_rows(images, detections, **options)

    def __call__(self, entries):
        images, rows = (table[: len(entries)] for table in self._template)
        for name in ("image", "version"):
            images, rows = with_column(images, name, entries[name]), with_column(rows, name, entries[name])
        images = with_column(images, "is_new", entries["is_new"]).append_column(
            MODEL_ID, rows.to_struct_array()
        )
        for name in ("seconds", f"seconds {MODEL_ID}"):
            images = images.append_column(name, pa.repeat(1e-6, len(images)))
        return images


def measure_driver(row_count, directory, options):
    import scale  # workers cannot import `__main__`
    from support.blocks import write_images, write_run

    from boxscore.artifacts.execution import open_execution
    from boxscore.artifacts.model_cards import load_stored_models
    from boxscore.datasets import Source, discover_source
    from boxscore.runtime import cluster
    from boxscore.runtime.executors import StageConfig
    from boxscore.scoring import pipeline
    from boxscore.settings.score import ScoreSettings

    settings = ScoreSettings(data=write_images(directory / "data", [0]).url)
    source, output_directory = discover_source(settings, outputs=[]), Directory(directory / "scores")

    def build_entries(start):
        numbers = pa.array(np.arange(start, min(start + BATCH_ROWS, row_count)) + 10**10).cast(pa.string())
        columns = {
            "image": pc.binary_join_element_wise("camera/2027/", numbers, ".jpg", ""),
            "version": numbers,
        }
        return conform_table(pa.table(columns), source.entry_table.schema)

    entries = SpilledTable(map(build_entries, range(0, row_count, BATCH_ROWS)))
    source = Source(source.root, source.format, entries, source.annotation_reader, source.problems)
    config = StageConfig(batch_rows=128, seconds_per_row=options.ms_per_image / 1000, isolated=True)
    pipeline.plan_scoring = lambda *_, **__: (scale.StubStage(config.batch_rows, options.detections), config)
    models = [*load_stored_models(write_run(directory / "run")).values()]
    with (
        cluster.manage_ray_lifecycle(),
        open_execution(output_directory, "score", settings, source.root, overwrite=False) as execution,
    ):
        if options.ray:
            os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
            cluster.connect_to_ray()
            cluster.has_ray_address = lambda: True
        start_time, start_usage = time.process_time(), os.times()
        pipeline.score_images(source, models, output_directory, execution, write_manifest=True)
        seconds, usage = time.process_time() - start_time, os.times()
    assert execution.new == row_count
    files = output_directory.list_files("predictions")
    worker_seconds = sum(usage[2:4]) - sum(start_usage[2:4])
    print(
        f"{row_count:,} rows: driver {seconds / row_count * 1e6:.2f} CPU s per million, "
        f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MB; "
        + ("" if options.ray else f"workers {worker_seconds / row_count * 1e6:.1f} CPU s per million; ")
        + f"{len(files)} files of predictions"
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=["nightly", "driver"])
    parser.add_argument("sizes", type=int, nargs="+", help="the numbers of images")
    parser.add_argument("--ray", action="store_true")
    parser.add_argument("--detections", type=int, default=10, help="per row of the stub")
    parser.add_argument(
        "--ms-per-image", type=float, default=1, help="the stub's declared cost, which sizes tasks"
    )
    options = parser.parse_args()
    for size in options.sizes:
        with tempfile.TemporaryDirectory(prefix="boxscore-benchmark-") as directory:
            if options.part == "nightly":
                measure_nightly(size, Path(directory))
            else:
                measure_driver(size, Path(directory), options)


if __name__ == "__main__":
    main()
