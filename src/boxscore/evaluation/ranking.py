"""Compute `summary` and the other ranking tables from `predictions`."""

import hashlib
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from boxscore.artifacts.model_cards import TRAINING_IMAGES_FILE, ModelCard, load_stored_models
from boxscore.artifacts.promotions import load_promotions
from boxscore.artifacts.schemas import PREDICTIONS, RANKING_TABLES, Row
from boxscore.artifacts.slices import build_slice_table, load_slices
from boxscore.artifacts.tables import read_table, to_parquet, write_table
from boxscore.artifacts.training_images import load_training_hashes
from boxscore.core.terminal import escape_control_characters
from boxscore.errors import InputError
from boxscore.evaluation.constant import CONSTANT
from boxscore.evaluation.display import format_ranking_table
from boxscore.evaluation.leaderboard import Leaderboard
from boxscore.evaluation.matcher import Matcher
from boxscore.evaluation.ranking_tables import SCHEMAS, write_ranking_tables
from boxscore.evaluation.scratch import open_scratch_database
from boxscore.evaluation.selection import ImageNames, ImageSelection
from boxscore.evaluation.slices import (
    NOTE_PREFIX,
    SliceEvaluator,
    describe_worse_slices,
    drop_unmatched_slices,
)
from boxscore.evaluation.stored import StoredPredictions, load_stored_predictions
from boxscore.evaluation.verdict import describe_verdict, is_within_latency
from boxscore.settings.ranking import RankSettings
from boxscore.storage import Directory

_COST_COLUMNS = ("parameters", "train_seconds", "images_per_second", "latency_ms")


@dataclass(frozen=True)
class Ranking:
    summary: pa.Table
    split: str | None
    """The split on which the models were ranked, or None without a ranking."""
    rank_by: str
    best: str | None
    verdict: str
    notes: list[str]

    def __repr__(self) -> str:
        rows = [row for row in self.summary.to_pylist() if row["split"] == (self.split or "unlabelled")]
        footer = "\n".join(map(escape_control_characters, [self.verdict, *self.notes]))
        return f"{format_ranking_table(rows, self.rank_by, self.split)}\n\n{footer}" if rows else footer


def rank_models(
    output_directory: Directory,
    settings: RankSettings,
    execution_models: list[dict],
    labelled_images: ImageNames | None = None,
) -> Ranking:
    """Evaluate and compare all models that have rows in `output_directory`, and write the ranking there.

    `execution_models` are the current execution's entries of `runs.models`. Only the rows of
    `labelled_images`, the labelled images of the current listing, are ranked. Omit it if there are no other
    rows.
    """
    stored, slices = load_stored_predictions(output_directory), load_slices(output_directory, settings.slice)
    model_info = _collect_model_info(output_directory, stored, execution_models)
    tables: dict[str, Any] = {name: [] for name in RANKING_TABLES} | {
        "slice_patterns": build_slice_table(slices)
    }
    split, verdict = None, "No image has a labelled object, so there is no ranking."

    with open_scratch_database() as database:
        selection = ImageSelection(database, stored)
        selection.exclude_earlier_models(_find_earlier_model_ids(output_directory, execution_models))
        _select_ranked_images(selection, output_directory, model_info, labelled_images)
        notes = selection.notes
        matched_slices = drop_unmatched_slices(slices, stored, notes)
        if (images := selection.build_ranked_images()) is not None:
            leaderboard = Leaderboard(images, model_info, matched_slices)
            tables |= leaderboard.build_tables(settings)
            notes += leaderboard.slice_evaluator.notes
            if split := leaderboard.split:
                verdict = describe_verdict(tables["summary"], tables["comparisons"], split, settings)
        elif selection.models:
            verdict = "The models have no labelled image in common, so there is no ranking."
        elif selection.has_excluded_models:
            verdict = "The promoted model has scored no labelled image yet, so there is no ranking."

        best = next((row["model"] for row in tables["summary"] if row["best"]), None)
        notes += describe_worse_slices(tables["slices"], best)
        verdict_row: Row = {
            "split": split,
            "rank_by": settings.rank_by,
            "best": best,
            "verdict": verdict,
            "notes": notes,
        }
        tables["verdict"] = [verdict_row]
        summary = _build_summary(tables.pop("summary"), stored, model_info)
        write_ranking_tables(output_directory, tables)
    write_table(output_directory, "summary", summary)  # last, because it marks a complete ranking
    return Ranking(summary, **verdict_row)


