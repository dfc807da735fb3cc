"""Imported graphs: each tool's conventions, the flags for other graphs, refusals and external data."""

import json
import os

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support.onnx_graphs import (
    HEIGHT,
    RGB_INPUT,
    WIDTH,
    build_constant_graph,
    build_ultralytics_graph,
    save_graph,
)

import boxscore
from boxscore.errors import BoxscoreError, InputError
from boxscore.models.imported import loading
from boxscore.storage import Directory

SQUARE = np.zeros((320, 320, 3), np.uint8)
"""Letterboxed, it covers x from 16 to 48 at a tenth of its size."""
YOLO_ROWS = [
    [32, 16, 16, 8, 0.9, 0.6],  # only its best class counts
    [33, 16, 16, 8, 0.8, 0.0],  # a duplicate
    [33, 16, 16, 8, 0.0, 0.7],  # another class, so not a duplicate
    [20, 8, 4, 4, 0.1, 0.2],  # below the threshold
]
YOLO_DETECTIONS = [("cat", 0.9, 80, 120, 240, 200), ("dog", 0.7, 90, 120, 250, 200)]
CORNER_ROWS = [[25, 12, 41, 20, 0.7, 1], [24, 12, 40, 20, 0.9, 0], [0, 0, 0, 0, 0, 0]]
RF_DETR_INPUT = {"input": RGB_INPUT["images"]}
RF_DETR_OUTPUTS = {"dets": [[[0.5, 0.5, 0.5, 0.25]]], "labels": [[[0.5, 2.0, 1.0]]]}
FLAGS = {
    "classes": "cat,dog",
    "fit": "letterbox",
    "pixel_range": "0-1",
    "box_format": "xyxy",
    "box_units": "pixels",
}
COLUMNS = {"boxes": "out[0:4]", "scores": "out[4]", "labels": "out[5]"}
D_FINE_GRAPH = """
<ir_version: 8, opset_import: ["": 16]>
d_fine (float[N, 3, 32, 64] images, int64[N, 2] orig_target_sizes)
    => (int64[N, 1] labels, float[N, 1, 4] boxes, float[N, 1] scores)
<float[1, 1, 4] fractions = {0.25, 0.5, 0.75, 1}, int64[1, 1] index = {7}, int64 class_count = {3}>
{
    query = Div(index, class_count)
    first_index = Mul(query, class_count)
    labels = Sub(index, first_index)
    sizes = Concat<axis = 1>(orig_target_sizes, orig_target_sizes)
    scale = Cast<to = 1>(sizes)
    boxes = Mul(fractions, scale)
    scores = Constant<value = float[1, 1] {0.45}>()
}
"""


@pytest.fixture
def import_graph(tmp_path):
    def load_imported_model(model, **settings):
        file = save_graph(model, tmp_path / "detector.onnx")
        return boxscore.load(
            boxscore.import_model(file, out=tmp_path / "run", overwrite=True, **settings).out
        )

    return load_imported_model


def assert_detections(model, expected, image=SQUARE):
    assert [tuple(item) for item in model.predict(image)] == [
        pytest.approx(row, abs=1e-3) for row in expected
    ]


@pytest.mark.parametrize("opset", [9, 13, 17, 20])
def test_ultralytics_boxes_are_suppressed_and_unpadded(import_graph, opset):
    model = import_graph(build_ultralytics_graph(YOLO_ROWS + YOLO_ROWS[-1:], opset=opset))
    assert_detections(model, YOLO_DETECTIONS)
    assert (model.card.name, model.card.origin.licence) == ("detector", "AGPL-3.0")


@pytest.mark.parametrize("metadata", [{"end2end": True}, {"args": {"nms": True}}, {}])
def test_ultralytics_final_boxes_are_not_suppressed_again(import_graph, metadata):
    rows = [*CORNER_ROWS, [24, 12, 40, 20, 0.3, 0]]
    model = import_graph(build_ultralytics_graph(rows, transposed=False, **metadata))
    assert_detections(model, [*YOLO_DETECTIONS, ("cat", 0.3, 80, 120, 240, 200)])


def test_ultralytics_half_precision(import_graph):
    inputs = {"images": (np.float16, [1, 3, HEIGHT, WIDTH])}
    model = import_graph(build_ultralytics_graph(YOLO_ROWS, dtype=np.float16, inputs=inputs))
    assert_detections(model, YOLO_DETECTIONS)
    assert model.card.engine.precision == "float16"


