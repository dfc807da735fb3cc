"""Time the whole `boxscore score` command, and compare it with other tools and its limit. Linux only.

    python benchmarks/scoring.py RUN JPEGS --model mobilenetv2 --ultralytics VENV

The JPEGs are repeated to make up the counts. The peers contact outside hosts unless they cannot, so the parts
`recipe` and `ultralytics` run only without a network: in `unshare --net`, after `ip link set lo up`.
For a slow model, lower --images. One value each for --batches and --pools skips the recipe's sweep.
"""

import argparse
import itertools
import os
import platform
import re
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
from delaying_proxy import start_delaying_proxy
from PIL import Image
from timing import time_command

from boxscore.artifacts.keyed_table import ROWS_PER_FILE, KeyedTable
from boxscore.artifacts.schemas import MANIFEST, PREDICTIONS
from boxscore.artifacts.table_index import TableIndex
from boxscore.artifacts.tables import read_table
from boxscore.core.arrow import with_column
from boxscore.inference.cpu_features import detect_cpu_features
from boxscore.inference.lookup import get_best_model, get_named_model, load_run_models
from boxscore.runtime import cluster
from boxscore.storage import Directory

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests"))  # the S3 server

PARTS = ("limit", "recipe", "ultralytics", "s3", "models", "photos", "incremental", "memory")
S3_DELAY_SECONDS = 0.03


def read_machine_cpu_seconds():
    user, nice, system, _, _, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")


def read_cpu_name():
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{names[0] if names else platform.machine()} ({', '.join(sorted(detect_cpu_features()))})"


def get_precision(card):
    return card.engine.select_graph(detect_cpu_features()).precision


def print_throughput(name, count, seconds, remark=""):
    print(f"{name:<44}{seconds:8.1f} s{count / seconds:9,.0f} images/s  {remark}", flush=True)


