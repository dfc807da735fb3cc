"""The images that an export selects."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import duckdb
import pyarrow as pa

from boxscore.artifacts import sql
from boxscore.artifacts.lease import Lease, acquire_lease
from boxscore.errors import BoxscoreError, InputError
from boxscore.storage import Directory

_MEMORY_LIMIT = "512MB"
_THREAD_COUNT = 2  # each needs its own buffers within the memory limit


@contextmanager
def connect_selection(
    results: Directory, where: str | None, slices: Mapping[str, str]
) -> Iterator[duckdb.DuckDBPyConnection]:
    """Open a connection whose view `selected` has the `ok` rows of `current` that fit `where`."""
    query = f"SELECT * FROM (FROM current WHERE status = 'ok') AS current WHERE {where or 'true'}"
    with sql.connect_database(results, ["predictions", *sql.find_view_names(query)], slices) as database:
        database.execute(f"SET threads = {_THREAD_COUNT}; SET memory_limit = '{_MEMORY_LIMIT}'")
        if not database.sql("SELECT 1 FROM predictions LIMIT 1").fetchall():
            raise build_no_images_error(results)
        remedy = 'Write a SQL condition on the columns of the view `current`, such as "score < 0.6".'
        try:
            if not sql.is_single_select(database, query):
                raise InputError(f"--where {where!r} is not a single condition. {remedy}")
            database.execute(f"CREATE VIEW selected AS {query}")
        except duckdb.Error as error:
            raise InputError(f"--where {where!r} is invalid. {remedy}\n{error}") from None
        try:
            yield database
        except (duckdb.DataError, duckdb.ProgrammingError) as error:
            raise InputError(f"The export of {results} with where={where!r} failed. {error}") from None
        except (duckdb.Error, pa.ArrowException) as error:
            raise BoxscoreError(
                f"Cannot read {results}: {error}. If a command is writing to it, rerun the export afterwards."
            ) from error


def build_no_images_error(results: Directory) -> InputError:
    return InputError(
        f"{results} has no scored image to export. Specify the --out of train, score or evaluate."
    )


@contextmanager
def lock_directory(directory: Directory) -> Iterator[Lease]:
    """Hold the lease on `directory`, so that two exports do not write to it at once."""
    try:
        lease = acquire_lease(directory)
    except OSError as error:
        raise InputError(
            f"Cannot write to {directory}: {error}. Choose another --out, or grant access."
        ) from error
    try:
        yield lease
    finally:
        lease.release()
