"""SQL over output directories: a DuckDB connection with one view per table."""

import glob
import re
import tempfile
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import duckdb
import pyarrow as pa

from boxscore.artifacts.relations import SCHEMAS, LocalFiles, OutputListing, quote_literal
from boxscore.artifacts.slices import build_slice_expressions, load_slices
from boxscore.artifacts.views import VIEWS
from boxscore.errors import BoxscoreError, InputError
from boxscore.storage import ConflictError, Directory
from boxscore.storage.parquet_snapshot import ParquetSnapshot

VIEW_NAMES = (*SCHEMAS, *VIEWS)
_VIEWS_WITH_IMAGE = {*(name for name, schema in SCHEMAS.items() if "image" in schema.names), *VIEWS}
_TAGS = """(
    SELECT map(list(key ORDER BY key), list(value ORDER BY key)) FROM (
        SELECT key, max_by(value, started_at) AS value
        FROM (SELECT started_at, unnest(map_entries(tags), recursive := true) FROM {runs}) GROUP BY key
    )) AS tags"""
_DUCKDB_CONFIG: dict[str, Any] = {
    "allow_persistent_secrets": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "enable_external_file_cache": False,
    "python_enable_replacements": False,
}
_USER_OPTIONS = ["TimeZone", "memory_limit", "threads"]
"""The options that a user's SQL may set. Others, such as `profiling_output`, name files to write."""
_QUERY_STATEMENT_TYPES = {"SELECT", "MULTI", "EXPLAIN", "PRAGMA", "SET", "CREATE"}  # PIVOT is a MULTI
_MAX_QUERY_ATTEMPTS = 8
_MAX_COPIED_BYTES = 32 << 20


@contextmanager
def connect_database(
    output_directory: Directory,
    names: Iterable[str] = VIEW_NAMES,
    slices: Mapping[str, str] | None = None,
    *,
    is_locked: bool = False,
    with_filenames: bool = False,
) -> Iterator[duckdb.DuckDBPyConnection]:
    """Open a connection with the views in `names`, and `slices` as columns. A missing table is empty.

    Remote tables are copied once, which suits many queries that together read most columns. If the caller
    holds the lease (`is_locked`), no file can change, so large tables are read by ranges instead.
    `with_filenames` adds the column `filename` to `predictions`, if it has files.
    """
    listing = OutputListing(output_directory, names := [*names], with_filenames=with_filenames)
    with _open_connection() as (connection, scratch):
        source: LocalFiles | ParquetSnapshot
        if output_directory.is_local:
            source = LocalFiles(output_directory)
        elif is_locked and sum(file["size"] for file in listing.files) > _MAX_COPIED_BYTES:
            source = listing.register_snapshot(connection, ())
        else:
            source = listing.copy_files(scratch)
        _create_views(connection, names, listing.build_relations(connection, source), slices or {})
        with _raise_read_error(source):
            yield connection


@contextmanager
def connect_sandboxed(
    output_directory: Directory | None,
    slices: Mapping[str, str] | None = None,
    execution_id: str | None = None,
) -> Iterator[duckdb.DuckDBPyConnection]:
    """Open a connection that can access only the tables of `output_directory`, or empty ones if None.

    `slices` default to the stored ones, and the `execution_id` of `new_predictions` to the last in `runs`.
    A failed read of a bucket is raised on exit, even if the block has handled DuckDB's error for it.
    """
    if slices is None:
        slices = load_slices(output_directory) if output_directory else {}
    listing = OutputListing(output_directory, VIEW_NAMES)
    with _open_connection() as (connection, scratch):
        directory = output_directory or scratch
        source = LocalFiles(directory) if directory.is_local else listing.register_snapshot(connection, ())
        relations = listing.build_relations(connection, source)
        if execution_id:
            condition = f"execution_id = {quote_literal(execution_id)}"
            relations["new_predictions"] = f"(FROM {relations['predictions']} WHERE {condition})"
        _create_views(connection, VIEW_NAMES, relations, slices)
        paths = [source.get_path(file["path"]) for file in listing.files]
        connection.execute("SET allowed_paths = ?", [[*paths, *map(glob.escape, paths)]])
        connection.execute("SET enable_external_access = false")
        _lock_configuration(connection)
        with _raise_read_error(source):
            yield connection


