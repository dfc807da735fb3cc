"""`--draw`: render each image with the boxes and labels of its stored prediction row."""

import hashlib
import io
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import PurePosixPath

import pyarrow as pa
import pyarrow.compute as pc
import yaml
from PIL import Image

from boxscore.artifacts.execution import SETTINGS_FILE
from boxscore.artifacts.keyed_table import KeyedTable
from boxscore.artifacts.lease import LeaseToken
from boxscore.artifacts.model_cards import StoredModel
from boxscore.artifacts.ownership import require_replaceable
from boxscore.artifacts.schemas import create_versioned_schema
from boxscore.artifacts.table_index import TableIndex
from boxscore.artifacts.tables import list_table_files
from boxscore.core.drawing import draw_detections
from boxscore.core.images import HEIF_SUFFIXES, IMAGE_SUFFIXES, compute_content_hash, decode_image
from boxscore.core.prefetch import Prefetcher
from boxscore.core.progress import log_message, show_progress
from boxscore.core.samples import ValueRange
from boxscore.core.thresholds import Thresholds
from boxscore.datasets import Source
from boxscore.datasets.loader import ImageLoader, LoadFailure, PendingImage
from boxscore.errors import InputError
from boxscore.runtime.executors import StageConfig, run_stage
from boxscore.scoring.loading import Entry
from boxscore.scoring.tables import get_predictions_table
from boxscore.scoring.thresholds import THRESHOLD_COLUMNS
from boxscore.storage import WORK_DIRECTORY, Directory

_MARKER_KEY = f"{WORK_DIRECTORY}/drawings"
_LEDGER_PREFIX = f"{WORK_DIRECTORY}/drawn"
_SIGNATURE = b"\0\0\0\x19freedrawn by boxscore"
"""Appended to every drawing. Decoders ignore trailing bytes, and AVIF parses these as an empty `free` box."""
_SIGNED_PREFIX = "/signed "
"""Starts the ledger stamp of a drawing that has `_SIGNATURE`. No image key starts with a slash."""
_LEDGER_SCHEMA = create_versioned_schema(image=pa.string(), stamp=pa.string())
_DRAWING_SCHEMA = pa.schema([("image", pa.string()), ("error", pa.string()), ("file", pa.large_binary())])


class Drawings:
    """One model's drawings in `draw_directory/MODEL/`.

    A ledger in `output_directory` has a stamp for each drawing, which identifies the row that it shows.
    """

    def __init__(
        self,
        source: Source,
        model: StoredModel,
        thresholds: Thresholds,
        output_directory: Directory,
        draw_directory: Directory,
    ) -> None:
        self._threshold, by_class = thresholds.common, sorted(thresholds.by_class.items())
        self._stamp_suffix = f" {compute_content_hash(repr(by_class).encode())}" if by_class else ""
        self._entries = source.entry_table.read_all(["image", "version"])
        self._source, self._output_directory, self._draw_directory = source, output_directory, draw_directory
        self._model_name, self._model_id = model.card.name, model.card.model_id
        self._value_range = model.card.preprocessing.value_range
        self._directory = get_drawing_directory(draw_directory, model, source.root)
        self._directory_id = hashlib.sha256(draw_directory.get_uri(self._model_name).encode()).hexdigest()[
            :16
        ]
        self._existing_keys = self._directory.list_files()["path"]

    def require_replaceable(self, *, redraw_all: bool) -> None:
        """Raise `InputError` if drawing would replace a file that is not a drawing."""
        outdated = self._entries["image"]
        if not redraw_all:
            outdated = self._find_outdated(self._build_expected_rows(), self._open_ledger())
        keys = _get_drawing_keys(outdated)
        replaced = keys.filter(pc.is_in(keys, self._existing_keys)).to_pylist()
        unsigned = self._load_unsigned_images() if replaced else set()
        require_replaceable(
            self._directory, [key for key in replaced if key not in unsigned], _has_drawing_signature
        )

    def convert_version_stamps(self, lease: LeaseToken) -> None:
        """Replace `version` with `content_hash` in the stamps of 0.3.0, before scoring updates `version`."""
        ledger = self._open_ledger(lease)
        if len(_select_unsigned(ledger)):
            rows = self._open_predictions().rows_at_open
            rows = rows.filter(pc.is_in(_compute_stamps(rows, "version"), ledger.rows_at_open["stamp"]))
            ledger.upsert_rows(
                pa.table([rows["image"], _compute_stamps(rows).fill_null("")], _LEDGER_SCHEMA.names)
            )

    def draw_missing(self, lease: LeaseToken) -> None:
        """Draw each listed image whose drawing is absent or older than its row."""
        root = self._source.root
        _mark_as_output(self._directory, root, self._output_directory)
        predictions, ledger = self._open_predictions(), self._open_ledger(lease)
        outdated = self._find_outdated(predictions.rows_at_open, ledger)
        for rows in predictions.iter_rows(outdated.filter(pc.is_in(outdated, self._entries["image"]))):
            # A truncated row has an `error` too, but its status is "ok" and its detections are valid.
            if results := rows.filter(pc.field("status") == "ok"):
                stage = _DrawingStage(root, self._draw_directory, self._model_name, self._value_range)
                drawn = _draw_rows(results, stage)
                stamps = pc.binary_join_element_wise(
                    _SIGNED_PREFIX, _compute_stamps(drawn, suffix=self._stamp_suffix), ""
                )
                ledger.upsert_rows(pa.table([drawn["image"], stamps], _LEDGER_SCHEMA.names))

    def _build_expected_rows(self) -> pa.Table:
        """Return the stamp columns of each listed image. `content_hash` is null if its version is new."""
        entries, stored = self._entries, self._open_predictions().rows_at_open
        stored = stored.take(pc.index_in(entries["image"], stored["image"]))
        hashes = pc.if_else(pc.equal(stored["version"], entries["version"]), stored["content_hash"], None)
        thresholds = pa.repeat(float(self._threshold), len(entries))
        return pa.table({"image": entries["image"], "content_hash": hashes, "threshold": thresholds})

    def _open_predictions(self) -> TableIndex:
        table = get_predictions_table(self._output_directory, self._model_id)
        return TableIndex(table, ["version", "content_hash", "threshold"])

    def _open_ledger(self, lease: LeaseToken | None = None) -> TableIndex:
        name = f"{_LEDGER_PREFIX}/{self._model_id}/{self._directory_id}"
        return _open_ledger(self._output_directory, name, lease)

    def _find_outdated(self, rows: pa.Table, ledger: TableIndex) -> pa.ChunkedArray:
        """Return the images of `rows` that have no drawing, or one of other content or another threshold."""
        stamps = pc.replace_substring_regex(ledger.rows_at_open["stamp"], f"^{_SIGNED_PREFIX}", "")
        is_current = pc.and_(
            pc.is_in(_compute_stamps(rows, suffix=self._stamp_suffix), stamps),
            pc.is_in(_get_drawing_keys(rows["image"]), self._existing_keys),
        )
        return rows["image"].filter(pc.invert(is_current))

    def _load_unsigned_images(self) -> set[str]:
        """Return the images that boxscore 0.3.0 or earlier drew here: only their ledger identifies them."""
        images: set[str] = set()
        for name in _list_ledgers(self._output_directory, _LEDGER_PREFIX):
            if name.endswith(f"/{self._directory_id}"):
                images.update(_select_unsigned(_open_ledger(self._output_directory, name)).to_pylist())
        return images


