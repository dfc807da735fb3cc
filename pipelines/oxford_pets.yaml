# Three backbones on the head boxes of Oxford-IIIT Pets: boxscore train oxford_pets.yaml --data path/to/pets
# Xception is tested only with --weights xception=random.
data: pets
out: runs/oxford_pets
models: [mobilenetv2, resnet50, xception]
