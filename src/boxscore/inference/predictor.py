"""`boxscore.load` and `Model.predict`: run a stored model from Python, without Ray or torch."""

import math
import os
import warnings
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property, partial
from itertools import islice
from typing import Any, cast

import numpy as np
from PIL import Image

from boxscore.artifacts.model_cards import StoredModel
from boxscore.core.boxes import MIN_STORED_SCORE
from boxscore.core.prefetch import Prefetcher, prefetch_calls
from boxscore.core.transforms import InputTransform
from boxscore.errors import BoxscoreError, InputError
from boxscore.inference.detection import NON_FINITE_MESSAGE, describe_truncation, predict_detections
from boxscore.inference.engines import Engine, PackedModel
from boxscore.inference.inputs import AnyImage, InputImage, create_image_reader
from boxscore.inference.lookup import get_best_model, get_named_model, load_run_models
from boxscore.inference.prediction import Detection, Prediction
from boxscore.models.registry import PRETRAINED_ENGINE
from boxscore.runtime import cluster
from boxscore.storage import Directory

_MAX_THREADS_PER_IMAGE = 4  # more threads do not speed up one small image
# Decoding several images and then running them uses the CPU caches better than alternating.
_TARGET_BATCH_MS, _MAX_BATCH_SIZE = 20, 8


class Model:
    """A model that runs on the CPU. `card` has its classes, thresholds and preprocessing.

    It is pickled with its weights, so a process that unpickles it needs no access to the run's directory.
    """

    def __init__(self, stored: StoredModel) -> None:
        self.card = stored.card
        self._packed_model = PackedModel.from_stored(stored, on_gpu=False)
        _ = self._engine  # an invalid graph fails now, not at the first image

    def __repr__(self) -> str:
        return f"Model({self.card.name!r}, classes={self.card.classes})"

    def __getstate__(self) -> dict[str, Any]:
        return {"card": self.card, "_packed_model": self._packed_model}

    def predict(
        self, images: AnyImage | Iterable[AnyImage], min_score: float | Mapping[str, float] | None = None
    ) -> Prediction | list[Prediction]:
        """Return one image's detections by descending score, or one such list for each of several images.

        An image is a path, a URL, a file's bytes, a PIL image or a uint8 RGB array (H, W, 3). A model that
        was trained on high-bit-depth images also accepts an array (H, W) or (H, W, bands) of raw samples.
        `min_score` replaces the model's thresholds: all of them, or those of the classes in a mapping.
        """
        thresholds = self._resolve_thresholds(min_score)
        is_stack = isinstance(images, np.ndarray) and images.ndim == 4
        if isinstance(images, str | os.PathLike | bytes | Image.Image | np.ndarray) and not is_stack:
            read_image = create_image_reader(images, self.card.preprocessing.value_range)
            return self._predict_batch(self._engine, [read_image()], thresholds)[0]
        return self._predict_iterable(cast(Iterable[AnyImage], images), thresholds)

    def _resolve_thresholds(self, min_score: float | Mapping[str, float] | None) -> np.ndarray:
        """Return the threshold (classes,) of each class."""
        classes = self.card.classes
        for label in min_score if isinstance(min_score, Mapping) else ():
            if label not in classes:
                raise InputError(
                    f"min_score has the key {label!r}, which is not a class of {self.card.name}. "
                    f"Choose from {', '.join(classes)}."
                )
        return self.card.thresholds.override(min_score).to_array(classes).clip(min=MIN_STORED_SCORE)

    def _predict_iterable(self, images: Iterable[AnyImage], thresholds: np.ndarray) -> list[Prediction]:
        engine, thread_count = self._concurrent_engine
        open_directory = cache(Directory)  # each Directory checks its storage once
        value_range = self.card.preprocessing.value_range
        readers = (create_image_reader(image, value_range, open_directory) for image in images)
        inputs = (read_image() for read_image in Prefetcher(is_slow=False)(readers))
        batch_size = min(
            math.ceil(_TARGET_BATCH_MS / (self.card.latency_ms or _TARGET_BATCH_MS)), _MAX_BATCH_SIZE
        )
        batches = iter(lambda: list(islice(inputs, batch_size)), [])
        calls = (partial(self._predict_batch, engine, batch, thresholds) for batch in batches)
        with ThreadPoolExecutor(thread_count) as pool:
            return [
                prediction
                for get_result in prefetch_calls(pool, calls, 2 * thread_count)
                for prediction in get_result()
            ]

    @cached_property
    def _engine(self) -> Engine:
        return self._packed_model.create_engine(min(cluster.count_local_cpus(), _MAX_THREADS_PER_IMAGE))

    @cached_property
    def _concurrent_engine(self) -> tuple[Engine, int]:
        """An engine and its number of concurrent calls. One core per image is faster than sharing cores."""
        if self.card.engine.name == PRETRAINED_ENGINE:  # each concurrent image would use gigabytes
            return self._engine, 1
        return self._packed_model.create_engine(threads=1), cluster.count_local_cpus()

    def _predict_batch(
        self, engine: Engine, images: list[InputImage], thresholds: np.ndarray
    ) -> list[Prediction]:
        transform, classes, lowest_threshold = (
            self.card.preprocessing,
            self.card.classes,
            thresholds.min().item(),
        )
        pixels, sizes_wh = zip(*(_transform_image(image, transform) for image in images), strict=True)
        result = predict_detections(engine, transform, pixels, np.array(sizes_wh), lowest_threshold)
        for index in np.flatnonzero(~result.is_finite):
            raise BoxscoreError(f"Cannot score {images[index].name}: {self.card.name} {NON_FINITE_MESSAGE}")
        for index in np.flatnonzero(result.is_truncated):
            message = describe_truncation(result.detections.scores[index], lowest_threshold)
            warnings.warn(f"{images[index].name}: {self.card.name} {message}", stacklevel=1)
        predictions = []
        for image, boxes, scores, labels in zip(images, *result.detections, strict=True):
            detections = [
                Detection(classes[labels[index]], float(scores[index]), *boxes[index].tolist())
                for index in np.flatnonzero(scores >= lowest_threshold)
                if float(scores[index]) >= thresholds[labels[index]]
            ]
            predictions.append(Prediction(detections, image))
        return predictions


def load(run: str | os.PathLike[str], model: str | None = None) -> Model:
    """Load the model named `model` from the directory or URL `run`, or by default its best model."""
    run_directory = Directory(run)
    models = load_run_models(run_directory)
    return Model(
        get_best_model(run_directory, models, None)
        if model in (None, "best")
        else get_named_model(run_directory, models, str(model))
    )


def _transform_image(image: InputImage, transform: InputTransform) -> tuple[np.ndarray, tuple[int, int]]:
    """Return the pixels that `transform` produces for `image`, and the image's full size."""
    decoded = image.decode(transform.decode_wh)
    return transform.resize_image(decoded.pixels, decoded.metadata[:2]), decoded.metadata[:2]
