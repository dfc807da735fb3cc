format_version: 1
command: score
data: /tmp/fixture/new
settings:
  data: new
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
  run:
  - run
  out: scores
  models:
  - best
  weights: []
  min_score: null
  draw: null
  compile: false
  dry_run: false
remembered:
  models:
  - model: tiny
    trained_as: tiny
    model_id: ea9a184b3b5486df
    train_seconds: 11.10893553399967
    run: /tmp/fixture/run
    is_best: true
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
