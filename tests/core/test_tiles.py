"""`Tiles` with an oracle engine, which reads each object's visible box from the pixels of a model input."""

import tracemalloc

import numpy as np
import pytest

from boxscore.core.boxes import Detections, compute_box_iou, compute_intersection_area
from boxscore.core.crops import Objects, count_crops, iter_input_objects, sample_crop
from boxscore.core.tiles import Tiles
from boxscore.core.transforms import Resize
from boxscore.inference.detection import predict_detections

TILES = Tiles(128, 96, scale=1, overlap=32)
SLOT_COUNT = 40


def draw_objects(size_wh, boxes):
    """Draw object `i` with red 255 and green `i + 1`. Resampling lowers the red of a mixed pixel."""
    image = np.zeros((*size_wh[::-1], 3), np.uint8)
    for index, (left, top, right, bottom) in enumerate(boxes):
        image[top:bottom, left:right] = 255, index + 1, 0
    return image


def find_visible_boxes(model_input):
    rows, columns = np.nonzero(model_input[..., 0] == 255)
    values = model_input[rows, columns, 1]
    return {
        value - 1: (x.min(), y.min(), x.max() + 1, y.max() + 1)
        for value in np.unique(values).tolist()
        for x, y in [(columns[values == value], rows[values == value])]
    }


def create_oracle(noise=0.0, seed=0):
    """Return an engine that detects every visible part. All have one class and a random score."""
    rng = np.random.default_rng(seed)

    def run_oracle(pixels, max_detections=None):
        boxes, scores = np.zeros((len(pixels), SLOT_COUNT, 4)), np.zeros((len(pixels), SLOT_COUNT))
        for index, model_input in enumerate(pixels):
            visible = np.reshape([*find_visible_boxes(model_input).values()], (-1, 4))
            boxes[index, : len(visible)] = visible + rng.uniform(-noise, noise, visible.shape)
            scores[index, : len(visible)] = -np.sort(-rng.uniform(0.6, 1, len(visible)))
        return Detections(boxes, scores, np.zeros(scores.shape, int))

    return run_oracle


def sample_boxes(rng, size_wh, min_side, max_side):
    """Return up to 30 boxes that are at least 6 pixels apart."""
    boxes = np.zeros((0, 4), int)
    for _ in range(30):
        box_wh = np.minimum(np.exp(rng.uniform(np.log(min_side), np.log(max_side), 2)).astype(int), size_wh)
        origin = rng.integers(0, size_wh - box_wh + 1)
        box = np.array([*origin, *(origin + box_wh)])
        if not compute_intersection_area(boxes, box + np.array([-6, -6, 6, 6])).any():
            boxes = np.vstack([boxes, box])
    return boxes


def detect_boxes(engine, tiles, images):
    sizes_wh = np.array([image.shape[1::-1] for image in images])
    pixels = [tiles.resize_image(image, size_wh) for image, size_wh in zip(images, sizes_wh, strict=True)]
    assert [list(array.shape) for array in pixels] == tiles.compute_shapes(sizes_wh).tolist()
    boxes, scores, _ = predict_detections(engine, tiles, pixels, sizes_wh, 0.5).detections
    assert (np.diff(scores) <= 0).all()
    return [image_boxes[image_scores > 0] for image_boxes, image_scores in zip(boxes, scores, strict=True)]


def assert_one_box_per_object(actual, expected, tolerance):
    assert len(actual) == len(expected)
    assert (np.abs(actual[:, None] - expected).max(2).min(0) <= tolerance).all()


def merge_rows(rows, size_wh=(200, 96)):
    """Merge `(window, label, score, box in image pixels)` rows. The tiles start at x = 0 and x = 72."""
    windows = TILES.compute_windows(np.array(size_wh))
    detections = Detections(np.zeros((3, 4, 4)), np.zeros((3, 4)), np.zeros((3, 4), int))
    for slot, (index, label, score, box) in enumerate(rows):
        window = windows[index]
        detections.boxes[index, slot] = (box - np.tile(window[:2], 2)) / TILES.compute_window_scales(window)
        detections.scores[index, slot], detections.labels[index, slot] = score, label
    merged = TILES.merge_detections(detections, np.array([size_wh]))
    return [
        (label, score, tuple(box.round()))
        for box, score, label in zip(*(array[0] for array in merged), strict=True)
        if score
    ]


