"""The schemas of the stored tables."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import pyarrow as pa

from boxscore.core.boxes import CORNERS

FORMAT_VERSION = 2
VERSION_KEY = b"boxscore.format_version"
EXPORT_SIGNATURE = '{"info":{"description":"Exported by boxscore"}'
"""The prefix of every exported annotations file."""

Row = dict[str, Any]

_STRING, _FLOAT, _INT, _BOOL = pa.string(), pa.float64(), pa.int64(), pa.bool_()
_TIMESTAMP = pa.timestamp("us", "UTC")
_BOX = dict.fromkeys(CORNERS, _FLOAT)


def create_versioned_schema(**columns: pa.DataType) -> pa.Schema:
    return pa.schema(columns, metadata={VERSION_KEY: str(FORMAT_VERSION)})


OBJECTS = pa.list_(pa.struct({"label": _STRING, **_BOX, "ignore": _BOOL, "crowd": _BOOL, "area": _FLOAT}))
"""An image's ground truth: an empty list for a background image, and null for an unlabelled one."""
_DETECTION = {"label": _STRING, "score": _FLOAT, **_BOX, "iou": _FLOAT}
DETECTIONS = pa.list_(pa.struct({**_DETECTION, "outcome": _STRING}))
"""`outcome` is `true_positive` or an error type. It is null below the threshold and without labels."""

MANIFEST = create_versioned_schema(
    image=_STRING,
    uri=_STRING,
    version=_STRING,
    labels_version=_STRING,
    content_hash=_STRING,
    split=_STRING,
    width=_INT,
    height=_INT,
    orientation=_INT,
    objects=OBJECTS,
)

PROBLEMS = create_versioned_schema(path=_STRING, kind=_STRING, action=_STRING, detail=_STRING)

PREDICTIONS = create_versioned_schema(
    model=_STRING,
    model_id=_STRING,
    image=_STRING,
    uri=_STRING,
    version=_STRING,
    labels_version=_STRING,
    content_hash=_STRING,
    split=_STRING,
    status=_STRING,
    error=_STRING,  # also set in an `ok` row with truncated detections: test `status` for failure
    retry=_BOOL,  # the error may be transient, so the next execution retries the image
    width=_INT,
    height=_INT,
    orientation=_INT,
    threshold=_FLOAT,
    count=_INT,
    label=_STRING,
    score=_FLOAT,
    **_BOX,
    true_label=_STRING,
    **{f"true_{corner}": _FLOAT for corner in CORNERS},
    iou=_FLOAT,
    correct=_BOOL,
    detections=DETECTIONS,
    objects=OBJECTS,
    scored_at=_TIMESTAMP,
    coco_id=_INT,  # set by `evaluate`: COCO orders equal scores by it
    class_thresholds=pa.map_(_STRING, _FLOAT),  # for each of its classes, replaces `threshold`
    captured_at=_TIMESTAMP,
    engine=_STRING,
    precision=_STRING,
    execution_id=_STRING,  # of the execution that ran the model on the image
    attributes=_STRING,  # a JSON object with the other columns of a list of URIs
)

MISTAKES = ("wrong_class", "poor_box", "duplicate", "background", "not_found")
_COCO_METRICS = dict.fromkeys(
    (
        *("map75", "map_small", "map_medium", "map_large"),
        *("mar1", "mar10", "mar100", "mar_small", "mar_medium", "mar_large"),
    ),
    _FLOAT,
)
_THRESHOLD_METRICS = {"objects": _INT, "precision": _FLOAT, "recall": _FLOAT, "f1": _FLOAT}

SUMMARY = create_versioned_schema(
    model=_STRING,
    model_id=_STRING,
    split=_STRING,
    images=_INT,
    errors=_INT,
    mean_iou=_FLOAT,
    mean_iou_low=_FLOAT,
    mean_iou_high=_FLOAT,
    map=_FLOAT,
    map_low=_FLOAT,
    map_high=_FLOAT,
    map50=_FLOAT,
    accuracy=_FLOAT,
    iou50=_FLOAT,
    iou75=_FLOAT,
    parameters=_INT,
    train_seconds=_FLOAT,
    images_per_second=_FLOAT,
    latency_ms=_FLOAT,
    rank=_INT,  # the same in all of a model's labelled splits
    best=_BOOL,
    **_COCO_METRICS,
    **_THRESHOLD_METRICS,
    **dict.fromkeys(MISTAKES, _INT),
    empty_images=_INT,
    false_alarms=_INT,  # empty images with a detection
    nearly_found=_INT,  # missed objects that a `poor_box`, or another object's detection, overlaps
)
"""A ranking appends the columns of any other metric."""

