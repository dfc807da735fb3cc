"""Compute the box that encloses a COCO segmentation: polygons, or a run-length encoded mask."""

from typing import Any

import numpy as np

from boxscore.datasets.annotations.shapes import MISSING_BOX, compute_enclosing_box


def compute_segmentation_box(segmentation: Any) -> list[float]:
    """Return the `xyxy` box that encloses `segmentation`, or NaNs if it is empty or malformed."""
    try:
        if isinstance(segmentation, dict):
            return _compute_mask_box(segmentation["counts"], height=segmentation["size"][0])
        return compute_enclosing_box(np.concatenate([np.ravel(polygon) for polygon in segmentation]))
    except (LookupError, OverflowError, TypeError, ValueError):
        return MISSING_BOX


def _compute_mask_box(counts: list[int] | str, height: int) -> list[float]:
    """Return the box of a mask whose runs alternate between background and object, column by column."""
    if height <= 0:
        return MISSING_BOX
    lengths = np.array(_decompress_counts(counts) if isinstance(counts, str) else counts, np.int64)
    ends, lengths = np.cumsum(lengths)[1::2], lengths[1::2]
    first_x, first_y = np.divmod((ends - lengths)[lengths > 0], height)
    last_x, last_y = np.divmod(ends[lengths > 0] - 1, height)
    # A run that continues in the next column touches both the bottom and the top edge.
    ymin, ymax = (0, height) if (first_x < last_x).any() else (first_y.min(), last_y.max() + 1)
    return [float(value) for value in (first_x.min(), ymin, last_x.max() + 1, ymax)]


def _decompress_counts(text: str) -> list[int]:
    """Decode signed variable-length integers, of 5 bits and a continuation bit per character.

    From the fourth on, each is the difference from the run length two positions earlier.
    """
    lengths: list[int] = []
    value = bit_count = 0
    for character in text:
        has_continuation, bits = divmod(ord(character) - ord("0"), 32)
        value, bit_count = value + (bits << bit_count), bit_count + 5
        if not has_continuation:
            signed = value - 2**bit_count if bits >= 16 else value
            lengths.append(signed + (lengths[-2] if len(lengths) > 2 else 0))
            value = bit_count = 0
    return lengths
