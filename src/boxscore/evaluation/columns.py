"""The boxes of many images as flat NumPy columns, so that no computation loops over boxes in Python."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from boxscore.core.boxes import CORNERS, MIN_STORED_SCORE, Detections, compute_box_area


class Vocabulary:
    """A mapping from class names to integer codes, assigned in order of first occurrence."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._codes = {name: code for code, name in enumerate(names)}

    @property
    def names(self) -> list[str]:
        """The names, indexed by code."""
        return list(self._codes)

    def encode_names(self, names: pa.Array) -> np.ndarray:
        """Return the codes of `names`, with -1 for null. New names get new codes."""
        encoded = names.dictionary_encode()
        codes = [self._codes.setdefault(name, len(self._codes)) for name in encoded.dictionary.to_pylist()]
        return np.array([*codes, -1], np.int32)[encoded.indices.fill_null(-1).to_numpy()]

    def decode_codes(self, codes: np.ndarray) -> pa.Array:
        """Return the names of `codes`, with null for -1."""
        return pa.array(self.names, pa.string()).take(pa.array(codes, mask=codes < 0))


@dataclass(frozen=True)
class Columns:
    """Arrays of equal length that are indexed and concatenated together."""

    def __len__(self) -> int:
        return len(getattr(self, fields(self)[0].name))

    def __getitem__(self, index: np.ndarray | slice) -> Self:
        if isinstance(index, slice):
            return type(self)(*(column[index] for column in vars(self).values()))
        indices = np.flatnonzero(index) if index.dtype == bool else index
        # For (N, 4) arrays, `take` is several times faster than advanced indexing.
        return type(self)(*(column.take(indices, axis=0) for column in vars(self).values()))

    @classmethod
    def concat_parts(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))


class ColumnBuffer[T: Columns]:
    """An append buffer that grows in place, without the second copy that `Columns.concat` makes."""

    def __init__(self, first: T) -> None:
        self._first = first
        self._buffers = [bytearray(column.tobytes()) for column in vars(first).values()]

    def append_columns(self, columns: T) -> None:
        for buffer, (name, column) in zip(self._buffers, vars(self._first).items(), strict=True):
            buffer.extend(getattr(columns, name).astype(column.dtype, copy=False).tobytes())

    def to_columns(self) -> T:
        buffers_and_templates = zip(self._buffers, vars(self._first).values(), strict=True)
        return type(self._first)(
            *(
                np.frombuffer(data, template.dtype).reshape(-1, *template.shape[1:])
                for data, template in buffers_and_templates
            )
        )


@dataclass(frozen=True)
class GroundTruth(Columns):
    """Annotated objects, grouped by image."""

    image: np.ndarray
    label: np.ndarray
    box: np.ndarray  # (N, 4), xyxy in pixels
    ignore: np.ndarray  # also true for crowds
    crowd: np.ndarray
    area: np.ndarray

    @classmethod
    def from_arrow(cls, lists: pa.Array | pa.ChunkedArray, vocabulary: Vocabulary) -> Self:
        image, values = _flatten_lists(lists)
        box, area = _read_boxes(values), _read_numbers(values, "area")
        ignore, crowd = (_read_flags(values, name) for name in ("ignore", "crowd"))
        label = vocabulary.encode_names(values.field("label"))
        return cls(
            image, label, box, ignore | crowd, crowd, np.where(np.isnan(area), compute_box_area(box), area)
        )

    def drop_ignored(self) -> Self:
        """Return the objects that a model is expected to detect."""
        return self[~self.ignore]


@dataclass(frozen=True)
class Predictions(Columns):
    """Detections, grouped by image and sorted by descending score."""

    image: np.ndarray
    label: np.ndarray
    score: np.ndarray
    box: np.ndarray  # (N, 4), xyxy in pixels

    @classmethod
    def from_arrow(cls, lists: pa.Array | pa.ChunkedArray, vocabulary: Vocabulary) -> Self:
        image, values = _flatten_lists(lists)
        return cls(
            image,
            vocabulary.encode_names(values.field("label")),
            _read_numbers(values, "score"),
            _read_boxes(values),
        )

    @classmethod
    def create_empty(cls) -> Self:
        return cls(np.zeros(0, np.int32), np.zeros(0, np.int32), np.zeros(0), np.zeros((0, 4)))

    @classmethod
    def from_detections(cls, detections: Detections) -> Self:
        indices = np.nonzero(detections.scores >= MIN_STORED_SCORE)
        return cls(
            indices[0].astype(np.int32),
            detections.labels[indices].astype(np.int32),
            detections.scores[indices].astype(np.float64),
            detections.boxes[indices].astype(np.float64),
        )


def compute_group_ranks(groups: np.ndarray) -> np.ndarray:
    """Return each item's zero-based position among the items with the same value in `groups`."""
    order = np.argsort(groups, kind="stable")
    ordered, positions = groups[order], np.arange(len(groups))
    starts = np.where(np.diff(ordered, prepend=ordered[:1]) != 0, positions, 0)
    result = np.empty_like(positions)
    result[order] = positions - np.maximum.accumulate(starts)
    return result


def find_first_indices(groups: np.ndarray, group_count: int) -> np.ndarray:
    """Return the index of the first item of each of `group_count` groups, or -1 if it is empty."""
    first = np.full(group_count, -1)
    present, index = np.unique(groups, return_index=True)
    first[present] = index
    return first


def take_or_default(values: np.ndarray, index: np.ndarray, default: float) -> np.ndarray:
    """Return `values[index]`, with `default` where `index` is -1."""
    return np.concatenate([values, np.full((1, *values.shape[1:]), default, values.dtype)])[index]


def _flatten_lists(lists: pa.Array | pa.ChunkedArray) -> tuple[np.ndarray, pa.StructArray]:
    if isinstance(lists, pa.ChunkedArray):
        lists = lists.combine_chunks()
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    return np.repeat(np.arange(len(lists), dtype=np.int32), lengths), lists.flatten()


def _read_numbers(values: pa.StructArray, name: str) -> np.ndarray:
    return values.field(name).to_numpy(zero_copy_only=False)


def _read_flags(values: pa.StructArray, name: str) -> np.ndarray:
    return values.field(name).fill_null(False).to_numpy(zero_copy_only=False)


def _read_boxes(values: pa.StructArray) -> np.ndarray:
    return np.stack([_read_numbers(values, corner) for corner in CORNERS], axis=1)
