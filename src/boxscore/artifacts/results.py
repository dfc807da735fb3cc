"""The outcome of `train`, `score` and `evaluate`: their return value, and the object that `--json` prints."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from boxscore.core.progress import format_rate, truncate_lines
from boxscore.errors import BoxscoreError

if TYPE_CHECKING:
    from boxscore.evaluation.ranking import Ranking


@dataclass(frozen=True)
class CheckResult:
    """A row of `checks`, without its execution."""

    name: str
    status: Literal["passed", "warning", "failed", "error"]
    """`error` means that the check could not be evaluated."""
    row_count: int | None
    """The number of offending rows or images."""
    message: str | None
    definition: str
    """The query, or the value of `max_error_rate`."""


class Outcome(TypedDict):
    status: str
    exit_status: int
    reason: str | None


@dataclass(frozen=True, kw_only=True)
class ExecutionResult:
    """The result of an execution after its latest attempt."""

    command: str
    status: str = "ok"
    exit_status: int = 0
    reason: str | None = None
    execution_id: str | None = None
    attempt: int | None = None
    out: str | None = None
    new: int = 0
    changed: int = 0
    failed: int = 0
    overall_images_per_second: float | None = None
    ranking: Ranking | None = None
    checks: list[CheckResult] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes as plain values. A table becomes a list of rows."""
        values = {item.name: getattr(self, item.name) for item in fields(self)}
        if self.ranking:
            values["ranking"] = vars(self.ranking) | {"summary": self.ranking.summary.to_pylist()}
        return values | {"checks": [*map(asdict, self.checks)]}

    def __repr__(self) -> str:
        if self.ranking is None:
            return f"{self.command} {self.status}: {self.reason}"
        footer = f"The report is {self.out}/report.html"
        if self.command == "score":
            rate = self.overall_images_per_second
            rate_text = f" Overall, with start-up: {format_rate(rate)} images/s." if rate else ""
            counts = f"{self.new:,} new, {self.changed:,} changed, {self.failed:,} failed"
            return f"{self.ranking}\nImages: {counts}.{rate_text} {footer}".lstrip()
        return f"{self.ranking}\n\n{footer}"


def describe_outcome(error: BaseException | None) -> Outcome:
    """Return the outcome of a command that `error` ended, or of a successful one."""
    match error:
        case None:
            return Outcome(status="ok", exit_status=0, reason=None)
        case BoxscoreError():
            reason = str(error)
        case MemoryError():
            reason = "Out of memory. Increase the memory limit and rerun the command to resume."
        case OSError():
            reason = f"{error}. Completed work is kept. Rerun the command to resume."
        case Exception():  # another library's message can quote a secret, and `reason` is stored
            reason = f"An unexpected {type(error).__name__} was raised. The log has its traceback."
        case _:
            reason = "The command was interrupted. Rerun it to resume."
    return Outcome(
        status="failed" if isinstance(error, Exception) else "interrupted",
        exit_status=error.exit_status if isinstance(error, BoxscoreError) else 1,
        reason=truncate_lines(reason).encode(errors="backslashreplace").decode(),
    )


def attach_result(error: BaseException, result: ExecutionResult) -> None:
    """Set `error.result`, unless it is set. `error` can be of any class."""
    if get_result(error) is None:
        vars(error)["result"] = result


def get_result(error: BaseException) -> ExecutionResult | None:
    return vars(error).get("result")
