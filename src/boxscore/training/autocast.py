"""Selection of the dtype, the memory format and the kernel overrides with which a device trains fastest."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import torch
from torch import nn

from boxscore.models.fusion import BatchNormFolding
from boxscore.models.network import TrainableDetector
from boxscore.training.cpu_overrides import CpuOverrides

Autocast = Callable[[], AbstractContextManager[None]]


def create_autocast(network: TrainableDetector, device: torch.device) -> Autocast:
    """Return a context factory for `network`'s forward passes. Its frozen weights must stay constant."""
    autocast_dtype = select_autocast_dtype(device)
    folding = BatchNormFolding(network, autocast_dtype)
    overrides = CpuOverrides() if device.type == "cpu" else nullcontext()

    @contextmanager
    def enter_autocast() -> Iterator[None]:
        with (
            torch.autocast(device.type, autocast_dtype, enabled=autocast_dtype is not None),
            overrides,
            folding,
        ):
            yield

    return enter_autocast


def select_autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return the 16-bit dtype to compute in, or None if float32 is faster on `device`."""
    if has_bfloat16(device):
        return torch.bfloat16
    return torch.float16 if device.type == "cuda" else None


@cache
def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def should_use_channels_first(network: TrainableDetector, device: torch.device) -> bool:
    """Return whether to avoid channels-last, which is so for depthwise convolutions on a GPU.

    With channels-last, cuDNN compiles for half a second per depthwise shape. That exceeds the duration of
    most trainings, and saves only a tenth of each step.
    """
    has_depthwise_convolution = any(
        isinstance(layer, nn.Conv2d) and layer.groups > 1 for layer in network.modules()
    )
    return has_depthwise_convolution and device.type == "cuda"
