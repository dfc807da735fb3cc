"""Conversion of settings fields to click options, with help text and shell completion."""

import glob
from typing import Any, Literal, get_args, get_origin

import click
from click.shell_completion import CompletionItem
from pydantic.fields import FieldInfo

from boxscore.errors import InputError
from boxscore.models.names import PRETRAINED_DETECTORS, list_trained_models
from boxscore.settings.base import LOCATION_VALIDATOR, flatten_annotation
from boxscore.settings.pipelines import list_builtin_pipelines
from boxscore.storage import Directory

ANY_PATH = click.Path(readable=False)  # enables file name completion, and also accepts URLs


def needs_pipeline(field: FieldInfo) -> bool:
    """Return whether `field` is a mapping, which a pipeline file can express and a flag cannot."""
    return any(get_origin(part) is dict for part in flatten_annotation(field))


def build_option(name: str, field: FieldInfo) -> click.Option:
    """Build the flag for `field`. pydantic converts its value, so flags and pipeline files behave alike."""
    flag_name, parts, choices = name.replace("_", "-"), flatten_annotation(field), get_choices(field)
    text = describe_setting(field).replace("`", "'")
    if bool in parts:
        return click.Option(
            [f"--{flag_name}/--no-{flag_name}"], multiple=True, callback=_get_single_value, help=text
        )
    return click.Option(
        [f"--{flag_name}"],
        type=click.Choice(choices) if choices else ANY_PATH if LOCATION_VALIDATOR in parts else None,
        metavar="N" if int in parts else "X" if float in parts else None,
        multiple=True,  # otherwise click keeps the last of several values
        callback=None if get_origin(field.annotation) is list else _get_single_value,
        shell_complete=_complete_model_names if name == "models" else None,
        help=text,
    )


def _get_single_value(context: click.Context, option: click.Parameter, values: tuple[Any, ...]) -> Any:
    if len(values) > 1 and not context.resilient_parsing:
        raise InputError(f"{option.opts[0]} is given {len(values)} times, and takes one value. Give it once.")
    return values[0] if values else None


def get_choices(field: FieldInfo) -> list[Any]:
    return [
        choice
        for part in flatten_annotation(field)
        if get_origin(part) is Literal
        for choice in get_args(part)
    ]


def describe_setting(field: FieldInfo) -> str:
    """Return the description of `field`, followed by its default if that is a plain value."""
    text = " ".join((field.description or "").split())
    default = ",".join(field.default) if isinstance(field.default, list) else field.default
    if isinstance(default, bool):
        default = "on" if default else None
    return f"{text} Default: {default}." if isinstance(default, str | int | float) and default != "" else text


def complete_data_or_pipeline(
    context: click.Context, _: click.Parameter, incomplete: str
) -> list[CompletionItem]:
    """Complete a file name, or a built-in pipeline if no file matches. bash cannot offer both."""
    pipeline_names = [name for name in list_builtin_pipelines() if name.startswith(incomplete)]
    if pipeline_names and not glob.glob(f"{glob.escape(incomplete)}*"):
        return [CompletionItem(name) for name in pipeline_names]
    return [CompletionItem(incomplete, type="file")]


def _complete_model_names(context: click.Context, _: click.Parameter, incomplete: str) -> list[str]:
    from boxscore.models.presets import PRESETS

    runs = map(Directory, context.params.get("run") or ())
    names = ["best", "all", *list_trained_models(runs)] if context.command.name == "score" else [*PRESETS]
    prefix = incomplete[: incomplete.rfind(",") + 1]
    return [
        prefix + name for name in [*names, *PRETRAINED_DETECTORS] if (prefix + name).startswith(incomplete)
    ]
