"""CUDA graph capture and replay.

A small network's time on a GPU is dominated by kernel launches, which a graph replaces with one launch.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_WARMUP_CALL_COUNT = 2  # cuDNN selects kernels and optimizers allocate state in these calls


class _CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    result: Any


class CudaGraphFunction[T]:
    """Wraps `function(*tensors, **constants)`, with one graph per combination of shapes and constants.

    `function` must not synchronize with the GPU or copy to it. The next call overwrites the result.
    """

    def __init__(self, function: Callable[..., T]) -> None:
        self._function = function
        self._call_counts: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, _CapturedGraph] = {}
        self._memory_pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def __call__(self, *tensors: Tensor, **constants: Hashable) -> T:
        key = (*(tensor.shape for tensor in tensors), *constants.items())
        self._call_counts[key] += 1
        if self._call_counts[key] <= _WARMUP_CALL_COUNT:
            return self._run_warmup(tensors, constants)
        if key not in self._graphs:
            self._graphs[key] = self._capture_graph(tensors, constants)
        graph, inputs, result = self._graphs[key]
        for static_input, tensor in zip(inputs, tensors, strict=True):
            static_input.copy_(tensor)
        graph.replay()
        return result

    def _run_warmup(self, tensors: tuple[Tensor, ...], constants: dict[str, Hashable]) -> T:
        """Run eagerly on the capture stream, so that libraries allocate their workspaces for that stream."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = self._function(*tensors, **constants)
        torch.cuda.current_stream().wait_stream(self._stream)
        return result

    def _capture_graph(self, tensors: tuple[Tensor, ...], constants: dict[str, Hashable]) -> _CapturedGraph:
        graph, inputs = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in tensors]
        # thread_local lets other threads pin the next batches during the capture.
        with torch.cuda.graph(graph, self._memory_pool, self._stream, capture_error_mode="thread_local"):
            result = self._function(*inputs, **constants)
        return _CapturedGraph(graph, inputs, result)
