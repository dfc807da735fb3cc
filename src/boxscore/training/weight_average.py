"""An exponential moving average (EMA) of a network's weights."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


class WeightAverage:
    """Averages the trainable parameters and the batch-norm statistics of `network`.

    torch's `AveragedModel` copies the whole network, which the training step's folded batch norms and cached
    features would not follow. This class swaps its tensors into the network itself.
    """

    def __init__(self, network: nn.Module, decay: float, warmup_steps: int | None) -> None:
        self._decay, self._warmup_steps = decay, warmup_steps
        weights = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
        statistics = {name: buffer for name, buffer in network.named_buffers() if "running_" in name}
        self._sources = {name: tensor.detach() for name, tensor in (weights | statistics).items()}
        self.tensors = {name: tensor.clone() for name, tensor in self._sources.items()}
        """The averages, by their keys in the network's state dict."""

    def update_tensors(self, step_count: int) -> None:
        """Add the network's weights after `step_count` optimizer steps to the averages."""
        warmup_factor = 1 - math.exp(-step_count / self._warmup_steps) if self._warmup_steps else 1
        decay = self._decay * warmup_factor
        torch._foreach_lerp_([*self.tensors.values()], [*self._sources.values()], 1 - decay)

    @contextmanager
    def use_averages(self) -> Iterator[None]:
        """Give the network the averages as its weights, for the duration of the context."""
        self._swap_tensors()
        try:
            yield
        finally:
            self._swap_tensors()

    def _swap_tensors(self) -> None:
        for name, source in self._sources.items():
            previous = source.clone()
            source.copy_(self.tensors[name])
            self.tensors[name].copy_(previous)
