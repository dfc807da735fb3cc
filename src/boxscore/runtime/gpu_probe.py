"""Test kernels that detect a GPU that torch cannot use. Each probe returns the reason, or None on success.

`torch.cuda.is_available()` is also true for a GPU whose architecture the installed torch has no kernels for.
"""

import hashlib
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from boxscore.runtime.local_gpus import get_driver_version, list_local_gpus

_FIRST_RESULT_TIMEOUT_SECONDS = 600  # the autoscaler may have to start a node
_OTHER_RESULTS_TIMEOUT_SECONDS = 30  # another job may have reserved the remaining GPUs
_GPUS_PER_PROBE = 0.01


def probe_gpu() -> str | None:
    """Run a convolution on each GPU that this process can see."""
    import torch

    with warnings.catch_warnings(action="ignore"):  # torch's warnings repeat the reason at length
        try:
            if not torch.cuda.is_available():
                return (
                    f"torch {torch.__version__} finds no GPU. "
                    "Install a CUDA build of torch and an NVIDIA driver that supports it."
                )
            for index in range(torch.cuda.device_count()):
                ones = torch.ones(1, 1, 3, 3, device=f"cuda:{index}")
                torch.conv2d(ones, ones).item()  # `item` synchronizes, which raises asynchronous errors
        except RuntimeError as error:
            first_line = str(error).partition("\n")[0]
            return (
                f"a test kernel failed in torch {torch.__version__} ({first_line}). If the GPU is older than "
                f"this build's architectures ({' '.join(torch.cuda.get_arch_list())}), install another."
            )
    return None


def probe_local_gpus() -> str | None:
    """Run `probe_gpu`, which imports torch, unless it has passed with this torch, driver and set of GPUs."""
    from importlib.metadata import version

    configuration = repr((sys.prefix, version("torch"), get_driver_version(), list_local_gpus()))
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "boxscore")
    marker_path = cache_directory / f"gpu-probe-{hashlib.sha256(configuration.encode()).hexdigest()[:16]}"
    if os.path.exists(marker_path):
        return None
    if not (reason := probe_gpu()):
        with suppress(OSError):  # the home directory may be read-only
            cache_directory.mkdir(parents=True, exist_ok=True)
            marker_path.touch()
    return reason


def probe_cluster_gpus(node_selectors: Sequence[dict[str, str]]) -> str | None:
    """Run `probe_gpu` on the node of each label selector, or on a new GPU node if there are none."""
    import ray

    # With `max_calls=1` the process exits, which frees the GPU memory of its CUDA context.
    task = ray.remote(num_cpus=0, num_gpus=_GPUS_PER_PROBE, max_calls=1)(_probe_node)
    probes = [task.options(label_selector=selector).remote() for selector in node_selectors or [{}]]
    ray.wait(probes, timeout=_FIRST_RESULT_TIMEOUT_SECONDS)
    finished, pending = ray.wait(probes, num_returns=len(probes), timeout=_OTHER_RESULTS_TIMEOUT_SECONDS)
    for probe in pending:
        ray.cancel(probe, force=True)
    if not finished:
        return f"none became available in {_FIRST_RESULT_TIMEOUT_SECONDS} s. `ray status` shows the requests."
    try:
        return next(filter(None, ray.get(finished)), None)
    except ray.exceptions.WorkerCrashedError:
        return "a test kernel crashed its process. Check the NVIDIA driver on the GPU nodes."


def _probe_node() -> str | None:
    import ray

    reason = probe_gpu()
    return reason and f"on {ray.util.get_node_ip_address()}, {reason}"
