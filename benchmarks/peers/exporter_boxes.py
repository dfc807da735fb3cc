"""The detections of an exported ONNX file according to its own tool. Run it in that tool's environment.

    exporter_boxes.py TOOL MIN_SCORE IMAGES FILE.onnx...

It prints one line of JSON: for each file and image, rows of xmin, ymin, xmax, ymax, score and class id.
"""

import json
import sys
from pathlib import Path


def load_ultralytics(graph, min_score):
    import onnx
    from ultralytics import YOLO

    model = YOLO(graph, task="detect")
    size = next(json.loads(entry.value) for entry in onnx.load(graph).metadata_props if entry.key == "imgsz")

    def predict_rows(path):
        [result] = model.predict(path, conf=min_score, imgsz=size, device="cpu", verbose=False)
        return result.boxes.data.tolist()

    return predict_rows


def load_rf_detr(graph, min_score):
    from rfdetr import RFDETRInference

    model = RFDETRInference(graph, device="cpu")

    def predict_rows(path):
        result = model.predict(path, threshold=min_score)
        columns = result.xyxy.tolist(), result.confidence.tolist(), result.class_id.tolist()
        return [[*box, score, class_id] for box, score, class_id in zip(*columns, strict=True)]

    return predict_rows


def load_d_fine(graph, min_score):
    """D-FINE has no inference package, so apply the transforms with which it is validated."""
    import onnxruntime
    from PIL import Image, ImageOps
    from torchvision.transforms import functional

    session = onnxruntime.InferenceSession(graph)

    def predict_rows(path):
        image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
        pixels = functional.to_tensor(functional.resize(image, session.get_inputs()[0].shape[2:]))
        labels, boxes, scores = session.run(
            None, {"images": pixels[None].numpy(), "orig_target_sizes": [image.size]}
        )
        rows = zip(
            boxes[0].clip(0, image.size * 2).tolist(), scores[0].tolist(), labels[0].tolist(), strict=True
        )
        return [[*box, score, label] for box, score, label in rows if score > min_score]

    return predict_rows


tool, min_score, images, *graphs = sys.argv[1:]
load_model = {"ultralytics": load_ultralytics, "rf-detr": load_rf_detr, "d-fine": load_d_fine}[tool]
detections = {}
for graph in graphs:
    predict_rows = load_model(graph, float(min_score))
    detections[graph] = {str(path): predict_rows(str(path)) for path in sorted(Path(images).iterdir())}
print(json.dumps(detections))
