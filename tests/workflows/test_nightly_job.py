"""The nightly job under a scheduler that retries it: exit statuses, JSON results, checks and metrics."""

import dataclasses
import json
import pickle
import signal
from pathlib import Path

import pytest
from support.blocks import build_voc_xml, encode_test_image, generate_box, write_images, write_run
from support.command import run_boxscore
from support.fault_injection import FaultInjectingDirectory
from support.scores import run_workers_in_threads, write_labelled_images

import boxscore
from boxscore.artifacts.checks import store_checks
from boxscore.artifacts.results import CheckResult
from boxscore.cli import main
from boxscore.errors import CheckFailedError, InputError
from boxscore.runtime import private_ray
from boxscore.scoring.row_writer import RowWriter
from boxscore.workflows import score as workflow


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_workers_in_threads(monkeypatch)
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, sigterm_handler)


@pytest.fixture
def data():
    return write_images("data", range(5))


@pytest.fixture
def run_command(capsys):
    def run_command(*arguments):
        """Return the JSON result of a command, whose `exit_status` must be that of the process."""
        with pytest.raises(SystemExit) as exit_info:
            main([*map(str, arguments), "--json"])
        [line] = capsys.readouterr().out.splitlines()
        result = json.loads(line)
        assert result["exit_status"] == exit_info.value.code
        return result

    return run_command


@pytest.fixture
def run_attempt(run_command, run):
    def run_attempt(execution_id, *flags):
        locations = f"--data=data --run={run.url} --out=scores".split()
        return run_command(
            "score", "nightly_scoring.yaml", *locations, f"--execution-id={execution_id}", *flags
        )

    return run_attempt


def query_rows(sql):
    return [tuple(row.values()) for row in boxscore.query("scores", sql).to_pylist()]


def list_failed_checks(result):
    return [check["name"] for check in result["checks"] if check["status"] != "passed"]


def inject_read_timeouts(monkeypatch):
    """Make each read of a file whose name starts with `flaky` time out."""
    discover_source = workflow.discover_source

    def discover_faulty_source(*arguments, **options):
        source = discover_source(*arguments, **options)
        return dataclasses.replace(source, root=FaultInjectingDirectory(source.root.url))

    monkeypatch.setattr(workflow, "discover_source", discover_faulty_source)


def test_the_nightly_job_under_a_retrying_scheduler(data, run_attempt, run_command, monkeypatch):
    def schedule_job(execution_id, *flags):
        """Retry every failure, as a scheduler does by default. Return the result of each attempt."""
        results = [run_attempt(execution_id, *flags)]
        while results[-1]["exit_status"] and len(results) < 3:
            results.append(run_attempt(execution_id, *flags))
        return results

    [monday] = schedule_job("monday", "--tag=git=abc")
    assert (monday["status"], monday["new"], list_failed_checks(monday)) == ("ok", 5, [])

    # Five of 60 images are corrupt. Every retry gives the same verdict.
    write_images(data.url, range(55), prefix="tuesday/")
    for index in range(5):
        data.write(f"tuesday/corrupt-{index}.png", b"not an image")
    attempts = schedule_job("tuesday")
    assert [result["attempt"] for result in attempts] == [1, 2, 3]
    for result in attempts:
        assert (result["exit_status"], result["new"], result["changed"], result["failed"]) == (5, 60, 0, 5)
        assert result["reason"].startswith("5 of 60 images")
    assert not Path("scores/_SUCCESS").exists()

    # Storage times out during all attempts, which is no verdict on the data. A later retry succeeds.
    write_images(data.url, range(9), prefix="wednesday/")
    write_images(data.url, [9], prefix="flaky")
    with monkeypatch.context() as patch:
        inject_read_timeouts(patch)
        for result in schedule_job("wednesday"):
            assert (result["exit_status"], result["reason"][:14]) == (1, "1 of 10 images")
    [wednesday] = schedule_job("wednesday")
    assert (wednesday["status"], wednesday["new"], wednesday["changed"], wednesday["failed"]) == (
        "ok",
        10,
        0,
        0,
    )

    # A mistyped --run records no success for its execution.
    mistyped = run_command("score", "data", "--run=mistyped", "--out=scores", "--execution-id=thursday")
    assert (mistyped["exit_status"], mistyped["execution_id"]) == (2, "thursday")

    # Dark images arrive right after a good batch.
    for index in range(120):
        data.write(f"friday/{index}.png", encode_test_image(size_wh=(20 + index, 20)))
    assert [*map(list_failed_checks, schedule_job("friday"))] == [["the model still finds something"]] * 3

    assert query_rows(
        "SELECT execution_id, list(exit_status ORDER BY started_at), max(tags['git']) FROM runs "
        "GROUP BY ALL ORDER BY min(started_at)"
    ) == [
        ("monday", [0], "abc"),
        ("tuesday", [5, 5, 5], None),
        ("wednesday", [1, 1, 1, 0], None),
        ("friday", [5, 5, 5], None),
    ]
    assert query_rows("SELECT execution_id, name, row_count FROM checks WHERE status <> 'passed'") == [
        ("tuesday", "max_error_rate", 5),
        ("friday", "the model still finds something", 1),
    ]
    assert query_rows("SELECT count(*), count(DISTINCT image) FROM predictions") == [(195, 195)]


