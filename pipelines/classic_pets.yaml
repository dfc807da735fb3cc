# The classic box regressor with three truncated backbones, on the head boxes of Oxford-IIIT Pets:
#   boxscore train classic_pets.yaml --data path/to/pets
# Xception is tested only with --weights classic-xception=random.
data: pets
out: runs/classic_pets
models: [classic-mobilenetv2, classic-resnet50, classic-xception]
rank_by: accuracy
