"""The report's sections on one model: its errors, and its metrics by slice."""

from collections import Counter

from boxscore.artifacts.schemas import Row
from boxscore.reporting.results import Results, group_rows

_MAX_CLASSES = 40
_MAX_CONFUSION_CLASSES = 12
_MAX_SLICE_VALUES = 30
_OTHER_CLASSES = ()
"""The confusion matrix's key for the classes that have no row of their own. No class name equals it."""


def build_error_analyses(results: Results, labels: list[str]) -> dict[str, list[Row]]:
    """Return, by model, the analysis of all classes, whose `label` is None, and that of each of `labels`."""
    if not results.split:
        return {}
    classes, sizes, class_sizes, cells = (
        group_rows(results.fetch_ranked_rows(table, order), "model")
        for table, order in {
            "classes": "ORDER BY map NULLS LAST, label",
            "sizes": "",
            "class_sizes": "",
            "confusion": "",
        }.items()
    )
    thresholds, analyses = _fetch_thresholds(results), {}
    for summary in group_rows(results.summary, "split")[results.split]:
        if (model := summary["model"]) not in results.detailed_models:
            continue
        common_threshold, class_thresholds = thresholds[model]
        class_rows = {
            row["label"]: row | {"threshold": class_thresholds.get(row["label"], common_threshold)}
            for row in classes[model]
        }
        sizes_by_label = group_rows(class_sizes.get(model, []), "label") | {None: sizes[model]}
        rows = {None: summary} | {label: class_rows[label] for label in labels if label in class_rows}
        analyses[model] = [
            {
                "label": label,
                "metrics": row,
                "thresholds": sorted({item["threshold"] for item in selected_classes}),
                "classes": selected_classes[:_MAX_CLASSES],
                "class_count": len(selected_classes),
                "sizes": [size for size in sizes_by_label.get(label, []) if size["objects"]],
                "outcomes": _count_outcomes(row, cells[model], label),
                "confusion": _build_confusion_matrix(cells[model], label),
            }
            for label, row in rows.items()
            for selected_classes in [[*class_rows.values()] if label is None else [row]]
        ]
    return analyses


def build_slice_tables(results: Results) -> dict[str, list[Row]]:
    """Return, by model, a table for each slice and split, with the values of the lowest F1."""
    rows = results.fetch_rows(
        """FROM slices WHERE model IN (FROM detailed)
           ORDER BY slice, split <> getvariable('split'), split, worse DESC, f1 NULLS LAST, value"""
    )
    return {
        model: [
            {"slice": name, "split": split, "rows": values[:_MAX_SLICE_VALUES], "value_count": len(values)}
            for name, slice_rows in group_rows(model_rows, "slice").items()
            for split, values in group_rows(slice_rows, "split").items()
        ]
        for model, model_rows in group_rows(rows, "model").items()
    }


def _fetch_thresholds(results: Results) -> dict[str, tuple[float, dict[str, float]]]:
    """Return each model's common threshold and its thresholds by class."""
    rows = results.fetch_rows(
        """SELECT model, unnest(arg_max({'common': threshold, 'by_class': class_thresholds}, scored_at))
           FROM predictions WHERE split <> 'unlabelled' GROUP BY model"""
    )
    return {row["model"]: (row["common"], dict(row["by_class"] or ())) for row in rows}


def _count_outcomes(row: Row, cells: list[Row], label: str | None) -> Row:
    """Divide the detections and the objects of `label` by outcome, so that they sum to `cells`.

    `row` is of `summary` or `classes`. Up to 0.3.0, a class has no error types, and `wrong_class` includes
    some duplicates, so only the counts that `cells` cannot give are read from `row`.
    """
    counts = Counter[str]()
    for cell in cells:
        predicted, actual = cell["label"], cell["true_label"]
        if predicted is not None and label in (None, predicted):
            kind = "matched" if predicted == actual else "unmatched" if actual is None else "wrong_class"
            counts[kind] += cell["count"]
        if actual is not None and actual != predicted and label in (None, actual):
            counts["missed" if predicted is None else "misclassified"] += cell["count"]
    detections = {"true_positive": counts["matched"], "wrong_class": counts["wrong_class"]}
    objects = {"found": counts["matched"], "misclassified": counts["misclassified"]}
    if row["not_found"] is None:
        detections["unmatched"], objects["missed"] = counts["unmatched"], counts["missed"]
    else:
        duplicate_count = counts["unmatched"] - row["poor_box"] - row["background"]
        detections |= {
            "poor_box": row["poor_box"],
            "duplicate": duplicate_count,
            "background": row["background"],
        }
        objects |= {"nearly_found": counts["missed"] - row["not_found"], "not_found": row["not_found"]}
    return {"detections": detections, "objects": objects}


def _build_confusion_matrix(cells: list[Row], label: str | None) -> Row:
    """Return the cells that involve `label`, with the classes that have the fewest errors merged."""
    cells = [cell for cell in cells if label in (None, cell["label"], cell["true_label"])]
    error_counts = Counter[str]()
    for cell in cells:
        for name in sorted({cell["true_label"], cell["label"]} - {None}):
            error_counts[name] += cell["count"] * (cell["true_label"] != cell["label"])
    names = sorted(name for name, _ in error_counts.most_common(_MAX_CONFUSION_CLASSES))
    keys = [*names, *([_OTHER_CLASSES] if len(error_counts) > len(names) else []), None]
    matches, errors = Counter[tuple](), Counter[tuple]()
    for cell in cells:
        position = tuple(
            name if name in keys else _OTHER_CLASSES for name in (cell["true_label"], cell["label"])
        )
        (matches if cell["true_label"] == cell["label"] else errors)[position] += cell["count"]
    return {"keys": keys, "matches": matches, "errors": errors, "max_errors": max(errors.values(), default=1)}
