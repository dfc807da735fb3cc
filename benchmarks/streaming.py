"""Measure training that streams its images. Requires Linux, and root for the simulated cluster.

    python benchmarks/streaming.py scale --samples VOC_DATASET [--images 1000000] [--minutes 10]
    python benchmarks/streaming.py unreadable
    python benchmarks/streaming.py cache DATASET [--baseline CHECKOUT] [-- TRAIN_FLAGS ...]
    python benchmarks/streaming.py small-job [--images 1000]

Each command prints its measurements, then fails if one misses its target. Timings need an idle machine.
"""

import os
import shutil
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import click
import psutil
from timing import time_command

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from support.command import CHECKOUT
from support.generated_s3 import GeneratedDataset, load_samples, start_generated_s3
from support.nodes import BRIDGE_ADDRESS
from support.ray_cluster import start_ray_cluster
from support.s3 import start_s3_server
from support.testbed import TINY, ClusterTestbed, open_network, wait_for_checkpoint, wait_until

import boxscore
from boxscore.storage import Directory

RUN_URL = "s3://bucket/run"
TINY_FLAGS = (f"--models={TINY}", f"--weights={TINY}=random")
SAMPLE_COUNT = 30
CHECK_TIMEOUT_SECONDS = 4 * 3600
MAX_MEMORY_GROWTH, MAX_DISK_GROWTH_MB = 0.05, 100
MAX_IOU_DIFFERENCE, MIN_THROUGHPUT_RATIO, MAX_EXTRA_SECONDS = 0.01, 0.85, 10


@click.group(help=__doc__)
def main():
    pass


@contextmanager
def start_streaming_job(dataset, checkpoint_seconds, *flags):
    """Train on `dataset` on a simulated cluster. Yield the job, the cluster and the dataset's server."""
    with (
        open_network() as directory,
        start_s3_server(Path(tempfile.mkdtemp(dir=directory)), BRIDGE_ADDRESS) as output_server,
        start_generated_s3(dataset, BRIDGE_ADDRESS, output_server.endpoint) as server,
    ):
        os.environ.update(server.environment, BOXSCORE_CHECKPOINT_SECONDS=str(checkpoint_seconds))
        cluster = ClusterTestbed(directory, hub={"HF_HUB_OFFLINE": "1"}, downloads=[]).cluster
        arguments = [server.url, f"--out={RUN_URL}", *TINY_FLAGS, "--workers=1", *flags]
        yield cluster.submit_job("train_all.py", *arguments, options=["--submission-id=job"]), cluster, server


def measure_memory_mb(node):
    """Return the proportional set size of the node's processes, which includes its object store."""
    total_bytes = 0
    for process in node.find_processes(""):
        with suppress(psutil.Error):
            total_bytes += process.memory_full_info().pss
    return total_bytes / 1e6


def measure_disk_mb(node):
    total_bytes = 0
    for parent, _, names in node.disk.walk():
        for name in names:
            with suppress(OSError):
                total_bytes += (parent / name).lstat().st_blocks * 512
    return total_bytes / 1e6


