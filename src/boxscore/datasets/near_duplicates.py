"""Group near-duplicates, such as the frames of one clip: images with similar pixels and similar boxes.

Locality-sensitive hashing selects a fixed number of candidate pairs per image, so the number of comparisons
is linear in the image count.
"""

from array import array
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from boxscore.core.arrow import with_column
from boxscore.core.boxes import CORNERS, compute_box_iou
from boxscore.core.images import ImageMetadata, decode_image, measure_value_range
from boxscore.core.spill import SpilledTable

_SIDE = 16
SIGNATURE = pa.binary(_SIDE * _SIDE)
"""A greyscale thumbnail."""

_MIN_CORRELATION = 0.95
_NOISE_VARIANCE = 2.0  # in squared grey levels; makes the correlation of two flat images 1
_MAX_BRIGHTNESS_CHANGE = 32
_MIN_IOU = 0.6
_MIN_MATCHED_FRACTION = 0.75
_MAX_MATCHED_BOXES = 16  # per image
_MAX_GROUP_FRACTION, _SEGMENT_FRACTION = 1 / 3, 1 / 20
_CELL_SIZES = np.geomspace(0.1, 3, 16)
"""One round of hashing per size. Small cells separate a fixed camera's images, and large ones span motion."""
_PROJECTION_COUNT, _WINDOW = 8, 2
_CHUNK_ROWS = 4096
_ROWS_PER_PARTITION = 65_536


def compute_signature(data: bytes) -> tuple[ImageMetadata, bytes]:
    """Decode the image file `data` at its smallest useful scale, and return its metadata and `SIGNATURE`."""
    decoded = decode_image(data, (_SIDE, _SIDE), measure_value_range(data))
    thumbnail = decoded.image.convert("L").resize((_SIDE, _SIDE), Image.Resampling.BOX)
    return decoded.metadata, thumbnail.tobytes()


def group_near_duplicates(images: SpilledTable) -> np.ndarray:
    """Return a group id (N,) for each row of `images`, which is the index of one of the group's rows.

    The columns are `signature`, `objects`, `width` and `height`. A row without a signature is its own group.
    """
    masks = [batch[0].is_valid().to_numpy() for batch in images.iter_batches(["signature"])]
    rows = np.flatnonzero(np.concatenate(masks)).astype(np.int32)
    if len(rows) < 2:
        return np.arange(len(images))
    pairs = rows[_find_pairs(images, len(rows))]
    groups = merge_pairs(pairs, len(images))
    # A chain of pairs can connect most images of a fixed camera, which would leave nothing to split.
    is_oversized = np.bincount(groups)[groups] > _MAX_GROUP_FRACTION * len(images)
    segments = merge_pairs(pairs[is_oversized[pairs[:, 0]]], len(images), _SEGMENT_FRACTION * len(images))
    return np.where(is_oversized, segments, groups)


def match_near_duplicates(images: pa.Table, references: pa.Table) -> np.ndarray:
    """Return the pairs (P, 2) of a row of `images` and a row of `references` that are near-duplicates.

    Both have the columns of `group_near_duplicates`. Their classes may differ.
    """
    rows, reference_rows = (np.flatnonzero(table["signature"].is_valid()) for table in (images, references))
    if not (len(rows) and len(reference_rows)):
        return np.empty((0, 2), int)
    tables, row_count = [images.take(rows), references.take(reference_rows)], len(rows) + len(reference_rows)
    labels, other_labels = (pc.struct_field(pc.list_flatten(table["objects"]), "label") for table in tables)
    shared_labels = labels.filter(pc.is_in(labels, other_labels)).unique()
    features = _ImageFeatures((_restrict_labels(table, shared_labels) for table in tables), row_count)
    keys = np.empty(0, int)
    for order, cells in _iter_grids([features.compute_embeddings()]):
        positions, candidates = np.flatnonzero(order < len(rows)), np.flatnonzero(order >= len(rows))
        nearest = np.searchsorted(candidates, positions)[:, None] + np.arange(-_WINDOW, _WINDOW)
        others = candidates.take(nearest, mode="clip")
        is_same_cell = (cells[positions, None] == cells[others]).all(2)
        keys = np.union1d(keys, (order[positions, None] * row_count + order[others])[is_same_cell])
    pairs = np.column_stack(np.divmod(keys, row_count))
    pairs = pairs[np.concatenate([features.compare_pairs(chunk) for chunk in _split_rows(pairs)]) > 0]
    return np.column_stack([rows[pairs[:, 0]], reference_rows[pairs[:, 1] - len(rows)]])


