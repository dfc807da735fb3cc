"""The command line."""

from boxscore.cli.commands import main

__all__ = ["main"]
