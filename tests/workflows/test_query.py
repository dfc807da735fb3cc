import csv
import io
import json
import re
import shutil
from pathlib import Path

import pyarrow as pa
import pytest
from support.finished_run import (
    FORMULA,
    INJECTION_FILE_NAMES,
    SCRIPT,
    SQL_INJECTION,
    write_dataset,
    write_run,
)

import boxscore
from boxscore.artifacts import schemas, sql, tables
from boxscore.errors import InputError
from boxscore.settings.results import QuerySettings
from boxscore.storage import Directory
from boxscore.workflows.query import query

MANUAL = (Path(__file__).parents[2] / "docs/results.md").read_text()
EXAMPLE_QUERIES, SNIPPETS = (
    re.findall(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL) for language in ("sql", "python")
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("query")
    write_dataset(directory / "data")
    return write_run(directory / "data", directory / "runs/mine").url


def format_query_result(results, text, format):
    return str(query(QuerySettings(results=results, sql=text, format=format)))


def test_the_example_queries_of_the_manual_return_rows(run):
    assert len(EXAMPLE_QUERIES) == 10
    for example_query in EXAMPLE_QUERIES:
        assert len(boxscore.query(run, example_query)), example_query


@pytest.mark.parametrize(
    ("snippet", "as_dict"),
    [
        *zip(
            SNIPPETS,
            [dict, lambda frame: dict(frame.rows()), lambda rows: dict(rows.fetchall())],
            strict=True,
        )
    ],
    ids=["pandas", "polars", "duckdb"],
)
def test_other_tools_read_the_same_table(run, monkeypatch, snippet, as_dict):
    monkeypatch.chdir(Path(run).parents[1])
    names = {}
    exec(snippet, names)
    expected = boxscore.query(
        run, "SELECT model, avg(iou) AS iou FROM predictions GROUP BY model"
    ).to_pylist()
    assert as_dict(names["mean_iou"]) == pytest.approx({row["model"]: row["iou"] for row in expected})


def test_iou_from_the_box_columns_equals_iou(run):
    [row] = boxscore.query(
        run,
        """SELECT count(*) AS rows, max(abs(iou - shared / (area + true_area - shared))) AS worst FROM (
               SELECT iou, (xmax - xmin) * (ymax - ymin) AS area,
                      (true_xmax - true_xmin) * (true_ymax - true_ymin) AS true_area,
                      greatest(0, least(xmax, true_xmax) - greatest(xmin, true_xmin))
                      * greatest(0, least(ymax, true_ymax) - greatest(ymin, true_ymin)) AS shared
               FROM predictions WHERE len(objects) = 1)""",
    ).to_pylist()
    assert row == {"rows": 112, "worst": pytest.approx(0, abs=1e-12)}


def test_detections_has_a_row_per_detection_above_the_threshold(run):
    [row] = json.loads(
        format_query_result(
            run, "SELECT (FROM detections SELECT count(*)) a, sum(count) b FROM predictions", "json"
        )
    )
    assert row == {"a": 120, "b": 120}


def test_names_are_escaped_in_every_format(run):
    text = """SELECT true_label AS "=label", image, -1 AS number FROM predictions
              WHERE model = 'sharp' AND NOT regexp_matches(image, '^[0-9]') ORDER BY image"""
    assert [*csv.reader(io.StringIO(format_query_result(run, text, "csv")))] == [
        ["'=label", "image", "number"],
        [SQL_INJECTION, INJECTION_FILE_NAMES[1], "-1"],
        [SCRIPT, INJECTION_FILE_NAMES[0], "-1"],
        ["'=1+1", "'=1+1.jpg", "-1"],
    ]
    assert [row["=label"] for row in json.loads(format_query_result(run, text, "json"))] == [
        SQL_INJECTION,
        SCRIPT,
        FORMULA,
    ]
    assert SCRIPT in format_query_result(run, text, "table")
    assert format_query_result(run, "SELECT chr(27) || '[2J' AS name", "table").endswith(r"\x1b[2J")


def test_json_is_valid_for_any_column(run):
    text = "SELECT 1 AS a, 1.5 AS a, 'nan'::double AS b, started_at, models[1].model AS model FROM runs"
    [row] = json.loads(format_query_result(run, text, "json"))
    assert row.pop("started_at").endswith("+00:00")
    assert row == {"a": 1, "a_1": 1.5, "b": None, "model": "sharp"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("FROM summery", "The views are: manifest"),
        ("SELEC 1", "syntax error"),
        (" ", "empty"),
        ("LOAD json", "extensions"),
    ],
)
def test_an_invalid_query_raises_input_error(run, text, message):
    with pytest.raises(InputError, match=message):
        boxscore.query(run, text)


