"""The settings for ranking models, identifying an execution and checking its outputs."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from boxscore.settings.base import Settings

ERROR_RATE_CHECK = "max_error_rate"
"""The name of the built-in check."""


def _convert_to_pairs(value: Any) -> Any:
    """Accept a mapping, one `NAME=VALUE` string, or a list of those."""
    if isinstance(value, dict):
        return [f"{name}={'' if item is None else item}" for name, item in value.items()]
    return [value] if isinstance(value, str) else value


def _validate_slice(argument: str) -> str:
    import duckdb  # patterns have the syntax of its RE2, which differs from that of `re`

    name, separator, pattern = argument.partition("=")
    if not (separator and re.fullmatch(r"[a-z_][a-z0-9_]*", name)):
        raise ValueError(
            r"it must be NAME=PATTERN, such as 'camera=(cam\d+)', with a NAME of a-z, 0-9 and underscores"
        )
    if pattern:
        try:
            with duckdb.connect() as connection:
                connection.execute("SELECT regexp_extract('', ?, ['value'])", [pattern])
        except duckdb.Error as error:
            raise ValueError(
                "the pattern must be an RE2 regular expression with a group in parentheses for the value"
                f" ({str(error).splitlines()[0]})"
            ) from None
    return argument


SliceArguments = Annotated[
    list[Annotated[str, AfterValidator(_validate_slice)]], BeforeValidator(_convert_to_pairs)
]


class SliceSettings(Settings):
    slice: SliceArguments = Field(default_factory=list)
    r"""A column derived from each image's path, as NAME=PATTERN, such as `camera=(cam\d+)`. Metrics are
    reported for each value of the pattern's first group. Repeat it for several columns. The output
    remembers its slices, and `NAME=` removes one.
    """


class RankSettings(SliceSettings):
    # Each name is a module of evaluation/metrics/. The other metrics break ties, in this order.
    rank_by: Literal["map", "mean_iou", "accuracy"] = "map"
    """The metric by which models are ranked."""
    max_latency_ms: float | None = Field(None, gt=0)
    """Select as `best` the highest-ranked model whose latency for one image on one CPU core is at most this
    many milliseconds.
    """


def _validate_tags(pairs: list[str]) -> list[str]:
    if not all(re.match(r"[^=]+=", pair) for pair in pairs):
        raise ValueError("each tag must be NAME=VALUE, such as git=abc123")
    if len({pair.partition("=")[0] for pair in pairs}) < len(pairs):
        raise ValueError("each NAME must occur once")
    return pairs


class ExecutionSettings(Settings):
    # Excluded from `settings.yaml` and the report's pipeline file, whose reuse is another execution.
    execution_id: str | None = Field(None, min_length=1, max_length=256, exclude=True)
    """The id of this execution in `runs`, `checks` and `predictions`. Give every retry of a job the same id,
    so that its checks cover all attempts. Default: Ray's submission id, or else a random id.
    """
    tag: Annotated[list[str], BeforeValidator(_convert_to_pairs), AfterValidator(_validate_tags)] = Field(
        default_factory=list
    )
    """NAME=VALUE to store in `runs.tags`, such as `git=abc123`. Repeat it for several tags."""


class Check(Settings):
    sql: str
    """One `SELECT` that returns the offending rows."""
    severity: Literal["error", "warning"] = "error"
    """With `warning`, offending rows are reported and the command still succeeds."""


def _convert_to_check(value: Any) -> Any:
    return {"sql": value} if isinstance(value, str) else value


def _validate_check_names(checks: dict[str, Check]) -> dict[str, Check]:
    if ERROR_RATE_CHECK in checks:
        raise ValueError(f"{ERROR_RATE_CHECK} is the name of the built-in check, so choose another")
    return checks


_Checks = Annotated[
    dict[str, Annotated[Check, BeforeValidator(_convert_to_check)]], AfterValidator(_validate_check_names)
]


class OutputSettings(ExecutionSettings):
    overwrite: bool = False
    """Replace stored results that were produced with different data, a different recipe or a different model.
    """
    max_error_rate: float = Field(0.05, ge=0, le=1)
    """Exit with status 5 if more than this fraction of the execution's images cannot be read."""
    checks: _Checks = Field(default_factory=dict)
    """Named SQL `SELECT` queries over the result tables. If any query returns a row, the command exits with
    status 5. A check of the form `{sql: QUERY, severity: warning}` only logs a warning.
    """
