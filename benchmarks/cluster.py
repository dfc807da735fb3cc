"""Cluster trials on simulated nodes that share only an S3 server. Requires Linux and root.

    python benchmarks/cluster.py [TRIAL ...]

Each trial prints its measurements, and fails if a guarantee is violated. No trial is timed.
"""

import json
import math
import os
import re
import statistics
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import yaml

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from support.blocks import build_model_card, write_images, write_run
from support.testbed import (
    PIPELINE_URL,
    TINY,
    open_network,
    open_testbed,
    wait_for_checkpoint,
    wait_until,
)
from support.trials import read_contents

import boxscore
from boxscore.runtime.cluster import has_gpu_driver
from boxscore.runtime.private_ray import BOOTSTRAP_CONFIG
from boxscore.storage import Directory

BUCKET = "s3://bucket"
TRAIN_WORKER, DATA_WORKER = "ray::RayTrainWorker", "ray::MapBatches"
IMAGE_COUNT, IMAGE_SIZE, EPOCHS = 200, 64, 10
SECOND_MODEL = "test_efficientnet.r160_in1k"
SECOND_MODEL_FLAGS = (f"--models={SECOND_MODEL}", f"--weights={SECOND_MODEL}=random")
SEED_COUNT = 5
# With this option of `ray job submit`, a small job uses Ray Data and checkpoints inside its epochs.
AS_LARGE_JOB = "--runtime-env-json=" + json.dumps(
    {"env_vars": {"BOXSCORE_RAY_DATA_MIN_SECONDS": "0", "BOXSCORE_CHECKPOINT_SECONDS": "0"}}
)


@cache
def create_synthetic_dataset():
    return boxscore.synth(f"{BUCKET}/sprites", count=IMAGE_COUNT).out


def build_train_arguments(name, *flags, epochs=EPOCHS):
    small = [f"--models={TINY}", f"--epochs={epochs}", f"--size={IMAGE_SIZE}"]
    return ["train_all.py", create_synthetic_dataset(), f"--out={BUCKET}/{name}", *small, *flags]


def query_rows(name, sql):
    return [tuple(row.values()) for row in boxscore.query(f"{BUCKET}/{name}", sql).to_pylist()]


def assert_complete(name, images, models=1):
    """Assert that the run succeeded, with one error-free row per image and model, and no checkpoint."""
    sql = "SELECT count(*), count(DISTINCT (image, model)), count(error) FROM predictions"
    assert query_rows(name, sql) == [(images * models, images * models, 0)]
    output_directory = Directory(f"{BUCKET}/{name}")
    assert output_directory.has_key("_SUCCESS")
    assert not output_directory.has_key("_work/checkpoints")


def query_mean_iou(name, model=TINY):
    return query_rows(name, f"SELECT avg(iou) FROM predictions WHERE model = '{model}'")[0][0]


def write_pipeline(name, **settings):
    settings |= {"data": create_synthetic_dataset(), "out": f"{BUCKET}/{name}", "size": IMAGE_SIZE}
    bucket_url, _, pipeline_key = PIPELINE_URL.rpartition("/")
    Directory(bucket_url).write(pipeline_key, yaml.safe_dump(settings).encode())


@cache
def measure_undisturbed_iou(testbed):
    """Return the 99% prediction interval of the mean IoU over several seeds, trained without Ray."""
    from scipy import stats

    recipes = {f"seed{seed}": {"seed": seed, "epochs": EPOCHS} for seed in range(SEED_COUNT)}
    recipes["short"] = {"epochs": 1}
    presets = {name: {"backbone": TINY, "recipe": recipe} for name, recipe in recipes.items()}
    write_pipeline("seeds", presets=presets, models=[*presets])
    testbed.create_client_node().run("python", "jobs/train_all.py", PIPELINE_URL, OMP_NUM_THREADS="1")
    *ious, one_epoch_iou = (query_mean_iou("seeds", name) for name in presets)
    margin = stats.t.ppf(0.995, SEED_COUNT - 1) * statistics.stdev(ious) * math.sqrt(1 + 1 / SEED_COUNT)
    low, high = statistics.mean(ious) - margin, statistics.mean(ious) + margin
    assert one_epoch_iou < low, f"the interval of {ious} cannot detect lost epochs"
    return low, high


