"""The stage that fetches each image once to validate and hash it, and reads its annotations."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.schemas import MANIFEST, PROBLEMS, Problem
from boxscore.artifacts.tables import read_table, write_table
from boxscore.artifacts.training_images import SIGNATURE_TABLE
from boxscore.core.arrow import with_column
from boxscore.core.images import ImageMetadata, validate_image
from boxscore.core.progress import show_progress
from boxscore.core.spill import SpilledTable
from boxscore.datasets.annotations import AnnotationReader
from boxscore.datasets.failures import ARCHIVED, MISSING, UNREADABLE, classify_failure, describe_read_failure
from boxscore.datasets.loader import ImageLoader, LoadFailure, PendingImage
from boxscore.datasets.near_duplicates import SIGNATURE, compute_signature
from boxscore.datasets.source import Source
from boxscore.errors import BoxscoreError
from boxscore.runtime.executors import StageConfig, run_stage
from boxscore.runtime.tasks import RowStream
from boxscore.storage import Directory

CHECKED_ROWS = MANIFEST.append(pa.field("signature", SIGNATURE))
_CHECKED_SCHEMA = pa.schema(
    [*CHECKED_ROWS, ("problems", pa.list_(pa.struct(PROBLEMS))), ("labels", pa.list_(pa.string()))]
)
_LOCAL_SECONDS_PER_IMAGE, _REMOTE_SECONDS_PER_IMAGE = 0.0002, 0.001
_SIGNATURE_SECONDS_PER_IMAGE = 0.001

_Row = dict[str, Any]


def check_images(
    source: Source, entries: SpilledTable, *, with_signatures: bool = False
) -> tuple[SpilledTable, pa.Table, set[str]]:
    """Return the `CHECKED_ROWS` of the readable images (unordered), all problems, and all raw labels.

    An entry that already has a `content_hash` and an image size is not fetched. A failed read raises
    `BoxscoreError`, because omitting the image would change the dataset. An archived image is omitted with a
    problem, unless its entry `was_checked` by an earlier run. `with_signatures` applies to the labelled
    images that are fetched.
    """
    problems, labels = [PROBLEMS.empty_table()], set[str]()

    def iter_readable() -> Iterator[pa.Table]:
        stage = _CheckingStage(ImageLoader(source.root), source.annotation_reader, with_signatures)
        config = _build_stage_config(source.root, with_signatures=with_signatures)
        with show_progress("Checking", len(entries)) as advance:
            for batch in run_stage(stage, RowStream(entries.iter_batches(), len(entries)), config):
                if batch_problems := pc.list_flatten(batch["problems"]):
                    problems.append(pa.Table.from_struct_array(batch_problems).cast(PROBLEMS))
                labels.update(pc.list_flatten(batch["labels"]).unique().to_pylist())
                advance(len(batch))
                yield batch.select(CHECKED_ROWS.names).filter(batch["image"].is_valid()).cast(CHECKED_ROWS)

    rows = SpilledTable(iter_readable() if entries else (), CHECKED_ROWS)
    return rows, pa.concat_tables(problems), labels


class SignatureCache:
    """The signatures of a run's labelled images, so that a rerun fetches only new images to compare."""

    def __init__(self, output_directory: Directory) -> None:
        self._output_directory = output_directory
        self._updated: pa.Table | None = None

    def fill_signatures(self, root: Directory, rows: pa.Table) -> pa.Table:
        """Fill in the null signatures of the `CHECKED_ROWS` in `rows`, from the cache or else from `root`."""
        if stored := read_table(self._output_directory, SIGNATURE_TABLE):
            rows = _join_signatures(rows, stored, "content_hash")
        if missing := rows.select(["image", "version"]).filter(rows["signature"].is_null()):
            batches, config = [], _build_stage_config(root, with_signatures=True)
            with show_progress("Comparing", len(missing)) as advance:
                for batch in run_stage(_SignatureStage(ImageLoader(root)), missing, config):
                    batches.append(batch)
                    advance(len(batch))
            rows = _join_signatures(rows, pa.concat_tables(batches), "image")
        self._updated = rows.select(["content_hash", "signature"])
        return rows

    def save_signatures(self) -> None:
        if self._updated:
            write_table(self._output_directory, SIGNATURE_TABLE, self._updated)