def test_a_retry_passes_after_a_repair_but_not_after_more_images(data, run_attempt):
    data.write("bad.png", b"not an image")
    reason = run_attempt("night")["reason"]
    write_images(data.url, range(5, 60))
    assert run_attempt("night")["reason"] == reason
    data.write("bad.png", encode_test_image(generate_box(60)))
    result = run_attempt("night")
    assert (result["status"], result["new"], result["changed"], result["failed"]) == ("ok", 61, 0, 0)


def test_a_retry_counts_the_rows_that_an_interrupted_attempt_did_not(data, run_attempt, monkeypatch):
    def interrupt_command(*arguments):
        raise KeyboardInterrupt

    data.write("bad.png", b"not an image")
    with monkeypatch.context() as patch:
        patch.setattr(RowWriter, "_summarize_batch", interrupt_command)  # after the rows are written
        result = run_attempt("night")
    assert (result["status"], result["exit_status"], result["execution_id"]) == ("interrupted", 1, "night")
    result = run_attempt("night")
    assert (result["exit_status"], result["reason"][:13]) == (5, "1 of 6 images")


def test_success_is_not_recorded_before_the_checks_have_run(data, run, monkeypatch):
    statuses = []
    monkeypatch.setattr(
        workflow, "require_passed_checks", lambda _: statuses.extend(query_rows("SELECT status FROM runs"))
    )
    result = boxscore.score(
        "data", run=run.url, out="scores", checks={"all ok": "FROM runs WHERE status <> 'ok'"}
    )
    assert statuses == [("unfinished",)]
    assert result.checks[-1].status == "passed"


def test_a_warning_is_stored_and_logged_and_does_not_fail(data, run, capsys):
    sql = "SELECT image FROM new_predictions WHERE digit < '4'"
    checks = {"low digits": {"sql": sql, "severity": "warning"}}
    result = boxscore.score("data", run=run.url, out="scores", checks=checks, slice=r"digit=(\d)")
    assert (result.status, result.checks[-1].status, result.checks[-1].row_count) == ("ok", "warning", 4)
    assert "Warning: The check 'low digits' failed" in capsys.readouterr().err
    assert query_rows("SELECT definition FROM checks WHERE status = 'warning'") == [(sql,)]
    assert "Overall, with start-up: " in str(result)


def test_an_exception_carries_the_result_that_json_prints(run, run_command):
    write_labelled_images("data", range(3))
    Path("job.yaml").write_text(f"{{data: data, run: {run.url}, checks: {{never: SELECT 1}}}}")
    with pytest.raises(CheckFailedError) as failure:
        boxscore.score("job.yaml", out="scores", execution_id="night")
    result = pickle.loads(pickle.dumps(failure.value)).result
    assert (result.status, result.new, result.ranking.best) == ("failed", 3, "blocks")
    assert result.reason == str(failure.value)
    printed = run_command("score", "job.yaml", "--out=scores", "--execution-id=night")
    assert printed == result.to_dict() | {"attempt": 2, "overall_images_per_second": None}