def assert_equivalent_iou(testbed, name):
    iou, (low, high) = query_mean_iou(name), measure_undisturbed_iou(testbed)
    print(f"  mean IoU {iou:.4f}, undisturbed {low:.4f} to {high:.4f}")
    assert low <= iou <= high


def train_with_faults(testbed, name, epochs, *, s3_outage_seconds=0):
    """Kill a worker, a node and the driver, each after a new checkpoint. Resume with the documented steps."""
    cluster, output_directory = testbed.cluster, Directory(f"{BUCKET}/{name}")
    write_pipeline(name, models=[TINY], epochs=epochs, workers=2)

    def wait_for_progress():
        for _ in range(2):  # a resumed job's first checkpoint repeats the stored position
            wait_for_checkpoint(job, output_directory)

    job = cluster.submit_job("train_all.py", options=[AS_LARGE_JOB])
    wait_for_checkpoint(job, output_directory)
    workers = cluster.find_worker_processes(TRAIN_WORKER)
    assert len({node for node, _ in workers}) == 2, "Gloo must connect two nodes"
    workers[0][1].kill()
    job.wait_for_log("resuming")
    testbed.suspend_s3(s3_outage_seconds)
    wait_for_progress()
    cluster.kill_node(cluster.find_worker_processes(TRAIN_WORKER)[0][0])
    job.wait_for_log("resuming")
    wait_for_progress()
    cluster.head.find_processes("python jobs/train_all.py")[-1].kill()
    log = job.wait_for_exit(1)
    wait_until(lambda: not cluster.find_worker_processes(TRAIN_WORKER))
    log += testbed.start_documented_steps().wait_for_exit()

    positions = re.findall(rf"{TINY}: resuming (.*)", log)
    print(f"  resumed {'; '.join(positions)}")
    assert len(positions) == len(set(positions)) >= 3, log
    assert any("step" in position for position in positions), "no fault was inside an epoch"
    assert query_rows(name, "SELECT epoch FROM history ORDER BY epoch") == [(n + 1,) for n in range(epochs)]
    assert_complete(name, IMAGE_COUNT)


def find_executing_nodes(cluster, kind, title):
    records = [
        item for item in cluster.list_ray_state(kind) if title in (item.get("name") or item["class_name"])
    ]
    return {item["node_id"] for item in records if item["node_id"]}


def reject_unshared_disk(testbed):
    """A path on the head node is rejected, even if the workers have a directory of the same name."""
    cluster = testbed.cluster
    boxscore.synth(cluster.head.disk / "data", count=20)
    assert "cannot see /mnt/data" in cluster.submit_job(
        "train_all.py", "/mnt/data", f"--out={BUCKET}/no"
    ).wait_for_exit(1)
    assert "cannot see /mnt/tmp" in cluster.submit_job(
        "train_all.py", create_synthetic_dataset(), "--out=/mnt/tmp"
    ).wait_for_exit(1)


def recover_from_faults(testbed):
    """A short training survives three faults and is visible in Ray. Only the head downloads weights."""
    cluster = testbed.cluster
    train_with_faults(testbed, "short", epochs=4)
    assert "FINISHED" in {run["status"] for run in cluster.list_train_runs() if TINY in run["name"]}
    assert testbed.downloads == [cluster.head.address]


def compare_with_undisturbed(testbed):
    """A training that loses a worker, S3 for 30 s, a node and its driver is as accurate as other seeds."""
    train_with_faults(testbed, "disturbed", EPOCHS, s3_outage_seconds=30)
    assert_equivalent_iou(testbed, "disturbed")


