"""Time every command through each interface: the first table of docs/benchmarks.md.

    python benchmarks/commands.py [--before CHECKOUT] [--parts start train disk s3 jobs] [--images 1000 ...]

A case's floor is the time of the imports or the I/O that it cannot avoid.

With --before, another checkout runs each case too, in turn with this one. The images are generated, and the
model is a small one, so that a command's own costs show. Linux only.
"""

import argparse
import itertools
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from timing import time_command

import boxscore
from boxscore.storage import Directory

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests"))

from support.ray_cluster import start_ray_cluster  # noqa: E402
from support.s3 import start_s3_server  # noqa: E402

PARTS = ("start", "train", "disk", "s3", "jobs")
SCENES, SEED, MODEL = 1000, 7, "mobilenetv4"
TRAINING = {"models": MODEL, "size": 128, "epochs": 4}
SQL = "SELECT label, count(*), avg(iou) FROM predictions GROUP BY label"
REPEATED_BELOW_SECONDS, REPEATS = 1, 5


def build_python_arguments(code):
    return ["-c", code]


def build_invocations(command_name, *arguments, **settings):
    """Return the interpreter's arguments for each interface, with placeholders {checkout} and {out}."""
    arguments, settings = [*map(str, arguments)], {name: str(value) for name, value in settings.items()}
    flags = [*arguments, *(part for name, value in settings.items() for part in (f"--{name}", value))]
    given = [*map(repr, arguments), *(f"{name}={value!r}" for name, value in settings.items())]
    invocations = {"command": ["-m", "boxscore", command_name, *flags]}
    if script := {"train": "train_all.py", "score": "score.py"}.get(command_name):
        invocations["job script"] = [f"{{checkout}}/jobs/{script}", *flags]
    return invocations | {
        "Python": build_python_arguments(f"import boxscore; boxscore.{command_name}({', '.join(given)})")
    }


def measure_floor(arguments):
    return min(time_command(sys.executable, *arguments).seconds for _ in range(3))


