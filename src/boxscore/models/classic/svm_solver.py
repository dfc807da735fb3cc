"""Fitting of R-CNN's head: per class, an SVM with hard negative mining and a ridge regression for the box.

One pass starts from the ground-truth boxes, adds the regions that the current SVMs misclassify, and refits
after each block. Every rank receives all samples, and therefore fits the same weights.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from boxscore.core.boxes import compute_box_iou
from boxscore.models.classic.regions import iter_region_crops, propose_regions
from boxscore.models.classic.svm_head import SvmHead, encode_box_deltas
from boxscore.models.network import ImageBlock, Network, TrainingSet
from boxscore.models.spec import UNLABELLED_CLASS_BASE

_MAX_NEGATIVE_IOU, _MIN_REGRESSION_IOU = 0.3, 0.6  # IoU with a target of the class
_HARD_MARGIN, _EASY_MARGIN = -1.0, -1.1  # a negative is added above the first and removed below the second
_NEGATIVES_PER_IMAGE, _REGRESSION_SAMPLES_PER_OBJECT, _MAX_SAMPLES = 100, 30, 20_000
_POSITIVE_WEIGHT = 2


class Samples(NamedTuple):
    features: Tensor  # (samples, features)
    targets: Tensor
    """For SVMs, a sign per class: 1, -1, or 0 if ignored. For box regression, the class and four deltas."""

    def select_rows(self, indices: Tensor) -> "Samples":
        return Samples(self.features[indices], self.targets[indices])


class SvmSolver:
    def __init__(self, network: Network, head: SvmHead, training_set: TrainingSet) -> None:
        self._network, self._head, self._training_set = network, head, training_set
        self._device = network.mean.device

    @torch.no_grad()
    def fit_head(self) -> float:
        """Make one pass over the training set, and return the SVMs' final mean loss."""
        positives, negatives, regression_reservoir = _Reservoir(), list[Samples](), _Reservoir()
        for (samples,) in self._map_images(self._extract_ground_truth):
            positives.add_samples(samples)
        for completed_count, (hard, nearby) in enumerate(self._map_images(self._mine_image), 1):
            regression_reservoir.add_samples(nearby)
            mined = _concat_samples([*negatives, hard])
            loss = self._fit_svms(_concat_samples([positives.samples, mined]))
            negatives = [self._select_hard_negatives(mined, _EASY_MARGIN, _MAX_SAMPLES)]
            self._training_set.report_progress(completed_count / self._training_set.block_count)
        self._fit_regressions(regression_reservoir.samples)
        return loss

    def _map_images(self, process_image: Callable[..., tuple[Samples, ...]]) -> Iterator[list[Samples]]:
        """Call `process_image(pixels, boxes, labels, valid_mask)`, and yield its results per block."""

        def process_block(block: ImageBlock) -> list[Samples]:
            valid_mask = (block.labels >= 0) & ~block.ignore
            results = map(process_image, block.pixels, block.boxes, block.labels, valid_mask)
            return [_concat_samples(kind) for kind in zip(*results, strict=True)]

        return self._training_set.map_blocks(process_block)

    def _extract_ground_truth(
        self, image: np.ndarray, boxes: np.ndarray, labels: np.ndarray, valid_mask: np.ndarray
    ) -> tuple[Samples]:
        """Return each target as a positive of its class and a negative of the other classes."""
        signs = self._compute_negative_signs(boxes[valid_mask], boxes, labels)
        signs[torch.arange(len(signs)), labels[valid_mask]] = 1
        views = [(image, boxes[valid_mask])]
        if self._training_set.flip:
            mirrored = boxes[valid_mask][:, [2, 1, 0, 3]] * (-1, 1, -1, 1) + (image.shape[1], 0) * 2
            views.append((image[:, ::-1].copy(), mirrored))
        return (_concat_samples([Samples(self._extract_features(*view), signs) for view in views]),)

    def _mine_image(
        self, image: np.ndarray, boxes: np.ndarray, labels: np.ndarray, valid_mask: np.ndarray
    ) -> tuple[Samples, Samples]:
        """Return the hard negatives, and the regions that overlap a target enough for box regression."""
        regions = propose_regions(image, self._head.options.proposals)
        features = self._extract_features(image, regions)
        hard = self._select_hard_negatives(
            Samples(features, self._compute_negative_signs(regions, boxes, labels)),
            _HARD_MARGIN,
            _NEGATIVES_PER_IMAGE,
        )

        iou = compute_box_iou(regions[:, None], boxes) * valid_mask
        nearby = np.random.default_rng(0).permutation(np.flatnonzero(iou.max(1) >= _MIN_REGRESSION_IOU))
        nearby = nearby[: _REGRESSION_SAMPLES_PER_OBJECT * valid_mask.sum()]
        target_indices = iou[nearby].argmax(1)
        deltas = encode_box_deltas(torch.tensor(boxes[target_indices]), torch.tensor(regions[nearby]))
        return hard, Samples(
            features[torch.tensor(nearby)],
            torch.cat([torch.tensor(labels[target_indices, None]), deltas], dim=1),
        )

    def _compute_negative_signs(self, regions: np.ndarray, boxes: np.ndarray, labels: np.ndarray) -> Tensor:
        """Return signs (regions, classes): 0 if the class is unlabelled or a box of it overlaps, or -1."""
        is_overlapping = compute_box_iou(regions[:, None], boxes) >= _MAX_NEGATIVE_IOU
        classes = np.arange(self._head.class_count)
        is_unlabelled = np.isin(UNLABELLED_CLASS_BASE - classes, labels)
        return torch.tensor(is_overlapping @ (labels[:, None] == classes) | is_unlabelled).float() - 1

    def _select_hard_negatives(self, samples: Samples, min_margin: float, max_count: int) -> Samples:
        margins = self._head.svms(samples.features.to(self._device)).cpu()
        max_margins = margins.masked_fill(samples.targets >= 0, -torch.inf).amax(1)
        return samples.select_rows(
            max_margins.topk(min(max_count, int((max_margins > min_margin).sum()))).indices
        )

    def _extract_features(self, image: np.ndarray, regions: np.ndarray) -> Tensor:
        with self._training_set.autocast():
            parts = [
                self._network.compute_outputs(torch.from_numpy(crops).to(self._device))[2].cpu()
                for crops in iter_region_crops(image, regions, self._network.spec)
            ]
        return torch.cat([torch.empty(0, self._head.svms.in_features), *parts])

    def _fit_svms(self, samples: Samples) -> float:
        """Minimize the L2-regularized squared hinge loss by warm-started L-BFGS, and return its mean."""
        svms, (features, signs) = self._head.svms, (tensor.to(self._device) for tensor in samples)
        costs = self._head.options.cost * torch.where(signs > 0, _POSITIVE_WEIGHT, signs.abs())
        solver = torch.optim.LBFGS(svms.parameters(), max_iter=40, line_search_fn="strong_wolfe")

        def compute_objective() -> Tensor:
            hinge = (1 - signs * svms(features)).relu()
            return svms.weight.square().sum() / 2 + (costs * hinge.square()).sum()

        def compute_gradient() -> Tensor:
            solver.zero_grad()
            (loss := compute_objective()).backward()
            return loss.detach()

        solver.step(compute_gradient)
        return compute_objective().item() / len(features)

    def _fit_regressions(self, samples: Samples) -> None:
        layer = self._head.regressions
        for label in samples.targets[:, 0].unique().long().tolist():
            features, targets = (
                t.to(self._device) for t in samples.select_rows(samples.targets[:, 0] == label)
            )
            centered, deltas = features - features.mean(0), targets[:, 1:]
            class_rows = slice(4 * label, 4 * label + 4)
            gram = centered.T @ centered
            gram.diagonal().add_(self._head.options.ridge)
            layer.weight[class_rows] = torch.linalg.solve(gram, centered.T @ deltas).T
            layer.bias[class_rows] = deltas.mean(0) - layer.weight[class_rows] @ features.mean(0)


class _Reservoir:
    """A uniform random sample of bounded size from all the samples added."""

    def __init__(self) -> None:
        self._samples, self._priorities, self._generator = (
            list[Samples](),
            torch.empty(0),
            torch.Generator().manual_seed(0),
        )

    @property
    def samples(self) -> Samples:
        return self._samples[0]

    def add_samples(self, samples: Samples) -> None:
        priorities = torch.cat(
            [self._priorities, torch.rand(len(samples.features), generator=self._generator)]
        )
        self._priorities, indices = priorities.topk(min(len(priorities), _MAX_SAMPLES))
        self._samples = [_concat_samples([*self._samples, samples]).select_rows(indices)]


def _concat_samples(parts: Sequence[Samples]) -> Samples:
    return Samples(*map(torch.cat, zip(*parts, strict=True)))
