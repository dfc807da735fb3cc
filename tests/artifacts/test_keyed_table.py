"""The write protocol of `KeyedTable`, whose real code runs in seeded schedules of storage requests."""

import random
import threading
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from boxscore.artifacts import file_allocator, keyed_table
from boxscore.artifacts.file_allocator import FileAllocator
from boxscore.artifacts.keyed_table import KeyedTable, iter_file_groups
from boxscore.artifacts.lease import LEASE_KEY, LeaseToken, acquire_lease
from boxscore.artifacts.schemas import create_versioned_schema
from boxscore.artifacts.tables import from_parquet, read_table
from boxscore.errors import OutputBusyError
from boxscore.storage import ConflictError, Directory

SCHEMA = create_versioned_schema(image=pa.string(), execution=pa.int64())
IMAGES = "abcdefg"


@pytest.fixture(autouse=True)
def small_files(monkeypatch):
    monkeypatch.setattr(keyed_table, "ROWS_PER_FILE", 4)
    monkeypatch.setattr(file_allocator, "_MAX_CONCURRENT_READS", 1)
    monkeypatch.setattr(keyed_table.time, "sleep", lambda seconds: None)


def assign_files(table, images):
    """Act as a driver, and return `images` with their files."""
    allocator, files = FileAllocator(table), {}
    for index in allocator.iter_index():
        files |= zip(index["image"].to_pylist(), index["file"].to_pylist(), strict=True)
    new_images = [image for image in images if image not in files]
    files |= zip(
        new_images, allocator.reserve_images(pa.chunked_array([new_images], pa.string())), strict=True
    )
    return pa.table({"image": list(images), "file": [files[image] for image in images]})


def write_rows(table, task, execution):
    """Act as a worker."""
    for file_index, images in iter_file_groups(task, "file"):
        new_rows = pa.table([images["image"], [execution] * len(images)], schema=SCHEMA)
        table.update_file(
            file_index,
            lambda rows, new_rows=new_rows: pa.concat_tables(
                [rows.filter(~pc.field("image").isin(new_rows["image"])), new_rows]
            ),
        )


class KilledError(Exception):
    """The simulated process was killed."""


class Simulation(Directory):
    """A bucket in memory. Each simulated process is a thread that runs one request when it is scheduled."""

    def __init__(self, seed):
        super().__init__("memory://simulation")
        self.rng, self.files, self.rows, self.violations = random.Random(seed), {}, {}, []
        self._processes, self._is_idle, self._current = [], threading.Semaphore(0), threading.local()

    def start_process(self, function, *arguments):
        turn = threading.Semaphore(0)

        def run_process():
            self._current.turn = turn
            turn.acquire()
            try:
                with suppress(KilledError, ConflictError, OutputBusyError):
                    function(*arguments)
            except Exception as error:
                self.violations.append(repr(error))
            self._processes.remove(turn)
            self._is_idle.release()

        self._processes.append(turn)
        threading.Thread(target=run_process, daemon=True).start()

    def run_steps(self, step_count, suspended=()):
        for _ in range(step_count):
            if not (runnable := [turn for turn in self._processes if turn not in suspended]):
                return
            self.rng.choice(runnable).release()
            self._is_idle.acquire()

    def select_processes(self):
        return [turn for turn in self._processes if self.rng.random() < 0.7]

    def run_execution(self, execution, images):
        """Take over the lease, as if it had expired. Start workers, and one again, as a retried task."""
        self.files[LEASE_KEY] = b'{"holder": "%d", "seconds": 1}' % execution, ""
        table = KeyedTable(self, "t", SCHEMA, LeaseToken(self, str(execution)))
        task = assign_files(table, images)
        for rows in (task[:2], task[2:], task[1:3]):
            self.start_process(write_rows, table, rows, execution)

    def _wait_for_turn(self):
        if turn := getattr(self._current, "turn", None):
            self._is_idle.release()
            turn.acquire()
            if self.rng.random() < 0.02:
                raise KilledError

    def list_files(self, prefix=""):
        self._wait_for_turn()
        keys = sorted(key for key in self.files if key.startswith(f"{prefix}/"))
        return pa.table(
            {"path": keys, "size": [0] * len(keys), "version": [self.files[key][1] for key in keys]}
        )

    def read(self, key):
        return self.read_with_etag(key)[0]

    def read_with_etag(self, key):
        self._wait_for_turn()
        if key not in self.files:
            raise FileNotFoundError(key)
        return self.files[key]

    def write_if_match(self, key, data, etag):
        self._wait_for_turn()
        if self.files.get(key, (None, None))[1] != etag:
            raise ConflictError(key)
        self.files[key] = data, str(hash(data))  # as in S3, equal bytes have equal ETags
        self._check_invariants(key, from_parquet(data, key).to_pydict())
        return self.files[key][1]

    def _check_invariants(self, key, columns):
        old_rows, self.rows[key] = self.rows.get(key, {}), dict(zip(*columns.values(), strict=True))
        images = [image for rows in self.rows.values() for image in rows]
        if len(images) != len(set(images)) or len(self.rows[key]) != len(columns["image"]):
            self.violations.append("duplicated")
        if any(self.rows[key].get(image, -1) < execution for image, execution in old_rows.items()):
            self.violations.append("lost or reverted")


