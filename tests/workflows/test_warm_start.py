"""`train --init`, a run's file in `--weights`, and reruns, starting from the runs of released versions."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.numpy
from PIL import Image
from released.make import FIXTURE_DIRECTORY, copy_inputs
from support.command import call_boxscore
from support.in_process_trainer import train_in_process
from support.scores import run_workers_in_threads

import boxscore
from boxscore.artifacts.training_images import load_training_hashes
from boxscore.errors import CheckFailedError, InputError
from boxscore.models.presets import PRESETS
from boxscore.settings.pipelines import load_settings
from boxscore.settings.presets import Preset
from boxscore.settings.train import TrainSettings
from boxscore.storage import Directory
from boxscore.training.parents import inherit_settings, needs_stored_ancestors
from boxscore.training.requested_models import resolve_requested_models
from boxscore.workflows import run_results

VERSIONS = sorted(path.parent.name for path in FIXTURE_DIRECTORY.glob("*/run"))
WEIGHTS = "run/models/tiny/model.safetensors"

pytestmark = pytest.mark.integration


@pytest.fixture(autouse=True)
def version(request, tmp_path, monkeypatch):
    """Change to a directory with the dataset `labelled` and the `run` that a released version trained."""
    copy_inputs(workspace := tmp_path / "workspace")
    shutil.copytree(FIXTURE_DIRECTORY / getattr(request, "param", "0.3.0") / "run", workspace / "run")
    monkeypatch.chdir(workspace)
    train_in_process(monkeypatch)
    run_workers_in_threads(monkeypatch)


def query_rows(results, sql):
    return [tuple(row.values()) for row in boxscore.query(results, sql).to_pylist()]


def edit_card(**fields):
    path = Path("run/models/tiny/model.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def write_dataset_with_new_class(directory, excluded_images=()):
    """Copy `labelled` without `excluded_images`, and add ten images of the class `amber`."""
    shutil.copytree("labelled", directory, ignore=shutil.ignore_patterns(*excluded_images))
    labels = Path(directory, "boxes.csv")
    lines = [line for line in labels.read_text().splitlines() if line.split(",")[0] not in excluded_images]
    for index in range(10):
        image, box = Image.new("RGB", (64, 64)), (4 * index, 40 - 4 * index, 4 * index + 20, 60 - 4 * index)
        image.paste("orange", box)
        image.save(f"{directory}/amber{index}.jpg")
        lines.append(",".join(map(str, [f"amber{index}.jpg", "amber", *box])))
    labels.write_text("\n".join(lines))


@pytest.mark.parametrize("version", VERSIONS, indirect=True)
def test_the_plan_has_the_old_model_and_input_size_and_a_shorter_schedule(version):
    write_dataset_with_new_class("more")
    plan = boxscore.train("more", init="run", dry_run=True)
    assert "tiny: input 64×64, 8 epochs, batch 8" in plan
    assert plan.endswith(f"tiny starts from {Path('run').resolve()}; it adds amber.")


def test_a_time_limited_schedule_and_the_split_options_are_inherited(capsys):
    edit_card(recipe=boxscore.load("run").card.recipe | {"epochs": 100_000, "time_limit": 10})
    settings = Path("run/settings.yaml")
    settings.write_text(settings.read_text().replace("split_by: null", "split_by: video"))
    with pytest.raises(InputError, match="--split-by video matches no path"):
        boxscore.train("labelled", init="run", dry_run=True)
    assert "split_by='video' is inherited" in capsys.readouterr().err
    plan = call_boxscore("train", "labelled", "--init=run", "--split-by=", "--dry-run").stdout
    assert "tiny: input 64×64, 8 epochs" in plan  # a fifth of those in its history


def test_flags_override_the_inherited_settings():
    plan = boxscore.train("labelled", init="run", epochs=3, size=96, drop_classes="red", dry_run=True)
    assert "tiny: input 96×96, 3 epochs" in plan and plan.endswith("; it drops red.")
    plan = boxscore.train("labelled", init="run", weights="random", dry_run=True)
    assert "starts from" not in plan


@pytest.mark.parametrize("version", ["0.1.0"], indirect=True)
def test_a_model_continues_from_its_parent_and_its_run_records_the_ancestors(version):
    edit_card(origin={"source": "hub", "licence": "cc-by-nc-4.0"})
    old_splits = dict(query_rows("run", "SELECT content_hash, split FROM manifest"))
    [(image, removed_hash), *_] = query_rows(
        "run", "SELECT image, content_hash FROM manifest WHERE split = 'train'"
    )
    write_dataset_with_new_class("more", [image])
    settings = {"init": "run", "out": "second", "split_seed": 1}
    assert "cc-by-nc-4.0, forbids commercial use" in boxscore.train("more", **settings, dry_run=True)
    boxscore.train("more", **settings)

    card = boxscore.load("second").card
    assert (card.classes, card.origin.parent_model_id) == (["amber", "blue", "red"], "59441c45322cee2e")
    assert "cc-by-nc-4.0, forbids commercial use" in Path("second/report.html").read_text()
    old, new = (
        safetensors.numpy.load_file(f"{run}/models/tiny/model.safetensors") for run in ("run", "second")
    )
    key = "backbone.body.bn1.running_mean"  # it is frozen, so only the parent can have set it
    assert old[key].any() and (new[key] == old[key]).all()
    new_splits = dict(query_rows("second", "SELECT content_hash, split FROM manifest"))
    assert old_splits.items() - new_splits.items() == {(removed_hash, "train")}
    assert boxscore.train("more", **settings, dry_run=True) == "Nothing is left to train."

    shutil.rmtree("run")
    assert (
        removed_hash
        in load_training_hashes(Directory("scores"), card.model_id, Directory("second")).to_pylist()
    )
    plan = boxscore.train("more", init="second", dry_run=True)
    assert f"{card.recipe['epochs']} epochs" in plan and "derive from hub, whose licence" in plan
    shutil.rmtree("second/_work")
    with pytest.raises(InputError, match=r"training images of tiny in .*second are unknown"):
        boxscore.train("more", init="second", dry_run=True)


def test_overwrite_keeps_the_ancestors_of_a_model_that_it_does_not_request():
    edit_card(origin={"source": "random", "parent_model_id": "parent"})
    for models, expected in [("tiny", False), ("resnet18", True)]:
        settings = load_settings(
            TrainSettings, "tiny.yaml", {"models": models, "weights": [], "overwrite": True}
        )
        requested_models = resolve_requested_models(settings, run := Directory("run"))
        assert needs_stored_ancestors(settings, requested_models, run) == expected


def test_a_custom_preset_with_a_builtin_name_is_rebuilt(monkeypatch):
    network = boxscore.load("run").card.network
    builtin = Preset(**{name: network[name] for name in ("backbone", "cut_after", "head")})
    monkeypatch.setitem(PRESETS, "tiny", builtin)
    assert inherit_settings(TrainSettings(init="run")).presets["tiny"].recipe.learning_rate == 0.02


def test_a_run_cannot_be_initialized_from_itself():
    for settings in ({"init": "run"}, {"weights": WEIGHTS}):
        with pytest.raises(InputError, match=r"is the run that training starts from.*another --out"):
            boxscore.train("tiny.yaml", **settings, overwrite=True)


def test_weights_takes_the_file_of_a_run_or_a_copy_of_it(capsys):
    assert "tiny starts from" in boxscore.train("tiny.yaml", out="second", weights=WEIGHTS, dry_run=True)
    shutil.copy(WEIGHTS, "copy.safetensors")
    assert "tiny: input" in boxscore.train(
        "tiny.yaml", out="second", weights="copy.safetensors", dry_run=True
    )
    assert "its training images may be evaluated as unseen" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("tiny.yaml", "is not a safetensors file"),
        ("other.safetensors", "does not match backbone='test_resnet"),
        (WEIGHTS, "no tensor backbone"),
    ],
)
def test_weights_that_do_not_fit_fail_the_dry_run(file, message):
    safetensors.numpy.save_file({"bias": safetensors.numpy.load_file(WEIGHTS)["mean"]}, "other.safetensors")
    with pytest.raises(InputError, match=f"test_resnet cannot be trained: .*{message}"):
        boxscore.train("labelled", models="test_resnet", weights=file, dry_run=True)


def test_the_plan_shows_the_restrictive_licence_of_hub_weights(monkeypatch):
    monkeypatch.setattr("boxscore.models.weights.fetch_hub_file", lambda *arguments: b"weights")
    settings = {"models": "resnet18.fb_ssl_yfcc100m_ft_in1k", "epochs": 1, "dry_run": True}
    assert boxscore.train("labelled", **settings).endswith("cc-by-nc-4.0, forbids commercial use.")
    assert "licence" not in boxscore.train("labelled", **settings, weights="random")


@pytest.mark.parametrize("version", ["0.1.0"], indirect=True)
def test_a_model_with_earlier_defaults_is_kept_only_by_its_own_command(version):
    assert boxscore.train("tiny.yaml", dry_run=True) == "Nothing is left to train."
    assert "tiny: input" in boxscore.train("tiny.yaml", overwrite=True, dry_run=True)
    Path("changed.yaml").write_text(Path("tiny.yaml").read_text().replace("0.02", "0.03"))
    for pipeline, settings in [
        ("tiny.yaml", {"seed": 1}),
        ("tiny.yaml", {"weights": []}),
        ("changed.yaml", {}),
    ]:
        with pytest.raises(InputError, match="different recipe"):
            boxscore.train(pipeline, **settings, dry_run=True)


def test_score_refuses_a_run_that_was_killed_between_its_ranking_and_its_checks(monkeypatch):
    def interrupt_checks(*arguments):
        raise KeyboardInterrupt

    settings = {
        "init": "run",
        "out": "second",
        "epochs": 1,
        "checks": {"empty": "FROM summary WHERE map > 1"},
    }
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(run_results, "run_checks", interrupt_checks)
        boxscore.train("labelled", **settings)
    assert query_rows("second", "SELECT DISTINCT model FROM summary WHERE best") == [("tiny",)]
    with pytest.raises(CheckFailedError, match="The check 'empty' has not run"):
        boxscore.score("new", run="second", out="scores", dry_run=True)
    boxscore.train("labelled", **settings)
    assert "images to score" in boxscore.score("new", run="second", out="scores", dry_run=True)