def test_extensions_are_not_installed_or_loaded_automatically(run):
    text = "SELECT value FROM duckdb_settings() WHERE name LIKE 'auto%_known_extensions'"
    assert boxscore.query(run, text)["value"].to_pylist() == ["false", "false"]


def test_directories_without_results_with_newer_formats_or_with_special_characters(tmp_path):
    directory = Directory(tmp_path / "it's [1]*" / "split=x")
    directory.write("notes.txt", b"")
    with pytest.raises(InputError, match="holds no boxscore results"):
        boxscore.query(directory.url, "FROM summary")
    summary = pa.Table.from_pylist([{"split": "val"}], schemas.SUMMARY)
    tables.write_table(directory, "summary", summary)
    assert boxscore.query(directory.url, "FROM summary")["split"].to_pylist() == ["val"]
    assert len(boxscore.query(directory.url, "FROM detections")) == 0
    tables.write_table(directory, "summary", summary.replace_schema_metadata({schemas.VERSION_KEY: "99"}))
    with pytest.raises(InputError, match="format version 99"):
        boxscore.query(directory.url, "FROM summary")


def test_a_query_is_retried_when_a_file_is_replaced_concurrently(tmp_path, monkeypatch):
    output_directory, execute = Directory(tmp_path), sql._execute_query
    output_directory.write("summary/000001.parquet", tables.to_parquet(pa.table({"images": [1]})))

    def replace_then_execute(connection, text):
        if output_directory.has_key("summary/000001.parquet"):
            output_directory.remove_key("summary/000001.parquet")
            tables.write_table(output_directory, "summary", pa.table({"images": [2]}))
        return execute(connection, text)

    monkeypatch.setattr(sql, "_execute_query", replace_then_execute)
    assert boxscore.query(tmp_path, "SELECT images FROM summary").to_pylist() == [{"images": 2}]


def test_a_query_on_a_bucket_fetches_only_the_tables_that_it_names(bucket, monkeypatch):
    output_directory, read, fetched = Directory(bucket), Directory.read, []
    for name in ("summary", "predictions"):
        tables.write_table(output_directory, name, sql.SCHEMAS[name].empty_table())
    monkeypatch.setattr(Directory, "read", lambda directory, key: fetched.append(key) or read(directory, key))
    assert {*boxscore.query(bucket, "SHOW TABLES")["name"].to_pylist()} == {*sql.VIEW_NAMES}
    boxscore.query(bucket, "FROM summary")
    assert fetched == ["summary/000000.parquet"]


def test_ranking_query_and_report_work_in_a_bucket(run, bucket):
    remote = write_run(Path(run).parents[1] / "data", f"{bucket}/run")
    assert boxscore.query(remote.url, "FROM summary").equals(boxscore.query(run, "FROM summary"))
    assert boxscore.report(remote.url) == f"{bucket}/run/report.html"
    assert b"data:image/jpeg" in remote.read("report.html")


def test_a_copied_model_directory_adds_no_history(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    shutil.copytree(copy / "models/sharp", copy / "models/sharp_old")
    assert boxscore.query(copy, "FROM history").equals(boxscore.query(run, "FROM history"))
