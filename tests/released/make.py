"""Adds a tiny run and scores of the installed boxscore to this directory: python make.py VERSION

Run it once for a release that stores anything in a new way. What it wrote is never changed afterwards.
"""

import json
import os
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

FIXTURE_DIRECTORY, WORKING_DIRECTORY = Path(__file__).parent.resolve(), Path("/tmp/fixture")
MODIFICATION_TIME = 1_700_000_000  # an image's version holds its time, which git does not keep


def copy_inputs(directory):
    """Copy the images and the pipeline to `directory`, with the times that every stored run saw."""
    shutil.copytree(FIXTURE_DIRECTORY / "inputs", directory)
    for file in directory.rglob("*"):
        os.utime(file, (MODIFICATION_TIME, MODIFICATION_TIME))


def compute_default_head_detections():
    """Run the default head with weights seeded by their names, as a stored model takes megabytes."""
    import numpy as np
    import torch
    from PIL import Image

    from boxscore.models.network import Network
    from boxscore.models.spec import NetworkSpec

    network = Network(NetworkSpec("mobilenetv2_100.ra_in1k", None, "dense", 2, 64, 64, 8, 100)).eval()
    for name, weight in network.named_parameters():
        noise = torch.tensor(np.random.RandomState(zlib.crc32(name.encode())).normal(size=weight.shape))
        weight.data.copy_(noise / weight[0].numel() ** 0.5 if weight.ndim > 1 else 0.5 + 0.3 * noise)
    with torch.no_grad():
        boxes, scores, labels = network(
            torch.tensor(np.array(Image.open(FIXTURE_DIRECTORY / "inputs/new/0.jpg")))[None]
        )
    names = zlib.crc32(repr(sorted(network.state_dict())).encode())
    return {"names": names, "best": [*boxes[0, 0].tolist(), scores[0, 0].item(), labels[0, 0].item()]}


if __name__ == "__main__":
    copy_inputs(WORKING_DIRECTORY)
    for call in ("train tiny.yaml", "score new --run run --out scores"):
        subprocess.run([sys.executable, "-m", "boxscore", *call.split()], cwd=WORKING_DIRECTORY, check=True)
    # Reports can be written again; the others name the machine.
    excluded = shutil.ignore_patterns("report.html", "tensorboard", "_work")
    for name in ("run", "scores"):
        shutil.copytree(WORKING_DIRECTORY / name, FIXTURE_DIRECTORY / sys.argv[1] / name, ignore=excluded)
    shutil.rmtree(WORKING_DIRECTORY)
    (FIXTURE_DIRECTORY / sys.argv[1] / "default_head.json").write_text(
        json.dumps(compute_default_head_detections())
    )
