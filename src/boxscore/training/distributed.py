"""The Ray backend: one `TorchTrainer` run per model, fed by Ray Data. Import it after `connect_to_ray`."""

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from threading import Thread
from typing import Any

import ray
import ray.data
import ray.train
from ray.train import DataConfig, FailureConfig, RunConfig, ScalingConfig
from ray.util.queue import Empty, Queue

from boxscore.artifacts.model_cards import CARD_FILE, get_model_key
from boxscore.core.progress import show_progress
from boxscore.errors import BoxscoreError, extract_root_cause
from boxscore.runtime import cluster
from boxscore.runtime.executors import select_executor, should_use_ray_data
from boxscore.runtime.placement import Placement
from boxscore.runtime.process_group import ProcessGroupConfig, join_process_group
from boxscore.runtime.resources import Resources, format_count
from boxscore.training.blocks import BLOCK_BYTES, COLUMNS, DecodeImages, Partition, estimate_decoding_seconds
from boxscore.training.config import TrainingData
from boxscore.training.job import (
    WORKER_ENVIRONMENT,
    CrashCounter,
    EmitEvent,
    Event,
    Finished,
    LogMessage,
    TrainingJob,
)
from boxscore.training.local import Inputs, prepare_inputs
from boxscore.training.splits import open_splits

_MAX_CACHE_STORE_FRACTION = 0.5
# A CPU worker leaves this much of each CPU unreserved, so that Ray can decode a lost node's cache again.
_DECODING_CPU_FRACTION = 0.01
_CPUS_PER_DECODER = 4  # training CPUs that one decoding actor feeds
_BLOCKS_PER_DECODER, _BLOCKS_PER_WORKER = 2, 3  # in the object store, while streaming
_LEADING_IMAGE_COUNT = 2000  # rank 0 decodes this many images of a streamed split itself, for the export
_NODE_TIMEOUT_SECONDS, _MAX_FAILED_STARTS = 1800, 30
_CALL_TIMEOUT_SECONDS, _STOP_TIMEOUT_SECONDS = 120, 30


