"""One GPU worker of a process group, in a module that spawned processes can import."""

import torch
import torch.distributed as dist

from boxscore.training import loop
from boxscore.training.collectives import DistributedContext
from support.training import build_local_cache, build_training_config


def fit_with_nccl(rank, world_size, backend, dataset, directory):
    context = DistributedContext(torch.device("cuda", rank % torch.cuda.device_count()), rank, world_size)
    torch.cuda.set_device(context.device)
    dist.init_process_group(backend, f"file://{directory}/rendezvous", rank=rank, world_size=world_size)
    root, data = dataset
    config = build_training_config(data, size=96, epochs=3)
    state = loop.initialize_state(config, None, context.device)
    loop.fit_model(state, config, build_local_cache(root, data, config.resize), context, loop.Observer())
    assert state.history[-1]["train_loss"] < state.history[0]["train_loss"]
    for tensor in state.network.state_dict().values():
        dist.broadcast(rank_0_tensor := tensor.contiguous().clone(), 0)
        assert torch.equal(rank_0_tensor, tensor)
    dist.destroy_process_group()
