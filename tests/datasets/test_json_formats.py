"""The JSON formats, and the dialects of COCO and Label Studio that tools export."""

import csv
import io
import json
import math

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask
from support.formats import SIZE, ParsedDataset, build_coco_json, encode_seeded_image, write_files

from boxscore.datasets.annotations.segmentation import compute_segmentation_box
from boxscore.errors import InputError

CAT = ("cat", 10, 20, 50, 60)
POLYGON = [10, 20, 50, 20, 30, 60]


def read_dataset(directory, labels, images=("a.jpg",), **options):
    return ParsedDataset(write_files(directory, dict.fromkeys(images) | labels), **options)


def format_json_lines(*records):
    return "".join(f"{json.dumps(record)}\r\n" for record in records)


def format_csv(*rows, delimiter=","):
    cells = [[json.dumps(cell) if isinstance(cell, dict | list) else cell for cell in row] for row in rows]
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(cells)
    return text.getvalue()


def build_coco(*overrides):
    """Return a COCO file for a.jpg with one cat for each of `overrides`, which update its annotation."""
    labels = build_coco_json({"a.jpg": (SIZE, [CAT] * len(overrides))}, {"cat": 1})
    for annotation, fields in zip(labels["annotations"], overrides, strict=True):
        annotation |= fields
    return labels


@pytest.mark.parametrize(
    "fields",
    [
        {"bbox": None, "segmentation": [POLYGON]},
        {"bbox": [], "segmentation": [[10, 20, 12, 20, 12, 22], [48, 58, 50, 58, 50, 60]]},
        {"bbox": [0, 0, 0, 0], "segmentation": POLYGON},
        {"bbox": [0.1, 0.25, 0.4, 0.5], "area": 0.2},
        {"iscrowd": 0.0, "ignore": "false"},
        {"iscrowd": "0", "score": 1.0, "attributes": ["striped"]},
        {"iscrowd": 1, "attributes": {"occluded": False, "rotation": 45}},
    ],
)
def test_coco_dialects_give_the_same_object(tmp_path, fields):
    dataset = read_dataset(tmp_path, {"labels.json": build_coco(fields)})
    assert (dataset.boxes, dataset.problem_kinds) == ({"a.jpg": [CAT]}, [])
    [box] = dataset.rows["a.jpg"]["objects"]
    assert (box["ignore"], box["area"]) == (False, pytest.approx(1600))


def test_mask_boxes_equal_those_of_pycocotools():
    generator = np.random.default_rng(0)
    for density in [0.002, 0.01, 0.5] * 20:
        mask = generator.random((37, 53)) < density
        mask[tuple(generator.integers(37, size=2))] = True
        encoded = coco_mask.encode(np.asfortranarray(mask, np.uint8))
        x, y, width, height = coco_mask.toBbox(encoded)
        segmentation = encoded | {"counts": encoded["counts"].decode()}
        assert compute_segmentation_box(segmentation) == [x, y, x + width, y + height]
    assert compute_segmentation_box({"size": [4, 3], "counts": [5, 2, 5]}) == [1, 1, 2, 3]
    assert math.isnan(compute_segmentation_box({"size": [4, 3], "counts": [12]})[0])


def test_cvat_rectangles_rotate_about_their_centre(tmp_path):
    labels = build_coco({"bbox": [20, 30, 60, 20], "attributes": {"occluded": False, "rotation": 90.0}})
    assert read_dataset(tmp_path, {"labels.json": labels}).boxes == {"a.jpg": [("cat", 40, 10, 60, 70)]}


def test_a_dataset_of_only_crowds_requires_iscrowd(tmp_path):
    with pytest.raises(InputError, match="--iscrowd object"):
        read_dataset(tmp_path, {"labels.json": build_coco({"iscrowd": 1})})
    for value, is_crowd in [("object", False), ("crowd", True)]:
        assert ParsedDataset(tmp_path, iscrowd=value).rows["a.jpg"]["objects"][0]["crowd"] == is_crowd


def test_coco_units_are_inferred_from_all_boxes(tmp_path):
    fractions, pixels = {"bbox": [0.1, 0.25, 0.4, 0.5]}, [{"bbox": [x, 20, 40, 40]} for x in range(4)]
    dataset = read_dataset(tmp_path, {"labels.json": build_coco(fractions, *pixels)})
    assert (len(dataset.boxes["a.jpg"]), dataset.problem_kinds) == (4, ["unreadable_box", "unreadable_row"])
    with pytest.raises(InputError, match="--box-units"):
        read_dataset(tmp_path, {"labels.json": build_coco(fractions, pixels[0])})
    assert ParsedDataset(tmp_path, box_units="fractions").boxes == {"a.jpg": [CAT]}


