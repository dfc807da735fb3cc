"""Fine-tunes a torchvision detector on a run's splits for a given time, and prints its metrics.

    python torchvision_detector.py NAME RUN SECONDS

It starts from the ImageNet weights of boxscore's `mobilenetv3`. Only its gradient steps count against the
time, and its schedule ends exactly with it.
"""

import math
import sys
import time
from functools import partial
from unittest import mock

import numpy as np
import pyarrow.compute as pc
import safetensors.torch
import timm
import torch
from torchvision.models import detection, mobilenet_v3_large
from torchvision.transforms import v2
from torchvision.tv_tensors import BoundingBoxes

from boxscore.artifacts.tables import read_table
from boxscore.core.boxes import CORNERS, Detections
from boxscore.core.images import decode_image
from boxscore.evaluation.validation import compute_validation_metrics
from boxscore.models.presets import PRESETS
from boxscore.models.weights import fetch_hub_weights
from boxscore.storage import Directory, read_file

MAX_DETECTIONS = 100
PRETRAINING_OPTIONS = {
    "image_mean": [0.485, 0.456, 0.406],
    "image_std": [0.229, 0.224, 0.225],
    "norm_layer": partial(torch.nn.BatchNorm2d, momentum=0.03),
}
# The builder's module and options, the batch, and AdamW's peak rate.
RECIPES = {
    "ssdlite320_mobilenet_v3_large": (detection.ssdlite, PRETRAINING_OPTIONS, 16, 2e-3),
    "fasterrcnn_mobilenet_v3_large_320_fpn": (detection.faster_rcnn, {"box_score_thresh": 0.001}, 4, 4e-4),
}


def build_backbone(norm_layer, **_):
    """Load timm's weights into torchvision's MobileNetV3. The layers differ in name but not in order."""
    name = PRESETS["mobilenetv3"].backbone
    published = safetensors.torch.load(fetch_hub_weights("mobilenetv3", name).data)
    timm_keys = [key for key in timm.create_model(name).state_dict() if "num_batches" not in key]
    network = mobilenet_v3_large(norm_layer=norm_layer)
    torchvision_keys = [key for key in network.features.state_dict() if "num_batches" not in key]
    network.features.load_state_dict(
        {a: published[b] for a, b in zip(torchvision_keys, timm_keys, strict=False)}, strict=False
    )
    return network


def load_pixels(row):
    return torch.tensor(decode_image(read_file(row["uri"])).pixels).permute(2, 0, 1)


def build_sample(image, row, classes, crops):
    objects = [box for box in row["objects"] if not box["ignore"]]
    boxes = torch.tensor([[box[corner] for corner in CORNERS] for box in objects]).reshape(-1, 4)
    if torch.rand(()) < 0.5:
        image, boxes[:, ::2] = image.flip(2), row["width"] - boxes[:, [2, 0]]
    labels = torch.tensor([classes.index(box["label"]) + 1 for box in objects], dtype=torch.long)
    target = {"boxes": BoundingBoxes(boxes, format="XYXY", canvas_size=image.shape[1:]), "labels": labels}
    if crops:
        image, target = v2.SanitizeBoundingBoxes()(*v2.RandomIoUCrop()(image, target))
    return image / 255, target


def fit_model(model, rows, classes, seconds, batch, peak_rate):
    images = [load_pixels(row) for row in rows]
    # SSDLite's own recipe crops, which needs the many epochs that only a small dataset gets here.
    crops = isinstance(model, detection.ssd.SSD) and len(rows) < 1000
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    started, image_count = time.perf_counter(), 0
    while True:
        for indices in torch.randperm(len(rows))[: len(rows) // batch * batch].split(batch):
            if (progress_fraction := (time.perf_counter() - started) / seconds) >= 1:
                return image_count / len(rows)
            optimizer.param_groups[0]["lr"] = (
                peak_rate * min(progress_fraction / 0.05, 1) * (1 + math.cos(math.pi * progress_fraction)) / 2
            )
            inputs, targets = zip(
                *(build_sample(images[index], rows[index], classes, crops) for index in indices), strict=True
            )
            sum(model(list(inputs), list(targets)).values()).backward()
            optimizer.step()
            optimizer.zero_grad()
            image_count += batch


@torch.no_grad()
def evaluate_model(model, rows, classes):
    detections = Detections(
        np.zeros((len(rows), MAX_DETECTIONS, 4)),
        np.zeros((len(rows), MAX_DETECTIONS)),
        np.zeros((len(rows), MAX_DETECTIONS), int),
    )
    for index, row in enumerate(rows.to_pylist()):
        (result,) = model([load_pixels(row) / 255])
        for array, values in zip(
            detections, (result["boxes"], result["scores"], result["labels"] - 1), strict=True
        ):
            array[index, : len(values[:MAX_DETECTIONS])] = values[:MAX_DETECTIONS]
    return compute_validation_metrics(rows["objects"].combine_chunks(), detections, classes)


def main(name, run, seconds):
    torch.manual_seed(0)
    manifest = read_table(Directory(run), "manifest")
    splits = {split: manifest.filter(pc.field("split") == split) for split in ("train", "val", "test")}
    rows = splits.pop("train").to_pylist()
    classes = sorted({box["label"] for row in rows for box in row["objects"]})
    module, options, batch, peak_rate = RECIPES[name]
    with mock.patch.object(module, "mobilenet_v3_large", build_backbone):
        model = getattr(module, name)(num_classes=len(classes) + 1, **options)
    epochs = fit_model(
        model.to(memory_format=torch.channels_last), rows, classes, float(seconds), batch, peak_rate
    )
    for split, held_out in splits.items():
        metrics = evaluate_model(model.eval(), held_out, classes)
        print(
            f"  {name}, {epochs:.1f} epochs, {split}: mAP {metrics.map:.3f}, mAP50 {metrics.map50:.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
