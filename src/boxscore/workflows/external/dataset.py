"""The dataset as `evaluate` reads it: one row per listed image, readable or not."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from boxscore.core.arrow import iter_aligned
from boxscore.core.spill import SpilledTable
from boxscore.datasets import Source
from boxscore.datasets.failures import SKIPPED_IMAGE_KINDS
from boxscore.evaluation.coco_results import get_detection_limit
from boxscore.evaluation.columns import GroundTruth, Vocabulary


class EvaluationDataset:
    """The rows of the listed images on disk, and a few numbers per image in memory.

    An image has its declared split, or else `all`. `coco_ids` (images,) has -1 for an image without one.
    """

    def __init__(
        self, source: Source, manifest: SpilledTable, problems: pa.Table, coco_ids: np.ndarray
    ) -> None:
        self.rows = SpilledTable(_iter_rows(source, manifest.iter_batches(), problems, coco_ids))
        self._manifest_schema = manifest.schema
        self.sizes_wh, self.object_counts = (
            np.ones((len(self.rows), 2), np.int32),
            np.zeros(len(self.rows), np.int32),
        )
        self.is_labelled, self.is_readable = np.zeros((2, len(self.rows)), bool)
        self.splits, self.split = Vocabulary(), np.zeros(len(self.rows), np.int8)
        """The names of the splits, and each image's code among them."""
        self.detection_limit, vocabulary, start = 0.0, Vocabulary(), 0
        for rows in self.rows.iter_batches(["split", "status", "width", "height", "objects"]):
            batch, objects = (
                slice(start, start + len(rows)),
                GroundTruth.from_arrow(rows["objects"], vocabulary),
            )
            self.sizes_wh[batch] = np.stack(
                [rows[name].fill_null(1).to_numpy() for name in ("width", "height")], axis=1
            )
            self.object_counts[batch] = np.bincount(objects.image, minlength=len(rows))
            self.is_labelled[batch] = rows["objects"].is_valid().to_numpy()
            self.is_readable[batch] = pc.equal(rows["status"], "ok").to_numpy()
            self.split[batch] = self.splits.encode_names(rows["split"].combine_chunks())
            self.detection_limit, start = max(self.detection_limit, get_detection_limit(objects)), batch.stop
        self.classes = set(vocabulary.names)

    def iter_manifest(self) -> Iterator[pa.Table]:
        """Yield the manifest, with the splits of `rows`."""
        for rows in self.rows.iter_batches():
            readable = rows.filter(pc.equal(rows["status"], "ok"))
            yield readable.select(self._manifest_schema.names).cast(self._manifest_schema)

    def get_split_mask(self, name: str) -> np.ndarray:
        return np.array([split == name for split in self.splits.names], bool)[self.split]

    def get_image_name(self, index: int) -> str:
        return self.rows.take_rows(np.array([index]), ["image"])["image"][0].as_py()


def _iter_rows(
    source: Source, manifest: Iterable[pa.Table], problems: pa.Table, coco_ids: np.ndarray
) -> Iterator[pa.Table]:
    skipped, start = problems.filter(pc.field("kind").isin(SKIPPED_IMAGE_KINDS)), 0
    listing = source.iter_entries(["image", "version", "labels_version", "split"])
    for entries, manifest_rows in iter_aligned([listing, manifest], "image"):
        names, ids = entries["image"], coco_ids[start : start + len(entries)]
        rows = manifest_rows.take(pc.index_in(names, manifest_rows["image"]))
        is_readable = rows["image"].is_valid()
        is_labelled = pc.if_else(
            is_readable, rows["objects"].is_valid(), entries["labels_version"].is_valid()
        )
        listed = {name: entries[name] for name in ("image", "version", "labels_version")}
        listed["uri"] = source.root.get_uris(names)
        yield pa.table(
            dict(zip(rows.column_names, rows.columns, strict=True))
            | {name: pc.coalesce(rows[name], values) for name, values in listed.items()}
            | {
                "split": pc.if_else(is_labelled, entries["split"].fill_null("all"), "unlabelled"),
                "status": pc.if_else(is_readable, "ok", "error"),
                "error": skipped["detail"].take(pc.index_in(names, skipped["path"])),
                "retry": np.zeros(len(names), bool),
                "coco_id": pa.array(ids, mask=ids < 0),
            }
        )
        start += len(entries)
