"""A directory listing as Arrow tables. It is a separate module so that reading a file imports no Arrow."""

from collections.abc import Iterable, Iterator
from itertools import batched

import pyarrow as pa
import pyarrow.compute as pc

from boxscore.core.spill import iter_sorted
from boxscore.storage.driver import File

LISTING = pa.schema(
    {
        "path": pa.string(),
        "size": pa.int64(),
        "version": pa.string(),
        "modified_at": pa.timestamp("us", "UTC"),
    }
)
_FILES_PER_BATCH = 8192


def build_listing(files: Iterable[File]) -> pa.Table:
    """Return `files` as a `LISTING` table, sorted by path."""
    return pa.concat_tables([*iter_listing(files)] or [LISTING.empty_table()])


def iter_listing(files: Iterable[File]) -> Iterator[pa.Table]:
    """Yield `files` as `LISTING` batches, sorted by path and with each path once, in constant memory."""
    tables = (
        pa.table([*zip(*batch, strict=True)], schema=LISTING) for batch in batched(files, _FILES_PER_BATCH)
    )
    for table in iter_sorted(tables, "path"):
        is_distinct = pc.not_equal(table["path"][1:], table["path"][:-1])
        if pc.all(is_distinct, min_count=0).as_py():
            yield table
        else:
            yield pa.concat_tables([table[:1], table[1:].filter(is_distinct)])
