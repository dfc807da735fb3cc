"""Select the images and boxes of the report's galleries."""

from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

import numpy as np

from boxscore.artifacts.schemas import Row
from boxscore.artifacts.views import BOXES_ABOVE_THRESHOLD
from boxscore.evaluation.display import has_one_object_per_image
from boxscore.reporting.results import Results

VISIBLE_CARDS = 8
"""The number of cards that a gallery displays. It contains more, for the class filter."""
_CLASS_FILTER_CARDS = 24
_MAX_BOXES = 1000
_PREVIEW_IMAGES, _PREVIEW_EPOCHS = 3, 6

_RANKED = """(SELECT model, image, iou, true_label AS class FROM ranked_rows
              WHERE NOT failed AND model IN (FROM detailed))"""
_DISPUTED = f"""(FROM {_RANKED} JOIN (
                     SELECT image, max(iou) - min(iou) AS gap FROM {_RANKED} GROUP BY image HAVING gap > 0
                 ) USING (image) WHERE (SELECT count(*) FROM detailed) > 1)"""
_SUSPECTS = """(SELECT model, image, suspicion, coalesce(true_label, label) AS class, reason AS note
                FROM suspects, detailed)"""
_UNLABELLED = """(SELECT model, image, label AS class FROM recent_rows
                  WHERE status = 'ok' AND model IN (FROM detailed))"""
_SAMPLES = """(SELECT NULL::text AS model, image, objects[1].label AS class FROM manifest
               WHERE content_hash IS NOT NULL)"""
_MODEL_GALLERIES = {
    "worst": ("Worst", "The ranked images with the lowest IoU.", _RANKED, "iou"),
    "disputed": ("Disagreements", "The largest IoU differences between models.", _DISPUTED, "-gap"),
    "suspects": ("Suspect labels", "Detections contradict the ground truth.", _SUSPECTS, "-suspicion"),
    "random": ("Random", "A random sample of the ranked images.", _RANKED, "hash(image)"),
    "best": ("Best", "The ranked images with the highest IoU.", _RANKED, "-iou"),
    "unlabelled": (
        "Unlabelled",
        "Random images without labels, from the latest runs.",
        _UNLABELLED,
        "hash(image)",
    ),
}
"""Each gallery's title, description, SQL source and ascending sort key."""
_COUNTED = """(
    SELECT model, image, true_label AS class,
           len([1 FOR box IN detections IF box.outcome = 'true_positive']) AS matches,
           len([1 FOR box IN detections IF box.outcome IS NOT NULL])
           + len([1 FOR box IN objects IF NOT box.ignore]) - 2 * matches AS errors
    FROM predictions WHERE split <> 'unlabelled' AND status = 'ok' AND model IN (FROM detailed)
)"""
_CROWDED = f"""(FROM {_COUNTED} SEMI JOIN (FROM ranked WHERE split = getvariable('split') AND NOT failed)
                USING (image))"""
_CROWDED_GALLERIES = {
    "worst": ("Worst", "The ranked images with the most false positives and misses.", _CROWDED, "-errors"),
    "best": (
        "Best",
        "The ranked images with the most matches and fewest errors.",
        _CROWDED,
        "3 * errors - matches",
    ),
}
"""Replacements for data on which an image's IoU says little about most of its objects."""


@dataclass(frozen=True)
class Card:
    """An image with boxes on it."""

    row: Row
    """A row of `predictions` or `manifest`."""
    detections: list[Row]
    rank: int
    """The priority in its gallery, from 1. The highest ranks are dropped first to limit the page size."""
    note: str | None = None

    @property
    def objects(self) -> list[Row]:
        return (self.row["objects"] or [])[:_MAX_BOXES]

    @property
    def classes(self) -> list[str]:
        """The class names by which the filter selects this card."""
        labels = (box["label"] for box in self.objects + self.detections)
        return [*dict.fromkeys(labels)][:_CLASS_FILTER_CARDS]

    @property
    def error_counts(self) -> tuple[int, int] | None:
        """The numbers of false positives and missed objects, or None if the outcomes are not all known."""
        outcomes = [box["outcome"] for box in self.detections if box.get("outcome")]
        is_truncated = max(len(self.objects), len(self.detections)) == _MAX_BOXES
        if self.row["objects"] is None or is_truncated or (self.detections and not outcomes):
            return None
        match_count = outcomes.count("true_positive")
        return len(outcomes) - match_count, sum(not box["ignore"] for box in self.objects) - match_count


@dataclass
class Gallery:
    name: str
    title: str
    description: str
    cards: list[Card]


