"""The `Engine` protocol, and the registry that creates an engine for a stored model.

Each engine is imported on first use, so that scoring on CPUs does not import torch.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from boxscore.artifacts.model_cards import IMPORTED_ENGINE, WEIGHTS_FILE, GraphVariant, ModelCard, StoredModel
from boxscore.core.boxes import Detections
from boxscore.core.extras import require_extra
from boxscore.core.transforms import Resize
from boxscore.errors import InputError
from boxscore.inference.cpu_features import detect_cpu_features
from boxscore.models.registry import PRETRAINED_ENGINE
from boxscore.models.spec import NetworkSpec

MAX_BATCH_IMAGES, MAX_BATCH_PIXELS = 128, 8 << 20
_ONNX_ENGINE, _REGION_ENGINE = "onnxruntime", "selective-search"


class Engine(Protocol):
    """Runs one model on a batch of model inputs. `predict_detections` maps the results to the images."""

    def __call__(self, pixels: np.ndarray, max_detections: int | None = None) -> Detections:
        """Return detections in input pixels for uint8 `pixels` (N, H, W, 3).

        `max_detections` overrides the model's number of output slots, if the model supports that.
        """


@dataclass(frozen=True)
class PackedModel(StoredModel):
    """A stored model with its engine's files in memory, for workers that cannot access the run directory."""

    weights: bytes
    on_gpu: bool
    compiled: bool = False
    variant_graphs: Mapping[str, bytes] = field(default_factory=dict)
    """The content of `card.engine.variants` by file name. The worker selects one for its own CPU."""

    @classmethod
    def from_stored(cls, model: StoredModel, *, on_gpu: bool, compiled: bool = False) -> "PackedModel":
        """Read the safetensors weights of `model` if torch runs it on a GPU, and otherwise its graphs."""
        card = model.card
        if card.engine.name not in ENGINES:
            raise InputError(
                f"The model {card.name} in {model.run} requires the engine '{card.engine.name}', but this "
                f"version of boxscore supports only {', '.join(ENGINES)}. Upgrade boxscore."
            )
        if on_gpu and not card.is_imported:
            return cls(model.run, card, model.read(WEIGHTS_FILE), on_gpu, compiled)
        variant_graphs = {variant.file: model.read(variant.file) for variant in card.engine.variants}
        return cls(model.run, card, model.read(card.engine.file), on_gpu, compiled, variant_graphs)

    @property
    def accepts_device_pixels(self) -> bool:
        """Whether the model's inputs can be prepared on the GPU, which only a torch network can read."""
        is_resized = isinstance(self.card.preprocessing, Resize)
        return self.on_gpu and is_resized and self.card.engine.name not in (_REGION_ENGINE, IMPORTED_ENGINE)

    def read(self, file_name: str) -> bytes:
        packed_name = WEIGHTS_FILE if self.on_gpu and not self.card.is_imported else self.card.engine.file
        files = {packed_name: self.weights, **self.variant_graphs}
        if file_name not in files:
            raise FileNotFoundError(
                f"file_name={file_name!r} is not among the packed files of {self.card.name}: {[*files]}"
            )
        return files[file_name]

    def select_graph(self) -> GraphVariant:
        """Return the graph for this machine's CPU. Equal CPUs select the same one, since nothing is timed."""
        return self.card.engine.select_graph(detect_cpu_features())

    def describe_engine(self) -> dict[str, str]:
        """Return the `engine` and `precision` columns of the rows that this machine computes."""
        if self.card.is_imported:
            runtime = f"{_ONNX_ENGINE}-cuda" if self.on_gpu else _ONNX_ENGINE
            return {"engine": runtime, "precision": self.select_graph().precision}
        runtime = "torch-cuda" if self.on_gpu else _ONNX_ENGINE
        if self.card.engine.name == PRETRAINED_ENGINE:
            return {"engine": runtime if self.on_gpu else "torch-cpu", "precision": "float32"}
        return {"engine": runtime, "precision": "float16" if self.on_gpu else self.select_graph().precision}

    def create_engine(self, threads: int = 1) -> Engine:
        """Load the model into an engine that uses `threads` CPU threads."""
        return ENGINES[self.card.engine.name](self, threads)


def supports_gpu(card: ModelCard) -> bool:
    """Return whether the installed libraries can run the model of `card` on a GPU."""
    if not card.is_imported:
        return True
    from boxscore.inference.onnx_engine import has_cuda_provider

    return has_cuda_provider()


def _create_network_engine(model: PackedModel, threads: int) -> Engine:
    if model.on_gpu:
        from boxscore.inference.torch_engine import TorchEngine

        return TorchEngine(model, "cuda", compiled=model.compiled)
    from boxscore.inference.onnx_engine import OnnxEngine

    return OnnxEngine(model.read(model.select_graph().file), threads)


def _create_region_engine(model: PackedModel, threads: int) -> Engine:
    require_extra("rcnn", "cv2.ximgproc", model.card.name)
    from boxscore.models.classic.regions import RegionEngine

    return RegionEngine(_create_network_engine(model, threads), NetworkSpec(**model.card.network))


def _create_pretrained_engine(model: PackedModel, threads: int) -> Engine:
    from boxscore.inference.pretrained_engine import PretrainedEngine

    return PretrainedEngine(model, None if model.on_gpu else threads)


def _create_imported_engine(model: PackedModel, threads: int) -> Engine:
    from boxscore.inference.onnx_engine import OnnxEngine

    return OnnxEngine(model.read(model.select_graph().file), threads, on_gpu=model.on_gpu)


ENGINES = {
    _ONNX_ENGINE: _create_network_engine,
    _REGION_ENGINE: _create_region_engine,
    PRETRAINED_ENGINE: _create_pretrained_engine,
    IMPORTED_ENGINE: _create_imported_engine,
}
"""Engine factories by `card.engine.name`."""
