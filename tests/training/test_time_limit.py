"""Estimates of training time, and `--time-limit`, with a simulated clock."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support.training import (
    SINGLE_PROCESS,
    build_blank_block,
    build_job,
    build_training_config,
    build_uniform_manifest,
)

from boxscore.errors import InputError
from boxscore.runtime.placement import Placement
from boxscore.settings.train import TrainSettings
from boxscore.storage import Directory
from boxscore.training import estimates, loop
from boxscore.training.blocks import Partition
from boxscore.training.config import TrainingData
from boxscore.training.estimates import TimeEstimate, assign_deadlines, describe_estimates, estimate_time
from boxscore.training.schedule import compute_lr_factor
from boxscore.training.splits import CachedSplit, Splits
from boxscore.training.step import TrainingStep

DATA = TrainingData(build_uniform_manifest(20, (64, 64), 20))
CONFIG = build_training_config(DATA, size=64, epochs=10, epoch_steps=100, batch_size=2, first_scale=1)


@pytest.fixture
def clock(monkeypatch):
    """A clock that only gradient steps advance, by one second each. `fractions` records their progress."""

    def take_step(self, images, targets, progress_fraction):
        clock.now += 1
        clock.fractions.append(progress_fraction)
        return torch.zeros(())

    clock = SimpleNamespace(now=1000.0, fractions=[])
    clock.time = clock.perf_counter = lambda: clock.now
    monkeypatch.setattr(TrainingStep, "__call__", take_step)
    for module in (loop, estimates):
        monkeypatch.setattr(module, "time", clock)
    return clock


def fit_until(deadline, state, config=CONFIG):
    splits = [
        CachedSplit(
            Partition.from_rows(rows, config.resize), [build_blank_block(rows, config.resize, ["thing"])]
        )
        for rows in (DATA.train, DATA.val)
    ]
    loop.fit_model(state, config, Splits(*splits), SINGLE_PROCESS, loop.Observer(), deadline)


@pytest.mark.parametrize("start_fraction", [0, 0.5])
def test_the_learning_rate_decays_to_zero_at_the_deadline(clock, start_fraction):
    state = loop.initialize_state(CONFIG, None, SINGLE_PROCESS.device)
    state.schedule_fraction = start_fraction
    fit_until(1150, state)
    assert clock.now == 1150 and len(state.history) == 2
    assert clock.fractions == sorted(clock.fractions) and clock.fractions[0] >= start_fraction
    assert 0 < compute_lr_factor(CONFIG, clock.fractions[-1]) < 0.01


def test_a_distant_deadline_does_not_change_the_schedule(clock):
    config = replace(CONFIG, epochs=1)
    fit_until(1200, loop.initialize_state(config, None, SINGLE_PROCESS.device), config)
    assert clock.fractions == pytest.approx([(step + 0.5) / 100 for step in range(100)])


@pytest.mark.usefixtures("clock")
@pytest.mark.parametrize("worker_count", [1, 2])
def test_the_estimate_is_the_step_time_times_the_step_count(tmp_path, worker_count):
    job, placement = build_job(CONFIG, Directory(tmp_path), tmp_path), Placement(1, worker_count, 1, False)
    assert estimate_time(job, placement, 20, 2) == (1000, 0)


def test_models_share_the_remaining_time_in_proportion_to_their_estimates(clock, tmp_path):
    jobs = [build_job(CONFIG, Directory(tmp_path), tmp_path, time_limit=600)] * 3
    durations = [TimeEstimate(seconds, 10) for seconds in (1000, 2000, 3000)]
    scheduled = assign_deadlines(jobs, durations, concurrent_count=1)
    first = next(scheduled)
    assert (first.deadline, first.config.epochs) == (1090, 2)
    clock.now += 200  # its export takes another 100 s
    jobs[1].output_directory.write(jobs[1].checkpoint.key, b"state")
    resumed = next(scheduled)
    assert (resumed.deadline, resumed.config.epochs) == (1200 + 160 - 10, 10)
    assert describe_estimates(durations, 600, 1) == [
        "The schedules are shortened from about 1.7 h to 10 min."
    ]


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), ("20m", 1200), ("1h30m", 5400), ("0.5h", 1800)])
def test_a_duration_is_parsed(text, seconds):
    assert TrainSettings(time_limit=text).time_limit_seconds == seconds


@pytest.mark.parametrize("text", ["20", "0m", "-5m", "20 minutes"])
def test_an_invalid_duration_is_rejected(text):
    with pytest.raises(InputError, match="such as 90s, 20m or 1h30m"):
        TrainSettings.from_values({"time_limit": text}, origin="train")