@main.command("scale")
@click.option("--samples", help="A Pascal VOC dataset whose images are served. Default: drawn rectangles.")
@click.option("--images", default=1_000_000)
@click.option("--minutes", default=10.0)
def measure_scale(samples, images, minutes):
    """Training starts without decoding the dataset, and then uses constant memory and disk."""
    dataset, checkpoint_seconds = GeneratedDataset(images, load_samples(samples)), 10
    flags = ["--size=256", "--epochs=1000", "--cache=never"]
    with start_streaming_job(dataset, checkpoint_seconds, *flags) as (job, cluster, server):

        def has_checked_every_image():
            assert job.is_running(), job.wait_for_exit()
            time.sleep(1)
            return server.get_read_counts()[1] == images

        submitted_at = time.monotonic()
        wait_until(has_checked_every_image, CHECK_TIMEOUT_SECONDS)
        checked_at, check_read_count = time.monotonic(), server.get_read_counts()[0]
        print(f"Listed and checked {images:,} images in {checked_at - submitted_at:.0f} s.")
        wait_for_checkpoint(job, Directory(RUN_URL), CHECK_TIMEOUT_SECONDS)
        started_at, start_read_count = time.monotonic(), server.get_read_counts()[0]
        print(
            f"The checkpoint after {checkpoint_seconds} s of steps came {started_at - checked_at:.0f} s "
            f"and {start_read_count - check_read_count:,} image reads later."
        )

        print("| seconds | images read | head MB | workers MB | disk MB |\n|---|---|---|---|---|")
        read_counts, memory_mb, disk_mb = [], [], []
        for _ in range(SAMPLE_COUNT):
            time.sleep(minutes * 60 / SAMPLE_COUNT)
            assert job.is_running(), job.wait_for_exit()
            head_mb, workers_mb = (
                measure_memory_mb(cluster.head),
                sum(map(measure_memory_mb, cluster.workers)),
            )
            read_counts.append(server.get_read_counts()[0] - start_read_count)
            memory_mb.append(head_mb + workers_mb)
            disk_mb.append(sum(map(measure_disk_mb, [cluster.head, *cluster.workers])))
            row = (time.monotonic() - started_at, read_counts[-1], head_mb, workers_mb, disk_mb[-1])
            print(f"| {' | '.join(f'{value:,.0f}' for value in row)} |")
        cluster.stop_job("job")
        print(job.wait_for_exit())

    # Buffers fill during the first third.
    middle, last = slice(SAMPLE_COUNT // 3, 2 * SAMPLE_COUNT // 3), slice(2 * SAMPLE_COUNT // 3, None)
    memory_growth = statistics.mean(memory_mb[last]) / statistics.mean(memory_mb[middle]) - 1
    disk_growth_mb = max(disk_mb[last]) - max(disk_mb[middle])
    print(f"From the second third to the last: memory {memory_growth:+.1%}, disk {disk_growth_mb:+.0f} MB.")
    assert start_read_count - check_read_count < images / 2, "the dataset was read before the first step"
    assert read_counts[-1] > read_counts[last][0], "no image was read in the last third"
    assert memory_growth <= MAX_MEMORY_GROWTH
    assert disk_growth_mb <= MAX_DISK_GROWTH_MB


@main.command("unreadable")
def delete_image_during_training():
    """An image that is deleted during training costs one row in `problems`."""
    dataset = GeneratedDataset(300, load_samples())
    deleted_key = dataset.get_image_key(150)
    with start_streaming_job(dataset, 0, "--size=64", "--epochs=8", "--cache=never") as (job, _, server):
        wait_for_checkpoint(job, Directory(RUN_URL))
        server.delete_key(deleted_key)
        job.wait_for_exit()
        problems = boxscore.query(RUN_URL, "FROM problems").to_pylist()
    print(problems)
    assert [(problem["path"], problem["action"]) for problem in problems] == [(deleted_key, "skipped")]


@main.command("cache")
@click.argument("dataset")
@click.argument("flags", nargs=-1)
@click.option("--baseline", help="Another checkout, whose default training is also timed.")
def compare_with_cache(dataset, flags, baseline):
    """A streamed training is as accurate as a cached one, and nearly as fast if CPUs are free to decode."""
    variants = {"cached": (CHECKOUT, ["--cache=always"]), "streamed": (CHECKOUT, ["--cache=never"])}
    if baseline:
        variants["baseline"] = (baseline, [])
    sql = """
        SELECT (SELECT avg(iou) FROM predictions WHERE split <> 'train' AND model <> 'constant') AS iou,
            (SELECT count(*) FROM manifest WHERE split = 'train') / avg(seconds) AS images_per_second,
            sum(data_wait_seconds) / sum(seconds) AS wait_fraction
        FROM history
    """
    results = {}
    print("| training | seconds | peak MB | holdout IoU | images/s | data wait |\n|---|---|---|---|---|---|")
    for name, (checkout, cache_flags) in variants.items():
        with tempfile.TemporaryDirectory() as output_directory:
            timing = time_command(
                *(sys.executable, "-m", "boxscore", "train", dataset, f"--out={output_directory}"),
                *(flags or ["--models=mobilenetv2"]),
                *cache_flags,
                env=os.environ | {"PYTHONPATH": f"{checkout}/src"},
                watch_memory=True,
            )
            [row] = boxscore.query(output_directory, sql).to_pylist()
        results[name] = row | {"seconds": timing.seconds}
        print(
            f"| {name} | {timing.seconds:.0f} | {timing.peak_mb:,.0f} | {row['iou']:.4f} | "
            f"{row['images_per_second']:.1f} | {row['wait_fraction']:.0%} |",
            flush=True,
        )
    cached, streamed = results["cached"], results["streamed"]
    throughput_ratio = streamed["images_per_second"] / cached["images_per_second"]
    print(f"Streaming has {throughput_ratio:.0%} of the cached throughput.")
    assert abs(streamed["iou"] - cached["iou"]) <= MAX_IOU_DIFFERENCE
    assert not baseline or cached["seconds"] <= results["baseline"]["seconds"]
    assert throughput_ratio >= MIN_THROUGHPUT_RATIO


@main.command("small-job")
@click.option("--images", default=1000)
@click.option("--repeats", default=3)
def measure_small_job(images, repeats):
    """A job takes at most 10 s more than the local training plus a job that only connects to Ray."""
    seconds = {"local": [], "empty job": [], "job": []}
    with tempfile.TemporaryDirectory() as directory:
        boxscore.synth(f"{directory}/data", count=images)
        output_directory = f"{directory}/run"
        command = ["jobs/train_all.py", f"{directory}/data", f"--out={output_directory}", *TINY_FLAGS]
        command += ["--epochs=4", "--size=128"]
        for _ in range(repeats):
            seconds["local"].append(time_command(sys.executable, *command, cwd=CHECKOUT).seconds)
            shutil.rmtree(output_directory)
        jobs = {"empty job": ["-c", "import ray; ray.init()"], "job": command}
        with start_ray_cluster() as submit_job:
            for name, arguments in [*jobs.items()] * repeats:
                started_at = time.perf_counter()
                result = submit_job("python", *arguments)
                seconds[name].append(time.perf_counter() - started_at)
                assert result.returncode == 0, result.stdout
                shutil.rmtree(output_directory, ignore_errors=True)
    medians = {name: statistics.median(values) for name, values in seconds.items()}
    extra_seconds = medians["job"] - medians["local"] - medians["empty job"]
    print(*(f"{name} {median:.1f} s," for name, median in medians.items()), f"extra {extra_seconds:.1f} s")
    assert extra_seconds <= MAX_EXTRA_SECONDS


if __name__ == "__main__":
    main()
