"""Export images with their detections as annotations that a user corrects in place.

Each export adds one batch: the selected images that no earlier batch has. The selection is stored before any
image, so the next export completes an interrupted batch. A finished batch records its images, which are never
written again, even if the user has deleted them.
"""

import json
import tempfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path, PurePosixPath

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from boxscore.artifacts.keyed_table import get_file_key
from boxscore.artifacts.lease import Lease
from boxscore.artifacts.schemas import Row
from boxscore.artifacts.tables import list_table_files, open_parquet, read_table, to_parquet
from boxscore.artifacts.views import BOXES_ABOVE_THRESHOLD
from boxscore.core.prefetch import prefetch_calls
from boxscore.core.progress import show_progress
from boxscore.core.spill import SpilledTable
from boxscore.datasets import open_dataset_root
from boxscore.datasets.failures import CHANGED, MISSING, UNAVAILABLE
from boxscore.datasets.loader import ImageLoader, LoadFailure
from boxscore.errors import BoxscoreError, InputError
from boxscore.exporting.annotation_formats import (
    IMAGE_DIRECTORY,
    NOTICE,
    WRITERS,
    AnnotationWriter,
    create_file,
)
from boxscore.exporting.image_files import convert_image
from boxscore.storage import WORK_DIRECTORY, Directory

_STATE_PREFIX = f"{WORK_DIRECTORY}/export"
_BATCH_KEY = b"boxscore.batch"
_ROWS_PER_CHUNK, _THREAD_COUNT = 4096, 8
_SKIP_REASONS = {MISSING: "no longer exist", CHANGED: "have changed since they were scored"}
# The stem keeps the end of the path, within 255 bytes, so that the patterns of slices still match it.
# The path's hash distinguishes equal names, also where case is ignored. `content_hash` distinguishes the
# versions of one image, and `select_content_hashes` reads it to identify the original of a converted copy.
_SELECTION = rf"""
    SELECT right(regexp_replace(regexp_replace(image, '\.[^./]*$', ''), '[^\pL\pM\pN-]+', '_', 'g'),
                 CASE WHEN strlen(image) = length(image) THEN 172 ELSE 43 END)
               || concat('-', sha256(image)[:6], '-', content_hash) AS stem,
           image, uri, content_hash, model, width, height, orientation,
           list_filter(
               [{{'label': box.label, 'score': box.score,
                  'xmin': greatest(box.xmin, 0), 'ymin': greatest(box.ymin, 0),
                  'xmax': least(box.xmax, width), 'ymax': least(box.ymax, height)}}
                FOR box IN {BOXES_ABOVE_THRESHOLD}],
               lambda box: box.xmax > box.xmin AND box.ymax > box.ymin
           ) AS boxes
    FROM selected"""
_CLASSES = """
    SELECT DISTINCT unnest(detections).label AS label FROM predictions
    UNION SELECT DISTINCT unnest(objects).label FROM predictions ORDER BY label"""


