# Compare three classic detectors with the default: boxscore train detectors.yaml --data my/images
# rcnn needs an extra: pip install 'boxscore[rcnn]'
models: [sliding-window, rcnn, faster-rcnn, mobilenetv2]