def _restrict_labels(images: pa.Table, labels: pa.Array) -> pa.Table:
    """Drop the boxes of other classes than `labels`, so that labelling a new class hides no near-duplicate.

    An image with only such boxes keeps them, without a label: the class may be renamed, and the image must
    not match every background image of its camera.
    """
    objects = pc.list_flatten(images["objects"]).combine_chunks()
    rows = pc.list_parent_indices(images["objects"]).to_numpy()
    is_shared = pc.is_in(objects.field("label"), labels).to_numpy(zero_copy_only=False)
    is_kept = is_shared | ~np.isin(rows, rows[is_shared])
    columns = [pc.if_else(is_shared, objects.field("label"), ""), *objects.flatten()[1:]]
    objects = pa.StructArray.from_arrays(columns, fields=list(objects.type)).filter(is_kept)
    offsets = np.searchsorted(rows[is_kept], np.arange(len(images) + 1))
    return with_column(images, "objects", pa.ListArray.from_arrays(offsets, objects))


def merge_pairs(pairs: np.ndarray, row_count: int, max_size: float = np.inf) -> np.ndarray:
    """Return each row's group after joining the rows of `pairs` (P, 2) in order, up to `max_size` a group."""
    parents, sizes = array("q", range(row_count)), array("q", [1]) * row_count

    def find_root(row: int) -> int:
        while parents[row] != row:
            row = parents[row]
        return row

    for chunk in _split_rows(pairs):
        for pair in chunk.tolist():
            smaller, larger = sorted(map(find_root, pair), key=sizes.__getitem__)
            if smaller != larger and (size := sizes[smaller] + sizes[larger]) <= max_size:
                parents[smaller], sizes[larger] = larger, size
    return np.fromiter(map(find_root, range(row_count)), int, row_count)


def _find_pairs(images: SpilledTable, row_count: int) -> np.ndarray:
    """Return pairs (P, 2) of near-duplicates among the rows with a signature, the most similar first."""
    pairs, similarities = map(np.concatenate, zip(*_iter_similar_pairs(images, row_count), strict=True))
    return pairs[np.argsort(-similarities, kind="stable")]


