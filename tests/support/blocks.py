"""A hand-written ONNX detector of red and blue rectangles on black, and matching test images."""

import io
import random

import onnx
import pyarrow as pa
from PIL import Image

from boxscore.artifacts.model_cards import ModelCard, Origin, get_model_key
from boxscore.artifacts.schemas import SUMMARY
from boxscore.artifacts.tables import write_table
from boxscore.core.transforms import Resize
from boxscore.storage import Directory

SIZE_WH = (128, 96)
_GRAPH = """
<ir_version: 10, opset_import: ["": 18]>
blocks (uint8[N, H, W, 3] images) => (float[N, 2, 4] boxes, float[N, 2] scores, int64[N, 2] labels)
<int64[2] red_blue = {0, 2}, int64[1] rows = {1}, int64[1] columns = {2}, int64[2] both = {1, 2},
 int64[1] two = {2}, int64[1] last = {-1}, int64 one = {1}, float dark = {100}, float white = {255}>
{
    pixels = Cast<to = 1>(images)
    colours = Gather<axis = 3>(pixels, red_blue)
    is_bright = Greater(colours, dark)
    bright = Cast<to = 1>(is_bright)
    along_x = ReduceMax<keepdims = 0>(bright, rows)
    along_y = ReduceMax<keepdims = 0>(bright, columns)
    xmin = ArgMax<axis = 1>(along_x)
    ymin = ArgMax<axis = 1>(along_y)
    x_last = ArgMax<axis = 1, select_last_index = 1>(along_x)
    y_last = ArgMax<axis = 1, select_last_index = 1>(along_y)
    xmax = Add(x_last, one)
    ymax = Add(y_last, one)
    corners = Concat<axis = 1>(xmin, ymin, xmax, ymax)
    whole = Transpose<perm = [0, 2, 1]>(corners)
    by_class = Cast<to = 1>(whole)
    lit = Mul(colours, bright)
    brightest = ReduceMax<keepdims = 0>(lit, both)
    unsorted = Div(brightest, white)
    scores, labels = TopK(unsorted, two)
    order = Unsqueeze(labels, last)
    boxes = GatherND<batch_dims = 1>(by_class, order)
}
"""


def build_model_card(name, **fields):
    defaults = {
        "model_id": f"id-{name}",
        "classes": ["red", "blue"],
        "preprocessing": Resize(*SIZE_WH),
        "threshold": 0.5,
        "origin": Origin(source="made by hand"),
        "network": {},
        "recipe": {},
        "parameters": 0,
        "train_seconds": 1.0,
        "latency_ms": 0.1,
    }
    return ModelCard(name=name, **defaults | fields)


def write_run(location, *cards):
    """Write a run with `cards`, ranked in order. A detection's score is its rectangle's brightness."""
    run, cards = Directory(location), cards or [build_model_card("blocks")]
    for card in cards:
        run.write(get_model_key(card.name, "model.onnx"), onnx.parser.parse_model(_GRAPH).SerializeToString())
        run.write(get_model_key(card.name, "model.json"), card.model_dump_json().encode())
    ranks = [
        {"model": card.name, "split": "val", "rank": rank, "best": rank == 1, "latency_ms": card.latency_ms}
        for rank, card in enumerate(cards, 1)
    ]
    write_table(run, "summary", pa.Table.from_pylist(ranks, SUMMARY))
    return run


def encode_test_image(box=None, colour=(255, 0, 0), size_wh=SIZE_WH, format="PNG"):
    image, file = Image.new("RGB", size_wh), io.BytesIO()
    if box:
        image.paste(colour, box)
    image.save(file, format)
    return file.getvalue()


def generate_box(seed):
    rng = random.Random(seed)
    left, top = rng.randrange(60), rng.randrange(40)
    return left, top, left + rng.randrange(10, 60), top + rng.randrange(10, 50)


def build_voc_xml(box, label="red"):
    xmin, ymin, xmax, ymax = box
    corners = f"<xmin>{xmin + 1}</xmin><ymin>{ymin + 1}</ymin><xmax>{xmax}</xmax><ymax>{ymax}</ymax>"
    return (
        f"<annotation><object><name>{label}</name><bndbox>{corners}</bndbox></object></annotation>".encode()
    )


def write_images(location, seeds, prefix=""):
    """Write `{seed}.png` for each of `seeds`, with a red rectangle at `generate_box(seed)`."""
    data = Directory(location)
    for seed in seeds:
        data.write(f"{prefix}{seed}.png", encode_test_image(generate_box(seed)))
    return data
