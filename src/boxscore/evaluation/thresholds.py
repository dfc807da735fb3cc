"""Select a score threshold for each class, and look up the thresholds of stored rows."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from boxscore.core.boxes import MIN_STORED_SCORE
from boxscore.core.thresholds import Thresholds
from boxscore.evaluation.coco import GroundTruthMatches, PredictionMatches
from boxscore.evaluation.columns import Predictions, Vocabulary
from boxscore.evaluation.matching import compute_group_ids

_CANDIDATES = np.arange(MIN_STORED_SCORE, 1, 0.01).round(2)
_F1_TOLERANCE = 0.01
_PRIOR_IMAGE_COUNT = 50
"""A class that occurs in this many images gets the mean of its own and the common threshold."""


def select_thresholds(
    batches: Iterable[tuple[PredictionMatches, GroundTruthMatches]], vocabulary: Vocabulary
) -> Thresholds:
    """Select the thresholds that maximize F1 at IoU 0.5 over all classes.

    A class's own optimum is noisy if few images contain the class, so it is shrunk towards the common one.
    """
    # Per class: the true and the false positives at each candidate, and the objects and their images.
    positives = defaultdict[int, np.ndarray](lambda: np.zeros((2, len(_CANDIDATES))))
    supports = defaultdict[int, np.ndarray](lambda: np.zeros(2))
    for prediction_matches, ground_truth_matches in batches:
        for index, mask in enumerate(prediction_matches.get_flags_at_iou50()):
            labels, scores = prediction_matches.label[mask], prediction_matches.score[mask]
            for label in np.unique(labels).tolist():
                ordered = np.sort(scores[labels == label])
                positives[label][index] += len(ordered) - np.searchsorted(ordered, _CANDIDATES)
        objects = ground_truth_matches[ground_truth_matches.is_counted[:, 0]]
        for label in np.unique(objects.label).tolist():
            images = objects.image[objects.label == label]
            supports[label] += len(images), len(np.unique(images))

    true_positives, false_positives = sum(positives.values(), np.zeros((2, len(_CANDIDATES))))
    object_count = sum(count for count, _ in supports.values())
    f1 = 2 * true_positives / (true_positives + false_positives + object_count).clip(min=1)
    if not f1.any():
        return Thresholds(MIN_STORED_SCORE)
    common = _select_candidate(f1, _F1_TOLERANCE * f1.max())
    if len(supports) == 1:
        return Thresholds(common)

    by_class = {}
    for label, (object_count, image_count) in supports.items():
        # F1 is a ratio of sums over classes, so its maximum also maximizes this term of each class.
        gain = 2 * positives[label][0] - f1.max() * positives[label].sum(axis=0)
        if gain.max() > 0:
            optimum = _select_candidate(gain, _F1_TOLERANCE * f1.max() * 2 * object_count)
            weight = image_count / (image_count + _PRIOR_IMAGE_COUNT)
            by_class[vocabulary.names[label]] = round(float(common + weight * (optimum - common)), 2)
    return Thresholds(common, {name: value for name, value in sorted(by_class.items()) if value != common})


def _select_candidate(objective: np.ndarray, tolerance: float) -> float:
    """Return the lower quartile of the candidates whose `objective` is within `tolerance` of the maximum.

    The maximum itself tends to lie just below a true positive's score, which reduces recall on new images.
    """
    candidates = _CANDIDATES[objective >= objective.max() - tolerance]
    return float(candidates[len(candidates) // 4])


def get_detection_thresholds(
    rows: Mapping[str, pa.Array | pa.ChunkedArray], predictions: Predictions, vocabulary: Vocabulary
) -> np.ndarray:
    """Return the threshold of each of `predictions`, from `threshold` and `class_thresholds` of `rows`."""
    thresholds = rows["threshold"].to_numpy()[predictions.image]
    if (maps := rows.get("class_thresholds")) is None:
        return thresholds
    lists = maps.cast(pa.list_(pa.struct({"key": pa.string(), "value": pa.float64()})))
    lists = lists.combine_chunks() if isinstance(lists, pa.ChunkedArray) else lists
    entries = lists.flatten()
    keys = (pc.list_parent_indices(lists).to_numpy() << 32) + vocabulary.encode_names(entries.field("key"))
    indices = pc.index_in(pa.array(compute_group_ids(predictions, by_class=True)), pa.array(keys))
    return pc.coalesce(entries.field("value").take(indices), pa.array(thresholds)).to_numpy()
