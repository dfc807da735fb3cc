"""The registry of detector architectures. It imports a class, and with it torch, only on request."""

from pkgutil import resolve_name
from typing import Any, NamedTuple

PRETRAINED_ENGINE = "ready-made"
"""The `engine.name` in the model card of a pretrained detector."""


class Architecture(NamedTuple):
    """A registry entry. Classes are named "module:Class", relative to `boxscore.models`."""

    head: str | None = None
    """The `Head` that is trained on a backbone. A pretrained detector has none."""
    options: str | None = None
    """The `HeadOptions` that validate a preset's `options`, if the head has any."""
    detector: str = "network:Network"
    """The `Detector`."""
    extra: tuple[str, str] | None = None
    """The package extra that the architecture requires, and a module that the extra installs."""
    is_multiscale: bool = False
    """Whether it accepts any input size that is a multiple of 32, and predicts on a grid of `spec.stride`."""


ARCHITECTURES = {
    "dense": Architecture("dense.head:DenseHead", is_multiscale=True),
    "regressor": Architecture("classic.regressor:RegressorHead"),
    "perceptron": Architecture("classic.perceptron:PerceptronHead"),
    "corner": Architecture("classic.corner:CornerHead", "classic.corner:CornerOptions"),
    "per-class": Architecture("classic.per_class:PerClassHead", "classic.per_class:PerClassOptions"),
    "window": Architecture("classic.sliding_window:WindowHead", "classic.sliding_window:WindowOptions"),
    "svm": Architecture(
        "classic.svm_head:SvmHead",
        "classic.svm_head:SvmOptions",
        detector="classic.rcnn:Rcnn",
        extra=("rcnn", "cv2.ximgproc"),
    ),
    "faster-rcnn": Architecture(
        "classic.faster_rcnn:FasterRcnnHead", "classic.faster_rcnn:FasterRcnnOptions"
    ),
    "transformer": Architecture(detector="transformer.network:TransformerNetwork"),
    "faster_rcnn": Architecture(detector="pretrained.faster_rcnn:PretrainedFasterRcnn"),
    "detr": Architecture(detector="pretrained.detr:PretrainedDetr"),
}
"""By the name that a model card stores as `network.head` or, if pretrained, as `network.architecture`."""

HEAD_NAMES = [name for name, architecture in ARCHITECTURES.items() if architecture.head]
"""The valid values of a preset's `head`."""


def import_class(path: str | None) -> Any:
    """Import the class that a field of an `Architecture` names."""
    return resolve_name(f"boxscore.models.{path}")
