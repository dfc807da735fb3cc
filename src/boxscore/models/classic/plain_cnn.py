"""Four blocks of convolution, ReLU, batch norm and pooling, as a timm backbone without published weights."""

from typing import Any

from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from torch import nn

_FILTERS_KERNEL_PADDING = [(16, 3, 1), (32, 3, 1), (64, 6, 0), (64, 6, 0)]
# Batch norm cancels the scale, so larger weights only lower the effective learning rate. The box loss, in
# squared pixels, would otherwise destroy the features that separate the classes within a few steps.
_INITIAL_WEIGHT_GAIN = 10

default_cfgs = generate_default_cfgs({"plain_cnn": {"mean": (0.0, 0.0, 0.0), "std": (1.0, 1.0, 1.0)}})


class PlainCnn(nn.Sequential):
    def __init__(self, **_classifier_settings: Any) -> None:
        super().__init__()
        self.feature_info, channels = [], 3
        for depth, (filters, kernel, padding) in enumerate(_FILTERS_KERNEL_PADDING, 1):
            convolution = nn.Conv2d(channels, filters, kernel, padding=padding)
            convolution.weight.data *= _INITIAL_WEIGHT_GAIN
            nn.init.zeros_(convolution.get_parameter("bias"))
            block = nn.Sequential(convolution, nn.ReLU(), nn.BatchNorm2d(filters), nn.MaxPool2d(2))
            self.add_module(f"block{depth}", block)
            self.feature_info.append({"module": f"block{depth}", "num_chs": filters, "reduction": 2**depth})
            channels = filters


@register_model
def plain_cnn(pretrained: bool = False, **settings: Any) -> nn.Module:
    feature_config = {"out_indices": range(len(_FILTERS_KERNEL_PADDING))}
    return build_model_with_cfg(PlainCnn, "plain_cnn", pretrained, feature_cfg=feature_config, **settings)