class RayTrainer:
    """Trains models concurrently. Ray Train restarts their workers, and adapts their number to the nodes."""

    def __init__(self, resources: Resources) -> None:
        self.resources, self._threads = resources, list[Thread]()
        self._events: Queue | None = None
        self._cache: dict[Any, dict[str, Any]] = {}

    def get_cache_limit(self) -> float:
        """Return the maximum number of bytes of decoded images that a worker should hold."""
        nodes = [node for node in ray.nodes() if node["Alive"]]
        worker_ids = cluster.list_worker_nodes()
        nodes = [node for node in nodes if node["NodeID"] in worker_ids] or nodes
        return _MAX_CACHE_STORE_FRACTION * min(node["Resources"]["object_store_memory"] for node in nodes)

    def call_function[T](self, function: Callable[[], T], placement: Placement) -> T | None:
        """Return the result of `function` on a worker's hardware, or None if it fails or no node is free."""
        if any(map(placement.fits_node, self.resources.alive)):
            task = ray.remote(runtime_env=_build_runtime_env(placement), max_retries=0)(lambda call: call())
            cpu_count, gpu_count = placement.cpus_per_worker, int(placement.on_gpus)
            result = task.options(num_cpus=cpu_count, num_gpus=gpu_count).remote(function)
            with suppress(ray.exceptions.RayError):
                return ray.get(result, timeout=_CALL_TIMEOUT_SECONDS)
            ray.cancel(result, force=True)
        return None

    def train_models(
        self, jobs: Iterable[TrainingJob], data: TrainingData, placement: Placement
    ) -> Iterator[tuple[str, Event]]:
        """Train `jobs`, and yield `(model_name, event)`. The next job is taken when it can start."""
        # The queue runs on the driver's node, because any other node may be lost.
        driver_node = cluster.build_node_selector(ray.get_runtime_context().get_node_id())
        self._events = events = Queue(actor_options={"num_cpus": 0, "label_selector": driver_node})
        jobs, running_count = iter(jobs), 0
        while True:
            while running_count < placement.concurrent_model_count and (job := next(jobs, None)):
                self._start_run(job, data, placement, events)
                running_count += 1
            if not running_count:
                self._cache.clear()
                return
            name, event = _receive_event(events, placement)
            running_count -= isinstance(event, Finished)
            yield name, event

    def close(self) -> None:
        """Stop the event queue, which makes each unfinished run fail at its next event."""
        if self._events is not None:  # an empty queue is falsy
            self._events.shutdown(force=True)
        # A call to Ray after `ray.shutdown` exits the process, which orphans a private Ray's agents.
        # A job on a cluster does not wait, because `ray job stop` kills it after 3 s.
        if not select_executor().is_distributed:
            for thread in self._threads:
                thread.join(_STOP_TIMEOUT_SECONDS)

    def _start_run(self, job: TrainingJob, data: TrainingData, placement: Placement, events: Queue) -> None:
        def emit_event(event: Event) -> None:
            events.put((job.config.name, event))

        def run_trainer() -> None:
            outcome = Finished()
            try:
                _fit_trainer(job, open_inputs, datasets, placement, emit_event)
            except Exception as error:
                cause: Any = getattr(error, "controller_failure", error)
                outcome = Finished(cause if _is_final(cause) else BoxscoreError(extract_root_cause(cause)))
            with suppress(Exception):  # the driver is stopping
                emit_event(outcome)

        rows = [data.train.select(COLUMNS), data.val.select(COLUMNS)]
        if job.is_cached and not should_use_ray_data(sum(map(estimate_decoding_seconds, rows))):
            datasets, open_inputs = {}, partial(prepare_inputs, job, rows, lambda progress: None)
        else:
            partitions = [Partition.from_rows(part, job.config.resize) for part in rows]
            datasets = self._build_datasets(job, partitions, placement)
            open_inputs = partial(_open_shards, [*map(_keep_leading_blocks, partitions)])
        # Off the main thread, Ray Train installs no Ctrl-C handler, which would exit with status 0.
        self._threads.append(Thread(target=run_trainer, daemon=True))
        self._threads[-1].start()

    def _build_datasets(
        self, job: TrainingJob, partitions: list[Partition], placement: Placement
    ) -> dict[str, Any]:
        """Return the datasets `train` and `val`. Consecutive jobs with one `resize` share a cache."""
        if (resize := job.config.resize) in self._cache:
            return self._cache[resize]
        self._cache.clear()
        train, val = (ray.data.from_blocks(partition.blocks) for partition in partitions)
        train.set_name(f"{job.config.name}_train")
        val.set_name(f"{job.config.name}_val")
        train_limit, val_limit = (min(self.resources.cpus, partition.block_count) for partition in partitions)

        def shuffle_train() -> ray.data.Dataset:
            """Build the pipeline at each start of the workers. Each of its executions has a new order."""
            seed = ray.data.RandomSeedConfig(job.checkpoint.compute_shuffle_seed(job.config.recipe.seed))
            return _decode_images(train.randomize_block_order(seed=seed), job, placement, train_limit)

        val = _decode_images(val, job, placement, val_limit)
        if not job.is_cached:
            return {"train": shuffle_train, "val": val}
        datasets = {"train": _decode_images(train, job, placement, train_limit), "val": val}
        with show_progress("Decoding", sum(partition.image_count for partition in partitions)) as advance:
            for name, dataset in datasets.items():
                try:
                    datasets[name] = dataset.materialize()
                except ray.exceptions.RayError as error:
                    raise BoxscoreError(f"Decoding failed: {extract_root_cause(error)}") from error
                advance(datasets[name].count())
        return self._cache.setdefault(resize, datasets)


def _fit_trainer(
    job: TrainingJob,
    open_inputs: Callable[[], Inputs],
    datasets: dict[str, Any],
    placement: Placement,
    emit_event: EmitEvent,
) -> None:
    """Run one model's `TorchTrainer` to its end."""
    from ray.train.torch import TorchTrainer

    # Checkpoints are written to the output directory, so `storage_path` contains only Ray's metadata.
    with tempfile.TemporaryDirectory(prefix="boxscore-train-", ignore_cleanup_errors=True) as storage_path:
        file_directory = None if select_executor().is_distributed else storage_path
        TorchTrainer(
            lambda: _train_worker(job, open_inputs, file_directory, emit_event),
            datasets=datasets,
            dataset_config=_DataConfig(is_split=not job.is_cached),
            torch_config=ProcessGroupConfig(),  # type: ignore[arg-type]
            scaling_config=ScalingConfig(
                num_workers=(1, placement.worker_count),
                use_gpu=placement.on_gpus,
                resources_per_worker={"CPU": placement.cpus_per_worker * (1 - _DECODING_CPU_FRACTION)},
            ),
            run_config=RunConfig(  # type: ignore[call-arg]  # Ray's annotations are Train V1's
                name=f"{job.config.name}-{job.config.config_id}",
                storage_path=storage_path,
                failure_config=FailureConfig(max_failures=-1, controller_failure_limit=_MAX_FAILED_STARTS),  # type: ignore[call-arg]
                callbacks=[_FailureLimit(CrashCounter(job), emit_event)],
                worker_runtime_env=_build_runtime_env(placement),
            ),
        ).fit()


