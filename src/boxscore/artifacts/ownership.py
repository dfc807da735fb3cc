"""The rule that boxscore replaces or deletes only files that it wrote.

A file's name proves nothing, so each kind of output has a signature in its content, and the module that
writes it provides the predicate that recognises it. Unlike a list of written keys, a signature cannot be
lost in a crash, and it does not apply to another file that is later stored under the same key.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from boxscore.errors import InputError
from boxscore.storage import Directory

SignatureCheck = Callable[[Directory, str], bool]
"""Return whether boxscore wrote the file at a key. Raise `FileNotFoundError` if there is none."""

_MAX_CONCURRENT_READS = 8


def find_foreign_files(directory: Directory, keys: Iterable[str], has_signature: SignatureCheck) -> list[str]:
    """Return those of `keys` that exist in `directory` and that boxscore did not write."""

    def is_foreign(key: str) -> bool:
        try:
            return not has_signature(directory, key)
        except (FileNotFoundError, NotADirectoryError):
            return False
        except IsADirectoryError:
            return True

    keys = list(keys)
    with ThreadPoolExecutor(_MAX_CONCURRENT_READS) as pool:
        return [key for key, foreign in zip(keys, pool.map(is_foreign, keys), strict=True) if foreign]


def require_replaceable(directory: Directory, keys: Iterable[str], has_signature: SignatureCheck) -> None:
    """Raise `InputError` if writing any of `keys` would replace a file that boxscore did not write."""
    if foreign_keys := find_foreign_files(directory, keys, has_signature):
        raise InputError(
            f"{directory.get_uri(foreign_keys[0])} was not written by boxscore, and would be lost. "
            "Move it, or specify a different output directory."
        )


def remove_own_files(directory: Directory, keys: Iterable[str], has_signature: SignatureCheck) -> None:
    """Delete, in order, those of `keys` that boxscore wrote, and each parent directory that becomes empty."""
    keys = list(keys)
    foreign_keys = set(find_foreign_files(directory, keys, has_signature))
    for key in keys:
        if key not in foreign_keys:
            directory.remove_key(key)
            if directory.is_local and "/" in key:
                with suppress(OSError):
                    Path(directory.get_uri(key)).parent.rmdir()
