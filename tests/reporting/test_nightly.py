"""The report of a `score` output."""

from datetime import UTC, datetime

import pyarrow as pa
import pytest
from support.browser import open_report, read_rows
from support.finished_run import SCRIPT
from support.results import build_images_table, build_model_id, build_model_rows, make_box_record

from boxscore.artifacts.promotions import PROMOTIONS
from boxscore.artifacts.tables import write_table
from boxscore.evaluation.ranking import rank_models
from boxscore.reporting import write_report
from boxscore.settings.ranking import RankSettings
from boxscore.storage import Directory

pytestmark = pytest.mark.integration


def store_scores(output_directory, model, labels_by_image):
    """Store images named `CAMERA/DAY-N.jpg`, with a detection of each label. None is an unreadable image."""
    days = [int(name.split("/")[1].split("-")[0]) for name in labels_by_image]
    images = build_images_table(
        [None] * len(days),
        image=[*labels_by_image],
        split="unlabelled",
        status=["error" if labels is None else "ok" for labels in labels_by_image.values()],
        captured_at=[datetime(2020, 1, day, 23, tzinfo=UTC) if day else None for day in days],
    )
    detections = [
        [make_box_record(label, 0, 0, 9, 9, score=0.9) for label in labels or ()]
        + [make_box_record("below the threshold", 0, 0, 9, 9, score=0.1)]
        for labels in labels_by_image.values()
    ]
    rows = build_model_rows(images, detections, model)
    write_table(output_directory, f"predictions/{build_model_id(model)}", rows)
    rank_models(output_directory, RankSettings(slice=r"camera=(cam\d)"), [])
    return rows


def test_counts_by_class_day_and_slice_use_each_images_current_result(browser, tmp_path):
    output_directory = Directory(tmp_path)
    old_labels = {"cam1/1-a.jpg": ["cat", "cat", SCRIPT], "cam1/1-b.jpg": [], "cam2/2-a.jpg": ["fox"]}
    store_scores(output_directory, "old", old_labels)
    rows = store_scores(output_directory, "promoted", {"cam2/2-a.jpg": ["cat"], "x/0-a.jpg": None})
    promotion = {
        "promoted_at": datetime.now(UTC),
        "model": "promoted",
        "model_id": build_model_id("promoted"),
    }
    write_table(output_directory, "promotions", pa.Table.from_pylist([promotion], PROMOTIONS))
    write_report(output_directory)

    scoring_day = str(rows["scored_at"][0].as_py().date())
    with open_report(browser, output_directory, width=390) as page:
        assert page.locator(".drift dd:visible").all_inner_texts() == ["4", "4", "2", "1"]
        assert [[row[0], *row[2:5]] for row in read_rows(page, ".class-counts")] == [
            ["cat", "3", "2", "0.90"],
            [SCRIPT, "1", "1", "0.90"],
        ]
        assert [[*row[:6], row[-1]] for row in read_rows(page, ".groups")] == [
            [scoring_day, "1", "0", "–", "0", "1", "promoted"],
            ["2020-01-02", "1", "1", "1.00", "1", "0", "promoted"],
            ["2020-01-01", "2", "3", "1.50", "1", "0", "old"],
            ["cam1", "2", "3", "1.50", "1", "0", "old"],
            ["cam2", "1", "1", "1.00", "1", "0", "promoted"],
            ["no match", "1", "0", "–", "0", "1", "promoted"],
        ]
        assert page.locator(".drift .chart:visible").count() == 3
        assert page.inner_text("#model option:checked") == "promoted"
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        page.select_option("#class", label="cat")
        assert [row[2] for row in read_rows(page, ".groups")] == ["0", "1", "2", "2", "1", "0"]


def test_earlier_days_are_merged(browser, tmp_path):
    output_directory = Directory(tmp_path)
    store_scores(output_directory, "model", {f"cam1/{day}-a.jpg": ["cat"] for day in range(32)})
    write_report(output_directory)
    with open_report(browser, output_directory) as page:
        assert read_rows(page, ".groups")[-2][:2] == ["earlier", "2"]
