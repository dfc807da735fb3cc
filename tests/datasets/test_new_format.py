"""A new format needs one module and a registry entry, even with a new file suffix."""

import pytest
from support.formats import ParsedDataset, write_files

from boxscore.datasets import detection, formats

MODULE = """
from dataclasses import dataclass

from boxscore.datasets.annotations.records import Annotation
from boxscore.datasets.annotations.shapes import create_object, parse_number
from boxscore.datasets.pairing.sidecars import pair_sidecars

FILE_DESCRIPTION = "a .boxes file for each image"


def find_files(files):
    return files.list_sidecars(".boxes")


def read_labels(files, format_files):
    return pair_sidecars(files, format_files, Parser())


@dataclass(frozen=True)
class Parser:
    def __call__(self, data):
        rows = map(str.split, data.decode().splitlines())
        return Annotation([create_object(label, [*map(parse_number, box)]) for label, *box in rows], "pixels")
"""


@pytest.mark.parametrize("annotations", [None, "elsewhere", "elsewhere/a.boxes"])
def test_a_new_format_is_recognised_paired_and_checked(tmp_path, monkeypatch, annotations):
    labels = "elsewhere/a.boxes" if annotations else "data/labels/a.boxes"
    write_files(tmp_path, {"code/plain.py": MODULE, "data/images/a.jpg": None, labels: "cat 10 20 150 60"})
    monkeypatch.setattr(formats, "__path__", [*formats.__path__, str(tmp_path / "code")])
    monkeypatch.setattr(detection, "FORMATS", (*formats.FORMATS, "plain"))
    dataset = ParsedDataset(tmp_path / "data", annotations=annotations and tmp_path / annotations)
    assert (dataset.source.format, dataset.problem_kinds) == ("plain", ["box_past_edge"])
    assert dataset.boxes == {"images/a.jpg": [("cat", 10, 20, 100, 60)]}
