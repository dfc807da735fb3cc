"""Conv-BatchNorm folding: each batch norm in eval mode is merged into the convolution that precedes it.

torch's own fusion (`torch.nn.utils.fusion`) passes no gradient, and the default recipe trains with frozen
batch-norm statistics. Folding saves one pass over each feature map in both directions, and halves the time
of an ONNX export. `benchmarks/optimizations.py folding` measures it against the plain modules.
"""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from boxscore.models.network import TrainableDetector

_ACTIVATION_LIMITS: dict[type, float] = {nn.ReLU: math.inf, nn.ReLU6: 6.0}


class BatchNormFolding(TorchFunctionMode):
    """A reusable context in which `network` runs with folded batch norms. No module or weight changes.

    Frozen layers, or all layers with `frozen=True`, are folded once and cast to `dtype`, so their weights
    must not change afterwards.
    """

    def __init__(
        self, network: TrainableDetector, dtype: torch.dtype | None = None, *, frozen: bool = False
    ) -> None:
        super().__init__()
        self._pairs = [ConvNormPair(*layers, dtype, frozen) for layers in _find_foldable_pairs(network)]

    def __enter__(self) -> Self:
        # Indexed on entry: batch norms change mode, and torch.export replaces every tensor while it traces.
        pairs = [pair for pair in self._pairs if not pair.norm.training]
        self._pairs_by_weight = {pair.conv.weight: pair for pair in pairs}
        self._pairs_by_mean = {pair.norm.running_mean: pair for pair in pairs}
        return super().__enter__()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is F.conv2d and args[1] in self._pairs_by_weight:
            weight, bias = self._pairs_by_weight[args[1]].get_parameters()
            return F.conv2d(args[0], weight, bias, *args[3:])
        if function is F.batch_norm and args[1] in self._pairs_by_mean:
            return args[0]
        return function(*args, **(kwargs or {}))


class ConvNormPair:
    """A convolution and its batch norm.

    If only a ReLU or ReLU6 reads the pair's output, `activation_limit` is that activation's upper bound.
    """

    def __init__(
        self,
        conv: nn.Conv2d,
        norm: Any,
        activation_limit: float | None,
        dtype: torch.dtype | None,
        frozen: bool,
    ) -> None:
        self.conv, self.norm, self.activation_limit = conv, norm, activation_limit
        self._frozen_parameters = None
        if frozen or not any(tensor.requires_grad for tensor in (*conv.parameters(), *norm.parameters())):
            self._frozen_parameters = [tensor.detach().to(dtype) for tensor in self._fold_parameters()]

    def get_parameters(self) -> list[Tensor]:
        """Return the weight and bias of the one convolution that equals the pair."""
        return self._frozen_parameters or self._fold_parameters()

    def _fold_parameters(self) -> list[Tensor]:
        conv, norm = self.conv, self.norm
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        mean = norm.running_mean if conv.bias is None else norm.running_mean - conv.bias
        return [conv.weight * scale[:, None, None, None], norm.bias - mean * scale]


def _find_foldable_pairs(network: TrainableDetector) -> list[tuple[nn.Conv2d, nn.BatchNorm2d, float | None]]:
    """Return each convolution whose output only one batch norm reads, from the autograd graph of one pass."""
    producers: dict[Any, nn.Conv2d] = {}
    consumers: dict[Any, nn.BatchNorm2d] = {}
    activations: dict[Any, nn.Module] = {}
    with ExitStack() as hooks, torch.enable_grad():
        for layer in network.eval().modules():
            if type(layer) is nn.Conv2d:
                hook = layer.register_forward_hook(
                    lambda conv, _, output: producers.update({output.grad_fn: conv})
                )
                hooks.enter_context(hook)
            elif type(layer) in (nn.BatchNorm2d, BatchNormAct2d):
                hook = layer.register_forward_pre_hook(lambda norm, x: consumers.update({x[0].grad_fn: norm}))
                hooks.enter_context(hook)
            elif type(layer) in _ACTIVATION_LIMITS:
                hook = layer.register_forward_pre_hook(lambda act, x: activations.update({x[0].grad_fn: act}))
                hooks.enter_context(hook)
        shape = (1, network.spec.height, network.spec.width, 3)
        use_counts = _count_uses(
            network.compute_outputs(torch.zeros(shape, device=network.mean.device, requires_grad=True))
        )
    limits = {  # by the node of the batch norm's input
        node.next_functions[0][0]: _ACTIVATION_LIMITS[type(activation)]
        for node, activation in activations.items()
        if node and "BatchNorm" in node.name() and use_counts[node] == 1
    }
    return [
        (conv, consumers[node], limits.get(node))
        for node, conv in producers.items()
        if node and node in consumers and use_counts[node] == 1
    ]


def _count_uses(outputs: tuple[Tensor, ...]) -> Counter[Any]:
    """Count the operations that read the result of each node of the autograd graph."""
    use_counts: Counter[Any] = Counter()
    stack = [output.grad_fn for output in outputs]
    while stack:
        node = stack.pop()
        use_counts[node] += 1
        if node and use_counts[node] == 1:
            stack += [input_node for input_node, _ in node.next_functions]
    return use_counts
