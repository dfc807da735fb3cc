"""Read MOTChallenge ground truth: `gt/gt.txt` has the boxes of the numbered frames in `img1/`.

A row has a frame, a track id, `xywh` pixels from 1, and 0 for a box to ignore. From MOT16 on, a class id and
a visibility follow. MOT15 has three world coordinates there.
"""

import re
from functools import partial

import pyarrow.compute as pc

from boxscore.datasets.annotations.records import Labels
from boxscore.datasets.annotations.shapes import Object, create_object, parse_number
from boxscore.datasets.listing.files import DatasetFiles, File
from boxscore.datasets.pairing.annotation_files import AnnotationFile, build_box_table, merge_annotation_files
from boxscore.datasets.paths import get_basename
from boxscore.errors import InputError

FILE_DESCRIPTION = "MOTChallenge's gt/gt.txt"


def find_files(files: DatasetFiles) -> list[File]:
    paths = files.list_label_files(".txt")["path"]
    keys = paths.filter(pc.match_substring_regex(paths, r"(^|/)gt/gt\.txt$")).to_pylist()
    return [*map(files.get_label_file, keys)]


def read_labels(files: DatasetFiles, format_files: list[File]) -> Labels:
    files.mark_used(*files.find_metadata_files(r"seqinfo\.ini"))
    return merge_annotation_files(files, files.parse_files(format_files, partial(_parse_file, files)))


def _parse_file(files: DatasetFiles, file: File) -> AnnotationFile:
    directory = f"{file.key.removesuffix('gt/gt.txt')}img1/"
    images = files.index.get_keys(files.index.find_rows(f"^{re.escape(directory)}")).to_pylist()
    images_by_frame = {
        int(stem): image for image in images if (stem := get_basename(image).partition(".")[0]).isdecimal()
    }
    # A frame without a row is background.
    objects: dict[str, list[Object]] = {image: [] for image in images_by_frame.values()}
    origin = 1 if files.settings.pixel_origin is None else files.settings.pixel_origin
    for frame, _, left, top, width, height, *others in _parse_rows(file):
        box = create_object(
            f"{others[1]:.0f}" if len(others) in (2, 3) and others[1] >= 0 else None,
            (left, top, left + width - origin, top + height - origin),
            ignore=others[:1] == [0],
        )
        objects.setdefault(images_by_frame.get(int(frame), f"{directory}{frame:06.0f}"), []).append(box)
    return AnnotationFile(
        file, [*objects], build_box_table(objects.values()), "pixels_from_one", implied_class=""
    )


def _parse_rows(file: File) -> list[list[float]]:
    """Return the rows' numbers. Raise `InputError` for an invalid row, whose frame would lose an object."""
    rows: list[list[float]] = []
    for line_number, line in enumerate(file.text.splitlines(), 1):
        row = [*map(parse_number, line.partition("#")[0].replace(",", " ").split())]
        if row and (len(row) < 6 or not row[0].is_integer() or (rows and len(row) != len(rows[0]))):
            raise InputError(
                f"Line {line_number} of {file}, {line[:60]!r}, is not a MOT row such as "
                "'1,7,11,21,40,40,1,1,0.5', as long as the first row. Correct or remove it."
            )
        rows += [row] if row else []
    if not rows:
        raise InputError(f"{file} has no rows. Restore or remove it.")
    return rows
