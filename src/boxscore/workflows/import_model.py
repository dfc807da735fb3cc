"""`boxscore import`: convert another tool's ONNX detector, store it in a run, and rank it there."""

import re
import time
from dataclasses import asdict, dataclass
from pathlib import PurePosixPath

import numpy as np
import pyarrow as pa

from boxscore.artifacts.licences import describe_restriction
from boxscore.artifacts.model_cards import (
    GRAPH_FILE,
    IMPORTED_ENGINE,
    TRAINING_IMAGES_FILE,
    EngineConfig,
    ModelCard,
    Origin,
    compute_sha256,
)
from boxscore.artifacts.tables import to_parquet
from boxscore.core.terminal import escape_control_characters
from boxscore.datasets import discover_source
from boxscore.datasets.classes import clean_label, normalize_class_name
from boxscore.datasets.loader import ImageLoader, LoadFailure
from boxscore.errors import BoxscoreError, InputError
from boxscore.evaluation.ranking import Ranking
from boxscore.inference.onnx_engine import OnnxEngine
from boxscore.models.imported.conversion import (
    convert_graph,
    count_parameters,
    create_test_input,
    report_runtime_errors,
)
from boxscore.models.imported.description import build_graph_spec
from boxscore.models.imported.exporters import recognize_export
from boxscore.models.imported.loading import load_graph
from boxscore.models.imported.postprocessing import SLOT_COUNT
from boxscore.models.imported.spec import GraphSpec, UnsupportedGraphError, describe_signature
from boxscore.settings.data import DataSettings
from boxscore.settings.import_model import RESERVED_NAMES, ImportSettings
from boxscore.storage import Directory
from boxscore.workflows.import_storage import add_model_to_run

_DEFAULT_THRESHOLD = 0.5
_TIMED_RUN_COUNT = 3


@dataclass(frozen=True)
class ImportResult:
    out: str
    card: ModelCard
    ranking: Ranking | None
    """None unless `out` is a finished training run."""

    def __repr__(self) -> str:
        card, size = self.card, self.card.preprocessing
        lines = [
            f"Imported {card.name} ({card.network['exporter'] or 'described by flags'}) into {self.out}: "
            f"{len(card.classes):,} classes, {size.width}×{size.height} {size.fit}, "
            f"threshold {card.threshold:g}, {card.latency_ms:.0f} ms per image on one core."
        ]
        if restriction := describe_restriction(card.origin.licence):
            lines.append(f"Its licence, {card.origin.licence}, {restriction}.")
        summary = "\n".join(map(escape_control_characters, lines))
        if self.ranking:
            return f"{summary}\n\n{self.ranking}\n\nThe report is {self.out}/report.html"
        return f"{summary}\nTo use it: boxscore score DATA --run {self.out} --models {card.name}"


def import_model(settings: ImportSettings) -> ImportResult:
    """Import `settings.file` into `settings.out`. A graph that is refused leaves the run unchanged."""
    model = load_graph(settings.file)
    signature, parameter_counts = describe_signature(model.graph), count_parameters(model)
    try:
        conventions = recognize_export(model)
        spec = build_graph_spec(model.graph, conventions, settings)
        classes, label_by_id = _select_classes(spec, settings.keep_classes)
        files = {GRAPH_FILE: convert_graph(model, spec, label_by_id)}
        with report_runtime_errors():
            latency_ms = _measure_latency_ms(OnnxEngine(files[GRAPH_FILE]), create_test_input(spec))
    except UnsupportedGraphError as error:
        raise InputError(f"Cannot import {settings.file}: {error}\n{signature}") from None
    if settings.trained_on:
        files[TRAINING_IMAGES_FILE] = to_parquet(
            _hash_training_images(settings.trained_on, Directory(settings.out))
        )

    name, transform = settings.name or _derive_name(settings.file, spec), spec.build_transform()
    hashes = {file: compute_sha256(data) for file, data in files.items()}
    model_id = compute_sha256(repr((name, classes, asdict(transform), hashes)).encode())[:16]
    card = ModelCard(
        name=name,
        model_id=model_id,
        config_id=model_id,
        classes=classes,
        preprocessing=transform,
        threshold=settings.threshold or conventions.get("threshold", _DEFAULT_THRESHOLD),
        engine=EngineConfig(
            name=IMPORTED_ENGINE,
            precision=max(["float32", *parameter_counts], key=parameter_counts.__getitem__),
        ),
        origin=Origin(source=Directory(settings.file).url, licence=conventions.get("licence")),
        network=asdict(spec) | {"max_detections": SLOT_COUNT},
        recipe={},
        parameters=parameter_counts.total(),
        train_seconds=0,
        latency_ms=latency_ms,
        sha256=hashes,
    )
    run = Directory(settings.out)
    return ImportResult(run.url, *add_model_to_run(run, card, files, overwrite=settings.overwrite))


def _select_classes(spec: GraphSpec, kept_names: list[str]) -> tuple[list[str], np.ndarray]:
    """Return the card's classes, and each class id's index in them or -1. Ids with one name share a class."""
    key_by_id = {
        index: key for index, name in sorted(spec.class_names.items()) if (key := normalize_class_name(name))
    }
    if unknown := [name for name in kept_names if normalize_class_name(name) not in key_by_id.values()]:
        raise InputError(
            f"keep_classes names {unknown[0]!r}, which is not a class of the model. "
            f"Choose from {', '.join(map(repr, [*spec.class_names.values()][:100]))}."
        )
    kept_keys = {*map(normalize_class_name, kept_names)} or {*key_by_id.values()}
    classes, labels, label_by_id = list[str](), dict[str, int](), np.full(max(key_by_id) + 1, -1, np.int64)
    for index, key in key_by_id.items():
        if key in kept_keys:
            label_by_id[index] = labels.setdefault(key, len(labels))
            classes += [clean_label(spec.class_names[index])] * (len(labels) - len(classes))
    return classes, label_by_id


def _derive_name(file: str, spec: GraphSpec) -> str:
    """Return the file's stem. Ultralytics names its file `best.onnx`, and `best` is reserved."""
    name = re.sub(r"[^\w.-]+", "-", PurePosixPath(Directory(file).url).stem)[:100].strip(".-")
    return name if name and name not in RESERVED_NAMES else (spec.exporter or "imported").lower()


def _measure_latency_ms(engine: OnnxEngine, pixels: np.ndarray) -> float:
    latencies_ms = []
    for _ in range(_TIMED_RUN_COUNT):
        start_time = time.thread_time()
        engine(pixels)
        latencies_ms.append((time.thread_time() - start_time) * 1000)
    return float(np.median(latencies_ms)) or 1e-3  # the CPU clock can have a resolution of 10 ms


def _hash_training_images(data: str, run: Directory) -> pa.Table:
    """Return the images of the dataset `data` with their splits. An image without one counts as `train`."""
    source = discover_source(DataSettings(data=data), outputs=[run])
    source.require_complete_listing()
    entries = source.entries.select(["image", "version", "split"]).to_pylist()
    for entry, image in zip(entries, ImageLoader(source.root).prefetch_images(entries), strict=True):
        result = image.load(len)
        if isinstance(result, LoadFailure) and not result.content_hash:
            raise BoxscoreError(
                f"Cannot read {entry['image']} in trained_on={data!r}: {result.message}. Restore it."
            )
        entry |= {"content_hash": result.content_hash, "split": entry["split"] or "train"}
    return pa.Table.from_pylist(
        entries, pa.schema(dict.fromkeys(["image", "content_hash", "split"], pa.string()))
    )
