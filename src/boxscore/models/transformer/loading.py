"""Construction of transformers models from untrusted configurations, with no download and no remote code."""

import dataclasses
import os
from typing import Any

import safetensors.torch
import timm
import torch
from torch import Tensor

from boxscore.core.extras import require_extra
from boxscore.errors import InputError
from boxscore.models.network import serialize_tensors
from boxscore.models.transformer.families import FAMILIES

require_extra("detr", "transformers", "A DETR, D-FINE or RF-DETR model")

import transformers  # noqa: E402

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
os.environ["TRANSFORMERS_DISABLE_TORCH_CHECK"] = "1"  # D-FINE's shape assertions have no ONNX operator

_BACKBONE_TYPES = ("timm_backbone", "resnet", "hgnet_v2", "rf_detr_dinov2")
_LAYER_SELECTION_KEYS = {"out_features", "out_indices"}


def list_labels(config: dict[str, Any]) -> list[str]:
    """Return the class name of each output of the checkpoint that has `config`."""
    labels = _build_config(config).id2label
    return [labels[index] for index in range(len(labels))]


def create_model(config: dict[str, Any], class_count: int) -> Any:
    """Build the model of `config` for fine-tuning on `class_count` classes, with random weights."""
    family, labels = FAMILIES[config["model_type"]], {index: str(index) for index in range(class_count)}
    overrides = family.config_overrides | {"id2label": labels, "label2id": None}
    return getattr(transformers, family.class_name)(_build_config(config | overrides))


def load_model(config: dict[str, Any], tensors: dict[str, Tensor]) -> Any:
    """Build the model of `config` from a checkpoint's `tensors`. Raise `ValueError` if one is missing."""
    model, loading_info = getattr(transformers, FAMILIES[config["model_type"]].class_name).from_pretrained(
        None, config=_build_config(config), state_dict=tensors, dtype=torch.float32, output_loading_info=True
    )
    if loading_info["missing_keys"]:
        raise ValueError(f"the weights lack {min(loading_info['missing_keys'])}")
    return model


def convert_checkpoint(config: dict[str, Any], weights: bytes, location: str) -> bytes:
    """Convert a checkpoint's safetensors file `weights` to one with the keys of a `TransformerNetwork`."""
    try:
        model = load_model(config, safetensors.torch.load(weights))
    except Exception as error:  # the three libraries raise many types for invalid files
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{location} is not a valid checkpoint of {FAMILIES[config['model_type']].class_name} "
            f"({reason}). Use the files that transformers' save_pretrained wrote."
        ) from error
    return serialize_tensors(model.state_dict(prefix="detector."))


def _build_config(config: dict[str, Any]) -> Any:
    values = _select_declared_fields(config)
    if backbone := config.get("backbone_config"):
        if backbone["model_type"] not in _BACKBONE_TYPES:
            raise ValueError(f"backbone_config.model_type must be one of {', '.join(_BACKBONE_TYPES)}")
        values["backbone_config"] = _select_declared_fields(backbone) | {"model_type": backbone["model_type"]}
    elif config["model_type"] == "detr":
        values["backbone"] = config.get("backbone")  # the timm name, in checkpoints without backbone_config
    timm_name = values.get("backbone") or (values.get("backbone_config") or {}).get("backbone")
    if timm_name and (":" in timm_name or not timm.is_model(timm_name)):  # a prefix selects a download
        raise ValueError(f"backbone={timm_name!r} must be the name of a timm model")
    return transformers.CONFIG_MAPPING[config["model_type"]](**values)


def _select_declared_fields(config: dict[str, Any]) -> dict[str, Any]:
    """Drop the keys that are not fields of the configuration class. Some name a repository or a kernel."""
    fields = dataclasses.fields(transformers.CONFIG_MAPPING[config["model_type"]])
    names = {field.name for field in fields} | _LAYER_SELECTION_KEYS
    return {name: value for name, value in config.items() if name in names - {"dtype", "return_dict"}}
