"""Messages and progress on standard error: progress bars on a terminal, and log lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_LOG_INTERVAL_SECONDS = 15
_MAX_LINE_LENGTH = 1000

_UpdateDisplay = Callable[[int, str], None]
"""Receives the number of completed units and a status text."""


def log_message(message: str) -> None:
    """Write `message` and a newline to standard error."""
    sys.stderr.write(f"{truncate_lines(message)}\n")  # rich prints this above any progress bars


def truncate_text(text: str, max_length: int) -> str:
    """Replace the middle of `text` with an ellipsis if it has more than `max_length` characters."""
    if len(text) <= max_length:
        return text
    return f"{text[: max_length // 2]}…{text[len(text) - (max_length - 1) // 2 :]}"


def truncate_lines(message: str) -> str:
    """Limit each line of a terminal message, which may quote a name of any length."""
    return "\n".join(truncate_text(line, _MAX_LINE_LENGTH) for line in message.split("\n"))


def format_rate(rate: float) -> str:
    """Format a number of units per second, with at least two significant digits."""
    return f"{rate:.2g}" if rate < 10 else f"{rate:,.0f}"


@contextmanager
def show_progress(
    stage: str, total: int, unit: str = "images", initial_count: int = 0
) -> Iterator[Callable[[int], None]]:
    """Display the rate and remaining time of `stage`. Yield a function that adds completed units."""
    start_time, completed_count = time.monotonic(), initial_count

    def add_completed(count: int) -> None:
        nonlocal completed_count
        completed_count += count
        rate = (completed_count - initial_count) / max(time.monotonic() - start_time, 1e-6)
        remaining_time = timedelta(seconds=round(max(total - completed_count, 0) / rate)) if rate else "?"
        status = f"{completed_count:,}/{total:,} {unit}, {format_rate(rate)}/s overall, {remaining_time} left"
        update_display(completed_count, status)

    display = _open_progress_bar(stage, total) if sys.stderr.isatty() else _open_progress_log(stage)
    with display as update_display:
        yield add_completed
    log_message(f"{stage}: {completed_count:,} {unit} in {time.monotonic() - start_time:.1f} s")


@contextmanager
def _open_progress_log(stage: str) -> Iterator[_UpdateDisplay]:
    last_log_time = time.monotonic()

    def update_display(completed_count: int, status: str) -> None:
        nonlocal last_log_time
        if time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            log_message(f"{stage}: {status}")

    yield update_display


@contextmanager
def _open_progress_bar(stage: str, total: int) -> Iterator[_UpdateDisplay]:
    display = _get_progress_display()
    task_id = display.add_task(stage, total=total, status="")
    display.start()
    try:
        yield lambda completed_count, status: display.update(
            task_id, completed=completed_count, status=status
        )
    finally:
        display.remove_task(task_id)
        if not display.tasks:
            display.stop()


@cache
def _get_progress_display() -> "Progress":
    """Return the display that all concurrent stages share."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    return Progress(
        TextColumn("{task.description}", markup=False),  # file and class names may contain brackets
        BarColumn(),
        TextColumn("{task.fields[status]}", markup=False),
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
    )
