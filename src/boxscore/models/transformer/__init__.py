"""Fine-tuning of DETR, D-FINE and RF-DETR checkpoints, through the transformers library.

`families` and `checkpoints` import neither torch nor transformers until weights are loaded.
"""
