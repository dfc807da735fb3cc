"""The Ray Data path, on a two-CPU Ray with one logical GPU."""

import dataclasses
import os
import shutil
import sys

import pyarrow as pa
import pytest
from support.blocks import build_voc_xml, generate_box, write_images, write_run
from support.fault_injection import FaultInjectingDirectory, double_numbers
from support.trials import read_contents

import boxscore
from boxscore.errors import InputError
from boxscore.inference.engines import PackedModel
from boxscore.runtime import cluster
from boxscore.runtime.executors import RayExecutor, StageConfig, run_stage, select_executor
from boxscore.workflows import score as workflow

pytestmark = pytest.mark.integration

CONFIG = StageConfig(batch_rows=4, seconds_per_row=1e-4)


@pytest.fixture(scope="module")
def private_ray():
    with pytest.MonkeyPatch.context() as patch, cluster.manage_ray_lifecycle():
        patch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
        patch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 2, "GPU": 1}')
        patch.setenv("BOXSCORE_RAY_DATA_MIN_SECONDS", "0")
        cluster.connect_to_ray()
        yield


@pytest.fixture
def named_cluster(private_ray, monkeypatch):
    monkeypatch.setattr(cluster, "has_ray_address", lambda: True)


def test_a_plain_function_runs_in_ray_workers_and_its_error_comes_back(named_cluster):
    batches = run_stage(double_numbers, pa.table({"n": range(50)}), CONFIG)
    result = pa.concat_tables(batches)
    assert sorted(result["n"].to_pylist()) == list(range(0, 100, 2))
    assert os.getpid() not in result["pid"].to_pylist()
    with pytest.raises(InputError) as failure:
        list(run_stage(double_numbers, pa.table({"n": [1000]}), CONFIG))
    assert str(failure.value) == "1000 is too many."


@pytest.mark.parametrize("uses_gpu_actors", [False, True])
def test_ray_gives_the_rows_of_one_machine(private_ray, tmp_path, monkeypatch, uses_gpu_actors):
    data = write_images(tmp_path / "data", range(40))
    data.write("3.xml", build_voc_xml(generate_box(3)))
    data.write("corrupt.png", b"no image")
    data.write("poison.png", data.read("1.png"))
    discover_source, pack = workflow.discover_source, PackedModel.from_stored

    def discover_faulty_source(*arguments, **options):
        return dataclasses.replace(
            discover_source(*arguments, **options), root=FaultInjectingDirectory(data.url)
        )

    def pack_and_hide_the_run(model, on_gpu, compiled):
        """Workers cannot see the driver's disk. The logical GPU's actor runs the CPU engine."""
        packed = pack(model, on_gpu=False)
        shutil.rmtree(model.run.get_uri("models"))
        return packed

    monkeypatch.setattr(workflow, "discover_source", discover_faulty_source)
    monkeypatch.setattr(PackedModel, "from_stored", pack_and_hide_the_run)
    monkeypatch.setattr(RayExecutor, "should_use_gpu", lambda *_: uses_gpu_actors)
    outputs = []
    for on_ray in (False, True):
        monkeypatch.setattr(cluster, "has_ray_address", lambda on_ray=on_ray: on_ray)
        scores = boxscore.score(data.url, run=write_run(tmp_path / "run").url, out=tmp_path / f"ray-{on_ray}")
        outputs.append(read_contents(FaultInjectingDirectory(scores.out)))
    assert outputs[0] == outputs[1]
    errors = {row["image"]: row["retry"] for row in outputs[1]["predictions"] if row["status"] == "error"}
    assert errors == {"corrupt.png": False, "poison.png": False}


def test_a_path_that_a_node_cannot_see_is_refused(named_cluster, tmp_path):
    select_executor().validate_paths(str(tmp_path), "s3://bucket/data")
    with pytest.raises(InputError, match="cannot see"):
        select_executor().validate_paths(str(tmp_path / "elsewhere"))
