import numpy as np
import pyarrow as pa
import pytest

from boxscore.core import spill
from boxscore.core.arrow import iter_slices
from boxscore.core.spill import SpilledTable, iter_sorted


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(spill, "BATCH_ROWS", 32)
    monkeypatch.setattr(spill, "_BLOCKS_PER_RUN", 8)
    monkeypatch.setattr(spill, "_MAX_BYTES_IN_MEMORY", 2000)


def build_table(numbers):
    keys = pa.array([f"{number:05}" for number in numbers], pa.string())
    return pa.table({"index": np.arange(len(keys)), "key": keys})


@pytest.mark.parametrize("row_count", [0, 1, 32, 33, 500])
def test_a_spilled_table_returns_its_rows_in_bounded_batches(row_count):
    table = build_table(range(row_count))
    spilled = SpilledTable(iter_slices(table, 45), table.schema)
    assert len(spilled) == row_count
    assert spilled.read_all().equals(table)
    assert spilled.read_all(["key", "index"]).equals(table.select(["key", "index"]))
    assert max(map(len, spilled.iter_batches(["key"]))) == min(row_count, 32)


@pytest.mark.parametrize("row_count", [0, 5, 32, 64, 1000])
@pytest.mark.parametrize("order", ["sorted", "reversed", "random", "repeated"])
def test_the_external_sort_keeps_every_row_and_equal_keys_in_one_batch(order, row_count):
    shuffled = np.random.default_rng(0).permutation(row_count)
    numbers = {"sorted": np.sort(shuffled), "reversed": np.sort(shuffled)[::-1], "repeated": shuffled % 7}
    table = build_table(numbers.get(order, shuffled))
    batches = [*iter_sorted(iter_slices(table, 45), "key")]
    rows = pa.concat_tables([table.slice(0, 0), *batches])
    assert rows["key"].equals(table["key"].sort())
    assert rows.sort_by("index").equals(table)
    assert sum(len(batch["key"].unique()) for batch in batches) == len(table["key"].unique())