@contextmanager
def _raise_read_error(source: LocalFiles | ParquetSnapshot) -> Iterator[None]:
    """Raise a failed read of a bucket on exit, in place of the query error that DuckDB made of it."""
    try:
        yield
    finally:
        if isinstance(source, ParquetSnapshot) and source.read_error:
            raise source.read_error


def is_single_select(connection: duckdb.DuckDBPyConnection, query: str) -> bool:
    statement_types = [statement.type.name for statement in connection.extract_statements(query)]
    return statement_types == ["SELECT"] and not _has_write_statement(query)


def find_view_names(query: str) -> list[str]:
    """Return the views that `query` may read. Opening only those saves requests."""
    words = _find_words(query)
    return [name for name in VIEW_NAMES if name in words]


def run_query(
    outputs: Directory | Mapping[str, Directory], query: str, slice_arguments: Sequence[str] = ()
) -> pa.Table:
    """Return the rows of `query`. In a bucket, fetch only the columns and row groups that it reads.

    The keys of a mapping in `outputs` are the values of the column `run`. Retry if a concurrent command
    replaces a file, and then fetch that file with one request.
    """
    names, words = find_view_names(query), _find_words(query)
    has_run, has_tags = not isinstance(outputs, Directory), "tags" in words
    directories = {outputs.url: outputs} if isinstance(outputs, Directory) else outputs
    slices = _load_slices_by_run(directories, slice_arguments) if _VIEWS_WITH_IMAGE & words else {}

    def list_outputs() -> dict[str, OutputListing]:
        if not names:  # as for SHOW TABLES
            return {next(iter(directories)): OutputListing(None, VIEW_NAMES)}
        return {
            run: OutputListing(directory, names + ["runs"] * has_tags)
            for run, directory in directories.items()
        }

    def build_queries(connection: duckdb.DuckDBPyConnection, run: str) -> dict[str, str]:
        directory, listing = directories[run], listings[run]
        is_remote = listing.files and not directory.is_local
        source = listing.register_snapshot(connection, changed_uris) if is_remote else LocalFiles(directory)
        relations = listing.build_relations(connection, source)
        return {
            name: _build_select(
                name, relations, slices.get(run, {}), run if has_run else None, has_tags=has_tags
            )
            for name in names or VIEW_NAMES
        }

    listings, changed_uris = list_outputs(), set[str]()
    for attempt in range(_MAX_QUERY_ATTEMPTS):
        try:
            with _open_connection() as (connection, _):
                queries_by_run = [build_queries(connection, run) for run in listings]
                for name in names or VIEW_NAMES:
                    union = " UNION ALL BY NAME ".join(queries[name] for queries in queries_by_run)
                    connection.execute(f'CREATE VIEW "{name}" AS {union}')
                return _execute_query(connection, query)
        except (duckdb.Error, pa.ArrowException, OSError, ConflictError) as error:
            time.sleep(0.05 * attempt)
            versions, listings = _get_versions(listings.values()), list_outputs()
            if not (changes := versions ^ _get_versions(listings.values())):
                raise InputError(
                    f"The query failed on {', '.join(directories)}. {error}\n"
                    f"The views are: {', '.join(VIEW_NAMES)}."
                ) from None
            changed_uris |= {uri for uri, _ in changes}
    raise BoxscoreError(
        f"The files in {', '.join(directories)} changed during each of {_MAX_QUERY_ATTEMPTS} query attempts. "
        "Repeat the query after the command that writes them has finished."
    )


def has_results(output_directory: Directory) -> bool:
    return any(output_directory.has_key(name) for name in ("summary", "manifest", "predictions", "runs"))


def require_results(output_directory: Directory) -> None:
    """Raise `InputError` unless `output_directory` contains a result table."""
    if not has_results(output_directory):
        raise InputError(
            f"{output_directory} holds no boxscore results. "
            "Specify the --out directory of train, score, evaluate or inspect."
        )


