format_version: 2
command: score
data: /tmp/fixture/new
settings:
  data: new
  more_data: []
  annotations: null
  format: null
  include: null
  box_format: null
  box_units: null
  box_orientation: null
  box_scale: null
  pixel_origin: null
  yolo_rows: null
  first_class_id: null
  iscrowd: null
  columns: null
  decimal_mark: null
  class_column: null
  empty_labels: background
  missing_labels: null
  label_from: null
  rename_classes: {}
  drop_classes: []
  keep_classes: []
  labelled_classes: []
  split_by: null
  split_seed: 0
  slice: []
  rank_by: map
  max_latency_ms: null
  tag: []
  overwrite: false
  max_error_rate: 0.05
  checks: {}
  run:
  - run
  out: scores
  models:
  - best
  weights: []
  min_score: []
  uri_column: null
  keep_columns: []
  draw: null
  data_moved: false
  backfill: false
  force: false
  compile: false
  dry_run: false
remembered:
  ground_truth:
    classes:
    - blue
    - red
    class_rules: {}
  models:
  - model: tiny
    trained_as: tiny
    model_id: d91d45fad3e08a25
    train_seconds: 25.438135897988104
    run: /tmp/fixture/run
    is_best: true
versions:
  python: 3.14.8
  boxscore: 0.4.0
  numpy: 2.6.0
  onnxruntime: 1.32.0
  pillow: 13.1.0
  pyarrow: 27.0.0
  ray: 2.61.0
  timm: 1.1.0
  torch: 2.16.0
