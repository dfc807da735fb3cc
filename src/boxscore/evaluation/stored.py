"""Read the stored rows of a model, one batch at a time."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from boxscore.artifacts.schemas import Row
from boxscore.artifacts.tables import convert_read_errors, open_listed_parquet, select_table_files
from boxscore.core.prefetch import prefetch_calls
from boxscore.storage import Directory

_ROWS_PER_BATCH = 1024
_MAX_CONCURRENT_READS = 8


class RowFlags(NamedTuple):
    """Masks (rows,) of one file."""

    is_labelled: np.ndarray
    failed: np.ndarray


@dataclass(frozen=True)
class StoredPredictions:
    """The files of one model in `predictions`."""

    output_directory: Directory
    model: str
    model_id: str
    files: list[Row]
    """Rows of the directory's listing."""

    def iter_rows(
        self, file_index: int, row_indices: np.ndarray, columns: list[str]
    ) -> Iterator[tuple[slice, pa.RecordBatch]]:
        """Yield the ascending `row_indices` of a file in batches, each with its slice of `row_indices`.

        A batch lacks those of `columns` that the file's release did not write.
        """
        file, start = self._open_file(file_index), 0
        columns = [name for name in columns if name in file.schema_arrow.names]
        with convert_read_errors(self._get_uri(file_index)):
            for batch in file.iter_batches(_ROWS_PER_BATCH, columns=columns, use_threads=False):
                first, last = np.searchsorted(row_indices, [start, start + len(batch)])
                if last - first == len(batch):
                    yield slice(first, last), batch
                elif first < last:
                    yield slice(first, last), batch.take(row_indices[first:last] - start)
                if last == len(row_indices):
                    return
                start += len(batch)

    def iter_columns(self, columns: list[str]) -> Iterator[pa.Table]:
        """Yield `columns` of each of `files`, in order."""
        return self._map_files(partial(self.read_columns, columns=columns))

    def iter_row_flags(self) -> Iterator[RowFlags]:
        """Yield the flags of each of `files`, in order."""
        return self._map_files(self._read_row_flags)

    def read_columns(self, file_index: int, columns: list[str]) -> pa.Table:
        with convert_read_errors(self._get_uri(file_index)):
            return self._open_file(file_index).read(columns, use_threads=False)

    def _read_row_flags(self, file_index: int) -> RowFlags:
        file = self._open_file(file_index)
        with convert_read_errors(self._get_uri(file_index)):
            rows = file.read(["split", "status"], use_threads=False)
            is_labelled = pc.not_equal(rows["split"], "unlabelled").to_numpy()
            failed = pc.equal(rows["status"], "error").to_numpy()
            if is_labelled.any():  # one field shows whether the list is null
                objects = file.read(["objects.list.element.ignore"], use_threads=False)["objects"]
                is_labelled = is_labelled & (failed | objects.is_valid().to_numpy())
        return RowFlags(is_labelled, failed)

    def _map_files[T](self, read_file: Callable[[int], T]) -> Iterator[T]:
        reads = (partial(read_file, file_index) for file_index in range(len(self.files)))
        with ThreadPoolExecutor(_MAX_CONCURRENT_READS) as pool:
            for get_result in prefetch_calls(pool, reads, _MAX_CONCURRENT_READS):
                yield get_result()

    def _get_uri(self, file_index: int) -> str:
        return self.output_directory.get_uri(self.files[file_index]["path"])

    def _open_file(self, file_index: int) -> pq.ParquetFile:
        return open_listed_parquet(self.output_directory, self.files[file_index])


def load_stored_predictions(output_directory: Directory) -> list[StoredPredictions]:
    """Return every model that has rows in `output_directory`, sorted by name."""
    files = {file["path"]: file for file in output_directory.list_files("predictions").to_pylist()}
    keys, models = sorted(select_table_files(output_directory, "predictions", files)), []
    for model_id, model_keys in groupby(keys, lambda key: key.split("/")[1]):
        stored = StoredPredictions(output_directory, "", model_id, [files[key] for key in model_keys])
        names = (stored.read_columns(index, ["model"])["model"] for index in range(len(stored.files)))
        if column := next(filter(len, names), None):
            models.append(replace(stored, model=column[0].as_py()))
    return sorted(models, key=lambda stored: stored.model)
