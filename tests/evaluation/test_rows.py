import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.results import CLASSES, build_images_table, build_model_rows, generate_scene, make_box_record

from boxscore.artifacts.schemas import OBJECTS, PREDICTIONS
from boxscore.core.arrow import with_column
from boxscore.core.boxes import CORNERS, Detections, compute_box_iou
from boxscore.evaluation.rows import build_prediction_rows, recompute_matches
from boxscore.evaluation.validation import compute_validation_metrics


def get_corners(item):
    return np.array([item[corner] for corner in CORNERS], float)


def compute_reference_iou_and_correct(objects, detections, threshold):
    """Compute `iou` and `correct` with a direct, unvectorized implementation of their definitions."""
    valid_objects = [item for item in objects if not item["ignore"]]
    thresholded = [item for item in detections if item["score"] >= threshold]
    if not valid_objects:
        return None, None
    unmatched, total = list(valid_objects), 0.0
    for detection in thresholded[: len(valid_objects)]:
        ious = [compute_box_iou(get_corners(detection), get_corners(item)) for item in unmatched]
        if max(ious) > 0:
            total += max(ious)
            unmatched.pop(len(ious) - 1 - int(np.argmax(ious[::-1])))
    if not thresholded:
        return 0.0, False
    best_object = max(
        valid_objects, key=lambda item: compute_box_iou(get_corners(thresholded[0]), get_corners(item))
    )
    return total / len(valid_objects), best_object["label"] == thresholded[0]["label"]


@given(st.integers(0, 10**6))
def test_iou_correct_and_count_follow_their_definitions(seed):
    objects, detections = generate_scene(np.random.default_rng(seed), images=12)
    rows = build_model_rows(build_images_table(objects), detections, threshold=0.4)
    for row, image_objects, image_detections in zip(rows.to_pylist(), objects, detections, strict=True):
        iou, correct = compute_reference_iou_and_correct(image_objects, image_detections, 0.4)
        assert (row["iou"], row["correct"]) == (pytest.approx(iou), correct)
        assert row["count"] == sum(item["score"] >= 0.4 for item in image_detections)
        assert (row["xmin"] is None) == (row["count"] == 0)
    assert recompute_matches(rows).equals(rows)
    assert recompute_matches(rows.slice(5, 4)).equals(rows.slice(5, 4))


def test_rows_for_unlabelled_background_failed_and_missed_images():
    cat = make_box_record("cat", 0, 0, 10, 10)
    images = build_images_table(
        [None, [], None, [cat], [cat]],
        split=["unlabelled", "val", "val", "val", "val"],
        status=["ok", "ok", "error", "ok", "ok"],
    )
    boxes = np.tile(np.float32([0, 0, 10, 5]), (5, 2, 1))
    scores = np.float32([[0.9, 0], [0.9, 0.005], [0, 0], [0.2, 0.1], [0.9, 0.6]])
    detections = Detections(boxes, scores, np.zeros((5, 2), int))
    rows = build_prediction_rows(images, detections, model="m", model_id="1", classes=CLASSES, threshold=0.5)
    assert rows.schema.equals(PREDICTIONS, check_metadata=True)
    assert rows["iou"].to_pylist() == [None, None, 0, 0, 0.5]
    assert rows["correct"].to_pylist() == [None, None, False, False, True]
    assert rows["count"].to_pylist() == [1, 1, 0, 0, 2]
    assert rows["true_label"].to_pylist() == [None, None, None, "cat", "cat"]
    ious = [[item["iou"] for item in image_detections] for image_detections in rows["detections"].to_pylist()]
    assert ious == [[None], [0], [], [0.5, 0.5], [0.5, 0.5]]
    assert len(recompute_matches(rows.slice(0, 0))) == 0


def test_threshold_separates_true_from_false_positives_with_a_margin():
    objects = pa.array([[make_box_record("cat", 0, 0, 10, 10)]] * 20, OBJECTS)
    boxes = np.tile(np.float32([[0, 0, 10, 8], [50, 50, 60, 60]]), (20, 1, 1))
    scores = np.tile(np.float32([0.8, 0.2]), (20, 1))
    metrics = compute_validation_metrics(objects, Detections(boxes, scores, np.zeros((20, 2), int)), CLASSES)
    assert 0.25 < metrics.thresholds.common < 0.5
    assert (metrics.map50, metrics.mean_iou, metrics.accuracy) == pytest.approx((1, 0.8, 1))


def test_metrics_are_zero_without_detections():
    no_detections = Detections(np.zeros((1, 3, 4)), np.zeros((1, 3)), np.zeros((1, 3), int))
    metrics = compute_validation_metrics(
        pa.array([[make_box_record("cat", 0, 0, 10, 10)]], OBJECTS), no_detections, CLASSES
    )
    assert (metrics.map, metrics.mean_iou, metrics.accuracy) == (0, 0, 0)


def test_outcomes_follow_changes_of_labels_and_thresholds():
    cat, crowd = make_box_record("cat", 0, 0, 10, 10), make_box_record("cat", 50, 50, 90, 90, crowd=True)
    detections = [cat | {"score": 0.9}, crowd | {"score": 0.8}, cat | {"label": "dog", "score": 0.3}]
    rows = build_model_rows(build_images_table([[cat, crowd]]), [detections])

    def recompute_outcomes(**values):
        changed = rows
        for name, value in values.items():
            changed = with_column(changed, name, pa.array([value], PREDICTIONS.field(name).type))
        return [item["outcome"] for item in recompute_matches(changed)["detections"][0].as_py()]

    assert recompute_outcomes() == ["true_positive", None, None]
    assert recompute_outcomes(threshold=0.1) == ["true_positive", None, "duplicate"]
    assert recompute_outcomes(class_thresholds={"cat": 0.95, "dog": 0.2}) == [None, None, "wrong_class"]
    assert recompute_outcomes(objects=[cat | {"xmax": 30}]) == ["poor_box", "background", None]
    assert recompute_outcomes(objects=None) == [None, None, None]


def test_a_frequent_class_gets_its_own_threshold_and_a_rare_class_nearly_the_common_one():
    # True and false positives score 0.9 and 0.6 for cats, and 0.4 and 0.1 for the other classes.
    labels = np.repeat([0, 1, 2], [600, 300, 2])
    objects = pa.array([[make_box_record(CLASSES[label], 0, 0, 10, 10)] for label in labels], OBJECTS)
    boxes = np.tile(np.float32([[0, 0, 10, 10], *[[50, 50, 60, 60]] * 2]), (len(labels), 1, 1))
    scores = np.float32([[0.9, 0.6, 0.6], [0.4, 0.1, 0.1], [0.4, 0.1, 0.1]])[labels]
    metrics = compute_validation_metrics(
        objects, Detections(boxes, scores, np.tile(labels, (3, 1)).T), CLASSES
    )
    cat, dog, fox, owl = metrics.thresholds.to_array(CLASSES)
    assert 0.1 < dog < 0.4 and 0.6 < cat < 0.9
    assert owl == metrics.thresholds.common and 0 < owl - fox < 0.03
    assert metrics.accuracy == pytest.approx(900 / 902)
