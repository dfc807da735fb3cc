"""The presets of the classic methods. Their recipes are explicit, because the default recipe may change."""

from typing import Any

from boxscore.models.weights import PLAIN_CNN
from boxscore.settings.presets import Preset, Recipe


def _build_recipe(**overrides: Any) -> Recipe:
    """Build a recipe with plain Adam on all layers and no augmentation, then apply `overrides`."""
    defaults = {
        "fit": "stretch",
        "stride": 16,
        "batch_size": 16,
        "optimizer": "adam",
        "learning_rate": 1e-3,
        "backbone_rate": 1,
        "weight_decay": 0,
        "anneal": False,
        "frozen_stride": 0,
        "frozen_statistics": None,
        "first_scale": 1,
        "augment": False,
        "flip": True,
        "keep_best": False,
    }
    return Recipe.from_values(defaults | overrides)


def _build_regressor_preset(backbone: str, cut_after: str) -> Preset:
    return Preset(
        backbone=backbone,
        head="regressor",
        cut_after=cut_after,
        recipe=_build_recipe(size=224, fit="letterbox", epochs=10, batch_size=32),
        about="the tutorial recipe: one box from a linear layer on half a backbone",
    )


_FINE_TUNING = {"weight_decay": 0.05, "anneal": True, "augment": True}

CLASSIC_PRESETS = {
    "classic-mobilenetv2": _build_regressor_preset("mobilenetv2_100.ra_in1k", "blocks.3"),
    "classic-resnet50": _build_regressor_preset("resnet50.tv_in1k", "layer3.0"),
    "classic-xception": _build_regressor_preset("xception41.tf_in1k", "blocks.8"),
    "classic-vgg16": Preset(
        backbone="vgg16.tv_in1k",
        head="perceptron",
        recipe=_build_recipe(input_wh=(224, 224), epochs=25, learning_rate=1e-4, frozen_stride=32),
        about="one box from small dense layers on frozen features",
    ),
    "classic-cnn": Preset(
        backbone=PLAIN_CNN,
        head="corner",
        recipe=_build_recipe(
            input_wh=(500, 350),
            epochs=10,
            epoch_steps=100,
            rate_drop={"every": 5, "factor": 0.2, "lowest": 3e-7},
        ),
        about="four blocks trained from nothing: the corner of one box of fixed size",
    ),
    "per-class": Preset(
        backbone="mobilenetv4_conv_small.e2400_r224_in1k",
        head="per-class",
        recipe=_build_recipe(
            size=192,
            epochs=6,
            optimizer="muon",
            backbone_rate=0.27,
            learning_rate=3e-3,
            frozen_stride=8,
            **_FINE_TUNING,
        ),
        about="a classifier whose last layer also gives a box for each class",
    ),
    "sliding-window": Preset(
        backbone="mobilenetv2_100.ra_in1k",
        head="window",
        cut_after="blocks.2",
        recipe=_build_recipe(size=224, epochs=6, batch_size=8, learning_rate=3e-3, **_FINE_TUNING),
        about="a localizer trained on crops, slid over six scales",
    ),
    "rcnn": Preset(
        backbone="mobilenetv4_conv_small.e2400_r224_in1k",
        head="svm",
        recipe=_build_recipe(size=352, epochs=1, frozen_stride=32),
        about="selective search, frozen features and an SVM for each class",
    ),
    "faster-rcnn": Preset(
        backbone="mobilenetv3_large_100.ra_in1k",
        head="faster-rcnn",
        recipe=_build_recipe(
            size=256, epochs=26, batch_size=8, backbone_rate=0.8, frozen_stride=8, **_FINE_TUNING
        ),
        about="torchvision's Faster R-CNN with a feature pyramid",
    ),
}
