"""Select the images of a ranking, with SQL over the metadata of the models' labelled rows."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.schemas import RANKED
from boxscore.artifacts.tables import read_table
from boxscore.artifacts.training_images import load_training_hashes
from boxscore.evaluation.columns import GroundTruth, Vocabulary
from boxscore.evaluation.scratch import Database, fetch_count
from boxscore.evaluation.stored import StoredPredictions
from boxscore.storage import Directory

SPLITS = ("val", "all", "test", "train")
"""Models are ranked on the first of these that has objects."""

type ImageNames = pa.ChunkedArray | pa.Table | pa.RecordBatchReader
"""The names themselves, or rows that have the column `image`."""

_METADATA_COLUMNS = ["image", "content_hash", "split", "coco_id", "width", "height"]
_LABELLED = """
    CREATE TABLE labelled (
        image text, content_hash text, split text, coco_id bigint, width int, height int,
        model int, file int, row_index int, failed bool, checksum double
    )"""
# Comparing hashes keeps the aggregate states at a fixed size, so that DuckDB can spill them.
_COMMON = """
    CREATE TABLE selected AS
    SELECT image, content_hash, split, coco_id, width, height, combined.failed, has_unread_labels
    FROM labelled JOIN (
        SELECT image, min(model) AS model, bool_or(failed) AS failed,
               bool_or(checksum IS NULL) AS has_unread_labels
        FROM (SELECT *, if(content_hash IS NULL, NULL, hash(content_hash)) AS content FROM labelled)
        GROUP BY image
        HAVING count(*) = (SELECT count(DISTINCT model) FROM labelled)
           AND min(checksum) IS NOT DISTINCT FROM max(checksum)
           AND min(content) IS NOT DISTINCT FROM max(content) AND min(hash(split)) = max(hash(split))
    ) AS combined USING (image, model)"""


@dataclass(frozen=True)
class RankedImages:
    """The selected images, in the order that breaks ties between equal scores. In SQL, the view `ranked`."""

    database: Database
    models: dict[int, StoredPredictions]
    """The models that have rows for the images, by their number in the table `labelled`."""
    class_names: list[str]
    """The sorted labels of the objects."""
    split: np.ndarray
    """(images,): indices into `SPLITS`."""
    failed: np.ndarray
    """(images,): the image failed for some model, and so counts as a miss for all."""
    has_unread_labels: np.ndarray
    sizes_wh: np.ndarray

    def __len__(self) -> int:
        return len(self.split)

    def iter_rows(self, model: int, columns: list[str]) -> Iterator[tuple[np.ndarray, pa.RecordBatch]]:
        """Yield `(image_indices, batch)` with `columns` of the stored rows of `model`."""
        locations = self.database.sql(
            f"""SELECT file, row_index, image_index FROM labelled JOIN ranked USING (image)
                WHERE model = {model} ORDER BY file, row_index"""
        ).fetchnumpy()
        files, starts = np.unique(locations["file"], return_index=True)
        row_indices, image_indices = (
            np.split(np.asarray(locations[name]), starts[1:]) for name in ("row_index", "image_index")
        )
        for file, rows, images in zip(files.tolist(), row_indices, image_indices, strict=True):
            for positions, batch in self.models[model].iter_rows(file, rows, columns):
                yield images[positions], batch


class ImageSelection:
    """The labelled rows of `models`. The methods narrow them down, in the order of their definition."""

    def __init__(self, database: Database, models: list[StoredPredictions]) -> None:
        self._database, self._vocabulary = database, Vocabulary()
        self.notes: list[str] = []
        self.has_excluded_models = False
        self._models = dict(enumerate(models))
        database.execute(_LABELLED)
        for number, model in self._models.items():
            self._insert_labelled_rows(number, model)
        self.models = self._find_labelled_models()
        """The models that have labelled rows, by their index in `models`."""

    def exclude_earlier_models(self, model_ids: Collection[str]) -> None:
        """Exclude the models that a promotion replaced, which would limit the ranking to their old images."""
        for number, model in self.models.items():
            if model.model_id in model_ids:
                self._database.execute(f"DELETE FROM labelled WHERE model = {number}")
                self.has_excluded_models = True
                self.notes.append(
                    f"{model.model} is not ranked, because another model was promoted. That model is ranked"
                    " on the images that it has scored, which include older ones only after --backfill."
                )
        if self.has_excluded_models:
            self.models = self._find_labelled_models()

    def restrict_to_listing(self, labelled_images: ImageNames) -> None:
        """Exclude the rows whose image is not in `labelled_images`. No stored row changes."""
        if not self.models:
            return
        if isinstance(labelled_images, pa.ChunkedArray):
            labelled_images = pa.table({"image": labelled_images})
        self._database.register("listed", labelled_images)
        self._database.execute(
            "CREATE TABLE unlisted AS SELECT image FROM labelled EXCEPT SELECT image FROM listed"
        )
        self._database.execute("DELETE FROM labelled WHERE image IN (FROM unlisted)")
        previous_models, self.models = self.models, self._find_labelled_models()
        self.notes += [
            f"{model.model} is not ranked: it has scored none of the listed, labelled images."
            for number, model in previous_models.items()
            if number not in self.models
        ]
        if unlisted_count := fetch_count(self._database, "unlisted"):
            self.notes.append(
                f"{unlisted_count:,} labelled images of earlier runs are not ranked, because they were"
                " deleted, moved, excluded or are no longer labelled. Their rows stay in predictions."
            )

    def merge_splits(self) -> None:
        """Assign every image to the split `all`."""
        self._database.execute("UPDATE labelled SET split = 'all'")

    def select_common_images(self) -> None:
        """Select the images that all models scored with equal content, split and objects."""
        self._database.execute(_COMMON)
        scored_count = fetch_count(self._database, "(SELECT DISTINCT image FROM labelled)")
        if excluded_count := scored_count - fetch_count(self._database, "selected"):
            self.notes.append(
                f"{excluded_count:,} labelled images are not ranked, because not every model has scored"
                " their current version. Score them with all models to include them."
            )

    def mark_training_images(self, runs: dict[str, Directory], output_directory: Directory) -> None:
        """Set the split of every image that a model was trained on to `train`, matching by content hash.

        `runs` maps model ids to their runs. If a model's training images are unknown, the `train` images of
        the previous ranking stay `train`.
        """
        moved_count = 0
        for model_id, run in runs.items():
            column, values = "content_hash", load_training_hashes(output_directory, model_id, run)
            if values is None:
                self.notes.append(
                    f"The training images of model_id={model_id} are unknown, because {run} is missing,"
                    " denied or retrained. Only images that the previous ranking counted as train are"
                    " excluded."
                )
                previous = read_table(output_directory, "ranked") or RANKED.empty_table()
                column, values = "image", previous["image"].filter(pc.equal(previous["split"], "train"))
            self._database.register("trained", pa.table({column: values}))
            moved_count += self._modify_rows(
                f"UPDATE selected SET split = 'train' WHERE split <> 'train' AND {column} IN (FROM trained)"
            )
        if moved_count:
            self.notes.append(
                f"{moved_count:,} images count as train here, because a model was trained on them."
            )

    def exclude_content(self, content_hashes: Iterable[pa.ChunkedArray]) -> None:
        for hashes in content_hashes:
            self._database.register("excluded", pa.table({"content_hash": hashes}))
            self._database.execute("DELETE FROM selected WHERE content_hash IN (FROM excluded)")

    def exclude_cross_split_copies(self) -> None:
        """Exclude the `val` and `test` images that have an exact copy in an earlier split."""
        copy_count = sum(
            self._modify_rows(
                f"""DELETE FROM selected WHERE split = '{split}'
                    AND content_hash IN (SELECT content_hash FROM selected WHERE split IN {earlier_splits})"""
            )
            for split, earlier_splits in (("test", ["train", "val"]), ("val", ["train"]))
        )
        if copy_count:
            self.notes.append(
                f"{copy_count:,} images are not ranked, because an earlier split has an exact copy."
            )

    def apply_splits(self, ranked: pa.Table) -> None:
        """Keep only the images of the stored table `ranked`, with their splits there."""
        self._database.register("previous", ranked)
        self._database.execute(
            """CREATE OR REPLACE TABLE selected AS
               SELECT selected.* REPLACE (previous.split AS split)
               FROM selected JOIN previous USING (image)"""
        )

    def build_ranked_images(self) -> RankedImages | None:
        """Number the selected images, or return None if there is none."""
        self._database.execute(
            """CREATE TABLE ordered AS
               SELECT * EXCLUDE (content_hash, coco_id) FROM selected ORDER BY coco_id, image;
               CREATE VIEW ranked AS SELECT rowid::int AS image_index, * FROM ordered;
               DROP TABLE selected"""
        )
        columns = self._database.sql(
            f"""SELECT coalesce(list_position({[*SPLITS]}, split) - 1, -1)::tinyint, failed,
                       has_unread_labels, coalesce(width, 0), coalesce(height, 0) FROM ranked"""
        ).fetchnumpy()
        split, failed, has_unread_labels, *sides = map(np.asarray, columns.values())
        if not len(split):
            return None
        class_names = sorted(self._vocabulary.names)
        return RankedImages(
            self._database,
            self.models,
            class_names,
            split,
            failed,
            has_unread_labels,
            np.stack(sides, axis=1),
        )

    def _insert_labelled_rows(self, number: int, model: StoredPredictions) -> None:
        for file, flags in enumerate(model.iter_row_flags()):
            if not len(rows := np.flatnonzero(flags.is_labelled)):
                continue
            parts = []
            for positions, batch in model.iter_rows(file, rows, [*_METADATA_COLUMNS, "objects"]):
                columns = {name: batch[name] for name in _METADATA_COLUMNS} | {
                    "model": np.full(len(batch), number),
                    "file": np.full(len(batch), file),
                    "row_index": rows[positions],
                    "failed": flags.failed[rows[positions]],
                    "checksum": _compute_object_checksums(batch["objects"], self._vocabulary),
                }
                parts.append(pa.table(columns))
            self._database.from_arrow(pa.concat_tables(parts)).insert_into("labelled")

    def _find_labelled_models(self) -> dict[int, StoredPredictions]:
        numbers = self._database.sql("SELECT DISTINCT model FROM labelled ORDER BY model").fetchall()
        return {number: self._models[number] for (number,) in numbers}

    def _modify_rows(self, statement: str) -> int:
        """Run an UPDATE or DELETE `statement`, and return the number of affected rows."""
        return self._database.execute(statement).fetchall()[0][0]


def _compute_object_checksums(lists: pa.Array, vocabulary: Vocabulary) -> pa.Array:
    """Return a checksum of each image's objects, independent of their order. Null for a null list."""
    objects = GroundTruth.from_arrow(lists, vocabulary)
    values = np.column_stack([objects.box, objects.label, objects.ignore, objects.crowd])
    checksums = np.sin((values * np.sqrt([2, 3, 5, 7, 11, 13, 17])).sum(axis=1) + 1)
    sums = np.bincount(objects.image, checksums, len(lists)).round(9)
    return pa.array(sums, pa.float64(), mask=np.asarray(lists.is_null()))
