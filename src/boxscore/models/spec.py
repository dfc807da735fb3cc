"""The arguments that build a network. `model.json` stores them, so that the weights can be reloaded."""

from dataclasses import dataclass, field
from typing import Any

MAX_DETECTIONS = 10_000
"""The upper bound on the detections of one image, equal to the object limit of a labelled image."""
MAX_DETECTIONS_NAME = "max_detections"
"""The initializer that sets the number of output slots of an ONNX graph."""
UNLABELLED_CLASS_BASE = -2
"""A target with the label `UNLABELLED_CLASS_BASE - c` means that its image is unlabelled for class `c`."""


@dataclass(frozen=True)
class NetworkSpec:
    backbone: str
    cut_after: str | None
    head: str
    class_count: int
    width: int
    height: int
    stride: int
    max_detections: int
    """The default number of output slots. Scoring raises it for an image with more objects."""
    options: dict[str, Any] = field(default_factory=dict)
    """The fields of the head's `HeadOptions`, if it has any."""
