"""Ray Data and Ray Train on a private Ray."""

import hashlib
import json
import os
from pathlib import Path

import pytest
from support.training import TINY

import boxscore
from boxscore.errors import BoxscoreError
from boxscore.runtime import cluster

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("private_ray")]


@pytest.fixture(scope="module")
def private_ray():
    with cluster.manage_ray_lifecycle():
        cluster.connect_to_ray()
        yield


def create_recording_worker(directory, deleted_image):
    """Return a worker function that records its images and weights, and that crashes once in epoch 2."""

    def hash_tensors(tensors):
        return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()

    def train_worker(job, *arguments):
        from boxscore.training import distributed, loop

        epochs, fit_model, evaluate_block = [], loop.fit_model, loop.evaluate_block

        class RecordingStep(loop.TrainingStep):
            def __call__(self, images, *arguments):
                epochs[-1]["train"] += [hash_tensors([image]) for image in images]
                return super().__call__(images, *arguments)

        def record_block(*arguments):
            epochs[-1]["evaluated"] += arguments[-1].rows["image"].to_pylist()
            return evaluate_block(*arguments)

        def train_one_epoch(state, *arguments, train_one_epoch=loop.train_one_epoch):
            if state.history and arguments[3].rank == 1 and not (directory / "crashed").exists():
                (directory / "crashed").touch()
                os._exit(1)
            epochs.append({"train": [], "evaluated": []})
            return train_one_epoch(state, *arguments)

        def fit_and_record(state, config, splits, context, *arguments):
            fit_model(state, config, splits, context, *arguments)
            record = {"epochs": epochs, "weights": hash_tensors(state.network.state_dict().values())}
            (directory / f"{context.rank}.json").write_text(json.dumps(record))

        deleted_image.unlink(missing_ok=True)
        loop.TrainingStep, loop.evaluate_block = RecordingStep, record_block
        loop.train_one_epoch, loop.fit_model = train_one_epoch, fit_and_record
        distributed._train_worker(job, *arguments)

    return train_worker


def test_two_workers_stream_disjoint_shards_through_a_crash_and_a_deleted_image(
    tmp_path, monkeypatch, capsys
):
    boxscore.synth(data := tmp_path / "data", count=150)
    boxscore.inspect(data, out=tmp_path / "inspected")
    rows = boxscore.query(tmp_path / "inspected", "FROM manifest ORDER BY image").to_pylist()
    train, val = ([row["image"] for row in rows if row["split"] == split] for split in ("train", "val"))
    settings = {"weights": "random", "epochs": 3, "size": 64, "workers": 2, "cache": "never"}
    settings |= {"presets": {"mine": {"backbone": TINY}}, "models": "mine"}
    worker = create_recording_worker(tmp_path, Path(data, train[0]))
    monkeypatch.setattr("boxscore.training.distributed._train_worker", worker)
    boxscore.train(data, out=tmp_path / "run", **settings)

    log = capsys.readouterr().err
    assert log.count("mine: retrying") == log.count("mine: resuming after epoch 1") == 1
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert first["weights"] == second["weights"]
    for a, b in zip(first["epochs"], second["epochs"], strict=True):
        assert not {*a["train"]} & {*b["train"]}
        assert len({*a["train"], *b["train"]}) >= len(train) - 2  # the deleted one, and an odd one
        assert sorted(image for image in a["evaluated"] + b["evaluated"] if image in val) == val
    assert {*first["epochs"][0]["train"]} != {*first["epochs"][1]["train"]}
    problems = boxscore.query(tmp_path / "run", "SELECT path, kind FROM problems WHERE action = 'skipped'")
    assert problems.to_pylist() == [{"path": train[0], "kind": "missing_image"}]


def test_a_diverging_model_fails_without_a_restart(tmp_path, capsys):
    boxscore.synth(tmp_path / "data", count=60)
    settings = {"weights": "random", "epochs": 2, "size": 64, "workers": 1, "models": "mine"}
    presets = {"mine": {"backbone": TINY, "recipe": {"learning_rate": 1e30}}}
    with pytest.raises(BoxscoreError, match=r"^mine failed: train_loss=(nan|inf) in epoch 1"):
        boxscore.train(tmp_path / "data", out=tmp_path / "run", presets=presets, **settings)
    assert "retrying" not in capsys.readouterr().err
