"""Inference and the scoring stages support a transform with several model inputs per image."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from PIL import Image

from boxscore.core.boxes import Detections
from boxscore.core.transforms import InputTransform, Resize
from boxscore.inference.detection import predict_detections
from boxscore.scoring.loading import LoadingStage
from boxscore.storage import Directory

SIDE = 8
NAN_VALUE = 255
CANVAS = Resize(2 * SIDE, SIDE)


@dataclass(frozen=True)
class Halves(InputTransform):
    """The left and right half of each image are separate model inputs."""

    compute_shapes = staticmethod(CANVAS.compute_shapes)
    decode_wh = CANVAS.decode_wh
    value_range = None

    def resize_image(self, image, size_wh):
        return CANVAS.resize_image(image, size_wh)

    def count_model_inputs(self, sizes_wh):
        return np.full(len(sizes_wh), 2)

    def iter_model_inputs(self, pixels, sizes_wh):
        yield np.stack(np.split(pixels, 2, axis=2), axis=1).reshape(-1, SIDE, SIDE, 3)

    def merge_detections(self, detections, sizes_wh):
        boxes, scores, labels = detections
        boxes = boxes + np.tile([[0, 0, 0, 0], [SIDE, 0, SIDE, 0]], (len(sizes_wh), 1))[:, None]
        merged = [array.reshape(len(sizes_wh), -1, *array.shape[2:]) for array in (boxes, scores, labels)]
        order = np.arange(len(sizes_wh))[:, None], np.argsort(-merged[1], axis=1, kind="stable")
        return CANVAS.merge_detections(Detections(*(array[order] for array in merged)), sizes_wh)


def run_engine(pixels, max_detections=None):
    """Detect as many objects as the first pixel's value, up to 150. Each box covers the whole input."""
    counts, slots = pixels[:, :1, 0, 0], np.arange(min(max_detections or 100, 150))
    scores = np.where(counts == NAN_VALUE, np.nan, np.where(slots < counts, 0.9, 0.1))
    return Detections(np.tile([0, 0, SIDE, SIDE], (*scores.shape, 1)), scores, np.zeros(scores.shape, int))


def draw_halves(left_value, right_value, scale=1):
    values = np.array([[[left_value] * 3, [right_value] * 3]], np.uint8)
    return values.repeat(SIDE * scale, axis=0).repeat(SIDE * scale, axis=1)


def test_detections_of_both_inputs_are_merged_in_image_pixels(tmp_path):
    Image.fromarray(draw_halves(1, 1, scale=10)).save(tmp_path / "a.png")
    entries = pa.Table.from_pylist(
        [{"image": "a.png", "version": "1", "labels_version": None, "is_new": True}]
    )
    pixels = np.stack(LoadingStage(Directory(tmp_path), None, [Halves()])(entries).pixels[Halves()])
    boxes, scores, _ = predict_detections(run_engine, Halves(), pixels, np.array([[160, 80]])).detections
    assert boxes[scores >= 0.5].tolist() == [[0, 0, 80, 80], [80, 0, 160, 80]]


def test_crowded_non_finite_and_placeholder_inputs_affect_only_their_own_image():
    values = [(2, 3), (1, 120), (4, NAN_VALUE), (200, 1), (200, NAN_VALUE)]
    pixels, sizes_wh = np.stack([draw_halves(*pair) for pair in values]), np.tile([16, 8], (5, 1))
    is_decoded = np.array([True, True, True, True, False])
    result = predict_detections(run_engine, Halves(), pixels, sizes_wh, 0.5, is_decoded)
    assert (result.detections.scores >= 0.5).sum(1).tolist() == [5, 121, 0, 151, 0]
    assert result.is_finite.tolist() == [True, True, False, True, True]
    assert result.is_truncated.tolist() == [False, False, False, True, False]