def build_galleries(results: Results) -> list[Gallery]:
    """Return the galleries that have at least one card."""
    if not results.models:
        selections = _select_images(results, _SAMPLES, "class IS NULL, hash(image)")
        samples = _fetch_manifest_rows(results, [selection["image"] for selection in selections])
        cards = [Card(samples[selection["image"]], [], selection["rank"]) for selection in selections]
        return [Gallery("samples", "Samples", "Random images with their labels.", cards)] if cards else []

    definitions = _MODEL_GALLERIES | (_CROWDED_GALLERIES if _can_rank_by_errors(results) else {})
    selections_by_gallery = {
        name: _select_images(results, source, order) for name, (_, _, source, order) in definitions.items()
    }
    rows = _fetch_prediction_rows(
        results,
        [selection["image"] for selections in selections_by_gallery.values() for selection in selections],
    )
    galleries = []
    for name, (title, description, _, _) in definitions.items():
        cards = [
            Card(row, row["detections"], selection["rank"], _describe_selection(selection, results, rows))
            for selection in selections_by_gallery[name]
            if (row := rows.get((selection["model"], selection["image"])))
        ]
        if cards:
            galleries.append(Gallery(name, title, description, cards))
    return galleries


def build_epoch_previews(results: Results) -> list[Gallery]:
    """Return, per model and preview image of `val`, the detections at evenly spaced epochs."""
    epochs = results.fetch_rows(
        """FROM (SELECT model, epoch, unnest(previews[:$images], recursive := true) FROM history)
           WHERE model IN (FROM detailed) ORDER BY model, image, epoch""",
        images=_PREVIEW_IMAGES,
    )
    rows = _fetch_manifest_rows(results, [epoch["image"] for epoch in epochs])
    galleries = []
    for (model, image), group in groupby(epochs, itemgetter("model", "image")):
        if len(frames := [*group]) > 1 and image in rows:
            frame_indices = (
                np.linspace(0, len(frames) - 1, min(len(frames), _PREVIEW_EPOCHS)).round().astype(int)
            )
            cards = [
                Card(rows[image], frame["detections"][:_MAX_BOXES], rank=0, note=f"epoch {frame['epoch']}")
                for frame in (frames[index] for index in frame_indices)
            ]
            galleries.append(Gallery(model, model, image, cards))
    return galleries


def _can_rank_by_errors(results: Results) -> bool:
    """Return whether the ranked images are crowded and have outcomes, which rows up to 0.3.0 lack."""
    ranked = [row for row in results.summary if row["split"] == results.split]
    if not ranked or has_one_object_per_image(ranked[0]):
        return False
    return bool(results.fetch_rows(f"SELECT true AS is_found FROM {_COUNTED} WHERE matches > 0 LIMIT 1"))


def _select_images(results: Results, source: str, order: str) -> list[Row]:
    """Select each model's first images in `order`, followed by the first images of each class."""
    # A top-n aggregate needs no sort of what may be millions of rows.
    return results.fetch_rows(
        f"""WITH candidates AS (
                SELECT unnest(min_by(source, ({order}, image), {VISIBLE_CARDS}), recursive := true)
                FROM {source} AS source GROUP BY model, class
            )
            SELECT *, row_number() OVER (
                       PARTITION BY model ORDER BY overall > {VISIBLE_CARDS}, in_class, overall) AS rank
            FROM (SELECT *, row_number() OVER (PARTITION BY model ORDER BY {order}, image) AS overall,
                         row_number() OVER (PARTITION BY model, class ORDER BY {order}, image) AS in_class
                  FROM candidates)
            QUALIFY rank <= {VISIBLE_CARDS + _CLASS_FILTER_CARDS} ORDER BY overall, model"""
    )


def _describe_selection(selection: Row, results: Results, rows: dict[tuple[str, str], Row]) -> str | None:
    """Return a card's note, which for a disputed image has each model's IoU."""
    if "gap" not in selection:
        return selection.get("note")
    ious = {
        model: row["iou"]
        for model in sorted(results.detailed_models)
        if (row := rows.get((model, selection["image"])))
    }
    return ", ".join(f"{model} {ious[model]:.2f}" for model in sorted(ious, key=lambda model: -ious[model]))


def _fetch_prediction_rows(results: Results, images: list[str]) -> dict[tuple[str, str], Row]:
    rows = results.fetch_rows(
        f"""SELECT model, image, content_hash, width, height, objects[:$limit] AS objects, iou, count,
                  {BOXES_ABOVE_THRESHOLD}[:$limit] AS detections
           FROM (FROM predictions WHERE split <> 'unlabelled' UNION ALL FROM recent_rows)
           WHERE image IN (SELECT unnest($images::text[])) AND status = 'ok'""",
        images=images,
        limit=_MAX_BOXES,
    )
    return {(row["model"], row["image"]): row for row in rows}


def _fetch_manifest_rows(results: Results, images: list[str]) -> dict[str, Row]:
    if not images:  # avoids a scan
        return {}
    rows = results.fetch_rows("FROM manifest WHERE image IN (SELECT unnest($images::text[]))", images=images)
    return {row["image"]: row for row in rows}
