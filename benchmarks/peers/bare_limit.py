"""The throughput limit: only reading, decoding, resizing and inference, in one process per core.

Arguments: RUN MODEL IMAGES. Prints the time in seconds, excluding start-up.
"""

import multiprocessing
import os
import sys
import time
from pathlib import Path

import numpy as np

from boxscore.artifacts.model_cards import load_stored_models
from boxscore.core.images import decode_image
from boxscore.inference.engines import PackedModel
from boxscore.runtime import cluster, worker_process
from boxscore.storage import Directory

BATCH_SIZE = 128  # decoding many and then running many uses the CPU caches better than alternating


def time_inference(run, name, paths):
    model = load_stored_models(Directory(run))[name]
    engine, resize = PackedModel.from_stored(model, on_gpu=False).create_engine(), model.card.preprocessing
    pixels = np.zeros((BATCH_SIZE, *resize.shape), np.uint8)
    engine(pixels[:1])
    started = time.perf_counter()
    for start in range(0, len(paths), BATCH_SIZE):
        batch = paths[start : start + BATCH_SIZE]
        for index, path in enumerate(batch):
            image = decode_image(path.read_bytes(), resize.decode_wh)
            pixels[index] = resize.resize_image(image.pixels, image.metadata[:2])
        engine(pixels[: len(batch)])
    return time.perf_counter() - started


if __name__ == "__main__":
    run, name, images = sys.argv[1:]
    paths, cpus = sorted(Path(images).iterdir()), cluster.count_local_cpus()
    os.environ.update(worker_process.ENVIRONMENT)
    with multiprocessing.get_context("spawn").Pool(cpus) as pool:
        seconds = pool.starmap(
            time_inference, [(run, name, paths[core::cpus]) for core in range(cpus)], chunksize=1
        )
    print(sum(seconds) / cpus)
