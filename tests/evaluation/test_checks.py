"""A user's SQL writes no file, and a check reads only the result tables."""

import pyarrow as pa
import pytest
from support.blocks import write_images, write_run

import boxscore
from boxscore.artifacts import schemas, tables
from boxscore.artifacts.execution import ImageCounts, open_execution
from boxscore.errors import CheckFailedError, InputError
from boxscore.scoring.checks import require_passed_checks, run_checks, validate_checks
from boxscore.settings.ranking import Check, OutputSettings
from boxscore.storage import Directory

USER_FILE_TEXT = "camera\n1\n"


@pytest.fixture(autouse=True)
def user_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "keep.csv").write_text(USER_FILE_TEXT)
    return path


def write_summary(location):
    tables.write_table(Directory(location), "summary", pa.Table.from_pylist([{"images": 7}], schemas.SUMMARY))
    return Directory(location)


@pytest.mark.parametrize(
    "query",
    [
        "COPY (SELECT 1) TO 'keep.csv'; SELECT 1 WHERE false",
        "WITH copied AS (COPY (SELECT 1) TO 'keep.csv') SELECT 1 WHERE false",
        "SELECT 1; SELECT 1 WHERE false",
        "CREATE TABLE t AS SELECT 1",
        "",
        "FROM 'keep.csv' WHERE false",
        "FROM read_text('keep.csv') WHERE false",
        "FROM glob('*') WHERE false",
        "FROM 'http://127.0.0.1:9/a.csv'",
        "SELECT misspelt FROM predictions",
    ],
)
def test_an_invalid_check_is_rejected_before_scoring(tmp_path, user_file, query):
    write_images("photos", [0])
    with pytest.raises(InputError, match="The check 'mine'"):
        boxscore.score("photos", run=write_run("run").url, out="scores", checks={"mine": query})
    assert not (tmp_path / "scores").exists()
    assert user_file.read_text() == USER_FILE_TEXT


@pytest.mark.parametrize("storage", ["disk", "s3"])
def test_a_running_check_reads_the_tables_and_no_other_file(request, storage):
    output_directory = Directory("it's [1]*" if storage == "disk" else request.getfixturevalue("bucket"))

    def run_check(query):
        settings = OutputSettings(checks={"mine": query})
        with open_execution(
            output_directory, "score", settings, Directory("data"), overwrite=False
        ) as execution:
            execution.start_writing()
            write_summary(output_directory.url)
            run_checks(execution, settings, ImageCounts(0, 0, 0, processed=0))
            require_passed_checks(execution)

    query = "SELECT images AS copy FROM summary, range(9) WHERE 'copy to' <> ''; -- a comment"
    validate_checks({"mine": Check(sql=query)}, output_directory, [])
    with pytest.raises(CheckFailedError, match=r"gave: copy=7; copy=7; copy=7$"):
        run_check(query)
    run_check("FROM summary WHERE images > 7")
    with pytest.raises(InputError, match="Permission"):
        run_check("FROM 'keep.csv'")
    with pytest.raises(InputError, match="Conversion"):
        run_check("SELECT ('x' || images)::int FROM summary")


@pytest.mark.parametrize(
    "query",
    [
        "COPY summary TO 'keep.csv'",
        "SELECT 'ééééé'; WITH copied AS (copy summary to 'keep.csv') SELECT 1",
        "EXPLAIN ANALYZE COPY summary TO 'keep.csv'",
        "EXPORT DATABASE '.'",
        "ATTACH 'new.db'",
        "SET enable_profiling = 'json'; SET profiling_output = 'keep.csv'; SELECT 1",
    ],
)
def test_a_query_writes_no_file(tmp_path, user_file, query):
    with pytest.raises(InputError, match=r"read-only|locked"):
        boxscore.query(write_summary("scores").url, query)
    assert user_file.read_text() == USER_FILE_TEXT
    assert {path.name for path in tmp_path.iterdir()} == {"keep.csv", "scores"}


def test_a_query_can_join_a_users_file():
    query = "SET TimeZone = 'CET'; CREATE TABLE t AS FROM 'keep.csv'; SELECT images, camera FROM summary, t"
    assert boxscore.query(write_summary("scores").url, query).to_pylist() == [{"images": 7, "camera": 1}]
