"""Evaluate all models and the constant baseline on the same images, per split."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import pyarrow.compute as pc

from boxscore.artifacts.schemas import RANKED, SUSPECTS, Row
from boxscore.core.arrow import with_column
from boxscore.evaluation.bootstrap import Bootstrap
from boxscore.evaluation.columns import Predictions
from boxscore.evaluation.constant import CONSTANT
from boxscore.evaluation.matcher import Matcher, ModelMatches
from boxscore.evaluation.metrics import METRICS
from boxscore.evaluation.scratch import ColumnStore, Partition, Relation
from boxscore.evaluation.selection import SPLITS, RankedImages
from boxscore.evaluation.slices import SliceEvaluator
from boxscore.evaluation.split_metrics import SplitMetrics, compute_margins, compute_metrics
from boxscore.evaluation.suspects import ENSEMBLE_SIZE, find_suspect_labels
from boxscore.evaluation.verdict import is_within_latency
from boxscore.settings.ranking import RankSettings


class Leaderboard:
    """The metrics of the models on `images`. `model_info` has each model's other `summary` columns."""

    def __init__(self, images: RankedImages, model_info: dict[str, Row], slices: Mapping[str, str]) -> None:
        self.images, self.model_info = images, model_info | {CONSTANT: {"model_id": CONSTANT}}
        self.matcher, self.splits = Matcher(images), Partition(images.split)
        self.split, self.slice_evaluator = self.matcher.split, SliceEvaluator(self.matcher, slices)
        self.bootstraps = {
            SPLITS[group]: Bootstrap(len(indices)) for group, indices in self.splits.iter_groups()
        }
        self.metrics: dict[str, dict[str, SplitMetrics]] = {}
        self.slice_rows: dict[str, list[Row]] = {}
        self.thresholded_predictions: dict[str, ColumnStore[Predictions]] = {}
        for number, stored in images.models.items():
            with self.matcher.match_model(number) as matches:
                self._add_model(stored.model, matches)
                self.slice_rows[stored.model] = self.slice_evaluator.build_rows(stored.model, matches)
        if self.split:
            with self.matcher.match_constant_baseline() as matches:
                self._add_model(CONSTANT, matches)

    def build_tables(self, settings: RankSettings) -> dict[str, Any]:
        """Return the ranking tables by name, as row lists or DuckDB relations, with the best model first."""
        order = sorted(self.metrics, key=lambda model: self._get_sort_key(model, settings.rank_by))
        candidates = [model for model in order if model != CONSTANT]
        best = next(
            (
                model
                for model in candidates
                if is_within_latency(self.model_info[model], settings.max_latency_ms)
            ),
            None,
        )
        tables: dict[str, Any] = defaultdict(list)
        for split in self.bootstraps:
            errors = {"errors": int(self.images.failed[self.images.split == SPLITS.index(split)].sum())}
            for rank, model in enumerate(order, start=1):
                key, metrics = {"model": model, "split": split}, self.metrics[model][split]
                rank_columns = {"rank": rank, "best": model == best} if self.split else {"best": False}
                tables["summary"].append(
                    self.model_info[model] | key | metrics.summary | rank_columns | errors
                )
                for name, rows in metrics.details.items():
                    tables[name] += [key | row for row in rows]
                if self.split and model != candidates[0]:
                    tables["comparisons"] += self._build_comparison_rows(candidates[0], model, split)
        tables["slices"] = [row for model in candidates for row in self.slice_rows[model]]
        tables["suspects"] = self._find_suspects(candidates[:ENSEMBLE_SIZE])
        tables["ranked"] = self.images.database.sql(f"SELECT {', '.join(RANKED.names)} FROM ranked")
        return tables

    def _add_model(self, model: str, matches: ModelMatches) -> None:
        self.thresholded_predictions[model] = matches.thresholded_predictions
        self.metrics[model] = {
            SPLITS[group]: compute_metrics(results, self.bootstraps[SPLITS[group]], self.matcher.vocabulary)
            for group, results in matches.iter_results(self.splits)
        }

    def _find_suspects(self, models: list[str]) -> Relation:
        """Return the rows of `suspects` according to `models`, by descending suspicion."""
        database = self.images.database
        blocks_by_model = [
            self.thresholded_predictions[model].sort_rows(self.matcher.blocks) for model in models
        ]
        for block, indices, objects in self.matcher.iter_blocks():
            ensemble = [blocks[block,].read_all() for blocks in blocks_by_model]
            rows = find_suspect_labels(
                ensemble, objects, self.images.failed[indices], self.matcher.vocabulary
            )
            relation = database.from_arrow(with_column(rows, "image", pc.take(indices, rows["image"])))
            (relation.insert_into if block else relation.create)("suspects")
        return database.sql(
            f"""SELECT {", ".join(SUSPECTS.names)} FROM (SELECT * RENAME (image AS image_index) FROM suspects)
                JOIN ranked USING (image_index) ORDER BY suspicion DESC, image_index"""
        )

    def _get_sort_key(self, model: str, rank_by: str) -> tuple:
        """Return the sort key of `model`. The other metrics break ties, and then latency."""
        summary = self.metrics[model][self.split].summary if self.split else {}
        negated_metrics = [-(summary.get(metric) or 0) for metric in (rank_by, *METRICS)]
        return *negated_metrics, self.model_info[model].get("latency_ms", 0)

    def _build_comparison_rows(self, leader: str, model: str, split: str) -> list[Row]:
        margins = compute_margins(
            self.metrics[leader][split], self.metrics[model][split], self.bootstraps[split]
        )
        key = {"model": model, "split": split, "leader": leader}
        return [
            key
            | {"metric": metric, "significant": margin.excludes_zero}
            | {"margin": margin.value, "margin_low": margin.low, "margin_high": margin.high}
            for metric, margin in margins.items()
        ]
