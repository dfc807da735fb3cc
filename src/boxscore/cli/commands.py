"""The commands. Each takes its flags from its settings class, and runs through `workflows.dispatch`."""

import signal
import sys
import traceback
from typing import Any, NoReturn, get_origin

import click
from click.core import ParameterSource
from pydantic.fields import FieldInfo
from pydantic_core import to_json

import boxscore
from boxscore.artifacts.results import ExecutionResult, describe_outcome, get_result
from boxscore.cli.flags import ANY_PATH, build_option, complete_data_or_pipeline, needs_pipeline
from boxscore.core.progress import log_message
from boxscore.errors import BoxscoreError, InputError, ModelsFailedError
from boxscore.settings.base import Settings
from boxscore.workflows.dispatch import (
    SETTINGS_BY_COMMAND,
    get_function_name,
    is_execution,
    resolve_settings,
    run_command,
)

POSITIONAL_ARGUMENTS = {
    "promote": ["run"],
    "import": ["file"],
    "report": ["results"],
    "query": ["results", "sql"],
    "export": ["results"],
    "schema": ["results"],
    "synth": ["out"],
}
"""The settings that are positional arguments. The other commands take a dataset or a pipeline file."""
_DATA_OR_PIPELINE = click.Argument(
    ["targets"], nargs=-1, metavar="[DATA... | PIPELINE.yaml]", shell_complete=complete_data_or_pipeline
)
_JSON_FLAG = click.Option(
    ["--json", "as_json"],
    is_flag=True,
    help="Print the result as one line of JSON, also if the command fails.",
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="boxscore")
def cli() -> None:
    """Train and compare object detectors on your dataset, then run the best one on new images."""


@cli.command("models")
def print_models() -> None:
    """List the presets and pretrained detectors that --models accepts."""
    from boxscore.workflows.models import describe_models

    click.echo(describe_models())


def _build_command(command_name: str) -> click.Command:
    """Build a click command whose help is the summary line of the public function `command_name`."""

    @click.pass_context
    def execute_command(
        context: click.Context, /, targets: tuple[str, ...] = (), as_json: bool = False, **values: Any
    ) -> None:
        # Only explicit flags override a pipeline file; click's defaults must not.
        given_names = [
            name for name in values if context.get_parameter_source(name) is ParameterSource.COMMANDLINE
        ]
        overrides = {name: values[name] for name in given_names}
        target, more_data = next(iter(targets), None), targets[1:]
        settings = resolve_settings(command_name, target, overrides, more_data)
        _print_result(command_name, settings, as_json=as_json)

    settings_class, positional = SETTINGS_BY_COMMAND[command_name], POSITIONAL_ARGUMENTS.get(command_name, [])
    fields = settings_class.model_fields
    # A command's own settings precede the inherited ones in --help.
    sorted_names = sorted(fields, key=lambda name: name not in settings_class.__annotations__)
    flag_names = [
        name for name in sorted_names if name not in positional and not needs_pipeline(fields[name])
    ]
    arguments = [_build_argument(name, fields[name]) for name in positional] or [_DATA_OR_PIPELINE]
    flags = [build_option(name, fields[name]) for name in flag_names]
    if is_execution(command_name):
        flags.append(_JSON_FLAG)
    summary = getattr(boxscore, get_function_name(command_name)).__doc__.partition("\n")[0].replace("`", "'")
    return click.Command(command_name, params=[*arguments, *flags], callback=execute_command, help=summary)


def _build_argument(name: str, field: FieldInfo) -> click.Argument:
    value_count = -1 if get_origin(field.annotation) is list else 1
    return click.Argument([name], type=ANY_PATH, nargs=value_count, required=True)


def _print_result(command_name: str, settings: Settings, *, as_json: bool) -> None:
    result = run_command(command_name, settings)
    if not as_json:
        click.echo(str(result))
    elif isinstance(result, str):  # a dry run
        _print_json(ExecutionResult(command=command_name).to_dict() | {"plan": result})
    else:
        _print_json(result.to_dict())


def _print_json(values: dict[str, Any]) -> None:
    click.echo(to_json(values, inf_nan_mode="null"))


for _command_name in SETTINGS_BY_COMMAND:
    cli.add_command(_build_command(_command_name))


def main(arguments: list[str] | None = None) -> None:
    """Run the command line, and convert expected errors to one message and an exit status."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a stopped job cleans up as Ctrl-C does
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        sys.exit(cli.main(arguments, prog_name="boxscore", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
        _exit_with_result(InputError(error.format_message()), arguments)
    except click.Abort as error:
        click.echo("Aborted!", err=True)
        _exit_with_result(error.__cause__ or error, arguments)
    except (BoxscoreError, MemoryError, OSError) as error:
        if isinstance(error, ModelsFailedError) and "--json" not in arguments:
            click.echo(str(error.result))
        log_message(f"boxscore: {describe_outcome(error)['reason']}")
        _exit_with_result(error, arguments)
    except Exception as error:
        traceback.print_exc()
        _exit_with_result(error, arguments)


def _exit_with_result(error: BaseException, arguments: list[str]) -> NoReturn:
    """Exit with the status of `error`. `--json` is read from `arguments`, whose parsing may have failed."""
    result = get_result(error) or ExecutionResult(
        command=next(iter(arguments), ""), **describe_outcome(error)
    )
    if "--json" in arguments and is_execution(result.command):
        _print_json(result.to_dict())
    sys.exit(result.exit_status)
