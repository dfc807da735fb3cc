"""Quick tests of interval coverage. benchmarks/evaluation.py measures it precisely."""

import numpy as np
import pyarrow as pa
import pytest
from support.results import generate_single_object_scene

from boxscore.artifacts.schemas import DETECTIONS, OBJECTS
from boxscore.evaluation.bootstrap import Bootstrap, Interval, Mean
from boxscore.evaluation.columns import GroundTruth, Predictions, Vocabulary
from boxscore.evaluation.match_results import match_batch
from boxscore.evaluation.metrics import METRICS


@pytest.mark.parametrize("image_count", [100, 1000])
def test_interval_of_a_skewed_mean_has_nominal_coverage(image_count):
    rng, bootstrap, covered = np.random.default_rng(0), Bootstrap(image_count), []
    for _ in range(1000):
        ious = rng.beta(8, 2, image_count) * (rng.random(image_count) > 0.05)
        _, low, high = Mean(np.where(rng.random(image_count) < 0.1, np.nan, ious)).compute_interval(bootstrap)
        covered.append(low <= 0.8 * 0.95 <= high)
    assert 0.93 <= np.mean(covered) <= 0.97


def test_resampled_map_has_the_variance_of_map_between_datasets():
    rng, bootstrap, maps, deviations = np.random.default_rng(0), Bootstrap(150), [], []
    for _ in range(80):
        (objects, predict), vocabulary = generate_single_object_scene(rng, 150), Vocabulary()
        predictions = Predictions.from_arrow(pa.array(predict(8), DETECTIONS), vocabulary)
        ground_truth = GroundTruth.from_arrow(pa.array(objects, OBJECTS), vocabulary)
        estimate = (
            METRICS["map"]
            .compute(match_batch(predictions, ground_truth, 0, 150).to_match_results(), bootstrap)
            .coco
        )
        maps.append(estimate.value)
        deviations.append(estimate.shifts.std())
    assert np.mean(deviations) == pytest.approx(np.std(maps), rel=0.2)


def test_map_interval_has_nominal_coverage_despite_rare_class_bias():
    """A detection is correct with a probability equal to its score, so the population AP is 5/12."""
    rng, image_count, intervals = np.random.default_rng(0), 120, []
    bootstrap, image, all_false = Bootstrap(image_count), np.arange(image_count), np.zeros(image_count, bool)
    box = np.tile([0.0, 0, 9, 9], (image_count, 1))
    for _ in range(100):
        label, score = rng.integers(20, size=image_count), rng.random(image_count)
        predictions = Predictions(image, label, score, box + 50 * (rng.random(image_count) > score)[:, None])
        match_results = match_batch(
            predictions,
            GroundTruth(image, label, box, all_false, all_false, np.full(image_count, 81)),
            0,
            image_count,
        ).to_match_results()
        intervals.append(METRICS["map"].compute(match_results, bootstrap).compute_interval(bootstrap))
    value, low, high = np.transpose(intervals)
    assert value.mean() > 5 / 12 + 0.03
    assert np.mean((low <= 5 / 12) & (high >= 5 / 12)) >= 0.93
    assert (high - low).mean() < 7 * value.std()


def test_one_image_or_none_gives_no_interval():
    assert Mean(np.array([0.5, np.nan])).compute_interval(Bootstrap(2)) == Interval(0.5)
    assert Mean(np.array([np.nan])).compute_interval(Bootstrap(1)) == Interval()
