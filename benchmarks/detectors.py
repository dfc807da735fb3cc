"""Measure the fine-tuning of pretrained detectors.

    python benchmarks/detectors.py detr DATA RUNS [--size 224] [--epochs 2] [--workers N]
    python benchmarks/detectors.py sprites {d_fine,rf_detr} RUNS [--epochs 10] [--pretraining-epochs 10]

`detr` trains DETR on DATA twice, with equal settings: from its COCO weights, and from an ImageNet backbone.

`sprites` needs no published weights. It trains a small network of the family from scratch on striped shapes,
saves it in the hub's layout, and fine-tunes that checkpoint on the two figures of `boxscore synth`.
"""

import argparse
import json
from itertools import product
from pathlib import Path

from PIL import Image, ImageDraw

import boxscore
from boxscore.artifacts.model_cards import load_stored_models
from boxscore.models.weights import fetch_hub_weights
from boxscore.storage import Directory

METRICS_SQL = """
    SELECT model, split, images, map, map50 FROM summary
    WHERE model != 'constant' AND split != 'train' ORDER BY model, split DESC
"""
SCENES = {"objects": 2, "width": 128, "height": 128, "object_size": 40}
SHARED_CONFIG = {"d_model": 64, "decoder_ffn_dim": 128, "decoder_layers": 2, "num_queries": 20}
CONFIGS = {
    "d_fine": {
        "backbone_config": {
            "model_type": "hgnet_v2",
            "out_indices": [3, 4],
            "stem_channels": [3, 16, 16],
            "stage_in_channels": [16, 32, 64, 96],
            "stage_mid_channels": [16, 16, 32, 32],
            "stage_out_channels": [32, 64, 96, 128],
            "hidden_sizes": [32, 64, 96, 128],
            "stage_num_blocks": [1, 1, 1, 1],
            "stage_numb_of_layers": [1, 2, 2, 1],
        },
        "encoder_in_channels": [96, 128],
        "feat_strides": [16, 32],
        "encode_proj_layers": [1],
        "encoder_hidden_dim": 64,
        "encoder_ffn_dim": 128,
        "encoder_attention_heads": 4,
        "hidden_expansion": 0.5,
        "depth_mult": 0.34,
        "decoder_in_channels": [64, 64],
        "decoder_attention_heads": 4,
        "num_feature_levels": 2,
        "num_denoising": 10,
        "freeze_backbone_batch_norms": False,
        "tie_word_embeddings": False,
    },
    "rf_detr": {
        "backbone_config": {
            "model_type": "rf_detr_dinov2",
            "hidden_size": 64,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "mlp_ratio": 2,
            "out_indices": [1, 2],
            "image_size": 128,
            "patch_size": 8,
            "num_windows": 2,
        },
        "c2f_num_blocks": 2,
        "decoder_self_attention_heads": 4,
        "decoder_cross_attention_heads": 4,
        "group_detr": 2,
        "dropout": 0.0,
    },
}
PRETRAINING_RECIPE = {"optimizer": "muon", "learning_rate": 2e-3, "backbone_rate": 1}


def print_results(run):
    for row in boxscore.query(run, METRICS_SQL).to_pylist():
        print("{model}, {images} {split} images: mAP {map:.3f}, mAP50 {map50:.3f}".format(**row))
    for name, model in load_stored_models(Directory(run)).items():
        distance = model.card.engine.checks["pixels_from_torch"]
        print(f"{name}: {model.card.parameters:,} parameters, ONNX boxes {distance:.1g} pixels from torch's")


def compare_detr_weights(arguments):
    backbone_file = arguments.runs / "resnet50.safetensors"
    backbone_file.write_bytes(fetch_hub_weights("detr-imagenet", "resnet50.a1_in1k").data)
    boxscore.train(
        arguments.data,
        models=["detr", "detr-imagenet"],
        presets={"detr-imagenet": {"like": "detr"}},
        weights={"detr-imagenet": backbone_file},
        size=arguments.size,
        epochs=arguments.epochs,
        workers=arguments.workers,
        out=arguments.runs / "detr",
    )
    print_results(arguments.runs / "detr")


