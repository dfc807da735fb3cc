"""A URL with a secret is rejected before any message or file can quote it."""

import pytest

from boxscore.cli.commands import main

SECRET = "hunter2hunter2"


@pytest.mark.parametrize("url", [f"s3://key:{SECRET}@bucket/x", f"https://127.0.0.1/x?signature={SECRET}"])
@pytest.mark.parametrize(
    "command_line",
    [
        "train {}",
        "train {}.yaml",
        "train {} --data other",
        "train --data {}",
        "train data --out {}",
        "train data --annotations {}",
        "train data --weights {}",
        "train data --weights resnet18={}",
        "score data --run {}",
        "score data --run run --draw {}",
        "evaluate data --out scores --predictions {}",
    ],
)
def test_no_message_contains_the_secret(command_line, url, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    with pytest.raises(SystemExit) as exit_info:
        main(command_line.format(url).split())
    assert exit_info.value.code == 2
    output = "".join(capsys.readouterr())
    assert "contains credentials" in output and SECRET not in output
    assert not list(tmp_path.iterdir())
