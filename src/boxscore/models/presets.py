"""The built-in presets, and the resolution of a name in `--models` to a preset."""

import difflib
import re
from typing import Any

from boxscore.core.extras import require_extra
from boxscore.errors import InputError
from boxscore.models.classic.presets import CLASSIC_PRESETS
from boxscore.models.names import create_unknown_model_error
from boxscore.models.registry import ARCHITECTURES, HEAD_NAMES, import_class
from boxscore.models.transformer.checkpoints import is_checkpoint, resolve_checkpoint_preset
from boxscore.models.transformer.families import TRANSFORMER_PRESETS
from boxscore.settings.presets import Preset, Recipe

PRESETS = {
    "mobilenetv2": Preset(backbone="mobilenetv2_100.ra_in1k", about="small and quick on CPUs"),
    "mobilenetv3": Preset(backbone="mobilenetv3_large_100.ra_in1k", about="small, with channel attention"),
    "mobilenetv4": Preset(backbone="mobilenetv4_conv_small.e2400_r224_in1k", about="the quickest"),
    "resnet18": Preset(backbone="resnet18.a1_in1k", about="a small residual network"),
    "resnet50": Preset(backbone="resnet50.a1_in1k", about="a larger residual network"),
    "xception": Preset(backbone="xception41.tf_in1k", about="the aligned Xception, of 41 layers"),
    "dinov2": Preset(
        backbone="vit_small_patch14_dinov2.lvd142m",
        recipe=Recipe.from_values({"learning_rate": 3e-3, "backbone_rate": 0.02, "first_scale": 1}),
        about="a self-supervised transformer: accurate, and slow on CPUs",
    ),
    **TRANSFORMER_PRESETS,
    **CLASSIC_PRESETS,
}


def resolve_preset(name: str, user_presets: dict[str, Preset]) -> Preset:
    """Return the validated preset for `name`, with all options and the backbone's weight tag filled in."""
    presets = PRESETS | user_presets
    preset = _merge_base_preset(name, presets.get(name) or Preset(backbone=name))
    backbone = PRESETS[preset.backbone].backbone if preset.backbone in PRESETS else preset.backbone
    if is_checkpoint(backbone):
        return resolve_checkpoint_preset(name, preset.model_copy(update={"backbone": backbone}))
    if all(backbone != builtin.backbone for builtin in PRESETS.values()):
        backbone = _resolve_timm_name(backbone, list(presets))
    return preset.model_copy(update={"backbone": backbone, "options": _resolve_options(name, preset)})


def _merge_base_preset(name: str, preset: Preset) -> Preset:
    """Fill the unset fields of `preset` from the built-in preset that `preset.like` names."""
    if preset.like is None:
        return preset
    if preset.like not in PRESETS:
        raise InputError(
            f"presets.{name}.like={preset.like!r} is not a built-in preset. "
            f"Valid values: {', '.join(PRESETS)}."
        )
    base, overrides = PRESETS[preset.like], preset.model_dump(exclude_unset=True)
    options = base.options if overrides.get("head", base.head) == base.head else {}
    recipe = base.recipe.model_dump() | overrides.get("recipe", {})
    return Preset.from_values(
        base.model_dump() | overrides | {"recipe": recipe, "options": options | preset.options}
    )


def _resolve_options(name: str, preset: Preset) -> dict[str, Any]:
    """Validate the head's options and add their defaults, so that stored models survive a changed default."""
    if preset.head not in HEAD_NAMES:
        raise InputError(
            f"presets.{name}.head={preset.head!r} is unknown. Valid values: {', '.join(HEAD_NAMES)}."
        )
    architecture = ARCHITECTURES[preset.head]
    if architecture.extra:
        require_extra(*architecture.extra, name)
    if architecture.options:
        options_class = import_class(architecture.options)
        return options_class.from_values(preset.options, origin=f"the options of {name}").model_dump()
    if preset.options:
        raise InputError(
            f"presets.{name}.options is set, but head={preset.head!r} has no options. Remove it."
        )
    return {}


def _resolve_timm_name(name: str, presets: list[str]) -> str:
    """Append the tag of timm's default weights to `name`, unless it has a tag."""
    # No timm name has a capital or a hyphen before its tag, so reject a misspelt preset before the import.
    if not re.fullmatch(r"[a-z0-9_]+", name.partition(".")[0]) and difflib.get_close_matches(
        name.lower(), presets, n=1
    ):
        raise create_unknown_model_error(name, presets, ())
    import timm

    tagged_names = timm.list_pretrained()
    if name in tagged_names:
        return name
    if name in timm.list_models():
        tag = getattr(timm.models.get_pretrained_cfg(name), "tag", None)
        return f"{name}.{tag}" if tag else name
    raise create_unknown_model_error(name, presets, timm.list_models())
