"""Triton kernels for the memory-bound convolutions, each fused with its bias and activation.

With cuDNN, a convolution, its bias and its activation are three passes over the feature map. These kernels
make one. Feature maps are channels-last. Sizes are run-time arguments, so a network compiles few variants.
"""
# mypy: allow-untyped-defs

import math
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from torch.nn import functional as F

from boxscore.models.fusion import BatchNormFolding, ConvNormPair
from boxscore.models.network import TrainableDetector

_VECTOR_LENGTH = 8  # channels per 16-byte memory access
_DEPTHWISE_BLOCK = {"block_pixels": 64, "block_channels": 32}
_DENSE_BLOCK_PIXELS = 128
_SIZE_ARGUMENTS = [
    "pixel_count",
    "height",
    "width",
    "output_height",
    "output_width",
    "stride",
    "vector_count",
]


class KernelFusion(BatchNormFolding):
    """A context in which a frozen `network` runs in `dtype` with the fused kernels, where they apply."""

    def __init__(self, network: TrainableDetector, dtype: torch.dtype) -> None:
        super().__init__(network, dtype, frozen=True)
        self._convolutions = {
            pair.conv.weight: _FusedConvolution(pair) for pair in self._pairs if _is_supported(pair.conv)
        }
        self._activated: Tensor | None = None

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is F.conv2d and (convolution := self._convolutions.get(args[1])):
            output = convolution(args[0])
            self._activated = output if convolution.has_activation else None
            return output
        if function in (F.relu, F.hardtanh) and args[0] is self._activated:
            self._activated = None
            return args[0]
        return super().__torch_function__(function, types, args, kwargs)


