"""Optional dependencies, which only some models require."""

from contextlib import suppress
from importlib.util import find_spec

from boxscore.errors import InputError


def require_extra(extra: str, module: str, model_name: str) -> None:
    """Raise `InputError` if `module`, which the package extra `extra` installs, is missing."""
    with suppress(ModuleNotFoundError):  # raised when a submodule's package is missing too
        if find_spec(module):
            return
    raise InputError(
        f"{model_name} requires the module {module}. Install it with: pip install 'boxscore[{extra}]'"
    )
