"""Overrides for the CPU kernels that are slow in bfloat16, and for ReLU6, which copies its input.

`benchmarks/optimizations.py overrides` measures them against the plain kernels.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode


class CpuOverrides(TorchFunctionMode):
    """A context that replaces in-place ReLU and ReLU6, and runs some grouped convolutions in float32."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in (F.relu, F.hardtanh) and kwargs["inplace"] and kwargs.get("min_val", 0) == 0:
            return _Rectify.apply(args[0], kwargs.get("max_val", math.inf))
        if function is F.conv2d and torch.is_autocast_enabled("cpu") and _has_slow_gradients(*args, **kwargs):
            with torch.autocast("cpu", enabled=False):
                return function(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
        return function(*args, **kwargs)


def _has_slow_gradients(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> bool:
    """Return whether `F.conv2d` with these arguments has a slow backward pass in bfloat16."""
    is_plain = weight.shape[2:] == (3, 3) and stride in (1, (1, 1)) and dilation in (1, (1, 1))
    return groups > 1 and weight.requires_grad and not is_plain


@cache
def _get_bfloat16_bits(value: float) -> int:
    return int(torch.tensor(value, dtype=torch.bfloat16).view(torch.int16))


class _Rectify(torch.autograd.Function):
    """Clamp a tensor to `[0, max_value]` in place, and save only the result for the backward pass."""

    @staticmethod
    def forward(context: Any, features: Tensor, max_value: float) -> Tensor:
        if features.dtype == torch.bfloat16:
            # Positive floats are ordered as their bits are, and negative ones are negative integers.
            features.view(torch.int16).clamp_(0, _get_bfloat16_bits(max_value))
        else:
            features.clamp_(0, max_value)
        context.mark_dirty(features)
        context.save_for_backward(features)
        context.max_value = max_value
        return features

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return torch.ops.aten.hardtanh_backward(gradient, *context.saved_tensors, 0, context.max_value), None
