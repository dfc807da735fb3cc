"""Build and store the rows of `predictions` for a model of another tool."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from boxscore.artifacts.execution import Execution
from boxscore.artifacts.keyed_table import MAX_FILE_BYTES, ROWS_PER_FILE
from boxscore.core.arrow import iter_slices, with_column
from boxscore.core.progress import log_message
from boxscore.core.thresholds import Thresholds
from boxscore.evaluation.coco import match_predictions
from boxscore.evaluation.coco_results import select_detections
from boxscore.evaluation.columns import GroundTruth, Predictions, Vocabulary, take_or_default
from boxscore.evaluation.rows import build_rows_from_predictions
from boxscore.evaluation.scratch import ColumnStore, Database, Partition
from boxscore.evaluation.thresholds import select_thresholds
from boxscore.scoring.writer import open_predictions
from boxscore.settings.score import MinScores, parse_min_scores
from boxscore.workflows.external.dataset import EvaluationDataset
from boxscore.workflows.external.interpretation import ResolvedResults

_IMAGES_PER_BATCH = 4096
_DEFAULT_THRESHOLD = 0.5
_EXECUTION_COLUMNS = ["scored_at", "execution_id"]


class RowBuilder:
    """Pairs the detections of `resolved` with the images that the mask `is_selected` (images,) marks."""

    def __init__(
        self,
        database: Database,
        resolved: ResolvedResults,
        dataset: EvaluationDataset,
        is_selected: np.ndarray,
    ) -> None:
        self.model, self._dataset, self._is_selected = resolved.model, dataset, is_selected
        self._vocabulary, store = Vocabulary(), ColumnStore(database, Predictions.create_empty())
        labels = self._vocabulary.encode_names(pa.array(resolved.classes, pa.string()))
        for entries in resolved.iter_entries(dataset):
            is_kept = take_or_default(dataset.is_readable, entries.image, False)
            store.append_columns(replace(entries, label=labels[entries.label])[is_kept])
        batch_sizes = [len(rows) for rows in self._iter_slices(["retry"])]
        self._entries = store.sort_rows(Partition(np.repeat(np.arange(len(batch_sizes)), batch_sizes)))
        store.drop_table()

    def select_thresholds(self, min_score: MinScores) -> Thresholds:
        """Fit thresholds on `val`, else on all labelled images outside `test`, unless `min_score` has one."""
        common, by_class = parse_min_scores(min_score)
        is_candidate = self._is_selected & self._dataset.is_labelled & ~self._dataset.get_split_mask("test")
        is_val = is_candidate & self._dataset.get_split_mask("val")
        if common is not None:
            thresholds = Thresholds(common)
        elif is_candidate.any():
            matches = (
                match_predictions(predictions, GroundTruth.from_arrow(images["objects"], self._vocabulary))
                for images, predictions in self._iter_batches(is_val if is_val.any() else is_candidate)
            )
            thresholds = select_thresholds(matches, self._vocabulary)
        else:
            thresholds = Thresholds(_DEFAULT_THRESHOLD)
            log_message(
                f"{self.model.name} uses the default threshold of {_DEFAULT_THRESHOLD}, because only test "
                "images are labelled and no threshold is fitted on them. Set another with --min-score."
            )
        return thresholds.override(by_class)

    def write_rows(self, thresholds: Thresholds, execution: Execution) -> None:
        """Upsert the batches that differ from the stored rows. Unchanged batches keep their `scored_at`."""
        name, model_id = self.model.name, self.model.model_id
        execution.models.append({"model": name, "model_id": model_id})
        table, new, changed = (
            open_predictions(execution.output_directory, model_id, execution.lease.token),
            0,
            0,
        )
        table.delete_rows_except(self._dataset.rows.read_all(["image"])["image"].filter(self._is_selected))

        def iter_changed_batches() -> Iterator[pa.Table]:
            nonlocal new, changed
            for images, predictions in self._iter_batches(self._is_selected):
                rows = build_rows_from_predictions(
                    images, predictions, self._vocabulary, model=name, model_id=model_id, threshold=thresholds
                )
                stored = pa.concat_tables([rows[:0], *table.iter_rows(rows["image"])]).sort_by("image")
                if not stored.drop_columns(_EXECUTION_COLUMNS).equals(rows.drop_columns(_EXECUTION_COLUMNS)):
                    new, changed = new + len(rows) - len(stored), changed + len(stored)
                    execution_ids = pa.repeat(pa.scalar(execution.execution_id, pa.string()), len(rows))
                    yield with_column(rows, "execution_id", execution_ids)

        for rows in _concat_to_file_size(iter_changed_batches()):
            table.upsert_rows(rows)
        execution.new, execution.changed = max(execution.new, new), max(execution.changed, changed)

    def _iter_slices(self, columns: list[str] | None = None) -> Iterator[pa.Table]:
        for rows in self._dataset.rows.iter_batches(columns):
            yield from iter_slices(rows, _IMAGES_PER_BATCH)

    def _iter_batches(self, mask: np.ndarray) -> Iterator[tuple[pa.Table, Predictions]]:
        """Yield the images that `mask` (images,) marks, with their detections."""
        start = 0
        for number, images in enumerate(self._iter_slices()):
            is_included, start = mask[start : start + len(images)], start + len(images)
            if is_included.any():
                entries = self._entries[number,].read_all()
                entries = replace(entries, image=(is_included.cumsum() - 1)[entries.image])[
                    is_included[entries.image]
                ]
                yield images.filter(is_included), select_detections(entries, self._dataset.detection_limit)


def _concat_to_file_size(batches: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Concatenate `batches` up to the size of a file, because each upsert rewrites one."""
    pending: list[pa.Table] = []
    for batch in batches:
        pending.append(batch)
        if len(rows := pa.concat_tables(pending)) >= ROWS_PER_FILE or rows.nbytes >= MAX_FILE_BYTES:
            pending = []
            yield rows
    if pending:
        yield pa.concat_tables(pending)
