"""The sink of scoring: a worker stores scored images in the files that the driver assigned to them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.keyed_table import KeyedTable, iter_file_groups, replace_rows
from boxscore.artifacts.schemas import MANIFEST, PREDICTIONS
from boxscore.core.arrow import with_column
from boxscore.datasets.annotations import ANNOTATION_PROBLEM_KINDS
from boxscore.datasets.failures import ARCHIVED, RETRYABLE_KINDS, UNREADABLE
from boxscore.evaluation.rows import recompute_matches
from boxscore.scoring.loading import get_unchanged_mask
from boxscore.scoring.outages import count_unavailable
from boxscore.scoring.stages import MODEL_PROBLEM_KINDS, get_seconds_column, is_problem_of_model
from boxscore.scoring.tables import (
    HAS_PROBLEMS,
    MANIFEST_FILE,
    PROBLEMS_BY_IMAGE,
    PROBLEMS_FILE,
    get_file_column,
)

WAS_ARCHIVED = "was_archived"
"""A column of pending entries: an earlier execution reported the image as archived."""
STARTED_AT, ENDED_AT = "started_at", "ended_at"
"""Columns of scored images: the Unix times of their batch, without the start-up of its worker."""
_LOADING_KINDS = {*ANNOTATION_PROBLEM_KINDS, *RETRYABLE_KINDS, UNREADABLE}
"""The problem kinds that loading reports, as opposed to inference."""


def get_reused_column(model_id: str) -> str:
    """Return the name of the summary column that says whether `model_id` kept a row without inference."""
    return f"reused {model_id}"


@dataclass(frozen=True)
class RowWriter:
    """Maps scored images, with their file columns, to a summary of one row. Repeating a call is harmless."""

    predictions: Mapping[str, KeyedTable]
    manifest: KeyedTable | None
    problems: KeyedTable
    execution_id: str

    def __call__(self, scored: pa.Table) -> pa.Table:
        is_skipped = _is_still_archived(scored)
        images = scored.filter(pc.invert(is_skipped)) if pc.any(is_skipped).as_py() else scored
        statuses = [images["status"], *(pc.struct_field(images[name], "status") for name in self.predictions)]
        has_error = reduce(pc.or_, (pc.equal(status, "error").fill_null(False) for status in statuses))
        is_failed = pc.and_not(has_error, images["is_unchanged"])
        # Predictions come last: they alone mark an image as done, so a crash in between repeats the rest.
        self.write_image_records(images, is_failed)
        for model_id, table in self.predictions.items():
            for file_index, file_images in iter_file_groups(images, get_file_column(model_id)):
                table.update_file(file_index, partial(self._merge_predictions, model_id, file_images))
        return self._summarize_batch(scored, images, is_failed)

    def write_image_records(self, images: pa.Table, is_failed: pa.ChunkedArray) -> None:
        """Store the problems and manifest rows of `images`, with `LOADED_SCHEMA` and file columns."""
        has_problems = pc.greater(pc.list_value_length(images["problems"]), 0).fill_null(False)
        if pc.any(mask := pc.or_(has_problems, images[HAS_PROBLEMS])).as_py():
            failed_in = pc.if_else(is_failed, self.execution_id, None)
            changed = images.append_column("failed_in", failed_in).filter(mask)
            for file_index, file_images in iter_file_groups(changed, PROBLEMS_FILE):
                self.problems.update_file(file_index, partial(self._merge_problems, file_images))
        if self.manifest:
            fetched = images.select([*MANIFEST.names, "status", MANIFEST_FILE])
            fetched = fetched.filter(pc.invert(_is_read_failure(images)))
            for file_index, rows in iter_file_groups(fetched, MANIFEST_FILE):
                self.manifest.upsert_rows(
                    file_index, rows.filter(pc.equal(rows["status"], "ok")), rows["image"]
                )

    def _merge_predictions(self, model_id: str, scored: pa.Table, stored: pa.Table) -> pa.Table | None:
        """Return a file's rows with those of `scored`. An unchanged image or a failed read keeps its own."""
        is_unchanged = get_unchanged_mask(scored, model_id)
        ok_images = stored["image"].filter(pc.equal(stored["status"], "ok"))
        is_kept = is_unchanged
        if pc.any(is_read_failure := _is_read_failure(scored)).as_py():
            is_kept = pc.or_(is_kept, pc.and_(is_read_failure, pc.is_in(scored["image"], ok_images)))
        rows = stored
        if pc.any(is_unchanged).as_py():
            unchanged = scored.filter(is_unchanged)
            kept_rows = stored.filter(pc.is_in(stored["image"], unchanged["image"]))
            rows = replace_rows(rows, copy_labels(unchanged, kept_rows, ("uri", "version")))
        if replacements := scored.filter(pc.invert(is_kept)) if pc.any(is_kept).as_py() else scored:
            new_rows = pa.Table.from_struct_array(replacements[model_id])
            new_rows = with_column(new_rows, "execution_id", pa.repeat(self.execution_id, len(new_rows)))
            if "attributes" in replacements.column_names:
                new_rows = with_column(new_rows, "attributes", replacements["attributes"])
            rows = replace_rows(rows, new_rows.cast(PREDICTIONS))
        return None if rows is stored else rows

    def _merge_problems(self, images: pa.Table, stored: pa.Table) -> pa.Table:
        """Return a file's rows with the problems of `images`, and the stored ones that still apply."""
        stored_by_image = {
            row["image"]: row["problems"]
            for row in stored.filter(pc.is_in(stored["image"], images["image"])).to_pylist()
        }
        is_kept = pc.or_(images["is_unchanged"], _is_read_failure(images)).to_pylist()
        new_rows = images.select(PROBLEMS_BY_IMAGE.names).to_pylist()
        for index, row in enumerate(new_rows):
            old_problems, current = stored_by_image.get(row["image"], []), row["problems"] or []
            if is_kept[index]:
                old_problems = [problem for problem in old_problems if problem["kind"] not in _LOADING_KINDS]
            elif old_problems:
                old_problems = self._select_other_model_problems(old_problems, images.slice(index, 1))
            row["problems"] = current + [problem for problem in old_problems if problem not in current]
        rows = pa.Table.from_pylist([row for row in new_rows if row["problems"]], PROBLEMS_BY_IMAGE)
        return replace_rows(stored, rows, images["image"])

    def _select_other_model_problems(
        self, problems: list[dict[str, str]], scored: pa.Table
    ) -> list[dict[str, str]]:
        """Return the `problems` of the models that have no new result in `scored`, which has one row."""
        rescored_names = [
            scored[model_id][0]["model"].as_py()
            for model_id in self.predictions
            if model_id in scored.column_names and not get_unchanged_mask(scored, model_id)[0].as_py()
        ]
        return [
            problem
            for problem in problems
            if problem["kind"] in MODEL_PROBLEM_KINDS and not is_problem_of_model(problem, rescored_names)
        ]

    def _summarize_batch(self, scored: pa.Table, written: pa.Table, is_failed: pa.ChunkedArray) -> pa.Table:
        new_count, unchanged_count = (_sum_values(written[name]) for name in ("is_new", "is_unchanged"))
        summary = {
            "row_count": len(scored),
            "new": new_count,
            "unchanged": unchanged_count,
            "changed": len(written) - new_count - unchanged_count,
            "failed": _sum_values(is_failed),
            "unavailable_count": count_unavailable(scored),
            "last_error": scored["error"][-1].as_py() or "",
            STARTED_AT: pc.min(scored[STARTED_AT]).as_py(),
            ENDED_AT: pc.max(scored[ENDED_AT]).as_py(),
            "seconds": _sum_values(scored["seconds"]),
            "row_bytes": max(scored[model_id].nbytes for model_id in self.predictions) / len(scored),
        }
        for model_id in self.predictions:
            summary[get_seconds_column(model_id)] = _sum_values(scored[get_seconds_column(model_id)])
            summary[get_reused_column(model_id)] = pc.any(get_unchanged_mask(scored, model_id)).as_py()
        return pa.Table.from_pylist([summary])


def _is_still_archived(images: pa.Table) -> pa.ChunkedArray:
    """Return which `images` were archived before. Each execution requests them, but only one fails."""
    is_archived = pc.equal(images["failure"], ARCHIVED).fill_null(False)
    return pc.and_(is_archived, images[WAS_ARCHIVED])


def copy_labels(images: pa.Table, rows: pa.Table, other_names: Sequence[str] = ()) -> pa.Table:
    """Return `rows`, matched again, with the labels, attributes and `other_names` of `images`."""
    indices = pc.index_in(rows["image"], images["image"])
    for name in ("labels_version", "split", "objects", "attributes", *other_names):
        if name in images.column_names:
            rows = with_column(rows, name, images[name].take(indices))
    return recompute_matches(rows) if rows else rows


def _is_read_failure(images: pa.Table) -> pa.ChunkedArray:
    return pc.is_in(images["failure"], pa.array(RETRYABLE_KINDS))


def _sum_values(values: pa.ChunkedArray) -> float:
    return pc.sum(values, min_count=0).as_py()
