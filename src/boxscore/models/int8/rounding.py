"""Error-compensated rounding of a convolution's weights, as in GPTQ (Frantar et al., 2022).

The inputs are correlated across channels and across neighbouring kernel cells. The weights are therefore
rounded sequentially, and each compensates for part of the earlier rounding errors.

On x86 without VNNI, `vpmaddubsw` adds the uint8 × int8 products of input channels 2i and 2i + 1 in a
saturating int16. It cannot saturate if the two weights add up to at most 128 in magnitude. That limit keeps
nearly 8 bits, where limiting every weight to 64 keeps 7. Depthwise kernels accumulate in int32.
"""

import numpy as np

from boxscore.models.int8.calibration import ActivationStatistics
from boxscore.models.int8.graph import Convolution

_MAX_WEIGHT, _MAX_PAIR_SUM = 127, 128
_NEIGHBOUR_CORRELATION = 0.85
_DAMPING = 0.01
_CHANNEL_BLOCK_SIZE = 64


def compute_min_scales(convolution: Convolution) -> np.ndarray:
    """Return each filter's smallest scale at which its weights fit int8 and cannot saturate."""
    weight = convolution.weight
    scales = np.abs(weight).max((1, 2, 3)) / _get_max_weight(convolution)
    if weight.shape[1] % 2:
        return scales
    pair_sums = weight[:, ::2] + weight[:, 1::2]
    pair_scales = np.abs(pair_sums).max((1, 2, 3)) / _MAX_PAIR_SUM
    return np.maximum(scales, pair_scales)


def _get_max_weight(convolution: Convolution) -> int:
    """Return the limit on one weight. With an odd channel count, pairs span pixels, so it is 7 bits."""
    has_odd_channel_count = convolution.weight.shape[1] % 2
    return _MAX_PAIR_SUM // 2 if has_odd_channel_count and not convolution.is_depthwise else _MAX_WEIGHT


def round_weights(
    convolution: Convolution, scales: np.ndarray, input_statistics: ActivationStatistics
) -> tuple[np.ndarray, np.ndarray]:
    """Return the int8 weights for per-filter `scales`, and a bias that corrects their mean output error."""
    filters, channels, rows, columns = convolution.weight.shape
    unrounded = (convolution.weight.reshape(filters, channels, -1) / scales[:, None, None]).T.copy()
    ys, xs = np.divmod(np.arange(rows * columns), columns)
    y_offsets, x_offsets = ys[:, None] - ys, xs[:, None] - xs
    cell_distances = np.hypot(y_offsets, x_offsets)
    cell_compensation = _compute_compensation_matrix(_NEIGHBOUR_CORRELATION**cell_distances)
    is_grouped = channels < len(input_statistics.mean)
    channel_compensation = _compute_compensation_matrix(
        np.eye(channels) if is_grouped else input_statistics.deviations @ input_statistics.deviations.T
    )

    errors = np.zeros_like(unrounded)  # (cells, channels, filters)
    for cell, weights in enumerate(unrounded):
        targets = weights + np.tensordot(cell_compensation[:cell, cell], errors[:cell], 1)
        errors[cell] = weights - _round_sequentially(
            targets, channel_compensation, _get_max_weight(convolution)
        )
    bias_correction = (errors.sum(0).T * convolution.expand_to_filters(input_statistics.mean)).sum(1) * scales
    quantized = (unrounded - errors).T.round().astype(np.int8)
    return quantized.reshape(convolution.weight.shape), convolution.bias + bias_correction


def _compute_compensation_matrix(covariance: np.ndarray) -> np.ndarray:
    """Return a matrix whose [i, j] is the fraction of weight i's error that a later weight j compensates."""
    damping = _DAMPING * covariance.diagonal().mean() + 1e-12
    damped = covariance + np.eye(len(covariance)) * damping
    upper = np.linalg.cholesky(damped[::-1, ::-1])[::-1, ::-1]
    return (upper / upper.diagonal()).astype(np.float32)


def _round_sequentially(weights: np.ndarray, compensation: np.ndarray, max_weight: int) -> np.ndarray:
    """Round `weights` (channels, filters) one channel at a time, within `max_weight` and the pair limit."""
    errors = np.zeros_like(weights)  # (channels, filters)
    for start in range(0, len(weights), _CHANNEL_BLOCK_SIZE):
        block = slice(start, start + _CHANNEL_BLOCK_SIZE)
        for channel, targets in enumerate(
            weights[block] + compensation[:start, block].T @ errors[:start], start
        ):
            quantized = (targets + compensation[start:channel, channel] @ errors[start:channel]).round()
            if channel % 2:
                previous = (weights[channel - 1] - errors[channel - 1]).round()
                quantized = quantized.clip(-_MAX_PAIR_SUM - previous, _MAX_PAIR_SUM - previous)
            errors[channel] = weights[channel] - quantized.clip(-max_weight, max_weight)
    return weights - errors