@pytest.mark.parametrize("size_wh", [(1, 1), (128, 96), (129, 96), (60, 700), (5000, 3), (1001, 777)])
def test_tiles_cover_the_image_and_overlap(size_wh):
    windows = TILES.compute_windows(np.array(size_wh))
    assert [len(windows)] == TILES.count_model_inputs(np.array([size_wh])).tolist()
    assert (windows[-1] >= (0, 0, *size_wh)).all()
    tiles = windows[:-1] if len(windows) > 1 else windows
    for axis, side in enumerate((128, 96)):
        origins = np.unique(tiles[:, axis])
        assert (origins[0], origins[-1] + side) == (0, max(size_wh[axis], side))
        assert (np.diff(origins) <= side - TILES.overlap).all()
    image = np.full((*size_wh[::-1], 3), 255, np.uint8)
    (model_inputs,) = TILES.iter_model_inputs([image], np.array([size_wh]))
    assert model_inputs.shape == (len(windows), 96, 128, 3)
    assert model_inputs[:, 0, 0].all()


@pytest.mark.parametrize(
    ("max_side", "noise", "tolerance"), [(20, 0, 0), (20, 1, 1), (250, 0, 12), (250, 1, 18)]
)
def test_each_object_gets_one_complete_box(max_side, noise, tolerance):
    """A large object's box may come from the whole-image input, whose pixels are up to 6 times as large."""
    for seed in range(15):
        rng = np.random.default_rng(seed)
        sizes_wh = rng.integers(30, 500, (3, 2))
        expected = [sample_boxes(rng, size_wh, 12, max_side) for size_wh in sizes_wh]
        images = list(map(draw_objects, sizes_wh, expected))
        actual = detect_boxes(create_oracle(noise, seed), TILES, images)
        for actual_boxes, expected_boxes in zip(actual, expected, strict=True):
            assert_one_box_per_object(actual_boxes, expected_boxes, tolerance)


def test_fragments_are_joined_where_the_whole_image_input_detects_nothing():
    def run_on_tiles(pixels, max_detections=None):
        detections = create_oracle()(pixels)
        detections.scores[-1] = 0
        return detections

    for seed in range(20):
        expected = sample_boxes(np.random.default_rng(seed), np.array([500, 400]), 8, 350)
        (actual,) = detect_boxes(run_on_tiles, TILES, [draw_objects((500, 400), expected)])
        assert_one_box_per_object(actual, expected, 0)


def test_boxes_are_in_image_pixels_at_a_lower_scale():
    expected = sample_boxes(np.random.default_rng(0), np.array([701, 503]), 24, 36)
    (actual,) = detect_boxes(create_oracle(), Tiles(128, 96, 0.5, 32), [draw_objects((701, 503), expected)])
    assert_one_box_per_object(actual, expected, 4)


