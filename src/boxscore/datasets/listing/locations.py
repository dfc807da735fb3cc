"""Present several dataset locations as one root directory."""

from collections.abc import Sequence
from itertools import permutations, takewhile
from typing import Any
from urllib.parse import urlsplit

from boxscore.errors import InputError
from boxscore.storage import Directory


class JoinedDirectory(Directory):
    """The closest common parent of several datasets. Each of them reads the keys below its prefix."""

    def __init__(self, roots: Sequence[Directory]) -> None:
        _validate_roots(roots)
        levels = zip(*(root.url.split("/") for root in roots), strict=False)
        parts = [level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels)]
        super().__init__("/".join(parts) or "/")
        self.roots_by_prefix = {"/".join(root.get_uri("").split("/")[len(parts) :]): root for root in roots}

    def __reduce__(self) -> tuple[Any, ...]:
        return JoinedDirectory, (list(self.roots_by_prefix.values()),)

    def read(self, key: str) -> bytes:
        for prefix, root in self.roots_by_prefix.items():
            if key.startswith(prefix):
                return root.read(key.removeprefix(prefix))
        raise FileNotFoundError(f"{self.get_uri(key)} is in none of the datasets")


def _validate_roots(roots: Sequence[Directory]) -> None:
    for root, other in permutations(roots, 2):
        if urlsplit(root.url)[:2] != urlsplit(other.url)[:2]:
            raise InputError(
                f"The datasets {root} and {other} are not on one file system or in one bucket. "
                "Copy one of them to the other's storage."
            )
        if root.contains_directory(other):
            raise InputError(f"The dataset {root} already contains {other}. Remove one of them.")