def stream_and_rerun(testbed):
    """Training streams with --working-dir. A rerun changes nothing, and `score` gives equal predictions."""
    cluster, sql = testbed.cluster, "FROM predictions ORDER BY image"
    arguments = build_train_arguments("streamed", "--workers=2", "--cache=never")
    cluster.submit_job(*arguments, options=["--working-dir=."]).wait_for_exit()
    assert_complete("streamed", IMAGE_COUNT)
    assert find_executing_nodes(cluster, "tasks", "DecodeImages")
    assert_equivalent_iou(testbed, "streamed")
    stored_rows = query_rows("streamed", sql)
    assert "epoch 1/" not in cluster.submit_job(*arguments).wait_for_exit()
    assert query_rows("streamed", sql) == stored_rows

    arguments = [create_synthetic_dataset(), f"--run={BUCKET}/streamed", f"--out={BUCKET}/scores"]
    cluster.submit_job("score.py", *arguments, options=["--working-dir=.", AS_LARGE_JOB]).wait_for_exit()
    assert_complete("scores", IMAGE_COUNT)
    sql = "SELECT image, detections FROM predictions ORDER BY image"
    assert query_rows("scores", sql) == query_rows("streamed", sql)


def train_concurrent_models(testbed):
    """Two models train on one node each, and both finish after one of those nodes is lost."""
    cluster = testbed.cluster
    job = cluster.submit_job(*build_train_arguments("two", *SECOND_MODEL_FLAGS, "--workers=1"))
    job.wait_for_log("2 models at once")
    wait_until(lambda: len({node for node, _ in cluster.find_worker_processes(TRAIN_WORKER)}) == 2)
    job.wait_for_log(f"{TINY} epoch 1/")
    cluster.kill_node(cluster.find_worker_processes(TRAIN_WORKER)[0][0])
    job.wait_for_exit()
    assert_complete("two", IMAGE_COUNT, models=2)
    assert_equivalent_iou(testbed, "two")


def train_on_available_nodes(testbed):
    """Training requests four workers, runs on the two that have a node, and grows when a third joins."""
    cluster = testbed.cluster
    node_types = {"head": {"resources": {}}, "spot": {"resources": {"CPU": 1}, "max_workers": 4}}
    config = {"head_node_type": "head", "available_node_types": node_types, "max_workers": 4}
    (config_path := cluster.head.disk / BOOTSTRAP_CONFIG).write_text(yaml.safe_dump(config))  # no autoscaler
    arguments = build_train_arguments("elastic", "--workers=4", epochs=500)
    job = cluster.submit_job(*arguments, options=["--submission-id=elastic"])
    for text in ("on 4 workers", "training on 2 workers", "epoch 1/"):
        job.wait_for_log(text)
    config_path.write_text("{}")
    node = cluster.start_worker_node()
    for text in ("training on 3 workers", "resuming", f"{TINY} epoch "):
        job.wait_for_log(text)
    cluster.stop_job("elastic")
    assert "retrying" not in job.wait_for_exit()
    cluster.kill_node(node)
    wait_until(lambda: [record["state"] for record in cluster.list_ray_state("nodes")].count("ALIVE") == 3)


