"""Datasets with an empty manifest, box list or problems table, for which Arrow cannot infer types."""

import pytest
from support.blocks import build_voc_xml, encode_test_image, generate_box, write_run

import boxscore
from boxscore.artifacts.tables import read_table
from boxscore.datasets import build_manifest, discover_source
from boxscore.datasets.summary import append_class_problems
from boxscore.settings.data import DataSettings
from boxscore.storage import Directory

DATASETS = {
    "no readable image": ({"a.png": b"corrupt", "a.xml": build_voc_xml(generate_box(0))}, 0),
    "no readable label file": ({"a.png": encode_test_image(), "a.xml": b"<"}, 1),
    "no box": ({"a.png": encode_test_image(), "a.xml": b"<annotation/>"}, 1),
    "no table row": ({"a.png": encode_test_image(), "a.csv": b"filename,class,xmin,ymin,xmax,ymax\n"}, 1),
    "no COCO image": (
        {"a.png": encode_test_image(), "a.json": b'{"images":[],"annotations":[],"categories":[]}'},
        1,
    ),
}


@pytest.mark.parametrize(("files", "row_count"), DATASETS.values(), ids=DATASETS)
def test_an_empty_dataset_is_inspected_rebuilt_and_scored(tmp_path, files, row_count):
    data = Directory(tmp_path / "data")
    for key, content in files.items():
        data.write(key, content)
    first = boxscore.inspect(data.url, out=tmp_path / "inspected")
    assert f"{row_count} images" in str(first)
    settings = DataSettings(data=data.url)
    manifest, problems = build_manifest(
        discover_source(settings), settings, previous=first.manifest, previous_problems=first.problems
    )
    assert (manifest, append_class_problems(manifest, problems)) == (first.manifest, first.problems)
    run, output_directory = write_run(tmp_path / "run"), Directory(tmp_path / "scores")
    assert [
        boxscore.score(data.url, run=run.url, out=output_directory.url, max_error_rate=1).new
        for _ in range(2)
    ] == [
        1,
        0,
    ]
    assert read_table(output_directory, "predictions")["status"].to_pylist().count("ok") == row_count
