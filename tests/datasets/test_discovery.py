"""Listing, format detection, pairing, and incremental manifests."""

import zipfile

import pytest
from support.formats import SIZE, WRITERS, ParsedDataset, build_voc_xml, encode_seeded_image, write_files

from boxscore.artifacts.tables import read_table
from boxscore.core.images import ImageMetadata
from boxscore.datasets import build_manifest, build_source_from_manifest, discover_source
from boxscore.errors import InputError
from boxscore.settings.data import DataSettings, InspectSettings
from boxscore.storage import Directory
from boxscore.workflows.inspect import inspect

CAT, DOG = ("cat", 10, 20, 50, 60), ("dog", 0, 0, 100, 40)


def list_images(data, outputs=(), **options):
    return discover_source(DataSettings(data=data, **options), outputs=outputs).entries["image"].to_pylist()


@pytest.fixture
def calls(monkeypatch):
    """The keys that have been listed and read."""
    seen = {"iter_files": [], "read": []}
    for method, keys in seen.items():
        original = getattr(Directory, method)
        monkeypatch.setattr(
            Directory,
            method,
            lambda directory, key="", keys=keys, original=original: (
                keys.append(key) or original(directory, key)
            ),
        )
    return seen


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("empty", {}, "contains no image"),
        ("set/a.jpg", {}, "single file"),
        ("cut.zip", {}, "not a complete ZIP"),
        ("set", {"include": "b/**"}, "matches --include"),
        ("set", {"format": "coco"}, "Looked for COCO JSON"),
        ("set", {"annotations": "absent.json"}, "matches no file"),
        ("set", {"annotations": "notes.csv"}, "Looked for"),
    ],
)
def test_invalid_arguments_raise_input_error(tmp_path, data, options, message):
    write_files(tmp_path, {"set/a.jpg": None, "set/notes.csv": "a,b", "empty/.keep": "", "cut.zip": "PK"})
    with pytest.raises(InputError, match=message):
        list_images(tmp_path / data, **options)


def test_a_missing_bucket_raises_input_error(s3):
    with pytest.raises(InputError, match="no bucket 'absent'"):
        list_images("s3://absent/photos")


def test_outputs_runs_and_hidden_files_are_excluded(tmp_path):
    others = [
        "._a.jpg",
        ".cache/a.jpg",
        "__MACOSX/a.jpg",
        "drawn/a.jpg",
        "old/run/drawn/a.jpg",
        "_work/a.jpg",
    ]
    markers = {
        "old/run/settings.yaml": "",
        "old/run/_SUCCESS": "",
        "spark/_SUCCESS": "",
        "cam/settings.yaml": "",
    }
    write_files(tmp_path, dict.fromkeys([*others, "cam/a.jpg", "drawn2/a.jpg", "spark/a.jpg"]) | markers)
    assert list_images(tmp_path, [Directory(tmp_path / "drawn")]) == [
        "cam/a.jpg",
        "drawn2/a.jpg",
        "spark/a.jpg",
    ]


def test_other_files_among_unlabelled_images_are_not_labels(tmp_path):
    others = {"a.txt": "A cat on a mat", "log.csv": "file,time\na.jpg,3", "camera.json": {"images": 1}}
    dataset = ParsedDataset(write_files(tmp_path, {"a.jpg": None} | others))
    assert (dataset.source.format, dataset.splits, dataset.problem_kinds) == (
        "images",
        {"a.jpg": "unlabelled"},
        ["unknown_file"] * 3,
    )


def test_zip_members_that_are_corrupt_or_escape_the_root_are_skipped(tmp_path):
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        for name in ("set\\a.jpg", "set/b.jpg", "set/../../c.jpg", "__MACOSX/set/._a.jpg"):
            archive.writestr(name, encode_seeded_image(name))
    packed = (tmp_path / "set.zip").read_bytes()
    (tmp_path / "set.zip").write_bytes(packed.replace(encode_seeded_image("set/b.jpg")[-40:], bytes(40)))
    dataset = ParsedDataset(tmp_path / "set.zip")
    assert ([*dataset.rows], dataset.problem_kinds) == (["a.jpg"], ["unreadable_image"])


def write_zip_without_utf8_flag(path, name):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("#" * len(name), encode_seeded_image(0))
        archive.writestr("boxes.csv", "caf\xe9.jpg,cat,10,20,50,60")
    path.write_bytes(path.read_bytes().replace(b"#" * len(name), name))
    return path


