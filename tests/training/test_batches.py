from dataclasses import replace
from itertools import chain

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.training import build_blank_block, build_training_config, build_uniform_manifest

from boxscore.core.transforms import Resize
from boxscore.training import batches
from boxscore.training.blocks import Partition
from boxscore.training.collectives import DistributedContext
from boxscore.training.config import TrainingData
from boxscore.training.splits import CachedSplit, StreamedSplit

DATA = TrainingData(build_uniform_manifest(200, (64, 64), 8))
CONFIG = replace(build_training_config(DATA, batch_size=16), resize=Resize(2, 2))


def build_numbered_split(image_count):
    """Build a cached split in which each image's pixels are its index."""
    partition = Partition.from_rows(DATA.train[:image_count], CONFIG.resize)
    blocks = [build_blank_block(rows, CONFIG.resize, DATA.classes) for rows in partition.blocks]
    indices = iter(range(image_count))
    for block in blocks:
        block.pixels = np.stack([pixels + next(indices) for pixels in block.pixels])
    return CachedSplit(partition, blocks)


def list_step_indices(split, steps, rank=0, world_size=1):
    context = DistributedContext(torch.device("cpu"), rank, world_size)
    samples_by_step = batches.iter_step_samples(split, CONFIG, context, steps)
    return [[pixels.item(0) for pixels, _ in samples] for samples in samples_by_step]


@given(st.integers(1, 180), st.integers(1, 8))
def test_workers_cover_a_cached_pass_with_full_batches(image_count, world_size):
    split, steps = build_numbered_split(image_count), range(-(-image_count // 16))
    shards = [list_step_indices(split, steps, rank, world_size) for rank in range(world_size)]
    assert [sum(map(len, step)) for step in zip(*shards, strict=True)] == [16] * len(steps)
    assert {*chain(*chain(*shards))} == set(range(image_count))
    assert np.ptp([sum(map(len, shard)) for shard in shards]) <= world_size


def test_each_cached_pass_has_its_own_order_from_any_first_step():
    split = build_numbered_split(64)
    indices = list_step_indices(split, range(8))
    assert indices[:4] != indices[4:]
    assert list_step_indices(split, range(3, 8)) == indices[3:]


@pytest.mark.parametrize("shard_block_count", [3, 5, 7])
def test_a_streamed_pass_has_a_fixed_step_count_and_a_bounded_buffer(shard_block_count, monkeypatch):
    def read_pass():
        read_counts.append(0)
        for block in cached.blocks[:shard_block_count]:
            read_counts[-1] += 1
            yield block

    monkeypatch.setattr(batches, "_SHUFFLE_BUFFER_SAMPLES", 20)
    cached, read_counts = build_numbered_split(160), []
    split = StreamedSplit(cached.partition, read_pass, None, iter)
    indices = list_step_indices(split, range(21), world_size=2)
    assert [*map(len, indices)] == [8] * 21
    assert len(read_counts) == 3 and read_counts[2] == 2  # 8 samples and the buffer's 20
    assert len({*chain(*indices[:10])}) == min(16 * shard_block_count, 80)
    assert indices[:10] != indices[10:20]


@given(st.sampled_from(["stretch", "letterbox"]), st.integers(20, 900), st.integers(20, 900))
def test_the_resize_is_invertible(fit, width, height):
    resize, sizes = Resize(224, 160, fit), np.array([[width, height]])
    boxes = np.array([[[0, 0, width, height], [3, 5, 11, 17]]], float)
    input_boxes = resize.map_boxes_to_input(boxes, sizes)
    np.testing.assert_allclose(input_boxes[:, 0], resize.compute_content_boxes(sizes))
    np.testing.assert_allclose(resize.map_boxes_to_image(input_boxes, sizes), boxes, atol=1e-9)