class Benchmark:
    def __init__(self, work_directory, checkouts, sizes):
        self.work_directory, self.checkouts, self.sizes, self._output_indices = (
            work_directory,
            checkouts,
            sizes,
            itertools.count(),
        )
        self.scenes, self.run = work_directory / "scenes", work_directory / "run"
        boxscore.synth(self.scenes, count=SCENES, objects=4, seed=SEED)
        self._time_arguments(
            checkouts[0], build_invocations("train", self.scenes, out=self.run, **TRAINING)["command"]
        )
        self.images = cache(self._create_images)

    def measure_case(self, name, arguments, floor=None, *, parent=None, output_directories=None, status=0):
        """Print one table row, and return each checkout's {out}: a new directory unless one is given."""
        cells, used_directories = [], []
        for checkout, given in zip(
            self.checkouts, output_directories or itertools.repeat(None), strict=False
        ):
            runs = []
            while not runs or (runs[-1].seconds < REPEATED_BELOW_SECONDS and len(runs) < REPEATS):
                out = given or f"{parent or self.work_directory}/out{next(self._output_indices)}"
                runs.append(self._time_arguments(checkout, arguments, out, status))
            seconds, peak_mb = statistics.median(run.seconds for run in runs), max(r.peak_mb for r in runs)
            cells += [f"{seconds:.2f}", f"{peak_mb:,.0f}" if seconds > 2 else ""]
            used_directories.append(out)
        print(f"| {name} | {f'{floor:.2f}' if floor else ''} | {' | '.join(cells)} |", flush=True)
        return used_directories

    def measure_interfaces(self, name, by_interface, floor=None, *, all_interfaces=True, **options):
        for interface in by_interface if all_interfaces else ["command"]:
            label = name if interface == "command" else f"{name}, {interface}"
            used_directories = self.measure_case(label, by_interface[interface], floor, **options)
        return used_directories

    def measure_start(self):
        floor = measure_floor(build_python_arguments("import click, pydantic.main"))
        self.measure_case("`--help`", ["-m", "boxscore", "--help"], floor)
        self.measure_case("`train --help`, job script", ["{checkout}/jobs/train_all.py", "--help"], floor)
        for name, invocations in {
            "an unknown flag": build_invocations("train", self.scenes, epoch=1),
            "a wrong value": build_invocations("train", self.scenes, epochs=-1),
            "an unknown model": build_invocations("train", self.scenes, models="resnet-18"),
            "a missing directory": build_invocations("score", self.work_directory / "absent", run=self.run),
        }.items():
            self.measure_case(name, invocations["command"], floor, status=2)
        self.measure_case("`models`", ["-m", "boxscore", "models"], floor)
        image = next((self.scenes / "images").iterdir())
        first_box = build_python_arguments(f"import boxscore; boxscore.load('{self.run}').predict('{image}')")
        floor = measure_floor(build_python_arguments("import onnxruntime, PIL.Image, pydantic.main"))
        self.measure_case("`load(RUN).predict(image)`", first_box, floor)
        self.measure_interfaces(
            "`score` 100", build_invocations("score", self.images(100), run=self.run, out="{out}"), floor
        )
        self.measure_interfaces(
            f"`synth` {SCENES:,}", build_invocations("synth", "{out}", count=SCENES, objects=4)
        )

    def measure_train(self):
        (history,) = boxscore.query(self.run, "SELECT sum(seconds) AS epochs FROM history").to_pylist()
        training = build_invocations("train", self.scenes, out="{out}", **TRAINING)
        output_directories = self.measure_interfaces(f"`train` {SCENES:,}", training, history["epochs"])
        self.measure_case("`train` again", training["command"], output_directories=output_directories)

    def measure_disk(self):
        for count in self.sizes:
            self._measure_dataset_commands(
                f"{count:,}", self.images(count), self.work_directory, count == self.sizes[0]
            )

    def measure_s3(self):
        (storage := self.work_directory / "storage").mkdir()
        with start_s3_server(storage) as server:
            os.environ.update(server.environment)
            for count in {self.sizes[0]: None, self.sizes[-1]: None}:
                local, bucket = Directory(self.images(count)), Directory(f"s3://{server.bucket}/{count}")
                _copy_files(local, bucket)
                self._measure_dataset_commands(f"{count:,} on S3", bucket.url, f"s3://{server.bucket}", False)

    def measure_jobs(self):
        """The floor is a job that only joins the cluster."""
        by_name = {
            f"`train` {SCENES:,}": build_invocations("train", self.scenes, out="{out}", **TRAINING),
            f"`score` {SCENES:,}": build_invocations("score", self.scenes, run=self.run, out="{out}"),
        }
        cells = {name: [] for name in by_name}
        for checkout in self.checkouts:
            with start_ray_cluster(PYTHONPATH=f"{checkout}/src") as submit:
                floor = _time_job(submit, build_python_arguments("import ray; ray.init()"))
                for name, invocations in by_name.items():
                    out = self.work_directory / f"out{next(self._output_indices)}"
                    seconds = _time_job(submit, _fill_placeholders(invocations["job script"], checkout, out))
                    cells[name] += [f"{seconds:.2f}", ""]
        for name, row in cells.items():
            print(f"| {name}, `ray job submit` | {floor:.2f} | {' | '.join(row)} |", flush=True)

    def _measure_dataset_commands(self, label, data, parent, all_interfaces):
        options = {"parent": parent, "all_interfaces": all_interfaces}
        reading = time_command(sys.executable, HERE / "peers/bare_reading.py", data).seconds
        listing = time_command(sys.executable, HERE / "peers/bare_reading.py", data, "list").seconds
        self.measure_interfaces(
            f"`inspect` {label}", build_invocations("inspect", data, out="{out}"), reading, **options
        )
        scoring = build_invocations("score", data, run=self.run, out="{out}")
        output_directories = self.measure_interfaces(
            f"`score` {label}", scoring, self._estimate_scoring_floor(data), **options
        )
        self.measure_case(
            f"`score` again, {label}", scoring["command"], listing, output_directories=output_directories
        )

        floor = None
        if Directory(data).is_local:
            files = f"read_parquet('{output_directories[-1]}/predictions/**/*.parquet')"
            floor = measure_floor(
                build_python_arguments(
                    f"import duckdb; duckdb.sql({SQL.replace('predictions', files)!r}).show()"
                )
            )
        self.measure_interfaces(
            f"`query` {label}",
            build_invocations("query", "{out}", SQL),
            floor,
            output_directories=output_directories,
            **options,
        )
        self.measure_interfaces(
            f"`report` {label}",
            build_invocations("report", "{out}"),
            output_directories=output_directories,
            **options,
        )
        self.measure_interfaces(
            f"`export` {label}",
            build_invocations("export", "{out}", out="{out}-coco"),
            output_directories=output_directories,
            **options,
        )
        exported = Directory(f"{output_directories[-1]}-coco")
        (results,) = (key for key in exported.list_files()["path"].to_pylist() if MODEL in key)
        labels = {
            "annotations": exported.get_uri("annotations.json"),
            "predictions": f"m={exported.get_uri(results)}",
        }
        self.measure_interfaces(
            f"`evaluate` {label}", build_invocations("evaluate", data, out="{out}", **labels), **options
        )

    def _estimate_scoring_floor(self, data):
        """Estimate the time of decoding and inference alone, from their throughput on the scenes."""
        bare = time_command(
            sys.executable, HERE / "peers/bare_limit.py", self.run, MODEL, self.scenes / "images"
        )
        return float(bare.last_line) / SCENES * len(Directory(data).list_files("images"))

    def _create_images(self, count):
        """Repeat the scenes and their VOC files. Bytes appended to each JPEG make every image distinct."""
        data = self.work_directory / f"images{count}"
        for kind, suffix in (("images", "jpg"), ("annotations", "xml")):
            originals = [path.read_bytes() for path in sorted((self.scenes / kind).iterdir())]
            (data / kind).mkdir(parents=True)
            for index in range(count):
                tail = b"%d" % index if kind == "images" else b""
                (data / kind / f"{index}.{suffix}").write_bytes(originals[index % SCENES] + tail)
        os.sync()
        return data

    def _time_arguments(self, checkout, arguments, out=None, status=0):
        environment = os.environ | {"PYTHONPATH": f"{checkout}/src"}
        command = sys.executable, *_fill_placeholders(arguments, checkout, out)
        return time_command(
            *command, status=status, watch_memory=True, env=environment, cwd=self.work_directory
        )


def _fill_placeholders(arguments, checkout, out):
    return [argument.format(checkout=checkout, out=out) for argument in arguments]


def _time_job(submit, arguments):
    started = time.perf_counter()
    submit("python", *arguments).check_returncode()
    return time.perf_counter() - started


def _copy_files(source, target):
    with ThreadPoolExecutor(16) as pool:
        list(
            pool.map(lambda key: target.write(key, source.read(key)), source.list_files()["path"].to_pylist())
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--before", type=Path, help="another checkout, with the same dependencies")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--images", type=int, nargs="+", default=[1000, 10_000, 100_000])
    options = parser.parse_args()
    columns = {"before": options.before.resolve()} if options.before else {}
    columns["now"] = HERE.parent
    with tempfile.TemporaryDirectory(prefix="boxscore-benchmark-") as work_directory:
        benchmark = Benchmark(Path(work_directory), list(columns.values()), options.images)
        print(f"| seconds | floor | {' | '.join(f'{name} | MB' for name in columns)} |")
        print("|---" * (2 + 2 * len(columns)) + "|", flush=True)
        for part in options.parts:
            getattr(benchmark, f"measure_{part}")()


if __name__ == "__main__":
    main()
