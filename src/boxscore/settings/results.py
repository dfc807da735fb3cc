"""The settings of `evaluate`, `report`, `query`, `export` and `schema`."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from boxscore.settings.base import Location, Locations, NamedLocations, Settings
from boxscore.settings.data import DataSettings
from boxscore.settings.ranking import OutputSettings, RankSettings, SliceArguments, SliceSettings
from boxscore.settings.score import MinScoreValues


def _convert_to_arguments(value: Any) -> Any:
    if isinstance(value, dict):
        return [
            f"{name}={','.join(map(str, item)) if isinstance(item, list) else item}"
            for name, item in value.items()
        ]
    return [value] if isinstance(value, str) else value


def _build_value_validator(pattern: str, description: str) -> AfterValidator:
    def validate_values(arguments: list[str]) -> list[str]:
        if not all(re.fullmatch(pattern, argument.rpartition("=")[2]) for argument in arguments):
            raise ValueError(f"it must be {description}, optionally after NAME=")
        return arguments

    return AfterValidator(validate_values)


_ModelValues = Annotated[list[str], BeforeValidator(_convert_to_arguments)]
"""`VALUE` for all models or `NAME=VALUE` for one, a list of those, or a mapping from names to values."""
_BoxFormats = Annotated[_ModelValues, _build_value_validator("xywh|xyxy|cxcywh", "xywh, xyxy or cxcywh")]
_BoxUnits = Annotated[
    _ModelValues,
    _build_value_validator(
        r"pixels|fractions|[1-9]\d*x[1-9]\d*", "pixels, fractions or a size such as 640x640"
    ),
]
_ImageIds = Annotated[_ModelValues, _build_value_validator("coco|stem", "coco or stem")]


class EvaluateSettings(OutputSettings, RankSettings, DataSettings):
    predictions: NamedLocations = Field(min_length=1)
    """A model's name and its COCO results file or directory of YOLO text files, as NAME=results.json. Repeat
    it for each model.
    """
    prediction_box_format: _BoxFormats = Field(default_factory=list)
    """The coordinates of a predicted box: `xywh`, `xyxy` or `cxcywh`. Each `prediction_*` setting applies
    to all models, or to one as NAME=VALUE. Default: `xywh` in JSON, and `cxcywh` in YOLO text files.
    """
    prediction_box_units: _BoxUnits = Field(default_factory=list)
    """The unit of predicted coordinates: `pixels`, `fractions` of the image size, or the size to which each
    image was stretched, such as `640x640`. Default: `fractions` if most values are at most 1, else `pixels`.
    """
    prediction_image_ids: _ImageIds = Field(default_factory=list)
    """The meaning of `image_id`: an id in the dataset's `coco` file, or the `stem` of a file name. If it is
    set, detections of unknown images are skipped. Default: the one that matches more images.
    """
    prediction_classes: _ModelValues = Field(default_factory=list)
    """The meaning of a predicted class id: the `dataset`'s own id, a position in its class list (`from_0`,
    `from_1`, or `coco` for 80 classes numbered up to 90), or a position from 0 in a comma-separated list of
    names. If it is set, detections of unknown ids are skipped. Default: inferred from the range of ids.
    """
    out: Location
    """The output directory for the result tables and the report."""
    min_score: MinScoreValues = Field(default_factory=list)
    """The confidence threshold for counting a detection: a number for every class, or CLASS=NUMBER for one.
    Default: the thresholds with each model's best F1 score on `val`, or else on the labelled images outside
    `test`, or else 0.5.
    """


class ResultsSettings(Settings):
    results: Location
    """The output directory of `train`, `score`, `evaluate` or `inspect`."""


class ReportSettings(SliceSettings, ResultsSettings):
    pass


class ViewSettings(Settings):
    slice: SliceArguments = Field(default_factory=list)
    r"""A column derived from each image's path, as NAME=PATTERN, such as `camera=(cam\d+)`, in addition to
    the slices that the output directory remembers. It applies to this command only.
    """


class QuerySettings(ViewSettings):
    results: Locations = Field(min_length=1)
    """The output directories of `train`, `score`, `evaluate` or `inspect`, or glob patterns that match them.
    """
    sql: str
    """A DuckDB SQL query. `SHOW TABLES` lists the available tables."""
    format: Literal["table", "csv", "json"] = "table"
    """The output format."""


class ExportSettings(ViewSettings, ResultsSettings):
    format: Literal["coco", "yolo", "label_studio", "parquet"] = "coco"
    """`parquet` maintains a flat table of detections. `yolo`, `label_studio`, and `coco` with `where` write
    images with editable, model-labelled annotations. `coco` without `where` writes the ground truth and each
    model's results, for other evaluation tools.
    """
    where: str | None = Field(None, min_length=1)
    """A SQL condition on the view `current` that selects images, such as `score < 0.6`, or `true` for all.
    """
    out: Location
    """The directory for the exported files."""


class SchemaSettings(ResultsSettings):
    dialect: Literal["athena", "spark"] = "athena"
    """The SQL dialect of the statements."""
