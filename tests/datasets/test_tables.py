import io
import json
import pickle
import re
import shlex
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.formats import ParsedDataset, encode_seeded_image, write_files

from boxscore.datasets import discover_source
from boxscore.datasets.loader import ImageLoader
from boxscore.errors import InputError
from boxscore.settings.data import DataSettings
from boxscore.storage import Directory

BOX = (10, 20, 50, 60)
CAT = ("cat", *BOX)
XYWH = [10, 20, 40, 40]
WIDE_XYWH = [50, 20, 40, 40]  # not valid as two corners
WIDE_CAT = ("cat", 50, 20, 90, 60)
HEADER = "filename,class,xmin,ymin,xmax,ymax"


def encode_lines(*records):
    return "".join(f"{json.dumps(record)}\n" for record in records)


def encode_parquet(records, features=None, **options):
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if features else None
    pq.write_table(pa.Table.from_pylist(records, metadata=metadata), stream := io.BytesIO(), **options)
    return stream.getvalue()


def parse_table(tmp_path, name, content, **options):
    return ParsedDataset(write_files(tmp_path, {"a.jpg": None, name: content}), **options)


RECORD = {"key": "a", "kind": "cat", "p": 10, "q": 20, "r": 40, "s": 40}
NESTED = {"key": "a", "found": [{"kind": "cat", "where": XYWH}]}


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("t.csv", "key,kind,p,q,r,s\na,cat,10,20,40,40", "image=key,box=p:q:r:s,class=kind"),
        ("t.csv", "Title\nKey;S;R;Q;P;Kind\na;40;40;20;10;cat", "image=key,box=p:q:r:s,class=kind"),
        ("t.csv", "key,kind,p,q,r,s\na,cat,10,20,40,40", "image=1,box=3:4:5:6,class=2"),
        ("t.csv", "7,a,0.5,cat,10,20,40,40", "image=2,box=5:6:7:8,class=4"),
        ("t.tsv", "key\tkind\twhere\na\tcat\t10 20 40 40", {"image": "key", "box": "where", "class": "kind"}),
        ("t.jsonl", encode_lines(RECORD), "image=key,box=p:q:r:s,class=kind"),
        ("t.jsonl", encode_lines(NESTED), "image=key,box=found.where,class=found.kind"),
        ("t.csv", f'key,found\na,"{NESTED["found"]}"', "image=key,box=found.where,class=found.kind"),
        ("t.parquet", encode_parquet([RECORD]), "image=key,box=p:q:r:s,class=kind"),
        ("t.parquet", encode_parquet([NESTED]), "image=key,box=found.where,class=found.kind"),
    ],
    ids=range(10),
)
def test_columns_reads_a_table_that_is_not_detected(tmp_path, name, content, columns):
    undetected = parse_table(tmp_path, name, content)
    assert undetected.problem_kinds == ["unknown_file"]
    assert "--columns" in undetected.problems["detail"][0].as_py()
    dataset = ParsedDataset(tmp_path, columns=columns, box_format="xywh")
    assert (dataset.boxes, dataset.problem_kinds) == ({"a.jpg": [CAT]}, [])


def test_the_example_in_a_problem_reads_the_table(tmp_path):
    dataset = parse_table(tmp_path, "t.csv", "patient id,x,y,width,height,Target\na,10,20,40,40,1")
    columns = shlex.split(dataset.problems["detail"][0].as_py().partition("--columns")[2])[0]
    assert ParsedDataset(tmp_path, columns=columns).boxes == {"a.jpg": [("object", *BOX)]}


def test_columns_maps_the_split_and_the_size(tmp_path):
    text = "file,x1,y1,x2,y2,fold,across,down\na.jpg,20,40,100,120,test,200,160"
    options = {"columns": "split=fold,size=across:down", "box_scale": "declared"}
    dataset = parse_table(tmp_path, "t.csv", text, **options)
    assert dataset.boxes == {"a.jpg": [("object", *BOX)]}
    assert dataset.source.entries["split"].to_pylist() == ["test"]


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        (f"{HEADER}\na.jpg,cat,10,20,50,60", "class=kind", "no column kind for class"),
        ("key,p,q,r,s\na,10,20,50,60", "image=name,box=p:q:r:s", "matches no table"),
        ("file,p,q,r,s\na.jpg,10,20,50,60", None, "does not identify the box columns"),
        ("file,p,q,r,s\na.jpg,10,20,50,60", "box=p:q:r:s", "--box-format xyxy or xywh"),
        ("a.jpg,cat,0.9,10,20,50,60", None, "can be read in several ways"),
        ("file,x1,y1,x2,y2,species\na.jpg,1,2,30,40,1\na.jpg,5,6,30,40,2", None, "--class-column 'species'"),
        ("cat,10,20,40,40,a.jpg,100,80", None, "--box-format xyxy or xywh"),
    ],
)
def test_a_refusal_has_an_example_of_columns(tmp_path, text, columns, message):
    with pytest.raises(InputError, match=f"{re.escape(message)}.*--columns '?image=.*,box="):
        parse_table(tmp_path, "t.csv", text, columns=columns)