def _is_supported(conv: nn.Conv2d) -> bool:
    """Return whether `conv` is a depthwise, pointwise or stem convolution. cuDNN is faster on the others."""
    size, is_aligned = conv.kernel_size[0], conv.in_channels % _VECTOR_LENGTH == 0
    geometry = (conv.kernel_size, conv.padding, conv.dilation, conv.stride[1], conv.padding_mode)
    if geometry != ((size, size), (size // 2, size // 2), (1, 1), conv.stride[0], "zeros") or size % 2 == 0:
        return False
    if conv.out_channels % _VECTOR_LENGTH:
        return False
    if conv.groups > 1:
        return conv.groups == conv.in_channels == conv.out_channels and size <= 5
    return (size == 1 and is_aligned) or (size == 3 and conv.in_channels == 3)


class _FusedConvolution:
    def __init__(self, pair: ConvNormPair) -> None:
        self._conv, self.has_activation = pair.conv, pair.activation_limit is not None
        self._bounds = (0.0, pair.activation_limit) if self.has_activation else (-math.inf, math.inf)
        weight, self._bias = pair.get_parameters()
        weight = weight.permute(0, 2, 3, 1).flatten(1)  # (output channels, kernel positions × input channels)
        self._weight = (weight.T if pair.conv.groups > 1 else weight).contiguous()

    def __call__(self, features: Tensor) -> Tensor:
        """Map `features` (N, C, H, W) to the activated output, in the channels-last memory format."""
        features = features.permute(0, 2, 3, 1).to(self._weight.dtype).contiguous()
        image_count, height, width, input_channels = features.shape
        size, stride, channels = self._conv.kernel_size[0], self._conv.stride[0], self._conv.out_channels
        output_hw = (triton.cdiv(height, stride), triton.cdiv(width, stride))
        output = features.new_empty(image_count, *output_hw, channels)
        pixel_count = image_count * math.prod(output_hw)
        arguments = (
            *(features, self._weight, self._bias, output, *self._bounds),
            *(pixel_count, height, width, *output_hw, stride, channels // _VECTOR_LENGTH),
        )
        if self._conv.groups > 1:
            kernel, options = _run_depthwise, _DEPTHWISE_BLOCK
        else:
            kernel = _run_dense
            options = {
                "input_vector_count": input_channels // _VECTOR_LENGTH,
                "block_pixels": _DENSE_BLOCK_PIXELS,
                "block_channels": 32 if channels <= 96 or channels % 64 == 16 else 64,
            }
        block_count = triton.cdiv(pixel_count, options["block_pixels"])
        block_count *= triton.cdiv(channels, options["block_channels"])
        kernel[(block_count,)](*arguments, size=size, enable_fp_fusion=True, **options)
        return output.permute(0, 3, 1, 2)


@triton.jit
def _locate_block(channel_count, block_pixels: tl.constexpr, block_channels: tl.constexpr):
    """Return this program's output pixels and channels. Programs that share pixels are consecutive."""
    channel_block_count = (channel_count + block_channels - 1) // block_channels
    pixels = tl.program_id(0) // channel_block_count * block_pixels + tl.arange(0, block_pixels)
    channels = tl.program_id(0) % channel_block_count * block_channels + tl.arange(0, block_channels)
    return pixels, channels


@triton.jit
def _locate_inputs(pixels, height, width, output_height, output_width, stride):
    """Return the flat index, row and column of the input pixel at the centre of each output pixel."""
    row, column = pixels // output_width % output_height * stride, pixels % output_width * stride
    index = (pixels // (output_width * output_height) * height + row) * width + column
    return index.to(tl.int64), row, column


@triton.jit
def _store_block(output, bias, sums, low, high, pixels, pixel_count, channels, channel_count):
    sums += tl.load(bias + channels, channels < channel_count, 0)[None, :]
    sums = tl.where(sums < low, low, tl.where(sums > high, high, sums))  # NaN must propagate
    mask = (pixels < pixel_count)[:, None] & (channels < channel_count)[None, :]
    tl.store(output + pixels.to(tl.int64)[:, None] * channel_count + channels[None, :], sums, mask)


@triton.jit(do_not_specialize=_SIZE_ARGUMENTS)
def _run_depthwise(
    features, weight, bias, output, low, high,
    pixel_count, height, width, output_height, output_width, stride, vector_count,
    size: tl.constexpr, block_pixels: tl.constexpr, block_channels: tl.constexpr,
):  # fmt: skip
    channel_count = vector_count * 8  # the factor tells the compiler that accesses are aligned
    pixels, channels = _locate_block(channel_count, block_pixels, block_channels)
    index, row, column = _locate_inputs(pixels, height, width, output_height, output_width, stride)
    centers, is_channel = (
        features + index[:, None] * channel_count + channels[None, :],
        channels < channel_count,
    )
    sums = tl.full((block_pixels, block_channels), 0, tl.float32)
    for position in tl.static_range(size * size):
        dy, dx = position // size - size // 2, position % size - size // 2
        is_inside = (pixels < pixel_count) & (row + dy >= 0) & (row + dy < height)
        is_inside &= (column + dx >= 0) & (column + dx < width)
        values = tl.load(
            centers + (dy * width + dx) * channel_count, is_inside[:, None] & is_channel[None, :], 0
        )
        weights = tl.load(weight + position * channel_count + channels[None, :], is_channel[None, :], 0)
        sums += values.to(tl.float32) * weights.to(tl.float32)
    _store_block(output, bias, sums, low, high, pixels, pixel_count, channels, channel_count)


@triton.jit(do_not_specialize=[*_SIZE_ARGUMENTS, "input_vector_count"])
def _run_dense(
    features, weight, bias, output, low, high,
    pixel_count, height, width, output_height, output_width, stride, vector_count, input_vector_count,
    size: tl.constexpr, block_pixels: tl.constexpr, block_channels: tl.constexpr,
):  # fmt: skip
    """Run a 1×1 convolution, or a 3×3 convolution of 3 channels, as a matrix product."""
    channel_count = vector_count * 8
    pixels, channels = _locate_block(channel_count, block_pixels, block_channels)
    index, row, column = _locate_inputs(pixels, height, width, output_height, output_width, stride)
    sums = tl.full((block_pixels, block_channels), 0, tl.float32)
    term_count = input_vector_count * 8 if size == 1 else 27
    for start in range(0, term_count, 32):
        terms = start + tl.arange(0, 32)
        mask = (pixels < pixel_count)[:, None] & (terms < term_count)[None, :]
        if size == 1:
            offsets = index[:, None] * term_count + terms[None, :]
        else:
            dy, dx = (terms // 9 - 1)[None, :], (terms // 3 % 3 - 1)[None, :]
            mask &= (row[:, None] + dy >= 0) & (row[:, None] + dy < height)
            mask &= (column[:, None] + dx >= 0) & (column[:, None] + dx < width)
            offsets = (index[:, None] + dy * width + dx) * 3 + (terms % 3)[None, :]
        weight_mask = (terms < term_count)[:, None] & (channels < channel_count)[None, :]
        weights = tl.load(weight + channels[None, :] * term_count + terms[:, None], weight_mask, 0)
        sums = tl.dot(tl.load(features + offsets, mask, 0), weights, sums)
    _store_block(output, bias, sums, low, high, pixels, pixel_count, channels, channel_count)