def _join_signatures(rows: pa.Table, known: pa.Table, key: str) -> pa.Table:
    signatures = known["signature"].take(pc.index_in(rows[key], known[key]))
    return with_column(rows, "signature", pc.coalesce(rows["signature"], signatures))


def _build_stage_config(root: Directory, *, with_signatures: bool) -> StageConfig:
    seconds = _LOCAL_SECONDS_PER_IMAGE if root.is_local else _REMOTE_SECONDS_PER_IMAGE
    seconds += _SIGNATURE_SECONDS_PER_IMAGE if with_signatures else 0
    return StageConfig(batch_rows=128, seconds_per_row=seconds, io_bound=not root.is_local)


@dataclass(frozen=True)
class _SignatureStage:
    """Maps entries to `image` and `signature`. A failed read gives null: training reports it."""

    loader: ImageLoader

    def __call__(self, batch: pa.Table) -> pa.Table:
        results = (image.load(compute_signature) for image in self.loader.prefetch_images(batch.to_pylist()))
        signatures = [None if isinstance(result, LoadFailure) else result.decoded[1] for result in results]
        return pa.table({"image": batch["image"], "signature": pa.array(signatures, SIGNATURE)})


def _check_image(data: bytes, *, with_signature: bool) -> tuple[ImageMetadata, bytes | None]:
    return compute_signature(data) if with_signature else (validate_image(data), None)


@dataclass(frozen=True)
class _CheckingStage:
    """Maps entries to `_CHECKED_SCHEMA`. The row of a skipped image has only `problems`."""

    loader: ImageLoader
    annotation_reader: AnnotationReader
    with_signatures: bool

    def __call__(self, batch: pa.Table) -> pa.Table:
        """Only reads run in threads: threads that also decode spend a third of their time on the GIL."""
        entries = batch.to_pylist()
        images = self.loader.prefetch_images(entry for entry in entries if entry["content_hash"] is None)
        rows = [
            self._check_file(entry, next(images)) if entry["content_hash"] is None else entry
            for entry in entries
        ]
        reads: Iterable[Callable[[], _Row]] = (partial(self._read_annotations, row) for row in rows)
        if any(entry.get("annotation") for entry in entries):
            reads = self.loader.prefetcher(reads)
        return pa.Table.from_pylist([read() for read in reads], _CHECKED_SCHEMA)

    def _check_file(self, entry: _Row, image: PendingImage) -> _Row:
        with_signature = self.with_signatures and entry["labels_version"] is not None
        result = image.load(partial(_check_image, with_signature=with_signature))
        if isinstance(result, LoadFailure):
            if result.kind in (UNREADABLE, MISSING):
                return _build_skipped_row(entry, UNREADABLE, result.error)
            return _skip_archived_or_raise(entry, self.loader.root.get_uri(entry["image"]), result.error)
        metadata, signature = result.decoded
        entry |= {"content_hash": result.content_hash, "signature": signature, **metadata._asdict()}
        return entry | {"problems": result.list_problems(entry["image"])}

    def _read_annotations(self, row: _Row) -> _Row:
        if "image" not in row:
            return row
        metadata, labels = ImageMetadata(row["width"], row["height"], row["orientation"]), set[str]()
        try:
            objects, problems = self.annotation_reader.read(row, metadata, labels)
        except (OSError, MemoryError) as error:
            uri = self.loader.root.get_uri(row["image"])
            return _skip_archived_or_raise(row, f"{row['annotation']}, the label file of {uri}", error)
        return row | {
            "objects": objects,
            "problems": [*row.get("problems", ()), *problems],
            "labels": [*labels],
        }


def _skip_archived_or_raise(entry: _Row, uri: str, error: Exception) -> _Row:
    """Handle an `error` from reading `uri` that says nothing about the file's content."""
    if classify_failure(error) == ARCHIVED and not entry["was_checked"]:
        return _build_skipped_row(entry, ARCHIVED, error)
    if isinstance(error, OSError):
        raise BoxscoreError(describe_read_failure(uri, error)) from error
    raise BoxscoreError(f"Cannot check {uri}: {str(error) or 'out of memory'}") from error


def _build_skipped_row(entry: _Row, kind: str, error: Exception) -> _Row:
    return {"problems": [Problem(entry["image"], kind, "skipped", str(error))]}