@pytest.mark.parametrize("area", [8000, 0.2])
def test_a_coco_area_that_does_not_fit_the_box_is_replaced(tmp_path, area):
    dataset = read_dataset(tmp_path, {"labels.json": build_coco({"area": area})})
    assert (dataset.rows["a.jpg"]["objects"][0]["area"], dataset.problem_kinds) == (1600, ["area_mismatch"])


def test_label_studio_coco_boxes_refer_to_the_displayed_image(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    labels = build_coco({}) | {"info": {"contributor": "Label Studio"}}
    dataset = read_dataset(tmp_path, {"result.json": labels, "a.jpg": encode_seeded_image(0, exif=exif)})
    assert dataset.boxes == {"a.jpg": [CAT]}


def test_lvis_images_are_paired_by_their_url(tmp_path):
    labels = build_coco({})
    labels["images"] = [{"id": 0, "coco_url": "http://x.invalid/b/a.jpg", "not_exhaustive_category_ids": []}]
    dataset = read_dataset(tmp_path, {"lvis.json": labels}, images=["b/a.jpg", "c/a.jpg"])
    assert (dataset.boxes, dataset.problem_kinds) == ({"b/a.jpg": [CAT], "c/a.jpg": None}, ["partial_labels"])


def test_camera_trap_images_of_the_class_empty_are_background(tmp_path):
    images = {"a.jpg": (SIZE, [CAT]), "b.jpg": (SIZE, []), "c.jpg": (SIZE, [])}
    labels = build_coco_json(images, {"empty": 0, "cat": 1})
    labels["annotations"] += [{"image_id": 1, "category_id": 0}, {"image_id": 2, "category_id": 1}]
    assert [*read_dataset(tmp_path, {"traps.json": labels}, images).boxes.values()] == [[CAT], [], None]


REGION = {"x": 10, "y": 25, "width": 40, "height": 50, "rectanglelabels": ["cat"]}
ORIGINAL = {"original_width": 100, "original_height": 80}
RESULT = [ORIGINAL | {"value": REGION}]
THREE_IMAGES = ["a.jpg", "b.jpg", "c.jpg"]
FLAT_TASKS = [
    {"annotation_id": 1, "image": "/data/upload/1/a.jpg", "label": [REGION | ORIGINAL]},
    {"annotation_id": 2, "image": "/data/upload/1/b.jpg", "label": None},
    {"annotation_id": None, "image": "/data/upload/1/c.jpg", "label": None},
]


def build_stored_annotations(suffix):
    annotations = [
        {"result": [], "updated_at": "2026-01", "task": {"data": {"image": "s3://x/a.jpg"}}},
        {"result": RESULT, "updated_at": "2026-02", "task": {"data": {"image": "s3://x/a.jpg"}}},
        {"result": [], "task": {"data": {"image": "s3://x/b.jpg"}}},
        {"result": [], "was_cancelled": True, "task": {"data": {"image": "s3://x/c.jpg"}}},
    ]
    return {f"target/{index}{suffix}": annotation for index, annotation in enumerate(annotations)}


def build_sagemaker_line(image, boxes, job="pets", **metadata):
    metadata = {"class-map": {"3": "cat"}, "human-annotated": "yes", "creation-date": "2026-02"} | metadata
    annotations = [
        {"class_id": 3, "left": x, "top": y, "width": right - x, "height": bottom - y}
        for _, x, y, right, bottom in boxes
    ]
    return {
        "source-ref": f"s3://bucket/{image}",
        job: {"annotations": annotations, "image_size": [{"width": 100, "height": 80, "depth": 3}]},
        f"{job}-metadata": metadata | {"objects": [{"confidence": 0.09} for _ in boxes]},
    }


def build_createml_entry(image, count=1, **fields):
    box = {"label": "cat", "coordinates": {"x": 30, "y": 40, "width": 40, "height": 40}} | fields
    return {"image": image, "verified": False, "annotations": [box] * count}


def build_labelme(*shapes):
    defaults = {"label": "cat", "points": [[50, 20], [10, 60]], "shape_type": "rectangle", "group_id": None}
    return {"shapes": [defaults | shape for shape in shapes], "imageWidth": 100, "imageHeight": 80}


VIA_RECTANGLE = {"name": "rect", "x": 10, "y": 20, "width": 40, "height": 40}


def build_via(shape=VIA_RECTANGLE, **attributes):
    regions = [{"shape_attributes": shape, "region_attributes": attributes or {"species": "cat"}}]
    return {
        "a.jpg7": {"filename": "a.jpg", "regions": regions},
        "b.jpg7": {"filename": "b.jpg", "regions": {}},
    }


def build_ultralytics(annotations):
    return format_json_lines(
        {"type": "dataset", "class_names": {"0": "dog", "1": "cat"}},
        {"type": "image", "file": "a.jpg", "split": "train", "annotations": annotations},
        {"type": "image", "file": "b.jpg", "split": "val"},
    )


VIA_ROWS = [
    ("#filename", "region_count", "region_shape_attributes", "region_attributes"),
    ("a.jpg", 1, VIA_RECTANGLE, {"species": "cat"}),
    ("b.jpg", 0, {}, {}),
]
EXPORTS = {
    "label_studio-min": {"min.json": FLAT_TASKS},
    "label_studio-csv": {"export.csv": format_csv(FLAT_TASKS[0], *(task.values() for task in FLAT_TASKS))},
    "sagemaker": {
        "output.manifest": format_json_lines(
            build_sagemaker_line("a.jpg", [CAT]),
            build_sagemaker_line("b.jpg", []),
            {"source-ref": "s3://bucket/c.jpg", "pets-metadata": {"failure-reason": "expired"}},
        )
    },
    "createml": {"all.json": [build_createml_entry("a.jpg"), build_createml_entry("b.jpg", 0)]},
    "createml-labelimg": {
        "a.json": [build_createml_entry("a.jpg")],
        "b.json": [build_createml_entry("b.jpg", 0)],
    },
    "labelme": {"a.json": build_labelme({}), "b.json": build_labelme()},
    "via": {"via.json": build_via()},
    "via-project": {"via.json": {"_via_settings": {}, "_via_img_metadata": build_via(kind={"cat": True})}},
    "via-csv": {"via.csv": format_csv(*VIA_ROWS)},
    "via-semicolons": {"via.csv": "\ufeff" + format_csv(*VIA_ROWS, delimiter=";")},
    "ultralytics": {"x.ndjson": build_ultralytics({"boxes": [[1, 0.3, 0.5, 0.4, 0.5]]})},
    "ultralytics-pose": {"x.ndjson": build_ultralytics({"pose": [[1, 0.3, 0.5, 0.4, 0.5, 0.9, 0.9]]})},
    "ultralytics-obb": {
        "x.ndjson": build_ultralytics({"obb": [[1, 0.3, 0.25, 0.5, 0.5, 0.3, 0.75, 0.1, 0.5]]})
    },
}


@pytest.mark.parametrize("name", EXPORTS)
def test_exports_distinguish_objects_background_and_unlabelled_images(tmp_path, name):
    dataset = read_dataset(tmp_path, EXPORTS[name], THREE_IMAGES)
    assert dataset.source.format == name.partition("-")[0]
    assert ([*dataset.boxes.values()], dataset.problem_kinds) == ([[CAT], [], None], [])


@pytest.mark.parametrize("suffix", ["", ".json"])
def test_label_studio_target_storage_uses_the_latest_annotation(tmp_path, suffix):
    dataset = read_dataset(tmp_path, build_stored_annotations(suffix), THREE_IMAGES)
    assert ([*dataset.boxes.values()], dataset.problem_kinds) == ([[CAT], [], None], ["repeated_labels"])


def test_sagemaker_uses_the_latest_job_and_only_human_labels(tmp_path):
    first_job = build_sagemaker_line("a.jpg", [], job="first", **{"creation-date": "2026-01"})
    automatic = build_sagemaker_line("b.jpg", [CAT], **{"human-annotated": "no"})
    manifest = format_json_lines(build_sagemaker_line("a.jpg", [CAT]) | first_job, automatic)
    dataset = read_dataset(tmp_path, {"output.manifest": manifest}, ["a.jpg", "b.jpg"])
    assert ([*dataset.boxes.values()], dataset.problem_kinds) == (
        [[CAT], None],
        ["predictions", "repeated_labels"],
    )


PREDICTIONS = {
    "coco": build_coco({"score": 0.8}),
    "label_studio": [{"data": {"image": "a.jpg"}, "predictions": [{"result": RESULT, "score": 0.8}]}],
    "createml": [build_createml_entry("a.jpg", confidence=0.8)],
    "labelme": build_labelme({"score": 0.8}),
    "sagemaker": format_json_lines(build_sagemaker_line("a.jpg", [CAT], **{"human-annotated": "no"})),
}


@pytest.mark.parametrize("name", PREDICTIONS)
def test_predictions_are_labels_only_if_named(tmp_path, name):
    dataset = read_dataset(tmp_path, {"a.json": PREDICTIONS[name]})
    assert (dataset.boxes, dataset.problem_kinds) == ({"a.jpg": None}, ["predictions"])
    assert ParsedDataset(tmp_path, annotations=tmp_path / "a.json").boxes == {"a.jpg": [CAT]}


ELLIPSE = {"x": 30, "y": 50, "radiusX": 20, "radiusY": 25, "rotation": 90, "ellipselabels": ["cat"]}
PART = {"shape_type": "polygon", "group_id": 0}
SHAPES = {
    "label_studio-ellipse": [{"annotation_id": 1, "image": "a.jpg", "label": [ELLIPSE | ORIGINAL]}],
    "labelme-circle": build_labelme({"shape_type": "circle", "points": [[30, 40], [42, 56]]}),
    "labelme-mask": build_labelme({"shape_type": "mask", "points": [[10, 20], [49, 59]]}),
    "labelme-rotation": build_labelme(
        {"shape_type": "rotation", "points": [[30, 20], [50, 40], [30, 60], [10, 40]]}
    ),
    "labelme-group": build_labelme(
        PART | {"points": [[10, 20], [12, 20], [12, 22]]},
        PART | {"points": [[50, 60], [48, 60], [48, 58]]},
        PART | {"shape_type": "point", "label": "nose", "points": [[1, 1]]},
    ),
    "via-circle": build_via({"name": "circle", "cx": 30, "cy": 40, "r": 20}),
    "via-ellipse": build_via(
        {"name": "ellipse", "cx": 30, "cy": 40, "rx": math.sqrt(700), "ry": 10, "theta": math.pi / 4}
    ),
    "via-polygon": build_via(
        {"name": "polygon", "all_points_x": POLYGON[::2], "all_points_y": POLYGON[1::2]}
    ),
}


@pytest.mark.parametrize("name", SHAPES)
def test_shapes_give_their_enclosing_box(tmp_path, name):
    assert read_dataset(tmp_path, {"a.json": SHAPES[name]}).boxes["a.jpg"] == [CAT]


def test_several_via_attributes_require_class_column(tmp_path):
    with pytest.raises(InputError, match=r"\['colour', 'species'\].*--class-column"):
        read_dataset(tmp_path, {"via.json": build_via(species="cat", colour="black")})
    assert ParsedDataset(tmp_path, class_column="species").boxes == {"a.jpg": [CAT]}
    assert ParsedDataset(tmp_path, class_column="none").boxes == {"a.jpg": [("object", *CAT[1:])]}


def test_a_damaged_json_cell_is_not_background(tmp_path):
    rows = format_csv(["annotation_id", "image", "label"], [1, "a.jpg", f"x{json.dumps([REGION])}"])
    with pytest.raises(InputError, match="structure of Label Studio tasks"):
        read_dataset(tmp_path, {"export.csv": rows})


def test_a_truncated_labelme_file_affects_only_its_image(tmp_path):
    labels = {"a.json": json.dumps(build_labelme({}))[:-9], "b.json": build_labelme({})}
    dataset = read_dataset(tmp_path, labels, ["a.jpg", "b.jpg"])
    assert ([*dataset.boxes.values()], dataset.problem_kinds) == ([None, [CAT]], ["unreadable_labels"])


@pytest.mark.parametrize(
    "name", ["label_studio-csv", "sagemaker", "createml", "via", "via-csv", "ultralytics"]
)
def test_a_truncated_export_raises_with_its_name(tmp_path, name):
    [(key, content)] = EXPORTS[name].items()
    text = content if isinstance(content, str) else json.dumps(content)
    with pytest.raises(InputError, match=key):
        read_dataset(tmp_path, {key: text[:-12]})
