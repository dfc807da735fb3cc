"""The public exceptions. The command line prints each as one message and exits with its `exit_status`."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from boxscore.artifacts.results import ExecutionResult


class BoxscoreError(Exception):
    """The command could not finish. This is the base class of all boxscore errors."""

    exit_status = 1
    result: ExecutionResult | None = None
    """From `train`, `score` and `evaluate`: the status, and the counts, ranking and checks so far."""


class NonRetryableError(BoxscoreError):
    """Training of a model failed in a way that a retry cannot fix. All of its workers raise this."""


class InputError(BoxscoreError):
    """An argument or an input file is invalid. The message names the value and the fix."""

    exit_status = 2


class ModelsFailedError(BoxscoreError):
    """Some models failed. The others were trained, scored and ranked."""

    exit_status = 3

    @property
    def finished(self) -> ExecutionResult | None:
        """The same as `result`, whose ranking has the models that succeeded."""
        return self.result


class OutputBusyError(BoxscoreError):
    """Another run has locked the output directory."""

    exit_status = 4


class CheckFailedError(BoxscoreError):
    """The data or the model failed a check: `max_error_rate`, or a query in `checks`."""

    exit_status = 5


def extract_root_cause(error: BaseException) -> str:
    """Return the last line of a Ray error, whose message contains a worker's whole traceback."""
    lines = [line for line in str(error).splitlines() if line.strip() and "UserCodeException" not in line]
    return lines[-1].partition(" Worker exit type")[0].strip() if lines else repr(error)
