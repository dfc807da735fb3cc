"""Export of a network as an ONNX graph, from uint8 images to detections."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import onnx_ir as ir
import torch
import torch.fx.config
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

from boxscore.models.fusion import BatchNormFolding
from boxscore.models.network import TrainableDetector
from boxscore.models.spec import MAX_DETECTIONS_NAME

INPUT, OUTPUTS = "images", ["boxes", "scores", "labels"]


class _ExportWrapper(nn.Module):
    def __init__(self, network: TrainableDetector) -> None:
        super().__init__()
        self.network = network
        # The exporter would fold batch norms too, but only after tracing them, which doubles its time.
        self._folding = BatchNormFolding(network, frozen=True)

    def forward(self, images: Tensor, max_detections: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        limit = max_detections.item()
        torch._check(limit >= 2)
        with self._folding:
            return self.network(images, max_detections=limit)


def export_onnx(network: TrainableDetector) -> bytes:
    """Export `network`, with `max_detections` as a named initializer."""
    spec, is_dynamic = network.spec, network.has_dynamic_batch
    images = torch.zeros(2 if is_dynamic else 1, spec.height, spec.width, 3, dtype=torch.uint8)
    detector = _ExportWrapper(network).eval()
    with warnings.catch_warnings(action="ignore"), torch.no_grad(), _speed_up_tracing(network):
        program = torch.onnx.export(
            detector,
            (images, torch.tensor(spec.max_detections)),
            input_names=[INPUT, MAX_DETECTIONS_NAME],
            output_names=OUTPUTS,
            dynamic_shapes=({0: "batch"}, None) if is_dynamic else None,
            opset_version=18,
            verbose=False,
        )
    assert program is not None
    _convert_last_input_to_initializer(program.model.graph, np.array(spec.max_detections, np.int64))
    for output in program.model.graph.outputs:  # the exporter names dimensions after its symbolic expressions
        assert output.shape is not None
        slot_count = output.shape[1] if output.shape.is_static(1) else "detections"
        output.shape = ir.Shape(["batch" if is_dynamic else 1, slot_count, *output.shape[2:]])
    ClearMetadataAndDocStringPass()(program.model)  # the exporter's debugging information
    return program.model_proto.SerializeToString()


@contextmanager
def _speed_up_tracing(network: TrainableDetector) -> Iterator[None]:
    """Omit stack traces, and make `ReLU6` out of place, which torch traces without decomposing it."""
    activations = [layer for layer in network.modules() if isinstance(layer, nn.ReLU6) and layer.inplace]
    omitted_stack_traces = getattr(torch.fx.config, "do_not_emit_stack_traces", False)  # absent in torch 2.11
    torch.fx.config.do_not_emit_stack_traces = True
    for layer in activations:
        layer.inplace = False
    try:
        yield
    finally:
        torch.fx.config.do_not_emit_stack_traces = omitted_stack_traces
        for layer in activations:
            layer.inplace = True


def _convert_last_input_to_initializer(graph: ir.Graph, default: np.ndarray) -> None:
    value = graph.inputs.pop()
    if value.uses():
        value.const_value = ir.tensor(default, name=value.name)
        graph.register_initializer(value)
