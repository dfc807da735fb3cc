import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from support.command import CHECKOUT, run_boxscore

from boxscore.settings.pipelines import list_builtin_pipelines, load_settings
from boxscore.workflows.dispatch import SETTINGS_BY_COMMAND

HEAVY_PACKAGES = {"numpy", "pyarrow", "ray", "timm", "torch"}
PIPELINES = {
    "misspelt.yaml": "data: photos\nepohcs: 3",
    "broken.yaml": "models: [a",
    "recipe.yaml": "presets: {mine: {backbone: resnet18, recipe: {efort: 2}}}",
    "backbone.yaml": "data: photos\nmodels: mine\npresets: {mine: {backbone: convnext_tinny}}",
    "sprites.yaml": "synth: {cuont: 9}",
}


@pytest.fixture
def workspace(tmp_path):
    for name in ("empty", "photos", "run/models/resnet18"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "run/models/resnet18/model.json").touch()
    Image.new("RGB", (9, 9)).save(tmp_path / "photos/a.jpg")
    for name, text in PIPELINES.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def assert_rejected(result, *expected_text):
    assert result.returncode == 2
    assert result.stdout == ""
    assert "Traceback" not in result.stderr
    assert all(text in result.stderr.splitlines()[-1] for text in expected_text), result.stderr


def parse_imported_packages(result):
    """Return the packages that a command imported, from its PYTHONPROFILEIMPORTTIME output."""
    packages = set(re.findall(r"^import time:.*\| +(\w+)$", result.stderr, re.MULTILINE))
    assert "boxscore" in packages
    return packages


@pytest.mark.parametrize(
    ("command_line", "expected_text"),
    [
        ("trian photos", ["No such command 'trian'"]),
        ("train nowhere", ["nowhere does not exist", "must be a directory"]),
        ("train fast.yaml", ["No data was given", "--data"]),
        ("train photos --epoch 3", ["--epochs"]),
        ("train photos --epochs many", ["'epochs'", "'many'"]),
        ("train misspelt.yaml", ["'epohcs' in misspelt.yaml", "Did you mean 'epochs'"]),
        ("train recipe.yaml", ["'presets.mine.recipe.efort' in recipe.yaml", "Did you mean 'effort'"]),
        ("train sprites.yaml", ["'cuont' in synth", "Did you mean 'count'"]),
        ("train broken.yaml", ["broken.yaml is not valid YAML"]),
        ("train gone.yaml", ["pipeline file gone.yaml does not exist", "demo.yaml"]),
        ("score photos", ["--run is required", "--run RUN"]),
        ("score photos --run gone", ["gone does not exist", "--out directory of train"]),
        ("score photos --run run --models resnet50", ["no model 'resnet50'", "resnet18"]),
        ("inspect photos --format pascal", ["'pascal'", "voc"]),
        ("inspect s3://me:secret@bucket/photos", ["credentials"]),
        ("export run", ["'out' is missing", "The directory for the exported"]),
        ("query gone FROM", ["gone does not exist"]),
    ],
)
def test_invalid_arguments_are_rejected_before_heavy_imports(workspace, command_line, expected_text):
    original_paths = set(workspace.iterdir())
    result = run_boxscore(*command_line.split(), cwd=workspace, PYTHONPROFILEIMPORTTIME="1")
    assert not parse_imported_packages(result) & HEAVY_PACKAGES
    assert_rejected(result, *expected_text)
    assert set(workspace.iterdir()) == original_paths


@pytest.mark.parametrize(
    ("command_line", "expected_text"),
    [
        ("empty", ["contains no image", "Check the path"]),
        ("photos", ["no labels", "Searched for", "--annotations"]),
        ("photos --models resnet-18", ["Unknown model 'resnet-18'", "Did you mean 'resnet18'"]),
        ("backbone.yaml", ["Unknown model 'convnext_tinny'", "Did you mean 'convnext_tiny'"]),
        ("photos --weights resnet18=gone.pt", ["no file gone.pt"]),
    ],
)
@pytest.mark.integration
def test_invalid_input_prints_one_message_and_writes_nothing(workspace, command_line, expected_text):
    assert_rejected(run_boxscore("train", *command_line.split(), cwd=workspace), *expected_text)
    assert not (workspace / "runs").exists()


def test_a_wrong_bucket_or_key_is_named(s3, tmp_path):
    assert_rejected(run_boxscore("train", "s3://no-such-bucket/pets", cwd=tmp_path), "no-such-bucket")
    assert_rejected(run_boxscore("train", f"s3://{s3.bucket}/nothing", cwd=tmp_path), "contains no image")
    result = run_boxscore("train", f"s3://{s3.bucket}/pets", cwd=tmp_path, AWS_SECRET_ACCESS_KEY="wrong")
    assert_rejected(result, "AWS_")


def test_a_flag_overrides_a_builtin_pipeline_in_any_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = load_settings(SETTINGS_BY_COMMAND["train"], "pipelines/oxford_pets.yaml", {"data": "mine"})
    assert (settings.data, settings.models) == ("mine", ["mobilenetv2", "resnet50", "xception"])


@pytest.mark.parametrize("name", list_builtin_pipelines())
def test_every_builtin_pipeline_is_valid(name):
    assert load_settings(
        SETTINGS_BY_COMMAND["score" if "scoring" in name else "train"], name, {}
    ).model_fields_set


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["jobs/train_all.py", "--help"], "--no-flip"),
        (["jobs/score.py", "--help"], "--min-score"),
        (["-m", "boxscore", "models"], "classic-mobilenetv2"),
    ],
)
def test_help_imports_no_heavy_package(arguments, expected_text):
    command = [sys.executable, "-X", "importtime", *arguments]
    result = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, check=True)
    assert expected_text in result.stdout
    assert not parse_imported_packages(result) & HEAVY_PACKAGES


@pytest.mark.parametrize(
    ("command_line", "expected_completions"),
    [
        ("boxscore s", ["schema", "score", "synth"]),
        ("boxscore train --ep", ["--epochs"]),
        ("boxscore train --rank-by m", ["map", "mean_iou"]),
        ("boxscore train fa", ["fast.yaml"]),
        ("boxscore train --models xception,resn", ["xception,resnet18", "xception,resnet50"]),
        ("boxscore score --run run --models r", ["resnet18"]),
        ("boxscore train ph", ["files"]),
        ("boxscore score photos --out em", ["files"]),
    ],
)
def test_bash_completes(workspace, command_line, expected_completions):
    [line] = re.findall(r"`(eval .*bash_source.*)`", (CHECKOUT / "docs/settings.md").read_text())
    script = f"""{line}
        compopt() {{ echo files; }}  # how a function asks for file names; it needs a terminal
        COMP_WORDS=({command_line}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
        $(complete -p boxscore | grep -o '_boxscore[a-z_]*') boxscore
        echo "${{COMPREPLY[@]}}"
    """
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    output = subprocess.check_output(["bash", "-c", script], cwd=workspace, env=environment, text=True)
    assert output.split() == expected_completions
