"""Augmentation of whole batches on the training device.

torchvision's transforms draw one set of parameters per call, so they would need a loop over the images, and a
CUDA graph cannot capture their host-side sampling.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from boxscore.datasets.sensitivity import GRAY, MAX_BRIGHTNESS, MAX_CONTRAST, MAX_SATURATION
from boxscore.models.geometry import Targets, compute_area

# The maximum change of each, as a natural logarithm or, for the shift, a fraction.
_ZOOM, _ASPECT, _SHIFT = 0.4, 0.2, 0.1
_MIN_VISIBLE_FRACTION = 0.35


def augment_batch(
    images: Tensor,
    targets: Targets,
    size_wh: tuple[int, int],
    strength: Tensor,
    can_flip: Tensor,
    can_recolor: Tensor,
) -> tuple[Tensor, Targets]:
    """Randomly zoom, stretch, shift, flip and color-jitter `images` (N, H, W, 3), resampled to `size_wh`.

    `strength`, from 0 to 1, scales the changes. Boxes that are mostly cropped out become ignored. The masks
    `can_flip` and `can_recolor` (N,) select the images that may be flipped and color-jittered.
    """
    count, height, width, _ = images.shape
    pixels = images.permute(0, 3, 1, 2).float().sub_(GRAY)
    random_values = torch.rand(count, 8, device=pixels.device) * 2 - 1
    amounts = random_values * strength

    # In coordinates from -1 to 1, a point p of the image maps to p × scale + shift.
    zoom, aspect = amounts[:, 0] * _ZOOM, amounts[:, 1] * _ASPECT
    scale = torch.stack([zoom + aspect, zoom - aspect], dim=1).exp()
    shift = random_values[:, 2:4] * ((scale - 1).abs() + _SHIFT * strength)
    scale[:, 0] *= torch.where((random_values[:, 4] < 0) & can_flip, -1, 1)
    x, y = (
        ((torch.arange(side, device=pixels.device) * 2 + 1) / side - 1 - shift[:, axis, None])
        / scale[:, axis, None]
        for axis, side in enumerate(size_wh)
    )
    grid = torch.stack(torch.broadcast_tensors(x[:, None], y[:, :, None]), dim=-1)
    warped = F.grid_sample(pixels, grid, align_corners=False)

    corners = _scale_points(targets.boxes.unflatten(2, (2, 2)), 2 / width, 2 / height) - 1
    corners = (corners * scale[:, None, None] + shift[:, None, None]).sort(dim=2).values
    unclipped, visible = corners.flatten(2), corners.clamp(-1, 1).flatten(2)
    is_truncated = (compute_area(visible) < _MIN_VISIBLE_FRACTION * compute_area(unclipped)) & (
        targets.labels >= 0
    )
    boxes = _scale_points((visible.unflatten(2, (2, 2)) + 1) / 2, *size_wh).flatten(2)
    return _apply_color_jitter(warped, amounts[:, 5:] * can_recolor[:, None]), Targets(
        boxes, targets.labels, targets.ignore | is_truncated
    )


def _scale_points(points: Tensor, x: float, y: float) -> Tensor:
    return torch.stack([points[..., 0] * x, points[..., 1] * y], dim=-1)


def _apply_color_jitter(centered: Tensor, amounts: Tensor) -> Tensor:
    """Change brightness, contrast and saturation in one matrix product. `centered` has gray at zero."""
    brightness, contrast, saturation = (
        (amount * max_amount).exp()
        for amount, max_amount in zip(amounts.T, (MAX_BRIGHTNESS, MAX_CONTRAST, MAX_SATURATION), strict=True)
    )
    saturation = saturation[:, None, None]
    mixing = saturation * torch.eye(3, device=centered.device) + (1 - saturation) / 3
    mixing = mixing * (brightness * contrast)[:, None, None]
    jittered = torch.baddbmm(GRAY * brightness[:, None, None], centered.flatten(2).transpose(1, 2), mixing)
    return jittered.clamp_(0, 255).unflatten(1, centered.shape[2:])
