import tempfile

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from boxscore.artifacts import keyed_table
from boxscore.artifacts.keyed_table import KeyedTable
from boxscore.artifacts.lease import acquire_lease
from boxscore.artifacts.schemas import create_versioned_schema
from boxscore.artifacts.table_index import TableIndex
from boxscore.artifacts.tables import read_table
from boxscore.errors import OutputBusyError
from boxscore.storage import ConflictError, Directory

SCHEMA = create_versioned_schema(image=pa.string(), value=pa.int64())
KEYS = st.sets(st.sampled_from("abcdefghijkl"), min_size=1, max_size=5).map(sorted)


@pytest.fixture(scope="module", autouse=True)
def small_files():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(keyed_table, "ROWS_PER_FILE", 3)
        yield


def open_index(directory, columns=(), lease=None):
    return TableIndex(KeyedTable(directory, "t", SCHEMA, lease), columns)


def build_rows(images, value):
    return pa.table([list(images), [value] * len(images)], schema=SCHEMA)


def read_stored_rows(directory):
    table = read_table(directory, "t") or SCHEMA.empty_table()
    return sorted(zip(table["image"].to_pylist(), table["value"].to_pylist(), strict=True))


@given(st.lists(st.tuples(st.integers(0, 2), KEYS, KEYS), max_size=12))
def test_writers_with_stale_views_never_double_or_lose_a_row(steps):
    with tempfile.TemporaryDirectory() as path:
        directory, expected = Directory(path), {}
        writers = [open_index(directory) for _ in range(3)]
        for value, (writer, images, dropped) in enumerate(steps):
            replacing = pa.chunked_array([images + dropped])
            try:
                writers[writer].upsert_rows(build_rows(images, value), replacing)
            except ConflictError:
                assert len(dict(read_stored_rows(directory))) == len(read_stored_rows(directory))
            if value % 2:  # the next run, which opens the table afresh, finishes the job
                writers[writer] = open_index(directory)
                writers[writer].upsert_rows(build_rows(images, value), replacing)
            actual = dict(read_stored_rows(directory))
            assert len(actual) == len(read_stored_rows(directory))
            untouched = expected.keys() - {*images, *dropped}
            assert {key: actual[key] for key in untouched} == {key: expected[key] for key in untouched}
            if value % 2:
                assert actual.keys() == untouched | set(images)
                assert {actual[image] for image in images} == {value}
            expected = actual


def test_a_replaced_row_stays_in_its_file_and_other_files_are_not_written(storage_url):
    directory = Directory(storage_url)
    open_index(directory).upsert_rows(build_rows("abcdefg", 1))
    before = directory.list_files("t")["version"].to_pylist()
    open_index(directory).upsert_rows(build_rows("eh", 2))
    table = open_index(directory, ["value"]).rows_at_open.sort_by("image")
    assert table["file"].to_pylist() == [0, 0, 0, 1, 1, 1, 2, 2]
    assert table["value"].to_pylist() == [1, 1, 1, 1, 2, 1, 1, 2]
    assert directory.list_files("t")["version"][0].as_py() == before[0]


def test_a_stale_writer_cannot_revert_a_row(storage_url):
    directory = Directory(storage_url)
    lease = acquire_lease(directory)
    late = open_index(directory, lease=lease.token)
    late.upsert_rows(build_rows("abc", 1))
    lease.release()
    open_index(directory).upsert_rows(build_rows("ad", 2))
    for image, error_type in {"a": OutputBusyError, "d": ConflictError}.items():
        with pytest.raises(error_type):
            late.upsert_rows(build_rows(image, 1))
    assert read_stored_rows(directory) == [("a", 2), ("b", 1), ("c", 1), ("d", 2)]
