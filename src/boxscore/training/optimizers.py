"""The optimizers of a recipe: AdamW, and Muon (Jordan et al., 2024) for convolution weights.

`torch.optim.Muon` does not fit: it rejects convolution weights, and computes in bfloat16 even on CPUs that
lack it.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from boxscore.models.network import TrainableDetector
from boxscore.settings.presets import Recipe
from boxscore.training.autocast import select_autocast_dtype

_MOMENTUM = 0.9
_MAX_BLOCK_ROWS = 96
_REFERENCE_WEIGHT_STD = 0.45


def create_optimizers(
    network: TrainableDetector, recipe: Recipe, backbone_rate: float
) -> list[torch.optim.Optimizer]:
    """Create the optimizers. Each group's `peak_lr` is the learning rate that the schedule multiplies."""
    adam_groups, muon_groups = list[dict](), list[dict]()
    muon_weights = _select_muon_weights(network) if recipe.optimizer == "muon" else set()
    for parameters, lr_multiplier in network.list_parameter_groups(backbone_rate):
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        defaults = {"peak_lr": recipe.learning_rate * lr_multiplier, "weight_decay": recipe.weight_decay}
        muon_groups.append(defaults | {"params": [p for p in trainable if p in muon_weights]})
        adam_groups.append(
            defaults | {"params": [p for p in trainable if p not in muon_weights and p.ndim > 1]}
        )
        adam_groups.append(defaults | {"params": [p for p in trainable if p.ndim <= 1], "weight_decay": 0})
    adam = torch.optim.AdamW(adam_groups, fused=True, capturable=network.mean.is_cuda)
    return [adam, Muon(muon_groups)] if recipe.optimizer == "muon" else [adam]


def estimate_backbone_lr_multiplier(backbone: nn.Module) -> float:
    """Return a multiplier proportional to the median standard deviation of `backbone`'s weight matrices.

    That deviation varies tenfold between pretrained checkpoints, so no fixed learning rate suits them all.
    """
    deviations = torch.stack([weight.detach().std() for weight in backbone.parameters() if weight.ndim > 1])
    return deviations.nanmedian().item() / _REFERENCE_WEIGHT_STD


def _select_muon_weights(module: nn.Module) -> set[Tensor]:
    """Return the weights of ungrouped convolutions without a bias, which feed a normalization."""
    return {
        layer.weight
        for layer in module.modules()
        if isinstance(layer, nn.Conv2d) and layer.groups == 1 and layer.bias is None
    }


class Muon(torch.optim.Optimizer):
    """Momentum with orthogonalized updates, so that a step has the same size in every singular direction."""

    def __init__(self, groups: list[dict]) -> None:
        super().__init__(groups, {"lr": 0.0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights_by_shape = defaultdict(list)
            for weight in group["params"]:
                weights_by_shape[weight.shape].append(weight)
                if not self.state[weight]:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
            for weights in weights_by_shape.values():
                self._update_weights(weights, group["lr"], group["weight_decay"])

    def _update_weights(self, weights: list[Tensor], learning_rate: Tensor, weight_decay: float) -> None:
        """Update `weights` of one shape together, which takes far fewer operations than one at a time."""
        momenta = [self.state[weight]["momentum"] for weight in weights]
        gradients: list[Any] = [weight.grad for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        torch._foreach_lerp_(gradients, momenta, _MOMENTUM)
        # Nesterov updates, in the weights' channels-last memory order.
        updates = torch.stack([gradient.permute(0, 2, 3, 1) for gradient in gradients])
        # Scaled to the size of Adam's steps, so that one learning rate serves both.
        scale = 0.2 * max(updates.flatten(2).shape[1:]) ** 0.5
        updates.flatten(2).copy_(_apply_newton_schulz(updates.flatten(2))).mul_(learning_rate * scale)
        torch._foreach_mul_(weights, 1 - learning_rate * weight_decay)
        torch._foreach_sub_(weights, updates.permute(0, 1, 4, 2, 3).unbind())


def _apply_newton_schulz(matrices: Tensor) -> Tensor:
    """Bring the singular values of each block of rows of `matrices` near 1 by Newton-Schulz iteration.

    On whole matrices, the iteration would take longer than a small batch's forward and backward pass.
    """
    _, rows, columns = matrices.shape
    if rows > columns:
        return _apply_newton_schulz(matrices.mT).mT
    block_rows = max(size for size in range(1, _MAX_BLOCK_ROWS + 1) if rows % size == 0)
    x = matrices.reshape(-1, block_rows, columns)
    x = x / (torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True) + 1e-12)
    x = x.to(torch.bfloat16 if select_autocast_dtype(x.device) == torch.bfloat16 else torch.float32)
    for _ in range(4):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.reshape(matrices.shape)
