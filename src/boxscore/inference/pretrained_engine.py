"""The engine for pretrained detectors, which run in torch at their published float32 precision."""

import numpy as np
import torch

from boxscore.artifacts.model_cards import StoredModel
from boxscore.core.boxes import Detections
from boxscore.inference.engines import Engine
from boxscore.inference.torch_engine import move_to_device
from boxscore.models.network import convert_to_numpy
from boxscore.models.pretrained.base import load_pretrained_network


class PretrainedEngine(Engine):
    def __init__(self, model: StoredModel, threads: int | None) -> None:
        """Load `model` to run on `threads` CPU threads, or on the GPU if `threads` is None."""
        self._threads, self._device = threads, torch.device("cpu" if threads else "cuda")
        network = load_pretrained_network(model)
        self._network = network.to(self._device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    @torch.inference_mode()
    def __call__(self, pixels: np.ndarray | torch.Tensor, max_detections: int | None = None) -> Detections:
        previous_threads = torch.get_num_threads()
        torch.set_num_threads(self._threads or previous_threads)
        try:
            images = move_to_device(pixels, self._device)
            return convert_to_numpy(self._network(images, max_detections=max_detections))
        finally:
            torch.set_num_threads(previous_threads)