@dataclass
class AnnotationExport:
    """Adds batches in `format` to `directory`, and counts their images."""

    directory: Directory
    format: str
    lease: Lease
    written_keys: list[str] = field(default_factory=list)
    image_count: int = 0
    box_count: int = 0
    existing_count: int = 0
    """Selected images that an earlier batch has."""
    skip_counts: Counter[str] = field(default_factory=Counter)
    skip_examples: dict[str, str] = field(default_factory=dict)
    """The URI of one image for each reason in `skip_counts`."""

    def export_selection(self, database: duckdb.DuckDBPyConnection, data_url: str) -> None:
        """Export the view `selected`, whose images are in the dataset at `data_url`."""
        self._require_own_directory()
        finished_keys = list_table_files(self.directory, self._finished_table)
        batch_index = max((int(PurePosixPath(key).stem) for key in finished_keys), default=0) + 1
        if self.directory.has_key(self._get_selection_key(batch_index)):
            self._write_batch(batch_index, is_resumed=True)
            self.skip_counts.clear()  # the new selection counts them again
            batch_index += 1
        if self._store_selection(database, data_url, batch_index):
            self._write_batch(batch_index, is_resumed=False)

    @property
    def _finished_table(self) -> str:
        return f"{_STATE_PREFIX}/{self.format}/finished"

    def _get_selection_key(self, batch_index: int) -> str:
        return get_file_key(f"{_STATE_PREFIX}/{self.format}/selected", batch_index)

    def _require_own_directory(self) -> None:
        """Raise `InputError` unless the directory is empty or an export in the same format."""
        if self.directory.has_key(f"{_STATE_PREFIX}/{self.format}"):
            return
        for key, *_ in self.directory.iter_files():
            if not key.startswith((".", f"{WORK_DIRECTORY}/")) or key.startswith(_STATE_PREFIX):
                raise InputError(
                    f"--out={self.directory} contains {key}, and is not an earlier export with "
                    f"format={self.format!r}. Specify a new or empty directory."
                )

    def _store_selection(self, database: duckdb.DuckDBPyConnection, data_url: str, batch_index: int) -> bool:
        """Store the selected images that are in no finished batch, and return whether there are any."""
        finished = read_table(self.directory, self._finished_table) or pa.table(
            {"stem": pa.array([], "string")}
        )
        database.register("finished", finished)
        database.execute(f"CREATE TEMP TABLE selection AS {_SELECTION}")  # `where` may be random
        [(selected_count,)] = database.sql("SELECT count(*) FROM selection").fetchall()
        new_rows = database.sql("FROM selection ANTI JOIN finished USING (stem) ORDER BY image")
        [(new_count,)] = new_rows.count("*").fetchall()
        self.existing_count = max(selected_count - new_count - self.image_count, 0)
        if not new_count:
            return False
        classes = [label for (label,) in database.sql(_CLASSES).fetchall()]
        batch = {"data": data_url, "classes": classes, "suffix": self._find_free_suffix(batch_index)}
        with tempfile.TemporaryDirectory(prefix="boxscore-") as temporary_directory:
            path, chunks = (
                Path(temporary_directory, "rows.parquet"),
                new_rows.to_arrow_reader(_ROWS_PER_CHUNK),
            )
            schema = chunks.schema.with_metadata({_BATCH_KEY: json.dumps(batch)})
            with pq.ParquetWriter(path, schema, compression="zstd") as writer:
                for chunk in chunks:
                    writer.write_batch(chunk)
            self.directory.upload_file(self._get_selection_key(batch_index), path)
        return True

    def _find_free_suffix(self, batch_index: int) -> str:
        suffixes = (f"-{index}" if index > 1 else "" for index in count(batch_index))
        keys = WRITERS[self.format].INDEX_KEYS
        return next(
            suffix
            for suffix in suffixes
            if not any(self.directory.has_key(key.format(suffix)) for key in keys)
        )

    def _write_batch(self, batch_index: int, *, is_resumed: bool) -> None:
        selection_key = self._get_selection_key(batch_index)
        with open_parquet(self.directory, selection_key) as file:
            batch = json.loads(file.schema_arrow.metadata[_BATCH_KEY])
            writer = WRITERS[self.format](self.directory, batch["classes"], batch["suffix"])
            readme = f"# Model-labelled annotations\n\n{NOTICE}\n\n{writer.INSTRUCTIONS}\n"
            create_file(self.directory, "README.md", readme.encode())
            paths = (
                map(PurePosixPath, self.directory.list_files(IMAGE_DIRECTORY)["path"].to_pylist())
                if is_resumed
                else ()
            )
            copier = _ImageCopier(
                ImageLoader(open_dataset_root(batch["data"])),
                self.directory,
                writer,
                {path.stem: path.name for path in paths},
            )
            images = SpilledTable(self._copy_images(file, copier))
        self.lease.confirm_ownership()
        if len(images):
            keys = writer.finish_batch(partial(_iter_rows, images))
            self.written_keys += [key for key in keys if key not in self.written_keys]
        stems = images.read_all(["stem"]).replace_schema_metadata()
        self.directory.write(get_file_key(self._finished_table, batch_index), to_parquet(stems))
        self.directory.remove_key(selection_key)

    def _copy_images(self, selection: pq.ParquetFile, copier: "_ImageCopier") -> Iterator[pa.Table]:
        """Yield the rows of `selection` whose image is in the export, with its `file_name`."""
        with (
            ThreadPoolExecutor(_THREAD_COUNT) as pool,
            show_progress("Exporting", selection.metadata.num_rows) as add_completed,
        ):
            for chunk in selection.iter_batches(_ROWS_PER_CHUNK):
                self.lease.confirm_ownership()
                rows, file_names = chunk.to_pylist(), []
                copies = prefetch_calls(
                    pool, (partial(copier.copy_image, row) for row in rows), _THREAD_COUNT
                )
                for row, wait_for_copy in zip(rows, copies, strict=True):
                    file_names.append(self._record_result(row, wait_for_copy()))
                    add_completed(1)
                images = pa.table(chunk).append_column("file_name", pa.array(file_names, pa.string()))
                yield images.filter(images["file_name"].is_valid())

    def _record_result(self, row: Row, result: str | LoadFailure) -> str | None:
        """Count the image of `row`, and return its file name, or None if it is skipped."""
        if isinstance(result, str):
            self.image_count, self.box_count = self.image_count + 1, self.box_count + len(row["boxes"])
            return result
        if result.kind == UNAVAILABLE:
            raise BoxscoreError(f"Cannot read {row['uri']}: {result.message}. Rerun the export to resume.")
        reason = _SKIP_REASONS.get(result.kind, "cannot be read")
        self.skip_counts[reason] += 1
        self.skip_examples.setdefault(reason, row["uri"])
        return None


@dataclass(frozen=True)
class _ImageCopier:
    loader: ImageLoader
    directory: Directory
    writer: AnnotationWriter
    existing_names: dict[str, str]
    """The files that an interrupted export has written, by stem."""

    def copy_image(self, row: Row) -> str | LoadFailure:
        """Write the image of `row` after its sidecar, and return its file name."""
        if file_name := self.existing_names.get(row["stem"]):
            return file_name
        result = self.loader.open(row).load(partial(convert_image, row["orientation"]), row["content_hash"])
        if isinstance(result, LoadFailure):
            return result
        suffix, data = result.decoded
        self.writer.write_sidecar(row)
        create_file(self.directory, f"{IMAGE_DIRECTORY}/{row['stem']}{suffix}", data)
        return row["stem"] + suffix


def _iter_rows(table: SpilledTable) -> Iterator[Row]:
    for batch in table.iter_batches():
        for chunk in batch.to_batches(_ROWS_PER_CHUNK):
            yield from chunk.to_pylist()
