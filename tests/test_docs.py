"""The manual's examples run on small generated data, its links resolve, and its reference is complete."""

import ast
import dataclasses
import os
import re
import runpy
import shlex
import shutil
import textwrap
from importlib import import_module
from inspect import signature
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import pyarrow as pa
import pytest
import yaml
from PIL import Image
from support.command import CHECKOUT, call_boxscore
from support.onnx_graphs import write_manual_graphs
from support.scores import run_workers_in_threads

import boxscore
from boxscore import errors
from boxscore.artifacts import sql
from boxscore.artifacts.model_cards import ModelCard
from boxscore.artifacts.results import CheckResult, ExecutionResult
from boxscore.cli import commands as cli
from boxscore.datasets import failures
from boxscore.datasets.annotations.reader import ANNOTATION_PROBLEM_KINDS
from boxscore.datasets.formats import FORMATS
from boxscore.datasets.listing import unused
from boxscore.datasets.splits import COPY_ACROSS_SPLITS, NEAR_DUPLICATE_KINDS
from boxscore.evaluation.ranking import Ranking
from boxscore.inference.predictor import Detection
from boxscore.models.presets import PRESETS, resolve_preset
from boxscore.scoring.stages import MODEL_PROBLEM_KINDS
from boxscore.settings.pipelines import load_settings
from boxscore.workflows.dispatch import SETTINGS_BY_COMMAND
from boxscore.workflows.export import ExportResult
from boxscore.workflows.import_model import ImportResult
from boxscore.workflows.inspect import Inspection
from boxscore.workflows.synth import SynthResult

PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/**/*.md"))]
PACKAGE = Path(boxscore.__file__).parent
PARSE_ONLY_PATTERNS = {
    "installs packages": r"^(pip install|scripts/)",
    "requires AWS or a cluster": r"s3://|^(aws|docker|kubectl|(until )?ray|export RAY_\w+)\b",
    "takes minutes": r"^python benchmarks/|--models \S*faster-rcnn",
    "requires Oxford Pets": r"\bpets\b",
    "downloads a large pretrained detector": r"coco-detr",
}
"""The shell commands that are parsed but not run, by reason."""
MONTH_GUIDE = "docs/retraining.md"
"""workflows/test_month.py runs its examples, which depend on each other."""
SHALLOW_PRESETS = {
    name: PRESETS[name].model_copy(update={"backbone": f"test_{family}.r160_in1k"})
    for name, family in {"mobilenetv2": "efficientnet", "resnet18": "resnet", "resnet50": "byobnet"}.items()
}
"""Replacements that export in seconds. models/test_presets.py trains the real backbones."""
COMMAND_BY_JOB_SCRIPT = {"jobs/train_all.py": "train", "jobs/score.py": "score"}
TYPE_NAMES = {pa.float64(): "float64", pa.timestamp("us", "UTC"): "timestamp"}


class CodeBlock(NamedTuple):
    location: str
    language: str
    text: str


def get_page_name(page):
    return str(page.relative_to(CHECKOUT))


def iter_code_blocks(page):
    text = page.read_text()
    for match in re.finditer(r"(?ms)^ *```(\w*)\n(.*?)^ *```", text):
        line_number = text.count("\n", 0, match.start()) + 1
        yield CodeBlock(f"{get_page_name(page)}:{line_number}", match[1], textwrap.dedent(match[2]))


CODE_BLOCKS = [block for page in PAGES for block in iter_code_blocks(page)]


def create_code_block_marker(language):
    blocks = [
        block
        for block in CODE_BLOCKS
        if block.language == language and not block.location.startswith(MONTH_GUIDE)
    ]
    return pytest.mark.parametrize(
        "text", [block.text for block in blocks], ids=[block.location for block in blocks]
    )


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """The working directory after the README's commands, with the files that the examples name."""
    directory = tmp_path_factory.mktemp("manual")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        run_workers_in_threads(monkeypatch)
        boxscore.synth("my/images", count=30)
        boxscore.synth("more", count=4, seed=1)
        boxscore.synth("my/older", count=4, seed=2)
        write_manual_graphs(directory)
        shutil.copytree("more/images", "new/images")
        shutil.copy("new/images/000000.jpg", "photo.jpg")
        shutil.copytree("more/images", "xray")
        Path("xray/labels.csv").write_text("patientId,x,y,width,height\n000000,10,20,30,40\n")
        shutil.make_archive("export", "zip", "my/images")
        for name in ("my/logos", "pets"):
            os.mkdir(name)
        Image.new("RGBA", (40, 30), "red").save("my/logos/red.png")
        for block in CODE_BLOCKS:
            if block.location.startswith("README") and block.language == "sh":
                run_shell_block(block.text)
        boxscore.export("runs/mine", out="theirs")
        for name, model in {"yolo": "mobilenetv2", "detr": "resnet18"}.items():
            shutil.copy(f"theirs/results/{model}.json", f"{name}.json")
        yield directory


