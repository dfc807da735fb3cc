"""`export --format parquet`, and the DDL of `schema`."""

import shutil
from collections import Counter
from datetime import date
from pathlib import Path

import duckdb
import pandas as pd
import polars as pl
import pytest
import sqlglot
from sqlglot import exp
from support.exports import build_row, store_model_rows, store_promotions
from support.results import make_box_record
from support.scores import read_files

import boxscore
from boxscore.artifacts import sql
from boxscore.artifacts.lease import acquire_lease
from boxscore.artifacts.tables import from_parquet
from boxscore.artifacts.views import VIEWS
from boxscore.errors import InputError, OutputBusyError
from boxscore.exporting import detections_table
from boxscore.storage import Directory

ROWS = [build_row(f"cam{index % 2}/{index}.jpg", 1 + index // 2) for index in range(6)]


@pytest.fixture
def scores(tmp_path):
    store_model_rows(tmp_path / "scores", "old", ROWS)
    return tmp_path / "scores"


def export_table(scores, out, **settings):
    """Export, compare the table with the view, and return the days whose file was written."""
    files = boxscore.export(scores, format="parquet", out=out, **settings).files
    exported = Counter(
        (key.split("/")[1], *row.values())
        for key, data in read_files(out).items()
        if key.startswith("detections/")
        for row in from_parquet(data, key).to_pylist()
    )
    text = "SELECT 'date=' || coalesce(captured_at, scored_at)::date, * FROM current_detections"
    assert exported == Counter(
        tuple(row.values()) for row in boxscore.query(scores, text, **settings).to_pylist()
    )
    return [int(file.split("/")[-2][-2:]) for file in files]


def test_only_the_changed_partitions_are_written(storage_url, monkeypatch):
    monkeypatch.setattr(detections_table, "_ROWS_PER_GROUP", 3)
    scores, out, rows = f"{storage_url}/scores", f"{storage_url}/lake", [*ROWS]

    def replace_row(index, row):
        rows[index : index + 1] = [row]
        store_model_rows(scores, "old", rows)
        return export_table(scores, out)

    assert replace_row(0, rows[0]) == [1, 2, 3]
    assert export_table(scores, out) == []
    assert replace_row(6, build_row("new.jpg", 4, captured_at=None)) == [28]
    assert replace_row(0, build_row(rows[0]["image"], 3)) == [1, 3]  # the image was replaced
    assert replace_row(2, rows[2] | {"threshold": 0.55}) == []
    assert replace_row(2, rows[2] | {"class_thresholds": [("cat", 0.7)]}) == [2]
    labelled_box = make_box_record("cat", 1, 2, 30, 40, score=0.9, outcome="true_positive")
    assert replace_row(2, rows[2] | {"detections": [labelled_box]}) == [2]
    assert replace_row(1, rows[1] | {"threshold": 1}) == []  # the first day has no detection left
    store_model_rows(scores, "new", [rows[3]])
    store_promotions(scores, "old", "new")
    assert export_table(scores, out) == [2]
    store_promotions(scores, "old", "new", "old")
    assert export_table(scores, out) == [2]
    assert export_table(scores, out, slice=r"camera=(cam\d)") == [2, 3, 28]


def test_a_rerun_completes_an_interrupted_export(scores, tmp_path, monkeypatch):
    export_table(scores, tmp_path / "lake")
    store_model_rows(scores, "old", [row | {"threshold": 0.7} for row in ROWS])
    upload_file = Directory.upload_file

    def fail_on_second_day(directory, key, path):
        if "01-02" in key:
            raise OSError("No space left on device")
        upload_file(directory, key, path)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Directory, "upload_file", fail_on_second_day)
        export_table(scores, tmp_path / "lake")
    assert export_table(scores, tmp_path / "lake") == [2, 3]


def test_other_tools_read_the_table(scores, tmp_path):
    boxscore.export(scores, format="parquet", out=tmp_path, slice=r"date=cam(\d)", where="date = '1'")
    directory, expected = tmp_path / "detections", {date(2027, 1, day): 2 for day in (1, 2, 3)}
    text = f"SELECT date, count(*) FROM '{directory}/**/*.parquet' WHERE date_slice = '1' GROUP BY date"
    assert dict(duckdb.sql(text).fetchall()) == expected
    assert Counter(map(date.fromisoformat, pd.read_parquet(directory)["date"])) == expected
    assert Counter(pl.read_parquet(directory)["date"]) == expected
    assert len(pl.read_parquet(f"{directory}/**/*.parquet")) == 6


def test_other_files_and_other_writers_are_refused(scores, tmp_path):
    out = Directory(tmp_path / "lake")
    export_table(scores, out.url)
    before = read_files(out.url)
    with pytest.raises(InputError, match=f"has the detections of {scores}"):
        export_table(shutil.copytree(scores, tmp_path / "other"), out.url)
    lease = acquire_lease(out)
    with pytest.raises(OutputBusyError):
        export_table(scores, out.url)
    lease.release()
    assert read_files(out.url) == before
    pd.DataFrame({"mine": [1]}).to_parquet(out.get_uri("detections/date=2027-01-01/000000.parquet"))
    with pytest.raises(InputError, match="not a partition that boxscore wrote"):
        export_table(scores, out.url)


@pytest.mark.parametrize(
    ("where", "message"),
    [("scor < 1", "is invalid"), ("true; DROP VIEW current", "not a single"), ("image::int = 1", "failed")],
)
def test_an_invalid_condition_leaves_no_file(scores, tmp_path, where, message):
    with pytest.raises(InputError, match=message):
        boxscore.export(scores, format="parquet", out=tmp_path / "lake", where=where)
    assert not (tmp_path / "lake").exists()


@pytest.mark.parametrize("version", ["0.1.0", "0.3.0"])
def test_released_outputs_are_exported(tmp_path, version):
    scores = Path(__file__).parents[1] / "released" / version / "scores"
    assert export_table(scores, tmp_path, slice=r"digit=(\d)")


@pytest.mark.parametrize("dialect", ["athena", "spark"])
def test_the_ddl_parses_and_declares_every_table_and_view(scores, dialect):
    scores = scores.rename(scores.with_name("it's"))
    boxscore.export(scores, format="parquet", out=scores, slice=r"camera=(cam\d)")
    # Athena parses tables and views with different grammars, and sqlglot selects one per call.
    texts = boxscore.schema(scores, dialect=dialect).split(";\n\n")
    statements = [sqlglot.parse_one(text, dialect=dialect) for text in texts if "MSCK" not in text]
    assert all(isinstance(statement, exp.Create) for statement in statements)
    by_name = {statement.this.find(exp.Table).name: statement for statement in statements}
    assert by_name.keys() == {*sql.VIEW_NAMES, "exported_detections"} - {"history"}
    for name in by_name.keys() - VIEWS.keys():
        view = name.removeprefix("exported_")
        columns = [column.name for column in by_name[name].this.expressions]
        assert by_name[name].find(exp.LocationProperty).name == f"{scores}/{view}/"
        if name == view:
            assert columns == sql.SCHEMAS[name].names
        else:
            assert columns == [*boxscore.query(scores, "FROM detections").column_names, "camera"]


def test_schema_refuses_a_directory_without_tables(tmp_path):
    with pytest.raises(InputError, match="holds no boxscore results"):
        boxscore.schema(tmp_path)
