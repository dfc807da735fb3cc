"""A feature pyramid network (FPN; Lin et al., 2017) that outputs only its finest level."""

from torch import Tensor, nn
from torch.nn import functional as F

from boxscore.models.backbone import Backbone

_CHANNELS_BY_STRIDE = {32: 96, 16: 96, 8: 64, 4: 32}  # fewer on finer grids, for a similar cost


def build_conv_block(input_channels: int, output_channels: int) -> nn.Sequential:
    return nn.Sequential(_build_conv_norm(input_channels, output_channels, 3), nn.ReLU(inplace=True))


def _build_conv_norm(input_channels: int, output_channels: int, kernel_size: int) -> nn.Sequential:
    convolution = nn.Conv2d(
        input_channels, output_channels, kernel_size, padding=kernel_size // 2, bias=False
    )
    return nn.Sequential(convolution, nn.BatchNorm2d(output_channels))


class SingleLevelFPN(nn.Module):
    """Top-down from the coarsest map to `stride`: upsample, add the lateral connection, and convolve."""

    def __init__(self, backbone: Backbone, stride: int) -> None:
        super().__init__()
        self.strides = [level for level in _CHANNELS_BY_STRIDE if level >= stride]
        # A transformer has maps of one stride only, which then serve every level.
        self.source_levels = [
            min(reversed(range(len(backbone.strides))), key=lambda i: abs(backbone.strides[i] - level))
            for level in self.strides
        ]
        widths = [_CHANNELS_BY_STRIDE[level] for level in self.strides]
        input_widths = [widths[0], *widths[:-1]]
        self.width = widths[-1]
        self.laterals = nn.ModuleList(
            _build_conv_norm(backbone.shapes_chw[source][0], width, 1)
            for source, width in zip(self.source_levels, input_widths, strict=True)
        )
        self.mixers = nn.ModuleList(build_conv_block(a, b) for a, b in zip(input_widths, widths, strict=True))
        self.context = nn.Conv2d(backbone.shapes_chw[-1][0], widths[0], 1)

    def forward(self, levels: list[Tensor], input_hw: tuple[int, int]) -> Tensor:
        merged = self.context(levels[-1].mean((2, 3), keepdim=True))
        for stride, source, lateral, mixer in zip(
            self.strides, self.source_levels, self.laterals, self.mixers, strict=True
        ):
            grid_hw = (input_hw[0] // stride, input_hw[1] // stride)
            level = lateral(levels[source])
            if tuple(level.shape[2:]) != grid_hw:
                level = F.interpolate(level, grid_hw, mode="bilinear")
            if stride != self.strides[0]:
                merged = F.interpolate(merged, scale_factor=2.0)
            merged = mixer(level + merged)
        return merged
