"""Pair sidecar files, which contain one image's labels each and are fetched only with that image."""

from collections.abc import Callable, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.schemas import Problem
from boxscore.core.arrow import filter_rows
from boxscore.datasets.annotations.records import LABELS, Annotation, Labels, create_padded_table
from boxscore.datasets.listing.files import DatasetFiles
from boxscore.datasets.pairing.image_index import NO_IMAGE
from boxscore.datasets.paths import get_directories, strip_suffixes

UNPAIRED_DETAIL = "no image has this label file's name"


def pair_sidecars(
    files: DatasetFiles,
    listing: pa.Table,
    parse: Callable[[bytes], Annotation],
    names: Sequence[str] | None = None,
) -> Labels:
    """Pair the files in `listing` with images, by path or by the corresponding image `names`."""
    names = names or strip_suffixes(listing["path"]).to_pylist()
    rows = files.index.match_names(names, are_sidecars=True)
    paired, unpaired = filter_rows(listing, rows != NO_IMAGE), listing["path"].filter(rows == NO_IMAGE)
    directories = pc.unique(get_directories(paired["path"]))
    table = create_padded_table(
        LABELS,
        len(paired),
        row=rows[rows != NO_IMAGE],
        labels_version=paired["version"],
        annotation=paired["path"],
        annotation_bytes=paired["size"],
    )
    locations = format_examples([f"{directory or '.'}/" for directory in directories.to_pylist()])
    has_namesakes = files.index.has_candidates(pa.array(names, pa.string()).filter(rows == NO_IMAGE))
    namesake_detail = "the image with its name belongs to a label file in another directory, or to none"
    problems = [
        Problem(key, "no_image", "skipped", namesake_detail if has_namesake else UNPAIRED_DETAIL)
        for key, has_namesake in zip(unpaired.to_pylist(), has_namesakes.to_pylist(), strict=True)
    ]
    return Labels(table, f"{len(paired):,} files in {locations}", problems, parse)


def format_examples(names: Sequence[str], max_count: int = 3) -> str:
    return ", ".join(names[:max_count]) + (
        f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    )
