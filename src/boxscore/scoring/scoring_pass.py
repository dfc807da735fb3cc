"""One pass of a set of models over their pending images. Workers score and write, and the driver counts."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.execution import Execution
from boxscore.artifacts.keyed_table import ROWS_PER_FILE, KeyedTable
from boxscore.core.arrow import with_column
from boxscore.core.progress import show_progress
from boxscore.core.spill import iter_rebatched
from boxscore.runtime.executors import RowStream, Sink, StageConfig, run_stage
from boxscore.runtime.metrics import ScoringMetrics
from boxscore.runtime.worker_process import Stage
from boxscore.scoring.loading import (
    METADATA_COLUMNS,
    STORED_METADATA,
    compute_reuse_keys,
    get_reuse_key_column,
)
from boxscore.scoring.outages import OutageDetector, count_unavailable
from boxscore.scoring.pending import PendingWork, get_action_column
from boxscore.scoring.row_writer import ENDED_AT, STARTED_AT, WAS_ARCHIVED, RowWriter, get_reused_column
from boxscore.scoring.stages import get_seconds_column
from boxscore.scoring.tables import (
    EARLIER_FILE,
    EARLIER_MODEL_ID,
    HAS_PROBLEMS,
    MANIFEST_FILE,
    PROBLEMS_FILE,
    get_file_column,
    has_atomic_writes,
)
from boxscore.storage import Directory

MAX_ROWS_PER_WRITE = 16_384
_RESERVED_ROWS = 2 * ROWS_PER_FILE  # a multiple, so that every file is full
_SECONDS_BETWEEN_COUNTS = 10.0
_REUSE_COLUMNS = ("image", "status", "retry", *METADATA_COLUMNS)


@dataclass
class ScoringPass:
    """Scores the entries of `work` that need exactly the models of `writer`."""

    root: Directory
    work: PendingWork
    writer: RowWriter
    execution: Execution
    archived_images: pa.ChunkedArray
    """The images that an earlier execution reported as archived."""

    def run_stage(self, stage: Stage, config: StageConfig, image_count: int) -> None:
        """Run the scoring `stage` on the `image_count` entries, and update the counts and throughputs."""
        model_ids, outages = [*self.writer.predictions], OutageDetector(self.root)
        carried_columns = [MANIFEST_FILE, PROBLEMS_FILE, HAS_PROBLEMS, WAS_ARCHIVED, "attributes"]
        carried_columns += map(get_file_column, self.work.predictions)
        directory = self.execution.output_directory
        workers_write = has_atomic_writes(directory)
        sink = Sink(
            name="Write",
            stage=self.writer if workers_write else _return_rows,
            max_rows=MAX_ROWS_PER_WRITE,
            needs_driver_node=directory.is_local,
        )
        outputs = run_stage(
            _WorkerStage(stage, carried_columns, OutageDetector(self.root)),
            RowStream(self._iter_entries(), image_count),
            replace(config, name="Score", sink=sink),
        )
        summaries = outputs if workers_write else map(self.writer, outputs)
        timer, next_count_time = _ThroughputTimer(model_ids), 0.0
        metrics = ScoringMetrics(directory.url)
        with show_progress("Scoring", image_count) as advance, closing(outputs):
            for summary in (row for table in summaries for row in table.to_pylist()):
                for name in ("new", "changed", "unchanged", "failed"):
                    setattr(self.execution, name, getattr(self.execution, name) + summary[name])
                if time.monotonic() >= next_count_time:  # the process may be killed before it finishes
                    self.execution.record_status("unfinished")
                    next_count_time = time.monotonic() + _SECONDS_BETWEEN_COUNTS
                for model_id in model_ids:
                    self.work.predictions[model_id].row_bytes = summary["row_bytes"]
                timer.record_summary(summary)
                metrics.record_batch(
                    summary["new"] + summary["changed"], summary["failed"], summary["unchanged"]
                )
                outages.record_batch(
                    summary["row_count"], summary["unavailable_count"], summary["last_error"]
                )
                outages.require_no_outage()
                advance(summary["row_count"])
        for description in self.execution.models:
            if description["model_id"] in timer.measured_model_ids and not description["images_per_second"]:
                seconds = timer.estimate_model_seconds(description["model_id"])
                description["images_per_second"] = image_count / seconds

    def _iter_entries(self) -> Iterator[pa.Table]:
        """Yield the entries, each with a file in every table. Files are reserved only as they are needed."""
        model_ids = [*self.writer.predictions]
        for entries in iter_rebatched(self.work.iter_group(model_ids), _RESERVED_ROWS):
            planning_columns = {
                *map(get_action_column, self.work.predictions),
                EARLIER_MODEL_ID,
                EARLIER_FILE,
            }
            entries = entries.drop_columns([*planning_columns.intersection(entries.column_names)])
            if self.work.has_stored_entries:
                entries = _append_reuse_keys(dict(self.writer.predictions), entries)
            for model_id in model_ids:
                entries = self.work.predictions[model_id].assign_files(entries, get_file_column(model_id))
            if self.work.manifest:
                entries = self.work.manifest.assign_files(entries, MANIFEST_FILE)
            problem_files = pc.coalesce(entries[PROBLEMS_FILE], entries[get_file_column(model_ids[0])])
            was_archived = pc.and_not(pc.is_in(entries["image"], self.archived_images), entries["is_new"])
            yield with_column(entries, PROBLEMS_FILE, problem_files).append_column(WAS_ARCHIVED, was_archived)


@dataclass
class _WorkerStage:
    """Runs the scoring `stage`, and adds the columns of the entries that `RowWriter` needs to its output."""

    stage: Stage
    carried_columns: Sequence[str]
    outages: OutageDetector
    """Stops a long task during an outage, before the driver has any summary of it."""

    def __call__(self, entries: pa.Table) -> pa.Table:
        self.outages.require_no_outage()
        carried_columns = [name for name in self.carried_columns if name in entries.column_names]
        scored = self.stage(entries.drop_columns(carried_columns))
        self.outages.record_batch(len(scored), count_unavailable(scored), scored["error"][-1].as_py())
        seconds_columns = [name for name in scored.column_names if name.partition(" ")[0] == "seconds"]
        end_time = time.time()
        start_time = end_time - sum(pc.sum(scored[name]).as_py() for name in seconds_columns)
        times = {STARTED_AT: pa.repeat(start_time, len(scored)), ENDED_AT: pa.repeat(end_time, len(scored))}
        for name, values in ({name: entries[name] for name in carried_columns} | times).items():
            scored = scored.append_column(name, values)
        return scored


def _return_rows(scored: pa.Table) -> pa.Table:
    return scored


def _append_reuse_keys(tables: dict[str, KeyedTable], entries: pa.Table) -> pa.Table:
    """Add each model's reuse keys and `STORED_METADATA`, so that unchanged bytes keep their rows."""
    stored_by_model = [
        _read_stored_rows(table, entries, get_file_column(name)) for name, table in tables.items()
    ]
    keys_by_model = [*map(compute_reuse_keys, stored_by_model)]
    is_reusable = pc.equal(stored_by_model[0]["status"], "ok")
    for model_id, keys in zip(tables, keys_by_model, strict=True):
        entries = entries.append_column(get_reuse_key_column(model_id), keys)
        is_reusable = pc.and_(is_reusable, pc.equal(keys, keys_by_model[0]))
    metadata = stored_by_model[0].select(METADATA_COLUMNS).to_struct_array()
    return entries.append_column(STORED_METADATA, pc.if_else(is_reusable, metadata, None))


