"""The entry point that the command line and the Python API share: resolve settings, run a workflow."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from boxscore.artifacts.results import ExecutionResult, attach_result, describe_outcome
from boxscore.errors import InputError
from boxscore.runtime.private_ray import get_submission_id
from boxscore.settings.base import Settings
from boxscore.settings.data import InspectSettings
from boxscore.settings.import_model import ImportSettings
from boxscore.settings.pipelines import load_settings
from boxscore.settings.promote import PromoteSettings
from boxscore.settings.ranking import ExecutionSettings
from boxscore.settings.results import (
    EvaluateSettings,
    ExportSettings,
    QuerySettings,
    ReportSettings,
    SchemaSettings,
)
from boxscore.settings.score import ScoreSettings
from boxscore.settings.synth import SynthSettings
from boxscore.settings.train import TrainSettings
from boxscore.workflows.validation import validate_arguments

SETTINGS_BY_COMMAND: dict[str, type[Settings]] = {
    "train": TrainSettings,
    "score": ScoreSettings,
    "promote": PromoteSettings,
    "import": ImportSettings,
    "inspect": InspectSettings,
    "evaluate": EvaluateSettings,
    "report": ReportSettings,
    "query": QuerySettings,
    "export": ExportSettings,
    "schema": SchemaSettings,
    "synth": SynthSettings,
}
_call_counts: Counter[tuple[str, str | None]] = Counter()
"""The number of executions that this process has named, by submission id and `out`."""


def resolve_settings(
    command_name: str,
    target: str | None,
    overrides: dict[str, Any],
    more_data: Sequence[str | os.PathLike[str]] = (),
) -> Settings:
    """Return validated settings for `target` (a dataset or a pipeline file), without heavy imports."""
    with _attach_failure_result(command_name, overrides.get("execution_id")):
        if more_data:
            if "more_data" in overrides:
                raise InputError(
                    "Other datasets are given both as arguments and with --more-data. Remove one."
                )
            overrides = overrides | {"more_data": list(more_data)}
        if command_name == "train" and target is None:
            demo_pipeline = None if "data" in overrides else "demo.yaml"
            target = os.environ.get("BOXSCORE_TRAIN_PIPELINE") or demo_pipeline
        settings = load_settings(SETTINGS_BY_COMMAND[command_name], target, overrides)
        validate_arguments(settings)
        return settings


def run_command(command_name: str, settings: Settings) -> Any:
    """Run the workflow `command_name`: for example, `train` is `boxscore.workflows.train.train`.

    The module is imported here, because workflows load Arrow and NumPy, which `--help` must not.
    """
    from boxscore.runtime import cluster

    if isinstance(settings, ExecutionSettings) and not settings.execution_id:
        settings = settings.model_copy(update={"execution_id": _create_ray_execution_id(settings)})
    with (
        _attach_failure_result(command_name, getattr(settings, "execution_id", None)),
        cluster.manage_ray_lifecycle(),
    ):
        function_name = get_function_name(command_name)
        return getattr(import_module(f"boxscore.workflows.{function_name}"), function_name)(settings)


def get_function_name(command_name: str) -> str:
    """Return the name of the command's public function and workflow. `import` is a keyword in Python."""
    return "import_model" if command_name == "import" else command_name


def is_execution(command_name: str) -> bool:
    """Return whether `command_name` records an execution, and so has an `ExecutionResult`."""
    return issubclass(SETTINGS_BY_COMMAND.get(command_name, Settings), ExecutionSettings)


def _create_ray_execution_id(settings: Settings) -> str | None:
    """Return Ray's submission id. A job's later calls with the same `out` are no retries, so get a suffix."""
    if not (submission_id := get_submission_id()) or getattr(settings, "dry_run", False):
        return None
    _call_counts[key := (submission_id, getattr(settings, "out", None))] += 1
    return submission_id if _call_counts[key] == 1 else f"{submission_id}-{_call_counts[key]}"


@contextmanager
def _attach_failure_result(command_name: str, execution_id: str | None) -> Iterator[None]:
    """Give a result to an exception that was raised before the output directory was locked."""
    try:
        yield
    except BaseException as error:
        if is_execution(command_name):
            execution_id = str(execution_id) if execution_id else get_submission_id()
            result = ExecutionResult(
                command=command_name, execution_id=execution_id, **describe_outcome(error)
            )
            attach_result(error, result)
        raise
