import pytest
from support.formats import ParsedDataset, encode_seeded_image, write_files

from boxscore.errors import InputError

HEADER = "filename,class,xmin,ymin,xmax,ymax\n"


def parse_csv(tmp_path, text, **options):
    return ParsedDataset(write_files(tmp_path, {"a b.jpg": None, "labels.csv": text}), **options)


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "a b.jpg,cat,10.5,20,50,60",
        "\ufeffExport of 3 May;;\r\n;;;\r\n\r\nFileName;CLASS;XMin;YMin;XMax;YMax\r\n"
        ";;;;;\r\na b.jpg;cat;10,5;20;50;60\r\n\r\n",
        "sep=;\nimage;label;x1;y1;x2;y2;\nC:\\data\\A B.JPG;cat;10,50;20;50;60",
        'ymax, xmax, ymin, xmin, "name", image_id\n60, 50, 20, 10.5, "cat", a b',
        "path\tlabel\tx\ty\tw\th\twidth\theight\n./a b.jpg\tcat\t10.5\t20\t39.5\t40\t100\t80\t\t",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height\n"
        "cat,10.5,20,39.5,40,a b.jpg,100,80",
        ",file,Class Name,Left (px),Top (px),Right (px),Bottom (px)\n0,a b.jpg,cat,1.05e1,20,50,60",
        "image,class,x_center,y_center,width,height\na b.jpg,cat,0.3025,0.5,0.395,0.5",
        HEADER + 'a b.jpg,cat,"0,105",0.25,0.5,0.75\n' + HEADER,
        HEADER + "a b.jpg,cat,10.5,\uff12\uff10,50,60",
        "a b.jpg,10.5,20,50,60,cat",
        "cat|10.5|20|50|60|a b.jpg",
        "a b.jpg,100,80,cat,10.5,20,50,60",
    ],
)
def test_header_and_delimiter_variants_give_the_same_box(tmp_path, text):
    result = parse_csv(tmp_path, text)
    assert (result.boxes, result.problem_kinds) == ({"a b.jpg": [("cat", 10.5, 20, 50, 60)]}, [])


@pytest.mark.parametrize(
    "numbers", ['"1,100.5",20,"1,200",60', '"1.100,5",20,1.200,60', "1 100.5,20,1'200,60"]
)
def test_thousands_separators(tmp_path, numbers):
    files = {"a.jpg": encode_seeded_image(0, (1300, 80)), "labels.csv": f"{HEADER}a.jpg,cat,{numbers}"}
    assert ParsedDataset(write_files(tmp_path, files)).boxes == {"a.jpg": [("cat", 1100.5, 20, 1200, 60)]}


@pytest.mark.parametrize("row", ["a b.jpg,3,{0},20,50,60\n", "a b.jpg,{0},20,5{0},60,3\n"])
def test_a_class_id_without_a_header(tmp_path, row):
    text = "".join(row.replace("60\n", "6{0}\n").format(left) for left in range(4))
    assert [box[:3] for box in parse_csv(tmp_path, text).boxes["a b.jpg"]] == [
        ("3", left, 20) for left in range(4)
    ]


@pytest.mark.parametrize(
    ("text", "message", "options", "box"),
    [
        ("a b.jpg,50,40,10,20\n" * 3, "--box-format", {"box_format": "xywh"}, ("object", 50, 40, 60, 60)),
        (
            "file,x,y,w,h\na b.jpg,.5,.5,.2,.2",
            "corner or its centre",
            {"box_format": "cxcywh"},
            ("object", 40, 32, 60, 48),
        ),
        ("Bild,l,o,r,u\na b.jpg,1,2,30,40", "--box-format", {"box_format": "xyxy"}, ("object", 1, 2, 30, 40)),
        (
            "file,animal,x1,y1,x2,y2\na b.jpg,cat,1,2,30,40\na b.jpg,dog,1,2,30,40",
            "--class-column 'animal'",
            {"class_column": "Animal"},
            ("cat", 1, 2, 30, 40),
        ),
    ],
)
def test_an_ambiguous_column_raises_until_a_flag_resolves_it(tmp_path, text, message, options, box):
    with pytest.raises(InputError, match=message):
        parse_csv(tmp_path, text)
    assert parse_csv(tmp_path, text, **options).boxes["a b.jpg"][0] == box


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + 'a b.jpg,cat,10,20,"1,050",60', "thousands separator"),
        ("a b.jpg,1,2,3,40,50", "Add a header"),
        (HEADER + 'a b.jpg,"cat,10,20,50,60\na b.jpg,cat,1,2,3,4', "never closed"),
        ((HEADER + "a b.jpg,café,10,20,50,60").encode("cp1252"), "Save it as UTF-8"),
        ((HEADER + "a b.jpg,cat,10,20,50,60").encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_an_ambiguous_table_raises_with_its_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        parse_csv(tmp_path, text)


def test_invalid_rows_are_reported_and_a_name_without_a_box_is_background(tmp_path):
    rows = "a.jpg,cat,10,20,50,60\na.jpg,cat,ten,20,50,60\na.jpg,cat,10,5,20,50,60\n"
    rows += ",cat,1,2,3,4\nb.jpg,,,,,\nc.jpg"
    result = ParsedDataset(
        write_files(tmp_path, {"a.jpg": None, "b.jpg": None, "c.jpg": None, "x.csv": HEADER + rows})
    )
    assert result.boxes == {"a.jpg": [("cat", 10, 20, 50, 60)], "b.jpg": [], "c.jpg": []}
    assert result.problem_kinds == ["unreadable_box", "unreadable_row", "unreadable_row"]


def test_a_file_per_class_and_split(tmp_path):
    files = {
        "cat_train.csv": "a.jpg,1,2,30,40",
        "dog_train.csv": "a.jpg,5,6,70,80",
        "cat_val.csv": "b.jpg,1,2,30,40",
    }
    result = ParsedDataset(write_files(tmp_path, files | {"a.jpg": None, "b.jpg": None}))
    assert result.boxes == {
        "a.jpg": [("cat", 1, 2, 30, 40), ("dog", 5, 6, 70, 80)],
        "b.jpg": [("cat", 1, 2, 30, 40)],
    }
    assert (result.splits, result.problem_kinds) == ({"a.jpg": "train", "b.jpg": "val"}, ["merged_labels"])


def test_an_empty_class_column_is_no_class_column(tmp_path):
    assert parse_csv(tmp_path, HEADER + "a b.jpg,,1,2,30,40").boxes == {"a b.jpg": [("object", 1, 2, 30, 40)]}


def test_parts_of_one_table_are_not_classes(tmp_path):
    files = {"part1.csv": "a.jpg,1,2,30,40", "part2.csv": "b.jpg,1,2,30,40", "a.jpg": None, "b.jpg": None}
    assert [boxes[0][0] for boxes in ParsedDataset(write_files(tmp_path, files)).boxes.values()] == [
        "object",
        "object",
    ]


@pytest.mark.parametrize("other", ["birds_v2.csv", "birds_fixed.csv"])
def test_files_that_disagree_raise_until_one_is_selected(tmp_path, other):
    write_files(tmp_path, {"a.jpg": None, "birds.csv": "a.jpg,1,2,30,40", other: "a.jpg,1,2,30,44"})
    with pytest.raises(InputError, match=r"different labels to 1 images.*--annotations"):
        ParsedDataset(tmp_path)
    assert ParsedDataset(tmp_path, annotations="birds_*.csv").boxes == {"a.jpg": [("object", 1, 2, 30, 44)]}
