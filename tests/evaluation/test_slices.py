import shutil
from pathlib import Path

import duckdb
import numpy as np
import pytest
from support.results import build_images_table, generate_single_object_scene, store_rows

import boxscore
from boxscore.artifacts.slices import build_slice_expressions, load_slices
from boxscore.artifacts.tables import read_table
from boxscore.errors import InputError
from boxscore.evaluation.ranking import rank_models
from boxscore.evaluation.slice_statistics import RatioTest, adjust_p_values, estimate_ratio
from boxscore.settings.ranking import RankSettings
from boxscore.storage import Directory

CAMERA = r"camera=(cam\d+)"


def store_cameras(location, image_indices=range(240)):
    """Store rows of three cameras and of a fourth directory. The model misses half the objects of cam2."""
    objects, predict = generate_single_object_scene(np.random.default_rng(0), 240)
    names = [f"{['cam0', 'cam1', 'cam2', 'other'][index % 4]}/{index}.jpg" for index in range(240)]
    detections = [
        [] if index % 8 == 2 or index % 23 == 0 else items for index, items in enumerate(predict(3))
    ]
    images = build_images_table(objects, image=names).take([*image_indices])
    store_rows(Directory(location), images, model=[detections[index] for index in image_indices])
    return Directory(location)


def test_each_slice_has_the_metrics_of_its_images_and_the_worse_one_is_named(tmp_path):
    output_directory = store_cameras(tmp_path / "all")
    [note] = rank_models(output_directory, RankSettings(slice=CAMERA), []).notes
    assert note.startswith("Slice camera=cam2 is significantly worse than the rest: the F1 of model is 0.6")
    rows = {row["value"]: row for row in read_table(output_directory, "slices").to_pylist()}
    assert {value: row["worse"] for value, row in rows.items()} == {
        "cam0": False,
        "cam1": False,
        "cam2": True,
        None: False,
    }
    alone = rank_models(store_cameras(tmp_path / "cam2", range(2, 240, 4)), RankSettings(), [])
    expected, row = alone.summary.to_pylist()[0], rows["cam2"]
    assert {"map_low", "mean_iou", "f1", "images"} <= (names := row.keys() & expected.keys())
    assert {name: row[name] for name in names} == pytest.approx({name: expected[name] for name in names})
    assert row["recall_low"] < row["recall"] < 0.5 < row["recall_high"] < rows["cam0"]["recall_low"]


def test_slices_are_remembered_until_they_are_removed(tmp_path):
    output_directory = store_cameras(tmp_path, range(16))
    for arguments, expected in [
        ([CAMERA], {"camera"}),
        (["digit=(\\d)\\."], {"camera", "digit"}),
        (["camera="], {"digit"}),
    ]:
        rank_models(output_directory, RankSettings(slice=arguments), [])
        assert set(read_table(output_directory, "slices")["slice"].to_pylist()) == expected
        assert load_slices(output_directory).keys() == expected


def test_a_pattern_with_too_many_values_or_none_gets_a_note(tmp_path):
    output_directory = store_cameras(tmp_path)
    settings = RankSettings(slice={"file": r"(\d+)\.jpg", "site": "(north|south)"})
    no_values, too_many = rank_models(output_directory, settings, []).notes
    assert no_values.startswith("Slice site has no values: (north|south) matches no image path, such as cam")
    assert "gives 240 values, such as 0 and 1, and the limit is 200" in too_many
    assert not read_table(output_directory, "slices")


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("(cam)", "must be NAME=PATTERN"),
        ("my camera=(cam)", "must be NAME=PATTERN"),
        ("camera=cam", "with a group in parentheses"),
        ("camera=(cam", "must be an RE2 regular expression"),
        ("camera=(cam)(?=1)", "must be an RE2 regular expression"),
        ("label=(cam)", "already have a column 'label'"),
        ("box=(cam)", "already have a column 'box'"),
    ],
)
def test_an_invalid_slice_is_refused(tmp_path, argument, message):
    with pytest.raises(InputError, match=message):
        load_slices(Directory(tmp_path), RankSettings.from_values({"slice": argument}).slice)


def test_a_pattern_stays_text_in_sql():
    expressions = build_slice_expressions({"order": r"(o'\w+)'; --\\", "site": "(x*)"})
    query = f"SELECT {', '.join(expressions.values())} FROM (SELECT ? AS image)"
    rows = duckdb.connect().sql(query, params=["o'clock'; --\\.jpg"]).to_arrow_table()
    assert rows.to_pylist() == [{"order": "o'clock", "site": None}]


@pytest.mark.parametrize("version", ["0.1.0", "0.2.0", "0.3.0"])
def test_report_slices_the_output_of_a_release(tmp_path, version):
    run = shutil.copytree(Path(__file__).parents[1] / "released" / version / "run", tmp_path / "run")
    summary = (run / "summary/000000.parquet").read_bytes()
    boxscore.report(run, slice=r"suffix=\.(\w+)$")
    expected, actual = (
        boxscore.query(
            run, f"SELECT images, map, f1 FROM {table} WHERE split = 'val' AND model = 'tiny'"
        ).to_pylist()
        for table in ("summary", "slices")
    )
    assert len(expected) == 1 and actual == [pytest.approx(expected[0])]
    assert (run / "summary/000000.parquet").read_bytes() == summary


def generate_counts(rng, object_counts):
    """Return each image's number of detected objects. Its objects share a recall, whose mean is 0.9."""
    return rng.binomial(object_counts, rng.beta(1.8, 0.2, len(object_counts)))


def test_the_interval_of_a_ratio_covers_it_despite_correlated_objects():
    rng, covered = np.random.default_rng(0), []
    for _ in range(1000):
        object_counts = 1 + rng.poisson(10, 100)
        _, low, high = estimate_ratio(generate_counts(rng, object_counts), object_counts)
        covered.append(low <= 0.9 <= high)
    assert 0.92 <= np.mean(covered) <= 0.98


@pytest.mark.parametrize(("size", "objects_per_image"), [(1, 1), (40, 1), (40, 8)])
def test_an_equally_good_slice_is_rarely_significant(size, objects_per_image):
    rng, is_in_slice, p_values = np.random.default_rng(0), np.arange(200) < size, []
    object_counts = np.where(is_in_slice, objects_per_image, 1)
    for _ in range(200):
        test = RatioTest(generate_counts(rng, object_counts), object_counts)
        p_values.append(test.compute_p_value(is_in_slice))
    assert np.mean(np.array(p_values) <= 0.05) <= 0.08


def test_p_values_are_adjusted_as_by_holm():
    assert adjust_p_values(np.array([0.04, 0.01, 0.6, 0.03])) == pytest.approx([0.09, 0.04, 0.6, 0.09])
