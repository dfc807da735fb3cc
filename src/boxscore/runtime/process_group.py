"""The `torch.distributed` process group of Ray Train's workers. Import this after `connect_to_ray`.

It replaces `TorchConfig`, whose TCP rendezvous listens on all network interfaces although a private Ray must
stay on loopback. Ray Train's controller then also starts without importing torch.
"""

import os
import socket
import uuid
from typing import TYPE_CHECKING

import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.collective import broadcast_from_rank_zero

from boxscore.runtime.network import find_interface

if TYPE_CHECKING:
    import torch


class _SharedGpusBackend(Backend):
    share_cuda_visible_devices = True


class ProcessGroupConfig(BackendConfig):
    """Leaves the process group to `join_process_group`."""

    backend = None  # `TorchTrainer` sets this
    backend_cls = _SharedGpusBackend


def join_process_group(file_directory: str | None) -> tuple["torch.device", int, int]:
    """Join from a worker, and return its device, its rank and the world size.

    The rendezvous is a file in `file_directory`, which all workers must share, or TCP if that is None.
    """
    import torch
    from ray.train.torch import get_device

    context, device = ray.train.get_context(), get_device()
    rank, world_size = context.get_world_rank(), context.get_world_size()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if world_size > 1:
        address = ray.util.get_node_ip_address()
        # By default Gloo binds to the address of the hostname, which is 127.0.1.1 on Debian and Ubuntu.
        if interface := find_interface(address):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        url = f"file://{file_directory}/{uuid.uuid4().hex}" if file_directory else _select_tcp_url(address)
        backend = "nccl" if device.type == "cuda" else "gloo"
        torch.distributed.init_process_group(
            backend, broadcast_from_rank_zero(url), rank=rank, world_size=world_size
        )
    return device, rank, world_size


def _select_tcp_url(address: str) -> str:
    family, host = (socket.AF_INET6, f"[{address}]") if ":" in address else (socket.AF_INET, address)
    with socket.create_server((address, 0), family=family) as server:
        return f"tcp://{host}:{server.getsockname()[1]}"
