"""The lifecycle of a command that writes results: its lease, `settings.yaml`, `runs` row and `_SUCCESS`."""

import platform
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib import metadata
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc
import yaml
from pydantic import BaseModel, ValidationError

from boxscore.artifacts.lease import Lease, acquire_lease
from boxscore.artifacts.model_cards import get_model_key, load_stored_models
from boxscore.artifacts.ownership import remove_own_files, require_replaceable
from boxscore.artifacts.results import CheckResult, ExecutionResult, attach_result, describe_outcome
from boxscore.artifacts.schemas import FORMAT_VERSION, RANKING_TABLES, RUNS
from boxscore.artifacts.tables import (
    build_table_key,
    check_format_version,
    conform_table,
    from_parquet,
    has_table_signature,
    read_table,
    remove_table,
    to_parquet,
)
from boxscore.errors import BoxscoreError, InputError
from boxscore.settings.base import Settings
from boxscore.settings.ranking import ExecutionSettings
from boxscore.settings.yaml_loader import load_yaml
from boxscore.storage import WORK_DIRECTORY, Directory

if TYPE_CHECKING:
    from boxscore.evaluation.ranking import Ranking

SETTINGS_FILE, SUCCESS_FILE, REPORT_FILE = "settings.yaml", "_SUCCESS", "report.html"
RUNS_KEY = build_table_key("runs")
ROW_COUNT_KEY = f"{WORK_DIRECTORY}/row_count.json"
PROBLEMS_BY_IMAGE_TABLE = f"{WORK_DIRECTORY}/problems"
_TABLES = ("manifest", "problems", "predictions", *RANKING_TABLES, "checks", "promotions", "runs")
_RESULTS = (*_TABLES, "models", REPORT_FILE, SUCCESS_FILE)
_INSPECTION_TABLE_KEYS = [build_table_key("manifest"), build_table_key("problems")]
_REPORT_SIGNATURE = re.compile(rb"\s*<!doctype html>.{,2000}? \xc2\xb7 boxscore</title>", re.DOTALL)
_LIBRARIES = ("boxscore", "numpy", "onnxruntime", "pillow", "pyarrow", "ray", "timm", "torch")


class StoredSettings(BaseModel, defer_build=True):
    """The content of `settings.yaml`. Every key is required, so that a truncated file is detected."""

    format_version: int
    command: str
    data: str
    settings: dict[str, Any]
    remembered: dict[str, Any]
    versions: dict[str, Any]


@dataclass(frozen=True)
class ImageCounts:
    """The distinct images of all attempts of an execution."""

    new: int
    changed: int
    failed: int
    processed: int
    """The number of images that were read, of which `failed` is a part."""
    transient: int = 0
    """The part of `failed` whose cause is the storage or the memory, and not the file."""


