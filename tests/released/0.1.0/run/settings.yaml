format_version: 1
command: train
data: /tmp/fixture/labelled
settings:
  data: labelled
  annotations: null
  format: null
  include: null
  box_format: null
  class_column: null
  empty_labels: background
  missing_labels: null
  label_from: null
  rename_classes: {}
  drop_classes: []
  keep_classes: []
  split_by: null
  split_seed: 0
  rank_by: map
  max_latency_ms: null
  overwrite: false
  max_error_rate: 0.05
  checks: {}
  out: run
  models:
  - tiny
  epochs: null
  size: null
  workers: null
  seed: null
  flip: null
  weights:
  - tiny=random
  synth: null
  presets:
    tiny:
      backbone: mobilenetv3_small_100
      head: regressor
      cut_after: blocks.1
      recipe:
        size: 64
        fit: stretch
        stride: null
        epochs: 40
        effort: 1.0
        detail: 1.0
        batch_size: 8
        optimizer: muon
        learning_rate: 0.02
        backbone_rate: 0.5
        weight_decay: 0.05
        anneal: true
        frozen_stride: 0
        first_scale: 0.7
        augment: false
        flip: true
        keep_best: true
        seed: 0
      about: ''
remembered: {}
versions:
  python: 3.11.7
  boxscore: 0.1.0
  numpy: 2.4.6
  onnxruntime: 1.32.0
  pillow: 13.0.0
  pyarrow: 27.0.0
  ray: 2.61.0
  timm: 1.0.32
  torch: 2.16.0
