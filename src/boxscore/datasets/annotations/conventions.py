"""The conventions of a dataset's coordinates: their units, origin, orientation and reference size.

A convention applies to the whole dataset. An image whose boxes contradict it gets a problem that names the
flag for that convention, and `validate_conventions` raises if such problems show that the default is wrong.
"""

from dataclasses import asdict, dataclass
from typing import Literal, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.schemas import Problem
from boxscore.core.boxes import CORNERS
from boxscore.core.images import ImageMetadata
from boxscore.datasets.annotations.records import Annotation, Labels, Units, UnreadableLabelsError
from boxscore.errors import InputError
from boxscore.settings.data import BoxOrientation, DataSettings

_UNITS_HINT = "set --box-units to fractions or pixels"
_ORIENTATION_HINT = "set --box-orientation to displayed or stored"
_SCALE_HINT = "set --box-scale to declared (scales the boxes) or actual"
_ORIGIN_HINT = "remove --pixel-origin"
_MAX_MISFIT_FRACTION = 0.15
_EDGE_TOLERANCE = 1.02
"""Boxes fit an image if they end within this multiple of its size."""


class Frame(NamedTuple):
    """The coordinate system of one image's boxes."""

    units: Units
    size_wh: tuple[int, int]
    """The image's size in pixels, in the orientation of the boxes."""
    orientation: int
    """The EXIF orientation that maps the boxes to the displayed image."""
    scale_xy: tuple[float, float]
    """Pixels per unit of the coordinates."""


@dataclass(frozen=True)
class Conventions:
    """The overrides of a format's defaults. Each field is None, or the setting of the same name."""

    box_units: Literal["pixels", "fractions"] | None = None
    box_orientation: BoxOrientation | None = None
    box_scale: Literal["declared", "actual"] | None = None
    pixel_origin: int | None = None

    def list_overrides(self) -> list[str]:
        return [f"{name}={value}" for name, value in asdict(self).items() if value is not None]

    def resolve_frame(
        self, annotation: Annotation, metadata: ImageMetadata, image: str, problems: list[Problem]
    ) -> Frame:
        """Return the coordinate system of `annotation`, and append to `problems`.

        Raise `UnreadableLabelsError` if the coordinates do not fit the units.
        """
        units = self._resolve_units(annotation)
        orientation = self._resolve_orientation(annotation, units, metadata, image, problems)
        width, height = metadata[1::-1] if orientation > 4 else metadata[:2]
        declared_width, declared_height = annotation.declared_wh
        scale_xy: tuple[float, float] = (width, height) if units == "fractions" else (1, 1)
        # A transposed size is a matter of orientation, not of scale.
        sizes = [(width, height), (height, width)] if metadata.orientation > 4 else [(width, height)]
        if declared_width > 0 and declared_height > 0 and annotation.declared_wh not in sizes:
            detail = f"{_describe_sizes(annotation, metadata)}; the image's size is used"
            if units != "fractions" and self.box_scale == "declared":
                scale_xy = width / declared_width, height / declared_height
                detail = f"{_describe_sizes(annotation, metadata)}; the boxes are scaled"
                problems.append(Problem(image, "size_mismatch", "repaired", detail))
            elif (
                units != "fractions"
                and not self.box_scale
                and _is_within_image(annotation, annotation.declared_wh)
            ):
                problems.append(Problem(image, "size_mismatch", "kept", f"{detail}; {_SCALE_HINT}"))
            else:
                problems.append(Problem(image, "size_mismatch", "kept", detail))
        return Frame(units, (width, height), orientation, scale_xy)

    def _resolve_units(self, annotation: Annotation) -> Units:
        if (self.box_units or annotation.units) == "fractions":
            if self.pixel_origin is not None:
                raise UnreadableLabelsError(f"it is in fractions, which have no origin; {_ORIGIN_HINT}")
            return "fractions"
        if not self.box_units and _is_subpixel(annotation):
            raise UnreadableLabelsError(f"its boxes lie within one pixel; {_UNITS_HINT}")
        is_from_one = (
            annotation.units == "pixels_from_one" if self.pixel_origin is None else self.pixel_origin
        )
        return "pixels_from_one" if is_from_one else "pixels"

    def _resolve_orientation(
        self,
        annotation: Annotation,
        units: Units,
        metadata: ImageMetadata,
        image: str,
        problems: list[Problem],
    ) -> int:
        """Return the EXIF orientation if the boxes refer to the stored image, otherwise 1."""
        if self.box_orientation:
            return metadata.orientation if self.box_orientation == "stored" else 1
        displayed_wh, stored_wh = metadata[:2], metadata[1::-1]
        if metadata.orientation <= 4 or stored_wh == displayed_wh:
            return 1
        is_stored = annotation.declared_wh == stored_wh
        assumed_wh, other_wh = (stored_wh, displayed_wh) if is_stored else (displayed_wh, stored_wh)
        if (
            units != "fractions"
            and not _is_within_image(annotation, assumed_wh)
            and _is_within_image(annotation, other_wh)
        ):
            raise UnreadableLabelsError(
                f"its boxes fit only the {'displayed' if is_stored else 'stored'} "
                f"{other_wh[0]}×{other_wh[1]} image, which has an EXIF rotation; {_ORIENTATION_HINT}"
            )
        if is_stored:
            detail = f"{_describe_sizes(annotation, metadata)} after EXIF rotation; the boxes are rotated too"
            problems.append(Problem(image, "turned_boxes", "repaired", detail))
        return metadata.orientation if is_stored else 1


def get_conventions(settings: DataSettings, labels: Labels) -> Conventions:
    orientation = settings.box_orientation or labels.box_orientation
    return Conventions(settings.box_units, orientation, settings.box_scale, settings.pixel_origin)


def validate_conventions(problems: pa.Table, annotated_count: int, origin: str) -> None:
    """Raise `InputError` if `problems` show a wrong default convention in `annotated_count` images."""
    max_misfit_count = _MAX_MISFIT_FRACTION * annotated_count
    # Most boxes fit both orientations, so a single one that does not is evidence about the others.
    limits = {
        _UNITS_HINT: max_misfit_count,
        _SCALE_HINT: max_misfit_count,
        _ORIENTATION_HINT: 0,
        _ORIGIN_HINT: 0,
    }
    for hint, max_count in limits.items():
        misfits = problems.filter(pc.match_substring(problems["detail"], hint))
        if len(misfits) > max_count:
            example = misfits.sort_by("path").slice(0, 1).to_pylist()[0]
            raise InputError(
                f"Cannot interpret the boxes of {len(misfits):,} images in {origin}, such as "
                f"{example['path']} ({example['detail'].partition('; ')[0]}). To read them, {hint}."
            )


def _is_within_image(annotation: Annotation, size_wh: tuple[float, float]) -> bool:
    max_x, max_y = (side * _EDGE_TOLERANCE for side in size_wh)
    return not any((box["xmax"] or 0) > max_x or (box["ymax"] or 0) > max_y for box in annotation.objects)


def _is_subpixel(annotation: Annotation) -> bool:
    """Return whether all boxes lie within the first pixel, and some coordinate is a proper fraction."""
    return _is_within_image(annotation, (1, 1)) and any(
        0 < (box[corner] or 0) < 1 for box in annotation.objects for corner in CORNERS
    )


def _describe_sizes(annotation: Annotation, metadata: ImageMetadata) -> str:
    width, height = annotation.declared_wh
    return f"the labels declare {width:g}×{height:g} and the image is {metadata.width}×{metadata.height}"
