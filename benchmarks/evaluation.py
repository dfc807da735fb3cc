"""Measure evaluation: speed, memory, interval coverage and the detection of label errors.

python benchmarks/evaluation.py speed         compared with pycocotools and faster-coco-eval
python benchmarks/evaluation.py memory        ranking and report over many stored rows
python benchmarks/evaluation.py commands      `evaluate` and `report` on many labelled images
python benchmarks/evaluation.py intervals     coverage and false differences, in simulation
python benchmarks/evaluation.py thresholds RUN  held-out F1 with one threshold, and with one per class
python benchmarks/evaluation.py suspects RUN  corrupts a finished run's labels, in a temporary copy
"""

import contextlib
import io
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import click
import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image
from stub_images import build_install_statement

from boxscore.artifacts.execution import open_execution
from boxscore.artifacts.schemas import MANIFEST, OBJECTS
from boxscore.artifacts.tables import conform_table, read_table, to_parquet, write_table
from boxscore.core.arrow import with_column
from boxscore.core.boxes import CORNERS, compute_box_area
from boxscore.evaluation import coco
from boxscore.evaluation.bootstrap import Bootstrap
from boxscore.evaluation.coco_results import ResultsFile, get_detection_limit, read_results, select_detections
from boxscore.evaluation.columns import GroundTruth, Predictions, Vocabulary, compute_group_ranks
from boxscore.evaluation.match_results import match_batch
from boxscore.evaluation.ranking import rank_models
from boxscore.evaluation.rows import build_rows_from_predictions, recompute_matches
from boxscore.evaluation.split_metrics import compute_margins, compute_metrics
from boxscore.evaluation.thresholds import select_thresholds
from boxscore.settings.ranking import RankSettings
from boxscore.storage import Directory

SIDE = 640


@click.group(help=__doc__, context_settings={"show_default": True})
def app() -> None:
    pass


def generate_boxes(rng: np.random.Generator, count: int) -> np.ndarray:
    sizes = np.exp(rng.uniform(np.log(12), np.log(400), (count, 1))) * rng.uniform(0.6, 1.4, (count, 2))
    corners = rng.random((count, 2)) * (SIDE - sizes)
    return np.hstack([corners, corners + sizes])


def generate_objects(rng: np.random.Generator, images: int, per_image: float, classes: int) -> GroundTruth:
    """Generate at least one object per image and `per_image` on average, with Zipf-distributed classes."""
    image = np.repeat(np.arange(images), 1 + rng.poisson(per_image - 1, images))
    weights = 1 / np.arange(1, classes + 1)
    box, crowd = generate_boxes(rng, len(image)), rng.random(len(image)) < 0.01 * (per_image > 1)
    return GroundTruth(
        image,
        rng.choice(classes, len(image), p=weights / weights.sum()),
        box,
        crowd,
        crowd,
        compute_box_area(box),
    )


def generate_predictions(
    rng: np.random.Generator, objects: GroundTruth, per_image: int, noise: float = 0.05
) -> Predictions:
    """Generate `per_image` detections: jittered objects, 5% wrong classes and low-scoring false positives."""
    images, classes = objects.image.max() + 1, objects.label.max() + 1
    detected = objects[rng.random(len(objects)) < 0.96]
    error = rng.normal(0, noise, (len(detected), 4)) * rng.lognormal(0, 0.5, images)[detected.image, None]
    box = detected.box + error.clip(-0.45, 0.45) * np.tile(detected.box[:, 2:] - detected.box[:, :2], 2)
    label = np.where(
        rng.random(len(detected)) < 0.05, rng.integers(classes, size=len(detected)), detected.label
    )
    score = rng.beta(6, 2, len(detected)) * np.exp(-np.abs(error).sum(axis=1))
    count = images * per_image
    false_positives = (
        np.repeat(np.arange(images), per_image),
        rng.integers(classes, size=count),
        rng.beta(1, 9, count),
    )
    predictions = Predictions.concat_parts(
        [
            Predictions(detected.image, label, score, box),
            Predictions(*false_positives, generate_boxes(rng, count)),
        ]
    )
    predictions = predictions[np.lexsort((-predictions.score, predictions.image))]
    return predictions[compute_group_ranks(predictions.image) < per_image]


def build_vocabulary(classes: int) -> Vocabulary:
    return Vocabulary(f"class {index}" for index in range(classes))


