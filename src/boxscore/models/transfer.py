"""Initialization of a detector from another detector's weights, whose classes may differ."""

import re
from collections.abc import Hashable, Mapping, Sequence

from torch import Tensor

from boxscore.errors import NonRetryableError
from boxscore.models.backbone import read_tensors
from boxscore.models.detector import Detector
from boxscore.models.network import TrainableDetector, create_network
from boxscore.models.spec import NetworkSpec

_HEAD_BUFFER = re.compile(r"head\.\w+")


def create_initial_network(
    spec: NetworkSpec, weights: bytes | None, classes: Sequence[str], source_classes: Sequence[str] | None
) -> TrainableDetector:
    """Build the network of `spec`, for `classes`, with its initial `weights`.

    `weights` is a backbone's file if `source_classes` is None, and otherwise a trained model's.
    """
    if weights is None or source_classes is None:
        return create_network(spec, weights)
    network, tensors = create_network(spec), read_tensors(weights)
    # A head's own buffers are not learned: they follow from the input size and the options.
    tensors |= {key: buffer for key, buffer in network.named_buffers() if _HEAD_BUFFER.fullmatch(key)}
    for key in transfer_weights(network, tensors, source_classes, classes):
        if "backbone" in key.split("."):
            raise NonRetryableError(
                f"its initial weights have no tensor {key} that fits backbone={spec.backbone!r} at the input "
                f"size {spec.width}×{spec.height}. Use the backbone and the size that they were trained with."
            )
    return network


def transfer_weights(
    detector: Detector, tensors: Mapping[str, Tensor], source_classes: Sequence[str], classes: Sequence[str]
) -> list[str]:
    """Load `tensors`, which were trained on `source_classes`, into `detector`, which predicts `classes`.

    Classes are joined by name, ignoring case, and a new class keeps its initial weights. Return the keys of
    the detector's state dict that `tensors` lacks, or has in another shape.
    """
    source_labels, labels = (
        detector.label_class_rows([name.casefold() for name in names]) for names in (source_classes, classes)
    )
    skipped_keys = []
    for key, target in detector.state_dict().items():  # these share their storage with the parameters
        source, module = tensors.get(key), key.rpartition(".")[0]
        shape = (len(source_labels[module]), *target.shape[1:]) if module in labels else target.shape
        if source is None or source.shape != shape:
            skipped_keys.append(key)
        elif module in labels:
            _copy_rows(source, source_labels[module], target, labels[module])
        else:
            target.copy_(source)
    return skipped_keys


def _copy_rows(
    source: Tensor, source_labels: Sequence[Hashable], target: Tensor, labels: Sequence[Hashable]
) -> None:
    rows_by_label = dict(zip(source_labels, source, strict=True))
    for label, row in zip(labels, target, strict=True):
        if label in rows_by_label:
            row.copy_(rows_by_label[label])