def load_ranking(output_directory: Directory) -> Ranking:
    """Return the ranking that `rank_models` stored."""
    summary, verdict = read_table(output_directory, "summary"), read_table(output_directory, "verdict")
    assert summary is not None and verdict is not None
    return Ranking(summary, **verdict.to_pylist()[0])


def hash_ranking_inputs(
    output_directory: Directory, settings: RankSettings, execution_models: list[dict]
) -> str:
    """Hash what `rank_models` reads from `output_directory`, except what `update_summary` can update."""
    stored, slices = load_stored_predictions(output_directory), load_slices(output_directory, settings.slice)
    model_info = _collect_model_info(output_directory, stored, execution_models)
    inputs = (
        [sorted((info | {"images_per_second": None}).items()) for info in model_info.values()],
        sorted(_find_earlier_model_ids(output_directory, execution_models)),
        slices,
        drop_unmatched_slices(slices, stored, []),
    )
    digest = hashlib.sha256(repr(inputs).encode())
    for model in stored:
        has_labelled_rows = False
        for file_index, flags in enumerate(model.iter_row_flags()):
            if not len(rows := np.flatnonzero(flags.is_labelled)):
                continue
            has_labelled_rows = True
            if file_index < len(model.files) - 1:
                digest.update(repr(model.files[file_index]).encode())
            else:  # new unlabelled rows change the version of the last file
                for _, batch in model.iter_rows(file_index, rows, PREDICTIONS.names):
                    digest.update(to_parquet(pa.table(batch).replace_schema_metadata()))
        run = Directory(model_info[model.model].get("run", output_directory.url))
        if has_labelled_rows and run.url != output_directory.url:  # a missing or denied run can be restored
            digest.update(bytes([load_training_hashes(output_directory, model.model_id, run) is None]))
    return digest.hexdigest()


def update_summary(output_directory: Directory, execution_models: list[dict]) -> Ranking:
    """Update the throughputs and the unlabelled rows of the stored `summary`, without ranking again."""
    stored, ranking = load_stored_predictions(output_directory), load_ranking(output_directory)
    model_info = _collect_model_info(output_directory, stored, execution_models)
    rows = [
        row | model_info.get(row["model"], {})
        for row in ranking.summary.to_pylist()
        if row["split"] != "unlabelled"
    ]
    write_table(output_directory, "summary", summary := _build_summary(rows, stored, model_info))
    return replace(ranking, summary=summary)


def update_slices(output_directory: Directory, arguments: list[str]) -> list[str]:
    """Apply the `slice` setting to the stored ranking, and return the notes about slices."""
    stored, slices = load_stored_predictions(output_directory), load_slices(output_directory, arguments)
    ranked, verdict = (read_table(output_directory, name) for name in ("ranked", "verdict"))
    if ranked is None or verdict is None:
        raise InputError(
            f"--slice needs predictions, and {output_directory} has no ranking of any. Specify the --out"
            " directory of a finished train, score or evaluate."
        )
    rows, notes = list[Row](), list[str]()
    matched_slices = drop_unmatched_slices(slices, stored, notes)
    with open_scratch_database() as database:
        selection = ImageSelection(database, stored)
        summary = read_table(output_directory, "summary", ["model_id", "rank"])
        ranked_models = [row for row in summary.to_pylist() if row["rank"]] if summary else []
        selection.exclude_earlier_models(_find_earlier_model_ids(output_directory, ranked_models))
        selection.restrict_to_listing(ranked)
        selection.select_common_images()
        selection.apply_splits(ranked)
        if matched_slices and (images := selection.build_ranked_images()) is not None:
            matcher = Matcher(images)
            evaluator = SliceEvaluator(matcher, matched_slices)
            for number, model in images.models.items():
                with matcher.match_model(number) as matches:
                    rows += evaluator.build_rows(model.model, matches)
            notes += evaluator.notes
    [verdict_row] = verdict.to_pylist()
    notes += describe_worse_slices(rows, verdict_row["best"])
    verdict_row["notes"] = [note for note in verdict_row["notes"] if not note.startswith(NOTE_PREFIX)] + notes
    write_ranking_tables(
        output_directory,
        {"slice_patterns": build_slice_table(slices), "slices": rows, "verdict": [verdict_row]},
    )
    return notes


