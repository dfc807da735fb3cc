"""Compute a YOLO head's boxes only at the cells whose score is high enough to be stored.

The box branch and its decoding take about a quarter of a nano model's time, for 8,400 cells of which a few
hundred are used. Evaluating its convolutions on those cells alone gives the same boxes.
"""

import re
from dataclasses import dataclass
from itertools import count, takewhile
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from boxscore.models.imported.builder import GraphBuilder
from boxscore.models.imported.columns import convert_to_corners

_PREDICTION_WEIGHT = re.compile(r"model\.\d+\.cv(?P<branch>[23])\.(?P<level>\d)\.2\.weight")
_BOX_BRANCH, _CLASS_BRANCH = "2", "3"
_BOX_LAYER_COUNT = 3
_TO_CXCYWH = [[0.5, 0, -1, 0], [0, 0.5, 0, -1], [0.5, 0, 1, 0], [0, 0.5, 0, 1]]
_OFFSETS_YX = np.indices((3, 3)).reshape(2, 1, 9) - 1


class _Convolution(NamedTuple):
    weight: np.ndarray  # (filters, channels, size, size)
    bias: np.ndarray


class _Level(NamedTuple):
    """One feature map of the head. Each of `box_layers` except the last is followed by SiLU."""

    features: str
    box_layers: list[_Convolution]
    class_logits: str


@dataclass(frozen=True)
class SparseHead:
    levels: list[_Level]

    @classmethod
    def from_graph(cls, graph: onnx.GraphProto) -> "SparseHead | None":
        """Return the head of an Ultralytics export, or None. The caller must verify it against `graph`."""
        producers = {name: node for node in graph.node for name in node.output}
        weights = {
            tensor.name: tensor for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT
        }
        for node in graph.node:  # torch stores equal weights once
            if node.op_type == "Identity" and node.input[0] in weights:
                weights[node.output[0]] = weights[node.input[0]]
        last_nodes = {
            match.group("branch", "level"): node
            for node in graph.node
            if node.op_type == "Conv" and (match := _PREDICTION_WEIGHT.fullmatch(node.input[1]))
        }
        levels = []
        try:
            for level in takewhile(lambda level: (_BOX_BRANCH, level) in last_nodes, map(str, count())):
                nodes = [last_nodes[_BOX_BRANCH, level]]
                while len(nodes) < _BOX_LAYER_COUNT:  # SiLU is `Mul(x, Sigmoid(x))`
                    nodes.insert(0, producers[producers[nodes[0].input[0]].input[0]])
                layers = [
                    _Convolution(*(numpy_helper.to_array(weights[node.input[index]]) for index in (1, 2)))
                    for node in nodes
                ]
                levels.append(_Level(nodes[0].input[0], layers, last_nodes[_CLASS_BRANCH, level].output[0]))
        except LookupError:
            return None
        return cls(levels) if levels else None

    def add_scores(self, builder: GraphBuilder, class_count: int) -> str:
        """Return the scores (classes, cells) of all levels."""
        logits = [builder.Reshape(level.class_logits, [class_count, -1]) for level in self.levels]
        return builder.Sigmoid(builder.Concat(*logits, axis=1))

    def add_boxes(self, builder: GraphBuilder, cells: str, size_wh: str) -> str:
        """Return the corners (M, 4) in input pixels, for the ascending indices `cells` (M,) of all levels."""
        boxes = []
        for level in self.levels:
            height, width = (builder.Gather(builder.Shape(level.features), axis) for axis in (2, 3))
            cell_count = builder.Mul(height, width)
            is_in_level = builder.And(builder.GreaterOrEqual(cells, 0), builder.Less(cells, cell_count))
            level_cells, cells = builder.Compress(cells, is_in_level, axis=0), builder.Sub(cells, cell_count)
            grid = _Grid(builder, height, width)
            distances = _decode_distances(
                builder, grid.add_convolutions(level.features, level.box_layers, level_cells), level
            )
            y, x = grid.split_indices(level_cells)
            centres = builder.Add(builder.Cast(builder.Concat(x, y, x, y, axis=1), to=TensorProto.FLOAT), 0.5)
            stride = builder.Div(builder.Gather(size_wh, 0), builder.Cast(width, to=TensorProto.FLOAT))
            boxes.append(builder.Mul(builder.Add(centres, builder.Mul(distances, [-1.0, -1, 1, 1])), stride))
        return convert_to_corners(
            builder, builder.MatMul(builder.Concat(*boxes, axis=0), _TO_CXCYWH), "cxcywh"
        )


