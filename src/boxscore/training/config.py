"""Resolution of a recipe's unset fields from the statistics of the training data."""

import hashlib
import json
import math
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from boxscore.core.boxes import CORNERS
from boxscore.core.crops import count_crops
from boxscore.core.input_size import SIZE_STEP, SizeStatistics, compute_input_wh
from boxscore.core.json_text import serialize_json
from boxscore.core.tiles import Preprocessing, Tiles
from boxscore.core.transforms import Resize
from boxscore.datasets.sensitivity import NO_SENSITIVE_CLASSES, SensitiveClasses
from boxscore.errors import InputError
from boxscore.models.registry import ARCHITECTURES, import_class
from boxscore.models.spec import NetworkSpec
from boxscore.models.transformer.families import get_native_input
from boxscore.settings.presets import Preset, Recipe


class TrainingData:
    """The manifest's `train` and `val` rows, in an order that depends on their content alone."""

    def __init__(self, manifest: pa.Table) -> None:
        ordered = manifest.sort_by([("content_hash", "ascending"), ("image", "ascending")])
        self.train, self.val = (ordered.filter(pc.field("split") == split) for split in ("train", "val"))
        objects = pc.list_flatten(self.train["objects"]).combine_chunks()
        valid_mask = pc.invert(objects.field("ignore"))
        image_indices = pc.list_parent_indices(self.train["objects"]).filter(valid_mask).to_numpy()
        objects = objects.filter(valid_mask)
        if not len(objects) or not len(self.val):
            raise InputError(
                f"There are {len(objects)} boxes in {len(self.train)} training images and {len(self.val)} "
                "validation images. Training needs boxes on at least two different images: label more."
            )
        self.classes: list[str] = sorted(pc.unique(objects.field("label")).to_pylist())
        self.object_counts: np.ndarray = pc.list_value_length(self.train["objects"]).to_numpy()
        self.sizes = SizeStatistics(
            np.stack([self.train[side].to_numpy() for side in ("width", "height")], axis=1),
            np.stack([objects.field(corner).to_numpy() for corner in CORNERS], axis=1),
            image_indices,
            pc.index_in(objects.field("label"), pa.array(self.classes)).to_numpy(),
        )
        self.mean_aspect_ratio = self.sizes.mean_aspect_ratio

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for rows in (self.train, self.val):
            for batch in rows.select(["content_hash", "split", "objects"]).to_batches(10_000):
                digest.update("".join(serialize_json(batch.to_struct_array()).to_pylist()).encode())
        return digest.hexdigest()


@dataclass(frozen=True)
class TrainingConfig:
    """The fully resolved configuration of one model."""

    name: str
    config_id: str
    """A hash of everything that training starts from. The `model_id` also hashes the resulting weights."""
    data_id: str
    classes: list[str]
    spec: NetworkSpec
    resize: Preprocessing
    epochs: int
    batch_size: int
    recipe: Recipe
    epoch_images: int
    sensitive_classes: SensitiveClasses = NO_SENSITIVE_CLASSES
    """They follow from the training images, so `config_id` does not include them."""
    source_classes: list[str] | None = None
    """The classes of the initial weights, if those are a trained model's and not a backbone's."""

    def __str__(self) -> str:
        grid = f"stride {self.spec.stride}, " if ARCHITECTURES[self.spec.head].is_multiscale else ""
        tiles = f" tiles at scale {self.resize.scale:g}" if isinstance(self.resize, Tiles) else ""
        return (
            f"{self.name}: input {self.resize.width}×{self.resize.height}{tiles}, {grid}"
            f"{self.epochs} epochs, batch {self.batch_size}"
        )


