"""A cache of a frozen backbone's features, which replaces the cache of pixels.

The backbone dominates the cost of a step, and without augmentation its outputs are the same in every epoch.
"""

import tempfile
from collections.abc import Callable
from copy import copy
from typing import TypeGuard

import numpy as np
import torch
from torch import Tensor, nn

from boxscore.models.network import Network, TrainableDetector
from boxscore.training.blocks import Block
from boxscore.training.collectives import DistributedContext
from boxscore.training.config import TrainingConfig
from boxscore.training.splits import CachedSplit, Split, Splits
from boxscore.training.validation import iter_device_batches

_MAX_CACHE_BYTES = 4 << 30


def should_cache_features(
    network: TrainableDetector, config: TrainingConfig, image_count: int
) -> TypeGuard[Network]:
    """Return whether the head's inputs are the same in every epoch, and fit in `_MAX_CACHE_BYTES`."""
    if not isinstance(network, Network):
        return False
    is_backbone_trainable = any(parameter.requires_grad for parameter in network.backbone.parameters())
    is_input_random = config.recipe.augment or config.recipe.first_scale < 1 or config.resize.fit == "tiles"
    if is_backbone_trainable or is_input_random or config.epochs == 1:
        return False
    return 0 < image_count * count_features(network) * torch.float16.itemsize <= _MAX_CACHE_BYTES


def count_features(network: Network) -> int:
    return sum(network.backbone.shapes_chw[level].numel() for level in network.head.input_levels)


class HeadOnlyNetwork(Network):
    """Shares the head of `network`, and takes cached features (N, features) in place of images."""

    def __init__(self, network: Network) -> None:
        nn.Module.__init__(self)
        self.spec, self.head, self._shapes_chw = network.spec, network.head, network.backbone.shapes_chw

    def compute_outputs(self, images: Tensor) -> tuple[Tensor, ...]:
        features = images
        levels = [features[:0]] * len(self._shapes_chw)  # placeholders for the unread levels
        for level in self.head.input_levels:
            channels, rows, columns = shape = self._shapes_chw[level]
            part, features = features[:, : shape.numel()], features[:, shape.numel() :]
            levels[level] = part.float().reshape(-1, rows, columns, channels).permute(0, 3, 1, 2)
        return tuple(output.float() for output in self.head(levels, (self.spec.height, self.spec.width)))


@torch.no_grad()
def compute_feature_cache(
    network: Network, splits: Splits, context: DistributedContext, report_count: Callable[[int, int], None]
) -> Splits:
    """Compute the features, sharded by rank. Each rank stores them all in a memory-mapped file."""

    def extract_features(pixels: Tensor) -> Tensor:
        levels, input_levels = network.backbone(network.normalize_images(pixels)), network.head.input_levels
        return torch.cat([levels[level].permute(0, 2, 3, 1).flatten(1) for level in input_levels], dim=1)

    def process_block(block: Block) -> tuple[Block, np.ndarray]:
        batches, block = iter_device_batches(np.asarray(block.pixels), context.device), copy(block)
        block.pixels = []
        return block, torch.cat([*map(extract_features, batches)]).half().cpu().numpy()

    def cache_split(split: Split, image_count: int) -> CachedSplit:
        blocks = []
        with tempfile.TemporaryFile() as file:
            for block, features in context.map_shards(process_block, split.iter_shard(context)):
                file.write(features.tobytes())  # with mmap, a full disk would raise SIGBUS
                blocks.append(block)
                report_count(image_count := image_count + len(block.rows), splits.image_count)
            file.flush()
            remaining = np.memmap(file, np.float16, "r").reshape(-1, count_features(network))
        for block in blocks:
            block.pixels, remaining = remaining[: len(block.rows)], remaining[len(block.rows) :]
        return CachedSplit(split.partition, blocks)

    network.eval()
    report_count(0, splits.image_count)
    return Splits(cache_split(splits.train, 0), cache_split(splits.val, splits.train.partition.image_count))
