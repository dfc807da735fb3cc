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
  dry_run: false
  seed: null
  flip: null
  weights:
  - tiny=random
  synth: null
  presets:
    tiny:
      like: null
      backbone: mobilenetv3_small_100
      head: regressor
      options: {}
      cut_after: blocks.1
      recipe:
        size: 64
        input_wh: null
        fit: stretch
        stride: null
        epochs: 40
        epoch_steps: null
        effort: 1.0
        detail: 1.0
        batch_size: 8
        optimizer: muon
        learning_rate: 0.02
        backbone_rate: null
        weight_decay: 0.05
        anneal: true
        rate_drop: null
        frozen_stride: 0
        frozen_statistics: true
        first_scale: 0.7
        augment: false
        flip: true
        keep_best: true
        seed: 0
      about: ''
remembered: {}
versions:
  python: 3.14.8
  boxscore: 0.3.0
  numpy: 2.6.0
  onnxruntime: 1.32.0
  pillow: 13.1.0
  pyarrow: 27.0.0
  ray: 2.61.0
  timm: 1.1.0
  torch: 2.16.0
