"""Annotation formats. To add one, write a module that implements `Format` and list it in `LabelFormat`."""

from collections.abc import Iterable
from importlib import import_module
from typing import Any, Protocol, cast, get_args

from boxscore.datasets.annotations.records import Labels
from boxscore.datasets.listing.files import DatasetFiles
from boxscore.settings.data import LabelFormat

FORMATS: tuple[str, ...] = get_args(LabelFormat)
NO_LABELS = "images"


class Format(Protocol):
    """The members of a format's module. A format opens no image."""

    FILE_DESCRIPTION: str
    """A description of the format's files, for the error that reports that none was found."""

    def find_files(self, files: DatasetFiles) -> Any:
        """Return the files that appear to be in this format, or a false value if there are none."""

    def read_labels(self, files: DatasetFiles, format_files: Any) -> Labels:
        """Pair `format_files`, the result of `find_files`, with the images and return their labels."""


def get_format(name: str) -> Format:
    return cast(Format, import_module(f"{__name__}.{name}"))


def describe_expected_files(names: Iterable[str] = FORMATS) -> str:
    return "; ".join(get_format(name).FILE_DESCRIPTION for name in names)
