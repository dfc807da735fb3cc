import pytest
from support.training import build_training_config, build_uniform_manifest

from boxscore.core.tiles import Tiles
from boxscore.core.transforms import Resize
from boxscore.models.network import Network
from boxscore.models.presets import resolve_preset
from boxscore.settings.presets import Preset
from boxscore.training.config import TrainingData, resolve_training_config
from boxscore.training.optimizers import estimate_backbone_lr_multiplier


@pytest.mark.parametrize(
    ("image_wh", "box_side", "input_wh", "stride"),
    [
        ((500, 500), 200, (256, 256), 16),
        ((800, 200), 200, (512, 128), 16),
        ((1000, 1000), 60, (544, 544), 8),
        ((4000, 4000), 80, (640, 640), 4),
        ((320, 320), 8, (320, 320), 4),
    ],
)
def test_input_size_and_stride_depend_on_image_and_box_sizes(image_wh, box_side, input_wh, stride):
    spec = build_training_config(TrainingData(build_uniform_manifest(50, image_wh, box_side))).spec
    assert ((spec.width, spec.height), spec.stride) == (input_wh, stride)


def test_small_objects_select_tiles_unless_the_recipe_sets_the_input():
    data = TrainingData(build_uniform_manifest(50, (4000, 3000), 20))
    config = build_training_config(data)
    assert (config.resize, config.recipe.tiles, config.spec.stride) == (Tiles(512, 512, 1, 64), True, 8)
    assert config.epoch_images == 2 * len(data.train)
    assert "512×512 tiles at scale 1" in str(config)
    assert build_training_config(data, tiles=False).resize == Resize(736, 544)
    assert build_training_config(data, size=320).resize == Resize(384, 288)
    assert build_training_config(data, size=320, tiles=True).resize == Tiles(320, 320, 1, 64)


def test_tiles_can_be_forced_on_large_objects():
    data = TrainingData(build_uniform_manifest(50, (1000, 1000), 200))
    automatic, disabled, forced = (build_training_config(data, tiles=tiles) for tiles in (None, False, True))
    assert forced.resize.count_model_inputs(data.sizes.images_wh)[0] == 2 * 2 + 1
    assert automatic.config_id == disabled.config_id != forced.config_id


def test_feature_maps_that_the_head_reads_are_trainable():
    large, small = (
        build_training_config(TrainingData(build_uniform_manifest(50, (500, 500), side)))
        for side in (200, 30)
    )
    assert [(config.spec.stride, config.recipe.frozen_stride) for config in (large, small)] == [
        (16, 8),
        (8, 4),
    ]


def test_backbone_lr_multiplier_scales_with_the_weights():
    config = build_training_config(TrainingData(build_uniform_manifest(50, (500, 500), 200)))
    network = Network(config.spec)

    baseline = estimate_backbone_lr_multiplier(network.backbone)
    for weight in network.backbone.parameters():
        weight.data *= 10
    assert estimate_backbone_lr_multiplier(network.backbone) == pytest.approx(10 * baseline)


def test_more_images_get_fewer_epochs():
    few, many = (
        build_training_config(TrainingData(build_uniform_manifest(count, (500, 500), 200)))
        for count in (100, 3000)
    )
    assert few.epochs > many.epochs


def test_config_id_depends_on_labels_and_recipe_but_not_on_row_order():
    manifest = build_uniform_manifest(50, (500, 500), 200)
    baseline = build_training_config(TrainingData(manifest)).config_id
    assert build_training_config(TrainingData(manifest.take(list(range(49, -1, -1))))).config_id == baseline
    assert build_training_config(TrainingData(manifest), seed=1).config_id != baseline
    assert (
        build_training_config(TrainingData(build_uniform_manifest(50, (500, 500), 201))).config_id != baseline
    )
    assert (
        build_training_config(TrainingData(build_uniform_manifest(50, (500, 500), 200, "other"))).config_id
        != baseline
    )


def resolve_classic_config(name, **recipe):
    preset = resolve_preset(name, {name: Preset(like=name, recipe=recipe)} if recipe else {})
    return resolve_training_config(
        name, preset, TrainingData(build_uniform_manifest(50, (1000, 350), 200)), "hub"
    )


def test_config_id_ignores_unset_fields():
    assert resolve_classic_config("classic-mobilenetv2").config_id == "de5e249e76238835"
    assert resolve_classic_config("classic-mobilenetv2", epoch_steps=9).config_id != "de5e249e76238835"


def test_a_heads_options_are_fitted_to_the_boxes_in_input_pixels():
    spec = resolve_classic_config("classic-cnn").spec
    assert (spec.width, spec.height, spec.options) == (500, 350, {"box_wh": (100, 200)})
    assert resolve_classic_config("classic-cnn", size=160).resize == Resize(192, 128)
