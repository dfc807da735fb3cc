"""The executors for stages: Ray Data on the cluster at `RAY_ADDRESS`, otherwise local processes."""

import math
import os
from itertools import product
from typing import Any, Protocol

import pyarrow as pa

from boxscore.core.memory import get_memory_limit
from boxscore.core.progress import log_message
from boxscore.errors import InputError
from boxscore.runtime import cluster
from boxscore.runtime.local_gpus import list_local_gpus
from boxscore.runtime.local_pool import Environments, run_locally
from boxscore.runtime.resources import Resources, format_count
from boxscore.runtime.tasks import Batches, RowStream, Sink, StageConfig
from boxscore.runtime.worker_process import Stage

__all__ = [
    "LocalExecutor",
    "RayExecutor",
    "RowStream",
    "Sink",
    "StageConfig",
    "run_stage",
    "select_executor",
    "select_stage_executor",
    "should_use_ray_data",
]

_MIN_SECONDS_FOR_PROCESSES, _MIN_SECONDS_FOR_RAY_DATA = 1, 10
_MAX_SHORT_STAGE_ROWS = 2000  # the estimates ignore file sizes, so this bounds what one node reads
_MIN_SECONDS_FOR_LOCAL_GPU = 30  # the cost of importing torch and initializing CUDA must be recovered
_MIN_CPU_SECONDS_FOR_GPU_NODE = 1800  # a node takes minutes to start
_GPU_BYTES_PER_WORKER = 2 << 30


class Executor(Protocol):
    """Runs stages, and describes the hardware that it runs them on."""

    is_distributed: bool

    def run_stage(self, stage: Stage, rows: RowStream, config: StageConfig) -> Batches:
        """Yield the output of `stage` for the non-empty `rows`, in batches of arbitrary order."""

    def describe_resources(self, *, on_gpu: bool) -> str:
        """Describe the CPUs that a stage would use and, with `on_gpu`, the GPUs."""

    def can_autoscale(self) -> bool:
        """Return whether more nodes can be started."""

    def should_use_gpu(self, cpu_seconds: float) -> bool:
        """Return whether a workload of `cpu_seconds` on one CPU should run on a GPU."""

    def validate_paths(self, *locations: str, marker_file: str = "") -> None:
        """Raise `InputError` unless every worker can access `locations`, and `marker_file` in each."""


def select_executor(*, local_only: bool = False) -> Executor:
    """Return the Ray executor if `RAY_ADDRESS` is set and not `local_only`. This does not connect to Ray."""
    return RayExecutor() if cluster.has_ray_address() and not local_only else LocalExecutor()


def select_stage_executor(config: StageConfig, row_count: int, *, local_only: bool = False) -> Executor:
    """Return the executor for `row_count` rows. A short stage that needs only CPUs stays on this machine."""
    needs_workers = config.workers_per_gpu or config.bytes_per_worker
    is_long = row_count > _MAX_SHORT_STAGE_ROWS or should_use_ray_data(row_count * config.seconds_per_row)
    is_short = not (needs_workers or is_long)
    return select_executor(local_only=local_only or is_short)


def should_use_ray_data(cpu_seconds: float) -> bool:
    """Return whether work of `cpu_seconds` on one CPU takes longer than starting Ray Data's processes."""
    return cpu_seconds >= float(os.environ.get("BOXSCORE_RAY_DATA_MIN_SECONDS", _MIN_SECONDS_FOR_RAY_DATA))


def run_stage(
    stage: Stage, rows: pa.Table | RowStream, config: StageConfig, *, local_only: bool = False
) -> Batches:
    """Yield the output of `stage`, or of its sink, for `rows`, in batches of arbitrary order."""
    stream = rows if isinstance(rows, RowStream) else RowStream([rows], len(rows))
    if stream.row_count:
        executor = select_stage_executor(config, stream.row_count, local_only=local_only)
        yield from executor.run_stage(stage, stream, config)


