import os
import signal

import pyarrow as pa
import pytest
from support.fault_injection import double_numbers

from boxscore.errors import InputError
from boxscore.runtime import cluster
from boxscore.runtime.executors import LocalExecutor, RayExecutor, StageConfig, run_stage, select_executor
from boxscore.runtime.worker_process import WorkerDiedError


def run_doubling_stage(numbers, seconds_per_row=1.0, **options):
    rows = pa.table({"n": list(numbers)})
    return pa.concat_tables(
        run_stage(double_numbers, rows, StageConfig(batch_rows=4, seconds_per_row=seconds_per_row, **options))
    )


@pytest.mark.parametrize(("seconds_per_row", "runs_in_process"), [(0.001, True), (1, False)])
def test_each_row_is_processed_once_and_only_long_stages_start_processes(
    seconds_per_row, runs_in_process, monkeypatch
):
    monkeypatch.setattr(cluster, "count_local_cpus", lambda: 2)
    result = run_doubling_stage(range(101), seconds_per_row)
    assert sorted(result["n"].to_pylist()) == list(range(0, 202, 2))
    assert (os.getpid() in result["pid"].to_pylist()) == runs_in_process


@pytest.mark.integration
def test_only_the_row_that_crashes_its_worker_is_marked():
    assert sorted(run_doubling_stage([1, 2, -1, 4, 5], isolated=True)["n"].to_pylist()) == [
        -signal.SIGKILL,
        2,
        4,
        8,
        10,
    ]


@pytest.mark.integration
def test_a_worker_that_crashes_on_every_input_raises():
    with pytest.raises(WorkerDiedError, match="exited repeatedly"):
        run_doubling_stage([-2], isolated=True)


def test_a_stage_error_propagates_to_the_caller():
    with pytest.raises(InputError, match="too many"):
        run_doubling_stage([1, 2, 3, 4, 1000])


def test_memory_limits_the_worker_count():
    assert len(run_doubling_stage(range(40), bytes_per_worker=1 << 60)["pid"].unique()) == 1


@pytest.mark.parametrize(
    ("ray_address", "local_only", "expected"),
    [("", False, LocalExecutor), ("auto", False, RayExecutor), ("auto", True, LocalExecutor)],
)
def test_ray_address_selects_the_executor(monkeypatch, ray_address, local_only, expected):
    monkeypatch.setenv("RAY_ADDRESS", ray_address)
    assert type(select_executor(local_only=local_only)) is expected
