"""A YOLO head that computes boxes only at confident cells gives the same detections as the whole head."""

import numpy as np
import onnx
import pytest
from support.onnx_graphs import HEIGHT, ULTRALYTICS_METADATA, WIDTH, build_constant_graph, save_graph

import boxscore
from boxscore.models.imported.builder import GraphBuilder

STRIDES = (4, 8)
NOISE = np.random.default_rng(0).integers(256, size=(HEIGHT, WIDTH, 3), dtype=np.uint8)


def build_yolo_graph(module, bin_count, box_scale=1.0):
    """Return a two-level detector with random weights, whose names start with `module`."""
    model = build_constant_graph({}, metadata=ULTRALYTICS_METADATA)
    builder, rng, levels = GraphBuilder(model, "yolo"), np.random.default_rng(0), []

    def add_convolution(features, name, shape, bias=0.0):
        weight = builder.add_constant(rng.normal(0, 0.5, shape), f"{module}.{name}.weight")
        return builder.Conv(features, weight, rng.normal(bias, 0.1, shape[0]), pads=[shape[2] // 2] * 4)

    for level, stride in enumerate(STRIDES):
        hidden = features = builder.MaxPool("images", kernel_shape=[1, 1], strides=[stride] * 2)
        for index in range(2):
            hidden = add_convolution(hidden, f"cv2.{level}.{index}.conv", (3, 3, 3, 3))
            hidden = builder.Mul(hidden, builder.Sigmoid(hidden))
        distances = add_convolution(hidden, f"cv2.{level}.2", (4 * bin_count, 3, 1, 1), bias=1)
        if bin_count > 1:
            bins = builder.Softmax(builder.Reshape(distances, [4, bin_count, -1]), axis=1)
            distances = builder.MatMul(np.arange(float(bin_count)), bins)
        to_cxcywh = [[-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5], [1, 0, 1, 0], [0, 1, 0, 1]]
        y, x = np.indices((HEIGHT // stride, WIDTH // stride)).reshape(2, -1) + 0.5
        boxes = builder.Add(
            builder.MatMul(to_cxcywh, builder.Reshape(distances, [4, -1])), [x, y, 0 * x, 0 * y]
        )
        logits = add_convolution(builder.Mul(features, 8.0), f"cv3.{level}.2", (2, 3, 1, 1), bias=-6)
        scores = builder.Sigmoid(builder.Reshape(logits, [2, -1]))
        levels.append(builder.Concat(builder.Mul(boxes, stride * box_scale), scores, axis=0))
    builder.add_output(
        builder.Unsqueeze(builder.Concat(*levels, axis=1), [0]), "output0", onnx.TensorProto.FLOAT
    )
    return model


@pytest.mark.parametrize(
    ("bin_count", "box_scale", "is_sparse"), [(1, 1, True), (4, 1, True), (4, 1.01, False)]
)
def test_the_sparse_head_is_used_only_if_it_gives_the_same_boxes(tmp_path, bin_count, box_scale, is_sparse):
    def import_graph(module):
        file = save_graph(build_yolo_graph(module, bin_count, float(box_scale)), tmp_path / f"{module}.onnx")
        run = boxscore.import_model(file, out=tmp_path / module, name="yolo", threshold=0.01).out
        operators = {node.op_type for node in onnx.load(f"{run}/models/yolo/model.onnx").graph.node}
        return boxscore.load(run), operators

    (model, operators), (reference, reference_operators) = import_graph("model.22"), import_graph("renamed")
    assert ("Unique" in operators) == is_sparse and "Unique" not in reference_operators
    expected = reference.predict(NOISE)
    assert len(expected) > 5
    assert [*map(tuple, model.predict(NOISE))] == [pytest.approx(tuple(item), abs=1e-3) for item in expected]
    assert model.predict(NOISE * 0) == []