def score_with_faults(testbed):
    """Scoring loses workers while they score and write, S3 for 30 s, its driver and a node."""
    cluster, count, output_directory = testbed.cluster, 12_000, Directory(f"{BUCKET}/faults")
    images = write_images(f"{BUCKET}/blocks", range(count))
    # The rows per write follow from the latency. With the true one, there would be a single write.
    run = write_run(f"{BUCKET}/blocks-run", build_model_card("blocks", latency_ms=50))

    def submit_job(name):
        arguments = [images.url, f"--run={run.url}", f"--out={BUCKET}/{name}"]
        return cluster.submit_job("score.py", *arguments, options=[AS_LARGE_JOB])

    def find_workers(prefix):
        """Include the head node, because a write reserves no CPU."""
        nodes = [*cluster.workers, cluster.head]
        return [(node, process) for node in nodes for process in node.find_processes(prefix)]

    def wait_for_worker(operator):
        return wait_until(lambda: find_workers(f"{DATA_WORKER}({operator})"), 600)[0]

    def wait_for_rows():
        stored = output_directory.list_files("predictions")
        wait_until(lambda: output_directory.list_files("predictions") != stored, 600)
        assert not output_directory.has_key("_SUCCESS"), "the job ended before the last fault"

    job = submit_job("faults")
    wait_for_worker("Score")[1].kill()
    wait_for_worker("Write")[1].kill()
    (writing_worker := wait_for_worker("Write")[1]).suspend()
    testbed.suspend_s3(30)
    writing_worker.resume()
    wait_for_rows()
    wait_for_worker("Write")[1].suspend()  # its write is still pending when the next job starts
    cluster.head.find_processes("python jobs/score.py")[-1].kill()
    job.wait_for_exit(1)
    job = submit_job("faults")
    job.wait_for_log("images, no labels")
    for _, process in find_workers(DATA_WORKER):
        with suppress(psutil.NoSuchProcess):
            process.resume()
    wait_for_rows()
    cluster.kill_node(wait_for_worker("Score")[0])
    lost_at = time.monotonic()
    job.wait_for_exit()
    print(f"  ended {time.monotonic() - lost_at:.0f} s after the node was lost")
    assert_complete("faults", count)
    submit_job("clean").wait_for_exit()
    assert read_contents(output_directory) == read_contents(Directory(f"{BUCKET}/clean"))
    assert len(find_executing_nodes(cluster, "tasks", "Score")) > 1


def stop_job(testbed):
    """`ray job stop` stops all workers, unlocks the run immediately, and records it as interrupted."""
    cluster = testbed.cluster
    job = cluster.submit_job(
        *build_train_arguments("stopped", epochs=500), options=["--submission-id=stopped"]
    )
    job.wait_for_log("epoch 1/")
    cluster.stop_job("stopped")
    assert "Traceback" not in job.wait_for_exit(), job.log
    wait_until(
        lambda: (
            not cluster.find_worker_processes(TRAIN_WORKER)
            and not cluster.head.find_processes("python jobs/")
        )
    )
    assert query_rows("stopped", "SELECT status FROM runs") == [("interrupted",)]
    assert Directory(f"{BUCKET}/stopped").has_key("_work/checkpoints")


def scale_from_zero(testbed):
    """The autoscaler starts a GPU node for the probe. If its GPU is unusable, the models train on CPUs."""
    cluster = testbed.start_autoscaling_cluster(
        cpu={"resources": {"CPU": 1}, "max_workers": 1},
        gpu={"resources": {"CPU": 1, "GPU": 1}, "max_workers": 2},
    )
    arguments = build_train_arguments("scaled", *SECOND_MODEL_FLAGS, epochs=1)
    plan = cluster.submit_job(*arguments, "--dry-run", options=[AS_LARGE_JOB]).wait_for_exit()
    assert "can scale to 3 CPUs and 2 GPUs" in plan, plan
    assert "2 models at once, each on 1 worker with a GPU" in plan, plan
    assert "Waiting for the autoscaler" in plan, plan
    log = cluster.submit_job(*arguments).wait_for_exit()
    assert log.count("Using CPUs instead of GPUs") == (not has_gpu_driver()), log  # the GPUs are only numbers
    assert any("GPU" in node["resources_total"] for node in cluster.list_ray_state("nodes"))
    assert_complete("scaled", IMAGE_COUNT, models=2)
    cluster.head.simulate_failure()


