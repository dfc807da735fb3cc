import numpy as np
import pytest

from boxscore.core.input_size import SizeStatistics
from boxscore.core.tiles import Tiles
from boxscore.core.transforms import Resize


def build_statistics(image_wh, *groups):
    """Summarize equal-sized images with `(label, box side, box count)` groups."""
    labels, sides, counts = np.array(groups).T
    boxes = np.outer(sides.repeat(counts), [0, 0, 1.0, 1.0])
    return SizeStatistics(np.array([image_wh]), boxes, np.zeros(len(boxes), int), labels.repeat(counts))


def test_a_rare_class_of_small_objects_selects_native_tiles():
    statistics = build_statistics((1920, 1080), (0, 45, 964), (1, 11, 36))
    tiles = statistics.select_tiles(None, 1)
    assert statistics.requires_tiles
    assert (tiles, statistics.select_stride(tiles, 0)) == (Tiles(448, 416, 1, 68), 4)
    assert tiles.count_model_inputs(np.array([[1920, 1080]])) == 5 * 3 + 1


def test_a_rare_class_of_small_objects_sets_the_size_of_a_whole_image_input():
    statistics = build_statistics((1000, 1000), (0, 300, 970), (1, 64, 30))
    assert (statistics.requires_tiles, statistics.select_input_size()) == (False, 500)
    assert statistics.select_stride(Resize(512, 512), 500) == 8


@pytest.mark.parametrize(
    "groups",
    [
        [(0, 600, 40), (0, 3, 9)],
        [(0, 600, 5000), (0, 3, 200)],
        [(0, 600, 500), (1, 3, 9)],
        [(0, 600, 4), (0, 3, 1)],
    ],
)
def test_a_few_tiny_boxes_do_not_select_tiles(groups):
    assert not build_statistics((4000, 3000), *groups).requires_tiles


def test_tiles_are_selected_only_if_they_show_more_detail():
    assert not build_statistics((800, 600), (0, 6, 100)).requires_tiles
    assert build_statistics((4000, 3000), (0, 20, 5)).requires_tiles


@pytest.mark.parametrize(
    ("side", "detail", "scale"), [(20, 1, 1), (48, 1, 0.5), (48, 1.5, 0.75), (900, 1, 0.25)]
)
def test_the_scale_is_the_lowest_that_resolves_the_objects_and_needs_several_tiles(side, detail, scale):
    assert build_statistics((4000, 3000), (0, side, 100)).select_tiles(None, detail).scale == scale
