"""The stored tables of an output directory, as the report's sections query them."""

from contextlib import suppress
from typing import Any

import duckdb

from boxscore.artifacts.model_cards import ModelCard, load_stored_models
from boxscore.artifacts.schemas import Row
from boxscore.core.samples import ValueRange
from boxscore.errors import BoxscoreError
from boxscore.evaluation.constant import CONSTANT
from boxscore.storage import Directory

_COLOUR_COUNT = 8
_MAX_DETAILED_MODELS = 12
# The condition on `predictions.split` lets DuckDB skip the files that hold only unlabelled rows.
_RANKED_ROWS = """
    CREATE TEMP VIEW ranked_rows AS
    SELECT model, image, failed, iou, true_label FROM predictions JOIN ranked USING (image)
    WHERE ranked.split = getvariable('split') AND predictions.split <> 'unlabelled' AND iou IS NOT NULL"""

# The unlabelled rows of the latest runs, enough for a gallery, and of a large run only the last ones.
# A constant bound on `scored_at` skips older files.
_RECENT_ROWS = """
    SET VARIABLE recent_start = (
        SELECT coalesce(max(started_at), '-infinity') FROM (
            SELECT started_at FROM runs QUALIFY sum(new + changed) OVER (ORDER BY started_at DESC) >= 500
        )
    );
    SET VARIABLE recent_start = (
        SELECT min(scored_at) FROM (
            SELECT scored_at FROM predictions
            WHERE split = 'unlabelled' AND scored_at >= getvariable('recent_start')
            ORDER BY scored_at DESC LIMIT 20000
        )
    );
    CREATE TEMP VIEW recent_rows AS
    FROM predictions WHERE split = 'unlabelled' AND scored_at >= getvariable('recent_start')"""


class Results:
    def __init__(self, output_directory: Directory, database: duckdb.DuckDBPyConnection) -> None:
        self.output_directory, self.database = output_directory, database
        self.summary = self.fetch_rows("FROM summary")
        self.verdict = next(iter(self.fetch_rows("FROM verdict")), {})
        self.split: str | None = self.verdict.get("split")
        self.models = [*dict.fromkeys(row["model"] for row in self.summary if row["model"] != CONSTANT)]
        """The models without the constant baseline, in ranking order or else latest promotion first."""
        if not self.split:
            for promotion in self.fetch_rows("FROM promotions ORDER BY promoted_at"):
                self.models.sort(key=promotion["model"].__ne__)
        self.detailed_models = self.models[:_MAX_DETAILED_MODELS]
        """The models that get an error analysis and galleries. In SQL, the table `detailed`."""
        database.execute(
            "CREATE TEMP TABLE detailed AS SELECT unnest(?::text[]) AS model", [self.detailed_models]
        )
        database.execute("SET VARIABLE split = ?", [self.split])
        database.execute(_RANKED_ROWS)
        database.execute(_RECENT_ROWS)
        self.runs = self.fetch_rows("SELECT * EXCLUDE (models) FROM runs ORDER BY started_at")
        self.is_training_run = any(run["command"] == "train" for run in self.runs)
        self.cards = self._load_cards()
        """The model cards that are still readable, by model name."""

    def fetch_rows(self, query: str, **parameters: Any) -> list[Row]:
        return self.database.sql(query, params=parameters).to_arrow_table().to_pylist()

    def get_colour(self, model: str) -> str:
        """Return the CSS colour class of `model`."""
        return get_colour_class(self.models.index(model)) if model in self.models else "grey"

    def fetch_ranked_rows(self, table: str, order: str = "") -> list[Row]:
        """Return the rows of the ranking table `table` for the ranked split."""
        return self.fetch_rows(f"FROM {table} WHERE split = getvariable('split') {order}")

    def get_value_range(self) -> ValueRange | None:
        """Return the leading model's mapping to 8 bits, or None if it has none or its card is unavailable."""
        card = self.cards.get(self.models[0]) if self.models else None
        return card.preprocessing.value_range if card else None

    def get_data_location(self) -> str | None:
        if self.runs:
            return self.runs[-1]["data"]
        first = self.fetch_rows("SELECT image, uri FROM manifest LIMIT 1")  # `inspect` leaves no `runs`
        return first[0]["uri"].removesuffix(f"/{first[0]['image']}") if first else None

    def _load_cards(self) -> dict[str, ModelCard]:
        runs = self.fetch_rows(
            """SELECT arg_max(model.run, started_at) AS url
               FROM (SELECT unnest(models) AS model, started_at FROM runs) GROUP BY model.model_id"""
        )
        urls = {self.output_directory.url} if self.is_training_run else {run["url"] for run in runs}
        cards_by_id: dict[str, ModelCard] = {}
        for url in filter(None, urls):
            with suppress(OSError, BoxscoreError):
                models = load_stored_models(Directory(url)).values()
                cards_by_id |= {model.card.model_id: model.card for model in models}
        return {row["model"]: card for row in self.summary if (card := cards_by_id.get(row["model_id"]))}


def get_colour_class(index: int) -> str:
    return f"c{index % _COLOUR_COUNT}"


def group_rows(rows: list[Row], column: str) -> dict[Any, list[Row]]:
    groups: dict[Any, list[Row]] = {}
    for row in rows:
        groups.setdefault(row[column], []).append(row)
    return groups
