"""The settings that locate and parse a dataset."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field

from boxscore.errors import InputError
from boxscore.settings.base import Location, Locations, Names, Settings
from boxscore.settings.columns import ColumnMappingText


def _validate_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"it is not a valid regular expression ({error})") from None
    return pattern


def _convert_to_declarations(value: Any) -> Any:
    if isinstance(value, dict):
        return [
            f"{source}={','.join(map(str, names)) if isinstance(names, list) else names}"
            for source, names in value.items()
        ]
    return [value] if isinstance(value, str) else value


def _validate_declaration(declaration: str) -> str:
    source, _, names = declaration.rpartition("=")
    if not (source and names):
        raise ValueError("it must have the form SOURCE=CLASS,CLASS")
    return declaration


ClassDeclarations = Annotated[
    list[Annotated[str, AfterValidator(_validate_declaration)]], BeforeValidator(_convert_to_declarations)
]
Pattern = Annotated[str, AfterValidator(_validate_pattern)]
BoxFormat = Literal["xyxy", "xywh", "cxcywh"]
DecimalMark = Literal["point", "comma"]
BoxOrientation = Literal["stored", "displayed"]
Origin = Annotated[int, Field(ge=0, le=1)]
LabelFormat = Literal[
    "coco",
    "voc",
    "kitti",
    "visdrone",
    "dota",
    "mot",
    "keras_yolo",
    "yolo",
    "cvat",
    "label_studio",
    "sagemaker",
    "ultralytics",
    "createml",
    "via",
    "labelme",
    "huggingface",
    "csv",
    "caltech",
    "manifest",
]
"""The modules of `datasets.formats`, in order of precedence. A manifest may be stale, so it is last."""
_FORMATS_BY_OPTION = {
    "box_format": ("coco", "voc", "yolo", "csv", "huggingface"),
    "class_column": ("csv", "via", "huggingface"),
    "columns": ("csv", "huggingface"),
    "decimal_mark": ("csv",),
    "iscrowd": ("coco",),
    "yolo_rows": ("yolo",),
    "first_class_id": ("yolo",),
}
_FORMATS_WITHOUT_SIZE = (
    "yolo",
    "kitti",
    "visdrone",
    "dota",
    "mot",
    "keras_yolo",
    "caltech",
    "createml",
    "via",
)
_COORDINATE_OPTIONS = ("box_units", "box_orientation", "box_scale", "pixel_origin")
"""These apply to every format except a manifest, whose boxes are already converted."""


class DataSettings(Settings):
    model_config = ConfigDict(coerce_numbers_to_str=True)  # YAML reads the class `0` as a number

    data: Location | None = None
    """The dataset: a directory, ZIP file or URL with images and their labels. Overrides `data` in a pipeline
    file.
    """
    more_data: Locations = Field(default_factory=list)
    """Other datasets to join with `data` by class name, on the same file system or in the same bucket. The
    arguments after the first one set this. Only for `train` and `inspect`.
    """
    annotations: Location | None = None
    """The annotation file or directory. The file name may be a glob pattern. Default: searched for inside the
    dataset.
    """
    format: Literal[LabelFormat, "images"] | None = None
    """The annotation format. `images` ignores all annotations. Default: detected automatically."""
    include: str | None = None
    """Use only the images whose path, relative to the dataset, matches this glob pattern."""
    box_format: BoxFormat | None = None
    """The coordinates of a box in COCO, VOC, YOLO or CSV annotations: two corners (`xyxy`), top-left corner
    and size (`xywh`), or centre and size (`cxcywh`). Default: the format's convention.
    """
    box_units: Literal["pixels", "fractions"] | None = None
    """The unit of the coordinates: `pixels`, or `fractions` of the image size. Default: the format's
    convention.
    """
    box_orientation: BoxOrientation | None = None
    """Whether the boxes refer to the `stored` pixels, or to the image as `displayed` after its EXIF rotation.
    Default: `displayed`, unless the annotations declare the stored size.
    """
    box_scale: Literal["declared", "actual"] | None = None
    """The image size that pixel coordinates refer to if the annotations declare another size than the image
    has: `declared` (the boxes are scaled to the image) or `actual` (they are not). Default: `actual`, with an
    error if both fit many images.
    """
    pixel_origin: Origin | None = None
    """The coordinate of the first pixel: 0 or 1. Default: 1 for Caltech, MOT and VOC (except CVAT's VOC
    export), otherwise 0.
    """
    yolo_rows: Literal["boxes", "polygons"] | None = None
    """The numbers after the class in a YOLO row: `boxes` (a box, then keypoints or other columns that are
    ignored) or `polygons` (points, including oriented boxes). Default: detected from a sample of the files.
    """
    first_class_id: Origin | None = None
    """The YOLO class id of the first name in the class list: 0 or 1. Default: 0, with an error if the ids
    appear to start at 1.
    """
    iscrowd: Literal["crowd", "object"] | None = None
    """How to treat a COCO annotation with `iscrowd: 1`: `crowd` (a region that training and the metrics
    ignore) or `object`. Default: `object` in CVAT's export, which sets it on every mask and ellipse,
    otherwise `crowd`.
    """
    columns: ColumnMappingText | None = None
    """The columns of a CSV, JSON Lines or Parquet table, such as `image=patientId,box=x:y:width:height`. The
    roles are `image`, `box` (four columns, one column with four numbers, or polygon vertices), `class`,
    `split`, `size` (width:height), `ignore`, `crowd` and `score`. A column is a name, a number from 1, or
    `none`. Default: detected from the column names.
    """
    decimal_mark: DecimalMark | None = None
    """The decimal mark in a CSV file: `point` or `comma`. Default: detected from the numbers."""
    class_column: str | None = None
    """The CSV column with the class names, or `none` if there is no such column. Default: detected from the
    column names.
    """
    empty_labels: Literal["background", "unlabelled"] = "background"
    """How to treat an image whose annotation has no boxes: `background` (it contains no objects) or
    `unlabelled` (its objects are unknown).
    """
    missing_labels: Literal["background", "unlabelled"] | None = None
    """How to treat an image that has no annotation. Default: `background` inside a YOLO split, otherwise
    `unlabelled`.
    """
    label_from: Pattern | None = None
    """A regular expression that is matched against each image's path. Its first group becomes the class of
    that image's boxes.
    """
    rename_classes: dict[str, str] = Field(default_factory=dict)
    """A mapping from old class names to new ones. Classes with the same new name are merged."""
    drop_classes: Names = Field(default_factory=list)
    """Remove the boxes of these classes (comma-separated)."""
    keep_classes: Names = Field(default_factory=list)
    """Keep only the boxes of these classes (comma-separated). Default: all classes."""
    labelled_classes: ClassDeclarations = Field(default_factory=list)
    """The classes that a source was labelled for, as `SOURCE=CLASS,CLASS`. On its images, training and the
    metrics ignore every other class. `SOURCE` is a dataset, a directory or glob pattern inside the dataset,
    or one of several joined formats. Repeat the flag for each source. Default: all classes.
    """
    split_by: Pattern | None = None
    """Keep related images, such as the frames of one video, in the same split. `folder` groups images by
    directory; a regular expression groups them by its first group in the path. Only for `train` and
    `inspect`.
    """
    split_seed: int = 0
    """The random seed that assigns images to train, val and test. Only for `train` and `inspect`."""

    def apply_class_rules(self, class_rules: dict[str, Any], origin: str) -> Self:
        """Return a copy with the `class_rules` stored in `origin`. A different given value is an error."""
        for name, stored_value in class_rules.items():
            if (value := getattr(self, name)) and value != stored_value:
                raise InputError(
                    f"{name}={value!r} conflicts with {name}={stored_value!r} in {origin}, which "
                    f"defines the ground truth for its predictions. Remove {name}."
                )
        return self.model_copy(update=class_rules)

    def validate_format_options(self, format_name: str) -> None:
        """Raise an `InputError` for a setting that the reader of `format_name` would ignore."""
        for name, formats in _FORMATS_BY_OPTION.items():
            if (value := getattr(self, name)) is not None and format_name not in formats:
                raise InputError(
                    f"{name}={value!r} applies only to {', '.join(formats)} labels, and {self.data} is read "
                    f"as format={format_name!r}. Remove {name}, or select other labels with --format."
                )
        if self.box_scale and format_name in _FORMATS_WITHOUT_SIZE:
            raise InputError(
                f"box_scale={self.box_scale!r} does not apply to the {format_name} labels of {self.data}, "
                "which declare no image size. Remove box_scale."
            )
        for name in _COORDINATE_OPTIONS if format_name == "manifest" else ():
            if (value := getattr(self, name)) is not None:
                raise InputError(
                    f"{name}={value!r} does not apply to the manifest {self.data}, whose boxes are already "
                    f"converted. Remove {name}, or pass the original dataset."
                )


class InspectSettings(DataSettings):
    out: Location | None = None
    """The output directory for the `manifest` and `problems` tables and the dataset report. Default: only
    print a summary.
    """
