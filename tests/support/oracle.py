"""The twelve COCO metrics from pycocotools, as the reference implementation."""

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from boxscore.core.boxes import CORNERS

COCO_METRIC_NAMES = [
    "map",
    "map50",
    "map75",
    "map_small",
    "map_medium",
    "map_large",
    "mar1",
    "mar10",
    "mar100",
    "mar_small",
    "mar_medium",
    "mar_large",
]


def compute_pycocotools_metrics(annotations, results):
    """Evaluate parsed COCO files. Annotation ids restart at 1, because pycocotools treats 0 as unmatched."""
    ground_truth = COCO()
    numbered = [item | {"id": index} for index, item in enumerate(annotations["annotations"], start=1)]
    ground_truth.dataset = annotations | {"annotations": numbered, "info": {}}
    ground_truth.createIndex()
    evaluation = COCOeval(ground_truth, ground_truth.loadRes([dict(item) for item in results]), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return {
        name: None if value < 0 else value
        for name, value in zip(COCO_METRIC_NAMES, evaluation.stats, strict=True)
    }


def as_coco(objects, detections, classes):
    """Convert per-image `objects` and `detections` to COCO annotations and results."""

    def iter_entries(lists):
        for image, items in enumerate(lists):
            for item in items:
                left, top, right, bottom = (item[corner] for corner in CORNERS)
                entry = {"image_id": image, "category_id": classes.index(item["label"])}
                yield item, entry | {"bbox": [left, top, right - left, bottom - top]}

    annotations = {
        "images": [{"id": image} for image in range(len(objects))],
        "categories": [{"id": index, "name": name} for index, name in enumerate(classes)],
        "annotations": [
            entry | {"area": item["area"], "iscrowd": int(item["crowd"])}
            for item, entry in iter_entries(objects)
        ],
    }
    return annotations, [entry | {"score": item["score"]} for item, entry in iter_entries(detections)]
