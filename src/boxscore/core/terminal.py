"""Tables as plain text for a terminal."""

from collections.abc import Container, Sequence

from rich.cells import cell_len

from boxscore.core.progress import truncate_text


def format_table(
    rows: Sequence[Sequence[str]], right_aligned: Container[int], max_cell_length: int = 160
) -> str:
    """Format `rows`, the first of which is the header. `right_aligned` contains column indices."""
    cells = [
        [escape_control_characters(truncate_text(cell, max_cell_length)) for cell in row] for row in rows
    ]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])

    def pad_cell(column: int, cell: str) -> str:
        padding = " " * (widths[column] - cell_len(cell))
        return padding + cell if column in right_aligned else cell + padding

    return "\n".join("  ".join(pad_cell(*cell) for cell in enumerate(row)).rstrip() for row in cells)


def escape_control_characters(text: str) -> str:
    """Replace control characters, which a terminal would interpret, with their escape sequences."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