def _read_stored_rows(table: KeyedTable, entries: pa.Table, file_column: str) -> pa.Table:
    """Return the `_REUSE_COLUMNS` of each of `entries`, with nulls if it has no row."""
    parts = [table.schema.empty_table().select(_REUSE_COLUMNS)]
    for file_index in pc.unique(entries[file_column].drop_null()).to_pylist():
        rows = table.read_rows(file_index, _REUSE_COLUMNS)
        images = entries["image"].filter(pc.equal(entries[file_column], file_index))
        parts.append(rows.filter(pc.is_in(rows["image"], images)))
    stored = pa.concat_tables(parts)
    return stored.take(pc.index_in(entries["image"], stored["image"]))


class _ThroughputTimer:
    """Divides the wall time of a pass, excluding worker start-up, between loading and each model."""

    def __init__(self, model_ids: list[str]) -> None:
        self.measured_model_ids = self._model_ids = model_ids
        """The models that ran on every image. Skipped inference would overstate the throughput."""
        self._busy_seconds: Counter[str] = Counter()
        self._started, self._ended = float("inf"), 0.0

    def record_summary(self, summary: dict[str, Any]) -> None:
        self._started, self._ended = (
            min(self._started, summary[STARTED_AT]),
            max(self._ended, summary[ENDED_AT]),
        )
        for column in ("seconds", *map(get_seconds_column, self._model_ids)):
            self._busy_seconds[column] += summary[column]
        self.measured_model_ids = [
            model_id for model_id in self.measured_model_ids if not summary[get_reused_column(model_id)]
        ]

    def estimate_model_seconds(self, model_id: str) -> float:
        """Estimate the wall time of the pass if it had run only `model_id`."""
        fraction = (
            self._busy_seconds["seconds"] + self._busy_seconds[get_seconds_column(model_id)]
        ) / self._busy_seconds.total()
        return fraction * (self._ended - self._started)
