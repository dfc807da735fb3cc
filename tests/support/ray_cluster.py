"""A real `ray start` cluster on loopback, started in the checkout as `cluster.yaml` starts it."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from support.command import CHECKOUT
from support.s3 import find_free_ports

RAY = Path(sys.executable).with_name("ray")


@contextmanager
def start_ray_cluster(**environment):
    """Yield a function that runs a command through `ray job submit`."""
    port, dashboard_port, agent_port = find_free_ports(3)
    # Unix sockets require short paths.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # disables cloud metadata requests
        environment = os.environ | environment
        environment |= {
            "HOME": home,
            "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
            "PATH": f"{RAY.parent}{os.pathsep}{os.environ['PATH']}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "off",
        }
        ports = [
            f"--port={port}",
            f"--dashboard-port={dashboard_port}",
            f"--dashboard-agent-listen-port={agent_port}",
        ]
        head = subprocess.Popen(
            [RAY, "start", "--head", "--block", "--num-cpus=2", "--num-gpus=0", f"--temp-dir={home}", *ports],
            cwd=CHECKOUT,
            env=environment,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )

        def submit_job(*command):
            arguments = [
                RAY,
                "job",
                "submit",
                f"--address=http://127.0.0.1:{dashboard_port}",
                "--",
                *map(str, command),
            ]
            return subprocess.run(
                arguments, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
            )

        try:
            _wait_for_ports(dashboard_port, agent_port)
            yield submit_job
        finally:
            os.killpg(head.pid, signal.SIGKILL)
            head.wait()


def _wait_for_ports(*ports):
    deadline = time.monotonic() + 120
    for port in ports:
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            assert time.monotonic() < deadline, "Ray did not start"
            time.sleep(0.2)
