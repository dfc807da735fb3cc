"""`boxscore export`: write a flat Parquet table, editable annotations, or COCO results."""

import re
from dataclasses import dataclass

from boxscore.artifacts import sql
from boxscore.artifacts.execution import SETTINGS_FILE, read_settings
from boxscore.artifacts.ownership import require_replaceable
from boxscore.artifacts.schemas import EXPORT_SIGNATURE
from boxscore.artifacts.slices import load_slices
from boxscore.errors import InputError
from boxscore.evaluation.coco_export import (
    TABLES,
    count_omitted_images,
    iter_coco_files,
)
from boxscore.exporting.annotation_formats import upload_text
from boxscore.exporting.detections_table import TABLE_DIRECTORY, update_detections_table
from boxscore.exporting.selection import build_no_images_error, connect_selection, lock_directory
from boxscore.settings.results import ExportSettings
from boxscore.storage import Directory

_SIGNATURE_BYTES = 16_384
_RESULTS_SIGNATURE = re.compile(
    rb'\[(\]$|\{"image_id":\d+,"category_id":\d+,"bbox":\[[^]]*\],'
    rb'"score":[^,]+,"file_name":".*","category_name":)'
)


@dataclass(frozen=True)
class ExportResult:
    files: list[str]
    notes: list[str]

    def __repr__(self) -> str:
        return "\n".join([*self.files, *self.notes])


def export(settings: ExportSettings) -> ExportResult:
    results, output_directory = Directory(settings.results), Directory(settings.out)
    sql.require_results(results)
    if settings.format == "coco" and settings.where is None:
        if settings.slice:
            raise InputError(
                f"slice={settings.slice!r} has no effect on COCO results. Remove it, or add --where."
            )
        return _export_coco_results(results, output_directory)
    export_selection = _export_table if settings.format == "parquet" else _export_annotations
    return export_selection(settings, results, output_directory, load_slices(results, settings.slice))


def _export_table(
    settings: ExportSettings, results: Directory, output_directory: Directory, slices: dict[str, str]
) -> ExportResult:
    with (
        lock_directory(output_directory) as lease,
        connect_selection(results, settings.where, slices) as database,
    ):
        update = update_detections_table(database, slices, results, output_directory, lease)
    note = (
        f"{output_directory.get_uri(TABLE_DIRECTORY)} has {update.row_count:,} detections. Partitions: "
        f"{len(update.written_keys):,} written, {update.unchanged_count:,} unchanged, "
        f"{update.removed_count:,} removed."
    )
    return ExportResult([*map(output_directory.get_uri, update.written_keys)], [note])


def _export_annotations(
    settings: ExportSettings, results: Directory, output_directory: Directory, slices: dict[str, str]
) -> ExportResult:
    from boxscore.datasets import open_dataset_root  # the other formats need no dataset reader
    from boxscore.exporting.annotations import AnnotationExport

    if not (stored := read_settings(results)):
        raise InputError(
            f"{results} has no {SETTINGS_FILE}, which locates its images. Rerun the command that wrote it."
        )
    is_joined = stored.settings.get("more_data")  # `data` is then only the common parent of the datasets
    if not is_joined and open_dataset_root(stored.data).contains_directory(output_directory):
        raise InputError(
            f"--out={output_directory} is inside the dataset {stored.data}, whose next run would read the "
            "model-labelled boxes as ground truth. Specify a directory outside it."
        )
    with (
        lock_directory(output_directory) as lease,
        connect_selection(results, settings.where, slices) as database,
    ):
        state = AnnotationExport(output_directory, settings.format, lease)
        state.export_selection(database, stored.data)
    notes = [
        f"Skipped {count:,} images that {reason}, such as {state.skip_examples[reason]}."
        for reason, count in state.skip_counts.items()
    ]
    if notes and not (state.image_count or state.existing_count):
        raise InputError(" ".join(["No selected image can be exported.", *notes, "Restore or rescore them."]))
    if state.existing_count:
        notes.append(
            f"{state.existing_count:,} selected images were exported before, and are left as they are."
        )
    summary = (
        f"Exported {state.image_count:,} images with {state.box_count:,} model-labelled boxes to "
        f"{output_directory}. Correct them before training."
        if state.image_count or state.existing_count
        else f"No scored image in {results} fits where={settings.where or 'true'!r}, so nothing is exported."
    )
    return ExportResult([*map(output_directory.get_uri, state.written_keys)], [summary, *notes])


def _export_coco_results(results: Directory, output_directory: Directory) -> ExportResult:
    """Write the ground truth and every model's detections, for other evaluation tools."""
    written = []
    with sql.connect_database(results, TABLES) as database:
        require_replaceable(
            output_directory, [key for key, _ in iter_coco_files(database)], _has_export_signature
        )
    with sql.connect_database(results, TABLES) as database:
        omitted_count = count_omitted_images(database)
        for key, chunks in iter_coco_files(database):
            upload_text(output_directory, key, chunks)
            written.append(output_directory.get_uri(key))
    if not written:
        raise build_no_images_error(results)
    notes = []
    if omitted_count:  # representing their misses in COCO would require invented boxes
        notes.append(
            f"{omitted_count:,} labelled images could not be decoded and are not exported. The ranking "
            "counts each as a false negative, so metrics computed from these files can be higher. "
            "The table `problems` lists the images."
        )
    return ExportResult(written, notes)


def _has_export_signature(directory: Directory, key: str) -> bool:
    """Return whether boxscore exported the file at `key`.

    A COCO results file is a plain list with no field for a signature. It must start with an entry exactly
    as boxscore formats it, and belong to exported annotations.
    """
    first_bytes = _read_first_bytes(directory, key)
    prefix, is_results_file, _ = key.partition("results/")
    if not is_results_file:
        return first_bytes.startswith(EXPORT_SIGNATURE.encode())
    annotations_key = f"{prefix}annotations.json"
    return (
        bool(_RESULTS_SIGNATURE.match(first_bytes))
        and directory.has_key(annotations_key)
        and _has_export_signature(directory, annotations_key)
    )


def _read_first_bytes(directory: Directory, key: str) -> bytes:
    """Read the start of a file that may not fit in memory."""
    return directory.filesystem.cat_file(directory.get_uri(key), start=0, end=_SIGNATURE_BYTES)
