"""Train from a bucket through `ray job submit`, on a real cluster and S3 server that it starts on loopback.

    python benchmarks/job.py DATA OUTPUT "--models mobilenetv2,resnet18 --workers 2" ["MORE FLAGS" ...]

Each string of flags is one submission into the same run. The run is then copied to the directory OUTPUT.
"""

import os
import shlex
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from support.ray_cluster import start_ray_cluster
from support.s3 import start_s3_server

from boxscore.storage import Directory


def copy_files(source, target):
    with ThreadPoolExecutor(8) as pool:
        list(
            pool.map(lambda key: target.write(key, source.read(key)), source.list_files()["path"].to_pylist())
        )


def main(data, output_directory, *submissions):
    with tempfile.TemporaryDirectory() as server_directory, start_s3_server(Path(server_directory)) as server:
        os.environ.update(server.environment)
        name = Path(data).name
        bucket, run = (
            Directory(f"s3://{server.bucket}/{name}"),
            Directory(f"s3://{server.bucket}/runs/{name}"),
        )
        copy_files(Directory(data), bucket)
        with start_ray_cluster() as submit:
            for flags in submissions:
                started = time.perf_counter()
                result = submit("python", "jobs/train_all.py", bucket, "--out", run, *shlex.split(flags))
                seconds = time.perf_counter() - started
                print(
                    f"{result.stdout}\n{flags}: status {result.returncode} after {seconds:.0f} s", flush=True
                )
                print("prediction files:", run.list_files("predictions").to_pylist(), flush=True)
                copy_files(run, Directory(output_directory))


if __name__ == "__main__":
    main(*sys.argv[1:])