def invalidate_drawings(lease: LeaseToken, model_id: str = "") -> None:
    """Mark the drawings of `model_id`, or by default of all models, as outdated."""
    for name in _list_ledgers(lease.directory, f"{_LEDGER_PREFIX}/{model_id}"):
        ledger = _open_ledger(lease.directory, name, lease)
        unsigned = _select_unsigned(ledger)  # their entries remain as the proof that boxscore drew them
        rows = pa.table([unsigned, pa.repeat("", len(unsigned))], _LEDGER_SCHEMA.names)
        ledger.upsert_rows(rows, replacing=ledger.rows_at_open["image"])


def _open_ledger(output_directory: Directory, name: str, lease: LeaseToken | None = None) -> TableIndex:
    return TableIndex(KeyedTable(output_directory, name, _LEDGER_SCHEMA, lease), ["stamp"])


def _list_ledgers(output_directory: Directory, prefix: str) -> set[str]:
    return {key.rpartition("/")[0] for key in list_table_files(output_directory, prefix)}


def _select_unsigned(ledger: TableIndex) -> pa.ChunkedArray:
    return ledger.rows_at_open["image"].filter(
        pc.invert(pc.starts_with(ledger.rows_at_open["stamp"], _SIGNED_PREFIX))
    )


def _has_drawing_signature(directory: Directory, key: str) -> bool:
    return directory.read(key).endswith(_SIGNATURE)


def get_drawing_directory(draw_directory: Directory, model: StoredModel, data: Directory) -> Directory:
    """Return the directory for `model`'s drawings. Raise `InputError` if it could contain files of `data`."""
    directory = Directory(draw_directory.get_uri(model.card.name))
    if directory.contains_directory(data) or (
        data.contains_directory(directory)
        and not directory.has_key(_MARKER_KEY)
        and len(directory.list_files())
    ):
        raise InputError(
            f"Drawings in {directory} could overwrite the data in {data}. Choose another --draw directory."
        )
    return directory


def _mark_as_output(directory: Directory, data: Directory, output_directory: Directory) -> None:
    """Mark a drawing `directory` inside `data` as an output, so that later commands do not list it."""
    if data.contains_directory(directory) and not directory.has_key(SETTINGS_FILE):
        directory.write(_MARKER_KEY, b"")
        directory.write(SETTINGS_FILE, yaml.safe_dump({"drawn_from": output_directory.url}).encode())


