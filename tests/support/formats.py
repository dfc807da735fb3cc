"""Small datasets, written in every format that boxscore reads."""

import csv
import io
import json
import random
from pathlib import Path, PurePosixPath
from xml.sax.saxutils import escape, quoteattr

import yaml
from PIL import Image
from scipy.io import savemat

from boxscore.core.boxes import CORNERS
from boxscore.datasets import build_manifest, discover_source
from boxscore.settings.data import DataSettings

SIZE = (100, 80)


def encode_seeded_image(seed, size=SIZE, image_format="JPEG", **options):
    """Return an encoded image whose pixels are determined by `seed`."""
    image = Image.frombytes("RGB", (4, 4), random.Random(seed).randbytes(48)).resize(size)
    image.save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def write_files(root, files):
    """Write files from text, bytes or JSON values. None stands for an image of `SIZE`."""
    for key, content in files.items():
        content = encode_seeded_image(key) if content is None else content
        content = json.dumps(content) if isinstance(content, dict | list) else content
        path = Path(root, key)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


class ParsedDataset:
    """A dataset's manifest and problems, in forms that are convenient to compare."""

    def __init__(self, data, **options):
        settings = DataSettings(data=data, **options)
        self.source = discover_source(settings)
        self.manifest, self.problems = build_manifest(self.source, settings)
        self.rows = {row["image"]: row for row in self.manifest.to_pylist()}
        self.splits = {image: row["split"] for image, row in self.rows.items()}
        self.problem_kinds = sorted(self.problems["kind"].to_pylist())
        self.boxes = {
            image: row["objects"]
            and [(box["label"], *(round(box[corner], 2) for corner in CORNERS)) for box in row["objects"]]
            for image, row in self.rows.items()
        }


def build_voc_xml(*boxes, size=SIZE):
    """Return VOC XML for `boxes`, each `(label, xmin, ymin, xmax, ymax)` in 0-based pixels."""
    objects = "".join(
        f"<object><name>{escape(label)}</name><bndbox><xmin>{xmin + 1}</xmin><ymin>{ymin + 1}</ymin>"
        f"<xmax>{xmax}</xmax><ymax>{ymax}</ymax></bndbox></object>"
        for label, xmin, ymin, xmax, ymax in boxes
    )
    sizes = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation>{sizes}{objects}</annotation>"


def build_coco_json(images, ids):
    """Return COCO JSON for `images`, `{file name: (size, boxes)}`, with the category `ids`."""
    return {
        "images": [
            {"id": index, "file_name": name, "width": size[0], "height": size[1]}
            for index, (name, (size, _)) in enumerate(images.items())
        ],
        "annotations": [
            {"image_id": index, "category_id": ids[label], "bbox": [x, y, right - x, bottom - y]}
            for index, (_, boxes) in enumerate(images.values())
            for label, x, y, right, bottom in boxes
        ],
        "categories": [{"id": index, "name": name} for name, index in ids.items()],
    }


# Each function below takes `{image path: (size, boxes)}` and returns the label files.


def as_voc(images):
    return {
        _get_sidecar_key(image, "annotations", ".xml"): build_voc_xml(*boxes, size=size)
        for image, (size, boxes) in images.items()
    }


def as_coco(images):
    return {
        "annotations/instances.json": build_coco_json(
            images, {name: 7 * index for index, name in enumerate(_list_classes(images))}
        )
    }


def as_yolo(images):
    names = _list_classes(images)
    files = {"data.yaml": yaml.safe_dump({"names": names})}
    for image, ((w, h), boxes) in images.items():
        files[_get_sidecar_key(image, "labels", ".txt")] = "".join(
            f"{names.index(label)} {(x + r) / 2 / w} {(y + b) / 2 / h} {(r - x) / w} {(b - y) / h}\n"
            for label, x, y, r, b in boxes
        )
    return files


def as_csv(images):
    rows = [(image, *box) for image, (_, boxes) in images.items() for box in boxes or [("",) * 5]]
    csv.writer(text := io.StringIO()).writerows([("filename", "class", *CORNERS), *rows])
    return {"boxes.csv": text.getvalue()}


def as_cvat(images):
    elements = "".join(
        f'<image name={quoteattr(image)} width="{w}" height="{h}">'
        + "".join(
            f'<box label={quoteattr(label)} xtl="{x}" ytl="{y}" xbr="{r}" ybr="{b}"/>'
            for label, x, y, r, b in boxes
        )
        + "</image>"
        for image, ((w, h), boxes) in images.items()
    )
    return {"annotations.xml": f"<annotations><version>1.1</version>{elements}</annotations>"}


def as_label_studio(images):
    def build_region(w, h, label, x, y, r, b):
        percent = {
            "x": 100 * x / w,
            "y": 100 * y / h,
            "width": 100 * (r - x) / w,
            "height": 100 * (b - y) / h,
        }
        return {"original_width": w, "original_height": h, "value": percent | {"rectanglelabels": [label]}}

    tasks = [
        {
            "data": {"image": f"/data/local-files/?d={image}"},
            "annotations": [{"result": [build_region(*size, *box) for box in boxes]}],
        }
        for image, (size, boxes) in images.items()
    ]
    return {"export.json": tasks}


def as_caltech(images):
    """Return `.mat` files for images with keys of the form `images/CLASS/image_INDEX.jpg`."""
    files = {}
    for image, (_, boxes) in images.items():
        savemat(buffer := io.BytesIO(), {"box_coord": [[y + 1, b, x + 1, r] for _, x, y, r, b in boxes]})
        files[_get_sidecar_key(image, "Annotations", ".mat").replace("image_", "annotation_")] = (
            buffer.getvalue()
        )
    return files


WRITERS = {
    "voc": as_voc,
    "coco": as_coco,
    "yolo": as_yolo,
    "csv": as_csv,
    "cvat": as_cvat,
    "label_studio": as_label_studio,
}


def _list_classes(images):
    return sorted({box[0] for _, boxes in images.values() for box in boxes})


def _get_sidecar_key(image, directory, suffix):
    return str(PurePosixPath(image.replace("images", directory, 1)).with_suffix(suffix))
