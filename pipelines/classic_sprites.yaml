# A small CNN, trained from scratch, locates and classifies one of two 60×100 sprites in a scene.
# It trains for one pass over about 16,000 of the 20,000 images.
synth:
  count: 20000
  vary_size: false
  scenes: 1
out: runs/classic_sprites
models: [classic-cnn]
rank_by: mean_iou
