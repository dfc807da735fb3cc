"""Match the stored rows of a model batch by batch, and keep the results out of core."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Self

import numpy as np
import pyarrow as pa

from boxscore.evaluation.coco import ClassRanking
from boxscore.evaluation.columns import ColumnBuffer, GroundTruth, Predictions, Vocabulary
from boxscore.evaluation.constant import fit_constant_baseline
from boxscore.evaluation.error_types import OutcomeCounts
from boxscore.evaluation.match_results import BatchMatches, MatchResults, add_failed_images, match_batch
from boxscore.evaluation.scratch import ColumnStore, Database, Partition
from boxscore.evaluation.selection import SPLITS, RankedImages
from boxscore.evaluation.thresholds import get_detection_thresholds

_IMAGES_PER_BLOCK = 4096


class ModelMatches:
    """One model's matches on all ranked images. Only `images`, a few numbers per image, is in memory."""

    def __init__(self, database: Database, batches: Iterator[BatchMatches]) -> None:
        first = next(batches)
        buffer = ColumnBuffer(first.images)
        self._prediction_matches = ColumnStore(database, first.prediction_matches)
        self._ground_truth_matches = ColumnStore(database, first.ground_truth_matches)
        self._outcomes = ColumnStore(database, first.outcomes)
        self.thresholded_predictions = ColumnStore(database, first.thresholded_predictions)
        """The only store that stays readable after the `with` block."""
        for batch in batches:
            buffer.append_columns(batch.images)
            self._prediction_matches.append_columns(batch.prediction_matches)
            self._ground_truth_matches.append_columns(batch.ground_truth_matches)
            self._outcomes.append_columns(batch.outcomes)
            self.thresholded_predictions.append_columns(batch.thresholded_predictions)
        images = buffer.to_columns()
        self.images = images[np.argsort(images.image, kind="stable")]
        pa.default_memory_pool().release_unused()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if error_type is None:  # an error may have invalidated the database
            for store in (self._prediction_matches, self._ground_truth_matches, self._outcomes):
                store.drop_table()

    def iter_results(self, partition: Partition) -> Iterator[tuple[int, MatchResults]]:
        """Yield each non-empty group of `partition` with the results on its images."""
        predictions = self._prediction_matches.sort_rows(partition, ["label"], "score DESC, image, rank")
        rankings, outcomes = defaultdict(list), defaultdict(list)
        for (group, label), objects in self._ground_truth_matches.sort_rows(partition, ["label"], "").items():
            if (ranking := ClassRanking(label, predictions[group, label], objects)).count_objects()[0]:
                rankings[group].append(ranking)
        for group, *counts in self._outcomes.count_rows(partition, ["kind", "label", "true_label"]):
            outcomes[group].append(counts)
        for group, image_indices in partition.iter_groups():
            images = replace(self.images[image_indices], image=np.arange(len(image_indices)))
            outcome_counts = OutcomeCounts(*np.array(outcomes[group], int).reshape(-1, 4).T)
            yield group, MatchResults(images, rankings[group], outcome_counts)


class Matcher:
    """Matches models to the ground truth of `images`."""

    def __init__(self, images: RankedImages) -> None:
        self.images, self.vocabulary = images, Vocabulary(images.class_names)
        self.blocks = Partition(np.arange(len(images)) // _IMAGES_PER_BLOCK)
        """Ranges of images that are small enough to process in memory."""
        self._object_counts = np.zeros(len(images), np.int32)
        label_counts, store = np.zeros(len(images.class_names), int), None
        for indices, rows in images.iter_rows(min(images.models), ["objects"]):
            objects = self._read_objects(indices, rows)
            self._object_counts[indices] = np.bincount(objects.image[~objects.ignore], minlength=len(indices))
            label_counts += np.bincount(objects.label[~objects.ignore], minlength=len(label_counts))
            objects = replace(objects, image=indices[objects.image])
            if store is None:
                store = ColumnStore(images.database, objects)
            else:
                store.append_columns(objects)
        assert store is not None
        self._objects = store.sort_rows(self.blocks)
        store.drop_table()
        self._most_frequent_label = int(label_counts.argmax()) if label_counts.any() else None
        splits_with_objects = images.split[(self._object_counts > 0) & (images.split >= 0)]
        self.split = SPLITS[splits_with_objects.min()] if len(splits_with_objects) else None
        """The split on which models are ranked, or None without objects."""

    def iter_blocks(self) -> Iterator[tuple[int, np.ndarray, GroundTruth]]:
        """Yield each of `blocks` with the indices of its images, and its objects."""
        for block, start in enumerate(range(0, len(self.images), _IMAGES_PER_BLOCK)):
            indices = np.arange(start, min(start + _IMAGES_PER_BLOCK, len(self.images)), dtype=np.int32)
            yield block, indices, self._objects[block,].read_all()

    def match_model(self, model: int) -> ModelMatches:
        """Match the stored rows of `images.models[model]`."""

        def iter_batches() -> Iterator[BatchMatches]:
            columns = ["threshold", "class_thresholds", "detections", "objects"]
            for indices, rows in self.images.iter_rows(model, columns):
                predictions = Predictions.from_arrow(rows["detections"], self.vocabulary)
                predictions = predictions[~self.images.failed[indices][predictions.image]]
                row_columns = dict(zip(rows.column_names, rows.columns, strict=True))
                thresholds = get_detection_thresholds(row_columns, predictions, self.vocabulary)
                yield self._match_batch(indices, predictions, self._read_objects(indices, rows), thresholds)

        return ModelMatches(self.images.database, iter_batches())

    def match_constant_baseline(self) -> ModelMatches:
        """Fit the constant baseline on `train`, or on `split` if there is none, and match its boxes."""
        split, sizes_wh = self.images.split, self.images.sizes_wh
        is_fitted = split == SPLITS.index("train")
        if not is_fitted.any():
            is_fitted = split == SPLITS.index(self.split)
        if not self._object_counts[is_fitted].any():
            is_fitted = np.ones(len(split), bool)
        chunks: Iterable[GroundTruth] = (
            replace(objects, image=indices[objects.image])[
                is_fitted[indices[objects.image]] & ~objects.ignore
            ]
            for _, indices, objects in self.iter_blocks()
        )
        constant = fit_constant_baseline(chunks, self._object_counts * is_fitted, sizes_wh.clip(min=1))

        def iter_batches() -> Iterator[BatchMatches]:
            for _, indices, objects in self.iter_blocks():
                predictions = constant.predict_boxes(
                    np.flatnonzero(~self.images.failed[indices]), sizes_wh[indices]
                )
                yield self._match_batch(indices, predictions, objects, thresholds=0)

        return ModelMatches(self.images.database, iter_batches())

    def _read_objects(self, image_indices: np.ndarray, rows: pa.RecordBatch) -> GroundTruth:
        objects = GroundTruth.from_arrow(rows["objects"], self.vocabulary)
        return objects[~self.images.has_unread_labels[image_indices][objects.image]]

    def _match_batch(
        self,
        indices: np.ndarray,
        predictions: Predictions,
        objects: GroundTruth,
        thresholds: np.ndarray | float,
    ) -> BatchMatches:
        matches = match_batch(predictions, objects, thresholds, len(indices))
        if self._most_frequent_label is not None:
            matches = add_failed_images(
                matches, self.images.has_unread_labels[indices], self._most_frequent_label
            )
        return matches.reindex_images(indices)
