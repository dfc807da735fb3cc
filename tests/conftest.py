"""Fixtures that all tests share: a real S3 server, a tiny run and the optional public datasets."""

import os
import sys
import uuid
from pathlib import Path

import pytest
from hypothesis import settings
from support.blocks import write_run
from support.proxy import start_s3_proxy
from support.s3 import start_s3_server
from support.scores import run_workers_in_threads

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.pop("RAY_ADDRESS", None)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


SLOWEST_FILES = {"test_cluster_trials.py", "test_presets.py", "test_train.py"}
"""These start first, so that no worker is still running one when the others have finished."""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Move `SLOWEST_FILES` to the front, and mark each test that needs the S3 server as `integration`."""
    items.sort(key=lambda item: item.path.name not in SLOWEST_FILES)
    for item in items:
        if "s3" in item.fixturenames:
            item.add_marker(pytest.mark.integration)


def pytest_collection_finish():
    """Give torch one thread, because this process shares the CPUs with other tests."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def select_workers(request):
    """Start worker processes, which cost a second each, only in integration tests and in `runtime/`."""
    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("integration") and request.path.parent.name != "runtime":
            run_workers_in_threads(patch)
        yield


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """A SeaweedFS server on loopback, with the AWS environment variables pointing at it."""
    with start_s3_server(tmp_path_factory.mktemp("s3")) as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment.items():
            patch.setenv(name, value)
        yield server


@pytest.fixture
def bucket(s3):
    """The URL of an empty prefix in a bucket."""
    return f"s3://{s3.bucket}/{uuid.uuid4().hex[:8]}"


@pytest.fixture
def proxy(s3, monkeypatch):
    """A fault-injecting proxy in front of the S3 server, with AWS_ENDPOINT_URL pointing at it."""
    with start_s3_proxy(s3.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.integration)])
def storage_url(request, tmp_path):
    """An empty directory or S3 prefix."""
    return str(tmp_path) if request.param == "disk" else request.getfixturevalue("bucket")


@pytest.fixture(scope="session")
def real_data():
    """The directory of public datasets that BOXSCORE_TEST_DATA names."""
    if not os.environ.get("BOXSCORE_TEST_DATA"):
        pytest.skip("BOXSCORE_TEST_DATA is not set")
    return Path(os.environ["BOXSCORE_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """A run directory with the single model `blocks`."""
    return write_run(tmp_path_factory.mktemp("run"))
