"""The scoring pipeline: find the pending images, run the models on each one once, and write the rows."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.execution import Execution
from boxscore.artifacts.model_cards import StoredModel
from boxscore.core.progress import log_message
from boxscore.core.thresholds import Thresholds
from boxscore.datasets import Source
from boxscore.datasets.annotations import find_unverified_labels
from boxscore.datasets.failures import ARCHIVED
from boxscore.runtime.executors import select_executor, select_stage_executor
from boxscore.scoring.annotation_updates import invalidate_labels, update_annotations
from boxscore.scoring.counts import count_unrecorded_rows, track_new_rows
from boxscore.scoring.migration import upgrade_predictions
from boxscore.scoring.pending import Action, PendingWork
from boxscore.scoring.placement import measure_decoding_cost, plan_scoring, should_use_gpu
from boxscore.scoring.row_writer import RowWriter
from boxscore.scoring.scoring_pass import ScoringPass
from boxscore.scoring.tables import rewrite_files
from boxscore.scoring.thresholds import apply_thresholds, get_thresholds
from boxscore.scoring.version_updates import update_versions
from boxscore.scoring.writer import load_stored_problems, restore_manifest
from boxscore.settings.score import MinScores
from boxscore.storage import ConflictError, Directory

_MAX_WRITE_ATTEMPTS = 3
_ROW_BYTES_PER_SLOT = 16  # a detection takes about 40 bytes, and most output slots stay empty


def score_images(
    source: Source,
    models: Sequence[StoredModel],
    output_directory: Directory,
    execution: Execution,
    *,
    min_score: MinScores = None,
    write_manifest: bool = False,
    compiled: bool = False,
    earlier_model_ids: Mapping[str, Sequence[str]] | None = None,
) -> pa.Table:
    """Bring `predictions` up to date for `source` and `models`, and update the counts of `execution`.

    Return the problems of all images in `output_directory`, including those of earlier executions. With
    `write_manifest`, also write a `manifest` row for each image that is read. `PendingWork` describes
    `earlier_model_ids`.
    """
    execution.models = [_describe_model(model) for model in models]
    execution.start_writing()
    upgrade_predictions(output_directory)
    if not models:
        return load_stored_problems(output_directory)
    models_by_id = {model.card.model_id: model for model in models}
    thresholds = {model_id: get_thresholds(model, min_score) for model_id, model in models_by_id.items()}
    find_work = partial(
        PendingWork,
        source,
        thresholds,
        output_directory,
        lease=execution.lease.token,
        with_manifest=write_manifest,
        earlier_model_ids=earlier_model_ids,
    )
    for remaining_attempts in reversed(range(_MAX_WRITE_ATTEMPTS)):
        try:
            problems = load_stored_problems(output_directory)
            if len(unverified_images := find_unverified_labels(problems)):
                invalidate_labels(
                    execution.lease.token, source.select_entries(unverified_images, ["image"])["image"]
                )
            archived_images = problems["path"].filter(pc.equal(problems["kind"], ARCHIVED))
            job = _ScoringJob(source, models_by_id, thresholds, execution, compiled, archived_images)
            job.update_predictions(find_work)
            break
        except ConflictError:  # a late write by a process that had lost the lease
            if not remaining_attempts:
                raise
    return load_stored_problems(output_directory)


def describe_work(
    source: Source,
    models: Sequence[StoredModel],
    execution: Execution,
    earlier_model_ids: Mapping[str, Sequence[str]] | None = None,
) -> str:
    """Return one line per model, with the number of images to score and the compute resources."""
    thresholds = {model.card.model_id: model.card.thresholds for model in models}
    work = (
        None
        if execution.clears_results
        else PendingWork(source, thresholds, execution.output_directory, earlier_model_ids=earlier_model_ids)
    )
    lines, listed_count = [], source.image_count
    for model in models:
        count = (
            work.count_entries(model.card.model_id, Action.RESCORE, Action.SCORE_NEW)
            if work
            else listed_count
        )
        sample = next(work.entries.iter_batches() if work else source.iter_entries())
        cost = measure_decoding_cost(source.root, model.card.preprocessing, sample, count)
        resources = select_executor().describe_resources(
            on_gpu=should_use_gpu(model, listed_count, count, cost)
        )
        lines.append(f"{model.card.name}: {count:,} of {listed_count:,} images to score, on {resources}")
    return "\n".join(lines)


@dataclass
class _ScoringJob:
    """One attempt to update the rows of `models`, which, like `thresholds`, is keyed by model id."""

    source: Source
    models: Mapping[str, StoredModel]
    thresholds: Mapping[str, Thresholds]
    execution: Execution
    compiled: bool
    archived_images: pa.ChunkedArray
    """The images that an earlier execution reported as archived."""

    def update_predictions(self, find_work: Callable[[], PendingWork]) -> None:
        """Apply changed thresholds, then changed labels, and then score the new and changed images."""
        work = find_work()
        if work.needs_repair:
            self._repair_stored_rows(work)
            work = find_work()  # a threshold can change `retry`
        if work.unverified_count and (unchanged_count := update_versions(self.source, work)):
            self.execution.unchanged += unchanged_count
            work = find_work()
        # If the lease is still held, no later execution wrote rows between the listing and the comparison.
        self.execution.lease.confirm_ownership()
        row_counts = {model_id: allocator.row_count for model_id, allocator in work.predictions.items()}
        count_unrecorded_rows(self.execution, row_counts)
        self._update_labels(work)
        pa.default_memory_pool().release_unused()  # frees the buffers of the listing and the comparison
        started = time.monotonic()
        for model_ids, image_count in work.count_groups().items():
            new_counts = work.count_new_rows(model_ids)
            with (
                track_new_rows(self.execution, model_ids[-1], row_counts[model_ids[-1]])
                if new_counts.total()
                else nullcontext()
            ):
                self._score_group(work, model_ids, image_count)
            for model_id, count in new_counts.items():
                row_counts[model_id] += count
            scored_count = self.execution.new + self.execution.changed
            self.execution.images_per_second = scored_count / (time.monotonic() - started)

    def _repair_stored_rows(self, work: PendingWork) -> None:
        """Apply changed thresholds, and rebuild the rows of a lost `manifest` file."""
        for model_id, allocator in work.predictions.items():
            if file_indices := work.files_to_rematch[model_id]:
                name = self.models[model_id].card.name
                log_message(f"{name}: new thresholds for {allocator.row_count:,} stored rows")
                rewrite_files(
                    allocator.table, file_indices, partial(apply_thresholds, self.thresholds[model_id])
                )
            if work.manifest and (lost_rows := work.lost_manifest_rows[model_id]):
                restore_manifest(work.manifest, allocator.table, pa.concat_tables(lost_rows))

    def _update_labels(self, work: PendingWork) -> None:
        """Update the stored labels, and the counts of `execution`.

        A failed read counts as changed and failed, unless it was already reported as archived. A successful
        read counts as unchanged.
        """
        failures: dict[str, str] = {}
        for model_id, model in self.models.items():
            if count := work.count_entries(model_id, Action.RELABEL):
                log_message(f"{model.card.name}: new labels for {count:,} stored rows")
                failures |= update_annotations(
                    self.source, work, self._create_writer(work, [model_id]), model_id
                )
        reported_archived_images = set(self.archived_images.to_pylist()) if failures else set()
        failed_count = sum(
            kind != ARCHIVED or image not in reported_archived_images for image, kind in failures.items()
        )
        read_count = sum(count for actions, count in work.action_counts.items() if Action.RELABEL in actions)
        self.execution.changed += failed_count
        self.execution.failed += failed_count
        self.execution.unchanged += read_count - len(failures)

    def _score_group(self, work: PendingWork, model_ids: Sequence[str], image_count: int) -> None:
        executor = select_executor()
        executor.validate_paths(*self.source.directories)
        stage, config = plan_scoring(
            self.source.root,
            self.source.annotation_reader,
            [self.models[model_id] for model_id in model_ids],
            [self.thresholds[model_id] for model_id in model_ids],
            sample=next(work.iter_group(model_ids)),
            listed_count=self.source.image_count,
            pending_count=image_count,
            compiled=self.compiled,
        )
        if select_stage_executor(config, image_count).is_distributed:
            log_message(f"Scoring on {executor.describe_resources(on_gpu=bool(config.workers_per_gpu))}")
        for model_id in model_ids:
            # The first files are reserved before any row is measured, and crowded images have large rows.
            if not (allocator := work.predictions[model_id]).row_count:
                slot_count = self.models[model_id].card.network.get("max_detections", 0)
                allocator.row_bytes = max(allocator.row_bytes, slot_count * _ROW_BYTES_PER_SLOT)
        writer = self._create_writer(work, model_ids)
        scoring_pass = ScoringPass(self.source.root, work, writer, self.execution, self.archived_images)
        scoring_pass.run_stage(stage, config, image_count)

    def _create_writer(self, work: PendingWork, model_ids: Sequence[str]) -> RowWriter:
        return RowWriter(
            {model_id: work.predictions[model_id].table for model_id in model_ids},
            work.manifest.table if work.manifest else None,
            work.problems,
            self.execution.execution_id,
        )


def _describe_model(model: StoredModel) -> dict[str, Any]:
    card_fields = model.card.model_dump(include={"model_id", "parameters", "train_seconds", "latency_ms"})
    return {"model": model.card.name, "run": model.run.url, "images_per_second": None, **card_fields}
