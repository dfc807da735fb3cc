"""The report on data with many objects per image."""

import base64
import io
import re

import pytest
from PIL import Image
from support.browser import open_report, read_rows
from support.finished_run import write_noisy_run
from support.results import build_images_table, make_box_record, store_rows

import boxscore
from boxscore.artifacts.tables import read_table
from boxscore.evaluation.ranking import rank_models
from boxscore.reporting import write_report
from boxscore.settings.ranking import RankSettings
from boxscore.storage import Directory

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def aquarium(real_data, tmp_path_factory):
    location = tmp_path_factory.mktemp("aquarium") / "run"
    run = write_noisy_run(real_data / "aquarium", location, "IMG_8", slice=r"series=(IMG_\d)")
    write_report(run)
    return run


def read_counts(page, selector):
    return {row[0].split("\n")[0]: int(row[-1].replace(",", "")) for row in read_rows(page, selector)}


def assert_counts_match_matrix(page, label=None):
    """Compare the outcome tables with the confusion matrix, for the class `label` or for all."""
    detections, objects = read_counts(page, ".outcomes.detections"), read_counts(page, ".outcomes.objects")
    rows = read_rows(page, ".matrix")
    matches, confusions, missed, unmatched = 0, {}, 0, 0
    for row_index, (true_name, *cells) in enumerate(rows):
        for column_index, cell in enumerate(cells):
            count, *errors = (int(text.replace(",", "")) for text in re.findall(r"[\d,]+", cell or "0"))
            if row_index == len(rows) - 1:
                unmatched += count
            elif column_index == len(rows) - 1:
                missed += count
            else:
                matches += count * (row_index == column_index)
                confusions[true_name, rows[column_index][0]] = sum(errors) + count * (
                    row_index != column_index
                )
    assert detections["True positive"] == objects["Found"] == matches
    for counts, axis in ((detections, 1), (objects, 0)):
        assert counts["Wrong class"] == sum(
            n for names, n in confusions.items() if label in (None, names[axis])
        )
    assert detections["Poor box"] + detections["Duplicate"] + detections["Background"] == unmatched
    assert objects["Nearly found"] + objects["Not found"] == missed
    assert page.locator(".mistakes dd:visible").all_inner_texts()[:2] == [
        f"{matches / sum(counts.values()):.1%}" for counts in (detections, objects)
    ]
    return detections


@pytest.mark.parametrize("width", [1280, 390])
def test_aquarium_has_suitable_consistent_metrics_for_all_classes_and_for_one(browser, aquarium, width):
    def fetch_row(table, condition="true"):
        query = f"FROM {table} WHERE model = 'large' AND split = 'val' AND {condition}"
        return boxscore.query(aquarium.url, query).to_pylist()[0]

    with open_report(browser, aquarium, width) as page:
        assert "accuracy" not in page.inner_text("body").lower()
        assert "has a precision of" in page.inner_text(".verdict")
        assert [row[0] for row in read_rows(page, ".slices table") if "worse" in row[0]][:1] == [
            "IMG_8 worse"
        ]
        assert "series=IMG_8 is significantly worse" in page.inner_text("header")
        thresholds = {row[0]: row[-1] for row in read_rows(page, ".classes")}
        assert (thresholds["fish"], thresholds["shark"]) == ("0.55", "0.4")
        captions = page.locator("#worst .card:visible .red").all_inner_texts()
        error_counts = [sum(map(int, re.findall(r"\d+", caption))) for caption in captions]
        assert len(error_counts) == 8 and error_counts == sorted(error_counts, reverse=True)
        curves = []
        for label, row in {
            None: fetch_row("summary"),
            "shark": fetch_row("classes", "label = 'shark'"),
        }.items():
            page.select_option("#class", label=label or "all")
            assert [cell.split("\n")[0] for cell in read_rows(page, ".ranking")[0][2:6]] == [
                *(f"{row[name]:.3f}" for name in ("map", "map50")),
                *(f"{row[name]:.1%}" for name in ("precision", "recall")),
            ]
            detections = assert_counts_match_matrix(page, label)
            assert (detections["Wrong class"], detections["Duplicate"]) == (
                row["wrong_class"],
                row["duplicate"],
            )
            size_total = sum(int(size[1]) for size in read_rows(page, ".sizes"))
            assert size_total == row["objects"] + page.locator("text=on a boundary >> visible=true").count()
            curves.append(page.locator("#ranking polyline:visible").last.get_attribute("points"))
            assert page.evaluate("document.documentElement.scrollWidth") == width
        assert curves[0] != curves[1]
        assert read_rows(page, ".slices table") == []


@pytest.mark.parametrize("width", [1280, 390])
def test_a_click_enlarges_an_image_and_labels_every_detection(browser, aquarium, width):
    with open_report(browser, aquarium, width) as page:
        card = page.locator("#random .card:visible").first
        image, small_width = (
            card.locator(".file").inner_text(),
            card.locator(".frame").bounding_box()["width"],
        )
        card.locator(".picture").click()
        query = f"SELECT label, score FROM detections WHERE model = 'large' AND image = '{image}'"
        expected = [
            f"{row['label']} {row['score']:.2f}" for row in boxscore.query(aquarium.url, query).to_pylist()
        ]
        assert (
            sorted(page.locator("#viewer .prediction s:visible").all_inner_texts()) == sorted(expected) != []
        )
        large_width = page.locator("#viewer .frame").bounding_box()["width"]
        assert large_width > 2 * small_width
        jpeg = page.get_attribute(page.get_attribute("#viewer use", "href"), "href").partition(",")[2]
        assert max(Image.open(io.BytesIO(base64.b64decode(jpeg))).size) >= 700

        page.click("#viewer .picture")
        assert page.locator("#viewer .frame").bounding_box()["width"] > 2.5 * large_width
        page.uncheck("#show-predictions")
        assert page.locator("#viewer .prediction:visible").count() == 0
        page.keyboard.press("ArrowRight")
        assert page.inner_text("#viewer .file") == page.locator("#random .file:visible").nth(1).inner_text()
        page.keyboard.press("Escape")
        assert page.is_hidden("#viewer")
    assert len(aquarium.read("report.html")) < 10_000_000


def test_many_classes_are_merged_in_the_matrix_and_accuracy_is_not_displayed(browser, tmp_path):
    def build_boxes(offsets, **fields):
        return [
            make_box_record(f"class{(index + offset) % 20}", index * 10, 0, index * 10 + 9, 9, **fields)
            for index, offset in enumerate(offsets)
        ]

    output_directory = Directory(tmp_path)
    images = build_images_table([build_boxes([0] * 20)] * 2)
    store_rows(
        output_directory, images, model=[build_boxes([0] * 19, score=0.9), build_boxes([1] * 20, score=0.9)]
    )
    printed = str(rank_models(output_directory, RankSettings(), []))
    assert "accuracy" not in printed and "mean IoU" not in printed
    assert "model has a precision of 49% and a recall of 48%" in printed
    write_report(output_directory)
    with open_report(browser, output_directory) as page:
        assert "other classes" in page.inner_text(".matrix")
        assert assert_counts_match_matrix(page)["Wrong class"] == 20
    assert read_table(output_directory, "summary")["wrong_class"][0].as_py() == 20
    assert "accuracy" in str(rank_models(output_directory, RankSettings(rank_by="accuracy"), []))
