# A quick baseline for any dataset, with one small model: boxscore train fast.yaml --data my/images
# The backbone is frozen and augmentation is off, so features are computed once and only the head is trained.
models: [fast]
presets:
  fast:
    backbone: mobilenetv4
    recipe:
      effort: 0.21
      detail: 0.875
      frozen_stride: 32
      first_scale: 1
      learning_rate: 0.006
      augment: false
