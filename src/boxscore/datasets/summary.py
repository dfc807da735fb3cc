"""Format a manifest and its problems as the text that `inspect` prints."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.schemas import Problem, build_problem_table
from boxscore.core.boxes import CORNERS
from boxscore.core.spill import SpilledTable, iter_table_batches
from boxscore.core.terminal import format_table
from boxscore.datasets.classes import count_values
from boxscore.datasets.pairing.sidecars import format_examples
from boxscore.datasets.partial_labels import compute_unlabelled_class_mask
from boxscore.datasets.paths import SPLITS

_NO_TRAINING_EXAMPLE = "no_training_example"
_MAX_CLASS_ROWS = 100
_MAX_CELL_LENGTH = 400
"""Long enough for a problem's detail, which may end with a flag to copy."""
_SIZE_LIMITS = (32, 96)
"""COCO's upper limits for small and medium boxes, as the square root of the area in pixels."""

Row = Sequence[str | int]
type Manifest = pa.Table | SpilledTable


def describe_dataset(manifest: Manifest, problems: pa.Table) -> str:
    image_counts, box_counts = Counter[str](), defaultdict[str, Counter[str]](Counter)
    for images, boxes in _iter_boxes(manifest):
        image_counts.update(count_values(images["split"]))
        for split in SPLITS:
            box_counts[split].update(count_values(boxes["label"].filter(pc.equal(boxes["split"], split))))
    sections = [
        _describe_splits(image_counts, box_counts),
        _describe_classes(box_counts),
        describe_untrained_classes(problems),
        _describe_sizes(manifest),
        _describe_problems(problems),
    ]
    return "\n\n".join(filter(None, [describe_image_counts(manifest), *sections]))


def append_class_problems(manifest: Manifest, problems: pa.Table) -> pa.Table:
    """Append a problem for each class without a training example, and one if the labels contain no box."""
    counts, trained = Counter[str](), set[str]()
    labelled_count = 0
    examples: list[str] = []
    for images, all_boxes in _iter_boxes(manifest):
        boxes = all_boxes.filter(pc.invert(all_boxes["ignore"]))
        counts.update(count_values(boxes["label"]))
        trained.update(boxes["label"].filter(pc.equal(boxes["split"], "train")).unique().to_pylist())
        labelled = images["image"].filter(images["objects"].is_valid())
        labelled_count, examples = labelled_count + len(labelled), examples or labelled[:1].to_pylist()
    class_problems = [
        Problem(name, _NO_TRAINING_EXAMPLE, "kept", f"none of its {count:,} boxes is in the train split")
        for name, count in sorted(counts.items())
        if name not in trained
    ]
    if not counts and labelled_count:
        detail = f"none of the {labelled_count:,} labelled images has a box that is not ignored"
        class_problems.append(Problem(examples[0], "no_boxes", "kept", detail))
    return pa.concat_tables([problems, build_problem_table(class_problems)])


def describe_untrained_classes(problems: pa.Table) -> str:
    """Return a sentence that names the classes without a training example, or "" if there are none."""
    names = problems.filter(pc.field("kind") == _NO_TRAINING_EXAMPLE)["path"].to_pylist()
    examples = format_examples([repr(name) for name in names], _MAX_CLASS_ROWS)
    return f"Classes with no training example, which no model can learn: {examples}" if names else ""


def describe_image_counts(manifest: Manifest) -> str:
    lengths = (pc.list_value_length(batch[0]) for batch in iter_table_batches(manifest, ["objects"]))
    counts = pa.chunked_array([length.combine_chunks() for length in lengths])
    unlabelled, background = counts.null_count, pc.sum(pc.equal(counts, 0), min_count=0).as_py()
    return (
        f"{len(manifest):,} images: {len(manifest) - unlabelled - background:,} with objects, "
        f"{background:,} background, {unlabelled:,} unlabelled"
    )