def _find_earlier_model_ids(output_directory: Directory, kept_models: list[dict]) -> set[str]:
    """Return the ids of the models that a promotion replaced, except those of `kept_models`."""
    return {*load_promotions(output_directory).model_ids[1:]} - {model["model_id"] for model in kept_models}


def _select_ranked_images(
    selection: ImageSelection,
    output_directory: Directory,
    model_info: dict[str, Row],
    labelled_images: ImageNames | None,
) -> None:
    if labelled_images is not None:
        selection.restrict_to_listing(labelled_images)
    selection.select_common_images()
    runs = {}
    for rows in selection.models.values():
        run = Directory(model_info[rows.model].get("run", output_directory.url))
        card = _find_imported_card(run, rows.model_id)
        lists_own_images = card is not None and TRAINING_IMAGES_FILE in card.sha256
        if run.url != output_directory.url or lists_own_images:
            runs[rows.model_id] = run
        if card and not lists_own_images:
            selection.notes.append(
                f"The training images of the imported model {rows.model} are unknown. If they include ranked"
                " images, its metrics are optimistic: import it with --trained-on."
            )
    selection.mark_training_images(runs, output_directory)
    selection.exclude_cross_split_copies()


def _find_imported_card(run: Directory, model_id: str) -> ModelCard | None:
    with suppress(OSError, InputError):  # `mark_training_images` reports a run that cannot be read
        cards = (model.card for model in load_stored_models(run).values())
        return next((card for card in cards if card.model_id == model_id and card.is_imported), None)
    return None


def select_best_model(run: Directory, max_latency_ms: float | None = None) -> str:
    """Return the highest-ranked model within `max_latency_ms`, by default the limit of the ranking."""
    summary = read_table(run, "summary", ["model", "rank", "best", "latency_ms"])
    rows = [] if summary is None else summary.to_pylist()
    models = [row for row in rows if row["rank"] and row["model"] != CONSTANT]
    if not models:
        raise InputError(
            f"{run} has no ranking. Complete the run with `boxscore train`, or specify --models."
        )
    for row in models:
        if row["best"] if max_latency_ms is None else is_within_latency(row, max_latency_ms):
            return row["model"]
    fastest = min(models, key=lambda row: row["latency_ms"])
    raise InputError(
        f"No model in {run} is within the latency limit: the fastest, {fastest['model']}, takes"
        f" {fastest['latency_ms']:.1f} ms. Increase --max-latency-ms or specify --models."
    )


def _build_summary(rows: list[Row], stored: list[StoredPredictions], model_info: dict[str, Row]) -> pa.Table:
    """Return the labelled `rows`, followed by a row for each model that has unlabelled images."""
    unlabelled_rows = []
    for model in stored:
        counts = {"images": 0, "errors": 0}
        for flags in model.iter_row_flags():
            counts["images"] += int((~flags.is_labelled).sum())
            counts["errors"] += int((~flags.is_labelled & flags.failed).sum())
        if counts["images"]:
            unlabelled_rows.append(
                model_info[model.model] | counts | {"model": model.model, "split": "unlabelled"}
            )
    return pa.Table.from_pylist(rows + unlabelled_rows, SCHEMAS["summary"])


def _collect_model_info(
    output_directory: Directory, stored: list[StoredPredictions], execution_models: list[dict]
) -> dict[str, Row]:
    """Return, by model name, the id and the latest non-null run location and cost columns in `runs`."""
    runs = read_table(output_directory, "runs", ["started_at", "models"])
    previous_models = (
        [] if runs is None else runs.sort_by("started_at")["models"].combine_chunks().flatten().to_pylist()
    )
    info_by_id: dict[str, Row] = defaultdict(dict)
    for entry in previous_models + execution_models:
        info_by_id[entry["model_id"]] |= {
            name: entry[name] for name in ("run", *_COST_COLUMNS) if entry.get(name) is not None
        }
    return {rows.model: info_by_id[rows.model_id] | {"model_id": rows.model_id} for rows in stored}
