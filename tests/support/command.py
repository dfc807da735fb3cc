"""Runs the boxscore command, in a subprocess or in the test's process."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from boxscore.cli import main

CHECKOUT = Path(__file__).parents[2]


def run_boxscore(*arguments, cwd=None, **environment):
    command = [sys.executable, "-m", "boxscore", *map(str, arguments)]
    return subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=600
    )


def call_boxscore(*arguments):
    """Return the result of `run_boxscore` without starting a process, which saves its imports."""
    arguments, sigterm_handler = [*map(str, arguments)], signal.getsignal(signal.SIGTERM)
    with CliRunner().isolation() as (stdout, stderr, _), pytest.raises(SystemExit) as system_exit:
        try:
            main(arguments)
        finally:
            signal.signal(signal.SIGTERM, sigterm_handler)
            sys.stdout.flush()
            sys.stderr.flush()
            outputs = stdout.getvalue().decode(), stderr.getvalue().decode()
    return subprocess.CompletedProcess(arguments, system_exit.value.code, *outputs)
