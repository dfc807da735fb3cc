"""Small training configurations and caches, for testing the loop without Ray."""

import numpy as np
import pyarrow as pa
import torch

import boxscore
from boxscore.artifacts.schemas import MANIFEST
from boxscore.datasets import build_manifest, discover_source
from boxscore.models.weights import Weights, find_hub_checkpoint
from boxscore.settings.data import DataSettings
from boxscore.settings.presets import Preset
from boxscore.storage import Directory
from boxscore.training.blocks import Block, DecodeImages, Partition
from boxscore.training.collectives import DistributedContext
from boxscore.training.config import TrainingData, resolve_training_config
from boxscore.training.job import TrainingJob
from boxscore.training.splits import CachedSplit, Splits

SINGLE_PROCESS = DistributedContext(torch.device("cpu"))
TINY = "test_resnet.r160_in1k"


def create_synthetic_dataset(directory, count, **settings):
    """Generate `count` images in `directory`, and return the dataset's root and `TrainingData`."""
    boxscore.synth(directory, count=count, **settings)
    source = discover_source(data_settings := DataSettings(data=directory))
    return source.root, TrainingData(build_manifest(source, data_settings)[0])


def build_training_config(data, backbone=TINY, **recipe):
    return resolve_training_config("model", Preset(backbone=backbone, recipe=recipe), data, "random")


def build_local_cache(root, data, resize):
    def decode_split(rows):
        partition = Partition.from_rows(rows, resize)
        decoded = map(DecodeImages(root, resize), partition.blocks)
        return CachedSplit(partition, [Block(table, resize, data.classes) for table in decoded])

    return Splits(decode_split(data.train), decode_split(data.val))


def build_blank_block(rows, resize, classes):
    pixels = pa.array([np.zeros(np.prod(resize.shape), np.uint8)] * len(rows), pa.large_list(pa.uint8()))
    return Block(rows.append_column("pixels", pixels), resize, classes)


def build_job(config, root, output_directory, weights=None, **fields):
    weights = Weights("random", weights, find_hub_checkpoint(config.spec.backbone).licence)
    return TrainingJob(config, root, Directory(output_directory), weights, **fields)


def build_uniform_manifest(count, image_wh, box_side, label="thing"):
    """Build a manifest of equal-sized images with one square box each. Every tenth image is `val`."""
    box = {"label": label, "xmin": 0, "ymin": 0, "xmax": box_side, "ymax": box_side, "ignore": False}
    rows = [
        {"image": f"{index}.jpg", "content_hash": f"{index:08d}", "objects": [box]}
        | {"split": "train" if index % 10 else "val", "width": image_wh[0], "height": image_wh[1]}
        for index in range(count)
    ]
    return pa.Table.from_pylist(rows, MANIFEST)


def assert_same_weights(a, b):
    for (name, one), other in zip(a.state_dict().items(), b.state_dict().values(), strict=True):
        np.testing.assert_array_equal(one, other, err_msg=name)
