"""The cron line, the CronJob and the pipeline that the manual offers."""

import re
import shlex
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pyarrow as pa
import pytest
import yaml
from support.blocks import encode_test_image, write_images

import boxscore
from boxscore.artifacts.tables import read_table, write_table
from boxscore.core.arrow import with_column
from boxscore.errors import CheckFailedError
from boxscore.storage import Directory

PROJECT = Path(__file__).parents[2]
MANUAL = (PROJECT / "docs/scoring.md").read_text()


def find_code_block(language, substring):
    return next(
        block for block in re.findall(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL) if substring in block
    )


def parse_cron_line():
    *schedule, line = find_code_block("crontab", "boxscore").split(maxsplit=5)
    program, *arguments = shlex.split(line)
    assert "%" not in line  # cron would end the command there
    return " ".join(schedule), [str(Path(sys.executable).with_name(Path(program).name)), *arguments]


def parse_cron_job():
    job = yaml.safe_load(find_code_block("yaml", "CronJob"))["spec"]
    (container,) = job["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    assert "--execution-id=$(JOB_NAME)" in container["args"]  # without it, a retry would pass
    assert "JOB_NAME" in [variable["name"] for variable in container["env"]]
    submit, script = container["command"][:5], container["command"][5:]
    assert submit == ["ray", "job", "submit", "--", "python"]
    return job["schedule"], [sys.executable, *script, *container["args"]]


@pytest.mark.parametrize("parse_schedule", [parse_cron_line, parse_cron_job])
@pytest.mark.integration
def test_a_scheduled_command_scores_the_images(parse_schedule, run, tmp_path):
    write_images(tmp_path / "incoming", range(3))
    schedule, command = parse_schedule()
    command = [
        word.replace("s3://bucket/runs/mine", run.url).replace("s3://bucket", str(tmp_path))
        for word in command
    ]
    subprocess.run(command, cwd=PROJECT, check=True)
    assert schedule == "0 2 * * *"
    assert len(read_table(Directory(tmp_path / "scores"), "predictions")) == 3
    assert Directory(tmp_path / "scores").has_key("_SUCCESS")


@pytest.mark.integration
def test_the_nightly_checks_catch_a_dead_a_blank_and_a_frozen_feed(run, tmp_path):
    def list_failed_checks():
        with pytest.raises(CheckFailedError) as failure:
            boxscore.score("nightly_scoring.yaml", data=data.url, run=run.url, out=output_directory.url)
        return re.findall(r"check '(.*?)'", str(failure.value))

    data, output_directory = Directory(tmp_path / "data"), Directory(tmp_path / "scores")
    for index in range(100):
        data.write(f"{index}.png", encode_test_image())
    assert list_failed_checks() == ["the model still finds something", "the feed is not frozen on one frame"]
    yesterday = pa.array([datetime.now(UTC) - timedelta(days=1)])
    write_table(
        output_directory, "runs", with_column(read_table(output_directory, "runs"), "started_at", yesterday)
    )
    assert list_failed_checks() == ["images arrived in the last day"]
