"""Allocation of CPUs or GPUs to training workers, and of workers to models."""

import math
from dataclasses import dataclass

from boxscore.errors import InputError
from boxscore.runtime.resources import Node, Resources, format_count

# The minimum batch size per worker. Batch norm needs about 8 images, and a GPU gains nothing below 16.
_MIN_IMAGES_PER_CPU_WORKER, _MIN_IMAGES_PER_GPU = 8, 16
_CPUS_PER_WORKER = 8  # more gain little on a small batch
MAX_THREADS = 2 * _CPUS_PER_WORKER


@dataclass(frozen=True)
class Placement:
    """How many models train concurrently, and the workers and hardware that each one gets."""

    concurrent_model_count: int
    worker_count: int
    cpus_per_worker: int
    on_gpus: bool

    def fits_node(self, node: Node) -> bool:
        return node.gpus > 0 if self.on_gpus else node.cpus >= self.cpus_per_worker

    def __str__(self) -> str:
        hardware = "a GPU" if self.on_gpus else format_count(self.cpus_per_worker, "CPU")
        models = (
            f"{self.concurrent_model_count} models at once, each"
            if self.concurrent_model_count > 1
            else "one model at a time"
        )
        workers = format_count(self.worker_count, "worker")
        return f"{models} on {workers} with {hardware}{' each' * (self.worker_count > 1)}"


def allocate_workers(
    resources: Resources, requested_workers: int | None, batch_size: int, model_count: int
) -> Placement:
    """Return the placement with the shortest estimated time. Raise `InputError` if Ray cannot schedule it."""
    _validate_worker_count(resources, requested_workers, batch_size)
    on_gpus = resources.gpus > 0
    worker_slot_count = resources.gpus or sum(
        max(node.cpus // _CPUS_PER_WORKER, 1) for node in resources.nodes if node.cpus
    )
    max_useful_workers = max(
        batch_size // (_MIN_IMAGES_PER_GPU if on_gpus else _MIN_IMAGES_PER_CPU_WORKER), 1
    )

    def count_workers(concurrent_count: int) -> int:
        return requested_workers or min(worker_slot_count // concurrent_count, max_useful_workers)

    # Ties go to more concurrent models, because separate models exchange no gradients.
    candidates = range(min(max(worker_slot_count // (requested_workers or 1), 1), model_count), 0, -1)
    concurrent_count = min(
        candidates,
        key=lambda concurrent_count: (
            math.ceil(model_count / concurrent_count) / count_workers(concurrent_count)
        ),
    )
    cpus_per_worker = (
        0
        if on_gpus
        else _compute_cpus_per_worker(resources, concurrent_count * count_workers(concurrent_count))
    )
    return Placement(concurrent_count, count_workers(concurrent_count), cpus_per_worker, on_gpus)


def _validate_worker_count(resources: Resources, requested_workers: int | None, batch_size: int) -> None:
    unit = "GPU" if resources.gpus else "CPU"
    if (requested_workers or 1) > (resources.gpus or resources.cpus):
        raise InputError(
            f"Training on {format_count(requested_workers or 1, 'worker')} requires one {unit} each, "
            f"and Ray has {resources}. Reduce --workers, or add nodes."
        )
    if requested_workers and requested_workers > batch_size // 2:
        raise InputError(
            f"--workers={requested_workers} exceeds the maximum of {batch_size // 2} for "
            f"batch_size={batch_size}: each worker requires 2 images per step."
        )


def _compute_cpus_per_worker(resources: Resources, worker_count: int) -> int:
    """Return the largest CPU count per worker with which `worker_count` workers fit on the nodes."""
    feasible_counts = (
        cpus
        for cpus in range(MAX_THREADS, 0, -1)
        if sum(node.cpus // cpus for node in resources.nodes) >= worker_count
    )
    return next(feasible_counts)
