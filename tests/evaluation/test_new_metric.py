"""A copy of the package gains a metric as docs/architecture.md says: with one file and one line."""

import shutil
from pathlib import Path

import pytest
from support.command import run_boxscore
from support.finished_run import write_dataset, write_run

import boxscore

HIT_RATE = """
from boxscore.evaluation.bootstrap import Mean
from boxscore.evaluation.metrics.metric import Metric

METRIC = Metric("hit rate", "fraction with IoU > 0.5", lambda results, _: Mean(results.images.iou.round()))
"""


@pytest.mark.integration
def test_a_new_metric_is_stored_ranked_and_reported_and_is_optional_in_earlier_runs(tmp_path):
    package = shutil.copytree(Path(boxscore.__file__).parent, tmp_path / "extended/boxscore")
    (package / "evaluation/metrics/hit_rate.py").write_text(HIT_RATE)
    settings = package / "settings/ranking.py"
    settings.write_text(settings.read_text().replace('"accuracy"]', '"accuracy", "hit_rate"]'))

    def run_extended(*arguments):
        process = run_boxscore(*arguments, cwd=tmp_path, PYTHONPATH=str(package.parent))
        assert process.returncode == 0, process.stderr
        return process.stdout

    write_dataset(tmp_path / "data")
    earlier = write_run(tmp_path / "data", tmp_path / "earlier")
    run_extended("report", "earlier")
    assert b"<th>mean IoU</th>" in earlier.read("report.html")
    assert b"hit rate" not in earlier.read("report.html")

    results = boxscore.export(earlier.url, out=tmp_path / "coco").files[1]
    stdout = run_extended(
        "evaluate", "data", "--predictions", results, "--out", "new", "--rank-by", "hit_rate"
    )
    assert "Ranked by hit rate" in stdout
    assert "<th>hit rate</th>" in (tmp_path / "new/report.html").read_text()
    row, constant = boxscore.query(tmp_path / "new", "FROM summary WHERE split = 'all'").to_pylist()
    assert constant["hit_rate_low"] < constant["hit_rate"] == constant["iou50"] < constant["hit_rate_high"]
    [margin] = boxscore.query(tmp_path / "new", "FROM comparisons WHERE metric = 'hit_rate'").to_pylist()
    assert margin["margin_low"] < row["hit_rate"] - constant["hit_rate"] < margin["margin_high"]
