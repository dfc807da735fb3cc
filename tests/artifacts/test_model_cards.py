"""A model card is validated, describes only its own directory, and verifies its files."""

import json
import shutil

import pytest
from support.blocks import build_model_card, write_images, write_run

import boxscore
from boxscore.artifacts.model_cards import compute_sha256, load_stored_models
from boxscore.errors import InputError
from boxscore.storage import Directory


def update_card(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize(
    "fields",
    [
        {"model_id": "../../victim"},
        {"model_id": ".."},
        {"model_id": ""},
        {"name": "../victim"},
        {"engine": {"file": "../../../victim/keep.txt"}},
        {"sha256": {"/victim": "0"}},
    ],
)
def test_a_card_cannot_address_files_outside_its_directory(tmp_path, fields):
    run, data = write_run(tmp_path / "run"), write_images(tmp_path / "data", [0])
    update_card(tmp_path / "run/models/blocks/model.json", **fields)
    with pytest.raises(
        InputError, match=rf"blocks/model\.json is not a valid model card \({next(iter(fields))}"
    ):
        boxscore.score(data.url, run=run.url, out=tmp_path / "out", overwrite=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "run"]


@pytest.mark.parametrize("has_hashes", [False, True])
@pytest.mark.parametrize("kept_fraction", [0, 0.5])
@pytest.mark.parametrize("file", ["model.json", "model.onnx"])
def test_a_truncated_file_is_named(tmp_path, file, kept_fraction, has_hashes):
    run, data = write_run(tmp_path / "run"), write_images(tmp_path / "data", [0])
    directory = tmp_path / "run/models/blocks"
    if has_hashes:
        graph_hash = compute_sha256((directory / "model.onnx").read_bytes())
        update_card(directory / "model.json", sha256={"model.onnx": graph_hash})
    content = (directory / file).read_bytes()
    (directory / file).write_bytes(content[: int(len(content) * kept_fraction)])
    with pytest.raises(InputError, match=f"blocks/{file} .* --overwrite"):
        boxscore.load(run.url)
    with pytest.raises(InputError, match=f"blocks/{file} "):
        boxscore.score(data.url, run=run.url, out=tmp_path / "out")

    (directory / file).write_bytes(content)
    assert boxscore.score(data.url, run=run.url, out=tmp_path / "out").new == 1


def test_a_valid_graph_that_the_card_does_not_describe_is_refused(tmp_path):
    run = write_run(
        tmp_path, build_model_card("blocks", sha256={"model.onnx": compute_sha256(b"another graph")})
    )
    with pytest.raises(InputError, match=r"model\.onnx .* does not have the SHA-256"):
        boxscore.load(run.url)


def test_truncated_weights_are_named_without_a_recorded_hash(tmp_path):
    import numpy as np
    import safetensors.numpy

    run, weights = write_run(tmp_path), safetensors.numpy.save({"weight": np.zeros(100)})
    run.write("models/blocks/model.safetensors", weights[:-1])
    with pytest.raises(InputError, match=r"model\.safetensors is truncated"):
        load_stored_models(run)["blocks"].read("model.safetensors")


@pytest.mark.parametrize("copy_name", ["blocks_old", "blocks (1)", "blocks/backup", "old/blocks"])
def test_a_copied_card_does_not_describe_the_original_directory(tmp_path, copy_name):
    write_run(tmp_path / "old", build_model_card("blocks", classes=["old", "labels"]))
    write_run(tmp_path / "run")
    shutil.copytree(tmp_path / "old/models/blocks", tmp_path / "run/models" / copy_name)
    [model] = load_stored_models(Directory(tmp_path / "run")).values()
    assert model.card.classes == ["red", "blue"]


def test_equal_weights_from_two_trainings_are_one_model(tmp_path):
    data = write_images(tmp_path / "data", [0])
    runs = [
        write_run(tmp_path / name, build_model_card("blocks", config_id="config", train_seconds=seconds)).url
        for name, seconds in (("first", 1.0), ("second", 2.0))
    ]
    assert boxscore.score(data.url, run=runs, out=tmp_path / "out").new == 1
    assert boxscore.score(data.url, run=runs[1], out=tmp_path / "out").new == 0
