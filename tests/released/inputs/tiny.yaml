data: labelled
out: run
models: [tiny]
weights: {tiny: random}
presets:
  tiny:
    backbone: mobilenetv3_small_100
    cut_after: blocks.1
    head: regressor
    recipe: {size: 64, epochs: 40, batch_size: 8, frozen_stride: 0, augment: false, learning_rate: 0.02}