def test_evaluate_returns_a_result_with_the_attributes_of_its_ranking(data):
    data.write("0.xml", build_voc_xml((0, 0, 10, 10)))
    Path("mine.json").write_text(
        '[{"image_id": "0", "category_id": "red", "bbox": [0, 0, 10, 10], "score": 1}]'
    )
    result = boxscore.evaluate("data", predictions="mine=mine.json", out="scores", tag={"build": 0})
    assert (result.status, result.best, str(result)) == ("ok", result.ranking.best, str(result.ranking))
    assert pickle.loads(pickle.dumps(result)).summary == result.ranking.summary
    assert query_rows("SELECT tags['build'] FROM runs") == [("0",)]


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ("score data --no-such-flag", "--no-such-flag"),
        ("score data --run gone", "gone does not exist"),
        ("train data --tag git", "NAME=VALUE"),
        ("train data --tag git=a --tag git=b", "must occur once"),
        ("evaluate data --predictions a=b --out c --execution-id=", "execution_id"),
    ],
)
def test_json_is_printed_for_invalid_arguments(data, run_command, arguments, expected_text):
    result = run_command(*arguments.split())
    assert (result["status"], result["exit_status"], result["checks"]) == ("failed", 2, [])
    assert expected_text in result["reason"]


def test_json_is_printed_for_a_dry_run_and_for_an_unexpected_error(data, run_attempt, monkeypatch):
    assert run_attempt("night", "--dry-run")["plan"].startswith("blocks: 5 of 5 images")
    monkeypatch.setattr(workflow, "write_table", lambda *_: int("a secret"))
    result = run_attempt("night")
    assert (result["status"], result["exit_status"], result["new"]) == ("failed", 1, 5)
    assert query_rows("SELECT reason FROM runs") == [(result["reason"],)]
    assert "ValueError" in result["reason"] and "a secret" not in result["reason"]


def test_a_run_that_failed_its_checks_is_refused_unless_forced(data):
    run = write_run("run")
    store_checks(run, "first", [CheckResult("accurate", "failed", 1, "mAP is low.", "SELECT 1")])
    with pytest.raises(CheckFailedError, match=r"(?s)run failed its checks. mAP is low.*--force"):
        boxscore.score("data", run="run", out="scores")
    assert not Path("scores").exists()
    forced = boxscore.score("data", run="run", out="scores", force=True)
    assert (forced.new, forced.checks[0].status) == (5, "warning")
    store_checks(run, "second", [CheckResult("accurate", "warning", 1, "mAP is low.", "SELECT 1")])
    assert [check.status for check in boxscore.score("data", run="run", out="scores").checks] == ["passed"]


def test_the_report_is_written_again_only_if_a_check_result_changes(data, run):
    def write_report(**checks):
        boxscore.score("data", run=run.url, out="scores", checks=checks)
        return Path("scores/report.html").stat().st_mtime_ns

    first_version = write_report()
    assert write_report(passes="FROM runs WHERE false") == first_version
    assert write_report(warns={"sql": "SELECT 1", "severity": "warning"}) != first_version


def test_the_default_execution_id_is_the_submission_id_and_a_second_call_is_no_retry(data, run, monkeypatch):
    monkeypatch.setenv(private_ray._JOB_CONFIG_VARIABLE, '{"metadata": {"job_submission_id": "raysubmit_a"}}')
    results = [boxscore.score("data", run=run.url, out="scores") for _ in range(2)]
    assert [(result.execution_id, result.attempt) for result in results] == [
        ("raysubmit_a", 1),
        ("raysubmit_a-2", 1),
    ]
    assert "raysubmit_a" not in Path("scores/settings.yaml").read_text()
    with pytest.raises(InputError) as failure:
        boxscore.score("data", run="gone")
    assert failure.value.result.execution_id == "raysubmit_a"


@pytest.mark.integration
def test_a_local_run_prints_only_json_and_does_not_import_ray(data, run):
    process = run_boxscore("score", "data", "--run", run.url, "--json", PYTHONPROFILEIMPORTTIME="1")
    assert (process.returncode, json.loads(process.stdout)["new"]) == (0, 5)
    assert "| boxscore\n" in process.stderr and " ray\n" not in process.stderr
