"""The settings of `boxscore import`."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field

from boxscore.settings.base import Location, Names, Settings
from boxscore.settings.data import BoxFormat

RESERVED_NAMES = ("constant", "best", "all")


def _validate_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{,99}", name) or name in RESERVED_NAMES:
        raise ValueError(
            "use up to 100 letters, digits, dots and hyphens; constant, best and all are reserved"
        )
    return name


def _validate_size(text: str) -> str:
    if not (
        re.fullmatch(r"[0-9]{1,4}(x[0-9]{1,4})?", text) and all(1 <= int(n) <= 4096 for n in text.split("x"))
    ):
        raise ValueError("specify WIDTHxHEIGHT or one side, from 1 to 4096 pixels")
    return text


def _split_numbers(value: Any) -> Any:
    if isinstance(value, str):
        value = value.split(",")
    values = list(value) if isinstance(value, list | tuple) else [value]
    return values * 3 if len(values) == 1 else values


_Finite = Annotated[float, Field(allow_inf_nan=False)]
_Positive = Annotated[_Finite, Field(gt=0)]


class ImportSettings(Settings):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    file: Location
    """The ONNX file."""
    out: Location
    """The run to create, or to add the model to."""
    name: Annotated[str, AfterValidator(_validate_name)] | None = None
    """The model's name in the run. Default: the file's name."""
    classes: Location | list[str] | None = None
    """The class names in the order of their ids: comma-separated, or a `.txt` file with one on each line. An
    empty name is an unused id. Default: the names in the graph's metadata.
    """
    first_class_id: int | None = Field(None, ge=0, le=1000)
    """The id of the first name in `classes`. Default: 0."""
    keep_classes: Names = Field(default_factory=list)
    """Discard the detections of all classes except these."""
    threshold: float | None = Field(None, ge=0.01, le=1)
    """The confidence threshold. Default: the exporting tool's, or else 0.5."""
    trained_on: Location | None = None
    """The dataset that the model was trained on. Its training images are excluded from every ranking."""
    overwrite: bool = False
    """Replace a different imported model of the same name."""

    size: Annotated[str, AfterValidator(_validate_size)] | None = None
    """The input size of a graph with a dynamic shape, such as `640` or `1280x736`."""
    fit: Literal["stretch", "letterbox"] | None = None
    """Whether an image is stretched to the input size, or keeps its aspect ratio and is padded."""
    align: Literal["centre", "top_left"] | None = None
    """The position of a letterboxed image in the input. Default: centre."""
    pad_value: int | None = Field(None, ge=0, le=255)
    """The grey level of the letterbox padding. Default: 114."""
    interpolation: Literal["opencv", "pillow", "torch"] | None = None
    """The library whose bilinear resize is reproduced. Only `pillow` antialiases. Default: opencv."""
    channel_order: Literal["rgb", "bgr"] | None = None
    """The order of the input's channels. Default: rgb."""
    pixel_range: Literal["0-1", "0-255"] | None = None
    """The range of the pixel values, before `mean` and `std` are applied."""
    mean: Annotated[tuple[_Finite, _Finite, _Finite], BeforeValidator(_split_numbers)] | None = None
    """The values that are subtracted from the input's channels, such as `0.485,0.456,0.406`."""
    std: Annotated[tuple[_Positive, _Positive, _Positive], BeforeValidator(_split_numbers)] | None = None
    """The values by which the input's channels are then divided, such as `0.229,0.224,0.225`."""
    size_input: str | None = None
    """The name of a second input, which receives the input's width and height."""
    boxes: str | None = None
    """The output with the boxes, and optionally its columns as a slice, such as `output0[0:4]`."""
    scores: str | None = None
    """The output with one score per class, such as `output0[4:]`, or per box if `labels` is set."""
    labels: str | None = None
    """The output with each box's class id, such as `output0[5]`."""
    objectness: str | None = None
    """The output with a factor for each box's scores, such as `output0[4]`."""
    transposed: bool | None = None
    """The outputs have the shape (1, columns, boxes) instead of (1, boxes, columns)."""
    box_format: BoxFormat | None = None
    """The coordinates of a box: two corners (`xyxy`), top-left corner and size (`xywh`), or centre and size
    (`cxcywh`).
    """
    box_units: Literal["pixels", "fractions"] | None = None
    """The unit of the coordinates: `pixels` of the input, or `fractions` of its size."""
    activation: Literal["none", "sigmoid", "softmax"] | None = None
    """The function that converts `scores` to probabilities. Default: none."""
    nms_iou: float | None = Field(None, gt=0, le=1)
    """Apply non-maximum suppression per class, above this IoU. 1 suppresses nothing. Required for a graph
    with over 1,000 boxes.
    """
