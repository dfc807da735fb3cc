"""Read boxscore's exports with the tools that they are for. `benchmarks/exports.py consumers` runs this.

Each function prints its last line as JSON.
"""

import json
import sys
import tempfile
from pathlib import Path


def query_spark(request_file):
    """Run the request's DDL, and return the rows of each of its queries."""
    from pyspark.sql import SparkSession

    request = json.loads(Path(request_file).read_text())
    settings = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
        "spark.sql.session.timeZone": "UTC",
        "spark.sql.shuffle.partitions": "1",
        "spark.sql.warehouse.dir": tempfile.mkdtemp(dir=Path(request_file).parent),
        "spark.ui.enabled": "false",
    }
    spark = SparkSession.builder.master("local[1]").config(map=settings).getOrCreate()
    for statement in request["ddl"].split(";")[:-1]:
        spark.sql(statement)
    return {"version": spark.version, "rows": [spark.sql(query).collect() for query in request["queries"]]}


def import_label_studio(directory):
    """Validate the tasks, accept their predictions, and return the boxes of Label Studio's COCO export."""
    from label_studio_sdk.converter import Converter
    from label_studio_sdk.label_interface import LabelInterface

    config = Path(directory, "label_config.xml").read_text()
    tasks, interface = json.loads(Path(directory, "tasks.json").read_text()), LabelInterface(config)
    interface.validate()
    for task in tasks:
        [prediction] = task["predictions"]
        # In SDK 2.1, `validate_task` raises TypeError for any task with predictions.
        assert interface.validate_task({"data": task["data"]}) and interface.validate_prediction(prediction)
        region = prediction["result"][0]
        wrong_region = region | {"value": region["value"] | {"rectanglelabels": ["not a class"]}}
        assert not interface.validate_prediction(prediction | {"result": [wrong_region]})
    with tempfile.TemporaryDirectory() as output_directory:
        project = Path(output_directory, "project.json")
        project.write_text(
            json.dumps(
                [task | {"id": index, "annotations": task["predictions"]} for index, task in enumerate(tasks)]
            )
        )
        converter = Converter(config, output_directory, download_resources=False)
        converter.convert_to_coco(str(project), output_directory, is_dir=False)
        coco = json.loads(Path(output_directory, "result.json").read_text())
    names = {category["id"]: category["name"] for category in coco["categories"]}
    return [[names[box["category_id"]], *box["bbox"]] for box in coco["annotations"]]


def import_ultralytics(directory):
    """Return the boxes of Ultralytics' training dataset, in pixels of the images as it loads them."""
    from ultralytics.data.dataset import YOLODataset
    from ultralytics.data.utils import check_det_dataset

    data = check_det_dataset(f"{directory}/data.yaml", autodownload=False)
    dataset, boxes = YOLODataset(data["train"], data=data, augment=False), []
    for index, label in enumerate(dataset.labels):
        height, width = dataset.load_image(index)[1]
        for [class_id], box in zip(label["cls"].tolist(), label["bboxes"], strict=True):
            x, y, box_width, box_height = (box * [width, height, width, height]).tolist()
            boxes.append(
                [data["names"][int(class_id)], x - box_width / 2, y - box_height / 2, box_width, box_height]
            )
    return boxes


if __name__ == "__main__":
    print("\n" + json.dumps(globals()[sys.argv[1]](sys.argv[2])))
