"""The state from which training resumes, serialized as one safetensors file without pickle."""

import json
from dataclasses import dataclass, field
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from boxscore.models.network import TrainableDetector, serialize_tensors
from boxscore.training.weight_average import WeightAverage


@dataclass
class TrainingState:
    network: TrainableDetector
    optimizers: list[torch.optim.Optimizer]
    scaler: torch.amp.GradScaler
    backbone_rate: float
    average: WeightAverage | None = None
    history: list[dict[str, Any]] = field(default_factory=list)
    best_epoch: int = 0
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    epoch_step: int = 0
    """The number of steps taken in the current epoch."""
    epoch_seconds: float = 0.0
    schedule_fraction: float = 0.0
    """The completed fraction of the schedules. A time limit can advance it faster than the steps do."""

    def save_best_weights(self) -> None:
        self.best_epoch = len(self.history)
        self.best_weights = {key: tensor.clone() for key, tensor in self.network.state_dict().items()}

    def to_bytes(self) -> bytes:
        metadata = {
            "history": self.history,
            "best_epoch": self.best_epoch,
            "position": [self.epoch_step, self.epoch_seconds, self.schedule_fraction],
            "scaler": self.scaler.state_dict(),
        }
        tensors = {"notes": torch.frombuffer(bytearray(json.dumps(metadata).encode()), dtype=torch.uint8)}
        tensors |= {f"network/{key}": tensor for key, tensor in self.network.state_dict().items()}
        if self.average:
            tensors |= {f"average/{key}": tensor for key, tensor in self.average.tensors.items()}
        if self.average or self.epoch_step or self.best_epoch != len(self.history):
            tensors |= {f"best/{key}": tensor for key, tensor in self.best_weights.items()}
        for optimizer_index, optimizer in enumerate(self.optimizers):
            for index, slots in optimizer.state_dict()["state"].items():
                tensors |= {
                    f"optimizer{optimizer_index}/{index}/{name}": tensor for name, tensor in slots.items()
                }
        return serialize_tensors(tensors)

    def load_checkpoint(self, checkpoint: bytes) -> None:
        """Load a `checkpoint` that `to_bytes` wrote, possibly on another device."""
        tensors = safetensors.torch.load(checkpoint)

        def select_tensors(prefix: str) -> dict[str, Tensor]:
            return {
                key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)
            }

        metadata = json.loads(tensors["notes"].numpy().tobytes())
        self.history, self.best_epoch = metadata["history"], metadata["best_epoch"]
        self.epoch_step, self.epoch_seconds, self.schedule_fraction = metadata.get("position", (0, 0.0, 0.0))
        if metadata["scaler"]:  # empty if the checkpoint comes from a device that needs no scaling
            self.scaler.load_state_dict(metadata["scaler"])
        self.network.load_state_dict(select_tensors("network/"))
        self.best_weights = select_tensors("best/") or select_tensors("network/")
        for key, average in self.average.tensors.items() if self.average else ():
            average.copy_(tensors[f"average/{key}"])
        for optimizer_index, optimizer in enumerate(self.optimizers):
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            for index, parameter in enumerate(parameters):
                for name, saved in select_tensors(f"optimizer{optimizer_index}/{index}/").items():
                    # Fused optimizers need each slot laid out in memory as its parameter is.
                    slot = (
                        torch.empty_like(parameter).copy_(saved) if saved.ndim else saved.to(parameter.device)
                    )
                    optimizer.state[parameter][name] = slot