def build_coco_entries(boxes: Predictions | GroundTruth, **columns: np.ndarray) -> list[dict]:
    xywh = np.hstack([boxes.box[:, :2], boxes.box[:, 2:] - boxes.box[:, :2]]).round(2)
    columns = {"image_id": boxes.image, "category_id": boxes.label, "bbox": xywh, **columns}
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=False)) for row in rows]


def time_call(function: Callable, *arguments: object) -> tuple:
    started = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        result = function(*arguments)
    return result, time.perf_counter() - started


@app.command("speed")
@click.option("--images", default=5000)
def measure_speed(images: int) -> None:
    """Time loading COCO files and computing the twelve metrics, with 100 detections per image."""
    import faster_coco_eval
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    rng = np.random.default_rng(0)
    objects = generate_objects(rng, images, per_image=7.3, classes=80)
    predictions = generate_predictions(rng, objects, per_image=100)
    annotation_ids = np.arange(1, len(objects) + 1)
    annotations = {
        "info": {},
        "images": [{"id": image, "width": SIDE, "height": SIDE} for image in range(images)],
        "categories": [{"id": index, "name": str(index)} for index in range(80)],
        "annotations": build_coco_entries(
            objects, id=annotation_ids, area=objects.area, iscrowd=objects.crowd.astype(int)
        ),
    }

    def wrap_coco_tool(load: Callable, evaluator: Callable) -> tuple[Callable, Callable]:
        def read_files(annotations_file: str, results_file: str) -> tuple:
            ground_truth = load(annotations_file)
            return ground_truth, ground_truth.loadRes(results_file)

        def evaluate(*loaded: object) -> list[float]:
            evaluation = evaluator(*loaded, "bbox")
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
            return evaluation.stats[:12]

        return read_files, evaluate

    tools = {
        "boxscore": (load_files, compute_coco_metrics),
        "faster-coco-eval": wrap_coco_tool(faster_coco_eval.COCO, faster_coco_eval.COCOeval_faster),
        "pycocotools": wrap_coco_tool(COCO, COCOeval),
    }
    print(f"{images:,} images, {len(objects):,} objects, {len(predictions):,} detections")
    with tempfile.TemporaryDirectory() as directory:
        files = [f"{directory}/annotations.json", f"{directory}/results.json"]
        Path(files[0]).write_text(json.dumps(annotations))
        Path(files[1]).write_text(
            json.dumps(build_coco_entries(predictions, score=predictions.score.round(3)))
        )
        baseline = None
        for name, (read, evaluate) in tools.items():
            loaded, loading = time_call(read, *files)
            metrics, evaluating = time_call(evaluate, *loaded)
            baseline = baseline or (metrics, evaluating, loading + evaluating)
            print(
                f"{name:17} evaluate {evaluating:6.2f} s ({evaluating / baseline[1]:.1f}x),"
                f" with loading {loading + evaluating:6.2f} s ({(loading + evaluating) / baseline[2]:.1f}x),"
                f" largest difference {np.abs(np.subtract(metrics, baseline[0])).max():.0e}"
            )


def load_files(annotations_file: str, results_file: str) -> tuple[ResultsFile, GroundTruth]:
    ground_truth = pa.Table.from_pylist(json.loads(Path(annotations_file).read_bytes())["annotations"])
    xywh, crowd = (
        pc.list_flatten(ground_truth["bbox"]).to_numpy().reshape(-1, 4),
        ground_truth["iscrowd"].to_numpy() > 0,
    )
    image, label, area = (ground_truth[name].to_numpy() for name in ("image_id", "category_id", "area"))
    objects = GroundTruth(
        image, label, np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]]), crowd, crowd, area
    )
    return read_results([Path(results_file).read_bytes()], results_file), objects


def compute_coco_metrics(results: ResultsFile, objects: GroundTruth) -> list[float | None]:
    image = np.int32([id for references in results.iter_image_references() for id, _ in references])
    label, entries = np.int32([id for id, _ in results.classes]), results.entries.read_all()
    entries = replace(entries, image=image[entries.image], label=label[entries.label])
    matches = coco.match_predictions(select_detections(entries, get_detection_limit(objects)), objects)
    return [*coco.compute_curves(coco.build_class_rankings(*matches)).compute_coco_metrics().values()]


