"""R-CNN (Girshick et al., 2014): selective search, frozen features, and an SVM and a box regressor per class.

The module and its exported graph take warped crops. `RegionEngine` applies either to whole images.
"""

from collections.abc import Callable
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from boxscore.artifacts.model_cards import CROPS_GRAPH_FILE, EngineConfig
from boxscore.core.boxes import Detections
from boxscore.models.classic.regions import RegionEngine, iter_region_crops, propose_regions
from boxscore.models.classic.svm_head import SvmHead
from boxscore.models.classic.svm_solver import SvmSolver
from boxscore.models.geometry import Targets
from boxscore.models.network import DetectFunction, Network, TrainingSet, convert_to_numpy


class Rcnn(Network):
    # The graph takes crops, so its file name must differ from that of a graph for whole images.
    engine_config: ClassVar = EngineConfig(name="selective-search", file=CROPS_GRAPH_FILE)
    supports_int8: ClassVar = False
    max_export_validation_images: ClassVar = 200  # each takes seconds
    head: SvmHead

    def fit_epoch(
        self, run_gradient_descent: Callable[[], dict[str, float]], training_set: TrainingSet
    ) -> dict[str, float]:
        """Fit the SVMs by hard negative mining, and the box regressors in closed form."""
        return {"train_loss": SvmSolver(self.eval(), self.head, training_set).fit_head()}

    def evaluate_batch(self, images: Tensor, targets: Targets) -> tuple[None, Detections]:
        def detect_crops(crops: np.ndarray) -> Detections:
            return convert_to_numpy(self(torch.from_numpy(crops).to(images.device)))

        return None, self.wrap_engine(detect_crops)(images.cpu().numpy())

    def sample_graph_inputs(self, images: np.ndarray) -> np.ndarray:
        return next(iter_region_crops(images[0], propose_regions(images[0], len(images)), self.spec))

    def wrap_engine(self, run_graph: DetectFunction) -> DetectFunction:
        return RegionEngine(run_graph, self.spec)
