"""Count the images and detections of a `score` output by day, slice and class, in bounded memory.

The counts of each file of `predictions` are cached, so a nightly report reads only the files that changed.
"""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import metadata

import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.relations import quote_literal
from boxscore.artifacts.slices import build_slice_expressions
from boxscore.artifacts.tables import InvalidTableError, from_parquet, is_table_file, to_parquet
from boxscore.artifacts.views import BOXES_ABOVE_THRESHOLD
from boxscore.core.images import compute_content_hash
from boxscore.reporting.results import Results
from boxscore.storage import WORK_DIRECTORY, Directory

DAY, SCORE_BINS, MAX_DAYS = "", 10, 30
"""`DAY` is the value of `cells.dimension` that no slice can have."""
_CACHE_KEY = f"{WORK_DIRECTORY}/detection_counts"
_MIN_CACHED_FILES = 3
_MEMORY_LIMIT = "300MB"
_CELLS_SCHEMA = pa.schema(
    {
        **dict.fromkeys(["fingerprint", "dimension", "value", "model", "state", "label"], pa.string()),
        "bin": pa.int32(),
        "count": pa.int64(),
        "score_sum": pa.float64(),
    }
)
_CAPTURE_DAY = "make_timestamp(epoch_us(coalesce(captured_at, scored_at)))::date"  # in UTC, without ICU
_FILE_KEY = "regexp_extract(filename, 'predictions/[^/]+/[^/]+$')"
_NARROW_ROWS = f"""
    SELECT {_FILE_KEY} AS file_key, model, model_id, image, {_CAPTURE_DAY} AS day,
           CASE WHEN status <> 'ok' THEN 'error' WHEN count = 0 THEN 'empty' ELSE 'detected' END AS state,
           [{{'label': box.label, 'score': box.score}} FOR box IN {BOXES_ABOVE_THRESHOLD}] AS boxes
    FROM predictions WHERE list_contains(getvariable('file_keys'), {_FILE_KEY})"""
# An entry without a score stands for an image: once without a class, and once for each detected class.
_CELLS = f"""
    INSERT INTO cells
    SELECT fingerprint, key.dimension, key.value, model, state, entry.label,
           CASE WHEN entry.score IS NOT NULL
                THEN greatest(least(floor(entry.score * {SCORE_BINS}), {SCORE_BINS - 1}), 0)::int END AS bin,
           count(*) AS count, sum(entry.score) AS score_sum
    FROM (
        SELECT fingerprint, key, model, state, unnest(boxes || [
            {{{{'label': name, 'score': NULL::double}}}}
            FOR name IN list_append(list_distinct([box.label FOR box IN boxes]), NULL)
        ]) AS entry
        FROM (SELECT fingerprint, unnest([{{keys}}]) AS key, model, state, coalesce(boxes, []) AS boxes
              FROM {{rows}} JOIN fingerprints USING (file_key))
    ) GROUP BY ALL"""


def count_detections(results: Results, slices: Mapping[str, str], *, update_cache: bool) -> bool:
    """Create the table `cells` from `current`, and return whether it applies.

    A row of `cells` counts detections in one score bin, or images if its `bin` is null. `update_cache`
    requires that no file changed since the connection was opened.
    """
    if results.is_training_run or all(row["split"] != "unlabelled" for row in results.summary):
        return False
    directory, database = results.output_directory, results.database
    versions = {
        key: version for key, _, version, _ in directory.iter_files("predictions") if is_table_file(key)
    }
    has_several_models = len({key.split("/")[1] for key in versions}) > 1
    current_rows = _hash_current_rows(results) if has_several_models else dict.fromkeys(versions)
    settings = metadata.version("boxscore"), dict(slices)
    fingerprints = {
        key: compute_content_hash(repr((settings, key, versions.get(key), rows)).encode())
        for key, rows in current_rows.items()
    }
    is_cached = len(fingerprints) >= _MIN_CACHED_FILES
    cells = (
        _load_cached_cells(directory, [*fingerprints.values()]) if is_cached else _CELLS_SCHEMA.empty_table()
    )
    database.from_arrow(cells).create("cells")
    counted = set(pc.unique(cells["fingerprint"]).to_pylist())
    if uncounted := {key: value for key, value in fingerprints.items() if value not in counted}:
        _count_files(results, uncounted, slices, has_several_models=has_several_models)
        if is_cached and update_cache:
            directory.write(_CACHE_KEY, to_parquet(database.table("cells").to_arrow_table()))
    return True


def _hash_current_rows(results: Results) -> dict[str, int | None]:
    """Return a hash of the images that each file contributes to `current`, by file key."""
    with _limit_memory(results):
        query = "SELECT filename, bit_xor(hash(image)) AS images FROM current GROUP BY filename"
        return dict(results.database.sql(f"SELECT {_FILE_KEY}, images FROM ({query})").fetchall())


def _load_cached_cells(directory: Directory, fingerprints: Sequence[str]) -> pa.Table:
    """Return the cached cells that have one of `fingerprints`. A damaged cache has none."""
    with suppress(FileNotFoundError, InvalidTableError):
        cells = from_parquet(directory.read(_CACHE_KEY), directory.get_uri(_CACHE_KEY))
        if cells.schema.equals(_CELLS_SCHEMA):
            return cells.filter(pc.is_in(cells["fingerprint"], pa.array(fingerprints)))
    return _CELLS_SCHEMA.empty_table()


def _count_files(
    results: Results, fingerprints: Mapping[str, str], slices: Mapping[str, str], *, has_several_models: bool
) -> None:
    """Insert the counts of the files whose keys are in `fingerprints` into `cells`."""
    database = results.database
    database.execute("SET VARIABLE file_keys = ?", [[*fingerprints]])
    database.register(
        "fingerprints", pa.table({"file_key": [*fingerprints], "fingerprint": [*fingerprints.values()]})
    )
    keys = [f"{{'dimension': '{DAY}', 'value': day::text}}"]
    expressions = build_slice_expressions(
        {f"slice{index}": item for index, item in enumerate(slices.values())}
    )
    keys += [
        f"{{'dimension': {quote_literal(name)}, 'value': {column}}}"
        for name, column in zip(slices, expressions, strict=True)
    ]
    with tempfile.TemporaryDirectory(prefix="boxscore-") as directory:
        # The stored rows can be too wide for a memory limit, so they are narrowed in a streaming pass first.
        database.execute("SET preserve_insertion_order = false")
        database.sql(_NARROW_ROWS).write_parquet(path := f"{directory}/rows.parquet", row_group_size=20_000)
        rows = f"SELECT {', '.join(['*', *expressions.values()])} FROM read_parquet({quote_literal(path)})"
        if has_several_models:
            rows += " SEMI JOIN current USING (model_id, image)"
        with _limit_memory(results):
            database.execute(_CELLS.format(keys=", ".join(keys), rows=f"({rows})"))
        database.execute("SET preserve_insertion_order = true")


@contextmanager
def _limit_memory(results: Results) -> Iterator[None]:
    """Let DuckDB spill to disk above `_MEMORY_LIMIT`."""
    [setting] = results.fetch_rows("SELECT current_setting('memory_limit') AS value")
    results.database.execute("SET memory_limit = ?", [_MEMORY_LIMIT])
    yield
    results.database.execute("SET memory_limit = ?", [setting["value"]])