def _iter_boxes(manifest: Manifest) -> Iterator[tuple[pa.Table, pa.Table]]:
    """Yield each batch of images, and its boxes with the `row` and `split` of their image."""
    for images in iter_table_batches(manifest, ["image", "split", "width", "height", "objects"]):
        boxes, rows = pc.list_flatten(images["objects"]), pc.list_parent_indices(images["objects"])
        columns = {name: pc.struct_field(boxes, name) for name in ("label", *CORNERS, "area", "ignore")}
        table = pa.table(columns | {"row": rows, "split": images["split"].take(rows)})
        yield images, table.filter(~compute_unlabelled_class_mask(images))


def _describe_splits(image_counts: Counter[str], box_counts: dict[str, Counter[str]]) -> str:
    rows: list[Row] = [
        (split, image_counts[split], box_counts[split].total())
        for split in (*SPLITS, "unlabelled")
        if split in image_counts
    ]
    return _format_rows(("split", "images", "boxes"), rows)


def _describe_classes(box_counts: dict[str, Counter[str]]) -> str:
    by_split = [box_counts[split] for split in SPLITS]
    totals = sum(by_split, Counter[str]())
    names = sorted(totals, key=lambda name: (-totals[name], name))
    rows: list[Row] = [
        (name, totals[name], *(counts.get(name, 0) for counts in by_split))
        for name in names[:_MAX_CLASS_ROWS]
    ]
    footer = f"\nand {len(names) - _MAX_CLASS_ROWS:,} rarer classes" if len(names) > _MAX_CLASS_ROWS else ""
    return _format_rows(("class", "boxes", *SPLITS), rows) + footer


def _describe_sizes(manifest: Manifest) -> str:
    measures: dict[str, list[np.ndarray]] = defaultdict(list)
    sizes = np.zeros(len(_SIZE_LIMITS) + 1, int)
    for images, boxes in _iter_boxes(manifest):
        object_counts = np.bincount(boxes["row"].to_numpy(), minlength=len(images))
        measures["image width"].append(images["width"].to_numpy().copy())
        measures["image height"].append(images["height"].to_numpy().copy())
        measures["objects per image"].append(object_counts[images["objects"].is_valid().to_numpy()])
        measures["box width"].append(pc.subtract(boxes["xmax"], boxes["xmin"]).to_numpy())
        measures["box height"].append(pc.subtract(boxes["ymax"], boxes["ymin"]).to_numpy())
        sizes += np.bincount(
            np.searchsorted(_SIZE_LIMITS, np.sqrt(boxes["area"].to_numpy()), "right"), minlength=3
        )
    rows: list[Row] = [
        (name, *(round(value) for value in np.percentile(np.concatenate(parts), (0, 10, 50, 90, 100))))
        for name, parts in measures.items()
        if any(map(len, parts))
    ]
    table = _format_rows(("", "min", "10%", "median", "90%", "max"), rows)
    if not sizes.any():
        return table
    return f"{table}\nBoxes by area: {sizes[0]:,} small, {sizes[1]:,} medium, {sizes[2]:,} large"


def _describe_problems(problems: pa.Table) -> str:
    kinds = problems.group_by(["kind", "action"], use_threads=False).aggregate(
        [("path", "count"), ("path", "first"), ("detail", "first")]
    )
    rows: list[Row] = [
        (kind["kind"], kind["action"], kind["path_count"], f"{kind['path_first']}: {kind['detail_first']}")
        for kind in kinds.sort_by([("path_count", "descending"), ("kind", "ascending")]).to_pylist()
    ]
    return _format_rows(("problem", "action", "count", "for example"), rows) or "No problems."


def _format_rows(titles: Sequence[str], rows: Sequence[Row]) -> str:
    """Return `rows` as a text table with right-aligned numbers, or "" if there are no rows."""
    if not rows:
        return ""
    cells = [[f"{cell:,}" if isinstance(cell, int) else cell for cell in row] for row in rows]
    right_aligned = [index for index, cell in enumerate(rows[0]) if isinstance(cell, int)]
    return format_table([titles, *cells], right_aligned, _MAX_CELL_LENGTH)
