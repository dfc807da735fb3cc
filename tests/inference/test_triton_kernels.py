"""The fused kernels compute what the modules do. Without a GPU, they run in Triton's interpreter."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from boxscore.inference.torch_engine import require_same_outputs
from boxscore.models.fusion import BatchNormFolding

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def build_block(input_channels, output_channels, size, stride=1, groups=1, activation=nn.Identity):
    norm = nn.BatchNorm2d(output_channels)
    nn.init.uniform_(norm.weight, 2, 4)
    nn.init.normal_(norm.bias)
    conv = nn.Conv2d(input_channels, output_channels, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, norm, activation())


class TinyNetwork(nn.Module):
    spec = SimpleNamespace(width=13, height=10)

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(3))
        self.body = nn.Sequential(
            build_block(3, 8, 3, stride=2, activation=nn.ReLU6),
            build_block(8, 40, 1, activation=nn.ReLU),
            build_block(40, 40, 3, stride=2, groups=40, activation=nn.ReLU6),
            build_block(40, 104, 1),
            build_block(104, 8, 3, activation=nn.ReLU),  # has no fused kernel
            build_block(8, 8, 5, groups=8, activation=nn.SiLU),
            build_block(8, 16, 1, stride=2),
        )

    def compute_outputs(self, images):
        features = self.body(images.permute(0, 3, 1, 2).float())
        return features, nn.functional.relu(features)


@pytest.fixture(scope="module")
def kernel_fusion():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", str(int(DEVICE == "cpu")))
        pytest.importorskip("triton")
        from boxscore.inference.triton_kernels import KernelFusion

        yield KernelFusion


def test_fused_kernels_match_the_modules_and_propagate_nan(kernel_fusion):
    torch.manual_seed(0)
    network = TinyNetwork().to(DEVICE).eval().requires_grad_(False)
    images = 3 * torch.randn(4, 10, 13, 3, device=DEVICE)
    images[2, 4, 4] = torch.nan
    expected, fusion = network.compute_outputs(images), kernel_fusion(network, torch.float16)
    with fusion:
        actual = network.compute_outputs(images)
    assert [conv.has_activation for conv in fusion._convolutions.values()] == [True] * 3 + [False] * 3
    for actual_output, expected_output in zip(actual, expected, strict=True):
        assert actual_output.isnan().flatten(1).any(1).tolist() == [False, False, True, False]
        torch.testing.assert_close(
            actual_output[[0, 1, 3]].float(), expected_output[[0, 1, 3]], atol=0.1, rtol=0.01
        )


def test_kernels_that_disagree_with_the_modules_are_rejected(kernel_fusion):
    torch.manual_seed(0)
    network = TinyNetwork().to(DEVICE).eval().requires_grad_(False)
    fusion, reference = kernel_fusion(network, torch.float16), BatchNormFolding(network)
    require_same_outputs(network, fusion, reference)
    network.body[-1][0].weight.neg_()  # `fusion` keeps the former weights
    with pytest.raises(ArithmeticError, match="relative error"):
        require_same_outputs(network, fusion, BatchNormFolding(network))
