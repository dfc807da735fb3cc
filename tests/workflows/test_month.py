"""Runs the commands of docs/retraining.md. The test itself acts only as the cameras and the annotator."""

import re
import shlex
from pathlib import Path

import pytest
from PIL import Image
from support.blocks import encode_test_image, generate_box
from support.command import CHECKOUT, call_boxscore
from support.in_process_trainer import train_in_process
from support.scores import run_workers_in_threads, write_labelled_images

import boxscore

TINY_TRAINING = shlex.split("--models test_resnet.r160_in1k --weights random --size 64 --epochs 4")
SECTIONS = dict(
    re.findall(r"(?ms)^## (.*?)$.*?^```sh\n(.*?)^```", (CHECKOUT / "docs/retraining.md").read_text())
)


def run_section(title, executed_titles):
    executed_titles.add(title)
    for line in SECTIONS[title].splitlines():
        program, *arguments = shlex.split(line, comments=True)
        assert program == "boxscore"
        process = call_boxscore(*arguments, *TINY_TRAINING * (arguments[0] == "train"))
        assert process.returncode == int(line.partition("# exits with status")[2] or 0), process.stderr
    return process.stdout


def capture_images(seeds):
    for seed in seeds:
        path = Path(f"incoming/cam{seed % 4 + 1}/{seed}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode_test_image(generate_box(seed)))


def correct_labels():
    """Replace each exported label with the true box, and return the number of images."""
    paths = list(Path("review/images").iterdir())
    for path in paths:
        with Image.open(path) as image:
            (xmin, ymin, xmax, ymax), (width, height) = image.getbbox(), image.size
        box = (
            (xmin + xmax) / 2 / width,
            (ymin + ymax) / 2 / height,
            (xmax - xmin) / width,
            (ymax - ymin) / height,
        )
        Path(f"review/labels/{path.stem}.txt").write_text(" ".join(map(str, [0, *box])))
    return len(paths)


def count_current_images():
    """Return the number of rows in `current` by run."""
    query = """SELECT parse_filename(training_run), count(*) FROM current
               JOIN (SELECT DISTINCT model_id, training_run FROM promotions) USING (model_id) GROUP BY ALL"""
    return dict(tuple(row.values()) for row in boxscore.query("scores", query).to_pylist())


@pytest.mark.integration
def test_a_month_of_labelling_and_retraining(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train_in_process(monkeypatch)
    run_workers_in_threads(monkeypatch)
    write_labelled_images("labelled", range(10))
    write_labelled_images("holdout", range(100, 160))
    titles = set()
    run_section("Train the first model", titles)

    for week in (1, 2):
        capture_images(range(week * 1000, week * 1000 + 100))
        counts = run_section("Score every night", titles)
        assert re.findall(r"(cam\d)\W+(\d+)", counts) == [
            (f"cam{index}", str(25 * week)) for index in (1, 2, 3, 4)
        ]
        run_section("Label every week", titles)
        assert correct_labels() == 100 * week

    assert "held-out images" in run_section("Retrain and promote", titles)
    assert boxscore.query("runs/v2", "FROM manifest WHERE len(objects) = 1").num_rows == 210
    Path("incoming/cam1/1000.png").unlink()  # an expired image
    capture_images(range(3000, 3020))
    run_section("Score every night", titles)
    assert count_current_images() == {"v1": 200, "v2": 20}

    run_section("Rescore old images", titles)
    assert count_current_images() == {"v1": 1, "v2": 219}

    assert re.findall("initial|better|forced", run_section("Roll back", titles)) == [
        "initial",
        "better",
        "forced",
    ]
    capture_images(range(4000, 4008))
    run_section("Score every night", titles)
    assert count_current_images() == {"v1": 208, "v2": 20}
    assert titles == SECTIONS.keys()
