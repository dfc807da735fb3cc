"""The GPU engine's batches. Without a GPU, the engine runs on the CPU."""

from dataclasses import asdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from boxscore.inference.torch_engine import TorchEngine, select_batch_size
from boxscore.models.network import create_network, serialize_tensors
from boxscore.models.spec import NetworkSpec

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SPEC = NetworkSpec("mobilenetv2_050.lamb_in1k", None, "dense", 2, 64, 64, 16, 10)
IMAGE_BYTES = 3 * 2 * 48 * 32 * 32  # three float16 copies of the largest feature map


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    return create_network(SPEC).eval().requires_grad_(False)


@pytest.mark.parametrize(("fitting_count", "expected"), [(1000, 128), (100, 64), (50, 43), (0.5, 1)])
def test_a_batch_is_split_evenly_to_fit_in_memory(network, fitting_count, expected):
    assert select_batch_size(network, 64 * fitting_count * IMAGE_BYTES) == expected


def test_arrays_and_device_tensors_give_equal_detections_in_any_batch(network):
    weights = serialize_tensors(network.state_dict())
    engine = TorchEngine(
        SimpleNamespace(card=SimpleNamespace(network=asdict(SPEC)), read=lambda _: weights), DEVICE
    )
    pixels = np.random.default_rng(0).integers(256, size=(3, 64, 64, 3), dtype=np.uint8)
    expected = engine(pixels)
    for start in (0, 1, 2):  # on a GPU, these calls capture and replay the graph
        actual = engine(torch.tensor(pixels[start:], device=DEVICE))
        for actual_array, expected_array in zip(actual, expected, strict=True):
            np.testing.assert_array_equal(actual_array, expected_array[start:])
    assert not np.array_equal(expected.boxes[0], expected.boxes[1])
