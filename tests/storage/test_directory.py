import os
import pickle
import socket
from pathlib import Path

import botocore.session
import pyarrow as pa
import pytest
from support.proxy import shorten_retries
from support.s3 import KEY, SECRET

from boxscore.artifacts import sql
from boxscore.artifacts.schemas import PROBLEMS
from boxscore.artifacts.tables import write_table
from boxscore.errors import InputError
from boxscore.storage import Directory, UnavailableError


def list_keys(directory, prefix=""):
    return directory.list_files(prefix)["path"].to_pylist()


def test_a_disk_listing_follows_links_and_skips_loops_and_special_files(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/a.jpg").write_bytes(b"a")
    data = tmp_path / "data"
    data.mkdir()
    (data / "linked").symlink_to(tmp_path / "elsewhere")
    (data / "up").symlink_to(tmp_path)
    (data / "broken.jpg").symlink_to("nowhere")
    (data / "self.jpg").symlink_to("self.jpg")
    os.mkfifo(data / "pipe.jpg")
    assert list_keys(Directory(data)) == ["broken.jpg", "linked/a.jpg", "self.jpg"]


def test_a_file_url_equals_its_path(tmp_path):
    path = tmp_path / "my photos"
    assert Directory(path.as_uri()).url == Directory(f"{path}/").url == str(path)
    assert Directory(path.as_uri()).is_local


def test_directory_markers_are_not_listed(s3, bucket):
    name, prefix = bucket.removeprefix("s3://").split("/")
    client = botocore.session.get_session().create_client("s3")
    for key in ("", "d/", "d/empty.jpg"):
        client.put_object(Bucket=name, Key=f"{prefix}/{key}", Body=b"")
    assert list_keys(Directory(bucket)) == ["d/empty.jpg"]


def test_a_key_with_a_control_character_is_listed_with_the_others(s3, bucket):
    directory, names = Directory(bucket), ["a.jpg", "b\tc.jpg", "d.jpg"]
    for name in names:
        directory.write(name, name.encode())
    assert [directory.read(key).decode() for key in list_keys(directory)] == names


@pytest.mark.parametrize(
    "url",
    [
        "s3://KEY:hunter2@bucket/a",
        "s3://KEY:hun/ter2+hunter2@bucket/a",
        "https://hunter2@127.0.0.1/a",
        "https://127.0.0.1/a?X-Amz-Signature=hunter2",
        "zip://a::sftp://me:hunter2@127.0.0.1/a.zip",
    ],
)
def test_credentials_in_a_url_are_rejected_and_not_quoted(url):
    with pytest.raises(InputError, match="environment or a profile") as exception_info:
        Directory(url)
    assert "hunter2" not in str(exception_info.value)


@pytest.mark.parametrize(
    "url", ["s3://bucket/icons@2x", "http://127.0.0.1:80/a@2x", "s3://bucket/12:30@home"]
)
def test_an_at_sign_in_a_path_is_no_credential(url):
    assert Directory(url).url == url


@pytest.mark.parametrize(
    ("url", "environment", "remedy"),
    [
        ("s3://no-such-bucket/a", {}, "no bucket 'no-such-bucket'"),
        ("s3://bucket/a", {"AWS_SECRET_ACCESS_KEY": "hunter2"}, "refused the credentials"),
        ("s3://bucket/a", {"AWS_ACCESS_KEY_ID": "hunter2"}, "refused the credentials"),
        ("s3://bucket/a", {"AWS_PROFILE": "absent"}, "profile"),
        ("s3://bucket/a", {"AWS_ENDPOINT_URL": "127.0.0.1:9000"}, "https://HOST:PORT"),
        ("s3://bucket/a", {"AWS_ENDPOINT_URL": "http://me:hunter2@127.0.0.1:9"}, "contains a password"),
        ("s3:///a", {}, "s3://BUCKET/PREFIX"),
        ("s4://bucket/a", {}, "Correct the URL"),
        ("oci://bucket/a", {}, "Install ocifs"),
    ],
)
def test_unusable_storage_names_the_remedy(s3, monkeypatch, url, environment, remedy):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=remedy) as exception_info:
        Directory(url).list_files()
    assert "hunter2" not in str(exception_info.value)


def test_an_unreachable_endpoint_is_named(s3, monkeypatch):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        server = f"127.0.0.1:{unlistening_socket.getsockname()[1]}"
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{server}")
        with pytest.raises(InputError, match=f"No S3 service answers at {server}"):
            Directory("s3://bucket/a").read("file")


def test_a_profile_gives_the_keys_and_the_endpoint(s3, bucket, tmp_path, monkeypatch):
    Directory(bucket).write("file", b"found")
    config = f"aws_access_key_id={KEY}\naws_secret_access_key={SECRET}\nendpoint_url={s3.endpoint}"
    Path(tmp_path, "config").write_text(f"[profile lab]\n{config}\n")
    for name in ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    directory = Directory(bucket)
    assert directory.read("file") == b"found"
    assert SECRET.encode() not in pickle.dumps(directory)


def test_queries_on_a_bucket_fetch_each_file_once(proxy, bucket):
    directory = Directory(f"{bucket}/[odd] name")
    problem = {"path": "a.jpg", "kind": "kind", "action": "kept", "detail": ""}
    write_table(directory, "problems", pa.Table.from_pylist([problem], PROBLEMS))
    proxy.requests.clear()
    with sql.connect_database(directory, ["problems"]) as database:
        assert [database.sql("SELECT path FROM problems").fetchall() for _ in range(3)] == [[("a.jpg",)]] * 3
    assert len(proxy.requests) == 2  # the listing and the file


def test_throttling_is_retried_and_a_lost_reply_is_no_conflict(proxy, bucket):
    directory = Directory(bucket)
    faults = iter(["refuse", "refuse", "lose reply"])
    proxy.fault = lambda method, path: next(faults, None) if method == "PUT" else None
    etag = directory.write_if_match("file", b"once", None)
    assert directory.read_with_etag("file") == (b"once", etag)
    assert [method for method, _ in proxy.requests].count("PUT") == 4


def test_an_outage_raises_unavailable_error(proxy, bucket, monkeypatch):
    shorten_retries(monkeypatch)
    proxy.fault = lambda method, path: "refuse" if path.endswith("file") else None
    with pytest.raises(UnavailableError, match="SlowDown"):
        Directory(bucket).read("file")
