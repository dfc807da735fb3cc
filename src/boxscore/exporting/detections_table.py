"""The flat table of each image's current detections, with one Parquet file per date.

A file's footer has a fingerprint of its rows. An export computes the fingerprint that each date should have,
and atomically replaces the files that differ. There is no other state, so a rerun repairs any interruption.
"""

import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import date
from itertools import chain, groupby, pairwise
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from boxscore.artifacts.lease import Lease
from boxscore.artifacts.ownership import remove_own_files
from boxscore.artifacts.schemas import FORMAT_VERSION, VERSION_KEY
from boxscore.artifacts.slices import build_slice_expressions
from boxscore.artifacts.tables import is_table_file, open_parquet
from boxscore.artifacts.views import build_view_query
from boxscore.core.images import compute_content_hash
from boxscore.errors import InputError
from boxscore.storage import Directory
from boxscore.storage.parquet_snapshot import ParquetSnapshot

TABLE_DIRECTORY, PARTITION_COLUMN = "detections", "date"
_FILE_KEY = re.compile(rf"{TABLE_DIRECTORY}/{PARTITION_COLUMN}=\d{{4}}-\d\d-\d\d/000000\.parquet")
_FINGERPRINT_KEY, _SOURCE_KEY = b"boxscore.fingerprint", b"boxscore.exported_from"
_ROW_HASH = "_row hash"  # no slice can have this name
_ROWS_PER_GROUP = 1 << 16


@dataclass(frozen=True)
class TableUpdate:
    written_keys: list[str]
    removed_count: int
    unchanged_count: int
    row_count: int


def update_detections_table(
    database: duckdb.DuckDBPyConnection,
    slices: Mapping[str, str],
    results: Directory,
    output_directory: Directory,
    lease: Lease,
) -> TableUpdate:
    """Make the table in `output_directory` equal to the detections of the view `selected`."""
    stored = _read_fingerprints(output_directory, results)
    columns = _create_row_view(database, slices)
    totals = database.sql(
        f'SELECT {PARTITION_COLUMN}, count(*), sum("{_ROW_HASH}") FROM exported GROUP BY ALL'
    ).fetchall()
    changed_dates = [
        day
        for day, row_count, hash_sum in totals
        if stored.get(_get_file_key(day)) != _format_fingerprint(columns, row_count, hash_sum)
    ]
    unchanged_keys = {_get_file_key(day) for day, *_ in totals} - {*map(_get_file_key, changed_dates)}
    written_keys = []
    with tempfile.TemporaryDirectory(prefix="boxscore-") as temporary_directory:
        path = Path(temporary_directory, "partition.parquet")
        for day, parts in groupby(_iter_date_runs(database, changed_dates), key=lambda part: part[0]):
            _write_partition(path, (rows for _, rows in parts), columns, results)
            lease.confirm_ownership()
            output_directory.upload_file(key := _get_file_key(day), path)
            written_keys.append(key)
    removed_keys = sorted(stored.keys() - unchanged_keys - {*written_keys})
    remove_own_files(output_directory, removed_keys, lambda *_: True)  # their footers were checked above
    return TableUpdate(written_keys, len(removed_keys), len(unchanged_keys), sum(row[1] for row in totals))


def read_table_schema(output_directory: Directory) -> pa.Schema | None:
    """Return the columns in the files of the table, or None if `output_directory` has no such file."""
    files = (file for _, file in _iter_files(output_directory) if _FINGERPRINT_KEY in _get_metadata(file))
    return next((file.schema_arrow for file in files), None)


def _get_file_key(day: date) -> str:
    return f"{TABLE_DIRECTORY}/{PARTITION_COLUMN}={day.isoformat()}/000000.parquet"


def _create_row_view(database: duckdb.DuckDBPyConnection, slices: Mapping[str, str]) -> list[str]:
    """Create the view `exported`, and return those of its columns that the files store."""
    slices = {f"{name}_slice" if name == PARTITION_COLUMN else name: value for name, value in slices.items()}
    detections = build_view_query("detections", "duckdb", {"predictions": "selected"})
    rows = f"SELECT {', '.join(['*', *build_slice_expressions(slices).values()])} FROM ({detections})"
    # The outer hash mixes the bits, so that the sum also changes if two rows exchange a value.
    database.execute(
        f"""CREATE VIEW exported AS
            SELECT *, make_timestamp(epoch_us(coalesce(captured_at, scored_at)))::date AS {PARTITION_COLUMN},
                   hash(hash("row values")) AS "{_ROW_HASH}"
            FROM ({rows}) AS "row values\""""
    )
    return database.sql("FROM exported").columns[:-2]


