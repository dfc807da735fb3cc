"""A list of URIs as the source of `score`."""

import os
import pickle

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from boxscore.core import spill
from boxscore.datasets import discover_uri_source, is_uri_list, open_dataset_root
from boxscore.errors import InputError
from boxscore.storage import BROKEN_LINK, Directory


@pytest.fixture
def images(tmp_path):
    paths = [tmp_path / key for key in ("north/a b.jpg", "north/c[1].jpg", "south/a.jpg")]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(path.name.encode())
    return [*map(str, paths)]


def get_versions(source):
    return dict(zip(*source.entry_table.read_all(["image", "version"]).to_pydict().values(), strict=True))


def test_each_uri_is_one_entry_however_it_is_written(images, tmp_path, monkeypatch):
    monkeypatch.setattr(spill, "BATCH_ROWS", 2)
    monkeypatch.chdir(tmp_path)
    uris = [images[2], "south/../north/c[1].jpg", tmp_path / "north/a b.jpg", "absent.jpg", None, " "]
    source = discover_uri_source([*uris, (tmp_path / "north/a b.jpg").as_uri(), f" {images[2]} "])
    versions = get_versions(source)
    assert [*versions] == [str(tmp_path / "absent.jpg"), *images]
    assert [version == BROKEN_LINK for version in versions.values()] == [True, False, False, False]
    assert source.problems["detail"].to_pylist() == ["2 of its rows have no value in the column uri"]
    assert (source.labelled_count, source.directories, len(source.user_schema)) == (0, [str(tmp_path)], 0)
    for root in (pickle.loads(pickle.dumps(source.root)), open_dataset_root(source.root.url)):
        assert (root.read(images[1]), root.get_uri(images[1])) == (b"c[1].jpg", images[1])


def test_a_changed_image_gets_a_new_version(images):
    before = get_versions(discover_uri_source(images))
    with open(images[0], "ab") as file:
        file.write(b"more")
    after = get_versions(discover_uri_source(images))
    assert [before[image] == after[image] for image in images] == [False, True, True]


@pytest.mark.parametrize("convert", [pa.table, pd.DataFrame, pl.DataFrame, "parquet"])
def test_a_table_carries_the_first_values_of_each_uri(images, tmp_path, convert):
    columns = {"camera": ["s", "n", "s", "other"], "image_url": [images[2], images[0], images[2], images[0]]}
    columns["hour"] = [7, 8, 7, 9]
    pq.write_table(pa.table(columns), path := tmp_path / "list.parquet")
    data = str(path) if convert == "parquet" else convert(columns)
    assert is_uri_list(data)
    source = discover_uri_source(data, columns=["*"])
    assert source.user_schema == pa.schema({"camera": pa.string(), "hour": pa.int64()})
    assert source.entries["user_columns"].to_pylist() == [
        {"camera": "n", "hour": 8},
        {"camera": "s", "hour": 7},
    ]
    assert source.problems.select(["path", "kind"]).to_pylist() == [
        {"path": images[0], "kind": "repeated_uri"}
    ]


@pytest.mark.parametrize(
    "text",
    [
        "uri,id\nsouth/a.jpg,007\n",
        '\ufeff\r\nid; Path \r\n007;"south/a.jpg"\r\n\r\n',
        ",id,File Name\n0,007,south/a.jpg",
    ],
)
def test_a_csv_file_has_string_columns_and_paths_relative_to_itself(images, tmp_path, text):
    (path := tmp_path / "list.csv").write_text(text, newline="")
    entries = discover_uri_source(path, columns=["*"]).entries.select(["image", "user_columns"])
    assert entries.to_pylist() == [{"image": images[2], "user_columns": {"id": "007"}}]


@pytest.mark.parametrize(
    ("text", "count"), [("south/a.jpg\nb.jpg\n", 2), ("uri,id\n", 0), ("uri", 0), ("", 0)]
)
def test_a_csv_file_may_lack_its_header_or_its_rows(tmp_path, text, count):
    (path := tmp_path / "list.csv").write_text(text)
    assert discover_uri_source(path).image_count == count


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("filename,xmin,ymin,xmax,ymax\na.jpg,1,2,3,4\n", {}, "box annotations.*--annotations"),
        ("a.jpg,1,2,3,4,cat\n", {}, "no header row.*--annotations"),
        ("left_url,right_url\na.jpg,b.jpg\n", {}, "Set --uri-column .* left_url, right_url"),
        ("Nightly list,\nuri,id\na.jpg,1\n", {}, "Its columns are Nightly list"),
        ("uri\na.jpg\n", {"uri_column": "url"}, "now 'url'"),
        ("uri\na.jpg\n", {"columns": ["camera"]}, "named 'camera'"),
        ("uri\ns3://b/a.jpg?Signature=hunter2\n", {}, "contains credentials"),
        ("uri\ns3://b/a.jpg?Signature=hunter2,extra\n", {}, "Expected 1 columns, got 2"),
    ],
)
def test_an_invalid_list_is_refused(tmp_path, text, options, message):
    (path := tmp_path / "list.csv").write_text(text)
    with pytest.raises(InputError, match=message) as raised:
        discover_uri_source(path, **options)
    assert "hunter2" not in str(raised.value)


def test_a_directory_is_not_a_list(tmp_path):
    os.mkdir(tmp_path / "images.parquet")
    assert not any(map(is_uri_list, [tmp_path, str(tmp_path / "images.parquet"), None]))


def test_a_list_spans_a_bucket_and_a_disk_without_a_request_per_image(proxy, bucket, images):
    directory, keys = Directory(bucket), [f"day/{index:02}.jpg" for index in range(40)]
    for key in keys:
        directory.write(key, key.encode())
    directory.write("list.csv", "\n".join(["uri", *keys, "day/absent.jpg", images[0]]).encode())
    proxy.requests.clear()
    source = discover_uri_source(directory.get_uri("list.csv"))
    assert len(proxy.requests) < 10
    listed = {
        directory.get_uri(file["path"]): file["version"] for file in directory.list_files("day").to_pylist()
    }
    versions = get_versions(source)
    assert versions.pop(images[0]) != BROKEN_LINK
    assert versions == listed | {directory.get_uri("day/absent.jpg"): BROKEN_LINK}
    assert source.directories == [os.path.dirname(images[0]), directory.get_uri("day")]
    assert source.root.read(directory.get_uri(keys[3])) == keys[3].encode()