def run_shell_block(text):
    for line in text.replace("\\\n", "").splitlines():
        arguments = shlex.split(line, comments=True)
        settings = parse_settings(arguments)
        if any(re.search(pattern, " ".join(arguments)) for pattern in PARSE_ONLY_PATTERNS.values()):
            assert settings or arguments[0] != "boxscore", line
            for path in re.findall(r"\b(?:scripts|jobs|benchmarks)/[\w./]+|\bcluster\S*\.yaml", line):
                assert (CHECKOUT / path).is_file()
        elif arguments:
            assert settings and arguments[0] == "boxscore", f"Add a pattern to PARSE_ONLY_PATTERNS: {line}"
            if arguments[1] == "train":  # keeps the run short, and avoids downloads
                for flag, value in {"--epochs": "1", "--size": "64"}.items():
                    index = arguments.index(flag) if flag in arguments else len(arguments)
                    arguments[index : index + 2] = [flag, value]  # a repeated flag is an error
                arguments += [f"--weights={name}=random" for name in settings.models]
            with patch.dict(PRESETS, SHALLOW_PRESETS):
                result = call_boxscore(*arguments[1:])
            assert result.returncode == 0, result.stderr


def parse_settings(arguments):
    """Return the settings of the boxscore command or job script in `arguments`, or None if there is none."""
    arguments = [
        part
        for argument in arguments
        for part in (
            ["boxscore", COMMAND_BY_JOB_SCRIPT[argument]] if argument in COMMAND_BY_JOB_SCRIPT else [argument]
        )
    ]
    for index, (program, command_name) in enumerate(pairwise(arguments)):
        if Path(program).name == "boxscore" and command_name in SETTINGS_BY_COMMAND:
            with patch.object(cli, "_print_result") as print_result:
                cli.cli.main(arguments[index + 1 :], standalone_mode=False)
            return print_result.call_args.args[1]
    return None


@pytest.mark.integration
@create_code_block_marker("sh")
def test_shell_examples_run(workspace, text):
    run_shell_block(text)


@pytest.mark.integration
@create_code_block_marker("python")
def test_python_examples_run(workspace, text):
    exec(text, {})


@pytest.mark.integration
@create_code_block_marker("sql")
def test_sql_examples_run(workspace, text):
    assert boxscore.query("runs/mine", text).num_columns


@create_code_block_marker("crontab")
def test_crontab_examples_parse(text):
    assert parse_settings(shlex.split(text.partition(">>")[0]))


