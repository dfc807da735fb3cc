"""A timm model as a feature extractor."""

import io
import logging
import math
import re
from typing import Any

import safetensors.torch
import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from boxscore.errors import NonRetryableError
from boxscore.models.classic import plain_cnn  # noqa: F401  # registers the model with timm

logging.getLogger("timm").setLevel(logging.ERROR)  # timm warns about the unused classifier weights

_MAX_CPU_CHUNK_PIXELS = 1 << 21


class Backbone(nn.Module):
    """The timm model `name`, truncated after the module `cut_after` if that is set.

    `weights` is the content of a weights file, or None for random initialization.
    """

    def __init__(
        self, name: str, input_wh: tuple[int, int], cut_after: str | None, weights: bytes | None
    ) -> None:
        super().__init__()
        self.pretrained_config = timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
        self.input_hw: tuple[int, ...] = input_wh[::-1]
        options: dict[str, Any] = {"features_only": not cut_after}
        if self.pretrained_config.fixed_input_size:
            self.input_hw = options["img_size"] = _round_to_patch_size(name, self.input_hw)
        self.body = _create_timm_model(name, options, weights)
        self.is_nhwc = str(getattr(self.body, "output_fmt", "")).endswith("NHWC")
        if cut_after:
            self.body = _truncate_model(self.body, name, cut_after)
        try:
            with torch.no_grad():
                self.shapes_chw = [level.shape[1:] for level in self._compute_example_features()]
        except RuntimeError as error:
            raise NonRetryableError(
                f"backbone={name!r} does not accept the input size {input_wh[0]}×{input_wh[1]} ({error}). "
                "Specify a different --size."
            ) from error
        if len(self.shapes_chw[-1]) != 3:
            raise NonRetryableError(
                f"cut_after={cut_after!r} of {name} does not output a feature map. Specify an earlier module."
            )
        self.strides = [2 ** round(math.log2(input_wh[0] / shape[2])) for shape in self.shapes_chw]
        self._frozen_norms: list[nn.Module] = []

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the feature maps (N, C, h, w) of normalized `images` (N, 3, H, W), fine to coarse."""
        if not images.is_cpu or torch.compiler.is_compiling() or self._uses_batch_statistics():
            return self._compute_features(images)
        # The early feature maps of a whole batch would take gigabytes, and fragment the heap.
        chunk_count = math.ceil(images[:, 0].numel() / _MAX_CPU_CHUNK_PIXELS)
        chunks = [self._compute_features(chunk) for chunk in images.chunk(max(chunk_count, 1))]
        return chunks[0] if len(chunks) == 1 else [torch.cat(level) for level in zip(*chunks, strict=True)]

    def _uses_batch_statistics(self) -> bool:
        return any(isinstance(layer, nn.BatchNorm2d) and layer.training for layer in self.modules())

    def _compute_features(self, images: Tensor) -> list[Tensor]:
        if self.pretrained_config.fixed_input_size:
            images = F.interpolate(images, self.input_hw, mode="bilinear")
        features = self.body(images)
        levels = list(features.values() if isinstance(features, dict) else features)
        return [level.permute(0, 3, 1, 2) for level in levels] if self.is_nhwc else levels

    def freeze_layers(self, max_stride: int, *, statistics: bool = False) -> None:
        """Freeze the layers up to `max_stride`, which cost the most and gain the least from fine-tuning.

        With `statistics`, the batch norms of the other layers also keep their running means and variances.
        """
        levels = self._compute_example_features()
        trainable = self._find_upstream_parameters(levels[-1])
        fine_levels = [
            level for level, stride in zip(levels, self.strides, strict=True) if stride <= max_stride
        ]
        if fine_levels:
            frozen = set(self._find_upstream_parameters(fine_levels[-1]))
            trainable = [parameter for parameter in trainable if parameter not in frozen]
        elif max_stride and len(set(self.strides)) == 1:  # a transformer
            trainable = trainable[len(trainable) // 2 :]
        self.requires_grad_(False)
        for parameter in trainable:
            parameter.requires_grad_(True)
        self._frozen_norms = [
            layer
            for layer in self.modules()
            if isinstance(layer, nn.BatchNorm2d) and (statistics or not layer.weight.requires_grad)
        ]

    def train(self, mode: bool = True) -> "Backbone":
        super().train(mode)
        for layer in self._frozen_norms:
            layer.eval()
        return self

    def _compute_example_features(self) -> list[Tensor]:
        self.body.eval()
        return self(torch.zeros(1, 3, *self.input_hw))

    def _find_upstream_parameters(self, level: Tensor) -> list[nn.Parameter]:
        """Return the parameters on which the feature map `level` depends."""
        parameters = list(self.parameters())
        gradients = torch.autograd.grad(level.sum(), parameters, retain_graph=True, allow_unused=True)
        return [
            parameter
            for parameter, gradient in zip(parameters, gradients, strict=True)
            if gradient is not None
        ]


def _round_to_patch_size(name: str, size_hw: tuple[int, ...]) -> tuple[int, ...]:
    patch_size = int(match[1]) if (match := re.search(r"patch(\d+)", name)) else 1
    return tuple(round(side / patch_size) * patch_size for side in size_hw)


def _truncate_model(body: nn.Module, name: str, cut_after: str) -> nn.Module:
    try:
        return timm.models.create_feature_extractor(body, [cut_after])
    except ValueError as error:
        module_names = ", ".join(module_name for module_name, _ in body.named_children())
        raise NonRetryableError(
            f"{name} has no module {cut_after!r}. "
            f"Set cut_after to one of {module_names}, or to a submodule of one."
        ) from error


def _create_timm_model(name: str, options: dict[str, Any], weights: bytes | None) -> nn.Module:
    if weights is None:
        return timm.create_model(name, **options)
    tensors = read_tensors(weights)
    mismatch_message = f"its weights file does not match backbone={name!r}. Pass its timm state dict."
    try:
        body = timm.create_model(
            name, pretrained=True, num_classes=0, pretrained_cfg_overlay={"state_dict": tensors}, **options
        )
    except (RuntimeError, KeyError) as error:
        raise NonRetryableError(f"{mismatch_message} timm reports: {str(error).splitlines()[0]}") from error
    # timm renames some layers and leaves missing ones randomly initialized, so compare values, not keys.
    file_prefixes = {tuple(tensor.flatten()[:4].float().tolist()) for tensor in tensors.values()}
    is_loaded = [tuple(p.flatten()[:4].tolist()) in file_prefixes for p in body.parameters() if p.ndim > 1]
    if sum(is_loaded) < 0.9 * len(is_loaded):
        raise NonRetryableError(mismatch_message)
    return body


def read_tensors(data: bytes) -> dict[str, Tensor]:
    """Parse a safetensors file or a PyTorch state dict, without running pickled code."""
    try:
        if data[8:9] == b"{":
            return safetensors.torch.load(data)
        return dict(torch.load(io.BytesIO(data), map_location="cpu", weights_only=True))
    except Exception as error:
        raise NonRetryableError(
            "its weights file (--weights) is not a safetensors file or a PyTorch state dict that loads "
            "with weights_only=True."
        ) from error