@pytest.mark.parametrize("name", ["caf\xe9.jpg", "cafe\u0301.jpg"])
def test_names_in_a_zip_are_utf8_without_the_utf8_flag(tmp_path, name):
    assert ParsedDataset(write_zip_without_utf8_flag(tmp_path / "set.zip", name.encode())).boxes == {
        name: [CAT]
    }


def test_non_utf8_names_in_a_zip_are_rejected(tmp_path):
    with pytest.raises(InputError, match=r"caf\\x82\.jpg is not UTF-8. Unpack it"):
        ParsedDataset(write_zip_without_utf8_flag(tmp_path / "set.zip", "caf\xe9.jpg".encode("cp437")))


def test_labels_may_be_a_zip_among_the_images(tmp_path):
    with zipfile.ZipFile(tmp_path / "labels.zip", "w") as archive:
        archive.writestr("a.xml", build_voc_xml(CAT))
    assert ParsedDataset(
        write_files(tmp_path, {"a.jpg": None}), annotations=tmp_path / "labels.zip"
    ).boxes == {"a.jpg": [CAT]}


def test_equal_stems_are_distinguished_by_nfd_directory_names(tmp_path):
    files = {"cafe\u0301/a.jpg": None, "the\u0301/a.jpg": None, "x.csv": "th\xe9/a.jpg,cat,10,20,50,60"}
    assert [*ParsedDataset(write_files(tmp_path, files)).boxes.values()] == [None, [CAT]]


@pytest.mark.parametrize("name", WRITERS)
def test_include_narrows_the_listing_and_still_finds_the_right_labels(tmp_path, calls, name):
    labelled = {
        "images/north/1.jpg": (SIZE, [DOG]),
        "images/north/2.jpg": (SIZE, [DOG]),
        "images/south/1.jpg": (SIZE, [CAT]),
    }
    write_files(
        tmp_path,
        dict.fromkeys([*labelled, "images/south/2.jpg", "images/south/x/3.jpg"]) | WRITERS[name](labelled),
    )
    dataset = ParsedDataset(tmp_path, include="images/south/*.jpg")
    assert (dataset.boxes, dataset.problem_kinds) == (
        {"images/south/1.jpg": [CAT], "images/south/2.jpg": None},
        [],
    )
    assert set(calls["iter_files"]) <= {"images/south", "annotations", "labels"}


@pytest.mark.parametrize(
    ("glob", "expected"),
    [
        ("*.jpg", "a"),
        ("**/*.jpg", "abc"),
        ("x", "bc"),
        ("./x/**", "bc"),
        ("x/*/[bc].jp?", "c"),
        ("**/[!a].jpg", "bc"),
    ],
)
def test_globs(tmp_path, glob, expected):
    write_files(tmp_path, dict.fromkeys(["a.jpg", "x/b.jpg", "x/y/c.jpg"]))
    assert "".join(image[-5] for image in list_images(tmp_path, include=glob)) == expected


def test_the_first_of_several_formats_is_used_and_logged(tmp_path, capsys):
    write_files(tmp_path, {"a.jpg": None, "a.xml": build_voc_xml(CAT), "x.csv": "a.jpg,dog,0,0,100,40"})
    assert ParsedDataset(tmp_path).boxes == {"a.jpg": [CAT]}
    stderr = capsys.readouterr().err
    assert "voc labels for 1" in stderr and "not used: csv" in stderr
    assert ParsedDataset(tmp_path, format="csv").boxes == {"a.jpg": [DOG]}
    assert ParsedDataset(tmp_path, format="images").boxes == {"a.jpg": None}


@pytest.mark.parametrize("annotations", ["elsewhere", "elsewhere/a.xml", "data/second"])
def test_conflicting_label_directories_raise_until_one_is_selected(tmp_path, annotations):
    label_files = {
        "data/first/a.xml": build_voc_xml(CAT),
        "data/second/a.xml": build_voc_xml(DOG),
        "elsewhere/a.xml": build_voc_xml(DOG),
    }
    write_files(tmp_path, {"data/images/a.jpg": None} | label_files)
    with pytest.raises(InputError, match="--annotations"):
        ParsedDataset(tmp_path / "data")
    assert ParsedDataset(tmp_path / "data", annotations=tmp_path / annotations).boxes == {
        "images/a.jpg": [DOG]
    }


def test_labels_that_match_two_images_raise(tmp_path):
    with pytest.raises(InputError, match=r"match both one/a\.jpg and two/a\.jpg"):
        ParsedDataset(
            write_files(tmp_path, {"one/a.jpg": None, "two/a.jpg": None, "x.csv": "a.jpg,1,2,30,40"})
        )


