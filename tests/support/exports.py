"""Output directories for the tests of views and exports, written without a model."""

from datetime import UTC, datetime

import pyarrow as pa

from boxscore.artifacts.promotions import PROMOTIONS
from boxscore.artifacts.schemas import PREDICTIONS
from boxscore.artifacts.tables import write_table
from boxscore.storage import Directory
from support.results import make_box_record


def build_time(day, hour=12):
    return datetime(2027, 1, day, hour, tzinfo=UTC)


def build_row(image, day, scores=(0.9, 0.6, 0.1), **columns):
    """Return a `predictions` row, captured on `day` of January, with one `cat` for each of `scores`."""
    detections = [make_box_record("cat", 1, 2, 30, 40, score=score) for score in scores]
    row = {"image": image, "status": "ok", "width": 64, "height": 64, "threshold": 0.5}
    return (
        row
        | {"detections": detections, "captured_at": build_time(day), "scored_at": build_time(28)}
        | columns
    )


def store_model_rows(location, model, rows):
    rows = [row | {"model": model, "model_id": f"id-{model}"} for row in rows]
    write_table(Directory(location), f"predictions/id-{model}", pa.Table.from_pylist(rows, PREDICTIONS))


def store_promotions(location, *models):
    rows = [
        {"promoted_at": build_time(day), "model": model, "model_id": f"id-{model}"}
        for day, model in enumerate(models, 1)
    ]
    write_table(Directory(location), "promotions", pa.Table.from_pylist(rows, PROMOTIONS))
