"""The mean of `iou` over the images that have objects."""

from boxscore.evaluation.bootstrap import Mean
from boxscore.evaluation.metrics.metric import Metric

METRIC = Metric(
    "mean IoU",
    "the mean overlap of detections and ground-truth boxes, regardless of class",
    lambda match_results, _: Mean(match_results.images.iou),
)
