"""The annotation files of each labelling tool.

An image is a row with `file_name` (in `images/`), `stem`, `uri`, `model`, `width`, `height`, and `boxes`,
each of which has `label`, `score` and corners in pixels.
"""

import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar
from urllib.parse import quote
from xml.sax.saxutils import quoteattr

import yaml

from boxscore.artifacts.schemas import Row
from boxscore.errors import InputError
from boxscore.settings.yaml_loader import load_yaml
from boxscore.storage import Directory

IMAGE_DIRECTORY = "images"
NOTICE = "Model-labelled by boxscore: the boxes are a model's detections, and need review."

IterImages = Callable[[], Iterator[Row]]


class AnnotationWriter:
    """Writes the annotations of one batch of images. It replaces no annotation file."""

    INDEX_KEYS: ClassVar[tuple[str, ...]] = ()
    """The files that describe a whole batch. `{}` stands for the suffix that distinguishes batches."""
    INSTRUCTIONS: ClassVar[str]
    """The format's paragraph in the export's README."""

    def __init__(self, directory: Directory, classes: list[str], suffix: str) -> None:
        self._directory, self._classes = directory, classes
        self._index_keys = [key.format(suffix) for key in self.INDEX_KEYS]

    def write_sidecar(self, image: Row) -> None:
        """Write the annotation file of `image`, if the format has one per image. It is thread-safe."""

    def finish_batch(self, iter_images: IterImages) -> list[str]:
        """Write the files that describe all images of the batch, and return their keys."""
        raise NotImplementedError


class YoloWriter(AnnotationWriter):
    INSTRUCTIONS = (
        "`labels/` has one YOLO text file per image, and `data.yaml` has the class names. "
        "Correct the text files in place."
    )
    _CONFIG_KEY = "data.yaml"

    def __init__(self, directory: Directory, classes: list[str], suffix: str) -> None:
        super().__init__(directory, classes, suffix)
        self._class_ids = {name: class_id for class_id, name in self._extend_config().items()}

    def write_sidecar(self, image: Row) -> None:
        lines = []
        for box in image["boxes"]:
            left, top, width, height = _normalize_box(box, image)
            values = " ".join(f"{value:.9f}" for value in (left + width / 2, top + height / 2, width, height))
            lines.append(f"{self._class_ids[box['label']]} {values}\n")
        create_file(self._directory, f"labels/{image['stem']}.txt", "".join(lines).encode())

    def finish_batch(self, iter_images: IterImages) -> list[str]:
        return [self._CONFIG_KEY]

    def _extend_config(self) -> dict[int, str]:
        """Append the classes that `data.yaml` lacks, keep its other content, and return its names by id."""
        uri = self._directory.get_uri(self._CONFIG_KEY)
        try:
            data = self._directory.read(self._CONFIG_KEY)
        except FileNotFoundError:
            data = f"{{train: {IMAGE_DIRECTORY}, val: '', names: {{}}}}".encode()
        try:
            listed = load_yaml(data, uri, scalars_as_text=True)["names"]
            names = (
                dict(enumerate(listed))
                if isinstance(listed, list)
                else {int(key): listed[key] for key in listed}
            )
        except (KeyError, TypeError, ValueError):
            raise InputError(f"`names` in {uri} is not a list of classes. Correct it.") from None
        if missing := [name for name in self._classes if name not in names.values()]:
            names |= enumerate(missing, max(names, default=-1) + 1)
            config = {key: value for key, value in load_yaml(data, uri).items() if key != "nc"}
            text = yaml.safe_dump(config | {"names": names}, sort_keys=False, allow_unicode=True)
            self._directory.write(self._CONFIG_KEY, f"# {NOTICE}\n{text}".encode())
        return names


class CocoWriter(AnnotationWriter):
    INDEX_KEYS = ("annotations{}.json",)
    INSTRUCTIONS = (
        "`annotations.json` is a COCO file, and each later export adds a numbered one. "
        "Correct it in place, or replace it with your tool's export."
    )

    def finish_batch(self, iter_images: IterImages) -> list[str]:
        class_ids = {name: class_id for class_id, name in enumerate(self._classes, 1)}
        images = (
            {"id": image_id} | {key: image[key] for key in ("file_name", "width", "height", "uri", "model")}
            for image_id, image in enumerate(iter_images(), 1)
        )
        boxes = ((image_id, box) for image_id, image in enumerate(iter_images(), 1) for box in image["boxes"])
        # An annotation has no `score`, with which readers would treat it as a prediction.
        annotations = (
            {"id": box_id, "image_id": image_id, "category_id": class_ids[box["label"]]}
            | _build_coco_box(box)
            for box_id, (image_id, box) in enumerate(boxes, 1)
        )
        chunks = chain(
            [f'{{"info": {json.dumps({"description": NOTICE})},\n"licenses": [],\n"categories": '],
            _iter_json_list({"id": class_id, "name": name} for name, class_id in class_ids.items()),
            [',\n"images": '],
            _iter_json_list(images),
            [',\n"annotations": '],
            _iter_json_list(annotations),
            ["}\n"],
        )
        _create_text_file(self._directory, self._index_keys[0], chunks)
        return self._index_keys