def test_a_dynamic_ultralytics_graph_is_padded_only_to_its_stride(import_graph):
    inputs = {"images": (np.float32, ["batch", 3, "height", "width"])}
    model = import_graph(build_ultralytics_graph([[16, 16, 16, 8, 0.9, 0]], inputs=inputs))
    assert_detections(model, YOLO_DETECTIONS[:1])


def test_keep_classes_discards_the_others(import_graph):
    model = import_graph(build_ultralytics_graph(YOLO_ROWS), keep_classes="Dog")
    assert model.card.classes == ["dog"]
    assert_detections(model, YOLO_DETECTIONS[1:])


def test_rf_detr_reports_each_named_class_of_a_query(import_graph):
    metadata = {"rfdetr_inference": json.dumps({"task": "detect", "class_id_to_name": {0: "cat", 2: "dog"}})}
    model = import_graph(build_constant_graph(RF_DETR_OUTPUTS, RF_DETR_INPUT, metadata))
    assert_detections(model, [("dog", 0.7311, 80, 120, 240, 200), ("cat", 0.6225, 80, 120, 240, 200)])


def test_a_negative_size_gives_an_empty_box_as_in_rf_detr(import_graph):
    graph = build_constant_graph({"dets": [[[0.5, 0.5, -0.5, 0.25]]], "labels": [[[0.5]]]}, RF_DETR_INPUT)
    assert_detections(import_graph(graph, classes="cat"), [("cat", 0.6225, 160, 120, 160, 200)])


def test_rf_detr_without_metadata_needs_the_first_class_id(import_graph):
    graph = build_constant_graph(RF_DETR_OUTPUTS, RF_DETR_INPUT)
    with pytest.raises(InputError, match=r"an export of RF-DETR.* Add --classes\."):
        import_graph(graph)
    with pytest.raises(InputError, match=r"3 class ids, but 2 are listed\. Add --first-class-id"):
        import_graph(graph, classes="cat,dog")
    for first_class_id, expected in enumerate([["dog", "cat"], ["cat", "dog"]]):
        model = import_graph(graph, classes="cat,dog", first_class_id=first_class_id)
        assert [item.label for item in model.predict(SQUARE)] == expected


def test_d_fine_is_stretched_and_its_class_count_is_checked(import_graph, tmp_path):
    (tmp_path / "names.txt").write_bytes("\ufeff\r\ncat\r\ndog\r\n\r\n".encode())
    assert_detections(
        import_graph(D_FINE_GRAPH, classes=tmp_path / "names.txt"), [("cat", 0.45, 80, 160, 240, 320)]
    )
    with pytest.raises(InputError, match="3 class ids, but 4 are listed"):
        import_graph(D_FINE_GRAPH, classes="a,b,c,d")


@pytest.mark.parametrize(
    ("outputs", "flags"),
    [
        ({"out": [CORNER_ROWS]}, COLUMNS),
        ({"out": CORNER_ROWS}, COLUMNS),
        (
            {"b": [[24, 12, 16, 8], [25, 12, 16, 8]], "s": [0.9, 0.7], "l": np.int32([1, 2])},
            {"boxes": "b", "scores": "s", "labels": "l", "box_format": "xywh", "first_class_id": 1},
        ),
        (
            {
                "out:0": [
                    [[32, 16, 16, 8, 0.9, 1, 0], [33, 16, 16, 8, 0.875, 0, 0.8], [33, 16, 16, 8, 0.8, 1, 0]]
                ]
            },
            {"boxes": "out:0[:4]", "objectness": "out:0[4]", "scores": "out:0[5:]"}
            | {"box_format": "cxcywh", "nms_iou": 0.5},
        ),
        (
            {
                "b": [[row[:4] for row in CORNER_ROWS[:2]]],
                "s": [np.log([[0.1, 0.7, 0.2], [0.9, 0.05, 0.05]])],
            },
            {"boxes": "b", "scores": "s", "activation": "softmax", "first_class_id": 0},
        ),
    ],
)
def test_flags_describe_other_outputs(import_graph, outputs, flags):
    assert_detections(import_graph(build_constant_graph(outputs), **FLAGS | flags), YOLO_DETECTIONS)