@dataclass
class Execution:
    """One attempt of an execution, and one row of `runs`. Its workflow updates the counts."""

    output_directory: Directory
    command: str
    settings: Settings
    data: Directory
    lease: Lease
    clears_results: bool
    """`start_writing` will delete the results of another data location, so no row may be reused."""
    remembered: dict[str, Any]
    """State that persists between executions. `start_writing` stores it in `settings.yaml`."""
    data_moved: bool = False
    """The stored results are kept, but their `uri` values refer to the previous data location."""
    execution_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Identifies this execution's rows in `runs` and `predictions`. The attempts of one job may share it."""
    earlier_attempts: list[dict[str, Any]] = field(default_factory=list)
    """The `new` and `unchanged` of the other rows of `runs` that have this `execution_id`."""
    tags: dict[str, str] = field(default_factory=dict)
    new: int = 0
    changed: int = 0
    unchanged: int = 0
    """Images or label files that were read again and needed no inference."""
    failed: int = 0
    images_per_second: float | None = None
    models: list[dict[str, Any]] = field(default_factory=list)
    started_at: datetime = field(default_factory=lambda: datetime.now(UTC))
    has_begun: bool = False
    totals: ImageCounts | None = None
    """Set after scoring."""
    ranking: "Ranking | None" = None
    checks: list[CheckResult] = field(default_factory=list)

    def start_writing(self) -> None:
        """Remove `_SUCCESS` and write `settings.yaml`. An error before this leaves the output unchanged."""
        if self.has_begun:
            return
        self.output_directory.remove_key(SUCCESS_FILE)
        if self.clears_results:
            _clear_results(self.output_directory)
        if self.command != "import":  # it adds to a run, which keeps the settings of `train`
            self._write_settings()
        self.has_begun = True
        self.record_status("unfinished")  # the final status if the process is killed

    def _write_settings(self) -> None:
        stored_settings = StoredSettings(
            format_version=FORMAT_VERSION,
            command=self.command,
            data=self.data.url,
            settings=self.settings.model_dump(mode="json"),
            remembered=self.remembered,
            versions=_get_library_versions(),
        ).model_dump()
        self.output_directory.write(
            SETTINGS_FILE, yaml.safe_dump(stored_settings, sort_keys=False, allow_unicode=True).encode()
        )

    def record_status(self, status: str, exit_status: int | None = None, reason: str | None = None) -> None:
        """Insert or update this attempt's row in `runs`."""
        self.lease.confirm_ownership()
        outcome = {"status": status, "exit_status": exit_status, "reason": reason}
        current_values = {"finished_at": datetime.now(UTC), "data": self.data.url, **outcome}
        row = pa.Table.from_pylist([vars(self) | current_values], RUNS)
        try:
            data, etag = self.output_directory.read_with_etag(RUNS_KEY)
            stored_rows = conform_table(from_parquet(data, self.output_directory.get_uri(RUNS_KEY)), RUNS)
        except FileNotFoundError:
            stored_rows, etag = RUNS.empty_table(), None
        stored_rows = stored_rows.filter(pc.not_equal(stored_rows["started_at"], row["started_at"][0]))
        self.output_directory.write_if_match(RUNS_KEY, to_parquet(pa.concat_tables([stored_rows, row])), etag)

    def build_result(self, error: BaseException | None = None) -> ExecutionResult:
        """Return the result of an attempt that `error` ended, or of a successful one."""
        counts = self.totals or self
        return ExecutionResult(
            command=self.command,
            **describe_outcome(error),
            execution_id=self.execution_id,
            attempt=len(self.earlier_attempts) + 1,
            out=self.output_directory.url,
            new=counts.new,
            changed=counts.changed,
            failed=counts.failed,
            overall_images_per_second=self.images_per_second,
            ranking=self.ranking,
            checks=self.checks,
        )


@contextmanager
def open_execution(
    output_directory: Directory,
    command: str,
    settings: Settings,
    data: Directory,
    *,
    overwrite: bool,
    dry_run: bool = False,
    data_moved: bool = False,
) -> Iterator[Execution]:
    """Lock `output_directory` and record the outcome. A dry run must not call `start_writing`.

    Results from another `data` location are kept if `data_moved`, and otherwise cleared if `overwrite`.
    `train` always keeps them, because it compares the data's content with each model's.
    """
    if output_directory.url == data.url:
        raise InputError(
            f"--out={output_directory} equals the data directory. Specify a separate output directory."
        )
    try:
        lease = acquire_lease(output_directory)
    except OSError as error:
        raise InputError(
            f"Cannot write to {output_directory}: {error}. Choose another --out, or grant access."
        ) from error
    try:
        previous_data_url, remembered = _load_previous_state(output_directory, command)
        url_differs = previous_data_url not in (None, data.url)
        clears_results = url_differs and not data_moved and command != "train"
        if clears_results and not overwrite:
            hint = " If the data was moved or copied there, add --data-moved." if command == "score" else ""
            raise InputError(
                f"{output_directory} holds results for {previous_data_url}, not {data}.{hint} "
                "For other data, choose a new --out, or replace them with --overwrite."
            )
        execution = Execution(
            output_directory,
            command,
            settings,
            data,
            lease,
            clears_results,
            remembered={} if clears_results else remembered,
            data_moved=url_differs and not clears_results,
        )
        if isinstance(settings, ExecutionSettings):
            _apply_settings(execution, settings)
        with nullcontext() if dry_run else _record_outcome(execution):
            yield execution
    finally:
        lease.release()


def _apply_settings(execution: Execution, settings: ExecutionSettings) -> None:
    execution.tags = dict(pair.split("=", 1) for pair in settings.tag)
    if settings.execution_id:
        execution.execution_id = settings.execution_id
        if not execution.clears_results and (runs := read_table(execution.output_directory, "runs")):
            attempts = runs.filter(pc.field("execution_id") == settings.execution_id)
            execution.earlier_attempts = attempts.select(["new", "unchanged"]).to_pylist()


