"""Failed reads, links and changed versions, in the manifest that `inspect`, `train` and `evaluate` build."""

import json
import os
import shutil

import pyarrow as pa
import pytest
from support.blocks import build_voc_xml, encode_test_image, generate_box, write_images
from support.permissions import deny_listing
from support.proxy import shorten_retries, start_s3_proxy

import boxscore
from boxscore.artifacts.schemas import Problem, build_problem_table
from boxscore.core.arrow import with_column
from boxscore.datasets import build_manifest, discover_source
from boxscore.errors import BoxscoreError, InputError
from boxscore.settings.data import DataSettings


@pytest.fixture
def proxy(s3, monkeypatch):
    shorten_retries(monkeypatch)
    with start_s3_proxy(s3.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy


def write_dataset(location, image_count=3):
    data = write_images(location, range(image_count))
    for index in range(image_count):
        data.write(f"{index}.xml", build_voc_xml(generate_box(index)))
    return data


def read_manifest(location, previous=(None, None)):
    settings = DataSettings(data=str(location))
    return build_manifest(
        discover_source(settings), settings, previous=previous[0], previous_problems=previous[1]
    )


def list_images(location, **settings):
    return discover_source(DataSettings(data=location, **settings)).entries["image"].to_pylist()


@pytest.mark.parametrize("suffix", [".png", "1.xml"])
def test_a_denied_read_stops_inspect_and_names_the_permission(proxy, bucket, tmp_path, suffix):
    data = write_dataset(bucket)
    proxy.fault = lambda method, path: "AccessDenied" if path.endswith(suffix) else None
    with pytest.raises(BoxscoreError, match=rf"{suffix}.*s3:GetObject") as raised:
        boxscore.inspect(data.url, out=tmp_path / "out")
    assert (raised.value.exit_status, (tmp_path / "out").exists()) == (1, False)


def test_an_archived_image_is_omitted_until_restored_but_never_loses_its_row(proxy, bucket):
    def inject_archived_error(method, path):
        return "InvalidObjectState" if path.endswith("1.png") else None

    data = write_dataset(bucket)
    proxy.fault = inject_archived_error
    manifest, problems = first = read_manifest(data)
    assert (manifest["image"].to_pylist(), problems["kind"].to_pylist()) == (["0.png", "2.png"], ["archived"])
    proxy.fault = lambda method, path: None
    manifest, problems = restored = read_manifest(data, first)
    assert (len(manifest), len(problems)) == (3, 0)
    data.write("1.png", encode_test_image(generate_box(11)))
    proxy.fault = inject_archived_error
    with pytest.raises(BoxscoreError, match="Restore the archived object"):
        read_manifest(data, restored)


def test_labels_that_release_0_3_0_failed_to_read_are_repaired(tmp_path):
    manifest, _ = expected = read_manifest(write_dataset(tmp_path))
    objects = pa.array([None, *manifest["objects"].to_pylist()[1:]], manifest["objects"].type)
    detail = "0.xml: Access Denied; the image counts as unlabelled"
    problems = build_problem_table([Problem("0.png", "unreadable_labels", "skipped", detail)])
    assert read_manifest(tmp_path, (with_column(manifest, "objects", objects), problems)) == expected


def test_restored_data_with_new_modification_times_keeps_its_rows_and_splits(tmp_path):
    manifest, _ = previous = read_manifest(write_dataset(tmp_path / "data", 12))
    shutil.copytree(tmp_path / "data", tmp_path / "restored", copy_function=shutil.copy)
    restored, problems = read_manifest(tmp_path / "restored", previous)
    changing_columns = ["uri", "version", "labels_version"]
    assert restored.drop_columns(changing_columns) == manifest.drop_columns(changing_columns)
    assert not set(restored["version"].to_pylist()) & set(manifest["version"].to_pylist())
    assert (restored["uri"][0].as_py(), len(problems)) == (f"{tmp_path}/restored/0.png", 0)


def test_an_unreadable_directory_stops_inspect_unless_it_is_not_input(tmp_path, monkeypatch):
    for directory in ("public", "private", ".cache/private"):
        write_images(tmp_path / directory, [0])
    deny_listing(monkeypatch, "private")
    with pytest.raises(BoxscoreError, match="1 of its directories could not be listed, such as private/"):
        boxscore.inspect(tmp_path)
    assert len(boxscore.inspect(tmp_path, include="public/**").manifest) == 1


def test_each_directory_is_listed_once_under_the_path_with_the_fewest_links(tmp_path):
    data = tmp_path / "data"
    for directory in ("data/z", "data/.store", "outside"):
        write_images(tmp_path / directory, [0])
    for name, target in {"a": "z", "day": tmp_path / "outside", "current": "day", "kept": ".store"}.items():
        (data / name).symlink_to(target)
    assert list_images(data) == ["day/0.png", "kept/0.png", "z/0.png"]


def test_a_linked_image_is_listed_once_and_keeps_its_labels(tmp_path):
    data = tmp_path / "data"
    write_images(tmp_path / "outside", [7])
    write_images(data / "pool", [0, 1]).write("1.xml", build_voc_xml(generate_box(1)))
    (data / "train").mkdir()
    (data / "train/first.xml").write_bytes(build_voc_xml(generate_box(0)))
    for name, target in {"train/first": "data/pool/0", "latest": "data/pool/1", "far": "outside/7"}.items():
        (data / f"{name}.png").symlink_to(tmp_path / f"{target}.png")
    manifest, problems = read_manifest(data)
    assert manifest["image"].to_pylist() == ["far.png", "pool/1.png", "train/first.png"]
    assert [(row["path"], row["kind"]) for row in problems.to_pylist()] == [
        ("latest.png", "duplicate_link"),
        ("pool/0.png", "duplicate_link"),
    ]


def test_a_broken_link_to_a_label_file_is_one_problem(tmp_path):
    write_dataset(tmp_path).remove_key("1.xml")
    os.symlink("absent.xml", tmp_path / "1.xml")
    assert read_manifest(tmp_path)[1]["kind"].to_pylist() == ["unreadable_labels"]


def test_a_file_in_another_encoding_is_rejected_only_if_it_may_hold_labels(tmp_path):
    def encode_coco(index, encoding):
        images = [{"id": 0, "file_name": f"{index}.png"}]
        return json.dumps({"images": images, "annotations": [], "categories": []}).encode(encoding)

    data = write_images(tmp_path, range(2))
    data.write("val.json", encode_coco(1, "utf-16"))
    [problem] = discover_source(DataSettings(data=tmp_path), classes=["red"]).problems.to_pylist()
    assert "Save it as UTF-8" in problem["detail"]
    data.write("train.json", encode_coco(0, "utf-8"))
    with pytest.raises(InputError, match=r"val\.json is not UTF-8"):
        list_images(tmp_path)
    data.write("0.xml", build_voc_xml(generate_box(0)))
    assert list_images(tmp_path, format="voc") == ["0.png", "1.png"]


def test_split_settings_without_effect_are_rejected(tmp_path):
    for index, split in enumerate(("train", "val", "test")):
        write_images(tmp_path / split, [index]).write(f"{index}.xml", build_voc_xml(generate_box(index)))
    with pytest.raises(InputError, match="split_seed=1 have no effect"):
        boxscore.inspect(tmp_path, split_seed=1)
