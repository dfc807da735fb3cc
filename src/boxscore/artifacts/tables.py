"""Read and write the Parquet files of the stored tables."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from boxscore.artifacts.ownership import remove_own_files, require_replaceable
from boxscore.artifacts.schemas import FORMAT_VERSION, PREDICTIONS, RUNS, VERSION_KEY, Row
from boxscore.errors import InputError
from boxscore.storage import WORK_DIRECTORY, ArchivedError, Directory

_DICTIONARY_COLUMNS = [
    *("model", "model_id", "split", "status", "engine", "precision", "execution_id"),
    *("detections.list.element.label", "detections.list.element.outcome"),
    *("class_thresholds.key_value.key", "class_thresholds.key_value.value"),
]
_EXTENDED_SCHEMAS = {"predictions": PREDICTIONS, "runs": RUNS}
"""The tables whose files of format version 1 lack columns."""

_PARQUET_MAGIC = b"PAR1"
_TABLE_FILE_KEY = re.compile(
    rf"(predictions/[^/]+|{WORK_DIRECTORY}/.+|(?!predictions/)[^/]+)/\d{{6}}\.parquet"
)


class InvalidTableError(InputError):
    """A table's directory holds a damaged file, or a Parquet file that is not part of the table."""


def check_format_version(version: int, uri: str) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{uri} has format version {version}, newer than this boxscore reads. Upgrade boxscore."
        )


def to_parquet(table: pa.Table) -> bytes:
    """Serialize `table`, with the format version that also marks the file as boxscore's."""
    metadata = {VERSION_KEY: str(FORMAT_VERSION)} | (table.schema.metadata or {})
    sink, schema = pa.BufferOutputStream(), table.schema.with_metadata(metadata)
    # Coordinates and scores rarely repeat, and dictionary-encoding them doubles the write time.
    with pq.ParquetWriter(sink, schema, compression="zstd", use_dictionary=_DICTIONARY_COLUMNS) as writer:
        if table:  # an empty row group would double the time to write a reservation
            writer.write_table(table)
    return sink.getvalue().to_pybytes()


def from_parquet(data: bytes, uri: str, columns: list[str] | None = None) -> pa.Table:
    """Deserialize `columns` (default: all) of `data`. Errors name `uri`."""
    with convert_read_errors(uri):
        return _open_supported_version(pa.BufferReader(data), uri).read(columns)


