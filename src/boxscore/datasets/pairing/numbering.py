"""Resolve the ids of COCO files and YOLO class lists, which other tools' results refer to."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from boxscore.core.spill import BATCH_ROWS
from boxscore.datasets.pairing.image_index import NO_IMAGE, ImageIndex
from boxscore.datasets.paths import normalize_separators

Id = int | float | str | None
NamesById = dict[str, set[str]]
"""The names for each normalized id. There are several if files use the same id differently."""


def normalize_id(value: Id) -> str:
    """Return the same string for 7, 7.0 and "7", since exporters use all three."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


class FileIds(NamedTuple):
    file_key: str
    image_ids: pa.Array
    """The result of `normalize_id` for each image."""
    image_names: pa.Array
    classes: list[tuple[Id, str]]


@dataclass(frozen=True)
class Numbering:
    index: ImageIndex
    files: Sequence[FileIds] = ()
    class_lists: Sequence[Mapping[int, str]] = ()
    """The class names by id of each directory of YOLO labels. A mapping is empty without a class list."""

    def iter_image_ids(self, file: FileIds) -> Iterator[pa.Table]:
        """Yield the normalized `id` and the key `image` ("" if unlisted) of each image of `file`."""
        rows = self.index.match_names(
            [*map(normalize_separators, file.image_names.to_pylist())], file.file_key
        )
        for start in range(0, len(rows), BATCH_ROWS):
            batch = rows[start : start + BATCH_ROWS]
            keys = iter(self.index.get_keys(batch[batch != NO_IMAGE]).to_pylist())
            ids = file.image_ids[start : start + BATCH_ROWS]
            yield pa.table({"id": ids, "image": ["" if row == NO_IMAGE else next(keys) for row in batch]})
