"""Generate the tables of docs/settings.md from the settings classes: python scripts/settings_page.py"""

from pathlib import Path
from typing import get_origin

from pydantic.fields import FieldInfo

from boxscore.cli.commands import POSITIONAL_ARGUMENTS
from boxscore.cli.flags import describe_setting, get_choices, needs_pipeline
from boxscore.settings.base import LOCATION_VALIDATOR, Settings, flatten_annotation
from boxscore.settings.data import DataSettings
from boxscore.settings.presets import Preset, RateDrop, Recipe
from boxscore.settings.ranking import OutputSettings, RankSettings
from boxscore.workflows.dispatch import SETTINGS_BY_COMMAND

PAGE = Path(__file__).parents[1] / "docs/settings.md"
MARKER = "<!-- scripts/settings_page.py writes what lies between these marks. -->"
SHARED_TITLES = {DataSettings: "Data", RankSettings: "Ranking", OutputSettings: "Output"}
NESTED_KEY_PATHS = {
    Preset: "presets.NAME",
    Recipe: "presets.NAME.recipe",
    RateDrop: "presets.NAME.recipe.rate_drop",
}
TYPE_NAMES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    LOCATION_VALIDATOR: "path or URL",
    str: "string",
}
CONSTRAINT_SYMBOLS = {"ge": "≥", "gt": ">", "le": "≤"}


def render_page() -> str:
    before, _, after = PAGE.read_text().split(MARKER)
    sections = [
        *map(render_command_section, SETTINGS_BY_COMMAND),
        *map(render_shared_section, SHARED_TITLES),
        *map(render_nested_section, NESTED_KEY_PATHS),
    ]
    return "\n\n".join([before + MARKER, *sections, MARKER + after])


def render_command_section(command_name: str) -> str:
    groups = [group for group in SHARED_TITLES if issubclass(SETTINGS_BY_COMMAND[command_name], group)]
    usage = f"`boxscore {command_name} {' '.join(POSITIONAL_ARGUMENTS.get(command_name, ['data'])).upper()}`"
    links = ", ".join(f"[{SHARED_TITLES[group]}](#{SHARED_TITLES[group].lower()})" for group in groups)
    introduction = f"{usage} also takes these settings: {links}." if groups else usage
    return render_section(command_name, introduction, SETTINGS_BY_COMMAND[command_name], *groups)


def render_shared_section(group: type[Settings]) -> str:
    command_names = ", ".join(
        f"`{command_name}`"
        for command_name in SETTINGS_BY_COMMAND
        if issubclass(SETTINGS_BY_COMMAND[command_name], group)
    )
    return render_section(SHARED_TITLES[group], f"These settings apply to {command_names}.", group)


def render_nested_section(settings: type[Settings]) -> str:
    introduction = str(settings.__doc__).partition("\n")[0]
    return render_section(
        settings.__name__,
        f"{introduction} In a pipeline file, its keys are nested under `{NESTED_KEY_PATHS[settings]}`.",
        settings,
    )


def render_section(
    title: str, introduction: str, settings: type[Settings], *shared_groups: type[Settings]
) -> str:
    rows = [
        f"| `{name}` | {describe_value(field)} | {describe_setting(field)} |"
        for name, field in settings.model_fields.items()
        if not any(name in group.model_fields for group in shared_groups)
    ]
    return "\n".join(
        [f"## {title}", "", introduction, "", "| setting | value | description |", "|---|---|---|", *rows]
    )


def describe_value(field: FieldInfo) -> str:
    parts = flatten_annotation(field)
    if choices := get_choices(field):
        return ", ".join(f"`{choice}`" for choice in choices)
    if needs_pipeline(field) or not (
        type_name := next((TYPE_NAMES[type_name] for type_name in TYPE_NAMES if type_name in parts), None)
    ):
        return "mapping"
    if any(get_origin(part) in (list, tuple) for part in parts):
        return f"list of {type_name}"
    constraints = [
        f"{symbol} {getattr(part, name)}"
        for part in parts
        for name, symbol in CONSTRAINT_SYMBOLS.items()
        if hasattr(part, name)
    ]
    return ", ".join([type_name, *constraints])


if __name__ == "__main__":
    PAGE.write_text(render_page())
