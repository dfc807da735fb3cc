"""What an orchestrator reads from Ray about a scoring job: its id, its exit status and its metrics."""

import json
import re

import pytest
from support.blocks import write_images
from support.ray_cluster import start_ray_cluster

pytestmark = pytest.mark.integration

READ_SIGNALS = """
import os, sys, time, urllib.request
import ray
from ray.job_submission import JobSubmissionClient

ray.init()
print("driver_exit_code", JobSubmissionClient().get_job_info(sys.argv[1]).driver_exit_code)
request = urllib.request.Request(
    f"http://127.0.0.1:{ray.nodes()[0]['MetricsExportPort']}/metrics",
    headers={"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"},
)
for _ in range(30):
    metrics = urllib.request.urlopen(request).read().decode()
    if "boxscore" in metrics:
        break
    time.sleep(1)
print(*(line for line in metrics.splitlines() if "boxscore" in line), sep="\\n")
"""


def test_a_job_reports_its_submission_id_exit_status_and_metrics(run, tmp_path):
    data = write_images(tmp_path / "data", range(5))
    data.write("bad.png", b"not an image")
    (tmp_path / "read_signals.py").write_text(READ_SIGNALS)
    with start_ray_cluster() as submit_job:
        locations = data.url, f"--run={run.url}", f"--out={tmp_path}/scores"
        log = submit_job("python", "jobs/score.py", *locations, "--json").stdout
        line = re.search(r'(?m)^\{"command".*', log)
        assert line, log
        result = json.loads(line[0])
        assert f"Job '{result['execution_id']}' submitted" in log
        signals = submit_job("python", tmp_path / "read_signals.py", result["execution_id"]).stdout
    assert "driver_exit_code 5" in signals
    counts = re.findall(r'(?m)^ray_boxscore_images_total\{.*status="(\w+)".*\} (\S+)', signals)
    assert {status: float(count) for status, count in counts} == {"ok": 5, "error": 1}, signals
    assert float(re.findall(r"(?m)^ray_boxscore_overall_images_per_second\{.*\} (\S+)", signals)[0]) > 0
