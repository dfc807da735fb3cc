"""Seeded fault injection into `boxscore score`, compared with a fault-free execution."""

import random
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil
import pytest

import boxscore
from boxscore.artifacts.tables import read_table
from boxscore.core.transforms import Resize
from boxscore.storage import Directory
from support.blocks import (
    build_model_card,
    build_voc_xml,
    encode_test_image,
    generate_box,
    write_images,
    write_run,
)
from support.scores import run_workers_in_threads

FAULTS = (
    *("kill_driver", "kill_worker", "start_two", "freeze_driver"),
    *("freeze_workers", "freeze_driver_and_workers", "run_without_fault"),
)
_IMAGE_COUNT = 150
_LEASE_SECONDS = 2
# The real command, with its intervals and sizes scaled down so that a short run passes through every state.
_COMMAND = f"""
from boxscore import cli
from boxscore.artifacts import keyed_table, lease
from boxscore.runtime import local_pool
from boxscore.scoring import placement, scoring_pass
lease.EXPIRY_SECONDS, keyed_table.ROWS_PER_FILE = {_LEASE_SECONDS}, 40
local_pool.SECONDS_BETWEEN_WRITES, local_pool._MAX_WRITE_TIME_FRACTION = 0, 1
placement.MAX_BATCH_IMAGES, scoring_pass.MAX_ROWS_PER_WRITE = 6, 12
cli.main()
"""


@dataclass
class FaultScenario:
    location: str
    seed: int

    def __post_init__(self):
        self.rng = random.Random(self.seed)
        self.run = write_run(
            f"{self.location}/run", build_model_card("a"), build_model_card("b", preprocessing=Resize(64, 48))
        )
        self.data = write_images(f"{self.location}/data", range(_IMAGE_COUNT))
        for index in range(0, _IMAGE_COUNT, 3):
            self.data.write(f"{index}.xml", build_voc_xml(generate_box(index)))
        self.out = Directory(f"{self.location}/scores")
        self.exit_codes = []

    def inject_faults(self, faults):
        """Inject `faults` and rerun. Return the resulting tables, and those of a fault-free output."""
        for name in faults:
            getattr(self, name)()
            self._modify_random_files()
        clean = Directory(f"{self.location}/clean")
        for output_directory in (self.out, clean):
            self._score_in_process(output_directory)
            assert output_directory.has_key("_SUCCESS")
        return read_contents(self.out), read_contents(clean)

    def kill_driver(self):
        driver = self._start_and_wait_for_writes()
        driver.kill()
        self._assert_exit_code(driver, 0, -signal.SIGKILL)

    def kill_worker(self):
        driver = self._start_and_wait_for_writes()
        if workers := _list_workers(driver):
            _send_signal([self.rng.choice(workers)], signal.SIGKILL)
        self._assert_exit_code(driver, 0)

    def freeze_workers(self):
        """Suspend the workers between or during their writes, for longer than the lease lasts."""
        driver = self._start_and_wait_for_writes()
        with _suspend_processes(_list_workers(driver)):
            time.sleep(_LEASE_SECONDS * 1.5)
        self._assert_exit_code(driver, 0)

    def start_two(self):
        first = self._start_command(self.out)
        time.sleep(self.rng.uniform(0, 0.5))
        second = self._start_command(self.out)
        assert 0 in (self._assert_exit_code(first, 0, 4), self._assert_exit_code(second, 0, 4))

    def freeze_driver(self):
        """Suspend the driver. On S3 it loses its lease, and resumes with outdated rows."""
        frozen = self._start_and_wait_for_writes()
        self._rerun_while_suspended(frozen, [frozen])

    def freeze_driver_and_workers(self):
        """Suspend a whole execution. On S3 its workers resume their writes after another has finished."""
        frozen = self._start_and_wait_for_writes()
        self._rerun_while_suspended(frozen, [*_list_workers(frozen), frozen])

    def run_without_fault(self):
        self._assert_exit_code(self._start_command(self.out), 0)

    def _rerun_while_suspended(self, driver, processes):
        with _suspend_processes(processes):
            self._modify_random_files()
            self._assert_exit_code(self._start_command(self.out), 0, 4)
        self._assert_exit_code(driver, 0, 4)

    def _modify_random_files(self):
        rng = self.rng
        for index in rng.sample(range(_IMAGE_COUNT + 20), 40):
            self.data.write(f"{index}.png", encode_test_image(generate_box(rng.random())))
        for index in rng.sample(range(_IMAGE_COUNT), 8):
            self.data.write(f"{index}.xml", build_voc_xml(generate_box(rng.random())))
        self.data.write(f"{rng.randrange(_IMAGE_COUNT)}.png", b"corrupt")

    def _score_in_process(self, output_directory):
        """Run the command without a fault, and without the start-up time of a driver or of workers."""
        with pytest.MonkeyPatch.context() as patch:
            run_workers_in_threads(patch)
            options = {"models": "all", "max_error_rate": 1}
            boxscore.score(self.data.url, run=self.run.url, out=output_directory.url, **options)

    def _start_command(self, output_directory):
        arguments = [self.data.url, "--run", self.run.url, "--out", output_directory.url, "--models", "all"]
        command = [sys.executable, "-c", _COMMAND, "score", *arguments, "--max-error-rate", "1"]
        return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)

    def _start_and_wait_for_writes(self):
        """Start the command, and return its process after a random number of prediction writes."""
        previous_listing = set(self.out.iter_files("predictions"))
        driver, remaining_writes = self._start_command(self.out), self.rng.randint(1, 6)
        while remaining_writes and driver.poll() is None:
            time.sleep(0.02)
            listing = set(self.out.iter_files("predictions"))
            previous_listing, remaining_writes = listing, remaining_writes - (listing != previous_listing)
        time.sleep(self.rng.uniform(0, 0.02))
        return driver

    def _assert_exit_code(self, process, *exit_codes):
        messages = process.communicate()[1]  # ends only when the workers, which share the pipe, have gone too
        assert process.returncode in exit_codes, messages
        self.exit_codes.append(process.returncode)
        rows = read_table(self.out, "predictions", ["model", "image"])
        assert rows is None or len(rows.group_by(["model", "image"]).aggregate([])) == len(rows)
        return process.returncode


def _list_workers(driver):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(driver.pid).children()
    return []


def _send_signal(processes, signal_number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)


@contextmanager
def _suspend_processes(processes):
    _send_signal(processes, signal.SIGSTOP)
    try:
        yield
    finally:
        _send_signal(processes, signal.SIGCONT)


def read_contents(output_directory):
    """Return the tables of `output_directory`, sorted and without timestamps."""
    predictions = read_table(output_directory, "predictions").drop_columns(["scored_at", "execution_id"])
    return {
        "predictions": predictions.sort_by([("model", "ascending"), ("image", "ascending")]).to_pylist(),
        "manifest": read_table(output_directory, "manifest").sort_by("image").to_pylist(),
        "problems": sorted(read_table(output_directory, "problems").to_pylist(), key=str),
    }
