"""Write a single-file table that may not fit in memory."""

import tempfile
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from boxscore.artifacts.ownership import require_replaceable
from boxscore.artifacts.schemas import FORMAT_VERSION, VERSION_KEY
from boxscore.artifacts.tables import build_table_key, has_table_signature, list_table_files
from boxscore.storage import Directory


def write_batches(directory: Directory, name: str, batches: Iterable[pa.Table]) -> None:
    """Replace the table `name` with one row group for each of `batches`, of which there is at least one."""
    require_replaceable(directory, list_table_files(directory, name), has_table_signature)
    batches = iter(batches)
    first = next(batches)
    schema = first.schema.with_metadata({VERSION_KEY: str(FORMAT_VERSION)} | (first.schema.metadata or {}))
    with tempfile.TemporaryDirectory(prefix="boxscore-") as temporary_directory:
        path = Path(temporary_directory, "table.parquet")
        with pq.ParquetWriter(path, schema, compression="zstd", use_dictionary=False) as writer:
            for batch in chain([first], batches):
                writer.write_table(batch)
        directory.upload_file(build_table_key(name), path)
