"""Tiny DETR, D-FINE and RF-DETR checkpoints with random weights, in the layout of the Hugging Face hub."""

import torch
import transformers

from boxscore.models.transformer.families import FAMILIES

CHECKPOINT_CLASSES = ["cat", "Scout", "dog"]
_SHARED = {"d_model": 16, "decoder_ffn_dim": 16, "decoder_layers": 2, "num_queries": 12}
_CONFIGS = {
    "detr": {
        "backbone_config": {"model_type": "timm_backbone", "backbone": "test_resnet", "out_indices": [4]},
        "encoder_layers": 1,
        "encoder_ffn_dim": 16,
        "encoder_attention_heads": 2,
        "decoder_attention_heads": 2,
        "dropout": 0.0,
    },
    "d_fine": {
        "backbone_config": {
            "model_type": "hgnet_v2",
            "out_indices": [4],
            "stem_channels": [3, 8, 8],
            **{f"stage_{part}_channels": [8] * 4 for part in ("in", "mid", "out")},
            "hidden_sizes": [8] * 4,
            "stage_num_blocks": [1] * 4,
            "stage_numb_of_layers": [1] * 4,
        },
        "encoder_in_channels": [8],
        "feat_strides": [32],
        "encode_proj_layers": [0],
        "encoder_hidden_dim": 16,
        "encoder_ffn_dim": 16,
        "decoder_in_channels": [16],
        "num_feature_levels": 1,
        "decoder_attention_heads": 2,
        "max_num_bins": 8,
        "num_denoising": 4,
        "freeze_backbone_batch_norms": False,
        "tie_word_embeddings": False,
    },
    "rf_detr": {
        "backbone_config": {
            "model_type": "rf_detr_dinov2",
            "hidden_size": 16,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "out_indices": [2],
            "image_size": 96,
            "patch_size": 16,
            "num_windows": 2,
        },
        "c2f_num_blocks": 1,
        "decoder_self_attention_heads": 2,
        "decoder_cross_attention_heads": 2,
        "group_detr": 2,
        "dropout": 0.0,
    },
}


def save_checkpoint(model_type, directory):
    """Save a checkpoint of `CHECKPOINT_CLASSES` in `directory`, and return its model in eval mode."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        model_type, id2label=dict(enumerate(CHECKPOINT_CLASSES)), **_SHARED, **_CONFIGS[model_type]
    )
    model = getattr(transformers, FAMILIES[model_type].class_name)(config)
    with torch.no_grad():
        for parameter in model.parameters():  # many start at zero, which would make all queries equal
            parameter.add_(0.1 * torch.randn_like(parameter) * parameter.requires_grad)
    model.save_pretrained(directory)
    return model.eval()