@contextmanager
def _record_outcome(execution: Execution) -> Iterator[None]:
    """Record the outcome in `runs`. Write `_SUCCESS`, or attach the result to the block's exception."""
    try:
        yield
        execution.start_writing()
        execution.record_status(**describe_outcome(None))
        execution.output_directory.write(SUCCESS_FILE, b"")
    except BaseException as error:
        attach_result(error, execution.build_result(error))
        if execution.has_begun:
            with suppress(OSError, BoxscoreError):  # the first failure is the one to report
                execution.record_status(**describe_outcome(error))
        raise


def has_report_signature(directory: Directory, key: str) -> bool:
    """Return whether the file at `key` is a report that boxscore wrote."""
    return bool(_REPORT_SIGNATURE.match(directory.read(key)))


def read_settings(output_directory: Directory) -> StoredSettings | None:
    """Return the content of `settings.yaml`, or None if the file does not exist."""
    uri = output_directory.get_uri(SETTINGS_FILE)
    try:
        content = output_directory.read(SETTINGS_FILE)
    except FileNotFoundError:
        return None
    try:
        fields = load_yaml(content, uri)
    except InputError:
        fields = None
    if isinstance(fields, dict) and isinstance(version := fields.get("format_version"), int):
        check_format_version(version, uri)
    try:
        return StoredSettings.model_validate(fields)
    except ValidationError:
        raise InputError(
            f"{uri} is damaged, or was not written by boxscore. "
            f"If {output_directory} holds boxscore results, delete this "
            "file and rerun the command that wrote them: every row is kept. Otherwise choose another --out."
        ) from None


def _load_previous_state(output_directory: Directory, command: str) -> tuple[str | None, dict[str, Any]]:
    """Return the last execution's data URL and `remembered`. Raise if `command` must not write here."""
    stored = read_settings(output_directory)
    require_replaceable(output_directory, [RUNS_KEY], has_table_signature)
    runs = read_table(output_directory, "runs", ["started_at", "command", "data"])
    if stored:
        previous_command, data_url, remembered = stored.command, stored.data, stored.remembered
    elif runs:  # a damaged `settings.yaml` was deleted
        last_execution = runs.filter(pc.field("command") != "import").sort_by("started_at").to_pylist()[-1]
        previous_command, data_url, remembered = last_execution["command"], last_execution["data"], {}
    else:
        _require_no_result_files(output_directory, command)
        return None, {}
    if "train" in (command, previous_command) and command not in (previous_command, "import"):
        raise InputError(
            f"{output_directory} holds the results of `boxscore {previous_command}`. Choose another --out."
        )
    require_replaceable(output_directory, [SUCCESS_FILE], lambda directory, key: not directory.read(key))
    return data_url, remembered


def _require_no_result_files(output_directory: Directory, command: str) -> None:
    """Raise if a new output directory already has files under the names that results will have."""
    keys = output_directory.list_files()["path"]
    conflicting_keys = keys.filter(
        pc.match_substring_regex(keys, f"^({'|'.join(map(re.escape, _RESULTS))})(/|$)")
    )
    if command == "train" and len(conflicting_keys):  # it ranks the models that `import` has stored
        for name, model in load_stored_models(output_directory).items():
            if model.card.is_imported:
                is_imported = pc.starts_with(conflicting_keys, get_model_key(name))
                conflicting_keys = conflicting_keys.filter(pc.invert(is_imported))
    # `score` adds to a manifest, where the other commands replace it.
    if command != "score" and conflicting_keys.to_pylist() == [*_INSPECTION_TABLE_KEYS, REPORT_FILE]:
        require_replaceable(output_directory, _INSPECTION_TABLE_KEYS, has_table_signature)
        require_replaceable(output_directory, [REPORT_FILE], has_report_signature)
    elif len(conflicting_keys):
        raise InputError(
            f"{output_directory} already contains {conflicting_keys[0]}, "
            "a path that boxscore reserves for results. "
            "Specify a separate output directory with --out."
        )


def _clear_results(output_directory: Directory) -> None:
    """Delete the tables and the report that `score` or `evaluate` wrote, and no other file."""
    remove_own_files(output_directory, [REPORT_FILE], has_report_signature)
    output_directory.remove_key(ROW_COUNT_KEY)
    for name in (PROBLEMS_BY_IMAGE_TABLE, *_TABLES):
        remove_table(output_directory, name)


def _get_library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions
