"""The base class of trainable detectors, and the detector of a timm backbone and a head."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from boxscore.artifacts.model_cards import WEIGHTS_FILE, EngineConfig, StoredModel
from boxscore.core.boxes import Detections
from boxscore.models.backbone import Backbone
from boxscore.models.detector import DetectionTensors, Detector, Losses, ParameterGroup, sum_losses
from boxscore.models.geometry import Targets
from boxscore.models.head import Head, Outputs
from boxscore.models.registry import ARCHITECTURES, import_class
from boxscore.models.spec import NetworkSpec

DetectFunction = Callable[..., Detections]
"""Maps uint8 images (N, H, W, 3) to detections in input pixels, as an inference engine does."""


class ImageBlock(Protocol):
    """Resized uint8 images (N, H, W, 3) and the arrays of their `Targets`."""

    pixels: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray
    ignore: np.ndarray


class TrainingSet(NamedTuple):
    """The training images, for a detector that is not fitted by gradient descent."""

    map_blocks: Callable[..., Iterator]
    """Applies a function to each `ImageBlock`, sharded by rank, and yields all results on every rank."""
    block_count: int
    flip: bool
    """Whether the recipe allows horizontal flips."""
    autocast: Callable[[], AbstractContextManager[None]]
    """Creates the context for forward passes."""
    report_progress: Callable[[float], None]
    """Receives the completed fraction of the epoch."""


class TrainableDetector(Detector):
    """What the training loop, the ONNX export and the GPU engine require of a detector.

    A subclass is constructed from `(spec, backbone_weights)`.
    """

    engine_config: ClassVar = EngineConfig()
    """The engine that runs the exported float32 graph, and the graph's file name."""
    supports_int8: ClassVar = True
    has_dynamic_batch: ClassVar = True
    """Whether the exported graph accepts any batch size, instead of one image."""
    max_export_validation_images: ClassVar = 2000
    """The number of `val` images on which the exported graph's threshold and latency are measured."""
    channels_first = False
    """Whether feature maps use the contiguous (NCHW) memory format instead of channels-last."""
    mean: Tensor
    gain: Tensor
    backbone: nn.Module

    def __init__(self, spec: NetworkSpec, mean: Sequence[float], std: Sequence[float]) -> None:
        """`mean` and `std` standardize RGB values from 0 to 1."""
        super().__init__()
        self.spec = spec
        self.register_buffer("mean", 255 * torch.tensor(mean, dtype=torch.float32))
        self.register_buffer("gain", 1 / (255 * torch.tensor(std, dtype=torch.float32)))

    @property
    def has_fixed_shapes(self) -> bool:
        """Whether a CUDA graph can capture its training step and its inference."""
        return False

    @property
    def uses_gradient_descent(self) -> bool:
        """False for a detector that overrides `fit_epoch` with its own solver."""
        return type(self).fit_epoch is TrainableDetector.fit_epoch

    def normalize_images(self, images: Tensor) -> Tensor:
        """Convert `images` (N, H, W, 3) in [0, 255] to the backbone's standardized input (N, 3, H, W)."""
        height, width = map(int, images.shape[1:3])
        # Broadcasting over whole rows is ten times as fast as over three channels.
        rows = (images.reshape(-1, width * 3).float() - self.mean.repeat(width)) * self.gain.repeat(width)
        images = rows.reshape(-1, height, width, 3).permute(0, 3, 1, 2)
        return images.contiguous() if self.channels_first else images

    @abstractmethod
    def compute_outputs(self, images: Tensor) -> Outputs:
        """Return the raw outputs for `images` (N, H, W, 3), in float32."""

    @abstractmethod
    def decode_outputs(self, outputs: Outputs, max_detections: int | None = None) -> DetectionTensors:
        """Convert the result of `compute_outputs` to detections."""

    def compute_detections(self, images: Tensor, max_detections: int | None) -> DetectionTensors:
        return self.decode_outputs(self.compute_outputs(images), max_detections)

    @abstractmethod
    def evaluate_batch(self, images: Tensor, targets: Targets) -> tuple[float | None, Detections]:
        """Return the total loss, if the method has one, and the detections, from one forward pass."""

    @abstractmethod
    def list_parameter_groups(self, backbone_rate: float) -> list[ParameterGroup]:
        """Partition the parameters by learning rate. `backbone_rate` multiplies the backbone's."""

    def sample_training_batch(self, images: Tensor, targets: Targets) -> tuple[Tensor, Targets]:
        """Return the samples of one training step, given augmented `images` (N, H, W, 3)."""
        return images, targets

    def fit_epoch(
        self, run_gradient_descent: Callable[[], dict[str, float]], training_set: TrainingSet
    ) -> dict[str, float]:
        """Train for one epoch, and return its columns of the history table, including "train_loss"."""
        return run_gradient_descent()

    def export(self) -> bytes:
        from boxscore.models.export import export_onnx  # imports this module, and the slow ONNX libraries

        return export_onnx(self)

    def sample_graph_inputs(self, images: np.ndarray) -> np.ndarray:
        """Return a batch of inputs for the exported graph, from uint8 `images` (N, H, W, 3)."""
        return images

    def wrap_engine(self, run_graph: DetectFunction) -> DetectFunction:
        """Return a function that detects objects in whole images, given one that runs the exported graph."""
        return run_graph


