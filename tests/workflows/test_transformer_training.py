"""Training and scoring of DETR, D-FINE and RF-DETR checkpoints through the public API."""

import subprocess
import sys

import numpy as np
import pytest
from support.checkpoints import save_checkpoint
from support.in_process_trainer import train_in_process

import boxscore
from boxscore.artifacts.model_cards import load_stored_models
from boxscore.inference.engines import PackedModel
from boxscore.inference.torch_engine import TorchEngine
from boxscore.storage import Directory

pytestmark = pytest.mark.integration

SCORE_WITHOUT_TORCH = """
import sys
sys.modules["torch"] = sys.modules["transformers"] = None
import boxscore
print(len(boxscore.load(sys.argv[1], "mine").predict(sys.argv[2], min_score=0)))
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    boxscore.synth(directory, count=16, objects=2, width=200, height=140, object_size=30)
    return directory


@pytest.mark.parametrize(("model_type", "tiles"), [("detr", True), ("d_fine", False), ("rf_detr", False)])
def test_checkpoint_is_trained_exported_and_scored(model_type, tiles, data, tmp_path, monkeypatch):
    train_in_process(monkeypatch)
    checkpoint, run = tmp_path / "mine", tmp_path / "run"
    save_checkpoint(model_type, checkpoint)
    (checkpoint / "README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n")
    boxscore.train(data, models=str(checkpoint), size=128, epochs=1, tiles=tiles, out=run)

    stored = load_stored_models(Directory(run))["mine"]
    card = stored.card
    assert (card.origin.source, card.origin.licence) == (str(checkpoint), "cc-by-nc-4.0")
    assert (card.preprocessing.fit == "tiles") == tiles
    shape = (2, card.preprocessing.height, card.preprocessing.width, 3)
    pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    exported = PackedModel.from_stored(stored, on_gpu=False).create_engine()(pixels)
    eager = TorchEngine(stored, "cpu")(pixels)
    assert exported.scores[:, 0].all()
    np.testing.assert_allclose(exported.scores, eager.scores, atol=1e-4)
    np.testing.assert_allclose(exported.boxes[:, 0], eager.boxes[:, 0], atol=0.01)

    if model_type != "d_fine":  # the rest does not depend on the family
        return
    command = [sys.executable, "-c", SCORE_WITHOUT_TORCH, run, next(data.rglob("*.jpg"))]
    assert int(subprocess.run(command, check=True, capture_output=True).stdout) > 0

    checkpoint.rename(tmp_path / "moved")  # a run holds all that a warm start needs
    assert "mine starts from" in str(boxscore.train(data, init=run, out=tmp_path / "next", dry_run=True))
