"""Batch inference as Ray's documentation teaches it, with a boxscore model's weights in eager torch.

Prints the images per second between the first and the last batch, which is used to tune its settings.
"""

import argparse
import time

import pyarrow.parquet as pq
import ray
import torch
from torchvision.transforms import v2

from boxscore.artifacts.model_cards import load_stored_models
from boxscore.models.network import load_network
from boxscore.runtime import cluster
from boxscore.storage import Directory

parser = argparse.ArgumentParser(description=__doc__)
for name in ("run", "model", "images", "out"):
    parser.add_argument(name)
for name in ("batch", "pool"):
    parser.add_argument(name, type=int)
options = parser.parse_args()

model, cpus = load_stored_models(Directory(options.run))[options.model], cluster.count_local_cpus()
size = model.card.preprocessing
transform = v2.Compose(
    [
        v2.ToImage(),
        v2.Resize((size.height, size.width)),  # before the conversion to floats, which is the quicker order
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
)


def preprocess_row(row):
    return {"path": row["path"], "image": transform(row["image"]).numpy()}


class Predictor:
    def __init__(self):
        torch.set_num_threads(max(1, cpus // options.pool))
        self.network = load_network(model)

    def __call__(self, batch):
        with torch.inference_mode():
            head, images = self.network.head, torch.as_tensor(batch["image"])
            boxes, scores, labels = head.decode_outputs(head.forward_images(self.network.backbone, images))
        detections = {"boxes": boxes.numpy(), "scores": scores.numpy(), "labels": labels.numpy()}
        return {"path": batch["path"], **detections, "finished": [time.time()] * len(boxes)}


# The pool's logical CPUs come on top, or a pool as large as the machine would starve the readers.
ray.init(num_cpus=cpus + options.pool, include_dashboard=False, log_to_driver=False)
(
    ray.data.read_images(options.images, mode="RGB", include_paths=True)
    .map(preprocess_row)
    .map_batches(Predictor, batch_size=options.batch, compute=ray.data.ActorPoolStrategy(size=options.pool))
    .write_parquet(options.out)
)
finished = pq.read_table(options.out, columns=["finished"])["finished"].to_numpy()
print((finished > finished.min()).sum() / (finished.max() - finished.min()))
