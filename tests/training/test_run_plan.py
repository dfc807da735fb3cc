import pytest
from support.blocks import build_model_card, write_run
from support.training import TINY, build_uniform_manifest

from boxscore.errors import BoxscoreError
from boxscore.models.presets import resolve_preset
from boxscore.models.weights import load_user_weights
from boxscore.storage import Directory
from boxscore.training import run_plan
from boxscore.training.config import TrainingData
from boxscore.training.requested_models import RequestedModels


@pytest.mark.parametrize("is_pretrained", [False, True])
def test_an_outdated_model_with_unavailable_weights_stops_the_run(tmp_path, monkeypatch, is_pretrained):
    error = BoxscoreError("the download failed")

    def fail_download(name, spec):
        raise error

    def build_jobs(output_directory):
        presets = dict.fromkeys(["a"] if is_pretrained else ["a", "b"], resolve_preset(TINY, {}))
        weights, fetch_errors = load_user_weights(["random"], ["a"]), {"b": error} if is_pretrained else {}
        data = TrainingData(build_uniform_manifest(50, (500, 500), 200))
        plan = run_plan.RunPlan(
            RequestedModels(presets, weights, [], fetch_errors), data, {}, output_directory
        )
        return plan.build_jobs(Directory(tmp_path))

    monkeypatch.setattr(run_plan, "fetch_pretrained_weights", fail_download)
    monkeypatch.setattr(run_plan, "select_value_range", lambda root, images: None)
    assert [job.config.name for job in build_jobs(Directory(tmp_path / "empty"))] == ["a"]
    with pytest.raises(BoxscoreError, match=r"model b .* cannot be replaced.*the download failed"):
        build_jobs(write_run(tmp_path / "run", build_model_card("a"), build_model_card("b")))
