"""The GPU engine, which runs a model's torch weights in float16."""

import math
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor, nn

from boxscore.artifacts.model_cards import StoredModel
from boxscore.core.boxes import Detections
from boxscore.core.progress import log_message
from boxscore.errors import extract_root_cause
from boxscore.inference.engines import MAX_BATCH_IMAGES, MAX_BATCH_PIXELS, Engine
from boxscore.models.cuda_graphs import CudaGraphFunction
from boxscore.models.detector import DetectionTensors
from boxscore.models.fusion import BatchNormFolding
from boxscore.models.network import TrainableDetector, convert_to_numpy, load_network

_MEMORY_FRACTION = 1 / 64  # for one batch's feature maps; a GPU has several workers, each with several models
_LIVE_FEATURE_MAP_COUNT = 3
_MIN_TRITON_CAPABILITY = (8, 0)
_MAX_KERNEL_ERROR = 0.02


class TorchEngine(Engine):
    def __init__(self, model: StoredModel, device: str, *, compiled: bool = False) -> None:
        self._device, self._on_gpu = torch.device(device), device != "cpu"
        network, self._batch_size = load_network(model).requires_grad_(False), 1
        if self._on_gpu:
            memory_bytes = torch.cuda.get_device_properties(self._device).total_memory
            self._batch_size = select_batch_size(network, memory_bytes)
        self._network = network.to(self._device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._compute_outputs = network.compute_outputs
        self._run_network: Callable[[Tensor], DetectionTensors] = self._compute_detections
        self._fusion = BatchNormFolding(network, torch.float16 if self._on_gpu else None)
        if compiled:
            self._compute_outputs = torch.compile(self._compute_outputs, dynamic=False)
        elif self._on_gpu and torch.cuda.get_device_capability(self._device) >= _MIN_TRITON_CAPABILITY:
            self._enable_fused_kernels()
        if self._on_gpu and network.has_fixed_shapes:
            self._run_network = CudaGraphFunction(self._run_network)

    @torch.no_grad()
    def __call__(self, pixels: np.ndarray | Tensor, max_detections: int | None = None) -> Detections:
        """Return detections in input pixels for uint8 `pixels` (N, H, W, 3), on the host or the device."""
        if max_detections is not None:  # the CUDA graph and the compiled network have fixed shapes
            with torch.compiler.set_stance("force_eager"):
                outputs = self._compute_detections(move_to_device(pixels, self._device), max_detections)
            return convert_to_numpy(outputs)
        batch_outputs = []
        for images in move_to_device(pixels, self._device).split(self._batch_size):
            # With a fixed batch size, one CUDA graph suffices, and a result does not depend on its batch.
            padded = torch.cat([images, images.new_zeros(self._batch_size - len(images), *images.shape[1:])])
            batch_outputs.append([tensor[: len(images)].clone() for tensor in self._run_network(padded)])
        return Detections(*(torch.cat(parts).cpu().numpy() for parts in zip(*batch_outputs, strict=True)))

    def _enable_fused_kernels(self) -> None:
        """Switch to the Triton kernels, if they compile on this machine and agree with cuDNN's."""
        try:
            from boxscore.inference.triton_kernels import KernelFusion

            fusion = KernelFusion(self._network, torch.float16)
            require_same_outputs(self._network, fusion, self._fusion)
        except Exception as error:  # Triton's exception depends on what is missing, such as a C compiler
            log_message(f"Using slower GPU kernels, because Triton failed: {extract_root_cause(error)}")
        else:
            self._fusion = fusion

    def _compute_detections(self, images: Tensor, max_detections: int | None = None) -> DetectionTensors:
        with self._fusion, torch.autocast(self._device.type, torch.float16, enabled=self._on_gpu):
            return self._network.decode_outputs(self._compute_outputs(images), max_detections)


def require_same_outputs(
    network: TrainableDetector, fusion: BatchNormFolding, reference: BatchNormFolding
) -> None:
    """Raise unless `network` gives the same outputs for a random image under `fusion` and `reference`."""
    shape, device = (1, network.spec.height, network.spec.width, 3), network.mean.device
    image = torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))

    def compute_outputs(context: BatchNormFolding) -> tuple[Tensor, ...]:
        with context, torch.autocast(device.type, torch.float16, enabled=device.type == "cuda"):
            return network.compute_outputs(image.to(device))

    for actual, expected in zip(compute_outputs(fusion), compute_outputs(reference), strict=True):
        error = float((actual - expected).norm() / expected.norm())
        if not error <= _MAX_KERNEL_ERROR:
            raise ArithmeticError(f"the relative error is {error:.2g}, and the limit is {_MAX_KERNEL_ERROR}")


def select_batch_size(network: TrainableDetector, memory_bytes: int) -> int:
    """Split a worker's batch evenly, into parts whose feature maps suit a GPU with `memory_bytes`.

    The largest feature map is found by running `network`, which must be on the CPU, on one image.
    """
    height, width = network.spec.height, network.spec.width
    element_counts = [height * width * 3]
    with ExitStack() as hooks:
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                hooks.enter_context(
                    layer.register_forward_hook(lambda _, __, output: element_counts.append(output.numel()))
                )
        network.compute_outputs(torch.zeros(1, height, width, 3))
    image_bytes = _LIVE_FEATURE_MAP_COUNT * max(element_counts) * torch.float16.itemsize
    image_count = min(math.ceil(MAX_BATCH_PIXELS / (height * width)), MAX_BATCH_IMAGES)
    return math.ceil(image_count / math.ceil(image_count * image_bytes / (memory_bytes * _MEMORY_FRACTION)))


def move_to_device(pixels: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Return `pixels` as a tensor on `device`. An array is copied, because it can be read-only."""
    return pixels.to(device) if isinstance(pixels, Tensor) else torch.tensor(pixels, device=device)
