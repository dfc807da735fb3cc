"""Build a `Source` of unlabelled images from a list of URIs, and carry the list's other columns."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.schemas import Problem, build_problem_table
from boxscore.core.images import ImageMetadata
from boxscore.core.progress import log_message
from boxscore.core.spill import SpilledTable, iter_sorted
from boxscore.datasets.annotations.records import LABELS, create_padded_table
from boxscore.datasets.formats import NO_LABELS
from boxscore.datasets.formats.csv.columns import is_header
from boxscore.datasets.listing.archive import is_file
from boxscore.datasets.listing.uri_root import UriRoot, normalize_uri, split_uri
from boxscore.datasets.paths import get_directories, get_parent, split_words
from boxscore.datasets.source import USER_COLUMNS, Source
from boxscore.datasets.uri_tables import FILE_SUFFIXES, iter_file_batches, iter_object_batches
from boxscore.errors import InputError
from boxscore.storage import BROKEN_LINK, Directory
from boxscore.storage.listing import LISTING, build_listing

_URI_COLUMN_PATTERNS = (r"\bur[il]$", r"\b(file)?path$", r"\b(image|file) ?(name)?$")
"""The words in the name of the URI column, in order of precedence."""
_ENTRIES = pa.schema(
    [("image", pa.string()), *map(LISTING.field, ("version", "modified_at")), *LABELS.remove(0)]
)


class _NoAnnotationReader:
    def read(
        self, entry: dict[str, Any], metadata: ImageMetadata, seen_labels: set[str] | None = None
    ) -> tuple[None, list[Problem]]:
        return None, []


def is_uri_list(data: Any) -> bool:
    """Return whether `data` is a Python collection, or the location of a CSV or Parquet file."""
    if not isinstance(data, str | os.PathLike):
        return data is not None
    return str(data).lower().endswith(FILE_SUFFIXES) and is_file(Directory(data))


def discover_uri_source(data: Any, *, uri_column: str | None = None, columns: Sequence[str] = ()) -> Source:
    """Return one entry for each distinct URI in `data`, with its current version. Open no image.

    `columns` (`*` for all others) are carried in `USER_COLUMNS`. A relative path starts at the directory of
    the file `data`, or else at the working directory.
    """
    if isinstance(data, str | os.PathLike):
        file = Directory(data)
        origin, base_url, batches = file.url, get_parent(file.url) or "/", iter_file_batches(file)
    else:
        origin, base_url, batches = "data", os.getcwd(), iter_object_batches(data)
    first = next(batches)
    uri_column = _select_uri_column(first.schema, uri_column, origin)
    user_schema = _select_user_columns(first.schema, uri_column, columns, origin)
    schema = _ENTRIES.append(pa.field(USER_COLUMNS, pa.struct(user_schema))) if user_schema else _ENTRIES
    root, problems = UriRoot(), list[Problem]()
    rows = _iter_normalized(chain([first], batches), uri_column, user_schema, base_url)

    def build_entries(batch: pa.Table) -> pa.Table:
        if empty_count := pc.sum(pc.equal(batch["image"], "")).as_py():
            detail = f"{empty_count:,} of its rows have no value in the column {uri_column}"
            problems.append(Problem(origin, "unreadable_row", "skipped", detail))
        batch = _drop_repeated_uris(batch.slice(empty_count), problems)
        listing = build_listing(root.describe_files(batch["image"].to_pylist()))
        return create_padded_table(
            schema,
            len(batch),
            **{name: table[name] for table in (batch, listing) for name in table.column_names},
        )

    entries = SpilledTable(map(build_entries, iter_sorted(rows, "image")), schema)
    log_message(f"{origin}: {len(entries):,} URIs")
    return Source(
        root,
        NO_LABELS,
        entries,
        _NoAnnotationReader(),
        build_problem_table(problems),
        location_prefixes=_list_locations(entries),
    )


def _select_uri_column(schema: pa.Schema, name: str | None, origin: str) -> str:
    names = [name for name in schema.names if name]
    if not name and is_header(names, {}):
        raise InputError(
            f"{origin} has the columns of box annotations. To use them, pass the directory of the images as "
            "the data, and this table as --annotations. To read only its URIs, set --uri-column."
        )
    matches = (
        [name for name in names if re.search(pattern, " ".join(split_words(name)))]
        for pattern in _URI_COLUMN_PATTERNS
    )
    candidates = [name] if name else next(filter(None, matches), schema.names)
    if len(candidates) != 1 or names.count(candidates[0]) != 1:
        raise InputError(
            f"Set --uri-column{f' (now {name!r})' if name else ''} to the column of {origin} with the URIs. "
            f"Its columns are {', '.join(names)}."
        )
    data_type = _get_value_type(schema.field(candidates[0]).type)
    if data_type not in (pa.string(), pa.null()):
        raise InputError(
            f"The column {candidates[0]} of {origin} has the type {data_type}, and URIs must be strings. "
            "Select another with --uri-column."
        )
    return candidates[0]


def _select_user_columns(
    schema: pa.Schema, uri_column: str, columns: Sequence[str], origin: str
) -> pa.Schema:
    # pandas writes its index as a column without a name, or as `__index_level_0__`.
    others = [name for name in schema.names if name and name != uri_column and not name.startswith("__index")]
    names = others if "*" in columns else [*dict.fromkeys(columns)]
    for name in names:
        if (count := schema.names.count(name)) != 1:
            raise InputError(
                f"--keep-columns needs exactly one column named {name!r}, and {origin} has {count}. "
                f"Its columns are {', '.join(schema.names)}."
            )
    return pa.schema([(name, _get_value_type(schema.field(name).type)) for name in names])


def _get_value_type(data_type: pa.DataType) -> pa.DataType:
    """Return the plain type of a dictionary or of a string variant, on which data frame libraries differ."""
    data_type = data_type.value_type if pa.types.is_dictionary(data_type) else data_type
    return pa.string() if data_type in (pa.large_string(), pa.string_view()) else data_type


def _iter_normalized(
    batches: Iterable[pa.Table], uri_column: str, user_schema: pa.Schema, base_url: str
) -> Iterator[pa.Table]:
    """Yield `image` (empty without a URI), the `row` index and `USER_COLUMNS`."""
    end = 0
    for batch in filter(len, batches):
        start, end = end, end + len(batch)
        texts = pc.utf8_trim_whitespace(batch[uri_column].cast(pa.string())).to_pylist()
        uris = [normalize_uri(text, base_url) if text else "" for text in texts]
        rows = pa.table({"image": uris, "row": np.arange(start, end)})
        if user_schema:
            rows = rows.append_column(
                USER_COLUMNS, batch.select(user_schema.names).cast(user_schema).to_struct_array()
            )
        yield rows


def _drop_repeated_uris(rows: pa.Table, problems: list[Problem]) -> pa.Table:
    """Keep the first row of each URI. Append a problem if a later row has other values."""
    rows = rows.sort_by([("image", "ascending"), ("row", "ascending")])
    first_indices = pc.index_in(rows["image"], rows["image"]).to_numpy()
    is_repeated = first_indices != np.arange(len(rows))
    if USER_COLUMNS in rows.column_names:
        repeated, originals = rows.filter(is_repeated), rows.take(first_indices[is_repeated])
        conflicts = {
            row["image"]: original["row"] + 1
            for row, original in zip(repeated.to_pylist(), originals.to_pylist(), strict=True)
            if repr(row[USER_COLUMNS]) != repr(original[USER_COLUMNS])  # NaN is not equal to itself
        }
        problems += [
            Problem(
                uri,
                "repeated_uri",
                "kept",
                f"its rows differ; the values of row {number:,} are used",
            )
            for uri, number in conflicts.items()
        ]
    return rows.filter(~is_repeated)


def _list_locations(entries: SpilledTable) -> tuple[str, ...]:
    """Return the closest common directory of the existing files in each bucket, and on the disk."""
    paths_by_url: dict[str, str] = {}
    for batch in entries.iter_batches(["image", "version"]):
        images = batch["image"].filter(pc.not_equal(batch["version"], BROKEN_LINK))
        for directory in get_directories(images).unique().to_pylist():
            url, path = split_uri(f"{directory}/")
            paths_by_url[url] = os.path.commonpath([paths_by_url.get(url, f"/{path}"), f"/{path}"])
    return tuple(url.rstrip("/") + path for url, path in paths_by_url.items())
