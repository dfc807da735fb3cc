"""These tests fail when a Ray release changes an undocumented interface that `private_ray` depends on."""

import ipaddress
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from boxscore.runtime import private_ray

RAY_DIRECTORY = Path(find_spec("ray").origin).parent


@pytest.mark.integration
def test_ray_reads_every_environment_variable_that_is_set():
    variables = private_ray.TUNING_ENVIRONMENT | private_ray._LOOPBACK_ENVIRONMENT
    variables[private_ray._JOB_CONFIG_VARIABLE] = ""
    unread_names = {name.removeprefix("RAY_").encode() for name in variables if name.startswith("RAY_")}
    for path in [*RAY_DIRECTORY.glob("_raylet*.so"), *RAY_DIRECTORY.rglob("*.py")]:
        content = path.read_bytes()
        unread_names = {name for name in unread_names if name not in content}
    assert not unread_names


@pytest.mark.integration
def test_the_bootstrap_config_disables_metadata_requests(monkeypatch, tmp_path):
    from ray._common.usage import usage_lib

    def detect_cloud_provider():
        config_path = os.path.expanduser(f"~/{private_ray.BOOTSTRAP_CONFIG}")
        return usage_lib.get_cluster_config_to_report(config_path).cloud_provider

    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", lambda: "requested")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert "requested" in detect_cloud_provider()
    with private_ray.disable_metadata_requests():
        assert detect_cloud_provider() is None
    caller = RAY_DIRECTORY / "dashboard/modules/usage_stats/usage_stats_head.py"
    assert f'expanduser("~/{private_ray.BOOTSTRAP_CONFIG}")' in caller.read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="lists the sockets of other processes")
@pytest.mark.integration
def test_a_private_ray_listens_only_on_loopback():
    script = (
        "from boxscore.runtime import cluster\n"
        "with cluster.manage_ray_lifecycle(): cluster.connect_to_ray(); input('started\\n')"
    )
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    with subprocess.Popen(
        [sys.executable, "-c", script], env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as driver:
        assert b"started\n" in driver.stdout
        addresses = {
            ipaddress.ip_address(connection.laddr.ip)
            for process in [psutil.Process(driver.pid), *psutil.Process(driver.pid).children(recursive=True)]
            for connection in process.net_connections()
            if connection.status == psutil.CONN_LISTEN
        }
        driver.communicate(b"\n")
    assert {address.is_loopback for address in addresses} == {True}