def _train_worker(
    job: TrainingJob, open_inputs: Callable[[], Inputs], file_directory: str | None, emit_event: EmitEvent
) -> None:
    """Train `job` in one Ray Train worker, which opens its inputs while it imports torch."""
    inputs = ThreadPoolExecutor(1).submit(open_inputs)
    from boxscore.training.collectives import DistributedContext
    from boxscore.training.worker import train_model

    context, name = DistributedContext(*join_process_group(file_directory)), job.config.name
    if job.output_directory.has_key(get_model_key(name, CARD_FILE)):  # restarted just after the export
        return
    if context.is_main_process:
        emit_event(LogMessage(f"{name}: training on {format_count(context.world_size, 'worker')}"))
    train_model(job, open_splits(job, *inputs.result(), emit_event), context, emit_event, ray.train.report)


def _open_shards(partitions: list[Partition]) -> Inputs:
    shards = map(ray.train.get_dataset_shard, ("train", "val"))
    return partitions, [partial(s.iter_batches, batch_size=None, batch_format="pyarrow") for s in shards]


class _DataConfig(DataConfig):
    """Gives each worker all blocks of a cache, or a shard of a stream.

    Ray's default equal split drops rows. That suits only `train`, whose shards must last equally long.
    """

    def __init__(self, *, is_split: bool) -> None:
        super().__init__(datasets_to_split="all" if is_split else [])
        self._is_split = is_split

    def configure(self, datasets: dict, world_size: int, *args: Any, **kwargs: Any) -> list[dict]:
        shards = {
            name: dataset.streaming_split(world_size, equal=name == "train")
            if self._is_split
            else [dataset.iterator()] * world_size
            for name, dataset in datasets.items()
        }
        return [{name: shards[name][rank] for name in shards} for rank in range(world_size)]


class _FailureLimit(ray.train.UserCallback):
    """Ends a run that a restart cannot help. `max_failures` would also count the nodes lost over days."""

    def __init__(self, crash_counter: CrashCounter, emit_event: EmitEvent) -> None:
        self._crash_counter, self._emit_event = crash_counter, emit_event

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        errors = [*worker_exceptions.values()]
        if final_error := next(filter(_is_final, errors), None):
            raise final_error
        self._emit_event(self._crash_counter.record_crash(extract_root_cause(errors[0])))


def _decode_images(
    rows: ray.data.Dataset, job: TrainingJob, placement: Placement, max_task_count: int
) -> ray.data.Dataset:
    """Append the operator `DecodeImages` to `rows`. Unless `job` is cached, bound its buffered output."""
    arguments, decoder_count = (job.root, job.config.resize), max_task_count
    map_blocks = partial(rows.map_batches, batch_size=None, batch_format="pyarrow")
    if job.is_cached or placement.on_gpus:
        tasks = ray.data.TaskPoolStrategy(size=decoder_count)
        cpus_per_task = 1 if placement.on_gpus else _DECODING_CPU_FRACTION
        decoded = map_blocks(DecodeImages(*arguments), compute=tasks, num_cpus=cpus_per_task)
    else:
        # The workers may hold every CPU. Ray would then run one task at a time, each in a new process.
        decoder_count = math.ceil(placement.worker_count * placement.cpus_per_worker / _CPUS_PER_DECODER)
        pool, selector = ray.data.ActorPoolStrategy(size=decoder_count), cluster.build_worker_selector()
        decoded = map_blocks(
            DecodeImages, fn_constructor_args=arguments, compute=pool, num_cpus=0, label_selector=selector
        )
    block_count = _BLOCKS_PER_DECODER * decoder_count + _BLOCKS_PER_WORKER * placement.worker_count
    buffer_bytes = None if job.is_cached else block_count * BLOCK_BYTES
    limits = ray.data.ExecutionResources.for_limits(object_store_memory=buffer_bytes)
    decoded.context.execution_options = ray.data.ExecutionOptions(limits, preserve_order=True)
    return decoded


def _build_runtime_env(placement: Placement) -> dict[str, Any]:
    return {"env_vars": WORKER_ENVIRONMENT | {"OMP_NUM_THREADS": str(max(placement.cpus_per_worker, 1))}}


def _is_final(error: Exception) -> bool:
    return isinstance(error, (BoxscoreError, OSError)) and not isinstance(error, ray.exceptions.RayError)


def _keep_leading_blocks(partition: Partition) -> Partition:
    return replace(partition, blocks=partition.blocks[: _LEADING_IMAGE_COUNT // len(partition.blocks[0]) + 1])


def _receive_event(events: Queue, placement: Placement) -> tuple[str, Event]:
    """Wait for the next event. Raise if none arrives because no node can run a worker."""
    while True:
        with suppress(Empty):
            return events.get(timeout=_NODE_TIMEOUT_SECONDS)
        resources = cluster.connect_to_ray()
        if not any(placement.fits_node(node) for node in resources.alive):
            raise BoxscoreError(
                f"Training {placement} has waited {_NODE_TIMEOUT_SECONDS // 60} minutes for a node, and Ray "
                f"has {resources}. Add a node and rerun the command."
            )
