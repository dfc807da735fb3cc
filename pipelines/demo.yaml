# The demo that `boxscore train` runs without a dataset: two similar sprites in cluttered scenes.
synth:
  count: 800
out: runs/demo
models: [mobilenetv2, mobilenetv4]
epochs: 4