def simulate_schedule(seed):
    """Overlap four executions whose processes are suspended and killed, and return the violations."""
    simulation = Simulation(seed)
    for execution in range(4):
        suspended = simulation.select_processes()
        simulation.start_process(simulation.run_execution, execution, simulation.rng.sample(IMAGES, 4))
        simulation._processes[-1].release()  # leases are taken in the order of `execution`
        simulation._is_idle.acquire()
        simulation.run_steps(simulation.rng.randrange(30), suspended)
    simulation.files[LEASE_KEY] = b'{"holder": "last", "seconds": 1}', ""
    table = KeyedTable(simulation, "t", SCHEMA, LeaseToken(simulation, "last"))
    simulation.run_steps(simulation.rng.randrange(5))
    task = assign_files(table, IMAGES)
    simulation.run_steps(simulation.rng.randrange(5))
    write_rows(table, task, 9)
    simulation.run_steps(10_000)
    if read_table(simulation, "t").sort_by("image").to_pydict() != {"image": [*IMAGES], "execution": [9] * 7}:
        simulation.violations.append("incomplete")
    return simulation.violations


def test_no_schedule_duplicates_loses_or_reverts_a_row():
    assert {seed: violations for seed in range(40) if (violations := simulate_schedule(seed))} == {}


def test_the_simulation_detects_a_missing_lease_check(monkeypatch):
    monkeypatch.setattr(LeaseToken, "confirm_ownership", lambda token: None)
    assert any("lost or reverted" in simulate_schedule(seed) for seed in range(40))


def test_a_driver_cannot_reserve_after_another_has(storage_url):
    table = KeyedTable(Directory(storage_url), "t", SCHEMA)
    for images in ("a", "bc", "d"):  # a new file, an open file, and a file after a frozen one
        stale = FileAllocator(table)
        list(stale.iter_index())
        assign_files(table, images)
        with pytest.raises(ConflictError):
            stale.reserve_images(pa.chunked_array([list(images)]))


def test_small_executions_share_a_file(tmp_path):
    table = KeyedTable(Directory(tmp_path), "t", SCHEMA)
    for image in "abcd":
        write_rows(table, assign_files(table, image), 1)
    assert [table.read_rows(index)["image"].to_pylist() for index in table.list_file_indices()] == [
        ["a", "b", "c"],
        ["d"],
    ]


def test_a_worker_cannot_write_an_unreserved_image_or_after_the_lease(storage_url):
    directory = Directory(storage_url)
    lease = acquire_lease(directory)
    table = KeyedTable(directory, "t", SCHEMA, lease.token)
    task = assign_files(table, "a")
    with pytest.raises(ConflictError):
        write_rows(table, pa.table({"image": ["b"], "file": [0]}), 1)
    lease.release()
    with pytest.raises(OutputBusyError):
        write_rows(table, task, 1)
    assert not read_table(directory, "t")


def test_the_index_of_a_bucket_downloads_only_its_columns(bucket, monkeypatch):
    schema = SCHEMA.append(pa.field("payload", pa.binary()))
    table = KeyedTable(Directory(bucket), "t", schema, requires_reservation=False)
    table.update_file(0, lambda _: pa.table([["a"], [1], [random.randbytes(1 << 20)]], schema=schema))
    read_range, byte_counts = Directory.read_range, []

    def record_read(*arguments, **options):
        data = read_range(*arguments, **options)
        byte_counts.append(len(data))
        return data

    monkeypatch.setattr(Directory, "read_range", record_read)
    [index] = FileAllocator(table).iter_index(["execution"])
    assert index.to_pylist() == [{"image": "a", "execution": 1, "file": 0, "has_row": True}]
    assert 0 < sum(byte_counts) < 100_000
