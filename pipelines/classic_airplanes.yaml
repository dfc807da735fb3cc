# Dense layers on a frozen VGG16, on Caltech-101's airplanes:
#   boxscore train classic_airplanes.yaml --data path/to/airplanes
data: airplanes
out: runs/classic_airplanes
models: [classic-vgg16]
rank_by: mean_iou
