"""The fraction of the images with objects whose top detection has the correct class."""

from boxscore.evaluation.bootstrap import Mean
from boxscore.evaluation.metrics.metric import Metric

METRIC = Metric(
    "accuracy",
    "the fraction of images whose highest-scoring detection has the correct class",
    lambda match_results, _: Mean(match_results.images.correct),
    format_spec=".1%",
    has_interval=False,  # near 100%, there are too few errors for a reliable bootstrap
)
