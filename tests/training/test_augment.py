"""Augmentation of batches, and its exceptions for the classes that it would change."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from boxscore.models.geometry import Targets
from boxscore.training.augment import augment_batch

ALL, NONE = torch.ones(4, dtype=bool), torch.zeros(4, dtype=bool)


def build_batch():
    """Four black images with a red box, whose left third is also green."""
    images = torch.zeros(4, 96, 128, 3, dtype=torch.uint8)
    images[:, 30:70, 36:60, 0], images[:, 30:70, 36:44, 1] = 200, 100
    boxes = torch.tensor([36.0, 30, 60, 70]).expand(4, 1, 4)
    return images, Targets(boxes, torch.zeros(4, 1, dtype=int), torch.zeros(4, 1, dtype=bool))


@given(st.integers(0, 999))
def test_boxes_follow_their_pixels(seed):
    torch.manual_seed(seed)
    augmented, targets = augment_batch(*build_batch(), (160, 64), 1, ALL, ALL)
    assert augmented.shape == (4, 64, 160, 3)
    for image, box in zip(augmented, targets.boxes[:, 0], strict=True):
        redness = image[..., 0] - image[..., 2]
        rows, columns = (redness > redness.max() / 2).nonzero().T
        np.testing.assert_allclose(
            box, [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], atol=1
        )


def test_only_the_selected_images_are_flipped_and_recolored():
    torch.manual_seed(0)
    can_flip, can_recolor = torch.tensor([[True, True, False, False], [True, False, True, False]])
    was_flipped, was_recolored = NONE.clone(), NONE.clone()
    for _ in range(10):
        images, targets = augment_batch(*build_batch(), (128, 96), 1, can_flip, can_recolor)
        green_column = (images[..., 1] - images[..., 2]).sum(1).argmax(1)
        was_flipped |= green_column > targets.boxes[:, 0, ::2].mean(1)
        was_recolored |= (images[..., 0].amax((1, 2)) - 200).abs() > 1
    assert was_flipped.tolist() == can_flip.tolist()
    assert was_recolored.tolist() == can_recolor.tolist()
