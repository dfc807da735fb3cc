"""One trial of `benchmarks/cluster.py`, on a cluster of nodes that share only an S3 server."""

import subprocess
import sys

import pytest
from support.command import CHECKOUT

HAS_NAMESPACES = sys.platform == "linux" and subprocess.call(["unshare", "--net", "--mount", "true"]) == 0


@pytest.mark.skipif(not HAS_NAMESPACES, reason="namespaces need Linux and root")
@pytest.mark.integration
def test_jobs_recover_from_faults_and_the_documented_steps_work():
    command = [sys.executable, CHECKOUT / "benchmarks/cluster.py", "recover_from_faults"]
    result = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=1500
    )
    assert result.returncode == 0, result.stdout
