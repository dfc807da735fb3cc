"""Execution of a stage as a Ray Data pipeline. Import this only after `cluster.connect_to_ray`.

Operators pass `TASK_RESULT` rows, so that an exception reaches the driver with its type and exit status, and
so that Ray counts tasks, and not rows, when it gathers the input of the sink.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import ray
import ray.data

from boxscore.core.arrow import iter_slices
from boxscore.errors import BoxscoreError, extract_root_cause
from boxscore.runtime import cluster, local_pool
from boxscore.runtime.resources import Resources
from boxscore.runtime.tasks import TASK_RESULT, RowStream, StageConfig, TaskRunner, find_error, read_outputs
from boxscore.runtime.worker_process import Stage, WorkerProcess

_GPU_TIMEOUT_SECONDS = 900  # a spot node may never start, and the job locks its output meanwhile
_SECONDS_PER_TASK = 20  # a failed task loses its rows, and each task costs the driver milliseconds
_MIN_TASKS_PER_WORKER = 4
_ROWS_PER_DATASET = 2_000_000  # Ray Data has no streaming source in the driver, so this bounds its memory
_WORKERS_PER_WRITER = 8

_cached_stages: dict[str, tuple[ray.ObjectRef, Stage]] = {}
"""In a worker, the last stage of each operator role, with its initialized state."""


def run_on_ray(
    stage: Stage, rows: RowStream, config: StageConfig, resources: Resources
) -> Iterator[pa.Table]:
    """Run `stage`, and then its sink, and yield the output."""
    name = config.name or getattr(stage, "__name__", type(stage).__name__).strip("_").removesuffix("Stage")
    runner_reference = ray.put(
        TaskRunner(WorkerProcess(stage) if config.isolated else stage, config.batch_rows)
    )
    sink_reference = ray.put(_SinkRunner(config.sink.stage)) if config.sink else None
    worker_count, options = _plan_workers(config, resources)
    try:
        for tables in _iter_dataset_inputs(rows):
            row_count = sum(map(len, tables))
            task_rows = config.compute_task_rows(
                _SECONDS_PER_TASK, row_count / worker_count / _MIN_TASKS_PER_WORKER
            )
            tasks_per_write = _count_tasks_per_write(config, task_rows, worker_count, resources)
            tasks = [task for table in tables for task in iter_slices(table, task_rows)]
            # Ray warns about a concurrency limit that exceeds the number of inputs.
            writer_count = min(_count_writers(worker_count, config), max(len(tasks) // tasks_per_write, 1))
            dataset = ray.data.from_blocks(tasks)
            del tasks[:], tables[:]  # the object store has them now
            if config.workers_per_gpu:
                dataset.context.wait_for_min_actors_s = _GPU_TIMEOUT_SECONDS
            operator = _create_operator(name, "stage", runner_reference, tasks_per_write)
            dataset = dataset.map_batches(
                operator if config.workers_per_gpu else operator(),
                batch_size=task_rows if config.workers_per_gpu else None,  # Ray requires one with GPUs
                batch_format="pyarrow",
                **options,
            )
            if config.sink and sink_reference:
                node_id = ray.get_runtime_context().get_node_id()
                dataset = dataset.map_batches(
                    _create_operator(config.sink.name, "sink", sink_reference)(),
                    batch_size=tasks_per_write,
                    batch_format="pyarrow",
                    compute=ray.data.TaskPoolStrategy(size=writer_count),
                    num_cpus=0,  # the stage may hold every CPU, and a head node declares none
                    label_selector=cluster.build_node_selector(node_id)
                    if config.sink.needs_driver_node
                    else None,
                )
            for results in dataset.iter_batches(batch_size=None, batch_format="pyarrow"):
                if output := read_outputs(results):
                    yield output
                if error := find_error(results):
                    raise error
    except ray.exceptions.RayError as error:
        raise BoxscoreError(
            f"The cluster's workers failed: {extract_root_cause(error)}. Rerun the command to resume."
        ) from error


def _plan_workers(config: StageConfig, resources: Resources) -> tuple[int, dict[str, Any]]:
    """Return the largest number of workers, and the arguments of `map_batches` that request them."""
    if not config.workers_per_gpu:
        # Unlike an actor pool, tasks scale with the cluster and never hold its last CPU while idle.
        options = {"num_cpus": 1 / config.workers_per_cpu, "memory": config.bytes_per_worker}
        return resources.cpus * config.workers_per_cpu, options
    cpus_per_gpu = min(node.cpus // node.gpus for node in resources.nodes if node.gpus)
    workers_per_gpu = min(config.workers_per_gpu, cpus_per_gpu or 2)
    worker_count = resources.gpus * workers_per_gpu
    return worker_count, {
        "compute": ray.data.ActorPoolStrategy(min_size=1, max_size=worker_count),
        "num_cpus": min(cpus_per_gpu, 1),
        "num_gpus": math.floor(1000 / workers_per_gpu) / 1000,  # rounded down, so that all of them fit
    }


def _count_writers(worker_count: int, config: StageConfig) -> int:
    """Return the largest number of concurrent calls of the sink."""
    is_one_node = config.sink is not None and config.sink.needs_driver_node
    return max(
        min(worker_count // _WORKERS_PER_WRITER, cluster.count_local_cpus() if is_one_node else 1024), 2
    )


def _count_tasks_per_write(
    config: StageConfig, task_rows: int, worker_count: int, resources: Resources
) -> int:
    """Return the number of tasks that finish between two writes. Startable nodes count only in part."""
    if config.sink is None:
        return 1
    alive_fraction = max(sum(node.cpus for node in resources.alive) / resources.cpus, 1 / _WORKERS_PER_WRITER)
    rows_per_second = worker_count * alive_fraction / config.seconds_per_row
    row_count = min(rows_per_second * local_pool.SECONDS_BETWEEN_WRITES, config.sink.max_rows)
    return max(round(row_count / task_rows), 1)


def _iter_dataset_inputs(rows: RowStream) -> Iterator[list[pa.Table]]:
    """Split `rows` into parts of similar size, each of about `_ROWS_PER_DATASET` rows or fewer."""
    part_rows = rows.row_count / math.ceil(rows.row_count / _ROWS_PER_DATASET)
    tables: list[pa.Table] = []
    for table in rows.tables:
        tables.append(table)
        if sum(map(len, tables)) >= part_rows:
            yield tables
            tables = []
    if tables:
        yield tables


@dataclass
class _SinkRunner:
    """Maps the results of tasks to the result of the sink, followed by their errors."""

    stage: Stage

    def __call__(self, results: pa.Table) -> pa.Table:
        errors = pa.table(
            [pa.nulls(len(results)), results["error"], pa.nulls(len(results))], TASK_RESULT.names
        ).cast(TASK_RESULT)
        rows = read_outputs(results)
        return pa.concat_tables([TaskRunner(self.stage, len(rows))(rows), errors]) if rows else errors


def _create_operator(
    name: str, role: str, reference: ray.ObjectRef, error_row_count: int = 1
) -> Callable[[], Stage]:
    """Return a class `name`, which Ray shows as the operator's name, that calls the stage at `reference`.

    A result with an error is padded to `error_row_count` rows, so that the sink receives it at once.
    """

    def run_stage(_: object, rows: pa.Table) -> pa.Table:
        results = _get_cached_stage(role, reference)(rows)
        if results["error"].null_count == len(results):
            return results
        return pa.concat_tables([results, pa.Table.from_pylist([{}] * (error_row_count - 1), TASK_RESULT)])

    return type(name, (), {"__call__": run_stage})


def _get_cached_stage(role: str, reference: ray.ObjectRef) -> Stage:
    if role not in _cached_stages or _cached_stages[role][0] != reference:
        _cached_stages[role] = reference, ray.get(reference)
    return _cached_stages[role][1]
