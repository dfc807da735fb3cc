"""Ultralytics' nano model on ONNX Runtime. Run it with the Python of an environment of its own.

export FILE.onnx HEIGHT WIDTH          untrained weights, which do for timing
predict FILE.onnx HEIGHT WIDTH IMAGES  prints how many images it scored
"""

import shutil
import sys

from ultralytics import YOLO

action, graph, height, width, *images = sys.argv[1:]
size = [int(height), int(width)]
if action == "export":
    shutil.move(YOLO("yolo26n.yaml").export(format="onnx", imgsz=size), graph)
else:
    results = YOLO(graph, task="detect").predict(
        images[0], imgsz=size, device="cpu", stream=True, verbose=False
    )
    print(sum(1 for _ in results))