_RANK = """
import sys
from boxscore.evaluation.ranking import rank_models
from boxscore.settings.ranking import RankSettings
from boxscore.storage import Directory

rank_models(Directory(sys.argv[1]), RankSettings(slice=sys.argv[2:]), [])
"""
# A child's peak memory starts at its parent's, so a small process starts the command.
_MEASURE = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run([sys.executable, *sys.argv[2:]], check=True, stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(f"{sys.argv[1]}: {time.perf_counter() - started:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} CPU s,",
      f"peak memory {peak / 1e9:.2f} GB")
"""
_ROWS_PER_FILE = 20_000


def measure_process(title: str, *arguments: str) -> None:
    """Run Python with `arguments`, and print its time and the peak memory of its largest process."""
    subprocess.run([sys.executable, "-c", _MEASURE, title, *arguments], check=True)


def generate_rows(rng: np.random.Generator, images: int, per_image: int, split: str) -> pa.Table:
    objects, vocabulary = generate_objects(rng, images, per_image=7.3, classes=80), build_vocabulary(80)
    values = [
        vocabulary.decode_codes(objects.label),
        *objects.box.T,
        objects.ignore,
        objects.crowd,
        objects.area,
    ]
    ground_truth = pa.ListArray.from_arrays(
        np.searchsorted(objects.image, np.arange(images + 1)).astype(np.int32),
        pa.StructArray.from_arrays(values, fields=list(OBJECTS.value_type)),
    )
    constants = {"image": "", "split": split, "status": "ok", "width": SIDE, "height": SIDE}
    table = pa.table({name: [value] * images for name, value in constants.items()})
    table = table.append_column("objects", ground_truth if split == "all" else pa.nulls(images, OBJECTS))
    predictions = generate_predictions(rng, objects, per_image)
    return build_rows_from_predictions(
        table, predictions, vocabulary, model="model", model_id="model", threshold=0.3
    )


@app.command("memory")
@click.option("--labelled", default=100_000)
@click.option("--unlabelled", default=0)
@click.option("--detections", default=100, help="Per labelled image. An unlabelled image has 5.")
@click.option("--slices", is_flag=True, help="Also compute the metrics of four cameras.")
@click.option("--out", type=click.Path(), help="Keep the rows here, and reuse them if they exist.")
def measure_memory(labelled: int, unlabelled: int, detections: int, slices: bool, out: str | None) -> None:
    """Rank and report on stored rows, as `score` and `train` do. Every file has the same boxes."""
    with contextlib.nullcontext(out) if out else tempfile.TemporaryDirectory() as path:
        if not (directory := Directory(path)).has_key("predictions"):
            write_rows(directory, {"all": (labelled, detections), "unlabelled": (unlabelled, 5)})
        print(f"{labelled:,} labelled and {unlabelled:,} unlabelled rows", flush=True)
        measure_process("ranking", "-c", _RANK, path, *[r"camera=(cam\d)"] * slices)
        measure_process("report", "-m", "boxscore", "report", path)
        if unlabelled:
            write_nightly_rows(directory)
            measure_process("report after 1,000 new rows", "-m", "boxscore", "report", path)


def write_rows(directory: Directory, counts_by_split: dict[str, tuple[int, int]]) -> None:
    """Write `predictions` and `manifest`, given each split's numbers of images and detections per image."""
    with open_execution(
        directory, "score", RankSettings(), Directory(directory.get_uri("data")), overwrite=False
    ):
        pass  # the report groups the rows by the run that wrote them
    rng, file_numbers = np.random.default_rng(0), itertools.count()
    for split, (image_count, per_image) in counts_by_split.items():
        if not image_count:
            continue
        template = generate_rows(rng, min(image_count, _ROWS_PER_FILE), per_image, split)
        for start, file in zip(range(0, image_count, _ROWS_PER_FILE), file_numbers, strict=False):
            table = template[: image_count - start]
            names = pa.array([f"cam{row % 4}/{file:06}/{row:06}.jpg" for row in range(len(table))])
            for column in ("image", "uri", "content_hash"):
                table = with_column(table, column, names)
            directory.write(f"predictions/model/{file:06}.parquet", to_parquet(table))
            directory.write(f"manifest/{file:06}.parquet", to_parquet(conform_table(table, MANIFEST)))


def write_nightly_rows(directory: Directory) -> None:
    data = Directory(directory.get_uri("data"))
    with open_execution(directory, "score", RankSettings(), data, overwrite=False) as execution:
        rows = generate_rows(np.random.default_rng(1), 1000, 5, "unlabelled")
        rows = with_column(rows, "image", pa.array([f"new/{row}.jpg" for row in range(len(rows))]))
        directory.write("predictions/model/999999.parquet", to_parquet(rows))
        execution.new = len(rows)


@app.command("commands")
@click.option("--images", default=100_000)
@click.option("--objects", default=3.0, help="The mean per image.")
@click.option("--detections", default=10, help="Per image.")
@click.option("--out", type=click.Path(), help="Keep the dataset here, and reuse it if it exists.")
@click.option("--stub-images", is_flag=True, help="Check the dataset without reading an image file.")
def measure_commands(
    images: int, objects: float, detections: int, stub_images: bool, out: str | None
) -> None:
    """Run `evaluate` and `report` on a COCO dataset of blank images."""
    with contextlib.nullcontext(out) if out else tempfile.TemporaryDirectory() as path:
        data, results = Path(path, "data"), Path(path, "results.json")
        if not results.exists():
            write_dataset(data, results, images, objects, detections)
        print(f"{images:,} images, a results file of {results.stat().st_size / 1e6:,.0f} MB", flush=True)
        with tempfile.TemporaryDirectory() as scores:
            arguments = [str(data), "--predictions", str(results), "--out", scores]
            setup = build_install_statement(SIDE) if stub_images else "pass"
            script = f"{setup}; from boxscore import cli; cli.main()"
            measure_process("evaluate", "-c", script, "evaluate", *arguments)
            measure_process("report", "-m", "boxscore", "report", scores)


def write_dataset(data: Path, results: Path, images: int, objects: float, detections: int) -> None:
    rng, parts = np.random.default_rng(0), defaultdict[str, list[bytes]](list)
    for start in range(0, images, _ROWS_PER_FILE):
        ids = range(start, min(start + _ROWS_PER_FILE, images))
        names = [f"{start}/{image_id}.png" for image_id in ids]
        (data / str(start)).mkdir(parents=True)
        Image.new("1", (SIDE, SIDE)).save(data / names[0])
        for name in names[1:]:
            os.link(f"{data}/{names[0]}", f"{data}/{name}")
        boxes = generate_objects(rng, len(ids), objects, classes=80)
        predictions = generate_predictions(rng, boxes, detections)
        entries = {
            "images": [
                {"id": image_id, "file_name": name, "width": SIDE, "height": SIDE}
                for image_id, name in zip(ids, names, strict=True)
            ],
            "annotations": build_coco_entries(replace(boxes, image=boxes.image + start)),
            "results": build_coco_entries(
                replace(predictions, image=predictions.image + start), score=predictions.score.round(3)
            ),
        }
        for key, values in entries.items():
            parts[key].append(msgspec.json.encode(values)[1:-1])
    lists = {key: msgspec.Raw(b"[%b]" % b",".join(texts)) for key, texts in parts.items()}
    results.write_bytes(lists.pop("results"))
    categories = [{"id": index, "name": f"class {index}"} for index in range(80)]
    (data / "annotations.json").write_bytes(msgspec.json.encode(lists | {"categories": categories}))


@app.command("intervals")
@click.option("--trials", default=2000)
@click.option("--images", default=370)
@click.option("--objects", default=1.0)
@click.option("--classes", default=2)
@click.option("--seed", default=0)
def measure_intervals(trials: int, images: int, objects: float, classes: int, seed: int) -> None:
    """Sample many datasets from one population, whose true metrics are estimated on 200,000 images."""
    rng, vocabulary, bootstrap = np.random.default_rng(seed), build_vocabulary(classes), Bootstrap(images)

    def evaluate_random_model(ground_truth: GroundTruth, resamples: Bootstrap):
        predictions = generate_predictions(rng, ground_truth, per_image=round(objects * 2) + 2)
        return compute_metrics(
            match_batch(predictions, ground_truth, 0.2, ground_truth.image.max() + 1).to_match_results(),
            resamples,
            vocabulary,
        )

    population = evaluate_random_model(
        generate_objects(rng, 200_000, objects, classes), Bootstrap(200_000)
    ).summary
    covered, different = [], []
    for _ in range(trials):
        ground_truth = generate_objects(rng, images, objects, classes)
        first, second = (
            evaluate_random_model(ground_truth, bootstrap),
            evaluate_random_model(ground_truth, bootstrap),
        )
        covered += [
            {
                name: row[f"{name}_low"] <= population[name] <= row[f"{name}_high"]
                for name in ("mean_iou", "map")
            }
            for row in (first.summary, second.summary)
        ]
        different.append(
            {name: margin.excludes_zero for name, margin in compute_margins(first, second, bootstrap).items()}
        )
    print(f"{trials:,} trials of {images:,} images with {objects:g} objects each and {classes} classes")
    for title, outcomes in {
        "intervals that cover": covered,
        "equal models called different": different,
    }.items():
        print(
            f"{title}:",
            ", ".join(f"{name} {np.mean([row[name] for row in outcomes]):.1%}" for name in outcomes[0]),
        )


@app.command("thresholds")
@click.argument("run")
@click.option("--trials", default=100)
def measure_thresholds(run: str, trials: int) -> None:
    """Select thresholds on a random half of the val and test images, and measure F1 on the other half."""
    rng, rows = np.random.default_rng(0), read_table(Directory(run), "predictions")
    for model in rows["model"].unique():
        images = rows.filter((pc.field("model") == model) & pc.field("split").isin(["val", "test"]))
        vocabulary = Vocabulary()
        matches, objects = coco.match_predictions(
            Predictions.from_arrow(images["detections"], vocabulary),
            GroundTruth.from_arrow(images["objects"], vocabulary),
        )
        scores = []
        for _ in range(trials):
            is_fitted = rng.permutation(len(images)) % 2 == 0
            fitted = matches[is_fitted[matches.image]], objects[is_fitted[objects.image]]
            thresholds, held_out = select_thresholds([fitted], vocabulary), matches[~is_fitted[matches.image]]
            object_count = objects.is_counted[~is_fitted[objects.image], 0].sum()
            for limits in (thresholds.common, thresholds.to_array(vocabulary.names)[held_out.label]):
                true_count, false_count = (
                    flags.sum() for flags in held_out[held_out.score >= limits].get_flags_at_iou50()
                )
                scores.append(2 * true_count / (true_count + false_count + object_count))
        common, by_class = np.reshape(scores, (trials, 2)).T
        print(
            f"{model}, {len(images):,} images of {len(vocabulary.names)} classes: F1 {common.mean():.4f} with"
            f" one threshold, {by_class.mean():.4f} per class (deviation {(by_class - common).std():.4f})"
        )


@app.command("suspects")
@click.argument("run")
@click.option("--seeds", default=5)
def measure_suspects(run: str, seeds: int) -> None:
    """Corrupt 2% of the val and test labels, and count how many are among the top 4% of suspects.

    Half get another class. The others move by 25 to 50% of their size, in a random direction.
    """
    rows = read_table(Directory(run), "predictions")
    rows = rows.filter(pc.is_in(rows["split"], pa.array(["val", "test"])))
    ground_truth = {
        row["image"]: row for row in rows.select(["image", "objects", "width", "height"]).to_pylist()
    }
    images = sorted(image for image, row in ground_truth.items() if row["objects"])
    classes = sorted({item["label"] for image in images for item in ground_truth[image]["objects"]})
    detected_count = total = 0
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        sample = rng.choice(images, round(0.02 * len(images)), replace=False).tolist()
        corrupted = {
            image: corrupt_objects(rng, ground_truth[image], classes, swap=index % 2 == 0)
            for index, image in enumerate(sample)
        }
        objects = [
            corrupted.get(image, ground_truth[image]["objects"]) for image in rows["image"].to_pylist()
        ]
        changed = recompute_matches(with_column(rows, "objects", pa.array(objects, OBJECTS)))
        with tempfile.TemporaryDirectory() as directory:
            for model in changed["model_id"].unique():
                write_table(
                    Directory(directory),
                    f"predictions/{model}",
                    changed.filter(pc.equal(changed["model_id"], model)),
                )
            rank_models(Directory(directory), RankSettings(), [])
            top = read_table(Directory(directory), "suspects")["image"][
                : round(0.04 * len(images))
            ].to_pylist()
        found_count = len(corrupted.keys() & top)
        detected_count, total = detected_count + found_count, total + len(corrupted)
        print(f"seed {seed}: {found_count} of {len(corrupted)} corrupted images are among the top {len(top)}")
    print(f"{detected_count / total:.1%} in all, on {len(images):,} images")


def corrupt_objects(rng: np.random.Generator, row: dict, classes: list[str], swap: bool) -> list[dict]:
    first, *others = row["objects"]
    if swap and len(classes) > 1:
        return [
            first | {"label": str(rng.choice([name for name in classes if name != first["label"]]))},
            *others,
        ]
    box, angle = np.array([first[corner] for corner in CORNERS]), rng.uniform(0, 2 * np.pi)
    shift = rng.uniform(0.25, 0.5) * np.array([np.cos(angle), np.sin(angle)]) * (box[2:] - box[:2])
    moved = (box + np.tile(shift, 2)).clip(0, [row["width"], row["height"]] * 2)
    return [first | dict(zip(CORNERS, moved.tolist(), strict=True)), *others]


if __name__ == "__main__":
    app()
