"""Read Caltech-101: `annotation_0001.mat` has the box of `image_0001.jpg`, whose directory is its class."""

import io
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from boxscore.core.arrow import with_column
from boxscore.datasets.annotations.records import Annotation, Labels, UnreadableLabelsError
from boxscore.datasets.annotations.shapes import create_object
from boxscore.datasets.listing.files import DatasetFiles
from boxscore.datasets.pairing.sidecars import pair_sidecars
from boxscore.datasets.paths import get_basename, get_parent

FILE_DESCRIPTION = "Caltech's annotation_0001.mat files"

# The annotation directories whose names differ from those of their image directories.
_IMAGE_DIRECTORIES = {
    "Airplanes_Side_2": "airplanes",
    "Faces_2": "Faces",
    "Faces_3": "Faces_easy",
    "Motorbikes_16": "Motorbikes",
}


def find_files(files: DatasetFiles) -> pa.Table:
    listing = files.list_label_files(".mat")
    return listing.filter(pc.match_substring_regex(listing["path"], r"(?i)(^|/)annotation_\d+\.mat$"))


def read_labels(files: DatasetFiles, format_files: pa.Table) -> Labels:
    labels = pair_sidecars(
        files, format_files, Parser(), [*map(_get_image_name, format_files["path"].to_pylist())]
    )
    class_names = [
        get_basename(get_parent(image))
        for image in files.index.get_keys(labels.table["row"].to_numpy()).to_pylist()
    ]
    if len(set(class_names)) == 1:
        class_names = [files.get_default_class(class_names[0])] * len(class_names)
    labels.table = with_column(labels.table, "implied_class", pa.array(class_names, pa.string()))
    return labels


def _get_image_name(key: str) -> str:
    directory = get_basename(get_parent(key))
    return f"{_IMAGE_DIRECTORIES.get(directory, directory)}/image_{key.rpartition('_')[2][: -len('.mat')]}"


@dataclass(frozen=True)
class Parser:
    def __call__(self, data: bytes) -> Annotation:
        from scipy.io import loadmat

        try:
            coordinates = loadmat(io.BytesIO(data), variable_names=["box_coord"])["box_coord"]
            boxes = np.asarray(coordinates, float).reshape(-1, 4).tolist()
        except Exception as error:  # SciPy has no single exception type for a damaged file
            raise UnreadableLabelsError(f"it is not a MATLAB file with a box_coord ({error!r})") from None
        objects, flaws = [], []
        for top, bottom, left, right in boxes:
            if left == right or top == bottom:  # a box surrounds the image's subject, so a line is an error
                flaws.append(f"the box ({left:g}, {top:g}, {right:g}, {bottom:g}) has no area")
            else:
                objects.append(create_object(None, (left, top, right, bottom)))
        return Annotation(objects, "pixels_from_one", flaws=flaws)
