"""Update the ground truth of stored prediction rows, without fetching their images."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.keyed_table import iter_file_groups, replace_rows
from boxscore.artifacts.lease import LeaseToken
from boxscore.artifacts.schemas import PREDICTIONS
from boxscore.core.arrow import iter_slices, with_column
from boxscore.datasets import Source
from boxscore.datasets.annotations import AnnotationReader
from boxscore.runtime.executors import RowStream, StageConfig
from boxscore.scoring.loading import LOADED_SCHEMA, Entry, attach_annotations, get_scoring_split
from boxscore.scoring.outages import OutageDetector, count_unavailable
from boxscore.scoring.pending import Action, PendingWork, get_action_column
from boxscore.scoring.row_writer import RowWriter, copy_labels
from boxscore.scoring.tables import (
    HAS_PROBLEMS,
    MANIFEST_FILE,
    PROBLEMS_FILE,
    find_scored_models,
    get_file_column,
    run_update,
)
from boxscore.scoring.writer import open_predictions

_MAX_CONCURRENT_READS = 32
_CONFIG = StageConfig(name="Relabel", batch_rows=8192, seconds_per_row=0.0003)
_STORED_COLUMNS = [name for name in LOADED_SCHEMA.names if name in PREDICTIONS.names]


def update_annotations(source: Source, work: PendingWork, writer: RowWriter, model_id: str) -> dict[str, str]:
    """Update the labels and attributes in the rows of `model_id` whose action is `RELABEL`.

    A row whose label file cannot be read is unchanged. Return the problem kind of each such image.
    """
    count, action = work.count_entries(model_id, Action.RELABEL), get_action_column(model_id)
    batches = (
        entries.filter(entries[action].to_numpy() == Action.RELABEL)
        for entries in work.entries.iter_batches()
    )
    stage = _RelabellingStage(OutageDetector(source.root), source.annotation_reader, writer, model_id)
    entries = RowStream(filter(len, batches), count)
    failures = run_update(stage, entries, _CONFIG, work.problems.directory, *source.directories)
    return {row["image"]: row["failure"] for table in failures for row in table.to_pylist()}


def invalidate_labels(lease: LeaseToken, images: pa.ChunkedArray) -> None:
    """Mark the labels of `images` as outdated in every model's rows of the leased directory."""
    for model_id in find_scored_models(lease.directory):
        open_predictions(lease.directory, model_id, lease).update_rows(
            images, lambda rows: with_column(rows, "labels_version", pa.repeat("outdated", len(rows)))
        )


@dataclass
class _RelabellingStage:
    """Updates the rows of pending entries, and returns the `image` and `failure` of those that failed."""

    outages: OutageDetector
    annotation_reader: AnnotationReader
    writer: RowWriter
    model_id: str

    def __call__(self, entries: pa.Table) -> pa.Table:
        table, failures = self.writer.predictions[self.model_id], []
        for file_index, file_entries in iter_file_groups(entries, get_file_column(self.model_id)):
            rows = table.read_rows(file_index, _STORED_COLUMNS)
            rows = rows.take(pc.index_in(file_entries["image"], rows["image"]))
            images = pa.concat_tables(self._read_labels(file_entries, rows))
            for name in {MANIFEST_FILE, PROBLEMS_FILE, HAS_PROBLEMS, "attributes"} & {*entries.column_names}:
                images = images.append_column(name, file_entries[name])
            has_failed = images["failure"].is_valid()
            recorded = images.filter(pc.or_(has_failed, pc.equal(images["status"], "ok")))
            self.writer.write_image_records(recorded, recorded["failure"].is_valid())
            if relabelled := images.filter(pc.invert(has_failed)):
                table.update_file(file_index, partial(_merge_labels, relabelled))
            failures.append(images.select(["image", "failure"]).filter(has_failed))
        return pa.concat_tables(failures)

    def _read_labels(self, entries: pa.Table, rows: pa.Table) -> Iterator[pa.Table]:
        """Yield the prediction `rows` as `LOADED_SCHEMA`, with the labels of the aligned `entries`."""
        relabel_row = partial(_relabel_row, self.annotation_reader)
        with ThreadPoolExecutor(_MAX_CONCURRENT_READS) as pool:
            slices = (iter_slices(table, self.outages.max_count) for table in (entries, rows))
            for parts in zip(*slices, strict=True):
                images = pa.Table.from_pylist(
                    [*pool.map(relabel_row, *(part.to_pylist() for part in parts))], LOADED_SCHEMA
                )
                self.outages.record_batch(len(images), count_unavailable(images), images["error"][-1].as_py())
                self.outages.require_no_outage()
                yield images


def _merge_labels(images: pa.Table, rows: pa.Table) -> pa.Table:
    return replace_rows(rows, copy_labels(images, rows.filter(pc.is_in(rows["image"], images["image"]))))


def _relabel_row(annotation_reader: AnnotationReader, entry: Entry, row: Entry) -> Entry:
    row |= {"labels_version": entry["labels_version"], "objects": None, "split": get_scoring_split(entry)}
    row["is_unchanged"] = True
    if row["status"] != "ok" or entry["labels_version"] is None:
        return row
    return attach_annotations(annotation_reader, entry, row)