@pytest.mark.integration  # resolving a timm name imports torch
@create_code_block_marker("yaml")
def test_yaml_examples_parse(text, tmp_path):
    values = yaml.safe_load(text)
    if values.get("kind") == "CronJob":
        [container] = values["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
        assert parse_settings(container["command"] + container["args"])
        return
    (tmp_path / "pipeline.yaml").write_text(text)
    settings = load_settings(
        SETTINGS_BY_COMMAND["score" if "run" in values else "train"], f"{tmp_path}/pipeline.yaml", {}
    )
    for name in values.get("presets", ()):
        assert resolve_preset(name, settings.presets).backbone


def test_every_example_has_a_tested_language():
    for block in CODE_BLOCKS:
        is_tested = block.language in ("sh", "crontab", "python", "sql", "yaml")
        assert is_tested or not re.search(r"(?m)^(boxscore|python|import) ", block.text), block.location


@pytest.mark.parametrize("page", [*PAGES, CHECKOUT / "CHANGELOG.md"], ids=get_page_name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in anchors, path


def test_the_architecture_page_names_existing_modules():
    paths = re.findall(r"`(\w+/[\w/]+\.py)`", (CHECKOUT / "docs/architecture.md").read_text())
    assert paths
    assert [path for path in paths if not ((PACKAGE / path).exists() or (CHECKOUT / path).exists())] == []


def test_the_settings_page_is_current():
    script = runpy.run_path(CHECKOUT / "scripts/settings_page.py")
    assert script["PAGE"].read_text() == script["render_page"](), "Run: python scripts/settings_page.py"


def read_reference_rows(page_name, heading=None):
    """Return the table rows of a reference page, or of one section, by each code span in the first cell."""
    text = (CHECKOUT / f"docs/reference/{page_name}.md").read_text()
    if heading:
        text = re.search(rf"(?ms)^#+ {re.escape(heading)}\n(.*?)(?=^#|\Z)", text)[1]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in re.findall(r"(?m)^\|.*", text)]
    return {name: cells for first_cell, *cells in rows for name in re.findall(r"`(.+?)`", first_cell)}


@pytest.mark.parametrize("table_name", [*sql.SCHEMAS, "detections"])
def test_the_reference_has_every_column_with_its_type(table_name):
    with sql.connect_sandboxed(None) as database:
        schema = database.sql(f"FROM {table_name}").to_arrow_table().schema
    rows = read_reference_rows("tables", table_name)
    assert sorted(rows) == sorted(schema.names)
    for field in schema:
        type_name, meaning = rows[field.name]
        if pa.types.is_list(field.type):
            assert type_name == "list", field.name
            assert all(
                f"`{member.name}`" in meaning for member in getattr(field.type.value_type, "fields", [])
            )
        elif pa.types.is_map(field.type):
            assert type_name == "map", field.name
        else:
            assert type_name == TYPE_NAMES.get(field.type, str(field.type)), field.name


def iter_reported_kinds(path):
    """Yield each literal or module constant that the source file `path` passes as a problem kind."""
    module_name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Call) and re.search(r"\b(Problem|skip_file)$", ast.unparse(node.func)):
            match node.args:
                case [_, ast.Constant(kind), *_]:
                    yield kind
                case [_, ast.Name(name), *_] if name.isupper():
                    yield getattr(import_module(module_name), name)


def test_the_reference_has_every_problem_kind():
    kinds = {
        *failures.RETRYABLE_KINDS,
        *failures.SKIPPED_IMAGE_KINDS,
        *ANNOTATION_PROBLEM_KINDS,
        *MODEL_PROBLEM_KINDS,
        *NEAR_DUPLICATE_KINDS,
        COPY_ACROSS_SPLITS,
        *(kind for _, kind, _ in unused._KINDS),
        *(kind for path in PACKAGE.rglob("*.py") for kind in iter_reported_kinds(path)),
    }
    assert sorted(read_reference_rows("problems")) == sorted(kinds)


def test_the_reference_has_every_format_in_order_of_precedence():
    assert tuple(read_reference_rows("formats", "Formats")) == FORMATS


def test_the_reference_has_every_key_of_the_model_card():
    assert sorted(read_reference_rows("models", "model.json")) == sorted(ModelCard.model_fields)


def test_the_reference_has_every_public_function_with_its_parameters():
    documented = {call.partition("(")[0]: call for call in read_reference_rows("python", "Functions")}
    assert sorted(documented) == sorted(boxscore.__all__)
    for name, call in documented.items():
        assert re.findall(r"[( ]\**(\w+)", call) == list(signature(getattr(boxscore, name)).parameters)


@pytest.mark.parametrize(
    "result_class",
    [Inspection, ExecutionResult, CheckResult, Ranking, ExportResult, ImportResult, SynthResult, Detection],
)
def test_the_reference_has_every_attribute_of_a_return_value(result_class):
    expected = getattr(result_class, "_fields", None) or [
        field.name.lstrip("_") for field in dataclasses.fields(result_class)
    ]
    assert sorted(read_reference_rows("python", result_class.__name__)) == sorted(expected)


def test_the_reference_has_the_exception_of_every_exit_status():
    expected = {
        name: value.exit_status
        for name, value in vars(errors).items()
        if isinstance(value, type) and "exit_status" in vars(value)
    }
    assert read_reference_rows("python", "Exceptions").keys() == expected.keys()
    page = (CHECKOUT / "docs/reference/exit-statuses.md").read_text()
    rows = re.findall(r"(?m)^\| (\d) \|.*\| `(\w+)` \|$", page)
    assert {name: int(status) for status, name in rows} == expected
