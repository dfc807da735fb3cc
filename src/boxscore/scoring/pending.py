"""Compare a listing with the stored rows, to find the images that need inference or new labels.

Each table's keys are sorted on disk and merged with the sorted listing, so memory does not grow with either.
Only the files whose key range overlaps the listing's are read.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pydantic_core import to_json

from boxscore.artifacts.file_allocator import FileAllocator
from boxscore.artifacts.lease import LeaseToken
from boxscore.artifacts.tables import convert_read_errors
from boxscore.core.arrow import iter_aligned, with_column
from boxscore.core.spill import SpilledTable, iter_sorted
from boxscore.core.thresholds import Thresholds
from boxscore.datasets import Source
from boxscore.datasets.annotations import ManifestAnnotationReader
from boxscore.datasets.source import USER_COLUMNS
from boxscore.scoring.tables import (
    EARLIER_FILE,
    EARLIER_MODEL_ID,
    HAS_PROBLEMS,
    MANIFEST_FILE,
    PROBLEMS_FILE,
    get_file_column,
    get_manifest_table,
    get_predictions_table,
    get_problems_table,
)
from boxscore.scoring.thresholds import has_thresholds
from boxscore.storage import BROKEN_LINK, Directory

_COMPARED_COLUMNS = ("version", "labels_version", "split", "retry", "status")
_ORDER_COLUMN = "order"


class Action(IntEnum):
    """What one model must do for one listed image."""

    NONE = 0
    RELABEL = 1
    """The image is unchanged, but its labels, split or attributes changed."""
    RESCORE = 2
    SCORE_NEW = 3


def get_action_column(model_id: str) -> str:
    return f"action {model_id}"


def find_actions(entries: pa.Table, stored: pa.Table, *, has_final_splits: bool = False) -> np.ndarray:
    """Return the `Action` (N,) for `entries`, given one model's `stored` rows, which are aligned with them.

    With `has_final_splits`, as in a manifest, an entry's `split` also says whether it is unlabelled.
    """

    def find_changed(name: str, expected: pa.ChunkedArray) -> np.ndarray:
        return _to_mask(pc.not_equal(stored[name].fill_null(""), expected.fill_null("")))

    if stored["has_row"].null_count == len(stored):
        return np.full(len(stored), Action.SCORE_NEW, np.int8)
    is_outdated = find_changed("version", entries["version"]) | _to_mask(stored["retry"])
    # A link that has lost its target keeps its row, as a deleted image does.
    is_outdated &= _to_mask(pc.not_equal(entries["version"], BROKEN_LINK))
    is_labelled = has_final_splits | _to_mask(pc.not_equal(stored["split"], "unlabelled"))
    has_new_labels = is_labelled & find_changed("split", entries["split"].fill_null("all"))
    for name in {"labels_version", "attributes"} & set(entries.column_names):
        has_new_labels |= find_changed(name, entries[name])
    return np.select(
        [~_to_mask(stored["has_row"]), is_outdated, has_new_labels],
        [Action.SCORE_NEW, Action.RESCORE, Action.RELABEL],
    ).astype(np.int8)


class PendingWork:
    """The result of comparing `source` with the tables of the models in `thresholds`. It writes nothing.

    `entries` has the listed images that need an action, with each model's action, and their file in each
    table, which is null if they have none yet. A model in `earlier_model_ids` skips each image that has an
    up-to-date row of the first of those models that scored it.
    """

    def __init__(
        self,
        source: Source,
        thresholds: Mapping[str, Thresholds],
        output_directory: Directory,
        *,
        lease: LeaseToken | None = None,
        with_manifest: bool = False,
        earlier_model_ids: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        self._source, self._thresholds = source, thresholds
        self._image_range = image_range = _find_image_range(source)
        self._earlier_ids = [
            (model_id, earlier_id)
            for model_id, earlier_ids in (earlier_model_ids or {}).items()
            for earlier_id in earlier_ids
        ]
        self.earlier_tables = {
            model_id: get_predictions_table(output_directory, model_id, lease)
            for _, model_id in self._earlier_ids
        }
        self.predictions = {
            model_id: FileAllocator(
                get_predictions_table(output_directory, model_id, lease),
                image_range,
                partial(self._compare_thresholds, model_id),
            )
            for model_id in thresholds
        }
        manifest = get_manifest_table(output_directory, lease)
        self.manifest = FileAllocator(manifest, image_range) if with_manifest else None
        self.problems = get_problems_table(output_directory, lease)
        self.action_counts: Counter[tuple[Action, ...]] = Counter()
        """The number of `entries` with each combination of the models' actions."""
        self.files_to_rematch: dict[str, list[int]] = {model_id: [] for model_id in thresholds}
        """The files with a row, of a listed or a deleted image, that has other thresholds."""
        self.lost_manifest_rows: dict[str, list[pa.Table]] = {model_id: [] for model_id in thresholds}
        """The `image`, `file` and `MANIFEST_FILE` of the `ok` rows that have no manifest row."""
        self.unverified_count = 0
        """The number of `entries` with an `EARLIER_FILE`, whose row there differs only in `version`."""
        self.has_stored_entries = False
        """Whether any of `entries` has a file in a model's table."""
        self.entries = SpilledTable(self._iter_pending_entries())
        if self.has_stored_entries:
            self.entries = SpilledTable(self._iter_entries_by_file())

    @property
    def needs_repair(self) -> bool:
        """Whether stored rows must be updated, and compared again, before `entries` is valid."""
        return any(self.files_to_rematch.values()) or any(self.lost_manifest_rows.values())

    def count_entries(self, model_id: str, *actions: Action) -> int:
        """Return the number of entries for which `model_id` has one of `actions`."""
        index = [*self.predictions].index(model_id)
        return sum(count for key, count in self.action_counts.items() if key[index] in actions)

    def count_groups(self) -> Counter[tuple[str, ...]]:
        """Return the number of images that exactly each set of models must score."""
        groups: Counter[tuple[str, ...]] = Counter()
        for actions, count in self.action_counts.items():
            groups[self._select_scoring_models(actions)] += count
        del groups[()]
        return groups

    def count_new_rows(self, model_ids: tuple[str, ...]) -> Counter[str]:
        """Return the number of rows that the group `model_ids` adds to each model's table."""
        counts: Counter[str] = Counter()
        for actions, count in self.action_counts.items():
            if self._select_scoring_models(actions) == model_ids:
                pairs = zip(self.predictions, actions, strict=True)
                counts.update({model_id: count for model_id, action in pairs if action == Action.SCORE_NEW})
        return counts

    def _select_scoring_models(self, actions: Sequence[Action]) -> tuple[str, ...]:
        pairs = zip(self.predictions, actions, strict=True)
        return tuple(model_id for model_id, action in pairs if action >= Action.RESCORE)

    def iter_group(self, model_ids: Sequence[str]) -> Iterator[pa.Table]:
        """Yield the entries that exactly `model_ids` must score, so that each image is fetched once."""
        for entries in self.entries.iter_batches():
            masks = [
                (entries[get_action_column(model_id)].to_numpy() >= Action.RESCORE) == (model_id in model_ids)
                for model_id in self.predictions
            ]
            if (mask := np.all(masks, axis=0)).any():
                yield entries if mask.all() else entries.filter(mask)

    def _iter_pending_entries(self) -> Iterator[pa.Table]:
        has_attributes = USER_COLUMNS in self._source.entry_table.schema.names
        columns = [*_COMPARED_COLUMNS, *["attributes"] * has_attributes]
        streams = [
            self._source.iter_entries(),
            FileAllocator(self.problems).iter_sorted_index(),
            self.manifest.iter_sorted_index()
            if self.manifest
            else islice(FileAllocator(self.problems).iter_sorted_index(), 1),  # an empty index
            *(allocator.iter_sorted_index(columns) for allocator in self.predictions.values()),
            *(
                FileAllocator(self.earlier_tables[model_id], self._image_range).iter_sorted_index(columns)
                for _, model_id in self._earlier_ids
            ),
        ]
        is_first = True
        for entries, problems, manifest, *indices in iter_aligned(streams, "image"):
            indices, earlier_indices = indices[: len(self.predictions)], indices[len(self.predictions) :]
            if self.manifest:
                self._record_lost_manifest_rows(manifest, indices)
            if entries or is_first:  # an empty table still gives the schema
                entries = _convert_user_columns(entries) if has_attributes else entries
                yield self._select_pending(entries, problems, manifest, indices, earlier_indices)
            is_first = False

    def _compare_thresholds(self, model_id: str, file_index: int, file: pq.ParquetFile) -> None:
        with convert_read_errors(self.predictions[model_id].table.get_uri(file_index)):
            if not has_thresholds(file, self._thresholds[model_id]):
                self.files_to_rematch[model_id].append(file_index)

    def _select_pending(
        self,
        entries: pa.Table,
        problems: pa.Table,
        manifest: pa.Table,
        indices: list[pa.Table],
        earlier_indices: list[pa.Table],
    ) -> pa.Table:
        has_final_splits = isinstance(self._source.annotation_reader, ManifestAnnotationReader)
        columns: dict[str, pa.ChunkedArray | np.ndarray] = {}
        is_new = np.zeros(len(entries), bool)
        if self._earlier_ids:
            columns[EARLIER_MODEL_ID] = pa.nulls(len(entries), pa.string())
            columns[EARLIER_FILE] = pa.nulls(len(entries), pa.int32())
        for model_id, index in zip(self.predictions, indices, strict=True):
            stored = _look_up(index, entries["image"])
            columns[get_file_column(model_id)] = stored["file"]
            actions = find_actions(entries, stored, has_final_splits=has_final_splits)
            is_unscored = actions == Action.SCORE_NEW
            for (successor_id, earlier_id), earlier_index in zip(
                self._earlier_ids, earlier_indices, strict=True
            ):
                if successor_id == model_id and earlier_index and is_unscored.any():
                    earlier = _convert_old_versions(_look_up(earlier_index, entries["image"]), entries)
                    earlier_actions = find_actions(entries, earlier, has_final_splits=has_final_splits)
                    actions[is_unscored & (earlier_actions == Action.NONE)] = Action.NONE
                    if (is_outdated := is_unscored & (earlier_actions == Action.RESCORE)).any():
                        updated = with_column(earlier, "version", entries["version"])
                        is_outdated &= (
                            find_actions(entries, updated, has_final_splits=has_final_splits) == Action.NONE
                        )
                        for name, values in {
                            EARLIER_MODEL_ID: earlier_id,
                            EARLIER_FILE: earlier["file"],
                        }.items():
                            columns[name] = pc.if_else(is_outdated, values, columns[name])
                    is_unscored &= earlier_actions == Action.SCORE_NEW
            columns[get_action_column(model_id)] = actions
            is_new |= is_unscored
        action_columns = [*map(get_action_column, self.predictions)]
        highest_actions = np.max([columns[name] for name in action_columns], axis=0)
        for name, values in (columns | {"is_new": is_new}).items():
            entries = entries.append_column(
                name, pa.array(values) if isinstance(values, np.ndarray) else values
            )
        if not highest_actions.all():
            entries = entries.filter(highest_actions != Action.NONE)
        for row in (
            entries.group_by(action_columns, use_threads=False).aggregate([([], "count_all")]).to_pylist()
        ):
            self.action_counts[tuple(Action(row[name]) for name in action_columns)] += row["count_all"]
        if self._earlier_ids:
            self.unverified_count += pc.count(entries[EARLIER_FILE]).as_py()
        model_files = self._get_first_model_files(entries)
        self.has_stored_entries |= model_files.null_count < len(entries)
        problem_files = _look_up(problems, entries["image"])["file"]
        entries = entries.append_column(MANIFEST_FILE, _look_up(manifest, entries["image"])["file"])
        entries = entries.append_column(PROBLEMS_FILE, pc.coalesce(problem_files, model_files))
        return entries.append_column(HAS_PROBLEMS, problem_files.is_valid())

    def _get_first_model_files(self, entries: pa.Table) -> pa.ChunkedArray:
        return pc.coalesce(*(entries[get_file_column(model_id)] for model_id in self.predictions))

    def _iter_entries_by_file(self) -> Iterator[pa.Table]:
        """Yield `entries` in the order of their files, new ones last, so that few writes share a file."""

        def iter_numbered(batches: Iterable[pa.Table]) -> Iterator[pa.Table]:
            start = 0
            for entries in batches:
                file_indices = self._get_first_model_files(entries).fill_null(1 << 22).to_numpy()
                order = file_indices.astype(np.int64) << 40 | np.arange(start, start := start + len(entries))
                yield entries.append_column(_ORDER_COLUMN, pa.array(order))

        batches = iter_sorted(iter_numbered(self.entries.iter_batches()), _ORDER_COLUMN)
        return (entries.drop_columns(_ORDER_COLUMN) for entries in batches)

    def _record_lost_manifest_rows(self, manifest: pa.Table, indices: list[pa.Table]) -> None:
        lost_images = pa.chunked_array([], pa.string())
        for model_id, index in zip(self.predictions, indices, strict=True):
            stored = _look_up(manifest, index["image"])
            is_lost = _to_mask(pc.equal(index["status"], "ok")) & ~_to_mask(stored["has_row"])
            if is_lost.any() and self._image_range and self.manifest and self.manifest.has_skipped_files:
                lowest, highest = self._image_range
                is_lost &= _to_mask(
                    pc.and_(pc.greater_equal(index["image"], lowest), pc.less_equal(index["image"], highest))
                )
            if is_lost.any():
                rows = index.select(["image", "file"]).append_column(MANIFEST_FILE, stored["file"])
                rows = rows.filter(is_lost & ~_to_mask(pc.is_in(index["image"], lost_images)))
                self.lost_manifest_rows[model_id].append(rows)
                lost_images = pa.chunked_array([*lost_images.chunks, *rows["image"].chunks], pa.string())