class LabelStudioWriter(AnnotationWriter):
    INDEX_KEYS = ("tasks{}.json", "label_config{}.xml")
    INSTRUCTIONS = (
        "Create a Label Studio project with `label_config.xml`, and import `tasks.json`, in which the boxes "
        "are predictions. Each later export adds numbered files. To display images from a disk, start Label "
        "Studio with `LABEL_STUDIO_LOCAL_FILES_SERVING_ENABLED=true` and this directory as "
        "`LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT`. Add `images/` as the project's source storage, without "
        "syncing it. After the review, save the project's JSON export in this directory."
    )

    def finish_batch(self, iter_images: IterImages) -> list[str]:
        tasks_key, config_key = self._index_keys
        labels = "".join(f"    <Label value={quoteattr(name)}/>\n" for name in self._classes)
        config = (
            '<View>\n  <Image name="image" value="$image" zoom="true"/>\n'
            f'  <RectangleLabels name="label" toName="image">\n{labels}  </RectangleLabels>\n</View>\n'
        )
        create_file(self._directory, config_key, config.encode())
        _create_text_file(self._directory, tasks_key, _iter_json_list(map(self._build_task, iter_images())))
        return self._index_keys

    def _build_task(self, image: Row) -> dict[str, Any]:
        key = f"{IMAGE_DIRECTORY}/{image['file_name']}"
        url = (
            f"/data/local-files/?d={quote(key)}" if self._directory.is_local else self._directory.get_uri(key)
        )
        regions = [_build_region(index, box, image) for index, box in enumerate(image["boxes"])]
        prediction = {"model_version": image["model"], "result": regions}
        if regions:
            prediction["score"] = min(box["score"] for box in image["boxes"])
        return {
            "data": {"image": url},
            "meta": {"uri": image["uri"], "note": NOTICE},
            "predictions": [prediction],
        }


WRITERS: dict[str, type[AnnotationWriter]] = {
    "yolo": YoloWriter,
    "coco": CocoWriter,
    "label_studio": LabelStudioWriter,
}


def create_file(directory: Directory, key: str, data: bytes) -> None:
    """Write `key` unless it exists."""
    if not directory.has_key(key):
        directory.write(key, data)


def _create_text_file(directory: Directory, key: str, chunks: Iterable[str]) -> None:
    if not directory.has_key(key):
        upload_text(directory, key, chunks)


def upload_text(directory: Directory, key: str, chunks: Iterable[str]) -> None:
    """Write `chunks`, which may not fit in memory, to `key` atomically."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as temporary_file:
        temporary_file.writelines(chunks)
        temporary_file.flush()
        directory.upload_file(key, Path(temporary_file.name))


def _iter_json_list(entries: Iterable[dict[str, Any]]) -> Iterator[str]:
    yield "["
    for index, entry in enumerate(entries):
        yield (",\n" if index else "\n") + json.dumps(entry)
    yield "\n]"


def _normalize_box(box: Row, image: Row) -> tuple[float, float, float, float]:
    """Return the left, top, width and height of `box`, as fractions of the size of `image`."""
    width, height = image["width"], image["height"]
    return (
        box["xmin"] / width,
        box["ymin"] / height,
        (box["xmax"] - box["xmin"]) / width,
        (box["ymax"] - box["ymin"]) / height,
    )


def _build_coco_box(box: Row) -> dict[str, Any]:
    width, height = box["xmax"] - box["xmin"], box["ymax"] - box["ymin"]
    return {"bbox": [box["xmin"], box["ymin"], width, height], "area": width * height, "iscrowd": 0}


def _build_region(index: int, box: Row, image: Row) -> dict[str, Any]:
    percentages = (100 * fraction for fraction in _normalize_box(box, image))
    value = dict(zip(("x", "y", "width", "height"), percentages, strict=True))
    return {
        "id": f"box{index}",
        "type": "rectanglelabels",
        "from_name": "label",
        "to_name": "image",
        "original_width": image["width"],
        "original_height": image["height"],
        "image_rotation": 0,
        "score": box["score"],
        "value": value | {"rotation": 0, "rectanglelabels": [box["label"]]},
    }
