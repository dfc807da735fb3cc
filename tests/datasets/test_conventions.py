"""The units, origin, orientation and reference size of coordinates, and the shapes of the XML formats."""

import io

import pytest
from PIL import Image
from support.formats import SIZE, ParsedDataset, build_voc_xml, write_files

from boxscore.core.images import decode_image
from boxscore.errors import InputError

CAT = ("cat", 10, 20, 50, 60)
CVAT_SOURCE = (
    "<source><database>Unknown</database><annotation>Unknown</annotation><image>Unknown</image></source>"
)


def build_xml(corners, header="", extra=""):
    tags = zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
    box = "".join(f"<{tag}>{value}</{tag}>" for tag, value in tags)
    return f"<annotation>{header}<object><name>cat</name><bndbox>{box}</bndbox>{extra}</object></annotation>"


def encode_oriented_image(orientation):
    """Return an image of the stored size `SIZE` whose only object is at (10, 5, 40, 25)."""
    stored, exif = Image.new("RGB", SIZE), Image.Exif()
    stored.paste("white", (10, 5, 40, 25))
    exif[0x0112] = orientation
    stored.save(buffer := io.BytesIO(), "PNG", exif=exif)
    return buffer.getvalue()


ROTATION = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
ROTATED_BOX = "<robndbox><cx>30.5</cx><cy>40.5</cy><w>59</w><h>19</h><angle>1.5707963</angle></robndbox>"


@pytest.mark.parametrize(
    ("xml", "options", "expected"),
    [
        (build_xml((5, 5, 5, 5)), {}, (4, 4, 5, 5)),
        (build_xml(CAT[1:], CVAT_SOURCE), {}, CAT[1:]),
        (build_xml(CAT[1:], CVAT_SOURCE), {"pixel_origin": 1}, (9, 19, 50, 60)),
        (build_xml(CAT[1:]), {"pixel_origin": 0}, CAT[1:]),
        (build_xml((10, 30, 50, 50), CVAT_SOURCE, ROTATION), {}, (20, 20, 40, 60)),
        (f"<annotation><object><name>cat</name>{ROTATED_BOX}</object></annotation>", {}, (20, 10, 40, 70)),
    ],
    ids=["one pixel", "cvat", "origin 1", "origin 0", "cvat rotation", "robndbox"],
)
def test_voc_origins_and_rotations(tmp_path, xml, options, expected):
    dataset = ParsedDataset(write_files(tmp_path, {"a.jpg": None, "a.xml": xml}), **options)
    assert (dataset.boxes, dataset.problem_kinds) == ({"a.jpg": [("cat", *expected)]}, [])


@pytest.mark.parametrize(
    ("content", "reason"), [(b"", "empty"), (b'<?xml version="1.0" encoding="GBK"?><annotation/>', "UTF-8")]
)
def test_an_unreadable_voc_file_is_not_background(tmp_path, content, reason):
    dataset = ParsedDataset(write_files(tmp_path, {"a.jpg": None, "a.xml": content}))
    assert (dataset.boxes, dataset.problem_kinds) == ({"a.jpg": None}, ["unreadable_labels"])
    assert reason in dataset.problems["detail"][0].as_py()


RESIZED = build_voc_xml(("cat", 20, 40, 100, 120), size=(200, 160))


@pytest.mark.parametrize(
    ("xml", "flag", "options", "expected"),
    [
        (RESIZED, "--box-scale", {"box_scale": "declared"}, CAT),
        (RESIZED, "--box-scale", {"box_scale": "actual"}, ("cat", 20, 40, 100, 80)),
        (build_xml((0.1, 0.25, 0.5, 0.75)), "--box-units", {"box_units": "fractions"}, CAT),
    ],
    ids=["declared", "actual", "fractions"],
)
def test_a_doubtful_convention_raises_with_the_flag_that_settles_it(tmp_path, xml, flag, options, expected):
    with pytest.raises(InputError, match=flag):
        ParsedDataset(write_files(tmp_path, {"a.jpg": None, "a.xml": xml}))
    assert ParsedDataset(tmp_path, **options).boxes == {"a.jpg": [expected]}


def test_an_occasional_wrong_size_is_a_problem(tmp_path):
    files = {f"{index}.xml": build_voc_xml(CAT, size=SIZE if index else (200, 160)) for index in range(8)}
    dataset = ParsedDataset(
        write_files(tmp_path, files | dict.fromkeys(f"{index}.jpg" for index in range(8)))
    )
    assert ([*dataset.boxes.values()], dataset.problem_kinds) == ([[CAT]] * 8, ["size_mismatch"])


def test_a_box_that_contradicts_the_declared_orientation_raises(tmp_path):
    low_box = ("cat", 10, 70, 50, 95)
    files = {"a.xml": build_voc_xml(CAT), "b.xml": build_voc_xml(low_box)}
    write_files(tmp_path, files | dict.fromkeys(["a.png", "b.png"], encode_oriented_image(6)))
    with pytest.raises(InputError, match="--box-orientation"):
        ParsedDataset(tmp_path)
    dataset = ParsedDataset(tmp_path, box_orientation="displayed")
    assert (dataset.boxes, dataset.problem_kinds) == ({"a.png": [CAT], "b.png": [low_box]}, [])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_fractions_of_the_stored_image_follow_every_orientation(tmp_path, orientation):
    image = encode_oriented_image(orientation)
    write_files(tmp_path, {"a.png": image, "a.txt": "0 0.25 0.1875 0.3 0.25"})
    boxes = ParsedDataset(tmp_path, box_orientation="stored").boxes
    assert boxes == {"a.png": [("0", *decode_image(image).image.getbbox())]}


@pytest.mark.parametrize("options", [{"yolo_rows": "boxes"}, {"first_class_id": 0}])
def test_a_flag_for_another_format_raises(tmp_path, options):
    with pytest.raises(InputError, match="applies only to yolo"):
        ParsedDataset(write_files(tmp_path, {"a.jpg": None, "a.xml": build_voc_xml(CAT)}), **options)


def test_a_convention_changes_the_labels_version(tmp_path):
    write_files(tmp_path, {"a.jpg": None, "a.xml": build_voc_xml(CAT)})
    first, second = (
        ParsedDataset(tmp_path, **options).rows["a.jpg"] for options in ({}, {"pixel_origin": 0})
    )
    assert first["labels_version"] != second["labels_version"]


def test_a_repeated_box_in_a_sidecar_counts_once(tmp_path):
    dataset = ParsedDataset(write_files(tmp_path, {"a.jpg": None, "a.xml": build_voc_xml(CAT, CAT)}))
    assert (dataset.boxes, dataset.problem_kinds) == ({"a.jpg": [CAT]}, ["repeated_box"])


def test_cvat_subsets_may_repeat_an_image_name(tmp_path):
    image = '<image name="a.jpg" subset="{0}"><box label="{0}" xtl="10" ytl="20" xbr="50" ybr="60"/></image>'
    files = {"annotations.xml": f"<annotations>{image.format('Train')}{image.format('night')}</annotations>"}
    dataset = ParsedDataset(
        write_files(tmp_path, files | {"images/Train/a.jpg": None, "images/night/a.jpg": None})
    )
    assert [boxes[0][0] for boxes in dataset.boxes.values()] == ["Train", "night"]