@pytest.mark.parametrize("columns", ["", "picture=a", "box=a:b", "size=a", "image=a,image=b", "image="])
def test_invalid_columns_are_rejected(columns):
    with pytest.raises(InputError, match="'columns'"):
        DataSettings.from_values({"columns": columns})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('image_id,label,bbox\na,cat,"[50.0, 20.0, 40.0, 40.0]"', WIDE_CAT),
        ('image_id,label,width,height,bbox\na,cat,100,80,"(10, 30, 50, 60)"', ("cat", 10, 30, 50, 60)),
        ("cat,50,20,40,40,a.jpg,100,80", WIDE_CAT),
        ("Width,Height,Roi.X1,Roi.Y1,Roi.X2,Roi.Y2,ClassId,Path\n100,80,10,20,50,60,3,a.jpg", ("3", *BOX)),
        ("file,label,x1,y1,x2,y2,x3,y3,x4,y4\na.jpg,cat,30,20,50,40,30,60,10,40", CAT),
        ("UNASSIGNED,gs://bucket/a.jpg,cat,0.1,0.25,0.5,0.25,0.5,0.75,0.1,0.75", CAT),
        ("TRAINING,gs://bucket/a.jpg,cat,0.1,0.25,,,0.5,0.75,,", CAT),
        (f"{HEADER}\na.jpg,cat,10.125,20.375,50.625,60.875", ("cat", 10.12, 20.38, 50.62, 60.88)),
        (f"{HEADER},confidence\na.jpg,cat,10,20,50,60,1.0", CAT),
    ],
)
def test_a_layout_with_one_reading_needs_no_flag(tmp_path, text, expected):
    dataset = parse_table(tmp_path, "t.csv", text)
    assert (dataset.boxes, dataset.problem_kinds) == ({"a.jpg": [expected]}, [])


def test_decimal_mark_resolves_three_decimals(tmp_path):
    text = "file;x1;y1;x2;y2\na.jpg;10,500;20;50;60"
    with pytest.raises(InputError, match="--decimal-mark"):
        parse_table(tmp_path, "t.csv", text)
    assert ParsedDataset(tmp_path, decimal_mark="comma").boxes == {"a.jpg": [("object", 10.5, 20, 50, 60)]}


def test_a_zero_box_is_background_and_stripped_zeros_match(tmp_path):
    files = {"007.jpg": None, "012.jpg": None, "t.csv": f"{HEADER}\n7,cat,10,20,50,60\n12,cat,0,0,0,0"}
    dataset = ParsedDataset(write_files(tmp_path, files))
    assert (dataset.boxes, dataset.problem_kinds) == ({"007.jpg": [CAT], "012.jpg": []}, [])


def test_scores_are_ground_truth_only_if_named(tmp_path):
    dataset = parse_table(tmp_path, "t.csv", f"{HEADER},score\na.jpg,cat,10,20,50,60,0.9")
    assert (dataset.boxes, dataset.problem_kinds) == ({"a.jpg": None}, ["predictions"])
    assert ParsedDataset(tmp_path, annotations="t.csv").boxes == {"a.jpg": [CAT]}
    assert ParsedDataset(tmp_path, columns="score=none").boxes == {"a.jpg": [CAT]}


@pytest.mark.parametrize(
    "text",
    [
        "file,iso,exposure,temperature,battery\na.jpg,100,0.01,21,98",
        "MaskPath,ImageID,LabelName,BoxXMin,BoxXMax,BoxYMin,BoxYMax\nm.png,a,dog,0.2,0.4,0.3,0.7",
    ],
)
def test_another_table_beside_the_labels_is_one_problem(tmp_path, text):
    write_files(tmp_path, {"m.png": None, "other.csv": text})
    dataset = parse_table(tmp_path, "t.csv", f"{HEADER}\na.jpg,cat,10,20,50,60")
    assert (dataset.boxes, dataset.problem_kinds) == ({"a.jpg": [CAT], "m.png": None}, ["unused_labels"])


@pytest.mark.parametrize(
    "text",
    [
        "file,boxes\na.jpg,3",
        "file,iso,exposure,temperature,battery\na.jpg,100,0.01,21,98",
        "a.jpg,1,2,3,4,5,6,7",
    ],
)
def test_a_log_in_a_feed_is_one_problem(tmp_path, text):
    write_files(tmp_path, {"a.jpg": None, "log.csv": text})
    source = discover_source(DataSettings(data=tmp_path), skip_unreadable=True)
    assert (source.format, source.problems["path"].to_pylist()) == ("images", ["log.csv"])


METADATA = [
    {"file_name": "a.jpg", "objects": {"bbox": [WIDE_XYWH, XYWH], "categories": ["cat", "dog"]}},
    {"file_name": "b.jpg", "objects": {"bbox": [], "categories": []}},
    {"file_name": "c.jpg", "objects": None},
]


