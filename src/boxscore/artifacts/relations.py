"""The DuckDB subqueries that read the tables and views of one output directory."""

import glob
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any, BinaryIO

import duckdb
import pyarrow as pa

from boxscore.artifacts import schemas, tables
from boxscore.artifacts.promotions import PROMOTIONS
from boxscore.artifacts.views import VIEWS, build_view_query, resolve_dependencies
from boxscore.storage import Directory
from boxscore.storage.parquet_snapshot import ParquetSnapshot

SCHEMAS = {
    "manifest": schemas.MANIFEST,
    "problems": schemas.PROBLEMS,
    "predictions": schemas.PREDICTIONS,
    "history": schemas.HISTORY,
    "runs": schemas.RUNS,
    "checks": schemas.CHECKS,
    "promotions": PROMOTIONS,
    **schemas.RANKING_TABLES,
}
_MAX_CONCURRENT_REQUESTS = 16


class LocalFiles:
    """The methods of `ParquetSnapshot` that a connection uses, for a directory on a disk."""

    def __init__(self, directory: Directory) -> None:
        self.get_path = directory.get_uri

    def open(self, key: str) -> BinaryIO:
        return open(self.get_path(key), "rb")


class OutputListing:
    """The files that the tables and views in `names` read. Without a `directory`, all tables are empty."""

    def __init__(
        self, directory: Directory | None, names: Iterable[str], *, with_filenames: bool = False
    ) -> None:
        self._with_filenames = with_filenames
        self.directory, self._names = directory, resolve_dependencies(names)
        table_names = [name for name in SCHEMAS if name in self._names]
        with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as pool:
            self._files_by_table = dict(
                zip(table_names, pool.map(self._list_files, table_names), strict=True)
            )
        self.files: list[dict[str, Any]] = [*chain(*self._files_by_table.values())]
        """The `LISTING` rows of all of those files."""

    def copy_files(self, target: Directory) -> LocalFiles:
        """Download every file to `target`."""
        source = self.directory or target
        with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as pool:
            list(pool.map(lambda file: target.write(file["path"], source.read(file["path"])), self.files))
        return LocalFiles(target)

    def register_snapshot(
        self, connection: duckdb.DuckDBPyConnection, whole_uris: Collection[str]
    ) -> ParquetSnapshot:
        """Let `connection` read ranges of the remote files. Fetch each of `whole_uris` with one request."""
        assert self.directory
        whole_keys = [
            file["path"] for file in self.files if self.directory.get_uri(file["path"]) in whole_uris
        ]
        # fsspec reads the protocol from the class, and a connection accepts each protocol once.
        protocol = f"{ParquetSnapshot.protocol}{len(connection.list_filesystems())}"
        snapshot_class = type(protocol, (ParquetSnapshot,), {"protocol": protocol})
        connection.register_filesystem(snapshot := snapshot_class(self.directory, self.files, whole_keys))
        # Read each run of adjacent column chunks with one request, as for DuckDB's own remote files.
        connection.execute("SET prefetch_all_parquet_files = true")
        return snapshot

    def build_relations(
        self, connection: duckdb.DuckDBPyConnection, source: LocalFiles | ParquetSnapshot
    ) -> dict[str, str]:
        """Return a parenthesized query for each table and view, which reads its files from `source`."""
        relations = {
            name: f"({self._build_table_query(connection, name, source)})" for name in self._files_by_table
        }
        model_ids = {file["path"].split("/")[1] for file in self._files_by_table.get("predictions", ())}
        for name in filter(self._names.__contains__, VIEWS):
            if name == "current" and len(model_ids) < 2:  # saves a join of every image
                relations[name] = relations["predictions"]
            else:
                relations[name] = f"({build_view_query(name, 'duckdb', relations)})"
        return relations

    def _list_files(self, name: str) -> list[dict[str, Any]]:
        if not self.directory:
            return []
        listing = self.directory.list_files("models" if name == "history" else name)
        files: Mapping[str, Any] = {
            file["path"]: file for file in listing.drop_columns("modified_at").to_pylist()
        }
        if name == "history":
            return [file for key, file in files.items() if tables.is_table_file(key, "/history.parquet")]
        return [files[key] for key in tables.select_table_files(self.directory, name, files)]

    def _build_table_query(
        self, connection: duckdb.DuckDBPyConnection, name: str, source: LocalFiles | ParquetSnapshot
    ) -> str:
        """Return a query of the table `name`. Columns that a file of an older format lacks are null."""
        keys, lacks_columns = [file["path"] for file in self._files_by_table[name]], False
        if not (keys and self.directory):
            return _build_empty_query(connection, name)
        for key in keys:  # opening refuses a damaged or newer file
            with source.open(key) as stream:
                schema = tables.open_parquet(self.directory, key, pa.PythonFile(stream, "r")).schema_arrow
            lacks_columns |= not set(SCHEMAS[name].names) <= set(schema.names)
        paths = ", ".join(quote_literal(glob.escape(source.get_path(key))) for key in keys)
        # A copy of a model's directory under another name would repeat that model's history.
        condition = "ends_with(filename, '/' || model || '/history.parquet')" if name == "history" else "true"
        options = f"hive_partitioning = false, union_by_name = {lacks_columns}"
        options += ", filename = true" * (self._with_filenames and name == "predictions")
        query = f"FROM read_parquet([{paths}], {options}) WHERE {condition}"
        return f"{_build_empty_query(connection, name)} UNION ALL BY NAME {query}" if lacks_columns else query


def quote_literal(text: str) -> str:
    return str(duckdb.ConstantExpression(text))


def _build_empty_query(connection: duckdb.DuckDBPyConnection, name: str) -> str:
    empty_rows = connection.from_arrow(SCHEMAS[name].empty_table())
    columns = zip(empty_rows.columns, empty_rows.types, strict=True)
    nulls = ", ".join(f'NULL::{column_type} AS "{column}"' for column, column_type in columns)
    return f"SELECT {nulls} WHERE false"