_MODEL_SPLIT = {"model": _STRING, "split": _STRING}
CLASSES = create_versioned_schema(
    **_MODEL_SPLIT,
    label=_STRING,
    **_THRESHOLD_METRICS,
    map=_FLOAT,
    map50=_FLOAT,
    **_COCO_METRICS,
    **dict.fromkeys((*MISTAKES, "nearly_found"), _INT),
    images=_INT,  # whose `true_label` is the class; `mean_iou` and `accuracy` are means over them
    mean_iou=_FLOAT,
    accuracy=_FLOAT,
)
_SIZE_METRICS = {"size": _STRING, "objects": _INT, "recall": _FLOAT, "map": _FLOAT, "map50": _FLOAT}
SIZES = create_versioned_schema(**_MODEL_SPLIT, **_SIZE_METRICS)
CLASS_SIZES = create_versioned_schema(**_MODEL_SPLIT, label=_STRING, **_SIZE_METRICS)
CLASS_CURVES = create_versioned_schema(
    **_MODEL_SPLIT, label=_STRING, precision50=pa.list_(_FLOAT), precision75=pa.list_(_FLOAT)
)  # at the recalls 0, 0.01, ..., 1
SLICE_PATTERNS = create_versioned_schema(slice=_STRING, pattern=_STRING)
SLICES = create_versioned_schema(
    **_MODEL_SPLIT,
    slice=_STRING,
    value=_STRING,  # null for the images that the pattern does not match
    images=_INT,
    objects=_INT,
    **{
        f"{metric}{suffix}": _FLOAT
        for metric in ("precision", "recall", "f1", "map", "mean_iou")
        for suffix in ("", "_low", "_high")
    },
    map50=_FLOAT,
    accuracy=_FLOAT,
    rest_f1=_FLOAT,  # on the other images of the split
    p_value=_FLOAT,  # corrected for all of the model's comparisons
    worse=_BOOL,
)
CONFUSION = create_versioned_schema(
    **_MODEL_SPLIT, true_label=_STRING, label=_STRING, count=_INT
)  # null is background
CURVES = create_versioned_schema(**_MODEL_SPLIT, recall=_FLOAT, precision50=_FLOAT, precision75=_FLOAT)
COMPARISONS = create_versioned_schema(
    **_MODEL_SPLIT,
    leader=_STRING,
    metric=_STRING,
    margin=_FLOAT,
    margin_low=_FLOAT,
    margin_high=_FLOAT,
    significant=_BOOL,
)
SUSPECTS = create_versioned_schema(
    image=_STRING, split=_STRING, suspicion=_FLOAT, reason=_STRING, label=_STRING, **_BOX, true_label=_STRING
)
RANKED = create_versioned_schema(image=_STRING, split=_STRING, failed=_BOOL)
VERDICT = create_versioned_schema(
    split=_STRING, rank_by=_STRING, best=_STRING, verdict=_STRING, notes=pa.list_(_STRING)
)

RANKING_TABLES = {
    "classes": CLASSES,
    "sizes": SIZES,
    "class_sizes": CLASS_SIZES,
    "class_curves": CLASS_CURVES,
    "slice_patterns": SLICE_PATTERNS,
    "slices": SLICES,
    "confusion": CONFUSION,
    "curves": CURVES,
    "comparisons": COMPARISONS,
    "suspects": SUSPECTS,
    "ranked": RANKED,
    "verdict": VERDICT,
    "summary": SUMMARY,
}
"""The schema of each table that a ranking writes, by table name."""

HISTORY = create_versioned_schema(
    model=_STRING,
    model_id=_STRING,
    epoch=_INT,  # from 1
    seconds=_FLOAT,
    data_wait_seconds=_FLOAT,
    learning_rate=_FLOAT,
    train_loss=_FLOAT,
    train_iou=_FLOAT,
    train_accuracy=_FLOAT,
    val_loss=_FLOAT,
    val_iou=_FLOAT,
    val_accuracy=_FLOAT,
    val_map=_FLOAT,
    # Set in every second epoch.
    previews=pa.list_(pa.struct({"image": _STRING, "detections": pa.list_(pa.struct(_DETECTION))})),
)

RUNS = create_versioned_schema(
    started_at=_TIMESTAMP,
    finished_at=_TIMESTAMP,
    command=_STRING,
    status=_STRING,
    data=_STRING,
    new=_INT,
    changed=_INT,
    failed=_INT,
    images_per_second=_FLOAT,  # overall: all models together, with start-up
    models=pa.list_(
        pa.struct(
            {
                "model": _STRING,
                "model_id": _STRING,
                "run": _STRING,  # where the model is stored
                "parameters": _INT,
                "train_seconds": _FLOAT,
                "latency_ms": _FLOAT,
                "images_per_second": _FLOAT,  # null when this execution scored nothing with it
            }
        )
    ),
    execution_id=_STRING,  # equal in all attempts of a scheduled job
    unchanged=_INT,
    exit_status=_INT,
    reason=_STRING,
    tags=pa.map_(_STRING, _STRING),
)

CHECKS = create_versioned_schema(
    execution_id=_STRING,
    checked_at=_TIMESTAMP,
    name=_STRING,
    status=_STRING,
    row_count=_INT,
    message=_STRING,
    definition=_STRING,
)


class Problem(NamedTuple):
    """A row of `problems`."""

    path: str
    kind: str
    action: Literal["skipped", "repaired", "kept"]
    detail: str


def build_problem_table(problems: Iterable[Problem]) -> pa.Table:
    return pa.Table.from_pylist([problem._asdict() for problem in problems], PROBLEMS)