class Benchmark:
    def __init__(self, options, work_directory):
        self.options, self.work_directory, self.run = options, work_directory, Directory(options.run)
        self.stored = load_run_models(self.run)
        model = (
            get_named_model(self.run, self.stored, options.model)
            if options.model
            else get_best_model(self.run, self.stored, None)
        )
        self.card, self.count, self._names = model.card, options.images, itertools.count()
        jpegs = sorted(Path(options.jpegs).rglob("*.jp*g"))[: options.images]
        self.sources = [Path(shutil.copy(path, self.allocate_path().with_suffix(".jpg"))) for path in jpegs]

    def allocate_path(self):
        return self.work_directory / str(next(self._names))

    def link_images(self, sources, indices, directory=None):
        directory = directory or self.allocate_path()
        directory.mkdir(exist_ok=True)
        for index in indices:
            os.link(sources[index % len(sources)], directory / f"{index:07d}.jpg")
        return directory

    def time_scoring(self, data, new_count, models=None, output_directory=None, **options):
        arguments = [
            "--run",
            self.run,
            "--out",
            output_directory or self.allocate_path(),
            "--models",
            models or self.card.name,
        ]
        result = time_command(sys.executable, "-m", "boxscore", "score", data, *arguments, **options)
        assert f" {new_count:,} new, 0 changed, 0 failed" in result.last_line, result.last_line
        return result

    @cached_property
    def images(self):
        return self.link_images(self.sources, range(self.count))

    @cached_property
    def boxscore_timing(self):
        result = self.time_scoring(self.images, self.count)
        print_throughput("boxscore score", self.count, result.seconds, f"{result.cpu_seconds:.1f} CPU s")
        return result

    def measure_limit(self):
        self._compare_with_limit("", self.images, self.count, self.boxscore_timing)

    def _compare_with_limit(self, kind, images, count, boxscore_timing):
        seconds = float(
            time_command(
                sys.executable, HERE / "peers/bare_limit.py", self.run, self.card.name, images
            ).last_line
        )
        print_throughput(
            f"bare decode and engine{kind}",
            count,
            seconds,
            f"boxscore reaches {seconds / boxscore_timing.seconds:.0%}",
        )

    def measure_recipe(self):
        def run_recipe(images, batch, pool):
            script = HERE / "peers/ray_recipe.py"
            return time_command(
                sys.executable, script, self.run, self.card.name, images, self.allocate_path(), batch, pool
            )

        @cache
        def measure_throughput(batch, pool):
            throughput = float(run_recipe(sample, batch, pool).last_line)
            print(f"  sweep: batch {batch}, pool {pool}: {throughput:.0f} images/s", flush=True)
            return throughput

        def select_fastest(values, get_throughput):
            return max(values, key=get_throughput) if len(values) > 1 else values[0]

        sample = self.link_images(self.sources, range(self.options.sweep_images))
        cpus = cluster.count_local_cpus()
        batches, pools = self.options.batches, self.options.pools or sorted({1, max(1, cpus // 2), cpus})
        pool = select_fastest(pools, lambda pool: measure_throughput(batches[len(batches) // 2], pool))
        batch = select_fastest(batches, lambda batch: measure_throughput(batch, pool))
        self._compare_with_peer(
            f"Ray's recipe (batch {batch}, pool {pool})", run_recipe(self.images, batch, pool)
        )

    def measure_ultralytics(self):
        size = self.card.preprocessing
        peer = Path(self.options.ultralytics, "bin/python").absolute(), HERE / "peers/ultralytics_predict.py"
        graph = self.allocate_path().with_suffix(".onnx"), size.height, size.width
        os.environ["YOLO_CONFIG_DIR"] = str(self.work_directory)
        time_command(*peer, "export", *graph, cwd=self.work_directory)
        result = time_command(*peer, "predict", *graph, self.images, cwd=self.work_directory)
        print(f"  Ultralytics scored {int(result.last_line):,} images; it skips those that it cannot open")
        self._compare_with_peer("Ultralytics nano, ONNX", result)

    def _compare_with_peer(self, name, peer):
        print_throughput(
            name,
            self.count,
            peer.seconds,
            f"boxscore is {peer.seconds / self.boxscore_timing.seconds:.1f}x as fast",
        )

    def measure_s3(self):
        from support.s3 import start_s3_server

        local = self.boxscore_timing
        (storage := self.allocate_path()).mkdir()
        with (
            start_s3_server(storage) as server,
            start_delaying_proxy(server.endpoint, S3_DELAY_SECONDS) as proxy,
        ):
            os.environ.update(server.environment)
            data = Directory(f"s3://{server.bucket}/images")
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(lambda path: data.write(path.name, path.read_bytes()), self.images.iterdir()))
            os.environ["AWS_ENDPOINT_URL"] = proxy
            for index, source in enumerate(("server on these cores", "images from the proxy")):
                busy_before = read_machine_cpu_seconds()
                result = self.time_scoring(
                    data, self.count, output_directory=f"s3://{server.bucket}/scores{index}"
                )
                server_seconds = read_machine_cpu_seconds() - busy_before - result.cpu_seconds
                comparison = f"{local.seconds / result.seconds:.0%} of local"
                print_throughput(f"S3 at 30 ms, {source}", self.count, result.seconds, comparison)
                print(f"  CPU s: boxscore {result.cpu_seconds:.1f}, server and proxy {server_seconds:.1f}")

    def measure_models(self):
        names, separate_seconds = list(self.stored)[:3], 0
        for name in names:
            single_timing = (
                self.boxscore_timing
                if name == self.card.name
                else self.time_scoring(self.images, self.count, name)
            )
            print_throughput(
                f"{name}, {get_precision(self.stored[name].card)}", self.count, single_timing.seconds
            )
            separate_seconds += single_timing.seconds
        combined_seconds = self.time_scoring(self.images, self.count, ",".join(names)).seconds
        print_throughput(f"{len(names)} models, a pass each", self.count, separate_seconds)
        print_throughput(
            f"{len(names)} models, one pass",
            self.count,
            combined_seconds,
            f"{combined_seconds / separate_seconds:.0%} of the time",
        )

    def measure_photos(self):
        count, rng, photos = self.options.photos, np.random.default_rng(0), []
        for source in self.sources[:8]:  # upscaled, with noise that gives the file size of real photos
            pixels = np.asarray(Image.open(source).convert("RGB").resize((4000, 3000)), np.int16)
            pixels = (pixels + rng.integers(-8, 9, (3000, 4000, 1), np.int16)).clip(0, 255)
            photos.append(self.allocate_path().with_suffix(".jpg"))
            Image.fromarray(pixels.astype(np.uint8)).save(photos[-1], quality=90)
        images = self.link_images(photos, range(count))
        result, megabytes = (
            self.time_scoring(images, count),
            np.mean([path.stat().st_size for path in photos]) / 1e6,
        )
        print_throughput(f"12-megapixel photos of {megabytes:.1f} MB", count, result.seconds)
        self._compare_with_limit(", photos", images, count, result)

    def measure_incremental(self):
        count, output_directory = self.options.stored, Directory(self.allocate_path())
        images = self.link_images(self.sources, range(1000))
        self.time_scoring(images, 1000, output_directory=output_directory)
        self.link_images(self.sources, range(1000, count), images)
        _copy_rows_for(Directory(images).list_files().slice(1000), output_directory, self.card.model_id)
        listing = time_command(
            sys.executable,
            "-c",
            f"from boxscore.storage import Directory; Directory('{images}').list_files()",
        )
        unchanged_timing = self.time_scoring(images, 0, output_directory=output_directory)
        incremental_timing = self.time_scoring(
            self.link_images(self.sources, range(count, count + 100), images),
            100,
            output_directory=output_directory,
        )
        for name, result in (
            ("the listing alone", listing),
            ("none new", unchanged_timing),
            ("100 new", incremental_timing),
        ):
            print(f"{f'{count:,} scored: {name}':<44}{result.seconds:8.1f} s", flush=True)

    def measure_memory(self):
        peaks = []
        for count in (self.count, 10 * self.count):
            peaks.append(
                self.time_scoring(
                    self.link_images(self.sources, range(count)), count, watch_memory=True
                ).peak_mb
            )
            print(
                f"{f'peak memory, {count:,} images':<44}{peaks[-1]:8.0f} MB  {peaks[-1] / peaks[0] - 1:+.0%}",
                flush=True,
            )


def _copy_rows_for(listing, output_directory, model_id):
    """Simulate a large scoring history by storing real rows again under each key of `listing`."""
    for name, schema in (("manifest", MANIFEST), (f"predictions/{model_id}", PREDICTIONS)):
        real, table = (
            read_table(output_directory, name),
            TableIndex(KeyedTable(output_directory, name, schema)),
        )
        for files in listing.to_batches(ROWS_PER_FILE):
            rows = real.take(pa.array(np.arange(len(files)) % len(real)))
            table.upsert_rows(
                with_column(with_column(rows, "image", files["path"]), "version", files["version"])
            )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run")
    parser.add_argument("jpegs", help="a directory of JPEG files")
    parser.add_argument("--model", help="default: the run's best")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--images", type=int, default=20_000, help="memory also takes ten times as many")
    parser.add_argument("--photos", type=int, default=1000)
    parser.add_argument("--stored", type=int, default=1_000_000, help="images that are already scored")
    parser.add_argument("--sweep-images", type=int, default=1000)
    parser.add_argument(
        "--batches", type=int, nargs="+", default=[1, 2, 4, 16, 64], help="the recipe's, to sweep"
    )
    parser.add_argument("--pools", type=int, nargs="+", help="default: one actor, half the cores and all")
    parser.add_argument(
        "--ultralytics", metavar="VENV", help="with ultralytics, onnx, onnxslim and onnxruntime"
    )
    options = parser.parse_args()
    if "ultralytics" in options.parts and not options.ultralytics:
        parser.error("the part ultralytics needs --ultralytics VENV")
    has_routes = len(Path("/proc/net/route").read_text().splitlines()) > 1
    if has_routes and {"recipe", "ultralytics"} & set(options.parts):
        parser.error("run the parts recipe and ultralytics without a network: see --help")
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    with tempfile.TemporaryDirectory(prefix="boxscore-benchmark-") as work_directory:
        benchmark = Benchmark(options, Path(work_directory))
        card = benchmark.card
        print(f"{cluster.count_local_cpus()} cores of {read_cpu_name()}")
        print(f"{card.name}, {get_precision(card)}, {card.preprocessing}, {options.images:,} images")
        for part in options.parts:
            getattr(benchmark, f"measure_{part}")()


if __name__ == "__main__":
    main()