def _get_drawing_keys(images: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the keys of the drawings of `images`. An absolute path or a URL becomes a relative key."""
    return pc.utf8_ltrim(pc.replace_substring(images, "://", "/"), "/")


def _compute_stamps(
    rows: pa.Table, content_column: str = "content_hash", suffix: str = ""
) -> pa.ChunkedArray:
    """Return each row's image, content and threshold, then `suffix`, as the stamp of its drawing."""
    stamps = pc.binary_join_element_wise(
        rows["image"], rows[content_column], rows["threshold"].cast(pa.string()), " "
    )
    return pc.binary_join_element_wise(stamps, suffix, "")


@dataclass
class _DrawingStage:
    """Maps prediction rows to `_DRAWING_SCHEMA`.

    Workers write drawings to a remote `draw_directory` themselves. For a local one, which they may not be
    able to access, they return the files to the driver.
    """

    root: Directory
    draw_directory: Directory
    model_name: str
    value_range: ValueRange | None = None

    @cached_property
    def _loader(self) -> ImageLoader:
        return ImageLoader(self.root)

    @cached_property
    def _uploader(self) -> Prefetcher:
        return Prefetcher(is_slow=True)

    def __call__(self, batch: pa.Table) -> pa.Table:
        rows = batch.to_pylist()
        draw_image = partial(_draw_image, value_range=self.value_range)
        drawings: Iterator[Entry] = map(draw_image, rows, self._loader.prefetch_images(rows))
        if not self.draw_directory.is_local:
            uploads = self._uploader(partial(self.write_drawing, drawing) for drawing in drawings)
            drawings = (wait_for_upload() for wait_for_upload in uploads)
        return pa.Table.from_pylist([*drawings], _DRAWING_SCHEMA)

    def write_drawing(self, drawing: Entry) -> Entry:
        """Write the `file` of `drawing`, if it has one, and return the row without it."""
        if drawing.get("file"):
            [key] = _get_drawing_keys(pa.chunked_array([[drawing["image"]]])).to_pylist()
            self.draw_directory.write(f"{self.model_name}/{key}", drawing["file"])
        return drawing | {"file": None}


def _draw_rows(rows: pa.Table, stage: _DrawingStage) -> pa.Table:
    """Draw the images of `rows`, log each failure, and return the rows that were drawn."""
    is_local = stage.root.is_local and stage.draw_directory.is_local
    config = StageConfig(
        batch_rows=8 if is_local else 32,  # enough to overlap a bucket's requests
        seconds_per_row=0.01,
        isolated=True,
        io_bound=not is_local,
    )
    batches = run_stage(stage, rows.select(["image", "version", *THRESHOLD_COLUMNS, "detections"]), config)
    drawn_images = []
    with show_progress(f"Drawing {stage.model_name}", len(rows)) as advance, closing(batches):
        for batch in batches:
            for drawing in map(stage.write_drawing, batch.to_pylist()):
                if drawing["error"]:
                    log_message(f"Could not draw {stage.root.get_uri(drawing['image'])}: {drawing['error']}")
                else:
                    drawn_images.append(drawing["image"])
            advance(len(batch))
    return rows.filter(pc.is_in(rows["image"], pa.array(drawn_images, pa.string())))


def _draw_image(row: Entry, image: PendingImage, value_range: ValueRange | None) -> Entry:
    """Return the `_DRAWING_SCHEMA` row for the prediction `row`, with either a `file` or an `error`."""
    try:
        result = image.load(partial(_render_drawing, row, value_range))
    except ValueError as error:  # from Pillow, such as for an image too large for the output format
        return {"image": row["image"], "error": str(error) or type(error).__name__}
    if isinstance(result, LoadFailure):
        return {"image": row["image"], "error": result.message}
    return {"image": row["image"], "file": result.decoded}


def _render_drawing(row: Entry, value_range: ValueRange | None, data: bytes) -> bytes:
    """Draw the detections at or above the threshold on the image file `data`, and encode the result."""
    decoded = decode_image(data, value_range=value_range)  # downscales a very large image
    image, scale = decoded.image, decoded.pixels.shape[1] / decoded.metadata.width
    del decoded  # encoding needs only the Pillow copy
    thresholds = Thresholds(row["threshold"], dict(row.get("class_thresholds") or ()))
    detections = [box for box in row["detections"] if box["score"] >= thresholds.get_threshold(box["label"])]
    draw_detections(image, detections, scale)
    file = io.BytesIO()
    suffix = PurePosixPath(row["image"]).suffix.lower()
    suffix = suffix if suffix in IMAGE_SUFFIXES else ".jpg"  # a list of URIs can name any file
    # There is no HEVC encoder. AVIF uses the same HEIF container.
    image.save(file, "AVIF" if suffix in HEIF_SUFFIXES else Image.registered_extensions()[suffix], quality=90)
    return file.getvalue() + _SIGNATURE
