"""`promote` and the `score` commands after it, with hand-written detectors."""

import json
import shutil
from itertools import count
from pathlib import Path

import pyarrow as pa
import pytest
from PIL import Image
from support.blocks import (
    build_model_card,
    build_voc_xml,
    encode_test_image,
    generate_box,
    write_images,
    write_run,
)
from support.command import run_boxscore
from support.scores import read_files, run_score, run_workers_in_threads, write_labelled_images

import boxscore
from boxscore.artifacts.execution import open_execution
from boxscore.artifacts.lease import acquire_lease
from boxscore.artifacts.schemas import MANIFEST
from boxscore.artifacts.tables import write_table
from boxscore.artifacts.training_images import ANCESTOR_TABLE
from boxscore.core.images import compute_content_hash
from boxscore.core.transforms import Resize
from boxscore.datasets import build_manifest, discover_source
from boxscore.datasets.seen_images import load_seen_images
from boxscore.errors import BoxscoreError, CheckFailedError, InputError, OutputBusyError
from boxscore.settings.data import DataSettings
from boxscore.storage import Directory

COARSE = Resize(16, 12)


def write_trained_run(location, model_id, seeds_by_split=None, **fields):
    """Replace the run at `location`. Its model `blocks` is imprecise with `preprocessing=COARSE`."""
    Directory(location).remove_key("models")
    run = write_run(location, build_model_card("blocks", model_id=model_id, **fields))
    rows = [
        {"content_hash": compute_content_hash(encode_test_image(generate_box(seed))), "split": split}
        for split, seeds in (seeds_by_split or {}).items()
        for seed in seeds
    ]
    write_table(run, "manifest", pa.Table.from_pylist(rows, MANIFEST))
    return run


def query_rows(sql, results="scores"):
    return [tuple(row.values()) for row in boxscore.query(results, sql).to_pylist()]


def get_current_models(results="scores"):
    """Return the `model_id` of each row of `current`, in order of `image`."""
    return [model_id for (model_id,) in query_rows("SELECT model_id FROM current ORDER BY image", results)]


@pytest.fixture(autouse=True)
def old_run(tmp_path, monkeypatch):
    """An imprecise run that has scored two images, beside the precise run `new` and labelled `holdout`."""
    monkeypatch.chdir(tmp_path)
    run_workers_in_threads(monkeypatch)
    write_images("data", [0, 1])
    write_labelled_images("holdout", range(100, 140))
    write_trained_run("new", "new", {"train": [100, 101], "val": [102], "test": [103]})
    run = write_trained_run("old", "old", {"train": [101, 104], "val": [105]}, preprocessing=COARSE)
    run_score(run)
    return run


def test_the_unchanged_command_scores_only_new_and_changed_images_until_a_backfill(old_run, storage_url):
    out = f"{storage_url}/out"
    run_score(old_run, out=out)
    result = boxscore.promote("new", to=out, on="holdout", tag={"git": "abc"})
    assert (result.promoted, result.model, result.previous_model) == (True, "blocks@new", "blocks")
    assert result.images == 35 and result.margin_low > 0  # five are in a train or val split
    assert query_rows("SELECT model_id, reason, images, tags['git'] FROM promotions", out) == [
        ("old", "initial", None, "abc"),
        ("new", "better", 35, "abc"),
    ]
    write_images("data", [2]).write("1.png", encode_test_image((1, 1, 90, 90)))
    assert "2 of 3 images" in boxscore.score("data", run="old", out=out, dry_run=True)
    assert run_score(old_run, out=out, draw="drawn") == (1, 1)
    assert sorted(read_files("drawn")) == ["blocks@new/1.png", "blocks@new/2.png"]
    assert get_current_models(out) == ["old", "new", "new"]
    assert run_score(old_run, out=out, backfill=True) == (1, 0)
    assert get_current_models(out) == ["new"] * 3
    assert query_rows("SELECT count(*) FROM predictions WHERE model_id = 'old'", out) == [(2,)]


def test_a_rollback_rescores_only_the_images_whose_old_row_is_outdated(old_run):
    boxscore.promote("new", to="scores", force=True)
    write_images("data", [2]).write("1.png", encode_test_image((1, 1, 90, 90)))
    run_score(old_run)
    assert boxscore.promote("old", to="scores", force=True).promoted
    assert not boxscore.promote("old", to="scores").promoted
    assert run_score(old_run) == (0, 1)
    assert get_current_models() == ["old", "old", "new"]
    assert query_rows("SELECT run, parse_filename(training_run) FROM promotions") == [
        ("scores", name) for name in ("old", "new", "old")
    ]


