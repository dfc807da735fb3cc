"""Seeded fault-injection trials of the guarantee of one row per image and model, on disk and on S3 in turn.

Each trial injects two faults into `boxscore score`, changes files in between, reruns it, and
compares predictions, manifest and problems with a clean run's. It needs SeaweedFS's `weed` on the PATH.
"""

import argparse
import os
import random
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from support.s3 import start_s3_server
from support.trials import FAULTS, FaultScenario


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=50)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    equal_count = 0
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        start_s3_server(Path(temporary_directory)) as server,
    ):
        os.environ.update(server.environment)
        for seed in range(options.first_seed, options.first_seed + options.trials):
            storage, root = ("s3", f"s3://{server.bucket}") if seed % 2 else ("disk", temporary_directory)
            faults = [FAULTS[seed % len(FAULTS)], random.Random(seed).choice(FAULTS)]
            trial = FaultScenario(f"{root}/trial-{seed}", seed)
            faulted, clean = trial.inject_faults(faults)
            equal_count += faulted == clean
            verdict = "equal" if faulted == clean else "DIFFERENT"
            print(
                f"seed {seed}, {storage}, {' then '.join(faults)}: exits {trial.exit_codes}, {verdict}",
                flush=True,
            )
    print(f"{equal_count} of {options.trials} trials ended equal to a clean run")
    sys.exit(equal_count < options.trials)


if __name__ == "__main__":
    main()
