"""Parse numbers with the decimal marks and thousands separators of any locale."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from boxscore.datasets.listing.files import File
from boxscore.errors import InputError
from boxscore.settings.data import DecimalMark

NUMBER = "'?[-+\u2212]?[.,]?[0-9][0-9.,' \u00a0\u202f\u2019]*([eE][-+]?[0-9]+)?( ?px)?"
FOUR_NUMBERS = r"\d[\s,;]+([-\d.]+[\s,;]+){2}[\d.]"
"""Part of a cell that contains a whole box."""

_PLAIN = r"^-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_PADDING = "^\\+|px$|[' \u00a0\u202f\u2019]"


def is_numeric(column: pa.Array) -> bool:
    """Return whether most of the non-empty cells are numbers."""
    numbers = pc.match_substring_regex(column, f"^(?:{NUMBER})$").true_count
    return numbers > pc.not_equal(column, "").true_count / 2


def parse_numbers(
    file: File, columns: list[pa.Array], decimal_mark: DecimalMark | None, *, prefer_point: bool = False
) -> np.ndarray:
    """Return `columns` as a float array of shape `(rows, columns)`, with NaN for non-numeric cells.

    Without `decimal_mark`, infer it from the cells. If they fit both marks, `prefer_point` reads 40.125 as a
    decimal fraction; otherwise raise `InputError`.
    """
    cells = pc.replace_substring_regex(pc.utf8_normalize(pa.concat_arrays(columns), "NFKC"), _PADDING, "")
    cells = pc.replace_substring(cells, "\u2212", "-")
    grouped = {mark: pc.match_substring_regex(cells, rf"^-?[1-9]\d?[{mark}]\d{{3}}$") for mark in ".,"}
    decimal_marks = [
        mark
        for mark in ".,"
        if pc.and_not(
            pc.match_substring_regex(cells, rf"^[-\d.,]*[{mark}]\d+([eE][-+]?\d+)?$"), grouped[mark]
        ).true_count
    ]
    if decimal_mark:
        decimal_marks, separator = (["."], ",") if decimal_mark == "point" else ([","], ".")
        cells = pc.replace_substring_regex(cells, rf"[{separator}](\d{{3}})\b", r"\1")
        cells = pc.if_else(pc.match_substring(cells, separator), "", cells)
    elif prefer_point and not decimal_marks and not grouped[","].true_count:
        decimal_marks = ["."]
    for mark in ".,":
        if not decimal_marks and grouped[mark].true_count:
            raise InputError(
                f"In {file}, {cells.filter(grouped[mark])[0]} may have a decimal mark or a thousands "
                "separator. Set --decimal-mark to point or comma."
            )
        if mark not in decimal_marks:
            cells = pc.replace_substring_regex(cells, rf"^(-?\d{{1,2}})[{mark}](\d{{3}}([.,]|$))", r"\1\2")
    cells = pc.replace_substring(cells, ",", ".")
    numbers = pc.if_else(pc.match_substring_regex(cells, _PLAIN), cells, "nan").cast(pa.float64())
    return numbers.to_numpy().reshape(len(columns), -1).T
