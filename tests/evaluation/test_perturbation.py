import numpy as np
import pytest

from boxscore.evaluation.columns import GroundTruth, Predictions
from boxscore.evaluation.perturbation import estimate_accuracy_loss, measure_agreement

THRESHOLDS = np.array([0.3])
BOX = np.array([100.0, 100, 200, 200])


def build_objects(count):
    flags = np.zeros(count, bool)
    return GroundTruth(
        np.arange(count), np.zeros(count, int), np.tile(BOX, (count, 1)), flags, flags, np.full(count, 1e4)
    )


def build_predictions(boxes, scores=None):
    count = len(boxes)
    scores = np.linspace(0.5, 0.9, count) if scores is None else scores
    return Predictions(np.arange(count), np.zeros(count, int), scores, boxes)


def estimate_loss(reference_boxes, perturbed_boxes):
    reference, perturbed = build_predictions(reference_boxes), build_predictions(perturbed_boxes)
    agreement, count = measure_agreement(reference, perturbed, THRESHOLDS), len(reference)
    return estimate_accuracy_loss(reference, perturbed, build_objects(count), count, THRESHOLDS, agreement)


@pytest.mark.parametrize(("noise_pixels", "is_within_limit"), [(0.3, True), (2, False)])
def test_the_estimate_on_a_small_sample_agrees_with_the_loss_on_a_large_one(noise_pixels, is_within_limit):
    rng = np.random.default_rng(0)
    reference = BOX + rng.normal(0, 5, (20_000, 4))
    perturbed = reference + rng.normal(0, noise_pixels, reference.shape)
    assert (max(estimate_loss(reference, perturbed)) < 0.002) == is_within_limit
    for start in range(0, 400, 40):
        sample = slice(start, start + 40)
        assert (max(estimate_loss(reference[sample], perturbed[sample])) < 0.002) == is_within_limit


def test_the_labels_overrule_the_prediction_for_a_systematic_error():
    reference = np.tile(BOX + np.array([0, 0, 10, 0]), (40, 1))
    perturbed = reference + np.array([0, 0, 0.5, 0])
    assert estimate_loss(reference, perturbed).mean_iou == pytest.approx(100 / 110 - 100 / 110.5)


def test_agreement_counts_lost_and_added_detections():
    both, first = (build_predictions(np.tile(BOX, (count, 1)), np.full(count, 0.6)) for count in (2, 1))
    assert measure_agreement(both, both, THRESHOLDS) == (1, 0)
    assert measure_agreement(both, first, THRESHOLDS) == pytest.approx((2 / 3, 0.2))
    assert measure_agreement(first, both, THRESHOLDS) == pytest.approx((2 / 3, 0.2))
    assert measure_agreement(first[:0], first[:0], THRESHOLDS).iou == 0
