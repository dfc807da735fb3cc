"""A class-balanced sample of the training boxes, as small square crops."""

from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from boxscore.core.boxes import CORNERS
from boxscore.core.images import decode_image
from boxscore.core.samples import ValueRange
from boxscore.datasets.failures import describe_read_failure
from boxscore.datasets.loader import ImageLoader, LoadFailure
from boxscore.errors import BoxscoreError
from boxscore.storage import Directory

CROP_SIDE = 24
_TOTAL_CROPS, _MIN_CLASS_CROPS, _MAX_CLASS_CROPS = 2048, 8, 32


class BoxCrops(NamedTuple):
    pixels: np.ndarray  # (K, CROP_SIDE, CROP_SIDE, 3)
    labels: np.ndarray  # (K,); class names
    center_x: np.ndarray  # (K,); from -1 at the image's left edge to 1 at its right edge


def load_box_crops(root: Directory, train_rows: pa.Table, value_range: ValueRange | None) -> BoxCrops:
    """Load the sample. `train_rows` are ordered by content hash, so it is random and reproducible."""
    objects_by_row = _sample_objects(train_rows)
    entries = train_rows.select(["image", "width", "height"]).take(list(objects_by_row)).to_pylist()
    images, crops = ImageLoader(root).prefetch_images(entries), []
    for entry, objects, image in zip(entries, objects_by_row.values(), images, strict=True):
        size_wh = np.array([entry["width"], entry["height"]])
        corners = np.array([[box[corner] for corner in CORNERS] for box in objects]).reshape(-1, 2, 2)
        fractions = (corners / size_wh).clip(0, 1)
        smallest_wh = np.ptp(corners, axis=1).min(0).clip(min=CROP_SIDE)
        width, height = np.ceil(size_wh * CROP_SIDE / smallest_wh).astype(int).tolist()
        result = image.load(partial(decode_image, min_size_wh=(width, height), value_range=value_range))
        if isinstance(result, LoadFailure):  # skipping the image would change the sample
            error = result.error if isinstance(result.error, OSError) else OSError(result.message)
            raise BoxscoreError(describe_read_failure(root.get_uri(entry["image"]), error))
        decoded = Image.fromarray(result.decoded.pixels)
        for box, fraction in zip(objects, fractions, strict=True):
            left, top, right, bottom = (fraction * decoded.size).flatten().tolist()
            crop = decoded.resize(
                (CROP_SIDE, CROP_SIDE), Image.Resampling.BILINEAR, (left, top, right, bottom)
            )
            crops.append((np.asarray(crop), box["label"], fraction[:, 0].sum() - 1))
    return BoxCrops(*map(np.array, zip(*crops, strict=True)))


def _sample_objects(rows: pa.Table) -> dict[int, list[dict[str, Any]]]:
    """Return the sampled objects by row index. Each class takes them from as many images as it can."""
    objects = pc.list_flatten(rows["objects"]).combine_chunks()
    row_indices = pc.list_parent_indices(rows["objects"]).to_numpy()
    labels = objects.field("label").dictionary_encode().indices.to_numpy()
    indices = np.flatnonzero(~objects.field("ignore").to_numpy(zero_copy_only=False))
    indices = indices[np.argsort(labels[indices], kind="stable")]
    label_steps = np.diff(labels[indices])
    class_starts = np.flatnonzero(label_steps) + 1
    indices_by_class = np.split(indices, class_starts)
    crop_count = min(max(_TOTAL_CROPS // len(indices_by_class), _MIN_CLASS_CROPS), _MAX_CLASS_CROPS)

    sample = []
    for class_indices in indices_by_class:
        class_rows = row_indices[class_indices]
        rank_in_image = np.arange(len(class_rows)) - np.searchsorted(class_rows, class_rows)
        sample += class_indices[np.argsort(rank_in_image, kind="stable")[:crop_count]].tolist()
    return {
        int(row_index): objects.take(list(group)).to_pylist()
        for row_index, group in groupby(sorted(sample), row_indices.__getitem__)
    }
