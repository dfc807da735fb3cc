"""Training samples: the model inputs that an image gives in one epoch, and their ground truth."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from boxscore.core.boxes import compute_box_area
from boxscore.core.seams import MIN_DOWNSCALED_SIDE
from boxscore.core.tiles import Preprocessing, Tiles

_MAX_CROPS_PER_IMAGE = 8
_WHOLE_IMAGE_PROBABILITY, _RANDOM_CROP_PROBABILITY = 0.1, 0.2  # every other crop contains an object
_MIN_VISIBLE_FRACTION = 0.25


class Objects(NamedTuple):
    """The ground truth of one image or model input. A negative label describes the image, and has no box."""

    boxes: np.ndarray  # (K, 4)
    labels: np.ndarray  # (K,)
    ignore: np.ndarray  # (K,); neither foreground nor background


def count_crops(transform: Preprocessing, sizes_wh: np.ndarray, object_counts: np.ndarray) -> np.ndarray:
    """Return the samples per epoch (N,) of images with `sizes_wh` (N, 2) and `object_counts` (N,).

    An image gives one for every two of its model inputs, but at most one more than it has objects.
    """
    crop_counts = np.minimum(transform.count_model_inputs(sizes_wh) // 2, object_counts + 1)
    return crop_counts.clip(1, _MAX_CROPS_PER_IMAGE)


def sample_crop(
    transform: Preprocessing,
    pixels: np.ndarray,
    size_wh: np.ndarray,
    objects: Objects,
    rng: np.random.Generator,
) -> tuple[np.ndarray, Objects]:
    """Return a model input (height, width, 3) of the resized image `pixels`, and its objects in its pixels.

    `objects` are in the pixels of the image's full size, `size_wh` (2,). Only `Tiles` has more than one input
    to sample from.
    """
    size_wh = np.asarray(size_wh)
    objects = _resize_objects(transform, size_wh, objects)
    if not isinstance(transform, Tiles):
        return pixels, objects
    window = _sample_window(transform.compute_windows(size_wh), pixels.shape[1::-1], objects, rng)
    return transform.extract_window(pixels, window), _crop_objects(transform, objects, window)


def iter_input_objects(transform: Preprocessing, size_wh: np.ndarray, objects: Objects) -> Iterator[Objects]:
    """Yield the part of `objects`, which are in image pixels, that each of the image's model inputs shows."""
    size_wh = np.asarray(size_wh)
    objects = _resize_objects(transform, size_wh, objects)
    if isinstance(transform, Tiles):
        yield from (
            _crop_objects(transform, objects, window) for window in transform.compute_windows(size_wh)
        )
    else:
        yield objects


def _resize_objects(transform: Preprocessing, size_wh: np.ndarray, objects: Objects) -> Objects:
    boxes = transform.map_boxes_to_input(objects.boxes[None], size_wh[None])[0]
    return objects._replace(boxes=boxes.astype(np.float32))


def _sample_window(
    windows: np.ndarray, resized_wh: tuple[int, ...], objects: Objects, rng: np.random.Generator
) -> np.ndarray:
    """Return the whole image's window, or a window of a tile's size at a random position or object."""
    tile_wh, draw = windows[0, 2:], rng.random()
    if draw < _WHOLE_IMAGE_PROBABILITY:
        return windows[-1]
    is_target = (objects.labels >= 0) & ~objects.ignore
    if draw < _WHOLE_IMAGE_PROBABILITY + _RANDOM_CROP_PROBABILITY or not is_target.any():
        box = np.array([0, 0, *resized_wh])
    else:  # each class of the image is equally likely, so that a rare one is not lost among the others
        label = rng.choice(np.unique(objects.labels[is_target]))
        box = rng.choice(objects.boxes[is_target & (objects.labels == label)])
    # At any origin in this range, the window contains the box, or a larger box contains the window.
    origin = box[:2] + rng.random(2) * (box[2:] - box[:2] - tile_wh)
    origin = np.minimum(origin.round(), resized_wh - tile_wh).clip(min=0)
    return np.concatenate([origin, origin + tile_wh])


def _crop_objects(tiles: Tiles, objects: Objects, window: np.ndarray) -> Objects:
    """Convert `objects` from the resized image's pixels to those of the model input for `window`."""
    scales, input_corners = tiles.compute_window_scales(window), (tiles.width, tiles.height) * 2
    origin: np.ndarray = np.tile(window[:2], 2)
    full_boxes = (objects.boxes - origin) / scales
    boxes = full_boxes.clip(0, input_corners)
    areas, full_areas = compute_box_area(boxes), compute_box_area(full_boxes)
    is_truncated = areas < _MIN_VISIBLE_FRACTION * full_areas
    is_unresolved = (scales[0] > 1) & (full_areas < MIN_DOWNSCALED_SIDE**2)
    # A small part of an object that is larger than a tile is background: the whole-image input detects it.
    is_background = is_truncated & (full_areas > tiles.width * tiles.height) & ~objects.ignore
    has_box = objects.labels >= 0
    is_kept = ~has_box | ((areas > 0) & ~is_background)
    ignore = objects.ignore | (has_box & (is_truncated | is_unresolved))
    return Objects(boxes[is_kept].astype(np.float32), objects.labels[is_kept], ignore[is_kept])