@pytest.mark.parametrize(
    ("shape", "axes"), [("1, 3, 32, 64", "0, 2, 3"), ("N, 32, 64, 3", "0, 1, 2"), ("3, H, W", "1, 2")]
)
def test_flags_describe_the_normalization(import_graph, shape, axes):
    graph = f"""
        <ir_version: 8, opset_import: ["": 17]>
        means (float[{shape}] images) => (float[3, 4] boxes, float[3] scores, int64[3] labels) {{
            boxes = Constant<value = float[3, 4] {{0, 0, 9, 9, 0, 0, 9, 9, 0, 0, 9, 9}}>()
            scores = ReduceMean<axes = [{axes}], keepdims = 0>(images)
            labels = Constant<value = int64[3] {{0, 1, 2}}>()
        }}"""
    flags = {"boxes": "boxes", "scores": "scores", "labels": "labels", "classes": "b,g,r", "size": "64x32"}
    normalization = {
        "fit": "stretch",
        "channel_order": "bgr",
        "mean": "-0.1,-0.2,0",
        "std": 2,
        "threshold": 0.1,
    }
    model = import_graph(graph, **FLAGS | flags | normalization)
    scores = {item.label: item.score for item in model.predict(SQUARE + np.uint8([255, 102, 51]))}
    assert scores == pytest.approx({"r": 0.5, "g": 0.3, "b": 0.15}, abs=1e-4)


def test_a_graph_may_return_no_box(import_graph):
    outputs = {"b": np.zeros((0, 4), np.float32), "s": np.zeros(0, np.float32), "l": np.zeros(0, np.int64)}
    assert_detections(
        import_graph(build_constant_graph(outputs), **FLAGS, boxes="b", scores="s", labels="l"), []
    )


def test_a_crowded_image_gets_more_slots(import_graph):
    rows = [[x + 0.5, y + 0.5, 1, 1, 0.9, 0] for x in range(WIDTH) for y in range(HEIGHT)]
    rows = rows[:400] + [[*row[:4], 0.1, 0] for row in rows[400:]]
    assert len(import_graph(build_ultralytics_graph(rows)).predict(np.zeros((32, 64, 3), np.uint8))) == 400


def test_a_nan_score_is_an_error(import_graph):
    graph = """
        <ir_version: 8, opset_import: ["": 17]>
        nan (float[1, 3, 32, 64] images) => (float[1, 4] b, float[1, 2] s) <float[1, 2] ones = {1, 1}> {
            b = Constant<value = float[1, 4] {0, 0, 9, 9}>()
            mean = ReduceMean<keepdims = 0>(images)
            ratio = Div(mean, mean)
            s = Mul(ones, ratio)
        }"""
    model = import_graph(graph, **FLAGS | {"fit": "stretch"}, boxes="b", scores="s")
    with pytest.raises(BoxscoreError, match="NaN"):
        model.predict(SQUARE)


