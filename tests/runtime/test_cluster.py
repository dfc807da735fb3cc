"""The cluster address, Gloo's network interface, and the GPU probe."""

import os
import socket
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch

from boxscore.errors import InputError
from boxscore.runtime import cluster
from boxscore.runtime.network import find_interface
from boxscore.runtime.resources import Node, Resources


@pytest.mark.parametrize("address", ["http://user:secret@127.0.0.1:8265", "ray://127.0.0.1:10001"])
def test_a_url_in_ray_address_is_rejected(address, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | {"RAY_ADDRESS": address})
    with pytest.raises(InputError, match=r"RAY_ADDRESS is a URL.*ray job submit") as error:
        cluster.connect_to_ray()
    assert "secret" not in str(error.value)


def test_an_interface_is_found_by_its_exact_address():
    assert socket.if_nametoindex(find_interface("127.0.0.1")) == 1
    assert find_interface("127.0.1.1") is None


def test_dropping_gpus_keeps_the_cpus_of_all_nodes():
    assert Resources([Node(8, 1)], [Node(4, 2)]).drop_gpus() == Resources([Node(8)], [Node(4)])


@pytest.fixture
def launch_kernel(monkeypatch, tmp_path):
    """A mock of the first kernel launch on a GPU that torch reports as available."""
    launch_kernel = Mock(return_value=torch.ones(1, 1, 3, 3))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cluster, "has_gpu_driver", lambda: True)
    monkeypatch.setattr(torch, "cuda", Mock(device_count=lambda: 1, get_arch_list=lambda: ["sm_75", "sm_90"]))
    monkeypatch.setattr(torch, "ones", launch_kernel)
    cluster._run_gpu_probe.cache_clear()
    yield launch_kernel
    cluster._run_gpu_probe.cache_clear()


def test_a_gpu_without_kernels_is_reported_once_per_process(launch_kernel, capsys):
    launch_kernel.side_effect = RuntimeError("CUDA error: no kernel image is available\nSearch for it.")
    for _ in range(2):
        assert not cluster.has_usable_gpu()
        assert not cluster.has_usable_gpu()
        [message] = capsys.readouterr().err.splitlines()
        assert message.startswith("Using CPUs instead of GPUs")
        assert "no kernel image" in message
        assert "sm_75 sm_90" in message
        cluster._run_gpu_probe.cache_clear()


def test_a_passed_probe_is_repeated_only_after_a_driver_change(launch_kernel, monkeypatch):
    for driver_version, expected_count in ((12080, 1), (12080, 1), (13000, 2)):
        monkeypatch.setattr(cluster.gpu_probe, "get_driver_version", Mock(return_value=driver_version))
        cluster._run_gpu_probe.cache_clear()
        assert cluster.has_usable_gpu()
        assert launch_kernel.call_count == expected_count


@pytest.mark.integration
def test_the_probe_runs_on_the_gpu_nodes_of_a_cluster():
    script = """
from boxscore.runtime import cluster, private_ray
private_ray.confine_to_loopback()
with cluster.manage_ray_lifecycle(), private_ray.disable_metadata_requests():
    import ray
    ray.init(address="local", num_cpus=0, num_gpus=1, include_dashboard=False)
    print(cluster.has_usable_gpu())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=600)
    is_usable = torch.cuda.is_available()  # without a GPU, Ray's is only a number
    assert result.stdout.split()[-1:] == [str(is_usable)], result.stderr
    assert ("Using CPUs instead of GPUs: on 127.0.0.1, torch" in result.stderr) != is_usable
