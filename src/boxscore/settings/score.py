"""The settings of `boxscore score`."""

import math
from contextlib import suppress
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr

from boxscore.settings.base import Location, Locations, NamedLocations, Names
from boxscore.settings.data import DataSettings
from boxscore.settings.ranking import OutputSettings, RankSettings

MinScores = list[str] | None
"""Values of `--min-score`: `0.5` for every class, and `helmet=0.7` for one."""


def parse_min_scores(values: MinScores) -> tuple[float | None, dict[str, float]]:
    """Return the common threshold in `values`, or None, and the thresholds by class."""
    scores: dict[str | None, float] = {}
    for value in values or ():
        name, has_class, text = value.rpartition("=")
        key, score = name if has_class else None, math.nan
        with suppress(ValueError):
            score = float(text)
        if not 0 <= score <= 1:
            raise ValueError("it must be a number from 0 to 1, or CLASS=NUMBER")
        if key in scores:
            raise ValueError(f"it has two thresholds for {repr(key) if key else 'all classes'}")
        scores[key] = score
    return scores.get(None), {name: score for name, score in scores.items() if name is not None}


def _convert_to_min_scores(value: Any) -> list[str]:
    """Accept a number, a string, a mapping from classes to numbers, or a list of those."""
    if isinstance(value, list | tuple):
        return [text for item in value for text in _convert_to_min_scores(item)]
    if isinstance(value, dict):
        return [f"{name}={score}" for name, score in value.items()]
    return [] if value is None else [str(value)]


def _validate_min_scores(values: list[str]) -> list[str]:
    parse_min_scores(values)
    return values


MinScoreValues = Annotated[
    list[str], BeforeValidator(_convert_to_min_scores), AfterValidator(_validate_min_scores)
]


class ScoreSettings(OutputSettings, RankSettings, DataSettings):
    run: Locations = Field(default_factory=list)
    """The output directory of `train` that contains the models. Repeat it to compare several runs."""
    out: Location | None = None
    """The output directory for the predictions and the report. Default: scores/NAME, where NAME is the
    dataset's name.
    """
    models: Names = Field(["best"])
    """The models to run: `best`, `all`, or comma-separated names. The pretrained detectors `coco-detr` and
    `coco-faster-rcnn` need no `run`.
    """
    weights: NamedLocations = Field(default_factory=list)
    """NAME=FILE loads the pretrained detector NAME from FILE instead of downloading its weights."""
    min_score: MinScoreValues = Field(default_factory=list)
    """The confidence threshold for counting and drawing a detection: a number for every class, or
    CLASS=NUMBER for one. Repeat it for several classes. Default: each model's own thresholds.
    """
    uri_column: str | None = None
    """If `data` is a CSV or Parquet file that lists images: the column with their paths or URLs. Default: the
    only column, or the one with a name such as `uri` or `path`.
    """
    keep_columns: Names = Field(default_factory=list)
    """If `data` is a list of images: its columns to store in `attributes`, or `*` for all of them."""
    draw: Location | None = None
    """Also write a copy of each image, with its detections drawn on it, to this directory."""
    data_moved: bool = False
    """Declare that the dataset was moved or copied here since the last run, so that its stored predictions
    are kept.
    """
    backfill: bool = False
    """After `promote`, also run the promoted model on the images that only an earlier model has scored."""
    force: bool = False
    """Use a `run` whose training failed its checks. The failures become warnings."""
    compile: bool = False
    """Compile the models with `torch.compile` on GPUs. It requires a C compiler, and saves time above about
    one million images.
    """
    dry_run: bool = False
    """List the images and print the plan, without scoring or changing the output."""

    _uri_table: Any = PrivateAttr(None)

    def with_uri_table(self, table: Any) -> "ScoreSettings":
        """Return these settings for a Python list or table of URIs, which replaces `data`."""
        settings = self.model_copy()
        settings._uri_table = table
        return settings

    def get_data(self) -> Any:
        """Return the list or table of `with_uri_table`, or else `data`."""
        return self.data if self._uri_table is None else self._uri_table