def resume_after_full_disk(testbed):
    """A run reports a full disk, and resumes from its checkpoint once there is free space."""
    node = testbed.create_client_node()
    node.run("sh", "-c", "mkdir /mnt/small && mount -t tmpfs -o size=64m tmpfs /mnt/small")
    script, data, _, *flags = build_train_arguments("unused")
    command = ["python", f"jobs/{script}", data, "--out=/mnt/small/run", *flags]
    process = node.start_command(*command, OMP_NUM_THREADS="1")
    next(line for line in process.stdout if "epoch 1/" in line)
    node.run("sh", "-c", "for try in 1 2 3; do cat /dev/zero >> /mnt/small/filler; done; true")
    log = process.communicate()[0]
    assert process.returncode == 1, log
    assert "No space left on device" in log.splitlines()[-1], log
    assert "Traceback" not in log, log
    node.run("rm", "/mnt/small/filler")
    assert "resuming" in node.run(*command, OMP_NUM_THREADS="1")


def trace_connections(testbed):
    """With and without a private Ray, `train` contacts only loopback, S3 and the hub, and leaks no secret."""
    allowed = {urlsplit(url).netloc for url in (os.environ["AWS_ENDPOINT_URL"], testbed.hub["HF_ENDPOINT"])}
    secrets = {"HF_TOKEN": "hf_" + "secret" * 6, "AWS_SECRET_ACCESS_KEY": os.environ["AWS_SECRET_ACCESS_KEY"]}
    in_url = {"HF_ENDPOINT": testbed.hub["HF_ENDPOINT"].replace("//", "//user:password-in-url@")}
    for name, flags in (("traced-alone", []), ("traced-ray", ["--workers=2"])):
        node, (script, *arguments) = (
            testbed.create_client_node(),
            build_train_arguments(name, *flags, epochs=1),
        )
        # strace stops a thread at every system call until its first traced one. Each thread starts with
        # set_robust_list.
        system_calls = "trace=connect,bind,sendto,set_robust_list"
        trace = ["strace", "-f", "--seccomp-bpf", "-e", system_calls, "-o", "/mnt/trace"]
        log = node.run(*trace, "python", f"jobs/{script}", *arguments, **secrets | in_url)
        pattern = r'(\w+)\(.*sin6?_port=htons\((\d+)\).*?"(?:::ffff:)?([\w.:]+)"'
        calls = re.findall(pattern, (node.disk / "trace").read_text())
        outside = {
            (command, f"{host}:{port}") for command, port, host in calls if host not in ("127.0.0.1", "::1")
        }
        assert outside == {("connect", address) for address in allowed}, outside
        (node.disk / "trace").unlink()

        output_directory = Directory(f"{BUCKET}/{name}")
        files = {
            key: output_directory.read(key) for key in output_directory.list_files()["path"].to_pylist()
        } | {"the log": log.encode()}
        files |= {path: path.read_bytes() for path in node.disk.rglob("*") if path.is_file()}
        for secret in (*secrets.values(), "password-in-url"):
            assert not [name for name, data in files.items() if secret.encode() in data], secret
        print(f"  {name}: {len(calls):,} calls traced, {len(files)} files searched")


TRIALS = {
    trial.__name__: trial
    for trial in (
        *(reject_unshared_disk, recover_from_faults, compare_with_undisturbed, stream_and_rerun, stop_job),
        *(score_with_faults, train_concurrent_models, scale_from_zero, resume_after_full_disk),
        *(train_on_available_nodes, trace_connections),
    )
}


def main(names):
    if unknown := set(names) - TRIALS.keys():
        sys.exit(f"Unknown trial {min(unknown)}. Choose from {', '.join(TRIALS)}.")
    with open_network() as directory, open_testbed(directory) as testbed:
        for name in names or TRIALS:
            started = time.perf_counter()
            print(f"{name}: {TRIALS[name].__doc__}")
            TRIALS[name](testbed)
            print(f"  passed in {time.perf_counter() - started:.0f} s")


if __name__ == "__main__":
    main(sys.argv[1:])