def test_a_backfill_that_cannot_read_an_image_keeps_its_earlier_result_current():
    uris, settings = ["data/0.png", "data/1.png"], {"run": "old", "out": "listed", "max_error_rate": 1}
    boxscore.score(uris, **settings)
    boxscore.promote("new", to="listed", force=True)
    Path("data/0.png").unlink()
    assert boxscore.score(uris, backfill=True, **settings).failed == 1
    assert query_rows("SELECT model_id, count FROM current ORDER BY image", "listed") == [
        ("old", 1),
        ("new", 1),
    ]


def test_an_image_is_not_held_out_if_a_model_was_trained_on_its_exported_copy():
    Image.open("holdout/139.png").save("holdout/139.tif")  # an export converts it to PNG
    Path("holdout/139.png").unlink()
    shutil.copy("holdout/139.tif", "data")
    run_score(Directory("old"))
    boxscore.export("scores", format="yolo", where="image = '139.tif'", out="review")
    write_table(Directory("new"), "manifest", boxscore.inspect("review").manifest)
    assert boxscore.promote("new", to="scores", on="holdout").images == 36  # `old` has seen three others


def test_near_duplicates_and_the_images_of_ancestors_are_not_held_out(old_run):
    write_labelled_images("first", [132, 136])
    for path in Path("first").glob("*.png"):
        Image.open(path).save(path, compress_level=0)  # changes the content hash
    first, settings = Directory("first-run"), DataSettings(data="first")
    with open_execution(first, "train", settings, Directory("first"), overwrite=False):
        write_trained_run("first-run", "first", preprocessing=COARSE)
        write_table(first, "manifest", build_manifest(discover_source(settings), settings)[0])
    run_score(first, out="first-scores")
    write_table(Directory("new"), ANCESTOR_TABLE, load_seen_images(first))
    shutil.rmtree("first-run")

    assert boxscore.promote("new", to="scores", on="holdout").images == 33  # 35 without the ancestor
    write_trained_run("other", "other")
    assert boxscore.promote("other", to="first-scores", on="holdout").images == 38


def test_an_equal_model_exits_with_status_5_and_its_margin(old_run):
    write_trained_run("equal", "equal", preprocessing=COARSE)
    process = run_boxscore("promote", "equal", "--to", "scores", "--on", "holdout", "--json")
    result = json.loads(process.stdout)
    assert (process.returncode, result["promoted"], result["margin"], result["images"]) == (5, False, 0, 37)
    assert "not significantly better" in process.stderr
    write_images("data", [2])
    run_score(old_run)
    assert get_current_models() == ["old"] * 3


def test_a_model_that_is_better_on_too_few_unseen_images_is_rejected():
    write_trained_run("new", "new", {"val": range(100, 120)})
    with pytest.raises(CheckFailedError, match="at least 30"):
        boxscore.promote("new", to="scores", on="holdout")
    with pytest.raises(CheckFailedError, match="no image with a labelled object"):
        boxscore.promote("new", to="scores", on="data")
    Directory("new").remove_key("manifest")
    with pytest.raises(CheckFailedError, match=r"training images of blocks \(new\) are unknown"):
        boxscore.promote("new", to="scores", on="holdout")


def test_the_default_data_is_the_test_split_without_the_baselines_images():
    run, settings = Directory("new"), DataSettings(data="holdout")
    manifest, _ = build_manifest(discover_source(settings), settings)
    splits = pa.array(["train", "val", "val"] + ["test"] * 37)
    shutil.rmtree("new")
    with open_execution(run, "train", settings, Directory("holdout"), overwrite=False):
        write_trained_run("new", "new")
        write_table(run, "manifest", manifest.set_column(MANIFEST.names.index("split"), "split", splits))
    Path("holdout").rename("moved")
    with pytest.raises(BoxscoreError, match="could not be read") as error:
        boxscore.promote("new", to="scores")
    assert error.value.exit_status == 1
    Path("moved").rename("holdout")
    assert boxscore.promote("new", to="scores").images == 35


