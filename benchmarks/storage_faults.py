"""Inject each storage fault into each type of request of a small `train` and `score`.

Every case must end equal to an undisturbed run, at once or after one rerun.
It needs SeaweedFS's `weed` on the PATH.
"""

import argparse
import io
import os
import re
import sys
import tempfile
from contextlib import redirect_stderr
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from support.fault_search import FaultSearch
from support.proxy import start_s3_proxy
from support.s3 import start_s3_server


def run_search(command, root_url, proxy, pattern):
    """Run the cases whose description matches `pattern`, print each, and return whether all passed."""
    passed_count = failed_count = 0
    with pytest.MonkeyPatch.context() as monkeypatch, redirect_stderr(io.StringIO()):
        search = FaultSearch(command, root_url, proxy, monkeypatch)
        cases = [case for case in search.list_cases() if re.search(pattern, str(case))]
        print(f"{command}: {len(search.request_counts)} request types, {len(cases)} cases", flush=True)
        for case in cases:
            injected_count, violations = search.run_case(case)
            failed_count += bool(violations)
            passed_count += bool(injected_count and not violations)
            print(f"{case}: {injected_count} faults, {'; '.join(violations) or 'equal'}", flush=True)
    print(f"{command}: {passed_count} of {passed_count + failed_count} disturbed cases passed")
    return not failed_count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = ["score", "rescore", "train"]
    parser.add_argument("--commands", nargs="+", choices=commands, default=commands)
    parser.add_argument("--only", default="", help="run only the cases whose description matches this regex")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as directory,
        start_s3_server(Path(directory)) as server,
        start_s3_proxy(server.endpoint) as proxy,
    ):
        os.environ.update(server.environment, AWS_ENDPOINT_URL=proxy.endpoint)
        outcomes = [
            run_search(command, f"s3://{server.bucket}/{command}", proxy, options.only)
            for command in options.commands
        ]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
