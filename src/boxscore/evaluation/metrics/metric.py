"""The interface of a metric. Each metric's module defines one as `METRIC`."""

from collections.abc import Callable
from typing import NamedTuple

from boxscore.evaluation.bootstrap import Bootstrap, Estimate
from boxscore.evaluation.match_results import MatchResults


class Metric(NamedTuple):
    """A metric from 0 to 1, where higher is better."""

    title: str
    description: str
    """The definition that the report prints after the title."""
    compute: Callable[[MatchResults, Bootstrap], Estimate]
    """Evaluate one model on one split, as a `Mean` over images or a `ResampledEstimate`."""
    format_spec: str = ".3f"
    has_interval: bool = True
    """Whether `summary` gets NAME_low and NAME_high. A margin between two models always has its interval."""

    def get_column_names(self, name: str) -> list[str]:
        return [name, f"{name}_low", f"{name}_high"] if self.has_interval else [name]
