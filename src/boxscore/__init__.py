"""Train and compare object detectors on your dataset, then run the best one on new images.

Each command is a function here, and each flag a keyword argument: `--rank-by map` is `rank_by="map"`. Heavy
libraries are imported on the first call. Failures raise the exceptions in `boxscore.errors`. Those of
`train`, `score` and `evaluate` have the function's result as `result`.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Sequence

    import pyarrow as pa

    from boxscore.artifacts.results import ExecutionResult
    from boxscore.inference.predictor import Model
    from boxscore.workflows.evaluate import EvaluationResult
    from boxscore.workflows.export import ExportResult
    from boxscore.workflows.import_model import ImportResult
    from boxscore.workflows.inspect import Inspection
    from boxscore.workflows.promote import PromotionResult
    from boxscore.workflows.synth import SynthResult

__all__ = [
    "evaluate",
    "export",
    "import_model",
    "inspect",
    "load",
    "promote",
    "query",
    "report",
    "schema",
    "score",
    "synth",
    "train",
]

# These libraries send telemetry unless it is disabled before they are imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

Location = str | os.PathLike[str]
"""A local path or a URL."""


def train(data: Location | None = None, /, *more_data: Location, **settings: Any) -> ExecutionResult:
    """Fine-tune detectors on a dataset and rank them. Without a dataset, run the demo.

    `data` is a dataset or a pipeline file, and `more_data` are other datasets to join with it. Returns an
    `ExecutionResult` with `out` (the output directory), `ranking` (a `Ranking`), `status` and `checks`. With
    `dry_run=True`, returns the plan as a string.
    """
    return _run_command("train", data, settings, more_data)


def score(data: Location | Any = None, /, **settings: Any) -> ExecutionResult:
    """Run trained models on a dataset's new and changed images, and store the predictions.

    `data` is a dataset, a pipeline file, or a list of image URIs: a CSV or Parquet file, a Python list, an
    Arrow table or a data frame. Returns an `ExecutionResult` with `out` (the output directory), the image
    counts `new`, `changed` and `failed`, `ranking` (a `Ranking`), `status` and `checks`. With `dry_run=True`,
    returns the plan as a string.
    """
    if data is None or isinstance(data, str | os.PathLike):
        return _run_command("score", data, settings)
    from boxscore.settings.score import ScoreSettings
    from boxscore.workflows.dispatch import resolve_settings, run_command

    score_settings = resolve_settings("score", "uris://", settings)
    assert isinstance(score_settings, ScoreSettings)
    return run_command("score", score_settings.with_uri_table(data))


def promote(run: Location, **settings: Any) -> PromotionResult:
    """Switch a scores directory to a run's best model, if that is significantly better.

    `to` is the output directory of `score`. Returns an `ExecutionResult` that also has `promoted` (whether
    the model changed), both models' names and ids, and the `margin` with its interval. Raises
    `CheckFailedError`, with that `result`, if the model is not significantly better.
    """
    return _run_command("promote", None, {"run": run, **settings})


def import_model(file: Location, **settings: Any) -> ImportResult:
    """Add another tool's ONNX detector to a run, to rank, promote and score with it.

    This is the command `import`. `out` is the run, which is created if it does not exist. Returns an
    `ImportResult` with `out`, the model's `card`, and the run's new `ranking` if it has a dataset.
    """
    return _run_command("import", None, {"file": file, **settings})


def inspect(data: Location | None = None, /, *more_data: Location, **settings: Any) -> Inspection:
    """Summarize a dataset and list its problems.

    `data` is a dataset or a pipeline file, and `more_data` are other datasets to join with it. Returns an
    `Inspection` with `format` (the annotation format) and the Arrow tables `manifest` (one row per image) and
    `problems`.
    """
    return _run_command("inspect", data, settings, more_data)


def evaluate(data: Location | None = None, /, **settings: Any) -> EvaluationResult:
    """Rank external models from their COCO results files or YOLO text files.

    `data` is a dataset or a pipeline file. Returns an `ExecutionResult` that also has the attributes of its
    `ranking`: `summary` (an Arrow table of metrics per model and split), `split` and `rank_by` (the split and
    the metric that were ranked), `best` (a model name or None), and the texts `verdict` and `notes`.
    """
    return _run_command("evaluate", data, settings)


def report(results: Location, **settings: Any) -> str:
    """Regenerate `report.html` in an output directory.

    Returns the path or URL of the report.
    """
    return _run_command("report", None, {"results": results, **settings})


def query(results: Location | Sequence[Location], sql: str, **settings: Any) -> pa.Table:
    """Run a SQL query on the tables in one or more output directories. SHOW TABLES lists them.

    With several directories or a glob pattern as `results`, each table has the column `run`. Returns the
    result as an Arrow table.
    """
    return _run_command("query", None, {"results": results, "sql": sql, **settings}).table


def schema(results: Location, **settings: Any) -> str:
    """Print the Athena or Spark DDL for an output directory or a Parquet export.

    Returns the SQL statements.
    """
    return _run_command("schema", None, {"results": results, **settings})


def export(results: Location, **settings: Any) -> ExportResult:
    """Export detections as a Parquet table, as editable annotations, or as COCO results.

    Returns an `ExportResult` whose `files` lists the paths or URLs of the written files, except images.
    """
    return _run_command("export", None, {"results": results, **settings})


def synth(out: Location, **settings: Any) -> SynthResult:
    """Generate a synthetic dataset with exact boxes, by pasting objects on backgrounds.

    Returns a `SynthResult` with `out` (the dataset's location), `count` (of images) and `classes`.
    """
    return _run_command("synth", None, {"out": out, **settings})


def load(run: Location, model: str | None = None) -> Model:
    """Load the model named `model` from `run`, the output directory of `train`. The default is the best.

    Returns a `Model`, whose `predict(images)` runs in this process, without Ray.
    """
    from boxscore.inference import predictor

    return predictor.load(run, model)


def _run_command(
    command_name: str, target: Location | None, settings: dict[str, Any], more_data: tuple[Location, ...] = ()
) -> Any:
    from boxscore.workflows.dispatch import resolve_settings, run_command

    location = None if target is None else os.fspath(target)
    return run_command(command_name, resolve_settings(command_name, location, settings, more_data))