class Network(TrainableDetector):
    """A backbone and a head. A method that is fitted or exported differently subclasses it, as R-CNN does."""

    backbone: Backbone

    def __init__(self, spec: NetworkSpec, backbone_weights: bytes | None = None) -> None:
        backbone = Backbone(spec.backbone, (spec.width, spec.height), spec.cut_after, backbone_weights)
        super().__init__(spec, backbone.pretrained_config.mean, backbone.pretrained_config.std)
        self.backbone = backbone
        self.head: Head = import_class(ARCHITECTURES[spec.head].head)(backbone, spec)

    @property
    def has_fixed_shapes(self) -> bool:
        return self.head.has_fixed_shapes

    def compute_outputs(self, images: Tensor) -> Outputs:
        outputs = self.head.forward_images(self.backbone, self.normalize_images(images))
        return tuple(output.float() for output in outputs)

    def decode_outputs(self, outputs: Outputs, max_detections: int | None = None) -> DetectionTensors:
        with _disable_autocast(outputs):
            boxes, scores, labels = self.head.decode_outputs(outputs, max_detections)
            # Top-k, sigmoid and comparisons would otherwise discard NaN and infinity.
            return boxes, scores.where(self.head.is_finite(outputs), torch.nan), labels

    def compute_losses(self, images: Tensor, targets: Targets) -> Losses:
        outputs = self.compute_outputs(images)
        with _disable_autocast(outputs):
            return self.head.compute_losses(outputs, targets)

    def evaluate_batch(self, images: Tensor, targets: Targets) -> tuple[float | None, Detections]:
        outputs = self.compute_outputs(images)
        with _disable_autocast(outputs):
            loss = sum_losses(self.head.compute_losses(outputs, targets))
            return loss.item(), convert_to_numpy(self.head.decode_outputs(outputs))

    def list_parameter_groups(self, backbone_rate: float) -> list[ParameterGroup]:
        return [
            ParameterGroup([*self.backbone.parameters()], backbone_rate),
            ParameterGroup([*self.head.parameters()], 1),
        ]

    def sample_training_batch(self, images: Tensor, targets: Targets) -> tuple[Tensor, Targets]:
        return self.head.sample_training_batch(images, targets)

    def label_class_rows(self, classes: Sequence[Hashable]) -> dict[str, Sequence[Hashable]]:
        return {f"head.{name}": labels for name, labels in self.head.label_class_rows(classes).items()}


def _disable_autocast(outputs: Outputs) -> AbstractContextManager:
    """Return a float32 context, because half precision cannot represent pixel coordinates."""
    device_type = outputs[0].device.type
    if not torch.is_autocast_enabled(device_type):  # torch.export would retrace each autocast block
        return nullcontext()
    return torch.autocast(device_type, enabled=False)


def create_network(spec: NetworkSpec, backbone_weights: bytes | None = None) -> TrainableDetector:
    """Build the detector that the registry lists for `spec.head`."""
    return import_class(ARCHITECTURES[spec.head].detector)(spec, backbone_weights)


def load_network(model: StoredModel) -> TrainableDetector:
    """Rebuild a trained `model` on the CPU, in eval mode."""
    network = create_network(NetworkSpec(**model.card.network))
    network.load_state_dict(safetensors.torch.load(model.read(WEIGHTS_FILE)))
    return network.eval()


def convert_to_numpy(detections: DetectionTensors) -> Detections:
    return Detections(*(tensor.cpu().numpy() for tensor in detections))


def serialize_tensors(tensors: dict[str, Tensor]) -> bytes:
    """Serialize `tensors` as safetensors, whatever their device, memory format or shared storage."""
    return safetensors.torch.save({key: t.detach().cpu().contiguous().clone() for key, t in tensors.items()})