@pytest.mark.parametrize(
    ("graph", "flags", "message"),
    [
        *(
            (build_ultralytics_graph(YOLO_ROWS, task=task), {}, f"Ultralytics for '{task}'")
            for task in ("segment", "pose", "obb", "classify")
        ),
        (build_ultralytics_graph(YOLO_ROWS, head="RTDETRDecoder"), {}, "head 'RTDETRDecoder'"),
        (build_ultralytics_graph(YOLO_ROWS, description="Ultralytics rtdetr-l model"), {}, "RTDETRDecoder"),
        (build_ultralytics_graph(YOLO_ROWS, names="{0: 'a'} | {1: str(1)}"), {}, "'names' is invalid"),
        (build_ultralytics_graph(YOLO_ROWS, names={10**9: "a"}), {}, "metadata 'names.* is invalid"),
        (build_ultralytics_graph(YOLO_ROWS), {"classes": "a,b,c"}, "2 class ids, but 3 are listed"),
        (build_ultralytics_graph(YOLO_ROWS), {"size": 128}, "input size is fixed"),
        (build_ultralytics_graph(YOLO_ROWS, inputs={"images": ("f", [8, 3, 32, 64])}), {}, "fixed at 8"),
        (build_ultralytics_graph(YOLO_ROWS, inputs={"images": ("f", [1, 1, 32, 64])}), {}, "3-channel"),
        (build_constant_graph(RF_DETR_OUTPUTS | {"masks": [[1]]}, RF_DETR_INPUT), {}, "RF-DETR for 'masks'"),
        (build_constant_graph({"dets": [[[1] * 5]], "labels": [[0]]}, RF_DETR_INPUT), {}, "not a recognized"),
        *(
            (build_constant_graph({"out": [CORNER_ROWS]}), FLAGS | COLUMNS | flags, message)
            for flags, message in [
                ({"boxes": "other"}, "names none of its outputs"),
                ({"boxes": "out"}, "selects 6 columns for 3 boxes, instead of 4"),
                ({"scores": "out[3]"}, "no probabilities"),
                ({"labels": "out[4]"}, "not integers"),
                ({"classes": "cat"}, "class id 1, which has no name"),
                ({"classes": ","}, "no class with a name"),
                ({"box_units": "fractions"}, "contradicts --box-units=fractions"),
                ({"size_input": "size"}, "no input 'size'"),
            ]
        ),
        (
            build_constant_graph({"b": [[9] * 4] * 1001, "s": [[0, 1]] * 1001}),
            FLAGS | {"boxes": "b", "scores": "s"},
            "--nms-iou",
        ),
        (
            build_constant_graph({"out": [CORNER_ROWS]}, opset=99),
            FLAGS | COLUMNS,
            "ONNX Runtime cannot run it",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unfit_graph_is_refused_with_its_signature(import_graph, tmp_path, graph, flags, message):
    with pytest.raises(InputError, match=rf"(?s){message}.*\n  input '\w+': float \(.*\n  output '"):
        import_graph(graph, **flags)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 a torch checkpoint", b"\x08\x08"])
def test_another_kind_of_file_is_refused(tmp_path, content):
    (file := tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(InputError, match="not a complete ONNX model"):
        boxscore.import_model(file, out=tmp_path / "run")


def build_external_tensor(location, **entries):
    tensor = onnx.TensorProto(name="w", data_type=onnx.TensorProto.FLOAT, dims=[1], data_location="EXTERNAL")
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def build_graph_with_tensor(tensor, container="initializer"):
    model = build_ultralytics_graph(YOLO_ROWS)
    constant = helper.make_node("Constant", [], ["w"], value=tensor)
    branch = helper.make_graph([], "branch", [], [], [tensor])
    match container:
        case "initializer":
            model.graph.initializer.append(tensor)
        case "sparse":
            model.graph.sparse_initializer.add(values=tensor)
        case "attribute":
            model.graph.node.append(constant)
        case "subgraph":
            model.graph.node.append(helper.make_node("If", ["c"], ["w"], then_branch=branch))
        case "function":
            model.functions.add(name="f", node=[constant])
    return model


def test_external_data_is_copied_into_the_run(storage_url, tmp_path):
    model, source = build_ultralytics_graph(YOLO_ROWS), Directory(f"{storage_url}/export")
    [tensor] = model.graph.initializer
    source.write("weights/data", b"skip" + numpy_helper.to_array(tensor).tobytes())
    tensor.MergeFrom(build_external_tensor("weights/data", offset=4))
    tensor.name, tensor.dims[3:], tensor.raw_data = "output0_values", [], b""
    source.write("model.onnx", model.SerializeToString())
    boxscore.import_model(source.get_uri("model.onnx"), out=tmp_path / "run")
    source.remove_key("weights/data")
    assert_detections(boxscore.load(tmp_path / "run"), YOLO_DETECTIONS)


@pytest.mark.parametrize("container", ["initializer", "sparse", "attribute", "subgraph", "function"])
@pytest.mark.parametrize(
    "location", ["{root}/outside", "../outside", "a/../../outside", "link", "linked/outside"]
)
def test_external_data_outside_the_directory_is_refused(tmp_path, container, location):
    (tmp_path / "outside").write_bytes(b"1234")
    (directory := tmp_path / "export").mkdir()
    (directory / "link").symlink_to(tmp_path / "outside")
    (directory / "linked").symlink_to(tmp_path)
    model = build_graph_with_tensor(build_external_tensor(location.format(root=tmp_path)), container)
    with pytest.raises(InputError, match="outside its directory"):
        boxscore.import_model(save_graph(model, directory / "model.onnx"), out=tmp_path / "run")


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (build_external_tensor("missing"), "needs the external data file 'missing'"),
        (build_external_tensor("pipe"), "needs the external data file 'pipe'"),
        (build_external_tensor("data", offset=1000, length=1000), "not within the 1,500 bytes"),
        (build_external_tensor("data", offset="x"), "not within"),
        (build_external_tensor("data"), "exceeds the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_external_data_is_refused(import_graph, tmp_path, monkeypatch, tensor, message):
    monkeypatch.setattr(loading, "MAX_GRAPH_BYTES", 1600)
    (tmp_path / "data").write_bytes(bytes(1500))
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match=message):
        import_graph(build_graph_with_tensor(tensor))
