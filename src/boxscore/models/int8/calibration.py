"""Calibration: collect statistics of a float32 graph's feature maps on real images."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx
import onnxruntime

_SAMPLED_CELLS_PER_IMAGE = 128
_LOG_SEVERITY_ERROR = 3


@dataclass(frozen=True)
class ActivationStatistics:
    """The per-channel statistics of one feature map. `low`, `high` and `mean` have shape (channels,)."""

    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    deviations: np.ndarray  # (channels, sampled cells); values minus the channel mean
    size_hw: tuple[int, ...]

    def scale_channels(self, gains: np.ndarray) -> "ActivationStatistics":
        """Return the statistics after multiplying each channel by its factor in `gains` (channels,)."""
        low, high, mean = self.low * gains, self.high * gains, self.mean * gains
        return replace(self, low=low, high=high, mean=mean, deviations=self.deviations * gains[:, None])

    def compute_range(self) -> tuple[float, float]:
        """Return the minimum and maximum over all channels, extended to include the padding value 0."""
        return min(float(self.low.min()), -1e-9), max(float(self.high.max()), 1e-9)


def collect_activation_statistics(
    graph: bytes, tensors: Collection[str], images: np.ndarray
) -> dict[str, ActivationStatistics]:
    """Run `graph` on uint8 `images` (N, H, W, 3). Return statistics of the 4-D `tensors`."""
    model, names = onnx.load_from_string(graph), sorted(tensors)
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, _LOG_SEVERITY_ERROR
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    rng, per_image, sizes_hw = np.random.default_rng(0), defaultdict(list), {}
    for image in images:
        for name, values in zip(
            names, session.run(names, {model.graph.input[0].name: image[None]}), strict=True
        ):
            if values.ndim == 4 and len(values) == 1 and values.dtype == np.float32:
                cells, sizes_hw[name] = values.reshape(values.shape[1], -1), values.shape[2:]
                sample_indices = rng.choice(
                    cells.shape[1], min(cells.shape[1], _SAMPLED_CELLS_PER_IMAGE), replace=False
                )
                per_image[name].append((cells.min(1), cells.max(1), cells.mean(1), cells[:, sample_indices]))
    return {name: _merge_statistics(per_image.pop(name), size_hw) for name, size_hw in sizes_hw.items()}


def _merge_statistics(
    per_image: Sequence[tuple[np.ndarray, ...]], size_hw: tuple[int, ...]
) -> ActivationStatistics:
    lows, highs, means, samples = zip(*per_image, strict=True)
    mean = np.stack(means).mean(0)
    return ActivationStatistics(
        np.stack(lows).min(0),
        np.stack(highs).max(0),
        mean,
        np.concatenate(samples, 1) - mean[:, None],
        size_hw,
    )
