"""Crashed workers, and images that become unreadable during training."""

from pathlib import Path

import pytest
from support.training import SINGLE_PROCESS, build_job, build_training_config, create_synthetic_dataset

from boxscore.artifacts.schemas import Problem
from boxscore.errors import BoxscoreError
from boxscore.storage import Directory
from boxscore.training.job import CrashCounter
from boxscore.training.local import prepare_inputs
from boxscore.training.splits import open_splits


@pytest.fixture
def dataset(tmp_path):
    return create_synthetic_dataset(tmp_path / "data", 30)


def open_train_split(dataset, output_directory, events, **fields):
    root, data = dataset
    job = build_job(build_training_config(data, size=64), root, output_directory, **fields)
    return open_splits(job, *prepare_inputs(job, [data.train, data.val], events.append), events.append).train


def list_pass_images(split):
    return sorted(
        key for block in split.iter_shard(SINGLE_PROCESS) for key in block.rows["image"].to_pylist()
    )


def test_crashes_fail_a_model_only_without_a_new_checkpoint(dataset, tmp_path):
    job = build_job(build_training_config(dataset[1]), dataset[0], tmp_path / "run")
    counter = CrashCounter(job)
    for size in range(1, 4):
        job.output_directory.write(job.checkpoint.key, bytes(size))
        for _ in range(3):
            assert counter.record_crash("killed").text.endswith("its workers crashed: killed")
    with pytest.raises(BoxscoreError, match="its workers crashed 4 consecutive times: killed"):
        counter.record_crash("killed")


@pytest.mark.parametrize("is_cached", [True, False])
def test_each_unreadable_image_costs_one_problem(dataset, tmp_path, is_cached):
    (root, data), events = dataset, []
    deleted, replaced, *readable = data.train["image"].to_pylist()
    Path(root.get_uri(deleted)).unlink()
    root.write(replaced, b"no image")
    split = open_train_split(dataset, tmp_path / "run", events, is_cached=is_cached, max_error_rate=0.1)
    assert list_pass_images(split) == list_pass_images(split) == sorted(readable)
    assert [event[:3] for event in events if isinstance(event, Problem)] == [
        (deleted, "missing_image", "skipped"),
        (replaced, "changed_image", "skipped"),
    ]
    with pytest.raises(BoxscoreError, match=r"2 of \d+ images became unreadable.*--max-error-rate=0.05"):
        list_pass_images(open_train_split(dataset, tmp_path / "run", [], max_error_rate=0.05))


def test_a_storage_outage_is_not_recorded_as_a_problem(dataset, tmp_path, monkeypatch):
    def refuse_connection(self, key):
        raise ConnectionError("connection refused")

    monkeypatch.setattr(Directory, "read", refuse_connection)
    with pytest.raises(OSError, match=r"Cannot read .*connection refused"):
        open_train_split(dataset, tmp_path / "run", events := [], max_error_rate=1)
    assert not any(isinstance(event, Problem) for event in events)
