"""The registry of ranking metrics: one module for each value of the setting `rank_by`."""

from importlib import import_module
from typing import get_args

from boxscore.evaluation.metrics.metric import Metric
from boxscore.settings.ranking import RankSettings

METRICS: dict[str, Metric] = {
    name: import_module(f"{__name__}.{name}").METRIC
    for name in get_args(RankSettings.model_fields["rank_by"].annotation)
}
