"""Collective operations of the workers that train one model. A single worker needs no process group."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

import torch
import torch.distributed as dist
from torch import Tensor, nn


@dataclass(frozen=True)
class DistributedContext:
    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def all_gather_objects[T](self, local_value: T) -> list[T]:
        """Return every rank's `local_value`, in rank order."""
        values = [local_value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, local_value)
        return values

    def map_shards[T, R](self, function: Callable[[T], R], local_shard: Iterable[T]) -> Iterator[R]:
        """Apply `function` to each rank's `local_shard`, of any length. Yield all results on every rank."""
        items = iter(local_shard)
        while results := [*chain(*self.all_gather_objects([*map(function, islice(items, 1))]))]:
            yield from results

    def all_reduce_mean(self, local_value: Tensor) -> None:
        """Replace `local_value` in place with its mean over all ranks."""
        if self.world_size > 1:
            dist.all_reduce(local_value.div_(self.world_size))

    def sync_batch_norm_buffers(self, network: nn.Module) -> None:
        """Average the running batch-norm statistics of `network` over all ranks."""
        statistics = [buffer for name, buffer in network.named_buffers() if "running_" in name]
        if self.world_size == 1 or not statistics:
            return
        self.all_reduce_mean(means := nn.utils.parameters_to_vector(statistics))
        for buffer, mean in zip(statistics, means.split([len(s) for s in statistics]), strict=True):
            buffer.copy_(mean)