def _execute_query(connection: duckdb.DuckDBPyConnection, query: str) -> pa.Table:
    statements = connection.extract_statements(query)
    if not statements:
        raise InputError('The query is empty. Try "SHOW TABLES" or "SELECT * FROM summary".')
    if _has_write_statement(query) or any(
        statement.type.name not in _QUERY_STATEMENT_TYPES for statement in statements
    ):
        raise InputError(
            "A query is read-only: it cannot write files, attach databases or load extensions. To save its "
            "rows, redirect --format csv or --format json to a file, or write the table that "
            "boxscore.query returns."
        )
    _lock_configuration(connection)
    result = connection.sql(query)
    return pa.table({}) if result is None else result.to_arrow_table()  # None after CREATE


def _has_write_statement(query: str) -> bool:
    """Detect `COPY ... TO` and `EXPORT DATABASE` by keyword: both can be nested in other statement types."""
    encoded = query.encode()  # token offsets count bytes
    offsets = [offset for offset, kind in duckdb.tokenize(query) if kind == duckdb.token_type.keyword]
    keywords = b" ".join(re.split(rb"\W", encoded[offset:], maxsplit=1)[0] for offset in offsets)
    return bool(re.search(rb"\bcopy\b.*\bto\b|\bexport database\b", keywords, re.IGNORECASE))


def _lock_configuration(connection: duckdb.DuckDBPyConnection) -> None:
    connection.execute("SET allowed_configs = ?", [_USER_OPTIONS])
    connection.execute("SET lock_configuration = true")


def _find_words(query: str) -> set[str]:
    return set(re.findall(r"\w+", query.lower()))


def _load_slices_by_run(
    directories: Mapping[str, Directory], arguments: Sequence[str]
) -> dict[str, dict[str, str]]:
    """Return each run's own slices, and those of the other runs that it lacks."""
    own_slices = {run: load_slices(directory, arguments) for run, directory in directories.items()}
    all_slices = {name: pattern for slices in own_slices.values() for name, pattern in slices.items()}
    return {run: all_slices | slices for run, slices in own_slices.items()}


def _get_versions(listings: Iterable[OutputListing]) -> set[tuple[str, str]]:
    return {
        (listing.directory.get_uri(file["path"]), file["version"])
        for listing in listings
        if listing.directory
        for file in listing.files
    }


@contextmanager
def _open_connection() -> Iterator[tuple[duckdb.DuckDBPyConnection, Directory]]:
    """Yield a connection without views, and a temporary directory."""
    with (
        tempfile.TemporaryDirectory(prefix="boxscore-") as temporary_directory,
        duckdb.connect(
            config=_DUCKDB_CONFIG | {"temp_directory": f"{temporary_directory}/spill"}
        ) as connection,
    ):
        connection.execute("SET TimeZone = 'UTC'")
        # In Jupyter without ipywidgets the progress bar is off, and setting it to any value is an error.
        if connection.sql("SELECT current_setting('enable_progress_bar')").fetchall()[0][0]:
            connection.execute("SET enable_progress_bar = false")
        yield connection, Directory(temporary_directory)


def _create_views(
    connection: duckdb.DuckDBPyConnection,
    names: Collection[str],
    relations: Mapping[str, str],
    slices: Mapping[str, str],
) -> None:
    for name in dict.fromkeys(names):
        connection.execute(f'CREATE VIEW "{name}" AS {_build_select(name, relations, slices)}')


def _build_select(
    name: str,
    relations: Mapping[str, str],
    slices: Mapping[str, str],
    run: str | None = None,
    *,
    has_tags: bool = False,
) -> str:
    """Return a query of the relation `name` with the columns `run`, `slices` and `tags`, where they apply."""
    columns = ["*"] if run is None else [f"{quote_literal(run)} AS run", "*"]
    if name in _VIEWS_WITH_IMAGE:
        columns += build_slice_expressions(slices).values()
    if has_tags and name != "runs":
        columns.append(_TAGS.format(runs=relations["runs"]))
    return f"SELECT {', '.join(columns)} FROM {relations[name]}"
