"""The supported detector families, their authors' fine-tuning recipes, and their presets."""

from typing import Any, NamedTuple

from boxscore.settings.presets import Preset, Recipe

HUB_PREFIX = "hf:"
TRANSFORMER_HEAD = "transformer"
"""The `head` of a preset whose `backbone` is a detector's checkpoint."""

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Family(NamedTuple):
    """What differs between the families. Module names are those of the transformers model."""

    class_name: str
    """The model class in transformers."""
    recipe: dict[str, Any]
    """The fields of the authors' `Recipe`."""
    size: int | None
    """The side of a square with the area of the authors' input. None if the checkpoint states it."""
    is_square: bool
    """Whether the authors stretch every image to a square."""
    backbone: str
    """The module that `backbone_rate` applies to."""
    class_modules: str
    """A regular expression for the modules that have a row for each class."""
    background_module: str | None
    """The one of `class_modules` that has a last row for "no object"."""
    config_overrides: dict[str, Any]
    """The settings that fine-tuning requires, whatever the checkpoint states."""
    mean: tuple[float, ...] = _IMAGENET_MEAN
    std: tuple[float, ...] = _IMAGENET_STD
    uses_softmax: bool = False
    """Whether the class scores are a softmax that includes "no object", instead of independent sigmoids."""
    frozen_parameters: str | None = None
    """A regular expression for the beginning of the names of the parameters that are not trained."""
    layer_decay: float = 1
    """The learning rate of each transformer layer of the backbone, relative to that of the next."""
    decoder_rate: float = 1
    """The decoder's learning rate, as a multiple of `learning_rate`."""
    mean_loss_prefix: str | None = None
    """The losses that are means over queries. The others are divided by the worker's own box count.

    None if transformers divides by the mean box count of all workers.
    """


_SHARED_RECIPE = {"optimizer": "adam", "max_gradient_norm": 0.1}

FAMILIES = {
    # The recipe is from main.py of facebookresearch/detr.
    "detr": Family(
        "DetrForObjectDetection",
        _SHARED_RECIPE | {"learning_rate": 1e-4, "backbone_rate": 0.1, "weight_decay": 1e-4, "batch_size": 4},
        size=800,
        is_square=False,
        backbone="model.backbone.model",
        class_modules="class_labels_classifier",
        background_module="class_labels_classifier",
        config_overrides={},
        uses_softmax=True,
        frozen_parameters=r"model\.backbone\.model\.(conv1|layer1|embedder|encoder\.stages\.0)\.",
        mean_loss_prefix="loss_ce",
    ),
    # The recipe is from dfine_hgnetv2_s_obj2custom.yml of Peterande/D-FINE, and the files that it includes.
    "d_fine": Family(
        "DFineForObjectDetection",
        _SHARED_RECIPE
        | {"learning_rate": 2.5e-4, "backbone_rate": 0.5, "weight_decay": 1.25e-4}
        | {"ema_decay": 0.9999, "ema_warmup_steps": 1000},
        size=640,
        is_square=True,
        backbone="model.backbone.model",
        class_modules=r"(model\.decoder\.)?class_embed\.\d+|model\.(enc_score_head|denoising_class_embed)",
        background_module="model.denoising_class_embed",
        # Tying would replace the prediction heads of every decoder layer with those of the first.
        config_overrides={"tie_word_embeddings": False, "anchor_image_size": None, "eval_size": None},
        mean=(0, 0, 0),
        std=(1, 1, 1),
        mean_loss_prefix="loss_ddf",
    ),
    # The recipe is from TrainConfig of roboflow/rf-detr: `backbone_rate` is lr_encoder / lr, times the square
    # of lr_component_decay.
    "rf_detr": Family(
        "RfDetrForObjectDetection",
        _SHARED_RECIPE
        | {"learning_rate": 1e-4, "backbone_rate": 0.735, "weight_decay": 1e-4, "batch_size": 4}
        | {"ema_decay": 0.993, "ema_warmup_steps": 100},
        size=None,
        is_square=True,
        backbone="model.backbone.backbone",
        class_modules=r"class_embed|model\.enc_out_class_embed\.\d+",
        background_module=None,
        config_overrides={},
        layer_decay=0.8,
        decoder_rate=0.7,
    ),
}
"""By the `model_type` in a checkpoint's `config.json`."""


def _create_preset(repository: str, model_type: str, about: str) -> Preset:
    recipe = Recipe.from_values(FAMILIES[model_type].recipe)
    return Preset(backbone=HUB_PREFIX + repository, head=TRANSFORMER_HEAD, recipe=recipe, about=about)


TRANSFORMER_PRESETS = {
    "detr": _create_preset("facebook/detr-resnet-50", "detr", "DETR, fine-tuned from COCO; slow on CPUs"),
    "dfine": _create_preset("ustc-community/dfine-nano-coco", "d_fine", "D-FINE-N, fine-tuned from COCO"),
    "rf-detr": _create_preset("Roboflow/rf-detr-nano", "rf_detr", "RF-DETR-N, fine-tuned from COCO"),
}


class NativeInput(NamedTuple):
    """The input on which a checkpoint was trained."""

    size: int
    is_square: bool


def get_native_input(preset: Preset) -> NativeInput | None:
    """Return the input of the checkpoint of a resolved `preset`, or None if it has a timm backbone."""
    if preset.head != TRANSFORMER_HEAD:
        return None
    config = preset.options["config"]
    family = FAMILIES[config["model_type"]]
    return NativeInput(family.size or config["backbone_config"]["image_size"], family.is_square)
