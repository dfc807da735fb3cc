"""A finished `train` output with real images and labels, and synthetic detections of two models."""

import json
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
from PIL import Image, ImageDraw

from boxscore.artifacts.execution import open_execution
from boxscore.artifacts.schemas import HISTORY
from boxscore.artifacts.tables import to_parquet, write_table
from boxscore.core.boxes import CORNERS
from boxscore.core.thresholds import Thresholds
from boxscore.datasets import build_manifest, discover_source
from boxscore.evaluation.ranking import rank_models
from boxscore.settings.score import ScoreSettings
from boxscore.storage import Directory
from support.results import build_model_id, build_model_rows, make_box_record, store_rows

SCRIPT, SQL_INJECTION, FORMULA = "<script>window.ran=1</script>", "'; DROP TABLE summary; --", "=1+1"
INJECTION_FILE_NAMES = [
    '<img src=x onerror="window.ran=1">.jpg',
    "'; DROP VIEW predictions; --.jpg",
    "=1+1.jpg",
]
OBJECT_COLOUR = (220, 30, 30)
"""The RGB colour of every object's rectangle."""


def write_dataset(directory, count=60):
    """Write wide and tall images, every second with EXIF orientation 6. The last four are unlabelled."""
    directory.mkdir(parents=True)
    rng, images, annotations = np.random.default_rng(0), [], []
    for index in range(count):
        name = INJECTION_FILE_NAMES[index] if index < len(INJECTION_FILE_NAMES) else f"{index}.jpg"
        size = (480, 200) if index % 4 < 2 else (220, 400)
        left, top, width, height = (rng.uniform([0.05, 0.05, 0.3, 0.3], 0.45) * (size * 2)).round().tolist()
        image, exif = Image.new("RGB", size, (40, 110, 60)), Image.Exif()
        ImageDraw.Draw(image).rectangle([left, top, left + width - 1, top + height - 1], OBJECT_COLOUR)
        if index % 2:
            image, exif[0x0112] = image.transpose(Image.Transpose.ROTATE_90), 6
        image.save(directory / name, exif=exif)
        if index < count - 4:
            images.append({"id": index, "file_name": name, "width": size[0], "height": size[1]})
            annotations.append(
                {"image_id": index, "category_id": index % 3, "bbox": [left, top, width, height]}
            )
    images.append({"id": count, "file_name": f"{SCRIPT}.jpg"})  # missing, to create a row in `problems`
    categories = [{"id": index, "name": name} for index, name in enumerate([SCRIPT, SQL_INJECTION, FORMULA])]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (directory / "labels.json").write_text(json.dumps(content))


@contextmanager
def _open_run(output_directory, settings):
    """Store the manifest, yield the execution, its rows and its images, and then rank the models."""
    data = Directory(settings.data)
    with open_execution(output_directory, "train", settings, data, overwrite=False) as execution:
        execution.start_writing()
        manifest, problems = build_manifest(discover_source(settings), settings)
        write_table(output_directory, "manifest", manifest)
        write_table(output_directory, "problems", problems)
        rows = manifest.to_pylist()
        images = manifest.append_column("status", pa.array(["ok"] * len(rows)))
        yield execution, rows, images
        rank_models(output_directory, settings, execution.models)


def write_run(data, location):
    output_directory, rng = Directory(location), np.random.default_rng(0)
    settings = ScoreSettings(data=data, out=location)
    with _open_run(output_directory, settings) as (execution, rows, images):
        for model, (noise_pixels, latency_ms) in {"sharp": (3, 30), "<b>blurred</b>": (12, 5)}.items():
            detections = [[_generate_detection(rng, row, noise_pixels)] for row in rows]
            store_rows(output_directory, images, **{model: detections})
            previews = [
                {"image": row["image"], "detections": image_detections}
                for row, image_detections in zip(rows, detections, strict=True)
            ]
            output_directory.write(
                f"models/{model}/history.parquet",
                to_parquet(_build_history(model, noise_pixels, previews[:4])),
            )
            execution.models.append(
                {"model": model, "model_id": build_model_id(model), "latency_ms": latency_ms}
            )
    return output_directory


def write_noisy_run(data, location, degraded_prefix, **settings):
    """Write a run on any dataset. Both models are worse on images whose name has `degraded_prefix`."""
    output_directory, rng = Directory(location), np.random.default_rng(0)
    settings = ScoreSettings(data=data, out=location, **settings)
    with _open_run(output_directory, settings) as (execution, rows, images):
        labels = sorted({item["label"] for row in rows for item in row["objects"]})
        for model, (noise, latency_ms) in {"large": (0.05, 48), "small": (0.08, 9)}.items():
            detections = [
                _perturb_objects(rng, row, labels, noise * (2.2 if degraded_prefix in row["image"] else 1))
                for row in rows
            ]
            thresholds = Thresholds(0.4, {labels[0]: 0.55})
            model_id = build_model_id(model)
            write_table(
                output_directory,
                f"predictions/{model_id}",
                build_model_rows(images, detections, model, thresholds),
            )
            execution.models.append({"model": model, "model_id": model_id, "latency_ms": latency_ms})
    return output_directory


def _perturb_objects(rng, row, labels, noise):
    """Return detections of every error type. `noise` is the edges' deviation relative to the box size."""
    detections, size = [], np.array([row["width"], row["height"]] * 2)
    for item in row["objects"]:
        box = np.array([item[corner] for corner in CORNERS])
        for score in [rng.beta(5, 1 + 10 * noise), *rng.beta(2, 3, rng.poisson(3 * noise))]:
            noisy = (box + rng.normal(0, noise, 4) * np.tile(box[2:] - box[:2] + 20, 2)).clip(0, size)
            label = labels[rng.integers(len(labels))] if rng.random() < noise else item["label"]
            detections.append((score, label, *noisy))
    for corner in rng.uniform(0, 0.85, (rng.poisson(1), 2)):
        detections.append((rng.beta(2, 3), labels[0], *(np.r_[corner, corner + 0.1] * size)))
    return [make_box_record(*fields, score=score) for score, *fields in sorted(detections, reverse=True)]


def _generate_detection(rng, row, noise_pixels):
    [item] = row["objects"] or [make_box_record(FORMULA, 20, 20, 120, 120)]
    box = [item[corner] + rng.normal(0, noise_pixels) for corner in CORNERS]
    return make_box_record(
        SQL_INJECTION if rng.random() < noise_pixels / 20 else item["label"], *box, score=rng.uniform(0.6, 1)
    )


def _build_history(model, noise_pixels, previews):
    epochs = []
    for epoch in range(1, 7):
        metrics = {
            "loss": noise_pixels / epoch,
            "iou": 1 - noise_pixels / 20 / epoch,
            "accuracy": 1 - 0.3 / epoch,
        }
        row = {f"{split}_{name}": value for name, value in metrics.items() for split in ("train", "val")}
        row |= {"model": model, "epoch": epoch, "val_map": 0.1 * epoch}
        epochs.append(row | {"previews": None if epoch % 2 else previews})
    return pa.Table.from_pylist(epochs, HISTORY)
