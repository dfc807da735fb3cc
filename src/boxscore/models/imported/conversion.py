"""Rewrite a graph in place, so that it maps `images` to `boxes`, `scores` and `labels`."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx.version_converter
import onnx_ir
import onnxruntime
from onnx import TensorProto
from onnx_ir.passes.common import RemoveUnusedNodesPass

from boxscore.models.imported.builder import MIN_OPSET, GraphBuilder, get_opset
from boxscore.models.imported.columns import OutputColumns, add_output_columns, validate_class_count
from boxscore.models.imported.exporters import infer_class_count
from boxscore.models.imported.loading import iter_messages
from boxscore.models.imported.postprocessing import add_postprocessing
from boxscore.models.imported.preprocessing import add_preprocessing
from boxscore.models.imported.sparse_head import SparseHead
from boxscore.models.imported.spec import GraphSpec, ImageInput, UnsupportedGraphError
from boxscore.models.spec import MAX_DETECTIONS_NAME

PRODUCER_NAME = "boxscore import"

_RENAMED_TENSORS = {
    name: f"original/{name}" for name in ("images", "boxes", "scores", "labels", MAX_DETECTIONS_NAME)
}
_PRECISIONS: dict[int, str] = {
    TensorProto.FLOAT16: "float16",
    TensorProto.INT8: "int8",
    TensorProto.UINT8: "int8",
}
_MIN_IR_VERSION = 7  # that of `MIN_OPSET`
_MAX_BOX_ERROR = 0.01  # in input pixels
_LOG_SEVERITY_FATAL = 4


def convert_graph(model: onnx.ModelProto, spec: GraphSpec, label_by_id: np.ndarray) -> bytes:
    """Return the converted `model`. `label_by_id` has each class id's label, or -1 to discard it."""
    if model.producer_name == PRODUCER_NAME:
        raise UnsupportedGraphError("it is the result of an import. Import the original file.")
    if spec.labels and (class_count := infer_class_count(model.graph, spec.labels)):
        validate_class_count(spec, class_count)
    model = _upgrade_model(model)
    tensor_names = {value.name: _RENAMED_TENSORS.get(value.name, value.name) for value in model.graph.output}
    _rename_tensors(model.graph)
    builder = GraphBuilder(model)
    size_input = spec.size_input and _RENAMED_TENSORS.get(spec.size_input, spec.size_input)
    size_wh = add_preprocessing(builder, spec, ImageInput.from_graph(model.graph, size_input))

    # Declared shapes can be dynamic or absent, so the outputs of a trial run show the layout.
    with report_runtime_errors():
        outputs = _run_trial(model, spec)
    del model.graph.output[:]
    samples = dict(zip(tensor_names, outputs, strict=True))
    columns = add_output_columns(builder, spec, tensor_names, samples, size_wh)
    if not (head := _find_sparse_head(model, spec, columns, size_wh)):
        add_postprocessing(builder, spec, columns, label_by_id)
        return model.SerializeToString()
    scores, add_boxes = (
        head.add_scores(builder, columns.class_count),
        partial(head.add_boxes, size_wh=size_wh),
    )
    add_postprocessing(builder, spec, replace(columns, scores=scores, add_boxes=add_boxes), label_by_id)
    return onnx_ir.to_proto(RemoveUnusedNodesPass()(onnx_ir.from_proto(model)).model).SerializeToString()


def create_test_input(spec: GraphSpec) -> np.ndarray:
    """Return one model input (1, H, W, 3) of random colour blocks."""
    blocks = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
    return spec.build_transform().resize_image(blocks, spec.size_wh)[None]


def count_parameters(model: onnx.ModelProto) -> Counter[str]:
    """Return the number of weights of each precision."""
    counts = Counter[str]()
    for tensor in iter_messages(model, TensorProto):
        counts[_PRECISIONS.get(tensor.data_type, "float32")] += math.prod(tensor.dims)
    return counts


@contextmanager
def report_runtime_errors() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # ONNX Runtime's exceptions have no other common base
        raise UnsupportedGraphError(
            f"ONNX Runtime cannot run it: {str(error).strip()[:500]} Check --size, or export it again."
        ) from error


def _find_sparse_head(
    model: onnx.ModelProto, spec: GraphSpec, columns: OutputColumns, size_wh: str
) -> SparseHead | None:
    """Return the head of `model` if it gives the same scores and boxes as `columns`, at every cell."""
    if not (spec.nms_iou and (head := SparseHead.from_graph(model.graph))):
        return None
    builder = GraphBuilder(trial := deepcopy(model), "trial")
    cells = builder.Range(0, builder.Gather(builder.Shape(columns.scores), 1), 1)
    try:
        tensors = (
            *(columns.scores, head.add_scores(builder, columns.class_count)),
            *(columns.add_boxes(builder, cells), head.add_boxes(builder, cells, size_wh)),
        )
        for index, tensor in enumerate(tensors):
            builder.add_output(tensor, f"trial/output{index}", TensorProto.FLOAT)
        scores, sparse_scores, boxes, sparse_boxes = _run_trial(trial, spec)
        is_equal = np.allclose(scores, sparse_scores) and np.allclose(
            boxes, sparse_boxes, atol=_MAX_BOX_ERROR
        )
    except Exception:  # a customized head can have layers of other shapes
        return None
    return head if is_equal else None


def _upgrade_model(model: onnx.ModelProto) -> onnx.ModelProto:
    if get_opset(model) < MIN_OPSET:
        try:
            model = onnx.version_converter.convert_version(
                onnx.inliner.inline_local_functions(model), MIN_OPSET
            )
        except Exception as error:  # the type depends on the operator
            raise UnsupportedGraphError(
                f"its opset {get_opset(model)} cannot be upgraded. Export it with opset {MIN_OPSET} or later."
            ) from error
    model.ir_version, model.producer_name = max(model.ir_version, _MIN_IR_VERSION), PRODUCER_NAME
    # Symbolic shapes would hide the fixed ones, and the tool must not mistake the result for its own export.
    del model.graph.value_info[:], model.metadata_props[:]
    return model


def _rename_tensors(graph: onnx.GraphProto) -> None:
    """Free the names of the new inputs and outputs."""
    for node in iter_messages(graph, onnx.NodeProto):
        for names in (node.input, node.output):
            names[:] = [_RENAMED_TENSORS.get(name, name) for name in names]
    values: list[onnx.ValueInfoProto | TensorProto] = [*iter_messages(graph, onnx.ValueInfoProto)]
    for value in (*values, *iter_messages(graph, TensorProto)):
        value.name = _RENAMED_TENSORS.get(value.name, value.name)


def _run_trial(model: onnx.ModelProto, spec: GraphSpec) -> list[Any]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, _LOG_SEVERITY_FATAL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return list(session.run(None, {"images": create_test_input(spec)}))
