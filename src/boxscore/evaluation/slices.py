"""Compute metrics by slice, and find the slices in which a model is significantly worse."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from boxscore.artifacts.schemas import Row
from boxscore.artifacts.slices import build_slice_expressions
from boxscore.core.progress import truncate_text
from boxscore.evaluation.bootstrap import Bootstrap
from boxscore.evaluation.match_results import ImageMetrics, MatchResults
from boxscore.evaluation.matcher import Matcher, ModelMatches
from boxscore.evaluation.metrics import METRICS
from boxscore.evaluation.scratch import Partition
from boxscore.evaluation.selection import SPLITS
from boxscore.evaluation.slice_statistics import RatioTest, adjust_p_values, estimate_ratio
from boxscore.evaluation.stored import StoredPredictions
from boxscore.evaluation.verdict import format_image_count

MAX_SLICE_VALUES = 200
NOTE_PREFIX = "Slice "
"""The start of every note about slices."""
_SIGNIFICANCE_LEVEL = 0.05
_MAX_NAMED_SLICES = 5


class _Slice(NamedTuple):
    name: str
    values: list[str | None]
    partition: Partition
    """An image's group is `split index * len(values) + value index`."""


class SliceEvaluator:
    """Evaluates models on each value of `slices`, in every split except `train`, unless that is ranked."""

    def __init__(self, matcher: Matcher, slices: Mapping[str, str]) -> None:
        self._split, self._slices, self.notes = matcher.images.split, list[_Slice](), list[str]()
        is_included = (self._split >= 0) & (
            (self._split != SPLITS.index("train")) | (matcher.split == "train")
        )
        for name, expression in build_slice_expressions(slices if matcher.split else {}).items():
            [column] = (
                matcher.images.database.sql(f"SELECT {expression} FROM ranked").to_arrow_table().columns
            )
            values = column.filter(is_included).unique().sort()
            if (value_count := len(values) - values.null_count) > MAX_SLICE_VALUES:
                self.notes.append(
                    f"{NOTE_PREFIX}{name} has no metrics: {slices[name]} gives {value_count:,} values,"
                    f" such as {values[0]} and {values[1]}, and the limit is {MAX_SLICE_VALUES}. Capture a"
                    " shorter part of the path."
                )
            elif value_count:
                group = (
                    self._split.astype(np.int32) * len(values)
                    + pc.index_in(column, values).fill_null(0).to_numpy()
                )
                self._slices.append(
                    _Slice(name, values.to_pylist(), Partition(np.where(is_included, group, -1)))
                )
            else:
                self.notes.append(
                    f"{NOTE_PREFIX}{name} has no metrics: {slices[name]} matches no ranked image."
                )

    def build_rows(self, model: str, matches: ModelMatches) -> list[Row]:
        """Return the rows of `slices` for `model`. Its tests are corrected as one family."""
        rows = [{"model": model} | row for item in self._slices for row in self._iter_rows(item, matches)]
        tested = [row for row in rows if "p_value" in row]
        for row, p_value in zip(
            tested, adjust_p_values(np.array([row["p_value"] for row in tested])), strict=True
        ):
            row |= {
                "p_value": p_value,
                "worse": bool(p_value <= _SIGNIFICANCE_LEVEL and row["f1"] < row["rest_f1"]),
            }
        return rows

    def _iter_rows(self, item: _Slice, matches: ModelMatches) -> Iterator[Row]:
        numerators, denominators = _get_ratio_counts(matches.images)["f1"]
        tests: dict[int, RatioTest] = {}
        for group, results in matches.iter_results(item.partition):
            split, value_index = divmod(group, len(item.values))
            row: Row = {
                "split": SPLITS[split],
                "slice": item.name,
                "value": item.values[value_index],
                "worse": False,
            }
            row |= _summarize_results(results)
            in_split, in_slice = self._split == split, item.partition.group == group
            if row["f1"] is not None and (rest_total := denominators[in_split & ~in_slice].sum()):
                if split not in tests:
                    tests[split] = RatioTest(numerators[in_split], denominators[in_split])
                row["rest_f1"] = numerators[in_split & ~in_slice].sum() / rest_total
                row["p_value"] = tests[split].compute_p_value(in_slice[in_split])
            yield row


def _get_ratio_counts(images: ImageMetrics) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return each image's share of the numerator and the denominator of precision, recall and F1."""
    return {
        "precision": (images.true_positive_count, images.detection_count),
        "recall": (images.true_positive_count, images.object_count),
        "f1": (2 * images.true_positive_count, images.detection_count + images.object_count),
    }


def _summarize_results(results: MatchResults) -> Row:
    images, bootstrap = results.images, Bootstrap(len(results.images))
    row: Row = {"images": len(images), "objects": int(images.object_count.sum())}
    for name, counts in _get_ratio_counts(images).items():
        row |= zip((name, f"{name}_low", f"{name}_high"), estimate_ratio(*counts), strict=True)
    for name, metric in METRICS.items():
        interval = metric.compute(results, bootstrap).compute_interval(bootstrap)
        row |= zip(metric.get_column_names(name), interval, strict=False)
    return row | {"map50": results.curves.compute_coco_metrics()["map50"]}


def describe_worse_slices(rows: list[Row], model: str | None) -> list[str]:
    """Return a note for each of the first slices in which `model` is significantly worse, lowest F1 first."""
    worse = sorted((row for row in rows if row["worse"] and row["model"] == model), key=lambda row: row["f1"])
    return [
        f"{NOTE_PREFIX}{row['slice']}={truncate_text(row['value'] or '(no match)', 60)} is significantly"
        f" worse than the rest: the F1 of {model} is {row['f1']:.3f} on its"
        f" {format_image_count(row['images'], row['split'])}, and {row['rest_f1']:.3f} on the others."
        for row in worse[:_MAX_NAMED_SLICES]
    ]


def drop_unmatched_slices(
    slices: Mapping[str, str], models: list[StoredPredictions], notes: list[str]
) -> dict[str, str]:
    """Return those of `slices` that match some stored image, and append a note for each other one."""
    unmatched, example = dict(slices), None
    for rows in (rows for model in models if slices for rows in model.iter_columns(["image"]) if rows):
        example = rows["image"][0]
        unmatched = {
            name: pattern
            for name, pattern in unmatched.items()
            if not pc.any(pc.match_substring_regex(rows["image"], pattern)).as_py()
        }
        if not unmatched:
            break
    notes += [
        f"{NOTE_PREFIX}{name} has no values: {pattern} matches no image path, such as {example}. Correct it,"
        f" or remove it with --slice {name}=."
        for name, pattern in unmatched.items()
        if example
    ]
    return {name: pattern for name, pattern in slices.items() if name not in unmatched}
