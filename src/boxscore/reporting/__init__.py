"""Render `report.html`, a self-contained page, from the stored tables."""

from boxscore.reporting.page import write_report

__all__ = ["write_report"]
