"""Collect the report's sections and render the page."""

import shlex
from collections import Counter
from functools import cache
from typing import Any

import jinja2
import yaml

from boxscore.artifacts import sql
from boxscore.artifacts.checks import load_last_checks
from boxscore.artifacts.execution import REPORT_FILE, has_report_signature, read_settings
from boxscore.artifacts.licences import describe_restriction
from boxscore.artifacts.ownership import require_replaceable
from boxscore.artifacts.schemas import Row
from boxscore.artifacts.slices import load_slices
from boxscore.core.progress import truncate_text
from boxscore.reporting.comparison import build_comparison_section, build_training_charts
from boxscore.reporting.counts import count_detections
from boxscore.reporting.dataset import build_dataset_section
from boxscore.reporting.drift import build_drift_section
from boxscore.reporting.error_analysis import build_error_analyses, build_slice_tables
from boxscore.reporting.galleries import VISIBLE_CARDS, Gallery, build_epoch_previews, build_galleries
from boxscore.reporting.results import Results
from boxscore.reporting.thumbnails import get_thumbnail_key, load_thumbnails
from boxscore.storage import Directory

_MAX_CLASS_VIEWS = 320
"""The limit on the page's per-class views, in units of one model's metrics, which take about 8 kB."""
_DRIFT_VIEW_COST = 4


def write_report(output_directory: Directory, *, is_locked: bool = False) -> None:
    """Write `report.html` for the run, scores or inspected dataset in `output_directory`.

    If the caller holds its lease (`is_locked`), store the counts of large tables for later reports.
    """
    require_replaceable(output_directory, [REPORT_FILE], has_report_signature)
    with sql.connect_database(output_directory, is_locked=is_locked, with_filenames=True) as database:
        # Each thread holds a batch of rows. A memory limit would fail on the large rows of crowded images.
        database.execute("SET threads = 2")
        results = Results(output_directory, database)
        has_counts = count_detections(results, load_slices(output_directory), update_cache=is_locked)
        data, galleries, epoch_previews = (
            results.get_data_location(),
            build_galleries(results),
            build_epoch_previews(results),
        )
        thumbnails = load_thumbnails(galleries + epoch_previews, data, results.get_value_range())
        all_labels = _list_classes(results, galleries, has_counts=has_counts)
        view_cost = len(results.models) * bool(results.split) + _DRIFT_VIEW_COST * has_counts
        labels = sorted(all_labels[: _MAX_CLASS_VIEWS // max(view_cost, 1)])
        page = _load_template().render(
            results=results,
            data=data or output_directory.url,
            models=results.detailed_models,
            checks=[check for check in load_last_checks(output_directory) if check.status != "passed"],
            licences=_list_restrictive_licences(results),
            classes={label: index for index, label in enumerate(labels)},
            class_count=len(all_labels),
            comparison=build_comparison_section(results, labels),
            analyses=build_error_analyses(results, labels),
            slices=build_slice_tables(results),
            training=build_training_charts(results),
            epoch_previews=epoch_previews,
            galleries=galleries,
            thumbnails={key: (index, thumbnail) for index, (key, thumbnail) in enumerate(thumbnails.items())},
            drift=build_drift_section(results, labels) if has_counts else None,
            dataset=build_dataset_section(results),
            reproduction=_build_reproduction_section(output_directory),
        )
    output_directory.write(REPORT_FILE, page.encode())


def _list_classes(results: Results, galleries: list[Gallery], *, has_counts: bool) -> list[str]:
    """Return the classes that the page has data on, most frequent first."""
    counts = Counter(label for gallery in galleries for card in gallery.cards for label in card.classes)
    queries = ["SELECT label, max(objects) AS count FROM classes GROUP BY label"]
    if has_counts:
        queries.append(
            "SELECT label, sum(count)::bigint AS count FROM cells WHERE bin IS NOT NULL GROUP BY label"
        )
    for query in queries:
        counts.update({row["label"]: row["count"] for row in results.fetch_rows(query)})
    return sorted(counts, key=lambda label: (-counts[label], label))


def _list_restrictive_licences(results: Results) -> list[Row]:
    return [
        {"model": model, "origin": card.origin, "restriction": restriction}
        for model, card in results.cards.items()
        if (restriction := describe_restriction(card.origin.licence))
    ]


def _build_reproduction_section(output_directory: Directory) -> Row | None:
    """Return the command, pipeline file and library versions that reproduce the latest execution."""
    if not (stored := read_settings(output_directory)):
        return None
    settings = {name: value for name, value in stored.settings.items() if value not in (None, [], {})}
    settings |= {"data": stored.data, "out": output_directory.url}
    for name in ("overwrite", "data_moved"):
        settings.pop(name, None)
    return {
        "command": stored.command,
        "pipeline": yaml.safe_dump(settings, sort_keys=False, allow_unicode=True),
        "versions": stored.versions,
    }


@cache
def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": _format_number,
        "short": _truncate_name,
        "inset": _format_inset,
        "quote": shlex.quote,
    }
    environment.globals |= {"get_thumbnail_key": get_thumbnail_key, "VISIBLE_CARDS": VISIBLE_CARDS}
    return environment.get_template("report.html")


def _format_number(value: Any, format_spec: str = ".3f") -> str:
    return "–" if value is None else format(value, format_spec)


def _truncate_name(text: str | None, max_length: int = 60) -> str:
    """Truncate `text` in the middle to `max_length` characters."""
    return truncate_text(text or "", max_length)


def _format_inset(box: Row, image: Row) -> str:
    """Format `box` as a CSS `inset`, in percent of the size of `image`."""
    width, height = image["width"], image["height"]
    fractions = (box["ymin"] / height, 1 - box["xmax"] / width, 1 - box["ymax"] / height, box["xmin"] / width)
    return " ".join(f"{max(fraction, 0):.2%}" for fraction in fractions)
