"""Inputs whose labels or splits must not be misread silently."""

import pytest
from support.formats import ParsedDataset, build_voc_xml, write_files

import boxscore
from boxscore.datasets import build_manifest, discover_source
from boxscore.settings.data import DataSettings

SINGLE_BOX_EXPORTS = """
    coco-fractions coco-image-area coco-iscrowd-float coco-polygons-only createml csv-bbox-column
    csv-roi-columns csv-zeros-stripped dota-as-yolo fiftyone-predictions-directory hub-parquet
    imagefolder-jsonl kitti labelme ls-csv ls-target-storage ls-yolo-prefix lvis-coco-url mot-ground-truth
    pose-no-yaml ultralytics-ndjson vertex-csv-vertices via-csv yolo-double-suffix
"""
CAT = ("cat", 10, 20, 50, 60)


def test_a_query_result_without_scores_is_not_ground_truth(tmp_path):
    table = "model,image,label,xmin,ymin,xmax,ymax\nm,a.jpg,cat,10,20,50,60"
    dataset = ParsedDataset(write_files(tmp_path, {"a.jpg": None, "query.csv": table}))
    assert (dataset.boxes, dataset.problem_kinds) == ({"a.jpg": None}, ["predictions"])
    assert ParsedDataset(tmp_path, annotations="query.csv").boxes == {"a.jpg": [CAT]}
    assert ParsedDataset(tmp_path, class_column="model").boxes == {"a.jpg": [("m", *CAT[1:])]}


def test_voc_with_confidence_scores_is_read_only_if_named(tmp_path):
    xml = build_voc_xml(CAT).replace("</name>", "</name><confidence>0.7</confidence>")
    dataset = ParsedDataset(write_files(tmp_path / "data", {"a.jpg": None, "xml/a.xml": xml}))
    assert (dataset.boxes, dataset.problem_kinds) == ({"a.jpg": None}, ["unreadable_labels"])
    settings = DataSettings(data=tmp_path / "data", annotations=str(tmp_path / "data/xml"))
    source = discover_source(settings)
    manifest, _ = build_manifest(
        source, settings, previous=dataset.manifest, previous_problems=dataset.problems
    )
    assert [box["label"] for box in manifest["objects"][0].as_py()] == ["cat"]


def test_a_rotation_column_is_reported(tmp_path):
    table = "filename,class,cx,cy,w,h,angle\na.jpg,cat,30,40,40,40,{}"
    for angle, kinds in (("0.0", []), ("30", ["unused_rotation"])):
        write_files(tmp_path, {"a.jpg": None, "labels.csv": table.format(angle)})
        assert ParsedDataset(tmp_path).problem_kinds == kinds


@pytest.mark.parametrize("config", [{}, {"data.yaml": "names: [cat]\ntrain: images/train\nval: images/val"}])
def test_split_directories_that_link_to_one_directory_keep_their_splits(tmp_path, config):
    expected = dict(zip("abcdef", ["train"] * 4 + ["val"] * 2, strict=True))
    write_files(tmp_path / "all", dict.fromkeys(f"{stem}.jpg" for stem in expected))
    labels = {f"labels/{split}/{stem}.txt": "0 0.5 0.5 0.2 0.2" for stem, split in expected.items()}
    (write_files(tmp_path / "data", labels | config) / "images").mkdir()
    for split in ("train", "val"):
        (tmp_path / "data/images" / split).symlink_to(tmp_path / "all")
    entries = discover_source(DataSettings(data=tmp_path / "data")).entries
    assert entries["split"].to_pylist() == [*expected.values()]


def test_the_summary_shows_the_whole_columns_example(tmp_path):
    table = "patientId,x,y,width,height,Target\na,10,20,40,40,1"
    summary = repr(boxscore.inspect(write_files(tmp_path, {"a.jpg": None, "train_labels.csv": table})))
    assert (
        "(patientId, x, y, width, height, Target) as in --columns image=patientId,box=x:y:width:height"
        in summary
    )
    assert "…" not in summary


@pytest.mark.integration
@pytest.mark.parametrize(
    "name",
    SINGLE_BOX_EXPORTS.split(),
)
def test_exports_of_one_box_need_no_flag(real_data, name):
    boxes = ParsedDataset(real_data / "faults" / name / "data").boxes
    assert [[box[1:] for box in objects] for objects in boxes.values()] == [[(40, 30, 80, 70)]] * len(boxes)
