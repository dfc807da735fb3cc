"""Classify the licence of a model's initial weights."""

import re

_PERMISSIVE = re.compile(r"(apache|mit|bsd|isc|unlicense|cc0)\b.*|cc-by-[\d.]+")


def describe_restriction(licence: str | None) -> str | None:
    """Return a clause on what `licence` restricts, or None if it is permissive or not stated."""
    if not licence or _PERMISSIVE.fullmatch(licence.lower()):
        return None
    if re.search(r"\bnc\b|non-?commercial", licence.lower()):
        return "forbids commercial use"
    return "may restrict its use or distribution"
