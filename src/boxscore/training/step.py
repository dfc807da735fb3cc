"""One gradient step: augmentation, forward and backward pass, all-reduce and optimizer update.

On a GPU, the work before and after the all-reduce runs as two CUDA graphs. `DistributedDataParallel` reduces
inside the backward pass, which would rule that out.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from boxscore.models.cuda_graphs import CudaGraphFunction
from boxscore.models.detector import sum_losses
from boxscore.models.geometry import Targets
from boxscore.training import schedule
from boxscore.training.augment import augment_batch
from boxscore.training.autocast import Autocast
from boxscore.training.collectives import DistributedContext
from boxscore.training.config import TrainingConfig
from boxscore.training.state import TrainingState


class TrainingStep:
    """Updates the network and the optimizers of `state` from one batch per call."""

    def __init__(
        self, state: TrainingState, config: TrainingConfig, context: DistributedContext, autocast: Autocast
    ) -> None:
        self._state, self._config, self._context, self._autocast = state, config, context, autocast
        self.network = state.network
        self._parameters = [parameter for parameter in state.network.parameters() if parameter.requires_grad]
        # Every gradient is a view of one flat tensor, so that a step needs a single all-reduce.
        lengths = [parameter.numel() for parameter in self._parameters]
        self._gradients = torch.zeros(sum(lengths), device=context.device)
        for parameter, view in zip(self._parameters, self._gradients.split(lengths), strict=True):
            parameter.grad = view.as_strided(parameter.shape, parameter.stride())
        # These are tensors because a CUDA graph would capture a Python number as a constant.
        self._augmentation_strength, self._lr_factor = torch.zeros(2, device=context.device)
        self._sensitive_labels = [
            torch.tensor(
                [config.classes.index(name) for name in names], dtype=torch.long, device=context.device
            )
            for names in config.sensitive_classes
        ]

        self._backward: Callable[..., Tensor] = self._compute_gradients
        self._update: Callable[[], None] = self._apply_gradients
        if context.device.type == "cuda" and state.network.has_fixed_shapes:
            self._backward = CudaGraphFunction(self._backward)
        if (
            context.device.type == "cuda" and not state.scaler.is_enabled()
        ):  # the scaler synchronizes with the GPU
            self._update = CudaGraphFunction(self._update)

    def __call__(self, images: Tensor, targets: Targets, progress_fraction: float) -> Tensor:
        """Train on uint8 `images` (N, H, W, 3) at `progress_fraction` (0 to 1), and return the loss."""
        self._augmentation_strength.fill_(
            schedule.compute_augmentation_strength(self._config, progress_fraction)
        )
        self._lr_factor.fill_(schedule.compute_lr_factor(self._config, progress_fraction))
        loss = self._backward(
            images, *targets, size_wh=schedule.compute_input_wh(self._config, progress_fraction)
        )
        self._context.all_reduce_mean(self._gradients)
        self._update()
        return loss

    def _compute_gradients(self, images: Tensor, *target_tensors: Tensor, size_wh: tuple[int, int]) -> Tensor:
        network, recipe, targets = self.network, self._config.recipe, Targets(*target_tensors)
        if recipe.augment or recipe.first_scale < 1:
            can_flip, can_recolor = (
                (targets.labels[..., None] != labels).flatten(1).all(1) for labels in self._sensitive_labels
            )
            can_flip &= recipe.flip and recipe.augment
            images, targets = augment_batch(
                images, targets, size_wh, self._augmentation_strength, can_flip, can_recolor
            )
        images, targets = network.sample_training_batch(images, targets)
        with self._autocast():
            loss = sum_losses(network(images, targets))
        gradients = torch.autograd.grad(
            self._state.scaler.scale(loss), self._parameters, materialize_grads=True
        )
        torch._foreach_copy_([parameter.grad for parameter in self._parameters], gradients)  # type: ignore[misc]
        return loss.detach()

    def _apply_gradients(self) -> None:
        if max_norm := self._config.recipe.max_gradient_norm:
            for optimizer in self._state.optimizers:
                self._state.scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(self._parameters, max_norm)
        for optimizer in self._state.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * self._lr_factor
            self._state.scaler.step(optimizer)
        self._state.scaler.update()
