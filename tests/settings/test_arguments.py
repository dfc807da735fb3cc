"""Every given value is used, or the command exits with status 2."""

import json
import shlex

import pytest
from support.blocks import build_model_card, build_voc_xml, generate_box, write_images, write_run

from boxscore.cli import commands as cli
from boxscore.core.progress import log_message
from boxscore.settings.yaml_loader import load_yaml
from boxscore.workflows.dispatch import resolve_settings

DEEP_YAML = "[" * 5000 + "]" * 5000
DEEP_COCO = (
    '{"images": [{"file_name": "0.png", "a": ' + DEEP_YAML + '}], "categories": [], "annotations": []}'
)
ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(50))
MERGE_BOMB = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(30))
ALIAS_CHAIN = "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(1200))
LONG_NAME = "very long " * 500


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
    write_images("photos", [0]).write("0.xml", build_voc_xml(generate_box(0)))
    write_run("run", build_model_card("blocks", class_rules={"keep_classes": ["red"]}))
    (tmp_path / "r.json").write_text("[]")
    return tmp_path


@pytest.fixture
def run_command(capsys):
    def run(command_line, expected_status=2):
        with pytest.raises(SystemExit) as exit_info:
            cli.main(shlex.split(command_line))
        output = capsys.readouterr()
        assert exit_info.value.code == expected_status, output.err
        return output.out + output.err

    return run


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("train --data photos --data run", "--data is given 2 times"),
        ("train photos --flip --no-flip", "--flip is given 2 times"),
        ("query run FROM --format csv --format json", "--format is given 2 times"),
        ("train photos --data run", "dataset is given twice"),
        ("train data.yaml --data run", "dataset is given twice"),
        ("train photos --models resnet18 --weights random --weights resnet18=a.pt", "2 times for resnet18"),
        ("score photos --run run --split-by folder", "split_by='folder' has no effect"),
        ("evaluate photos --predictions r.json --out s --split-seed 1", "split_seed=1 has no effect"),
        ("evaluate photos --predictions r.json --out s --max-latency-ms 5", "max_latency_ms=5 has no effect"),
        ("inspect photos --format images --annotations photos", "annotations='photos' has no effect"),
        ("inspect photos --class-column name", "class_column='name' applies only to csv"),
        ("score photos --run run --keep-classes blue", "keep_classes=['blue'] conflicts"),
    ],
)
def test_a_value_that_would_be_ignored_is_rejected(workspace, run_command, command_line, expected_message):
    (workspace / "data.yaml").write_text("names: [red]\ntrain: photos")
    assert expected_message in run_command(command_line)
    assert not list(workspace.rglob("predictions"))


def test_list_flags_repeat_and_switches_keep_their_value(monkeypatch):
    calls = []
    monkeypatch.setattr(cli, "_print_result", lambda command_name, settings, as_json: calls.append(settings))
    for arguments in (["--models=a", "--models=b", "--no-flip", "--overwrite"], []):
        cli.cli.main(["train", "photos", *arguments], standalone_mode=False)
    assert (calls[0].models, calls[0].flip, calls[0].overwrite) == (["a", "b"], False, True)
    assert calls[1].model_fields_set == {"data"}


def test_score_accepts_the_default_split_seed(workspace):
    (workspace / "report.yaml").write_text("data: photos\nrun: [run]\nsplit_seed: 0")
    assert resolve_settings("score", "report.yaml", {}).run == ["run"]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("checks: {a: FROM runs}\ndata: photos\nchecks: {}", "'checks' is given twice, in lines 1 and 3"),
        ("presets: {a: {like: rcnn, recipe: {size: 64, size: 96}}}", "'size' is given twice"),
        ("rename_classes: {0: a, '0': b}", "'0' is given twice"),
        ("rank-by: map\nrank_by: accuracy", "'rank_by' is given twice"),
        (f"models: {DEEP_YAML}", "nested more than 64"),
        (ALIAS_CHAIN, "nested more than 64"),
        (ALIAS_BOMB, "aliases expand"),
        (MERGE_BOMB, "aliases expand"),
        ("models: &a [*a]", "inside its own anchor"),
        ("out: 2027-13-45", "not valid YAML"),
    ],
    ids=lambda value: value[:24],
)
def test_an_invalid_pipeline_file_is_named(workspace, run_command, text, expected_message):
    (workspace / "mine.yaml").write_text(text)
    message = run_command("train mine.yaml")
    assert "mine.yaml" in message and expected_message in message


def test_anchors_and_merge_keys_are_accepted():
    text = "a: &base {size: 64, flip: no}\nb: {<<: *base, size: 96}"
    assert load_yaml(text, "mine.yaml")["b"] == {"size": 96, "flip": False}
    assert load_yaml(text, "mine.yaml", scalars_as_text=True)["a"] == {"size": "64", "flip": "no"}


@pytest.mark.parametrize(
    ("file_name", "text", "command_line"),
    [
        ("r.json", DEEP_YAML, "evaluate photos --predictions r.json --out s"),
        ("photos/labels.json", DEEP_COCO, "inspect photos --format coco"),
        ("photos/data.yaml", f"{ALIAS_BOMB}names: *a50", "inspect photos --format yolo"),
        ("s/settings.yaml", DEEP_YAML, "score photos --run run --out s"),
        ("run/models/blocks/model.json", DEEP_YAML, "score photos --run run --out s"),
    ],
    ids=["results", "coco", "data.yaml", "settings.yaml", "model.json"],
)
def test_other_deeply_nested_files_are_named(workspace, run_command, file_name, text, command_line):
    (workspace / "photos/0.txt").write_text("0 0.5 0.5 0.2 0.2")
    (workspace / file_name).parent.mkdir(exist_ok=True)
    (workspace / file_name).write_text(text)
    assert file_name.rpartition("/")[2] in run_command(command_line)


def test_a_long_class_name_is_truncated_in_the_terminal_and_stored_whole(workspace, run_command, capsys):
    (workspace / "photos/0.xml").write_bytes(build_voc_xml(generate_box(0), LONG_NAME))
    query = "'SELECT objects[1].label FROM manifest'"
    log_message(LONG_NAME)
    outputs = [
        capsys.readouterr().err,
        run_command("inspect photos --out inspected", expected_status=0),
        run_command(f"query inspected {query}", expected_status=0),
        run_command("inspect photos --drop-classes absent"),
    ]
    for output in outputs:
        assert "very long" in output and "…" in output
        assert max(map(len, output.splitlines())) <= 1000
    [row] = json.loads(run_command(f"query inspected {query} --format json", expected_status=0))
    assert [*row.values()] == [LONG_NAME.strip()]
