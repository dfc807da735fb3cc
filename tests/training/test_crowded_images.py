"""One image with thousands of boxes must not multiply the memory of planning or of other batches."""

import pyarrow as pa
import torch
from support.training import SINGLE_PROCESS, build_blank_block, build_training_config, build_uniform_manifest

from boxscore.models.dense import assignment
from boxscore.models.geometry import Targets
from boxscore.training.batches import iter_batches
from boxscore.training.blocks import Partition
from boxscore.training.config import TrainingData
from boxscore.training.splits import CachedSplit


def build_crowded_manifest(box_count):
    manifest = build_uniform_manifest(61, (64, 64), 8)
    rows = manifest.to_pylist()
    rows[1]["objects"] *= box_count
    return pa.Table.from_pylist(rows, manifest.schema)


def test_planning_memory_is_linear_in_the_box_count():
    manifest, default_pool = build_crowded_manifest(2000), pa.default_memory_pool()
    pa.set_memory_pool(pool := pa.proxy_memory_pool(default_pool))
    try:
        TrainingData(manifest)
    finally:
        pa.set_memory_pool(default_pool)
    assert manifest.nbytes < pool.max_memory() < 20 * manifest.nbytes


def test_only_the_batch_with_the_crowded_image_is_padded_for_it():
    data = TrainingData(build_crowded_manifest(2000))
    config = build_training_config(data, size=64)
    block = build_blank_block(data.train, config.resize, data.classes)
    split = CachedSplit(Partition.from_rows(data.train, config.resize), [block])
    batches = [targets for _, targets in iter_batches(split, config, SINGLE_PROCESS, range(4))]
    assert {targets.labels.shape[1] for targets in batches} == {128, 2048}
    assert max(targets.valid_mask.sum(1).max() for targets in batches) == 2000


def test_assignment_in_chunks_equals_assignment_at_once(monkeypatch):
    torch.manual_seed(0)
    corners = torch.rand(2, 150, 2) * 200
    boxes = torch.cat([corners, corners + torch.rand(2, 150, 2) * 50], 2).repeat(1, 2, 1)  # with ties
    targets = Targets(boxes, torch.randint(-1, 3, (2, 300)), torch.rand(2, 300) < 0.2)
    actual = assignment.assign_targets(targets, 32, 32, 8)
    monkeypatch.setattr(assignment, "_OBJECTS_PER_CHUNK", 300)
    torch.testing.assert_close(actual, assignment.assign_targets(targets, 32, 32, 8), rtol=0, atol=0)