def _decode_distances(builder: GraphBuilder, outputs: str, level: _Level) -> str:
    """Return the distances (M, 4) to the box's edges. With several bins, each is a distribution's mean."""
    if (bin_count := len(level.box_layers[-1].bias) // 4) == 1:
        return outputs
    probabilities = builder.Softmax(builder.Reshape(outputs, [-1, bin_count]), axis=1)
    means = builder.MatMul(probabilities, np.arange(bin_count, dtype=np.float32)[:, None])
    return builder.Reshape(means, [-1, 4])


@dataclass(frozen=True)
class _Grid:
    """The cells of a feature map, whose `height` and `width` are the names of scalars."""

    builder: GraphBuilder
    height: str
    width: str

    def split_indices(self, cells: str) -> tuple[str, str]:
        """Return the rows and the columns (M, 1) of `cells` (M,)."""
        cells = self.builder.Unsqueeze(cells, [1])
        return self.builder.Div(cells, self.width), self.builder.Mod(cells, self.width)

    def add_convolutions(
        self, features: str, layers: list[_Convolution], cells: str, *, is_hidden: bool = False
    ) -> str:
        """Return the output (M, filters) of `layers` at `cells` (M,), for `features` (1, channels, H, W)."""
        builder, (*earlier_layers, (weight, bias)) = self.builder, layers
        filter_count, channel_count, size, _ = weight.shape

        def compute_inputs(indices: str) -> str:
            if earlier_layers:
                return self.add_convolutions(features, earlier_layers, indices, is_hidden=True)
            return builder.Gather(builder.Transpose(builder.Reshape(features, [channel_count, -1])), indices)

        if size == 1:
            patches = compute_inputs(cells)
        else:
            # Neighbouring cells share inputs. Computing each once keeps the cost below that of a full layer.
            neighbours, is_inside = self._list_neighbours(cells)
            distinct, _, inverse = builder.Unique(neighbours, output_count=3)
            rows = builder.Concat(compute_inputs(distinct), np.zeros((1, channel_count), np.float32), axis=0)
            patches = builder.Gather(rows, builder.Where(is_inside, inverse, -1))
            patches = builder.Reshape(patches, [-1, size * size * channel_count])
        outputs = builder.Add(
            builder.MatMul(patches, weight.transpose(2, 3, 1, 0).reshape(-1, filter_count)), bias
        )
        return builder.Mul(outputs, builder.Sigmoid(outputs)) if is_hidden else outputs

    def _list_neighbours(self, cells: str) -> tuple[str, str]:
        """Return the 3×3 neighbours (9 M,) of `cells`, clipped to the grid, and which were inside it."""
        builder = self.builder
        y, x = map(builder.Add, self.split_indices(cells), _OFFSETS_YX)
        clipped_y = builder.Clip(y, 0, builder.Sub(self.height, 1))
        clipped_x = builder.Clip(x, 0, builder.Sub(self.width, 1))
        is_inside = builder.And(builder.Equal(y, clipped_y), builder.Equal(x, clipped_x))
        neighbours = builder.Add(builder.Mul(clipped_y, self.width), clipped_x)
        return builder.Reshape(neighbours, [-1]), builder.Reshape(is_inside, [-1])
