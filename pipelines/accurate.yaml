# The most accurate configuration, for any dataset: boxscore train accurate.yaml --data my/images
# DINOv2 needs few epochs, but training and scoring take about ten times as long per image as with MobileNet.
models: [accurate]
presets:
  accurate:
    like: dinov2
    recipe: {effort: 0.27, detail: 1.125}
