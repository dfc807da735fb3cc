"""Child processes that run a boxscore module and communicate over a pipe."""

import os
import subprocess
import sys
from multiprocessing import Pipe
from multiprocessing.connection import Connection


def start_child_process(
    module: str, environment: dict[str, str]
) -> tuple[subprocess.Popen[bytes], Connection]:
    """Run `module` with `environment`, and return the process and the parent's end of the pipe.

    The child's first argument is the file descriptor of its end. Unlike multiprocessing, this neither forks a
    process with running threads nor imports the user's script again.
    """
    parent_pipe, child_pipe = Pipe()
    with child_pipe:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(child_pipe.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[child_pipe.fileno()],
            env=os.environ | environment | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
    return process, parent_pipe
