"""`export` as editable annotations."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image
from pycocotools.coco import COCO
from support.exports import build_row, store_model_rows
from support.finished_run import OBJECT_COLOUR, write_dataset, write_run
from support.scores import read_files

import boxscore
from boxscore.core.boxes import CORNERS
from boxscore.core.images import decode_image
from boxscore.errors import InputError
from boxscore.exporting.image_files import convert_image
from boxscore.storage import Directory

FORMATS = ["yolo", "coco", "label_studio"]
COLLIDING_NAMES = ["a/b.jpg", "a_b.jpg", "a/b.png", "images/A/B.jpg", f"{'é' * 100}/{'ü' * 100}.jpg"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Every second image has an EXIF rotation. `8.jpg` to `11.jpg` and the copies are unlabelled."""
    directory = tmp_path_factory.mktemp("annotations")
    write_dataset(directory / "data", count=12)
    for name in COLLIDING_NAMES:
        Directory(directory / "data").write(name, (directory / "data/8.jpg").read_bytes())
    return Path(write_run(directory / "data", directory / "run").url)


def read_back(location, format):
    """Return the `Inspection` of an export. Label Studio's predictions count as labels only if named."""
    return boxscore.inspect(
        location, annotations=f"{location}/tasks*.json" if format == "label_studio" else None
    )


def list_boxes(rows, column):
    """Return each row's size and boxes, clipped to it, in an order that does not depend on file names."""
    return sorted(
        (
            row["width"],
            row["height"],
            box["label"],
            *np.clip([box[name] for name in CORNERS], 0, [row["width"], row["height"]] * 2).round(2).tolist(),
        )
        for row in rows.to_pylist()
        for box in row[column]
    )


@pytest.mark.parametrize("format", FORMATS)
def test_an_export_reads_back_unchanged(run, tmp_path, format):
    result = boxscore.export(run, format=format, where="true", out=tmp_path)
    assert "17 images with 17 model-labelled boxes" in str(result)
    assert "Model-labelled" in Path(result.files[0]).read_text()
    inspection = read_back(tmp_path, format)
    assert inspection.format == format
    assert list_boxes(inspection.manifest, "objects") == list_boxes(
        boxscore.query(run, "FROM current"), "detections"
    )
    assert {*inspection.manifest["orientation"].to_pylist()} == {1}
    assert {*inspection.problems["action"].to_pylist()} <= {"kept"}


def test_pycocotools_reads_boxes_that_fit_the_stored_pixels(run, tmp_path):
    [file] = boxscore.export(run, format="coco", where="objects IS NOT NULL", out=tmp_path).files
    coco = COCO(file)
    assert len(coco.anns) == 8
    for annotation in coco.anns.values():
        record, (left, top, width, height) = coco.imgs[annotation["image_id"]], annotation["bbox"]
        image = Image.open(tmp_path / "images" / record["file_name"])
        assert image.size == (record["width"], record["height"])
        assert image.getpixel((left + width / 2, top + height / 2)) == pytest.approx(OBJECT_COLOUR, abs=8)


def test_boxes_below_the_threshold_are_omitted(run, tmp_path):
    shutil.copy(run / "settings.yaml", tmp_path)
    rows = [build_row("8.jpg", 1), build_row("10.jpg", 1, class_thresholds=[("cat", 0.95)])]
    store_model_rows(tmp_path, "a", [*rows, build_row("4.jpg", 1, status="error")])
    boxscore.export(tmp_path, format="yolo", out=tmp_path / "out")
    assert [len(path.read_text().splitlines()) for path in sorted(tmp_path.glob("out/labels/*"))] == [0, 2]


@pytest.mark.parametrize("format", FORMATS)
def test_a_second_export_adds_images_and_keeps_corrections(run, storage_url, format):
    out = Directory(f"{storage_url}/out")
    boxscore.export(run, format=format, where="image IN ('8.jpg', '9.jpg')", out=out.url)
    keys = [key for key in read_files(out.url) if not key.startswith("_work/")]
    out.remove_key(deleted_key := next(key for key in keys if key.startswith("images/8")))
    for key in keys:
        if key.endswith((".txt", ".json", ".yaml")):
            out.write(key, out.read(key) + b"\n\n")
    corrected = {key: out.read(key) for key in keys if key != deleted_key}
    for new_count in (1, 0):
        result = boxscore.export(
            run, format=format, where="image IN ('8.jpg', '9.jpg', '10.jpg')", out=out.url
        )
        assert f"Exported {new_count} images" in result.notes[0]
        assert result.notes[1].startswith(f"{3 - new_count} selected images were exported before")
    assert {key: out.read(key) for key in corrected} == corrected
    manifest = read_back(out.url, format).manifest
    assert [(row["image"].split("-")[0], len(row["objects"])) for row in manifest.to_pylist()] == [
        ("images/10", 1),
        ("images/9", 1),
    ]