def test_a_run_that_is_retrained_at_the_same_path_is_compared_promoted_and_rolled_back(old_run):
    write_trained_run("old", "equal", preprocessing=COARSE)
    with pytest.raises(CheckFailedError, match="not significantly better"):
        boxscore.promote("old", to="scores", on="holdout")
    write_images("data", [2])
    run_score(old_run)
    write_trained_run("old", "precise")
    assert boxscore.promote("old", to="scores", on="holdout").images == 37
    write_images("data", [3])
    run_score(old_run, overwrite=True)
    boxscore.promote("old", to="scores", model="old", force=True)
    shutil.rmtree("old")
    write_images("data", [4])
    run_score(old_run)
    assert get_current_models() == ["old", "old", "old", "precise", "old"]


def test_an_added_class_wins_unless_the_shared_classes_are_worse():
    for seed in range(200, 240):
        Path(f"holdout/{seed}.png").write_bytes(encode_test_image(generate_box(seed), (0, 0, 255)))
        Path(f"holdout/{seed}.xml").write_bytes(build_voc_xml(generate_box(seed), "blue"))
    run_score(write_trained_run("red", "red", classes=["red", "other"]), out="reds")
    write_trained_run("worse", "worse", preprocessing=Resize(32, 24))
    with pytest.raises(CheckFailedError, match="both models detect, blocks@worse is significantly worse"):
        boxscore.promote("worse", to="reds", on="holdout")
    assert boxscore.promote("new", to="reds", on="holdout").notes[1:] == [
        "The candidate adds these classes: blue.",
        "The candidate lacks these classes: other.",
    ]


def test_a_candidate_that_would_invalidate_the_score_command_is_rejected(old_run):
    run_score(old_run, min_score={"blue": 0.7})
    write_trained_run("new", "new", classes=["red", "green"])
    with pytest.raises(CheckFailedError, match="--min-score for the class 'blue'"):
        boxscore.promote("new", to="scores", on="holdout")


def test_the_ranking_has_the_promoted_model_and_its_new_labelled_images(old_run):
    write_labelled_images("data", [0, 1])
    run_score(old_run, models="blocks", out="named")
    boxscore.promote("new", to="named", force=True)
    settings = {"run": "old", "models": "blocks", "out": "named"}
    assert "has scored no labelled image" in boxscore.score("data", **settings).ranking.verdict
    write_labelled_images("data", [2])
    for backfill, image_count in ((False, 1), (True, 3)):
        assert boxscore.score("data", backfill=backfill, **settings).ranking.best == "blocks@new"
        assert query_rows("SELECT images FROM summary WHERE best", "named") == [(image_count,)]


def test_invalid_targets_and_runs_are_refused(old_run):
    with pytest.raises(InputError, match="Specify the --out directory of score"):
        boxscore.promote("new", to="data")
    boxscore.score("data", run=["old", "new"], out="both")
    with pytest.raises(InputError, match="selected 2 models"):
        boxscore.promote("new", to="both")
    boxscore.promote("new", to="scores", force=True)
    with pytest.raises(InputError, match=r"no model of --run=.*other was promoted"):
        run_score(write_trained_run("other", "other"), overwrite=True)


def test_a_locked_output_is_not_changed():
    lease = acquire_lease(Directory("scores"))
    files = read_files("scores")
    with pytest.raises(OutputBusyError):
        boxscore.promote("new", to="scores", force=True)
    assert read_files("scores") == files
    lease.release()


def test_a_failure_at_any_write_keeps_the_old_model_and_a_rerun_promotes(monkeypatch):
    def patch_writes(patch, failing_index):
        indices = count()
        for name in ("write", "write_if_match"):

            def write_or_fail(*arguments, write=getattr(Directory, name)):  # noqa: B008
                if next(indices) == failing_index:
                    raise KeyboardInterrupt
                return write(*arguments)

            patch.setattr(Directory, name, write_or_fail)

    for failing_index in count():
        out = shutil.copytree("scores", f"scores{failing_index}")
        with monkeypatch.context() as patch:
            patch_writes(patch, failing_index)
            try:
                boxscore.promote("new", to=out, force=True)
                break
            except KeyboardInterrupt:
                pass
        assert boxscore.score("data", run="old", out=out, dry_run=True).startswith("blocks: 0 of 2")
        assert boxscore.promote("new", to=out, force=True).promoted
        assert run_score(Directory("old"), out=out, backfill=True) == (2, 0)
    assert failing_index >= 5