def _iter_similar_pairs(images: SpilledTable, row_count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield distinct pairs (P, 2) in ascending order, and their similarities (P,)."""
    # The embeddings are released before the pixels are loaded.
    neighbours = _find_neighbours(
        [_ImageFeatures([batch], len(batch)).compute_embeddings() for batch in _iter_rows(images)]
    )
    pa.default_memory_pool().release_unused()
    features, indices = _ImageFeatures(_iter_rows(images), row_count), np.arange(row_count)
    for start in range(0, row_count, _ROWS_PER_PARTITION):
        keys = []
        for others in neighbours:
            first = np.minimum(indices, others)
            rows = np.flatnonzero((start <= first) & (first < start + _ROWS_PER_PARTITION))
            keys.append(first[rows] * row_count + np.maximum(rows, others[rows]))
        sorted_keys = np.sort(np.concatenate(keys))
        for chunk in _split_rows(sorted_keys[np.diff(sorted_keys, prepend=-1) > 0]):
            pairs = np.column_stack(np.divmod(chunk, row_count))
            similarities = features.compare_pairs(pairs)
            yield pairs[similarities > 0].astype(np.int32), similarities[similarities > 0]


def _iter_rows(images: SpilledTable) -> Iterator[pa.Table]:
    batches = images.iter_batches(["signature", "objects", "width", "height"])
    return filter(len, (batch.filter(batch["signature"].is_valid()) for batch in batches))


def _find_neighbours(embeddings: list[np.ndarray]) -> np.ndarray:
    """Return (rounds, N) rows that closely follow each row in its cell of a random grid, or -1.

    `embeddings` has the N rows in batches.
    """
    row_count = sum(map(len, embeddings))
    neighbours = np.full((len(_CELL_SIZES), _WINDOW, row_count), -1, np.int32)
    for (order, cells), round_neighbours in zip(_iter_grids(embeddings), neighbours, strict=True):
        for distance, others in enumerate(round_neighbours, 1):
            is_same_cell = (cells[:-distance] == cells[distance:]).all(1)
            others[order[:-distance][is_same_cell]] = order[distance:][is_same_cell]
    return neighbours.reshape(-1, row_count)


def _iter_grids(embeddings: list[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each random grid, yield the rows (N,) sorted by cell and position, and their cells (N, axes)."""
    rng = np.random.RandomState(0)  # unlike a Generator's, its stream is fixed across NumPy versions
    for cell_size in _CELL_SIZES:
        projection = rng.normal(size=(embeddings[0].shape[1], _PROJECTION_COUNT))
        offsets, positions, cell_batches = rng.uniform(size=_PROJECTION_COUNT - 1), [], []
        for points in (batch @ projection for batch in embeddings):
            positions.append(points[:, 0].copy())
            cell_batches.append(np.floor(points[:, 1:] / cell_size + offsets).astype(np.int16))
        cells = np.concatenate(cell_batches)
        order = np.lexsort([np.concatenate(positions), *cells.T])
        cells = cells[order]
        yield order, cells


class _ImageFeatures:
    """The signatures of N images, and their boxes as fractions of the image size."""

    def __init__(self, batches: Iterable[pa.Table], row_count: int) -> None:
        self._pixels, end = np.empty((row_count, _SIDE * _SIDE), np.uint8), 0
        box_batches, count_batches, label_batches = [], [], []
        for images in batches:
            start, end = end, end + len(images)
            signatures = images["signature"].combine_chunks()
            pixels = np.frombuffer(
                signatures.buffers()[1],
                np.uint8,
                offset=signatures.offset * _SIDE * _SIDE,
                count=len(images) * _SIDE * _SIDE,
            )
            self._pixels[start:end] = pixels.reshape(len(images), -1)
            objects = pc.list_flatten(images["objects"]).combine_chunks()
            is_object = pc.invert(objects.field("crowd"))  # a crowd can cover the whole image
            rows, objects = (
                pc.list_parent_indices(images["objects"]).filter(is_object).to_numpy(),
                objects.filter(is_object),
            )
            sizes = np.column_stack([images[side].to_numpy() for side in ("width", "height") * 2])
            box_batches.append(
                np.column_stack([objects.field(corner).to_numpy() for corner in CORNERS]) / sizes[rows]
            )
            count_batches.append(np.bincount(rows, minlength=len(images)))
            label_batches.append(objects.field("label").dictionary_encode())
        self._boxes, self._counts = np.concatenate(box_batches), np.concatenate(count_batches)
        self._offsets = self._counts.cumsum() - self._counts
        self._labels = (
            pa.chunked_array(label_batches).unify_dictionaries().combine_chunks().indices.to_numpy()
        )
        self._variances = np.concatenate([chunk.var(1) for chunk in _split_rows(self._pixels)])

    def compute_embeddings(self) -> np.ndarray:
        """Return (N, 20) values that are close for near-duplicates: 4×4 pixels and the mean box."""
        rows, mean_boxes = np.arange(len(self._counts)).repeat(self._counts), np.zeros((len(self._counts), 4))
        np.add.at(mean_boxes, rows, self._boxes / self._counts[rows, None])
        return np.hstack([_embed_pixels(self._pixels, self._variances), mean_boxes])

    def compare_pairs(self, pairs: np.ndarray) -> np.ndarray:
        """Return the correlation of each pair's pixels, or 0 unless its pixels and boxes are similar."""
        first, second = self._pixels[pairs.T].astype(np.float32)
        difference = first - second
        correlations = 1 - difference.var(1) / (self._variances[pairs].sum(1) + _NOISE_VARIANCE)
        is_similar = (correlations >= _MIN_CORRELATION) & (abs(difference.mean(1)) <= _MAX_BRIGHTNESS_CHANGE)
        similar_pairs = pairs[is_similar]
        matched_counts = self._count_matches(*similar_pairs.T) + self._count_matches(*similar_pairs.T[::-1])
        box_counts = self._counts[similar_pairs].clip(max=_MAX_MATCHED_BOXES).sum(1)
        is_similar[is_similar.copy()] = matched_counts >= _MIN_MATCHED_FRACTION * box_counts
        return np.where(is_similar, correlations, 0)

    def _count_matches(self, rows: np.ndarray, other_rows: np.ndarray) -> np.ndarray:
        """Count the first boxes of each of `rows` that overlap a box of their class in the other row."""
        counts = np.zeros(len(rows), int)
        pair_indices = np.arange(len(rows)).repeat(other_counts := self._counts[other_rows])
        starts = self._offsets[other_rows] - (other_counts.cumsum() - other_counts)
        others, own_rows = np.arange(len(pair_indices)) + starts[pair_indices], rows[pair_indices]
        for index in range(min(self._counts[rows].max(initial=0), _MAX_MATCHED_BOXES)):
            has_box = index < self._counts[own_rows]
            own, other = self._offsets[own_rows[has_box]] + index, others[has_box]
            is_match = compute_box_iou(self._boxes[own], self._boxes[other]) >= _MIN_IOU
            counts[pair_indices[has_box][is_match & (self._labels[own] == self._labels[other])]] += 1
        return counts


def _embed_pixels(pixels: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Reduce signatures (N, pixels) to 4×4 values each, with a mean of 0 and a norm of at most 1."""
    values = pixels.reshape(-1, 4, _SIDE // 4, 4, _SIDE // 4).mean((2, 4), np.float32).reshape(-1, 16)
    return (values - values.mean(1, keepdims=True)) / np.sqrt(16 * (variances[:, None] + _NOISE_VARIANCE))


def _split_rows(array: np.ndarray) -> list[np.ndarray]:
    return np.split(array, range(_CHUNK_ROWS, len(array), _CHUNK_ROWS))