def test_a_label_file_is_not_paired_with_an_equal_stem_in_another_split(tmp_path):
    dataset = ParsedDataset(
        write_files(tmp_path, {"train/b.jpg": None, "train/a.xml": build_voc_xml(CAT), "val/a.jpg": None})
    )
    assert (dataset.boxes["val/a.jpg"], dataset.problem_kinds) == (None, ["no_image"])


@pytest.mark.parametrize("name", ["voc", "csv"])
def test_only_what_changed_is_fetched_again(tmp_path, calls, name):
    labelled = {f"images/{stem}.jpg": (SIZE, [("cat", 10, 20, 150, 60)]) for stem in "abc"}
    first = ParsedDataset(write_files(tmp_path, dict.fromkeys(labelled) | WRITERS[name](labelled)))
    labels = WRITERS[name](labelled | {"images/b.jpg": (SIZE, [DOG, CAT])})
    changed = {key: text for key, text in labels.items() if text != WRITERS[name](labelled)[key]}
    settings = DataSettings(
        data=write_files(tmp_path, changed | {"images/c.jpg": encode_seeded_image(1, (200, 80))})
    )
    source = discover_source(settings)
    assert source.entries["labels_version"][0] == first.manifest["labels_version"][0]
    calls["read"].clear()
    rebuilt = build_manifest(source, settings, previous=first.manifest, previous_problems=first.problems)
    assert [key for key in calls["read"] if key.endswith(".jpg")] == ["images/c.jpg"]
    fresh = ParsedDataset(tmp_path)
    assert rebuilt == (fresh.manifest, fresh.problems)


def test_only_some_unlabelled_images_are_fetched(tmp_path, calls):
    settings = DataSettings(
        data=write_files(
            tmp_path, {f"{index}.jpg": None for index in range(9)} | {"0.xml": build_voc_xml(CAT)}
        )
    )
    manifest, _ = build_manifest(discover_source(settings), settings, unlabelled_limit=3)
    assert (len(manifest), manifest["content_hash"].null_count, len(calls["read"])) == (9, 5, 5)
    source = build_source_from_manifest(Directory(tmp_path), manifest)
    assert source.annotation_reader.read(source.entries.to_pylist()[0], ImageMetadata(*SIZE)) == (
        manifest["objects"][0].as_py(),
        [],
    )
    assert (
        build_manifest(discover_source(settings), settings, previous=manifest, unlabelled_limit=3)[0]
        == manifest
    )
    assert len(calls["read"]) == 5


def test_inspect_prints_and_writes(tmp_path):
    files = {"a.xml": build_voc_xml(CAT, ("\x9bdog", 0, 0, 120, 40)), "b.xml": build_voc_xml(), "d.jpg": b""}
    data = write_files(tmp_path, dict.fromkeys(["a.jpg", "b.jpg", "c.jpg"]) | files)
    result = inspect(InspectSettings(data=data, out=data / "checked"))
    lines = [" ".join(line.split()) for line in str(result).splitlines()]
    assert lines[:2] == ["Format: voc", "3 images: 1 with objects, 1 background, 1 unlabelled"]
    assert {"cat 1 1 0 0", r"\x9bdog 1 1 0 0", "unreadable_image skipped 1 d.jpg: the file is empty"} <= set(
        lines
    )
    assert read_table(Directory(data / "checked"), "manifest") == result.manifest
    assert read_table(Directory(data / "checked"), "problems") == result.problems
    assert (data / "checked/report.html").exists()
    assert inspect(InspectSettings(data=data, out=data)) == result


def test_inspect_does_not_overwrite_a_run(tmp_path):
    write_files(
        tmp_path, {"data/a.jpg": None, "run/settings.yaml": "", "run/manifest/000000.parquet": "original"}
    )
    with pytest.raises(InputError, match="contains a run"):
        inspect(InspectSettings(data=tmp_path / "data", out=tmp_path / "run"))
    assert (tmp_path / "run/manifest/000000.parquet").read_text() == "original"


def test_the_manifest_is_sorted_when_new_images_fall_between_old_ones(tmp_path):
    before = ParsedDataset(write_files(tmp_path, {"a.jpg": None, "c.jpg": None}))
    settings = DataSettings(data=write_files(tmp_path, {"b.jpg": None}))
    manifest, _ = build_manifest(discover_source(settings), settings, previous=before.manifest)
    assert manifest["image"].to_pylist() == ["a.jpg", "b.jpg", "c.jpg"]
