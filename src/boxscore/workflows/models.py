"""`boxscore models`: a table of the names that `--models` accepts."""

from boxscore.core.terminal import format_table
from boxscore.models.names import PRETRAINED_DETECTORS
from boxscore.models.presets import PRESETS


def describe_models() -> str:
    preset_rows = [[name, preset.backbone, preset.head, preset.about] for name, preset in PRESETS.items()]
    pretrained_rows = [[name, "", "", about] for name, (_, about) in PRETRAINED_DETECTORS.items()]
    return format_table(
        [["name", "backbone", "head", "about"], *preset_rows, *pretrained_rows], right_aligned=[]
    )
