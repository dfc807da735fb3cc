import numpy as np
import pyarrow as pa
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from support.oracle import as_coco, compute_pycocotools_metrics
from support.results import CLASSES, generate_scene, make_box_record

from boxscore.artifacts.schemas import DETECTIONS, OBJECTS
from boxscore.evaluation import matching
from boxscore.evaluation.coco import build_class_rankings, compute_curves, match_predictions
from boxscore.evaluation.columns import GroundTruth, Predictions, Vocabulary


def compute_metrics(objects, detections):
    vocabulary = Vocabulary()
    predictions = Predictions.from_arrow(pa.array(detections, DETECTIONS), vocabulary)
    ground_truth = GroundTruth.from_arrow(pa.array(objects, OBJECTS), vocabulary)
    return compute_curves(
        build_class_rankings(*match_predictions(predictions, ground_truth))
    ).compute_coco_metrics()


@given(seed=st.integers(0, 10**6), images=st.integers(1, 25))
def test_coco_metrics_equal_pycocotools(seed, images):
    objects, detections = generate_scene(np.random.default_rng(seed), images)
    assume(any(detections))  # pycocotools cannot load empty results
    expected = compute_pycocotools_metrics(*as_coco(objects, detections, CLASSES))
    assert compute_metrics(objects, detections) == pytest.approx(expected, abs=1e-9)


def test_metrics_do_not_depend_on_the_chunk_size(monkeypatch):
    scene = generate_scene(np.random.default_rng(0), 30)
    expected = compute_metrics(*scene)
    monkeypatch.setattr(matching, "_PAIRS_PER_CHUNK", 3)
    assert compute_metrics(*scene) == expected


def test_map_of_a_crowded_image_uses_more_than_100_detections():
    objects = [make_box_record("cat", left, 0, left + 5, 5) for left in range(0, 3000, 10)]
    result = compute_metrics([objects], [[item | {"score": 0.9} for item in objects]])
    assert (result["map"], result["mar100"]) == pytest.approx((1, 1 / 3))


def test_an_ignored_object_causes_no_false_negative_or_false_positive():
    regular, difficult = (
        make_box_record("cat", 0, 0, 50, 50),
        make_box_record("cat", 100, 100, 150, 150, ignore=True),
    )
    detections = [difficult | {"score": 0.9}, regular | {"score": 0.8}]
    assert compute_metrics([[regular, difficult], [difficult]], [detections, []])["map"] == 1
