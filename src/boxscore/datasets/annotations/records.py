"""The records that every format produces: boxes as written in the files, not yet validated."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import pyarrow as pa

from boxscore.artifacts.schemas import OBJECTS, Problem
from boxscore.datasets.annotations.shapes import Object
from boxscore.datasets.pairing.numbering import Numbering
from boxscore.settings.data import BoxOrientation

Units = Literal["pixels", "pixels_from_one", "fractions"]
"""`pixels_from_one` is 1-based and includes both ends. `fractions` are relative to the image size."""

LABELS = pa.schema(
    {
        "row": pa.int64(),  # index into DatasetFiles.images
        "split": pa.string(),
        "labels_version": pa.string(),
        # Either the boxes themselves...
        "objects": OBJECTS,
        "units": pa.string(),
        "declared_width": pa.float32(),
        "declared_height": pa.float32(),
        # ...or the image's sidecar file.
        "annotation": pa.string(),
        "annotation_bytes": pa.int64(),
        "implied_class": pa.string(),  # for boxes without a class
    }
)
LISTED_SPLITS = pa.schema({"row": pa.int64(), "split": pa.string()})


class UnreadableLabelsError(Exception):
    """One image's label file cannot be parsed."""


class Annotation(NamedTuple):
    """One image's labels."""

    objects: list[Object]
    units: Units
    declared_wh: tuple[float, float] = (0, 0)
    flaws: Sequence[str] = ()
    """The reason for each box that could not be parsed."""


Parse = Callable[[bytes], Annotation]


@dataclass(frozen=True)
class DirectoryParsers:
    """The parser of each directory of sidecar files, for directories that differ in their class list."""

    parsers: Mapping[str, Parse]


@dataclass
class Labels:
    table: pa.Table
    """`LABELS`: a row for each image that has labels."""
    origin: str
    """The files that supplied the labels, for messages."""
    problems: list[Problem] = field(default_factory=list)
    parse: Parse | DirectoryParsers | None = None
    """Parses a sidecar file. It must be picklable, and its `repr` must include every option.

    The `repr` is hashed into the stored `labels_version`: renaming a parser class or field invalidates it.
    """
    listed_splits: pa.Table = field(default_factory=LISTED_SPLITS.empty_table)
    """The split of each image that is in a split list."""
    missing_is_background: bool = False
    """Whether an image without labels is background if other images in its split have labels."""
    numbering: Numbering | None = None
    box_orientation: BoxOrientation | None = None
    """The orientation of all boxes, if the format determines it. --box-orientation overrides it."""
    fetched_sidecars: Mapping[str, bytes] = field(default_factory=dict)
    """The content of the sidecar files that the format sampled, by key, so that none is fetched twice."""


def create_padded_table(schema: pa.Schema, row_count: int, **columns: Any) -> pa.Table:
    """Create a table of `row_count` rows from `columns`, with nulls in the rest of `schema`."""
    return pa.table(
        [columns.get(column.name, pa.nulls(row_count, column.type)) for column in schema], schema=schema
    )