def test_yolo_class_ids_follow_an_edited_class_list(run, tmp_path):
    boxscore.export(run, format="yolo", where="image = '8.jpg'", out=tmp_path)
    (tmp_path / "data.yaml").write_text("train: images\nmine: 1\nnc: 1\nnames: [no]")
    boxscore.export(run, format="yolo", where="image = '9.jpg'", out=tmp_path)
    config = yaml.safe_load((tmp_path / "data.yaml").read_text())
    class_id = int(next(tmp_path.glob("labels/9-*")).read_text().split()[0])
    [label] = boxscore.query(run, "SELECT label FROM current WHERE image = '9.jpg'")["label"].to_pylist()
    assert (config["mine"], config["names"][0], config["names"][class_id]) == (1, "no", label)


@pytest.mark.parametrize(
    ("format", "failing_key"), [("yolo", "images/9"), ("coco", "annotations"), ("coco", "finished")]
)
def test_a_rerun_completes_an_interrupted_export(run, tmp_path, monkeypatch, format, failing_key):
    settings, validate_key = {"format": format, "where": "len(image) = 5"}, Directory._validate_key

    def fail_on_key(directory, key):
        if failing_key in key:
            raise OSError("No space left on device")
        return validate_key(directory, key)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Directory, "_validate_key", fail_on_key)
        boxscore.export(run, out=tmp_path / "resumed", **settings)
    for name in ("resumed", "undisturbed"):
        boxscore.export(run, out=tmp_path / name, **settings)
    assert read_files(tmp_path / "resumed") == read_files(tmp_path / "undisturbed")


def test_changed_and_deleted_images_are_skipped_until_they_are_restored(run, tmp_path):
    data, copy = (
        shutil.copytree(run.parent / "data", tmp_path / "data"),
        shutil.copytree(run, tmp_path / "run"),
    )
    settings_file = copy / "settings.yaml"
    settings_file.write_text(settings_file.read_text().replace(str(run.parent), str(tmp_path)))
    (data / "8.jpg").replace(data / "9.jpg")
    with pytest.raises(InputError, match="No selected image can be exported"):
        boxscore.export(copy, format="yolo", where="image = '8.jpg'", out=tmp_path / "out")
    assert boxscore.export(copy, format="yolo", out=tmp_path / "out").notes[1:] == [
        f"Skipped 1 images that no longer exist, such as {run.parent}/data/8.jpg.",
        f"Skipped 1 images that have changed since they were scored, such as {run.parent}/data/9.jpg.",
    ]
    assert len([*tmp_path.glob("out/labels/*")]) == len([*tmp_path.glob("out/images/*")]) == 15
    shutil.copytree(run.parent / "data", data, dirs_exist_ok=True)
    assert "Exported 2 images" in str(boxscore.export(copy, format="yolo", out=tmp_path / "out"))


@pytest.mark.parametrize("format", FORMATS)
def test_a_corrected_export_joins_the_old_dataset(run, tmp_path, format):
    old, out = shutil.copytree(run.parent / "data", tmp_path / "old"), tmp_path / "corrected"
    where = "objects IS NULL ORDER BY image LIMIT 3"
    boxscore.export(run, format=format, where=where, out=out)
    if format == "label_studio":  # its export has the submitted predictions as annotations
        tasks = json.loads((out / "tasks.json").read_text())
        (out / "project.json").write_text(
            json.dumps([task | {"annotations": task["predictions"]} for task in tasks])
        )
    rows = boxscore.inspect(old, out).manifest.to_pylist()
    assert [row["image"].split("/")[0] for row in rows if row["objects"]] == ["corrected"] * 3 + ["old"] * 8


def test_unsuitable_directories_are_refused(run, tmp_path):
    boxscore.export(run, format="yolo", where="image = '8.jpg'", out=tmp_path / "yolo")
    boxscore.export(run, format="coco", where="image = '8.jpg'", out=tmp_path / "coco")
    before = read_files(tmp_path)
    for out, message in [
        (tmp_path / "yolo", "not an earlier export"),
        (tmp_path, "not an earlier export"),
        (run.parent / "data/out", "inside the dataset"),
    ]:
        with pytest.raises(InputError, match=message):
            boxscore.export(run, format="coco", where="true", out=out)
    with pytest.raises(InputError, match="would be lost"):
        boxscore.export(run, out=tmp_path / "coco")
    assert "nothing is exported" in str(
        boxscore.export(run, format="yolo", where="false", out=tmp_path / "none")
    )
    assert read_files(tmp_path) == before


@pytest.mark.parametrize(
    ("image_format", "dtype", "orientation", "suffix", "is_copy"),
    [
        ("JPEG", np.uint8, 1, ".jpg", True),
        ("PNG", np.uint8, 7, ".png", False),
        ("TIFF", np.uint8, 6, ".png", False),
        ("GIF", np.uint8, 1, ".png", False),
        ("TIFF", np.uint16, 1, ".tif", True),
    ],
)
def test_an_image_is_converted_only_where_tools_need_it(image_format, dtype, orientation, suffix, is_copy):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    Image.fromarray(np.arange(200, dtype=dtype).reshape(10, 20)).save(file, image_format, exif=exif)
    actual_suffix, data = convert_image(orientation, file.getvalue())
    assert (actual_suffix, data == file.getvalue()) == (suffix, is_copy)
    assert decode_image(data).metadata.orientation == 1
    np.testing.assert_array_equal(decode_image(data).pixels, decode_image(file.getvalue()).pixels)
