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
  min_score: null
  draw: null
remembered:
  models:
  - model: tiny
    trained_as: tiny
    model_id: 59441c45322cee2e
    train_seconds: 73.93560811999123
    run: /tmp/fixture/run
    is_best: true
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
