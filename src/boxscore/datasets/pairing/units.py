"""Infer the units of an annotation file's boxes from all of them, without opening an image."""

import numpy as np

from boxscore.datasets.annotations.records import Units
from boxscore.errors import InputError

_MAX_FRACTION = 1.5
"""The largest plausible coordinate in fractions, since a box may extend beyond the image."""
_MAX_OUTLIER_SHARE = 0.25


def infer_units(corners: np.ndarray, origin: str) -> tuple[Units, np.ndarray]:
    """Return the units of most `(N, 4)` `corners`, and an `(N,)` mask of the boxes in the other units.

    Raise `InputError` if both units are common.
    """
    is_pixels = corners.max(axis=1) > _MAX_FRACTION
    # A box such as (0, 0, 1, 1) fits both units.
    has_decimals = np.any([column != column.round() for column in corners.T], axis=0)
    is_fractions = (corners.max(axis=1) <= _MAX_FRACTION) & has_decimals
    pixel_count, fraction_count = is_pixels.sum(), is_fractions.sum()
    if min(pixel_count, fraction_count) > _MAX_OUTLIER_SHARE * (pixel_count + fraction_count):
        raise InputError(
            f"In {origin}, {pixel_count:,} boxes appear to be in pixels and {fraction_count:,} in fractions "
            "of the image size. Convert them to one unit, or set --box-units to pixels or fractions."
        )
    return ("fractions", is_pixels) if fraction_count > pixel_count else ("pixels", is_fractions)
