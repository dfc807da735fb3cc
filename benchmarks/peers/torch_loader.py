"""Batch inference with a `DataLoader` on all cores, and a boxscore model's weights in eager float32 torch.

    python benchmarks/peers/torch_loader.py RUN MODEL IMAGES

It stores no results. It prints the images per second between the first and the last batch.
"""

import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from boxscore.artifacts.model_cards import load_stored_models
from boxscore.models.network import convert_to_numpy, load_network
from boxscore.runtime import cluster
from boxscore.storage import Directory

BATCH_SIZE = 128


class Images(torch.utils.data.Dataset):
    def __init__(self, directory, size_wh):
        self.paths, self.size_wh = [str(path) for path in Path(directory).rglob("*.jpg")], size_wh

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB")
        return np.array(image.resize(self.size_wh, Image.Resampling.BILINEAR))


@torch.inference_mode()
def main(run, model_name, directory):
    model, device = (
        load_stored_models(Directory(run))[model_name],
        "cuda" if torch.cuda.is_available() else "cpu",
    )
    network, size = load_network(model).to(device), model.card.preprocessing
    images = Images(directory, (size.width, size.height))
    loader = torch.utils.data.DataLoader(
        images, BATCH_SIZE, num_workers=cluster.count_local_cpus(), pin_memory=device == "cuda"
    )
    end_times = []
    for batch in loader:
        convert_to_numpy(network(batch.to(device, non_blocking=True)))
        end_times.append(time.perf_counter())
    rate = (len(images) - BATCH_SIZE) / (end_times[-1] - end_times[0])
    print(f"{rate:,.0f} images/s between the first and the last batch")


if __name__ == "__main__":
    main(*sys.argv[1:])
