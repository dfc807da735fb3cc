"""`boxscore inspect`: summarize a dataset and its problems."""

from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

from boxscore.artifacts.execution import REPORT_FILE, SETTINGS_FILE, has_report_signature
from boxscore.artifacts.large_tables import write_batches
from boxscore.artifacts.ownership import require_replaceable
from boxscore.artifacts.tables import has_table_signature, list_table_files, write_table
from boxscore.core.progress import log_message
from boxscore.core.spill import SpilledTable
from boxscore.datasets import build_spilled_manifest, discover_source
from boxscore.datasets.summary import append_class_problems, describe_dataset
from boxscore.errors import InputError
from boxscore.settings.data import InspectSettings
from boxscore.storage import Directory

_RUN_MARKERS = (SETTINGS_FILE, "models", "predictions", "runs")


@dataclass(frozen=True)
class Inspection:
    format: str
    _manifest: SpilledTable
    problems: pa.Table

    @cached_property
    def manifest(self) -> pa.Table:
        """The manifest, which is read into memory on first use."""
        return self._manifest.read_all()

    def __repr__(self) -> str:
        return f"Format: {self.format}\n{describe_dataset(self._manifest, self.problems)}"


def inspect(settings: InspectSettings) -> Inspection:
    """Build the manifest of `settings.data`. If `settings.out` is set, write the tables and a report."""
    output_directory = Directory(settings.out) if settings.out else None
    if output_directory:
        _validate_output_directory(output_directory)
    # An output directory that contains the data is not excluded; inspect writes no image to it.
    contains_data = (
        output_directory and settings.data and output_directory.contains_directory(Directory(settings.data))
    )
    source = discover_source(
        settings, outputs=[output_directory] if output_directory and not contains_data else []
    )
    manifest, problems = build_spilled_manifest(source, settings)
    problems = append_class_problems(manifest, problems)
    if output_directory:
        _write_outputs(output_directory, manifest, problems)
    return Inspection(source.format, manifest, problems)


def _validate_output_directory(output_directory: Directory) -> None:
    """Raise `InputError` unless writing there replaces at most an earlier inspection."""
    if any(map(output_directory.has_key, _RUN_MARKERS)):
        raise InputError(
            f"--out={output_directory} contains a run or scores, whose manifest would be replaced. "
            "Specify a different output directory."
        )
    require_replaceable(output_directory, [REPORT_FILE], has_report_signature)
    for name in ("manifest", "problems"):
        require_replaceable(output_directory, list_table_files(output_directory, name), has_table_signature)


def _write_outputs(output_directory: Directory, manifest: SpilledTable, problems: pa.Table) -> None:
    from boxscore.reporting import write_report

    try:
        write_batches(output_directory, "manifest", manifest.iter_batches())
        write_table(output_directory, "problems", problems)
    except OSError as error:
        raise InputError(
            f"Cannot write to --out={output_directory}: {error}. Specify a writable directory."
        ) from error
    write_report(output_directory)
    log_message(f"Wrote manifest/, problems/ and report.html to {output_directory}")
