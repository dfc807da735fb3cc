"""boxscore imports only public names from other packages. ruff's rule for this (PLC2701) is in preview."""

import ast

import pytest
from support.command import CHECKOUT


def find_private_imports(source):
    """Return the dotted names that `source` imports from other packages and that have a private part."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return [
        name
        for name in names
        if not name.startswith("boxscore.")
        and any(part.startswith("_") and not part.endswith("__") for part in name.split("."))
    ]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import ray._private.worker", ["ray._private.worker"]),
        ("from torchvision.ops._utils import split", ["torchvision.ops._utils.split"]),
        ("def run():\n    from torch import _dynamo as dynamo", ["torch._dynamo"]),
        ("from __future__ import annotations\nfrom torch import __version__, nn", []),
        ("from boxscore.storage.disk import _escape_key", []),
    ],
)
def test_private_imports_are_detected(source, expected):
    assert find_private_imports(source) == expected


def test_the_source_imports_no_private_name():
    paths = list((CHECKOUT / "src").rglob("*.py"))
    assert paths
    assert {path: names for path in paths if (names := find_private_imports(path.read_bytes()))} == {}
