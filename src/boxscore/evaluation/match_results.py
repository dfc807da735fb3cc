"""Reduce a batch of detections to the match results from which metrics are computed."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from boxscore.evaluation.coco import (
    SIZES,
    ClassRanking,
    Curves,
    GroundTruthMatches,
    PredictionMatches,
    build_class_rankings,
    compute_curves,
    match_predictions,
)
from boxscore.evaluation.columns import Columns, GroundTruth, Predictions, take_or_default
from boxscore.evaluation.error_types import FOUND, NOT_FOUND, OutcomeCounts, Outcomes, classify_outcomes
from boxscore.evaluation.matching import compute_localization


@dataclass(frozen=True)
class ImageMetrics(Columns):
    image: np.ndarray
    iou: np.ndarray  # NaN without objects
    correct: np.ndarray
    count: np.ndarray  # of the detections above the threshold
    true_label: np.ndarray  # of the object that decides `correct`, or -1
    true_positive_count: np.ndarray
    detection_count: np.ndarray  # `count` without the detections that match an ignored object
    object_count: np.ndarray


@dataclass(frozen=True)
class MatchResults:
    """One model's match results on a set of images. Every `image` column indexes `images`."""

    images: ImageMetrics
    rankings: list[ClassRanking]
    outcomes: OutcomeCounts

    @cached_property
    def curves(self) -> Curves:
        return compute_curves(self.rankings)


class BatchMatches(NamedTuple):
    """The matches in a batch of images. Every field has an `image` column.

    `ground_truth_matches.matched_prediction_index` is -1 unless that detection is above the threshold.
    """

    images: ImageMetrics
    prediction_matches: PredictionMatches
    ground_truth_matches: GroundTruthMatches
    outcomes: Outcomes
    thresholded_predictions: Predictions

    def reindex_images(self, new_indices: np.ndarray) -> "BatchMatches":
        """Replace image index `i` with `new_indices[i]`."""
        parts: list[Any] = [replace(part, image=new_indices.astype(np.int32)[part.image]) for part in self]
        return BatchMatches(*parts)

    def to_match_results(self) -> MatchResults:
        """Rank the detections in memory, for a batch that holds all images."""
        rankings = build_class_rankings(self.prediction_matches, self.ground_truth_matches)
        return MatchResults(self.images, rankings, OutcomeCounts.from_outcomes(self.outcomes))


def match_batch(
    predictions: Predictions, objects: GroundTruth, thresholds: np.ndarray | float, image_count: int
) -> BatchMatches:
    """Match `predictions` to `objects`. `thresholds` has the threshold of each prediction, or of all."""
    is_above_threshold = predictions.score >= thresholds
    thresholded, valid_objects = predictions[is_above_threshold], objects.drop_ignored()
    prediction_matches, ground_truth_matches = match_predictions(predictions, objects)
    ground_truth_matches = ground_truth_matches[~objects.ignore]
    matched_index = ground_truth_matches.matched_prediction_index
    is_matched = take_or_default(is_above_threshold, matched_index, False)
    false_positives = predictions[is_above_threshold & prediction_matches.get_flags_at_iou50()[1]]
    outcomes = classify_outcomes(false_positives, valid_objects, is_matched)
    localization = compute_localization(thresholded, valid_objects, image_count)

    def count_by_image(image: np.ndarray) -> np.ndarray:
        return np.bincount(image, minlength=image_count).astype(np.int32)

    images = ImageMetrics(
        np.arange(image_count),
        localization.iou,
        localization.correct,
        count_by_image(thresholded.image),
        take_or_default(valid_objects.label, localization.object_index, -1),
        count_by_image(outcomes.image[outcomes.kind == FOUND]),
        count_by_image(outcomes.image[outcomes.label >= 0]),
        count_by_image(valid_objects.image),
    )
    ground_truth_matches = replace(
        ground_truth_matches, matched_prediction_index=np.where(is_matched, matched_index, -1)
    )
    return BatchMatches(images, prediction_matches, ground_truth_matches, outcomes, thresholded)


def add_failed_images(matches: BatchMatches, has_unread_labels: np.ndarray, label: int) -> BatchMatches:
    """Count each image that failed before its labels were read as one missed object of class `label`.

    `has_unread_labels` (images,) marks these images.
    """
    image = np.flatnonzero(has_unread_labels)
    labels, no_index = np.full(len(image), label, np.int32), np.full(len(image), -1)
    is_counted = np.tile(np.arange(len(SIZES)) == 0, (len(image), 1))
    metrics = matches.images
    return matches._replace(
        images=replace(
            metrics,
            iou=np.where(has_unread_labels, 0, metrics.iou),
            correct=np.where(has_unread_labels, 0, metrics.correct),
            true_label=np.where(has_unread_labels, label, metrics.true_label),
            object_count=metrics.object_count + has_unread_labels,
        ),
        ground_truth_matches=GroundTruthMatches.concat_parts(
            [matches.ground_truth_matches, GroundTruthMatches(image, labels, is_counted, no_index)]
        ),
        outcomes=Outcomes.concat_parts(
            [matches.outcomes, Outcomes(image, np.full(len(image), NOT_FOUND), no_index, labels)]
        ),
    )
