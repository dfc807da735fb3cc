import io
import shutil

import numpy as np
import pytest
from PIL import Image
from support.blocks import build_model_card
from support.browser import open_report
from support.finished_run import FORMULA, OBJECT_COLOUR, SCRIPT, SQL_INJECTION, write_dataset, write_run
from support.results import build_model_id

import boxscore
from boxscore.artifacts.checks import store_checks
from boxscore.artifacts.model_cards import Origin
from boxscore.artifacts.results import CheckResult
from boxscore.artifacts.tables import read_table, write_table
from boxscore.reporting import thumbnails, write_report
from boxscore.storage import Directory

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    write_dataset(directory / "data")
    output_directory = write_run(directory / "data", directory / "run")
    write_report(output_directory)
    return output_directory


def test_report_shows_the_verdict_and_escapes_names(browser, run):
    with open_report(browser, run) as page:
        assert page.inner_text(".verdict") == read_table(run, "verdict")["verdict"][0].as_py()
        text = page.inner_text("body")
        for name in (SCRIPT, SQL_INJECTION, FORMULA, "<b>blurred</b>", "Reproduce", "Training", "epoch 6"):
            assert name in text
        assert (page.locator("script").count(), page.locator("img").count()) == (1, 0)
        assert page.locator(".chart:visible").count() == 9


def test_filters_select_model_and_class(browser, run):
    def get_worst_iou():
        return float(page.locator("#worst .card:visible b").first.inner_text().removeprefix("IoU "))

    with open_report(browser, run) as page:
        text = "SELECT min(iou) AS iou FROM predictions WHERE split = 'val' GROUP BY model ORDER BY iou DESC"
        sharp, blurred = boxscore.query(run.url, text)["iou"].to_pylist()
        assert get_worst_iou() == pytest.approx(sharp, abs=0.005)
        page.select_option("#model", label="<b>blurred</b>")
        assert get_worst_iou() == pytest.approx(blurred, abs=0.005)
        assert page.locator(".mistakes:visible h2").all_inner_texts() == ["Error analysis of <b>blurred</b>"]
        before = page.locator(".card:visible").all_inner_texts()
        page.select_option("#class", label=FORMULA)
        after = page.locator(".card:visible").all_inner_texts()
        assert any(FORMULA not in card for card in before)
        assert after and all(FORMULA in card for card in after)


def test_boxes_align_with_objects_in_rotated_wide_and_tall_images(browser, run):
    orientations = {row["image"]: row["orientation"] for row in read_table(run, "manifest").to_pylist()}
    shapes = set()
    with open_report(browser, run) as page:
        boxes = page.evaluate(
            """() => [...document.querySelectorAll("figure:not([hidden]) > .picture")].map(picture => ({
                image: picture.getAttribute("aria-label"),
                view: parseInt(picture.firstElementChild.style.getPropertyValue("--ratio")),
                frame: picture.getBoundingClientRect().toJSON(),
                truth: picture.querySelector(".truth")?.getBoundingClientRect().toJSON(),
            })).filter(box => box.truth?.width)"""
        )
        hidden_lines = ".picture i { visibility: hidden }"
        screen = np.array(
            Image.open(io.BytesIO(page.screenshot(full_page=True, style=hidden_lines))).convert("RGB")
        )
    for box in boxes:
        left, top, right, bottom = (round(box["frame"][side]) for side in ("left", "top", "right", "bottom"))
        rows, columns = np.nonzero(
            np.abs(screen[top:bottom, left:right] - np.array(OBJECT_COLOUR)).sum(axis=2) < 120
        )
        painted = left + columns.min(), top + rows.min(), left + columns.max() + 1, top + rows.max() + 1
        assert painted == pytest.approx(
            [box["truth"][side] for side in ("left", "top", "right", "bottom")], abs=2.5
        )
        shapes.add((box["view"], orientations[box["image"]]))
    assert shapes == {(480, 1), (480, 6), (220, 1), (220, 6)}


def test_a_narrow_viewport_has_no_horizontal_overflow(browser, run):
    with open_report(browser, run, width=360) as page:
        assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_boxes_are_drawn_without_deleted_or_changed_images(browser, tmp_path):
    write_dataset(tmp_path / "data", count=12)
    output_directory = write_run(tmp_path / "data", tmp_path / "run")
    (tmp_path / "data/10.jpg").unlink()
    shutil.copy(tmp_path / "data/9.jpg", tmp_path / "data/11.jpg")
    write_report(output_directory)
    with open_report(browser, output_directory) as page:
        error_messages = page.locator("#unlabelled .card:visible .picture span").all_inner_texts()
        assert sorted(error_messages) == ["The image has changed", "The image is gone"]
    shutil.rmtree(tmp_path / "data")
    write_report(output_directory)
    with open_report(browser, output_directory) as page:
        assert page.locator("image").count() == 0 < page.locator("#worst .card:visible").count()


def test_an_inspected_dataset_gets_samples_and_problems(browser, run, tmp_path):
    output_directory = Directory(tmp_path)
    for name in ("manifest", "problems"):
        write_table(output_directory, name, read_table(run, name))
    write_report(output_directory)
    with open_report(browser, output_directory) as page:
        assert page.locator("h2").all_inner_texts() == ["Dataset", "Problems", "Samples"]
        assert page.locator("#samples .card:visible use").count() == 8
        page.select_option("#class", label=SQL_INJECTION)
        assert set(page.locator("#samples .card:visible .key").all_inner_texts()) == {SQL_INJECTION}


def test_the_report_opens_with_failed_checks_and_restrictive_licences(browser, run, tmp_path):
    output_directory = Directory(shutil.copytree(run.url, tmp_path / "run"))
    store_checks(output_directory, "1", [CheckResult("earlier", "failed", 1, "Resolved.", "")])
    statuses = {"few boxes": "warning", "fine": "passed", SCRIPT: "failed"}
    store_checks(
        output_directory, "2", [CheckResult(name, status, 1, SCRIPT, "") for name, status in statuses.items()]
    )
    for name, model, licence in [("a", "sharp", "cc-by-nc-4.0"), ("b", "<b>blurred</b>", "apache-2.0")]:
        card = build_model_card(
            name, model_id=build_model_id(model), origin=Origin(source="hub", licence=licence)
        )
        output_directory.write(f"models/{name}/model.json", card.model_dump_json().encode())
    write_report(output_directory)
    with open_report(browser, output_directory) as page:
        assert page.locator(".alert b").all_inner_texts() == [
            f"Check failed: {SCRIPT}",
            "Warning from check: few boxes",
            "Restrictive licence: sharp",
        ]
        assert page.locator(".alert, .verdict").first.locator("p").inner_text() == SCRIPT
        assert "cc-by-nc-4.0, forbids commercial use" in page.inner_text(".licence")


def test_cards_are_dropped_to_keep_the_page_within_its_budget(run, tmp_path, monkeypatch):
    output_directory = Directory(shutil.copytree(run.url, tmp_path / "run"))
    sizes = []
    for budget in (0, 60_000):
        monkeypatch.setattr(thumbnails, "_MAX_TOTAL_BYTES", budget)
        write_report(output_directory)
        sizes.append(len(output_directory.read("report.html")))
    assert 30_000 < sizes[1] - sizes[0] <= 60_000
    assert sizes[1] < len(run.read("report.html"))