def draw_pretraining_sprites(directory):
    """Draw ellipses and triangles with horizontal or vertical stripes: four classes."""
    directory.mkdir(exist_ok=True)
    for shape, direction in product(("ellipse", "triangle"), ("horizontal", "vertical")):
        sprite, mask = Image.new("RGBA", (80, 80), "#f0e8d0"), Image.new("L", (80, 80))
        for offset in range(0, 80, 12):
            stripe = (0, offset, 80, offset + 5) if direction == "horizontal" else (offset, 0, offset + 5, 80)
            ImageDraw.Draw(sprite).rectangle(stripe, "#a02060" if shape == "ellipse" else "#205080")
        if shape == "ellipse":
            ImageDraw.Draw(mask).ellipse((0, 0, 79, 79), 255)
        else:
            ImageDraw.Draw(mask).polygon([(0, 79), (40, 0), (79, 79)], 255)
        sprite.putalpha(mask)
        sprite.resize((60, 80)).save(directory / f"{direction} {shape}.png")
    return directory


def save_checkpoint(run, directory):
    """Save the only model of `run` as transformers does."""
    from boxscore.models.network import load_network

    (model,) = load_stored_models(Directory(run)).values()
    detector = load_network(model).detector
    detector.config.id2label = dict(enumerate(model.card.classes))
    detector.save_pretrained(directory)


def fine_tune_on_sprites(arguments):
    family, runs = arguments.family, arguments.runs
    initial, checkpoint = runs / f"{family}-initial", runs / f"{family}-checkpoint"
    initial.mkdir(exist_ok=True)
    (initial / "config.json").write_text(json.dumps({"model_type": family} | SHARED_CONFIG | CONFIGS[family]))
    (initial / "model.safetensors").touch()  # `random` replaces it
    settings = {"size": SCENES["width"]}

    shapes = boxscore.synth(
        runs / "shapes",
        sprites=draw_pretraining_sprites(runs / "sprites"),
        seed=1,
        count=arguments.count,
        **SCENES,
    )
    boxscore.train(
        shapes.out,
        models="pretrained",
        presets={"pretrained": {"backbone": str(initial), "recipe": PRETRAINING_RECIPE | {"batch_size": 8}}},
        weights="random",
        epochs=arguments.pretraining_epochs,
        out=runs / f"{family}-shapes",
        **settings,
    )
    save_checkpoint(runs / f"{family}-shapes", checkpoint)

    recipe = {"learning_rate": arguments.learning_rate} if arguments.learning_rate else {}
    boxscore.train(
        boxscore.synth(runs / "figures", count=arguments.count, **SCENES).out,
        models=family,
        presets={family: {"backbone": str(checkpoint), "recipe": recipe}},
        epochs=arguments.epochs,
        out=runs / f"{family}-figures",
        overwrite=True,
        **settings,
    )
    print_results(runs / f"{family}-shapes")
    print_results(runs / f"{family}-figures")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    detr, sprites = commands.add_parser("detr"), commands.add_parser("sprites")
    detr.set_defaults(function=compare_detr_weights)
    detr.add_argument("data")
    detr.add_argument("runs", type=Path)
    detr.add_argument("--size", type=int, default=224)
    detr.add_argument("--epochs", type=int, default=2)
    detr.add_argument("--workers", type=int)
    sprites.set_defaults(function=fine_tune_on_sprites)
    sprites.add_argument("family", choices=CONFIGS)
    sprites.add_argument("runs", type=Path)
    sprites.add_argument("--count", type=int, default=800, help="the images of each dataset")
    sprites.add_argument("--epochs", type=int, default=10)
    sprites.add_argument("--pretraining-epochs", type=int, default=10)
    sprites.add_argument("--learning-rate", type=float, help="default: the family's")
    arguments = parser.parse_args()
    arguments.runs = arguments.runs.resolve()
    arguments.runs.mkdir(parents=True, exist_ok=True)
    arguments.function(arguments)


if __name__ == "__main__":
    main()
