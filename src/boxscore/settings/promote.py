"""The settings of `boxscore promote`."""

from typing import Literal

from boxscore.settings.base import Location
from boxscore.settings.ranking import ExecutionSettings


class PromoteSettings(ExecutionSettings):
    run: Location
    """The output directory of `train` that contains the candidate model."""
    to: Location
    """The output directory of `score` whose model is to be replaced."""
    on: Location | None = None
    """The labelled dataset on which the models are compared, or a YAML file with its data settings. Default:
    the `test` split of `run`.
    """
    model: str = "best"
    """The candidate: `best`, the name of a model in `run`, or a `model_id` in the table `promotions`."""
    rank_by: Literal["map", "mean_iou", "accuracy"] = "map"
    """The metric in which the candidate must be significantly better."""
    force: bool = False
    """Promote the candidate even if it is not significantly better, or its training failed its checks. The
    models are then compared only if `on` is set.
    """
