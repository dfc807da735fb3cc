"""The one YAML loader, for pipeline files, YOLO's `data.yaml` and `settings.yaml`."""

from dataclasses import dataclass
from typing import Any

import yaml

from boxscore.errors import InputError

MAX_DEPTH = 64
MAX_ALIAS_EXPANSION = 1_000_000
"""The number of nodes and characters that all aliases of a document may add to it."""


def load_yaml(content: bytes | str, source: str, *, scalars_as_text: bool = False) -> Any:
    """Parse `content`, or raise an `InputError` that names the file `source`.

    Duplicate keys, nesting beyond `MAX_DEPTH` and aliases beyond `MAX_ALIAS_EXPANSION` are errors. With
    `scalars_as_text`, values such as `no` and `01` stay strings.
    """
    loader = yaml.BaseLoader if scalars_as_text else yaml.SafeLoader
    try:
        _validate_size(content)
        _validate_unique_keys(yaml.compose(content, loader))
        return yaml.load(content, loader)
    except (yaml.YAMLError, ValueError) as error:  # ValueError: a scalar such as the date 2027-13-45
        raise InputError(f"{source} is not valid YAML: {' '.join(str(error).split())}") from None


@dataclass
class _Extent:
    """A node's size and depth with all aliases expanded."""

    anchor: str | None
    size: int = 1
    depth: int = 1


def _validate_size(content: bytes | str) -> None:
    """Measure the document from the parser's events, which takes no recursion and expands no alias."""
    stack, anchored, alias_expansion = [_Extent(None)], dict[str | None, _Extent](), 0
    for event in yaml.parse(content, yaml.BaseLoader):
        match event:
            case yaml.CollectionStartEvent():
                stack.append(_Extent(event.anchor))
                extent = _Extent(None, size=0, depth=0)
            case yaml.CollectionEndEvent():
                extent = stack.pop()
            case yaml.ScalarEvent():
                extent = _Extent(event.anchor, size=1 + len(event.value), depth=0)
            case yaml.AliasEvent() if event.anchor in anchored:
                extent = anchored[event.anchor]
                alias_expansion += extent.size
            case yaml.AliasEvent():
                raise ValueError(f"the alias *{event.anchor} is undefined or inside its own anchor.")
            case _:
                continue
        if len(stack) - 1 + extent.depth > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep. Flatten it.")
        if alias_expansion > MAX_ALIAS_EXPANSION:
            raise ValueError(f"its aliases expand to over {MAX_ALIAS_EXPANSION:,} characters. Use fewer.")
        anchored[extent.anchor] = extent
        stack[-1].size += extent.size
        stack[-1].depth = max(stack[-1].depth, extent.depth + 1)


def _validate_unique_keys(node: yaml.Node | None) -> None:
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _validate_unique_keys(item)
    elif isinstance(node, yaml.MappingNode):
        key_lines: dict[str, int] = {}
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                line = key.start_mark.line + 1
                if key.value in key_lines:
                    raise ValueError(
                        f"the key {key.value!r} is given twice, in lines {key_lines[key.value]} and {line}. "
                        "Merge the two values, or remove one."
                    )
                key_lines[key.value] = line
            _validate_unique_keys(value)
