"""Shuffling, batching and prefetching of training samples."""

import math
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, cycle, groupby, islice

import numpy as np
import torch
from torch import Tensor

from boxscore.core.prefetch import prefetch_calls
from boxscore.models.geometry import Targets
from boxscore.training.blocks import Block, Sample, pad_objects
from boxscore.training.collectives import DistributedContext
from boxscore.training.config import TrainingConfig
from boxscore.training.splits import CachedSplit, Split

# The manifest is ordered by content hash and blocks arrive in random order, so a small buffer suffices.
_SHUFFLE_BUFFER_SAMPLES, _SHUFFLE_BUFFER_BYTES = 1024, 256 << 20
_PREFETCH_STEPS = 3
_MAX_SHARED_PADDING = 128  # objects; a batch is padded further only for its own images


def count_steps_per_epoch(config: TrainingConfig) -> int:
    return math.ceil(config.epoch_images / config.batch_size)


def iter_batches(
    split: Split, config: TrainingConfig, context: DistributedContext, steps: range
) -> Iterator[tuple[Tensor, Targets]]:
    """Yield this rank's uint8 images (N, H, W, 3) and their targets on its device, for each of `steps`."""
    samples_by_step = iter_step_samples(split, config, context, steps)

    def collate_batch() -> list[Tensor]:
        pixels, objects = zip(*next(samples_by_step), strict=True)
        shared_count = min(split.partition.max_object_count, _MAX_SHARED_PADDING)
        max_count = max(1, shared_count, *(len(part.labels) for part in objects))
        # Pad to a power of two, because each distinct shape requires its own CUDA graph.
        arrays = np.stack(pixels), *pad_objects(objects, 2 ** math.ceil(math.log2(max_count)))
        tensors = [*map(torch.from_numpy, arrays)]
        return [tensor.pin_memory() for tensor in tensors] if context.device.type == "cuda" else tensors

    pool = ThreadPoolExecutor(1)
    try:
        for get_batch in prefetch_calls(pool, (collate_batch for _ in steps), _PREFETCH_STEPS):
            images, *targets = (tensor.to(context.device, non_blocking=True) for tensor in get_batch())
            yield images, Targets(*targets)
    finally:
        pool.shutdown(wait=False)  # after an error, the thread may be waiting for a rank that has exited


def iter_step_samples(
    split: Split, config: TrainingConfig, context: DistributedContext, steps: range
) -> Iterator[list[Sample]]:
    """Yield this rank's samples for each of `steps`, which run through a series of shuffled passes.

    A pass has the same number of steps on every rank, so no rank waits for data while another waits for its
    gradients. The ranks' samples are disjoint, except for those that are repeated to fill the pass.
    """
    batch_size, seed, world_size = config.batch_size, config.recipe.seed, context.world_size
    steps_per_pass = math.ceil(split.partition.sample_count / batch_size)
    for pass_index, pass_steps in groupby(steps, lambda step: step // steps_per_pass):
        # This rank's positions in the pass, for each step. The ranks take turns with the remainder of an
        # uneven batch, so that they consume shards of equal size.
        positions = [
            range(step * batch_size + (context.rank + step) % world_size, (step + 1) * batch_size, world_size)
            for step in (step % steps_per_pass for step in pass_steps)
        ]
        rng = np.random.default_rng([seed, pass_index, context.rank + 1])
        if isinstance(split, CachedSplit):
            samples = _shuffle_cache(split.blocks, chain(*positions), [seed, pass_index], rng)
        else:
            samples = _shuffle_stream(split.iter_shard(context), rng)
        for step_positions in positions:
            yield [*islice(samples, len(step_positions))]


def _shuffle_cache(
    blocks: list[Block], positions: Iterable[int], seed: list[int], rng: np.random.Generator
) -> Iterator[Sample]:
    """Yield the samples at `positions` of the permutation for `seed`, which all ranks share."""
    sources = [(block, index) for block in blocks for index in block.list_sample_indices().tolist()]
    order = np.random.default_rng(seed).permutation(len(sources)).tolist()
    for position in positions:
        block, index = sources[order[position % len(order)]]
        yield block.draw_sample(index, rng)


def _shuffle_stream(blocks: Iterable[Block], rng: np.random.Generator) -> Iterator[Sample]:
    """Yield the samples of `blocks` through a shuffle buffer, and then repeat the last ones indefinitely."""
    buffer: list[Sample] = []
    for block in blocks:
        for index in block.list_sample_indices().tolist():
            pixels, objects = block.draw_sample(index, rng)
            buffer.append((pixels.copy(), objects))  # a view would keep the whole block in memory
            if len(buffer) > min(_SHUFFLE_BUFFER_SAMPLES, _SHUFFLE_BUFFER_BYTES / pixels.nbytes):
                yield buffer.pop(rng.integers(len(buffer)))
    yield from cycle(buffer[index] for index in rng.permutation(len(buffer)))
