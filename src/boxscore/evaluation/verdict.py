"""Describe the ranking in sentences: the best model, its margin and whether that is significant."""

from boxscore.artifacts.schemas import Row
from boxscore.evaluation.constant import CONSTANT
from boxscore.evaluation.display import has_one_object_per_image
from boxscore.evaluation.metrics import METRICS
from boxscore.settings.ranking import RankSettings

MIN_IMAGE_COUNT = 30
_BASELINE_DESCRIPTION = f"the {CONSTANT} baseline (a fixed box and class)"


def describe_verdict(summary: list[Row], comparisons: list[Row], split: str, settings: RankSettings) -> str:
    """Return the verdict for `summary`, whose rows are in the order of the ranking on `split`."""
    image_counts = {
        row["split"]: row["images"] - row["empty_images"] for row in summary if row.get("objects")
    }
    # The leader was selected on `split`, so its margin there is optimistic.
    reported_split = (
        "test" if image_counts.get("test", 0) >= min(MIN_IMAGE_COUNT, image_counts[split] / 2) else split
    )
    ranked = [row for row in summary if row["split"] == reported_split]
    leader, *others = (row for row in ranked if row["model"] != CONSTANT)
    margins = {
        row["model"]: row
        for row in comparisons
        if (row["split"], row["metric"]) == (reported_split, settings.rank_by)
    }
    baseline_margin = margins[CONSTANT]
    exceeds_baseline = baseline_margin["significant"] and baseline_margin["margin"] > 0

    sentences = []
    if image_counts[split] < MIN_IMAGE_COUNT:
        sentences.append(
            f"Objects occur in only {format_image_count(image_counts[split], split)},"
            " too few for a reliable ranking."
        )
    if split == "train":
        sentences.append("Only training images are labelled, so these metrics are optimistic for new images.")
    if split == "test" and others:
        sentences.append("Without val images, the models are ranked on test, so the margin is optimistic.")
    if not exceeds_baseline:
        sentences.append(
            f"No model is significantly better than {_BASELINE_DESCRIPTION}:"
            f" on {format_image_count(leader['images'], reported_split)},"
            f" the margin of {leader['model']} over it is {_format_margin(baseline_margin)}."
        )
    if others:
        sentences.append(_describe_comparison(leader, others[0], margins[others[0]["model"]], split))
    elif exceeds_baseline:
        sentences.append(
            _describe_comparison(leader, {"model": _BASELINE_DESCRIPTION}, baseline_margin, split)
        )
    if not has_one_object_per_image(leader) and leader["precision"] is not None:
        sentences.append(
            f"On the same images, {leader['model']} has a precision of {leader['precision']:.0%} and a"
            f" recall of {leader['recall']:.0%}."
        )
    if settings.max_latency_ms and not leader["best"]:
        limit = f"{settings.max_latency_ms:g} ms"
        best = next((row["model"] for row in others if row["best"]), None)
        sentences.append(f"Within {limit}, the best is {best}." if best else f"No model runs within {limit}.")
    return " ".join(sentences)


def is_within_latency(model: Row, max_latency_ms: float | None) -> bool:
    """Return whether `model` meets `max_latency_ms`. An unknown latency meets every limit."""
    return max_latency_ms is None or (model.get("latency_ms") or 0) <= max_latency_ms


def _describe_comparison(leader: Row, runner_up: Row, margin: Row, split: str) -> str:
    first, second, images = (
        leader["model"],
        runner_up["model"],
        format_image_count(leader["images"], margin["split"]),
    )
    speed = _describe_relative_speed(leader.get("latency_ms"), runner_up.get("latency_ms"))
    if not margin["significant"]:
        ending = f", and {first} is {speed}." if speed else "."
        text = _format_margin(margin)
        return f"On {images}, {first} and {second} do not differ significantly: the margin is {text}{ending}"
    ending = f" and is {speed}." if speed else "."
    if margin["margin"] > 0:
        return f"On {images}, {first} leads {second} by {_format_margin(margin)}{ending}"
    deficit = _format_margin(margin, sign=-1)
    return f"{first} ranks first on {split}, but on {images} it trails {second} by {deficit}{ending}"


def format_image_count(count: int, split: str) -> str:
    return f"{count:,} {'labelled' if split == 'all' else split} image{'' if count == 1 else 's'}"


def _format_margin(row: Row, sign: int = 1) -> str:
    text = f"{sign * row['margin']:.3f} {METRICS[row['metric']].title}"
    if row["margin_low"] is None:
        return text
    low, high = sorted([sign * row["margin_low"], sign * row["margin_high"]])
    return f"{text} ({low:.3f} to {high:.3f})"


def _describe_relative_speed(latency_ms: float | None, other_ms: float | None) -> str | None:
    if not latency_ms or not other_ms:
        return None
    ratio = max(latency_ms / other_ms, other_ms / latency_ms)
    if ratio < 1.15:
        return "about as fast"
    return f"{round(ratio, 1 if ratio < 3 else 0):g}x {'slower' if latency_ms > other_ms else 'faster'}"
