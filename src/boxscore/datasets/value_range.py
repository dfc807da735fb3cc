"""Selection of the mapping to 8 bits for high-bit-depth and multi-band training images."""

import pyarrow as pa
import pyarrow.compute as pc

from boxscore.core.images import measure_value_range
from boxscore.core.progress import log_message
from boxscore.core.samples import ValueRange, merge_value_ranges
from boxscore.datasets.failures import describe_read_failure
from boxscore.datasets.loader import ImageLoader, LoadedImage
from boxscore.errors import BoxscoreError
from boxscore.storage import Directory

_MAX_SAMPLED_IMAGES = 200


def select_value_range(root: Directory, train_rows: pa.Table) -> ValueRange | None:
    """Return the range of the first PNG and TIFF files in `train_rows`, or None if all of them are 8-bit.

    `train_rows` are ordered by content hash, so the sample is random and reproducible.
    """
    images = train_rows.select(["image"])
    images = images.filter(pc.match_substring_regex(images["image"], r"(?i)\.(png|tiff?)$"))
    entries, ranges = images[:_MAX_SAMPLED_IMAGES].to_pylist(), []
    for entry, image in zip(entries, ImageLoader(root).prefetch_images(entries), strict=True):
        result = image.load(measure_value_range)
        if isinstance(result, LoadedImage):
            ranges += [result.decoded] if result.decoded else []
        elif isinstance(result.error, OSError):  # skipping the image would change the range
            raise BoxscoreError(describe_read_failure(root.get_uri(entry["image"]), result.error))
    if value_range := merge_value_ranges(ranges):
        log_message(f"Sample values from {value_range[0]:g} to {value_range[1]:g} are mapped to 8 bits.")
    return value_range
