"""Synthetic ground truth and detections, and output directories that store them."""

import re

import numpy as np
import pyarrow as pa

from boxscore.artifacts.schemas import DETECTIONS, OBJECTS
from boxscore.artifacts.tables import write_table
from boxscore.core.boxes import CORNERS
from boxscore.evaluation.columns import Predictions, Vocabulary
from boxscore.evaluation.rows import build_rows_from_predictions

CLASSES = ["cat", "dog", "fox", "owl"]


def make_box_record(label, *box, **fields):
    """Return a ground-truth object, or a detection if `fields` has a `score`."""
    area = (box[2] - box[0]) * (box[3] - box[1])
    defaults = {"ignore": False, "crowd": False, "area": area}
    return {"label": label, **dict(zip(CORNERS, box, strict=True))} | defaults | fields


def generate_scene(rng, images):
    """Return `(objects, detections)` per image, with grid boxes and scores in tenths to cause ties.

    The last class occurs only in detections.
    """

    def generate_box():
        corner = rng.integers(0, 4, 2) * 16
        return (*corner.tolist(), *(corner + rng.choice([16, 32, 48, 96, 128], 2)).tolist())

    def jitter_box(item):
        return [item[corner] + int(rng.choice([0, 0, -4, 4])) for corner in CORNERS]

    objects, detections = [], []
    for _ in range(images):
        image_objects = [
            make_box_record(CLASSES[rng.integers(3)], *generate_box()) for _ in range(rng.integers(0, 6))
        ]
        for item in image_objects:
            item["area"] *= float(rng.choice([1, 0.5]))
            item["crowd"] = item["ignore"] = bool(rng.random() < 0.15)
        boxes = [
            (item["label"], jitter_box(item)) for item in image_objects for _ in range(rng.integers(0, 3))
        ]
        boxes += [(CLASSES[rng.integers(4)], generate_box()) for _ in range(rng.choice([0, 2, 40]))]
        image_detections = [
            make_box_record(label, *box, score=int(rng.integers(1, 10)) / 10) for label, box in boxes
        ]
        objects.append(image_objects)
        detections.append(sorted(image_detections, key=lambda item: -item["score"]))
    return objects, detections


def generate_single_object_scene(rng, images):
    """Return one object per image, and a predictor whose edges have a noise of `noise_pixels`."""
    corners = rng.uniform(10, 70, (images, 2))
    boxes = np.hstack([corners, corners + rng.uniform(70, 120, (images, 2))])
    labels = rng.choice(CLASSES[:2], images).tolist()

    def predict_boxes(noise_pixels):
        noisy_boxes = (boxes + rng.normal(0, noise_pixels, boxes.shape)).tolist()
        return [
            [make_box_record(label, *box, score=rng.uniform(0.6, 1))]
            for label, box in zip(labels, noisy_boxes, strict=True)
        ]

    return [
        [make_box_record(label, *box)] for label, box in zip(labels, boxes.tolist(), strict=True)
    ], predict_boxes


def build_images_table(objects, **columns):
    """Return an image table for `objects`. Each of `columns` is a list or one value for all rows."""
    names = [f"{index:05}.jpg" for index in range(len(objects))]
    values = {"image": names, "content_hash": names, "version": "1", "split": "val", "status": "ok"}
    values |= {"width": 200, "height": 200} | columns
    lists = {
        name: value if isinstance(value, list) else [value] * len(names) for name, value in values.items()
    }
    return pa.table(lists | {"objects": pa.array(objects, OBJECTS)})


def build_model_id(model):
    return "id-" + re.sub(r"\W", "_", model)


def build_model_rows(images, detections, model="model", threshold=0.5):
    vocabulary = Vocabulary()
    predictions = Predictions.from_arrow(pa.array(detections, DETECTIONS), vocabulary)
    return build_rows_from_predictions(
        images, predictions, vocabulary, model=model, model_id=build_model_id(model), threshold=threshold
    )


def store_rows(output_directory, images, **detections_by_model):
    for model, detections in detections_by_model.items():
        write_table(
            output_directory,
            f"predictions/{build_model_id(model)}",
            build_model_rows(images, detections, model),
        )