def test_an_oversized_image_keeps_the_scale_of_its_objects(monkeypatch):
    monkeypatch.setattr("boxscore.core.tiles.MAX_FULL_SCALE_PIXELS", 100_000)
    size_wh, expected = np.array([[600, 400]]), np.array([[100, 60, 120, 80], [570, 370, 590, 390]])
    pixels = [TILES.resize_image(draw_objects((300, 200), expected // 2), (600, 400))]
    assert pixels[0].shape == (200, 300, 3)
    (model_inputs,) = TILES.iter_model_inputs(pixels, size_wh)
    assert (model_inputs[0, 70, :, 0] > 127).sum() == 20
    boxes, scores, _ = predict_detections(create_oracle(), TILES, pixels, size_wh).detections
    assert_one_box_per_object(boxes[scores > 0], expected, 1)


def test_overlapping_and_nested_objects_stay_separate():
    left, right, outer, inner = (80, 10, 110, 40), (88, 10, 118, 40), (20, 5, 180, 90), (90, 40, 104, 54)
    rows = [(0, 0, 0.9, left), (0, 0, 0.5, right), (1, 0, 0.8, right), (1, 0, 0.5, left)]
    assert merge_rows(rows) == [(0, 0.9, left), (0, 0.8, right)]
    assert merge_rows([(2, 0, 0.9, outer), (0, 0, 0.8, inner), (1, 0, 0.7, inner)]) == [
        (0, 0.9, outer),
        (0, 0.8, inner),
    ]


def test_a_complete_box_replaces_a_fragment_of_another_class_or_a_higher_score():
    box, fragment = (80, 10, 160, 40), (80, 10, 128, 40)
    assert merge_rows([(0, 1, 0.9, fragment), (1, 0, 0.7, box)]) == [(0, 0.9, box)]


def test_a_low_scoring_whole_image_box_does_not_replace_fragments():
    rows = [(0, 0, 0.9, (30, 10, 128, 40)), (1, 0, 0.8, (72, 10, 170, 40)), (2, 0, 0.1, (20, 5, 190, 42))]
    assert merge_rows(rows) == [(0, 0.9, (30, 10, 170, 40))]


def test_an_image_keeps_every_detection_above_the_threshold_and_few_below_it():
    def detect_center(pixels, max_detections=None):
        boxes = np.tile([[60.0, 44, 64, 48], [66, 50, 70, 54]], (len(pixels), 1, 1))
        return Detections(boxes, np.tile([0.9, 0.1], (len(pixels), 1)), np.zeros((len(pixels), 2), int))

    images = [np.zeros((96, width, 3), np.uint8) for width in (128 + 9 * 96, 128)]
    sizes_wh = np.array([image.shape[1::-1] for image in images])
    scores = predict_detections(detect_center, TILES, images, sizes_wh, 0.5).detections.scores
    assert [((row == 0.9).sum(), (row == 0.1).sum()) for row in scores] == [(10, 2), (1, 1)]


def test_model_inputs_are_not_all_in_memory_at_once(monkeypatch):
    def detect_nothing(pixels, max_detections=None):
        return Detections(np.zeros((len(pixels), 1, 4)), *np.zeros((2, len(pixels), 1), int))

    monkeypatch.setattr("boxscore.core.tiles._MAX_BATCH_PIXELS", 100_000)
    images = [np.zeros((500, 500, 3), np.uint8)] * 30
    tracemalloc.start()
    predict_detections(detect_nothing, TILES, images, np.tile([500, 500], (30, 1)), 0.5)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 5e6  # all inputs together have 45 MB


def build_objects(boxes, labels):
    return Objects(np.array(boxes, np.float32), np.array(labels), np.zeros(len(labels), bool))


def test_the_boxes_of_a_crop_match_its_pixels():
    rng = np.random.default_rng(0)
    for size_wh in np.array([[400, 300], [90, 300], [60, 50]]):
        boxes = sample_boxes(rng, size_wh, 8, 60)
        image, objects = draw_objects(size_wh, boxes), build_objects(boxes, range(len(boxes)))
        samples = [sample_crop(TILES, image, size_wh, objects, rng) for _ in range(40)]
        (model_inputs,) = TILES.iter_model_inputs([image], size_wh[None])
        samples += zip(model_inputs, iter_input_objects(TILES, size_wh, objects), strict=True)
        for crop, (crop_boxes, labels, ignore) in samples:
            visible = find_visible_boxes(crop)
            assert crop.shape == (96, 128, 3)
            assert set(labels[~ignore]) <= visible.keys() <= set(labels)
            for label, box in zip(labels[~ignore], crop_boxes[~ignore], strict=True):
                np.testing.assert_allclose(visible[label], box, atol=1.6)


def test_crops_favour_objects_and_rare_classes_and_include_background_and_the_whole_image():
    boxes = [(20 * index, 0, 20 * index + 10, 10) for index in range(20)] + [
        (900, 900, 910, 910),
        (0, 0, 0, 0),
    ]
    objects, rng = build_objects(boxes, [0] * 20 + [1, -3]), np.random.default_rng(0)
    image = np.zeros((1000, 1000, 3), np.uint8)
    label_sets = [set(sample_crop(TILES, image, (1000, 1000), objects, rng)[1].labels) for _ in range(400)]
    fractions = [label_sets.count({-3, *labels}) / 400 for labels in ([0], [1], [], [0, 1])]
    assert fractions == pytest.approx([0.35, 0.35, 0.2, 0.1], abs=0.06)


def test_a_small_part_of_an_object_is_ignored_or_for_a_large_object_background():
    objects = build_objects([(126, 0, 146, 20), (118, 30, 138, 50), (120, 0, 500, 400)], [0, 1, 2])
    first_tile = next(iter_input_objects(TILES, (500, 400), objects))
    assert (first_tile.labels.tolist(), first_tile.ignore.tolist()) == ([0, 1], [True, False])
    assert compute_box_iou(first_tile.boxes[1], np.array([118, 30, 128, 50])) == 1


def test_the_crop_count_grows_with_tiles_and_objects():
    sizes_wh, object_counts = (
        np.array([[100, 90], [300, 200], [900, 900], [900, 900]]),
        np.array([9, 9, 0, 50]),
    )
    assert count_crops(TILES, sizes_wh, object_counts).tolist() == [1, 5, 1, 8]
    assert count_crops(Resize(64, 64), sizes_wh, object_counts).tolist() == [1, 1, 1, 1]
