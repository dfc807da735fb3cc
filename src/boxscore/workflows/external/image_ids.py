"""Resolve the image ids in another tool's results to the listed images, with joins that spill to disk."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from boxscore.datasets import Source
from boxscore.datasets.pairing.numbering import FileIds, normalize_id
from boxscore.datasets.paths import normalize_directory_key, normalize_separators
from boxscore.evaluation.coco_results import ResultsFile
from boxscore.evaluation.scratch import Database, fetch_count

_TABLES = """
    CREATE TABLE listed (image_index int, image text, file_name text, directory_key text);
    CREATE TABLE coco (id text, image text, file int);
    CREATE VIEW names AS
        SELECT image, directory_key, file_name FROM listed
        UNION ALL SELECT image, directory_key, regexp_replace(file_name, '[.][^.]*$', '') FROM listed"""
_REFERENCE_TABLES = """
    CREATE OR REPLACE TABLE ids (reference int, id text, is_text bool, has_name bool);
    CREATE OR REPLACE TABLE paths (
        reference int, path text, file_name text, directory_key text, is_name bool
    )"""
# A path that is not a key matches by name or stem, in a directory that ends like its own.
_PATH_MATCHES = """
    CREATE OR REPLACE TABLE path_matches AS
    SELECT reference, is_name, image FROM paths JOIN listed ON path = image
    UNION ALL
    SELECT reference, is_name, image
    FROM (FROM paths ANTI JOIN listed ON path = image) AS inexact JOIN names USING (file_name)
    WHERE starts_with(inexact.directory_key, names.directory_key)
       OR starts_with(names.directory_key, inexact.directory_key)"""
_BY_PATH = "SELECT reference, image FROM unnamed JOIN path_matches USING (reference) WHERE NOT is_name"
_BY_NUMBER = """SELECT reference, image FROM unnamed JOIN names ON ltrim(id, '0') = ltrim(file_name, '0')
                WHERE regexp_full_match(file_name, '[0-9]+')"""
_LOOKUPS = {
    "coco": ("SELECT reference, image FROM unnamed JOIN coco USING (id)", f"{_BY_PATH} AND '.' IN id"),
    "stem": (f"{_BY_PATH} AND is_text", _BY_NUMBER),
}
"""By value of `prediction_image_ids`: the query for an id's candidates, and the one if that finds none."""
# If no name matches, the files were renamed. Otherwise an unmatched name is a missing image.
_CANDIDATES = """
    WITH named AS NOT MATERIALIZED (SELECT reference, image FROM path_matches WHERE is_name),
         unnamed AS NOT MATERIALIZED (FROM ids WHERE NOT (has_name AND EXISTS (FROM named))),
         preferred AS ({}),
         candidates AS (
             FROM named UNION ALL FROM preferred UNION ALL FROM ({}) ANTI JOIN preferred USING (reference)
         )
    SELECT reference, min(hash(image)) = max(hash(image)) AS is_unique,
           coalesce(min(image_index), -1) AS first_index, coalesce(max(image_index), -1) AS last_index
    FROM candidates LEFT JOIN listed USING (image) GROUP BY reference"""


class ImageMatches(NamedTuple):
    """The candidates of each image reference of a results file. A COCO id may refer to an unlisted image."""

    is_known: np.ndarray  # it has a candidate
    is_unique: np.ndarray  # it has exactly one
    first_index: np.ndarray  # the index in the listing of its first listed candidate, or -1
    last_index: np.ndarray


class ImageIds:
    """The listed images of `source`, by COCO id, path and stem."""

    def __init__(self, database: Database, source: Source) -> None:
        self._database, self._image_count, start = database, source.image_count, 0
        database.execute(_TABLES)
        for entries in source.iter_entries(["image"]):
            self._insert_rows("listed", _describe_paths(enumerate(entries["image"].to_pylist(), start)))
            start += len(entries)
        files = source.numbering.files if source.numbering else ()
        for number, file in enumerate(files):
            for rows in source.numbering.iter_image_ids(file) if source.numbering else ():
                self._insert_rows("coco", rows.append_column("file", pa.repeat(number, len(rows))))
        numbers = database.sql("SELECT DISTINCT file FROM coco SEMI JOIN listed USING (image) ORDER BY file")
        self.files: list[FileIds] = [files[number] for (number,) in numbers.fetchall()]
        """The COCO files that have a listed image."""

    def match_references(self, results: ResultsFile) -> dict[str, ImageMatches]:
        """Return the matches under each scheme. A name takes precedence over an id."""
        self._database.execute(_REFERENCE_TABLES)
        start = 0
        for references in filter(None, results.iter_image_references()):
            indices, (values, names) = range(start, start + len(references)), zip(*references, strict=True)
            ids, is_text = [*map(normalize_id, values)], [isinstance(value, str) for value in values]
            columns = {"reference": indices, "id": ids, "is_text": is_text, "has_name": [*map(bool, names)]}
            self._insert_rows("ids", pa.table(columns))
            id_paths = [key if text or "." in key else None for key, text in zip(ids, is_text, strict=True)]
            for is_name, paths in ((True, names), (False, id_paths)):
                rows = _describe_paths(
                    (index, normalize_separators(path)) for index, path in enumerate(paths, start) if path
                )
                self._insert_rows("paths", rows.append_column("is_name", pa.repeat(is_name, len(rows))))
            start += len(references)
        self._database.execute(_PATH_MATCHES)
        return {scheme: self._find_candidates(queries, start) for scheme, queries in _LOOKUPS.items()}

    def infer_scheme(self, matches: dict[str, ImageMatches]) -> str:
        """Return `coco`, unless more references exist as file stems than as COCO ids."""
        is_coco = matches["coco"].is_known.sum() >= matches["stem"].is_known.sum()
        return "coco" if is_coco and fetch_count(self._database, "coco") else "stem"

    def get_integer_ids(self) -> np.ndarray:
        """Return the COCO id of each listed image, or -1 unless it is a non-negative int64."""
        rows = self._database.sql(
            """SELECT image_index, max(id::bigint) AS id FROM coco JOIN listed USING (image)
               WHERE regexp_full_match(id, '[0-9]{1,18}') GROUP BY image_index"""
        ).fetchnumpy()
        ids = np.full(self._image_count, -1)
        ids[rows["image_index"]] = rows["id"]
        return ids

    def _find_candidates(self, queries: tuple[str, str], reference_count: int) -> ImageMatches:
        rows = self._database.sql(_CANDIDATES.format(*queries)).fetchnumpy()
        matches = ImageMatches(
            *np.zeros((2, reference_count), bool), *np.full((2, reference_count), -1, np.int32)
        )
        references = rows.pop("reference")
        for name, values in (rows | {"is_known": True}).items():
            getattr(matches, name)[references] = values
        return matches

    def _insert_rows(self, table: str, rows: pa.Table) -> None:
        if rows:
            self._database.from_arrow(rows).insert_into(table)


def _describe_paths(indexed_paths: Iterable[tuple[int, str]]) -> pa.Table:
    """Return each index and path with its file name, and a key that starts with the innermost directory."""
    columns: dict[str, list] = {"index": [], "path": [], "file_name": [], "directory_key": []}
    for index, path in indexed_paths:
        directory, _, name = path.rpartition("/")
        key = "".join(f"{part}/" for part in reversed(normalize_directory_key(directory)))
        for column, value in zip(columns.values(), (index, path, name, key), strict=True):
            column.append(value)
    return pa.table(columns)