def resolve_training_config(
    name: str, preset: Preset, data: TrainingData, weights_id: str, resize: Preprocessing | None = None
) -> TrainingConfig:
    """Resolve `preset` for `data`. `resize` replaces the input that the recipe selects.

    `weights_id` identifies the initial weights in `config_id`.
    """
    recipe = preset.recipe
    if resize:
        size = round(math.sqrt(resize.width * resize.height))
    else:
        size, resize = _resolve_input(preset, data.sizes)
    tiles = asdict(resize) if isinstance(resize, Tiles) else None
    stride = recipe.stride or data.sizes.select_stride(resize, size)
    sample_count = int(count_crops(resize, data.sizes.images_wh, data.object_counts).sum())
    epochs = recipe.epochs or max(1, round(estimate_epochs(sample_count) * recipe.effort))
    batch_size = recipe.batch_size or _select_batch_size(sample_count)
    recipe = recipe.model_copy(
        update={"size": size, "stride": stride, "epochs": epochs, "batch_size": batch_size}
        | {"frozen_stride": stride // 2 if recipe.frozen_stride is None else recipe.frozen_stride}
        | {"tiles": True if tiles else None}
    )

    if not ARCHITECTURES[preset.head].is_multiscale:
        recipe = recipe.model_copy(update={"first_scale": 1.0})
    elif resize.width % SIZE_STEP or resize.height % SIZE_STEP:
        raise InputError(f"{name}: input_wh is {resize.width}×{resize.height}. Use multiples of {SIZE_STEP}.")

    spec = NetworkSpec(
        preset.backbone,
        preset.cut_after,
        preset.head,
        len(data.classes),
        resize.width,
        resize.height,
        stride,
        max_detections=min(max(100, 2 * int(data.object_counts.max())), 2000),
        options=preset.options,
    )
    if preset.options and ARCHITECTURES[preset.head].options:
        spec = _fit_head_options(spec, preset.options, data.sizes.compute_object_sizes(resize))
    sections = map(_drop_unset_fields, filter(None, (asdict(spec), recipe.model_dump(), tiles)))
    identity = json.dumps([name, data.fingerprint, weights_id, *sections])
    config_id = hashlib.sha256(identity.encode()).hexdigest()[:16]
    epoch_images = recipe.epoch_steps * batch_size if recipe.epoch_steps else sample_count
    return TrainingConfig(
        name,
        config_id,
        data.fingerprint,
        data.classes,
        spec,
        resize,
        epochs,
        batch_size,
        recipe,
        epoch_images,
    )


def _drop_unset_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Drop None and empty `fields`, so that adding a field changes no id. Stored ids include `cut_after`."""
    return {name: value for name, value in fields.items() if value not in (None, {}) or name == "cut_after"}


def _fit_head_options(spec: NetworkSpec, values: dict[str, Any], objects_wh: np.ndarray) -> NetworkSpec:
    options = import_class(ARCHITECTURES[spec.head].options)(**values).fit_to_objects(objects_wh)
    width, height = options.get_input_wh((spec.width, spec.height))
    return replace(spec, width=width, height=height, options=options.model_dump())


def _resolve_input(preset: Preset, sizes: SizeStatistics) -> tuple[int, Preprocessing]:
    """Return the side of a square with the input's area, and the transform to that input."""
    recipe, input_wh = preset.recipe, preset.recipe.input_wh
    is_automatic = not (recipe.size or input_wh)
    native = get_native_input(preset)
    supports_tiles = native or ARCHITECTURES[preset.head].is_multiscale
    can_select_tiles = recipe.tiles is None and is_automatic and supports_tiles
    is_tiled = recipe.tiles or (can_select_tiles and sizes.requires_tiles)
    if input_wh and not recipe.size:
        size = round(math.sqrt(math.prod(input_wh)))
    else:
        size = recipe.size or round((native.size if native else sizes.select_input_size()) * recipe.detail)
        is_square = recipe.fit != "stretch" or is_tiled or (native and native.is_square)
        width, height = input_wh or (1 if is_square else sizes.mean_aspect_ratio, 1)
        input_wh = compute_input_wh(size, width / height)
    if not is_tiled:
        return size, Resize(*input_wh, recipe.fit)
    tiles = sizes.select_tiles(None if is_automatic else input_wh, recipe.detail)
    return round(math.sqrt(tiles.width * tiles.height)), tiles


def estimate_epochs(image_count: int) -> float:
    """Return an epoch count with which the step count grows as the square root of `image_count`."""
    return min(max(800 / math.sqrt(image_count), 6), 80)


def _select_batch_size(image_count: int) -> int:
    return 16 if image_count < 8_000 else 32 if image_count < 30_000 else 64 if image_count < 100_000 else 128