def _find_image_range(source: Source) -> tuple[str, str] | None:
    """Return the lowest and the highest listed image, or None if there is none."""
    if not source.image_count:
        return None
    lowest, highest = source.entry_table.take_rows(np.array([0, source.image_count - 1]), ["image"])[
        0
    ].to_pylist()
    return lowest, highest


def _look_up(index: pa.Table, images: pa.ChunkedArray) -> pa.Table:
    """Return the row of `index` for each of `images`, with nulls where it has none."""
    if not index:
        return pa.table([pa.nulls(len(images), field.type) for field in index.schema], index.column_names)
    return index if index["image"].equals(images) else index.take(pc.index_in(images, index["image"]))


def _convert_old_versions(stored: pa.Table, entries: pa.Table) -> pa.Table:
    """Give `stored` the `version` of the aligned `entries` where both have one size and modification time.

    Up to 0.3.0, a local file's version was `SIZE-SECONDS`. Scoring updates only the selected models.
    """
    old = pc.extract_regex(stored["version"], r"^(?P<size>\d+)-(?P<time>\d+\.\d+)$")
    if old.null_count == len(old):
        return stored
    new = pc.extract_regex(entries["version"], r"^(?P<size>\d+)-(?P<time>\d+)-\d+$")
    seconds, nanoseconds = (
        pc.struct_field(fields, "time").cast(pa.float64()).to_numpy() for fields in (old, new)
    )
    has_equal_size = _to_mask(pc.equal(pc.struct_field(old, "size"), pc.struct_field(new, "size")))
    is_equal = has_equal_size & (np.abs(seconds - nanoseconds / 1e9) < 1e-6)
    return with_column(stored, "version", pc.if_else(is_equal, entries["version"], stored["version"]))


def _convert_user_columns(entries: pa.Table) -> pa.Table:
    """Replace `USER_COLUMNS` with `attributes`, which has each row's values as a JSON object."""
    objects = [
        to_json(values, inf_nan_mode="null", bytes_mode="base64")
        for values in entries[USER_COLUMNS].to_pylist()
    ]
    return entries.drop_columns(USER_COLUMNS).append_column("attributes", pa.array(objects, pa.string()))


def _to_mask(values: pa.ChunkedArray) -> np.ndarray:
    return values.fill_null(False).to_numpy(zero_copy_only=False)