@pytest.mark.parametrize(
    "files",
    [
        {"metadata.jsonl": encode_lines(*METADATA)},
        {"metadata.parquet": encode_parquet(METADATA)},
        {
            "metadata.csv": "file_name,objects\n"
            + "".join(f'{r["file_name"]},"{r["objects"] or ""}"\n' for r in METADATA)
        },
        {
            "metadata.jsonl": encode_lines(
                {"file_name": "b.jpg", "objects": []},
                {
                    "file_name": "a.jpg",
                    "objects": [{"bbox": WIDE_XYWH, "label": "cat"}, {"bbox": XYWH, "label": "dog"}],
                },
            )
        },
    ],
)
def test_image_folder_metadata(tmp_path, files):
    dataset = ParsedDataset(write_files(tmp_path, dict.fromkeys(["a.jpg", "b.jpg", "c.jpg"]) | files))
    assert dataset.boxes == {"a.jpg": [WIDE_CAT, ("dog", *BOX)], "b.jpg": [], "c.jpg": None}
    assert (dataset.source.format, dataset.problem_kinds) == ("huggingface", [])


@pytest.mark.parametrize(("area", "expected"), [(1600, BOX), (600, (10, 20, 40, 40))])
def test_the_area_resolves_the_box_format(tmp_path, area, expected):
    text = encode_lines({"file_name": "a.jpg", "objects": {"bbox": [XYWH], "area": [area]}})
    assert parse_table(tmp_path, "metadata.jsonl", text).boxes == {"a.jpg": [("object", *expected)]}


def test_invalid_records_are_reported(tmp_path):
    mismatched = {"file_name": "b.jpg", "objects": {"bbox": [XYWH, XYWH], "categories": ["cat"]}}
    write_files(tmp_path, {"b.jpg": None})
    dataset = parse_table(tmp_path, "metadata.jsonl", encode_lines(METADATA[0], mismatched) + '{"file_na')
    assert dataset.boxes == {"a.jpg": [WIDE_CAT, ("dog", *BOX)], "b.jpg": None}
    assert dataset.problem_kinds == ["unreadable_row"] * 2


CLASS_LABEL = {"names": ["dog", "cat"], "_type": "ClassLabel"}


def encode_shard(seeds, features, path=None):
    rows = [
        {
            "image": {"bytes": encode_seeded_image(seed), "path": path},
            "objects": {"bbox": [WIDE_XYWH], "category": [1]},
        }
        for seed in seeds
    ]
    return encode_parquet(rows, {"objects": features}, row_group_size=2)


@pytest.mark.parametrize("is_zip", [False, True])
def test_images_embedded_in_parquet(tmp_path, is_zip):
    files = {
        "README.md": "A dataset card",
        "data/train-00000-of-00002.parquet": encode_shard([0, 1, 2], {"feature": {"category": CLASS_LABEL}}),
        "data/train-00001-of-00002.parquet": encode_shard([3], {"category": {"feature": CLASS_LABEL}}),
        "data/validation-00000-of-00001.parquet": encode_shard([4], [{"category": CLASS_LABEL}], "x/a.png"),
    }
    root = write_files(tmp_path / "hub", files)
    dataset = ParsedDataset(shutil.make_archive(str(root), "zip", root) if is_zip else root)
    assert ([*dataset.boxes.values()], dataset.problem_kinds) == ([[WIDE_CAT]] * 5, [])
    assert dataset.splits["data/validation-00000-of-00001.parquet/0000000-a.png"] == "val"
    loader = ImageLoader(dataset.source.root)
    for seed, row in enumerate(dataset.rows.values()):
        assert loader.open(row).fetch() == encode_seeded_image(seed)
    assert pickle.loads(pickle.dumps(loader)).open(row).fetch() == encode_seeded_image(4)


def test_a_truncated_shard_is_not_ignored(tmp_path):
    shard = encode_shard([0], {"category": CLASS_LABEL})
    write_files(tmp_path, {"train-0.parquet": shard[:-20], "train-1.parquet": shard})
    with pytest.raises(InputError, match=r"train-0\.parquet is not a valid Parquet file"):
        discover_source(DataSettings(data=tmp_path))


def test_shards_without_boxes_are_unlabelled_images(tmp_path):
    shards = {
        f"part-{seed}.parquet": encode_parquet(
            [{"picture": {"bytes": encode_seeded_image(seed), "path": "a.jpg"}}]
        )
        for seed in range(3)
    }
    dataset = ParsedDataset(write_files(tmp_path, shards))
    assert ([*dataset.boxes.values()], dataset.problem_kinds) == ([None] * 3, ["unknown_file"])


def test_parquet_with_only_paths_labels_the_image_files(tmp_path):
    image_type = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    table = pa.table(
        {"image": pa.array([{"path": "a.jpg"}], image_type), "bbox": [[WIDE_XYWH]], "label": [["cat"]]}
    )
    pq.write_table(table, tmp_path / "train.parquet")
    assert ParsedDataset(write_files(tmp_path, {"a.jpg": None})).boxes == {"a.jpg": [WIDE_CAT]}


@pytest.mark.integration
def test_images_embedded_in_parquet_in_a_bucket(bucket):
    Directory(bucket).write("data/train-0.parquet", encode_shard(range(3), {"category": CLASS_LABEL}))
    assert [*ParsedDataset(bucket).boxes.values()] == [[WIDE_CAT]] * 3
