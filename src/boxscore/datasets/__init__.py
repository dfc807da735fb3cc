"""Read a dataset of images and labels, in any supported format, into a validated manifest.

`discover_source` runs the first three steps and returns a `Source`, without opening an image:

1. `listing/` lists the directory, bucket or ZIP file once.
2. `formats/` detects the annotation format and parses its files, with one module per format.
3. `pairing/` matches the labels and the split lists to the listed images.

`build_manifest` runs the rest:

4. `annotations/` validates each image's boxes against its size, and applies the rules in `classes.py`.
5. `manifest.py` builds one row per readable image, and reuses the unchanged rows of an earlier run.
6. `splits.py` assigns the splits that the dataset does not declare.

`discover_uri_source` returns a `Source` for a list of URIs instead.
`summary.py` formats the result for `inspect`, and `synthetic/` generates datasets for `synth`.
"""

from boxscore.datasets.classes import get_class_rules
from boxscore.datasets.discovery import discover_source
from boxscore.datasets.listing.archive import get_dataset_name, open_dataset_root
from boxscore.datasets.manifest import build_manifest, build_source_from_manifest, build_spilled_manifest
from boxscore.datasets.source import Source
from boxscore.datasets.summary import describe_image_counts
from boxscore.datasets.uri_list import discover_uri_source, is_uri_list

__all__ = [
    "Source",
    "build_manifest",
    "build_source_from_manifest",
    "build_spilled_manifest",
    "describe_image_counts",
    "discover_source",
    "discover_uri_source",
    "get_class_rules",
    "get_dataset_name",
    "is_uri_list",
    "open_dataset_root",
]
