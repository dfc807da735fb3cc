"""Keep the rows of a replaced model whose images have a new `version` but equal bytes, as after a move."""

from dataclasses import dataclass
from functools import cached_property, partial

import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.keyed_table import KeyedTable, iter_file_groups
from boxscore.core.arrow import iter_slices, with_column
from boxscore.datasets import Source
from boxscore.datasets.loader import ImageLoader, LoadFailure
from boxscore.runtime.executors import RowStream, StageConfig
from boxscore.scoring.outages import OutageDetector, count_unavailable
from boxscore.scoring.pending import PendingWork
from boxscore.scoring.tables import EARLIER_FILE, EARLIER_MODEL_ID, MANIFEST_FILE, run_update

_CONFIG = StageConfig(name="Verify", batch_rows=4096, seconds_per_row=0.001)
_COLUMNS = ["image", "version", EARLIER_MODEL_ID, EARLIER_FILE, MANIFEST_FILE]
_READS = pa.schema({"content_hash": pa.string(), "failure": pa.string(), "error": pa.string()})


def update_versions(source: Source, work: PendingWork) -> int:
    """Hash the images of the entries that have an `EARLIER_FILE`, and return the number of unchanged ones.

    Their rows get the listed `version`. All other images, including unreadable ones, remain pending.
    """
    batches = (
        entries.filter(entries[EARLIER_FILE].is_valid()) for entries in work.entries.iter_batches(_COLUMNS)
    )
    manifest = work.manifest.table if work.manifest else None
    stage = _VerificationStage(OutageDetector(source.root), work.earlier_tables, manifest)
    entries = RowStream(filter(len, batches), work.unverified_count)
    return sum(map(len, run_update(stage, entries, _CONFIG, work.problems.directory, *source.directories)))


@dataclass
class _VerificationStage:
    """Updates the rows of those entries whose bytes are unchanged, and returns their `EARLIER_FILE`."""

    outages: OutageDetector
    predictions: dict[str, KeyedTable]
    manifest: KeyedTable | None

    @cached_property
    def _loader(self) -> ImageLoader:
        return ImageLoader(self.outages.root)

    def __call__(self, entries: pa.Table) -> pa.Table:
        reads = pa.concat_tables(map(self._read_images, iter_slices(entries, self.outages.max_count)))
        entries = entries.append_column("content_hash", reads["content_hash"])
        if self.manifest:  # first, because the predictions alone mark an image as done
            for file_index, file_entries in iter_file_groups(entries, MANIFEST_FILE):
                self.manifest.update_file(file_index, partial(_merge_versions, file_entries))
        unchanged = [entries[:0]]
        for model_id, table in self.predictions.items():
            model_entries = entries.filter(pc.equal(entries[EARLIER_MODEL_ID], model_id))
            for file_index, file_entries in iter_file_groups(model_entries, EARLIER_FILE):
                stored = table.read_rows(file_index, ["image", "content_hash"])
                unchanged.append(file_entries.take(_match_content(stored, file_entries).drop_null()))
                table.update_file(file_index, partial(_merge_versions, file_entries))
        return pa.concat_tables(unchanged).select([EARLIER_FILE])

    def _read_images(self, entries: pa.Table) -> pa.Table:
        """Return the `_READS` row of each of `entries`. No image is decoded."""
        images = self._loader.prefetch_images(entries.select(["image", "version"]).to_pylist())
        rows = [
            {"failure": result.kind, "error": result.message}
            if isinstance(result := image.load(len), LoadFailure)
            else {"content_hash": result.content_hash}
            for image in images
        ]
        reads = pa.Table.from_pylist(rows, _READS)
        self.outages.record_batch(len(reads), count_unavailable(reads), reads["error"][-1].as_py())
        self.outages.require_no_outage()
        return reads


def _match_content(rows: pa.Table, entries: pa.Table) -> pa.ChunkedArray:
    """Return, for each of `rows`, the index of the entry with its `image` and `content_hash`, or null."""
    indices = pc.index_in(rows["image"], entries["image"])
    return pc.if_else(pc.equal(rows["content_hash"], entries["content_hash"].take(indices)), indices, None)


def _merge_versions(entries: pa.Table, rows: pa.Table) -> pa.Table | None:
    versions = entries["version"].take(_match_content(rows, entries))
    if versions.null_count == len(rows):
        return None
    return with_column(rows, "version", pc.coalesce(versions, rows["version"]))
