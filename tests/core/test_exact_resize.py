"""`ExactResize` gives an imported model the pixels that OpenCV, Pillow or torch would."""

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from boxscore.core.exact_resize import ExactResize
from boxscore.scoring.loading import decode_for_transforms

SIZES_WH = [(640, 427), (192, 128), (96, 64), (95, 64), (31, 200), (7, 5), (1, 1), (1501, 3)]


def generate_image(width, height):
    return np.random.default_rng(width).integers(256, size=(height, width, 3), dtype=np.uint8)


@pytest.mark.parametrize("size_wh", SIZES_WH)
def test_each_filter_matches_its_library(size_wh):
    image = generate_image(*size_wh)

    def resize_image(interpolation):
        return ExactResize(96, 64, interpolation=interpolation).resize_image(image, size_wh)

    assert np.array_equal(resize_image("opencv"), cv2.resize(image, (96, 64)))
    assert np.array_equal(resize_image("pillow"), Image.fromarray(image).resize((96, 64), Image.BILINEAR))
    tensor = torch.tensor(image).permute(2, 0, 1)[None].float()
    expected = torch.nn.functional.interpolate(tensor, (64, 96), mode="bilinear")[0].permute(1, 2, 0)
    np.testing.assert_allclose(resize_image("torch"), expected, atol=0.05)


@pytest.mark.parametrize(
    ("options", "shape", "content_box"),
    [
        ({}, (64, 64, 3), [0, 21, 64, 42]),
        ({"align": "top_left"}, (64, 64, 3), [0, 0, 64, 21]),
        ({"pad_multiple": 16}, (32, 64, 3), [0, 5, 64, 26]),
    ],
)
def test_letterbox_padding(options, shape, content_box):
    resize = ExactResize(64, 64, "letterbox", interpolation="opencv", pad_value=114, **options)
    expected = np.full(shape, 114)
    expected[content_box[1] : content_box[3]] = 0
    assert np.array_equal(resize.resize_image(np.zeros((100, 300, 3), np.uint8), (300, 100)), expected)
    assert resize.map_boxes_to_image(np.array([[content_box]]), np.array([[300, 100]])).tolist() == [
        [pytest.approx([0, 0, 300, 100])]
    ]


def test_a_large_jpeg_is_decoded_at_its_full_size():
    data = cv2.imencode(".jpg", generate_image(801, 600))[1]
    resize = ExactResize(96, 64, interpolation="opencv")
    expected = cv2.resize(cv2.imdecode(data, cv2.IMREAD_COLOR_RGB), (96, 64))
    assert np.array_equal(decode_for_transforms(data.tobytes(), [resize]).arrays[resize], expected)