def _format_fingerprint(columns: list[str], row_count: int, hash_sum: int) -> bytes:
    return compute_content_hash(f"{columns} {row_count} {hash_sum % (1 << 64)}".encode()).encode()


def _iter_date_runs(
    database: duckdb.DuckDBPyConnection, dates: list[date]
) -> Iterator[tuple[date, pa.Table]]:
    """Yield the rows of `dates` in order, as tables that each have a single date."""
    if not dates:
        return
    literals = ", ".join(f"DATE '{day}'" for day in dates)
    rows = database.sql(
        f"""FROM exported WHERE {PARTITION_COLUMN} IN ({literals})
            ORDER BY {PARTITION_COLUMN}, image, score DESC"""
    )
    for batch in rows.to_arrow_reader(_ROWS_PER_GROUP):
        days = batch[PARTITION_COLUMN]
        starts = np.unique(days.cast(pa.int32()).to_numpy(), return_index=True)[1].tolist()
        for start, end in pairwise([*starts, len(batch)]):
            yield days[start].as_py(), pa.table(batch.slice(start, end - start))


def _write_partition(path: Path, parts: Iterable[pa.Table], columns: list[str], results: Directory) -> None:
    """Write `parts` with their own fingerprint, because `results` may have changed since the comparison."""
    parts = iter(parts)
    first, row_count, hash_sum = next(parts), 0, 0
    schema = first.select(columns).schema.with_metadata({VERSION_KEY: str(FORMAT_VERSION)})
    text_columns = [field.name for field in schema if pa.types.is_string(field.type)]
    with pq.ParquetWriter(path, schema, compression="zstd", use_dictionary=text_columns) as writer:
        for rows in chain([first], parts):
            writer.write_table(rows.select(columns))
            row_count, hash_sum = row_count + len(rows), hash_sum + int(rows[_ROW_HASH].to_numpy().sum())
        fingerprint = _format_fingerprint(columns, row_count, hash_sum)
        writer.add_key_value_metadata({_FINGERPRINT_KEY: fingerprint, _SOURCE_KEY: results.url})


def _read_fingerprints(output_directory: Directory, results: Directory) -> dict[str, bytes]:
    """Return each file's fingerprint. Raise `InputError` for one that was not exported from `results`."""
    fingerprints = {}
    for key, file in _iter_files(output_directory):
        metadata = _get_metadata(file)
        if not (_FILE_KEY.fullmatch(key) and _FINGERPRINT_KEY in metadata):
            raise InputError(
                f"{output_directory.get_uri(key)} is not a partition that boxscore wrote, but would be read "
                "as rows of the table. Move it, or specify a different output directory."
            )
        if (source := metadata[_SOURCE_KEY].decode()) != results.url:
            raise InputError(
                f"{output_directory} has the detections of {source}, not of {results}. Choose another --out, "
                f"or delete {output_directory.get_uri(TABLE_DIRECTORY)} to replace them."
            )
        fingerprints[key] = metadata[_FINGERPRINT_KEY]
    return fingerprints


def _iter_files(directory: Directory) -> Iterator[tuple[str, pq.ParquetFile]]:
    """Yield each Parquet file of the table with its key. From a bucket, fetch only the footers."""
    files = [
        file for file in directory.list_files(TABLE_DIRECTORY).to_pylist() if is_table_file(file["path"])
    ]
    snapshot = None if directory.is_local else ParquetSnapshot(directory, files)
    for key in (file["path"] for file in files):
        source = None if snapshot is None else pa.PythonFile(snapshot.open(snapshot.get_path(key)), "r")
        with open_parquet(directory, key, source) as file:
            yield key, file


def _get_metadata(file: pq.ParquetFile) -> dict[bytes, bytes]:
    return file.metadata.metadata or {}