def conform_table(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return `rows` as `schema`, with nulls in the columns and struct fields that an older format lacks."""
    columns = [
        rows[field.name] if field.name in rows.column_names else pa.nulls(len(rows), field.type)
        for field in schema
    ]
    return pa.table(columns, schema.names).cast(schema)


def open_parquet(
    directory: Directory, key: str, source: pa.NativeFile | None = None, *, require_own: bool = False
) -> pq.ParquetFile:
    """Open `key` for partial reads, which are unaffected if the file is replaced afterwards.

    `source` is the open file, if the caller has a copy or a ranged reader. With `require_own`, and for
    every file of `predictions`, raise `InvalidTableError` unless boxscore wrote the file.
    """
    uri = directory.get_uri(key)
    if source is None:
        source = pa.OSFile(uri) if directory.is_local else pa.BufferReader(directory.read(key))
    with convert_read_errors(uri):
        file = _open_supported_version(source, uri)
    is_predictions = key.startswith("predictions/")
    if (require_own or is_predictions) and VERSION_KEY not in (file.metadata.metadata or {}):
        raise InvalidTableError(f"{uri} was not written by boxscore. Move it out of the output directory.")
    if is_predictions and file.metadata.num_rows:
        # Every file of a copied model directory has a valid name, but its rows keep their `model_id`.
        column = file.metadata.row_group(0).column(file.schema.names.index("model_id"))
        if column.statistics and column.statistics.min != key.split("/")[1]:
            raise _build_unexpected_file_error(uri)
    return file


def open_listed_parquet(directory: Directory, listed_file: Row) -> pq.ParquetFile:
    """Open a file of boxscore's, given its listing row. From a bucket, download only the columns read."""
    key, source = listed_file["path"], None
    if not directory.is_local:
        from boxscore.storage.parquet_snapshot import ParquetSnapshot

        source = pa.PythonFile(ParquetSnapshot(directory, [listed_file]).open(key), "r")
    return open_parquet(directory, key, source, require_own=True)


def _open_supported_version(source: pa.NativeFile, uri: str) -> pq.ParquetFile:
    file = pq.ParquetFile(source)
    check_format_version(int((file.metadata.metadata or {}).get(VERSION_KEY, 0)), uri)
    return file


@contextmanager
def convert_read_errors(uri: str) -> Iterator[None]:
    """Report the file `uri` as damaged if Arrow cannot decode it."""
    try:
        yield
    except (ConnectionError, PermissionError, FileNotFoundError, ArchivedError):  # a failed range request
        raise
    except (pa.ArrowInvalid, OSError) as error:  # Arrow raises OSError for corrupt pages and metadata
        raise InvalidTableError(
            f"{uri} is damaged ({str(error).strip().rstrip('.')}). Restore it from a backup, or delete it "
            "and rerun the command that wrote it. The rows of all other files are kept."
        ) from error


def _build_unexpected_file_error(uri: str) -> InvalidTableError:
    return InvalidTableError(
        f"{uri} is not part of the table in its directory, but would be read as rows of it. "
        "It may be a copy made by a sync tool. Move it out of the output directory, or delete it."
    )


def has_table_signature(directory: Directory, key: str) -> bool:
    """Return whether the file at `key` is a table file that boxscore wrote, whole or truncated."""
    data = directory.read(key)
    try:
        return VERSION_KEY in (pq.read_schema(pa.BufferReader(data)).metadata or {})
    except (pa.ArrowInvalid, OSError):
        return _PARQUET_MAGIC.startswith(data[: len(_PARQUET_MAGIC)])


def get_predictions_table_name(model_id: str) -> str:
    return f"predictions/{model_id}"


def build_table_key(name: str) -> str:
    """Return the key of the first file of the table `name`, which for most tables is the only one."""
    return f"{name}/000000.parquet"


def write_table(directory: Directory, name: str, table: pa.Table) -> None:
    """Replace the single-file table `name` with `table`."""
    require_replaceable(directory, list_table_files(directory, name), has_table_signature)
    directory.write(build_table_key(name), to_parquet(table))


def remove_table(directory: Directory, name: str) -> None:
    """Delete the files of the table `name`, and no other file in its directory."""
    keys = directory.list_files(name)["path"].to_pylist()
    remove_own_files(directory, filter(_TABLE_FILE_KEY.fullmatch, keys), has_table_signature)


def is_table_file(key: str, suffix: str = ".parquet") -> bool:
    """Return whether `key` ends with `suffix` and is not hidden, as a file browser's metadata is."""
    return key.endswith(suffix) and "/." not in key


def select_table_files(directory: Directory, name: str, keys: Iterable[str]) -> list[str]:
    """Return the files of the table `name` among its listed `keys`. Raise for any other Parquet file."""
    # runs/NAME/ is also the default output directory of `train`.
    table_keys = [key for key in keys if is_table_file(key) and not (name == "runs" and key.count("/") > 1)]
    for key in table_keys:
        if not _TABLE_FILE_KEY.fullmatch(key):
            raise _build_unexpected_file_error(directory.get_uri(key))
    return table_keys


def list_table_files(directory: Directory, name: str) -> list[str]:
    return select_table_files(directory, name, directory.list_files(name)["path"].to_pylist())


def read_table(directory: Directory, name: str, columns: list[str] | None = None) -> pa.Table | None:
    """Return all rows of the table `name`, or None if it has no file."""
    parts = [
        from_parquet(directory.read(key), directory.get_uri(key), columns)
        for key in list_table_files(directory, name)
    ]
    if schema := _EXTENDED_SCHEMAS.get(name.partition("/")[0]):
        parts = [conform_table(part, pa.schema(map(schema.field, columns or schema.names))) for part in parts]
    return pa.concat_tables(parts) if parts else None
