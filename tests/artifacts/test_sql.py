"""Queries on a bucket, which use ranged reads."""

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from boxscore.artifacts import sql
from boxscore.storage import Directory

ROW_COUNT, ROW_GROUP_COUNT = 200_000, 8
KEY = "summary/000000.parquet"


def encode_table(seed):
    """Return a table with 8 incompressible columns and the sorted column `index`, and its file."""
    values = np.random.default_rng(seed).integers(1 << 62, size=(8, ROW_COUNT))
    table = pa.table({"index": np.arange(ROW_COUNT)} | dict(zip("abcdefgh", values, strict=True)))
    pq.write_table(table, sink := pa.BufferOutputStream(), ROW_COUNT // ROW_GROUP_COUNT, use_dictionary=False)
    return table, sink.getvalue().to_pybytes()


@pytest.fixture(scope="module")
def stored(s3):
    table, data = encode_table(0)
    s3.client.pipe_file(f"{s3.bucket}/[ranges]/{KEY}", data)
    return f"s3://{s3.bucket}/[ranges]", table, len(data)


@pytest.mark.parametrize(
    ("query", "max_fraction"),
    [
        ("SELECT count(*) FROM summary", 0.01),
        ("SELECT bit_xor(c) FROM summary", 1.2 / 8),
        ("SELECT bit_xor(c), bit_xor(f) FROM summary WHERE index BETWEEN 60000 AND 60100", 3.2 / 64),
        ("SELECT bit_xor(COLUMNS('^[a-h]$')) FROM summary", 1.1),
    ],
)
def test_a_query_fetches_only_its_columns_and_row_groups(proxy, stored, query, max_fraction):
    url, table, size = stored
    result = sql.run_query(Directory(url), query)
    assert result.equals(duckdb.from_arrow(table).query("summary", query).to_arrow_table())
    assert proxy.reply_bytes < max_fraction * size
    assert len(proxy.requests) < 3 * ROW_GROUP_COUNT


def test_a_failed_range_is_retried(proxy, stored):
    url, table, _ = stored
    with sql.connect_sandboxed(Directory(url)) as database:
        remaining_faults = proxy.inject_faults("truncate reply", "SlowDown", "reset")
        assert database.sql("SELECT a FROM summary").to_arrow_table()["a"].equals(table["a"])
        with pytest.raises(duckdb.PermissionException):
            database.sql(f"FROM read_text('{__file__}')")
    assert not remaining_faults


def test_an_outage_during_a_check_is_a_storage_error_and_not_an_invalid_query(stored, monkeypatch):
    def raise_timeout(*arguments, **options):
        raise TimeoutError("no reply")

    with (
        pytest.raises(TimeoutError, match="no reply"),
        sql.connect_sandboxed(Directory(stored[0])) as database,
    ):
        monkeypatch.setattr(Directory, "read_range", raise_timeout)
        with pytest.raises((duckdb.Error, OSError)):
            database.sql("SELECT bit_xor(a) FROM summary").fetchall()


def test_a_file_that_is_rewritten_during_every_attempt_gives_the_rows_of_one_version(bucket, monkeypatch):
    directory, execute = Directory(bucket), sql._execute_query
    versions = [encode_table(seed) for seed in range(3)]
    remaining = [data for _, data in versions]
    directory.write(KEY, remaining.pop(0))

    def rewrite_then_execute(connection, query):
        directory.write(KEY, remaining.pop(0))
        return execute(connection, query)

    monkeypatch.setattr(sql, "_execute_query", rewrite_then_execute)
    assert sql.run_query(directory, "SELECT a, h FROM summary").equals(versions[1][0].select(["a", "h"]))
