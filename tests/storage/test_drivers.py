"""The behaviour that every driver shares."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from boxscore.errors import InputError
from boxscore.storage import ConflictError, Directory, UnavailableError, read_file

ODD_NAMES = ["a b.jpg", "a%20b.jpg", "a+b.jpg", "a1.jpg", "a[1].jpg", "d/#1?.jpg", "d/é/猫.jpg", "dd/x*.jpg"]


@pytest.fixture(
    params=[
        "disk",
        *(pytest.param(name, marks=pytest.mark.integration) for name in ("s3", "azure")),
        "memory",
    ]
)
def directory(request, tmp_path):
    if request.param in ("s3", "azure"):
        return Directory(request.getfixturevalue("bucket" if request.param == "s3" else "container"))
    return Directory(tmp_path if request.param == "disk" else f"memory://{tmp_path.name}")


def list_keys(directory, prefix=""):
    return directory.list_files(prefix)["path"].to_pylist()


def test_any_name_is_listed_and_read_as_it_was_written(directory):
    for name in reversed(ODD_NAMES):
        directory.write(name, name.encode())
    assert list_keys(directory) == ODD_NAMES
    assert [directory.read(name).decode() for name in ODD_NAMES] == ODD_NAMES
    assert directory.list_files()["size"].to_pylist() == [len(name.encode()) for name in ODD_NAMES]
    assert list_keys(directory, "d") == list_keys(directory, "d/") == ["d/#1?.jpg", "d/é/猫.jpg"]
    assert list_keys(directory, "a1.jpg") == list_keys(directory, "absent") == []
    assert read_file(directory.get_uri("a b.jpg")) == b"a b.jpg"


def test_a_local_file_is_uploaded_whole(directory, tmp_path_factory):
    file = tmp_path_factory.mktemp("upload") / "large"
    file.write_bytes(bytes(range(256)) * 24_000)  # more than one part of a multipart upload
    directory.upload_file("d/large", file)
    assert directory.read("d/large") == file.read_bytes()


def test_removing_takes_a_file_or_a_subdirectory_and_nothing_else(directory):
    for name in ("_SUCCESS", "d/1.txt", "d/e/2.txt", "dd/3.txt"):
        directory.write(name, b"")
    assert directory.has_key("d") and directory.has_key("_SUCCESS")
    for name in ("d", "_SUCCESS", "absent"):
        directory.remove_key(name)
    assert list_keys(directory) == ["dd/3.txt"]
    assert not directory.has_key("d")
    with pytest.raises(FileNotFoundError):
        directory.read("d/1.txt")


def test_a_conditional_write_needs_the_current_tag(directory):
    first = directory.write_if_match("t/file", b"one", None)
    assert directory.read_with_etag("t/file") == (b"one", first)
    directory.write_if_match("t/file", b"two", first)
    for key, stale in (("t/file", None), ("t/file", first), ("t/absent", first)):
        with pytest.raises(ConflictError):
            directory.write_if_match(key, b"late", stale)
    assert directory.read("t/file") == b"two"
    assert list_keys(directory, "t") == ["t/file"]


@pytest.mark.parametrize("directory", ["disk", "s3", "azure"], indirect=True)
def test_racing_writers_lose_no_update(directory):
    directory.write("log", b"")

    def append(number):
        writer = Directory(directory.url)
        while True:
            data, tag = writer.read_with_etag("log")
            with suppress(ConflictError):
                return writer.write_if_match("log", data + bytes([number]), tag)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(append, range(16)))
    assert sorted(directory.read("log")) == list(range(16))


@pytest.mark.parametrize("name", ["run[1]", "run*", "run?"])
def test_glob_characters_are_literal(directory, name, tmp_path_factory):
    literal, sibling = Directory(directory.get_uri(name)), Directory(directory.get_uri("run1"))
    source = tmp_path_factory.mktemp("upload") / "a[1]"
    source.write_bytes(b"uploaded")
    sibling.write("models/a1.bin", b"sibling")
    assert not literal.has_key("models")
    literal.upload_file("models/a[1].bin", source)
    assert literal.read("models/a[1].bin") == b"uploaded"
    assert list_keys(literal) == ["models/a[1].bin"]
    literal.remove_key("models")
    sibling.remove_key("models/a[1].bin")
    assert list_keys(directory) == ["run1/models/a1.bin"]


@pytest.mark.parametrize("key", ["../victim/a.txt", "models/../../victim", "..", "/victim", "/"])
def test_no_changed_key_leaves_its_directory(directory, key):
    directory.write("victim/a.txt", b"original")
    output_directory = Directory(directory.get_uri("out"))
    for operation, arguments in (
        (output_directory.write, [b""]),
        (output_directory.upload_file, [__file__]),
        (output_directory.write_if_match, [b"", None]),
        (output_directory.remove_key, []),
    ):
        with pytest.raises(InputError, match="must be relative"):
            operation(key, *arguments)
    assert list_keys(directory) == ["victim/a.txt"]
    assert directory.read("victim/a.txt") == b"original"


def test_the_fsspec_filesystem_lists_and_seeks(directory):
    directory.write("d/e/1.txt", b"1")
    directory.write("d/digits.txt", b"0123456789")
    filesystem = directory.filesystem
    entries = filesystem.ls(directory.get_uri("d"), detail=True)
    types = {entry["name"].rpartition("/")[2]: entry["type"] for entry in entries}
    assert types == {"e": "directory", "digits.txt": "file"}
    assert filesystem.isfile(directory.get_uri("d/digits.txt")) and not filesystem.isfile(
        directory.get_uri("d")
    )
    file_location = Directory(directory.get_uri("d/digits.txt"))
    with file_location.filesystem.open(file_location.url, block_size=2) as file:
        file.seek(-3, 2)
        assert file.read() == b"789"


def test_every_failure_of_an_fsspec_driver_is_an_os_error(tmp_path, monkeypatch):
    def raise_driver_error(*arguments, **options):
        raise RuntimeError("HTTP 503")

    directory = Directory(f"memory://{tmp_path.name}")
    directory.write("d/1.txt", b"1")
    for method in ("info", "ls", "cat_file", "pipe_file"):
        monkeypatch.setattr(MemoryFileSystem, method, raise_driver_error)
    for operation in (directory.has_key, directory.list_files, directory.read, directory.remove_key):
        with pytest.raises(UnavailableError, match="HTTP 503"):
            operation("d")
    with pytest.raises(UnavailableError, match="HTTP 503"):
        directory.write("d/2.txt", b"")