class LocalExecutor(Executor):
    """Runs a stage in child processes, or in threads if it is too short to amortize their start-up."""

    is_distributed = False

    def run_stage(self, stage: Stage, rows: RowStream, config: StageConfig) -> Batches:
        cpu_count, batch_count = cluster.count_local_cpus(), math.ceil(rows.row_count / config.batch_rows)
        worker_count = min(cpu_count * config.workers_per_cpu, batch_count)
        if config.bytes_per_worker:
            worker_count = max(min(worker_count, get_memory_limit() // config.bytes_per_worker), 1)
        is_long = rows.row_count * config.seconds_per_row > _MIN_SECONDS_FOR_PROCESSES
        environments: Environments
        if config.workers_per_gpu:
            environments = _assign_gpus(config.workers_per_gpu, worker_count, batch_count)
        else:
            environments = [{} if config.isolated or (cpu_count > 1 and is_long) else None] * worker_count
        return run_locally(stage, rows, config, environments)

    def describe_resources(self, *, on_gpu: bool) -> str:
        gpus = f" and {format_count(len(list_local_gpus()), 'GPU')}" if on_gpu else ""
        return f"this machine's {format_count(cluster.count_local_cpus(), 'CPU')}{gpus}"

    def can_autoscale(self) -> bool:
        return False

    def should_use_gpu(self, cpu_seconds: float) -> bool:
        return (
            cpu_seconds >= _MIN_SECONDS_FOR_LOCAL_GPU * cluster.count_local_cpus()
            and cluster.has_usable_gpu()
        )

    def validate_paths(self, *locations: str, marker_file: str = "") -> None:
        """Accept every path, because child processes share this process's filesystem."""


class RayExecutor(Executor):
    """Runs a stage as a Ray Data pipeline on the cluster at `RAY_ADDRESS`."""

    is_distributed = True

    def run_stage(self, stage: Stage, rows: RowStream, config: StageConfig) -> Batches:
        resources = self._require_cpus()
        if not cluster.list_worker_nodes():
            log_message("Waiting for the autoscaler to start a node. `ray status` shows its progress.")
        from boxscore.runtime.ray_data import run_on_ray

        yield from run_on_ray(stage, rows, config, resources)

    def describe_resources(self, *, on_gpu: bool) -> str:
        resources = self._require_cpus()
        gpus = f" and up to {format_count(resources.gpus, 'GPU')}" if on_gpu else ""
        return f"up to {format_count(resources.cpus, 'CPU')} of the cluster{gpus}"

    def can_autoscale(self) -> bool:
        return bool(cluster.connect_to_ray().startable)

    def should_use_gpu(self, cpu_seconds: float) -> bool:
        resources = cluster.connect_to_ray()
        is_worthwhile = not resources.startable or cpu_seconds > _MIN_CPU_SECONDS_FOR_GPU_NODE
        return resources.gpus > 0 and is_worthwhile and cluster.has_usable_gpu()

    def validate_paths(self, *locations: str, marker_file: str = "") -> None:
        """Probe each worker node. `marker_file` distinguishes a node's own directory of the same name."""
        paths = [location for location in locations if "://" not in location]
        if not paths:
            return
        can_autoscale = self.can_autoscale()  # connects, which must precede the import
        import ray

        options_by_node: dict[str, Any] = {
            f"The node {address}": {"num_cpus": 0, "label_selector": cluster.build_node_selector(node_id)}
            for node_id, address in cluster.list_worker_nodes().items()
        }
        if can_autoscale and not options_by_node:
            options_by_node = {"A newly started node": {"num_cpus": 1}}
        for (node, options), path in product(options_by_node.items(), paths):
            probe = ray.remote(**options)(os.path.exists).remote(os.path.join(path, marker_file).rstrip("/"))
            if not ray.get(probe):
                raise InputError(f"{node} cannot see {path}. Use a bucket or a shared filesystem.")

    def _require_cpus(self) -> Resources:
        """Return the cluster's resources. Raise if it has no CPU, for which Ray would wait indefinitely."""
        resources = cluster.connect_to_ray()
        if not resources.cpus:
            raise InputError(f"Ray has {resources}, and decoding requires a CPU. Add a node with CPUs.")
        return resources


def _assign_gpus(workers_per_gpu: int, worker_count: int, batch_count: int) -> Environments:
    """Return one environment per worker, which selects its GPU. Use every GPU that can get a batch."""
    gpus = list_local_gpus()
    slots = [
        gpu
        for index in range(workers_per_gpu)
        for gpu in gpus
        if index == 0 or (index + 1) * _GPU_BYTES_PER_WORKER <= gpu.memory_bytes
    ]
    worker_count = max(worker_count, min(len(gpus), batch_count))
    return [{"CUDA_VISIBLE_DEVICES": gpu.uuid} for gpu in slots[:worker_count]] or [{}]
