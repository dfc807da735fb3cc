"""Serialize the stored ground truth and detections as COCO files."""

from collections.abc import Iterator
from urllib.parse import quote

import duckdb

from boxscore.artifacts.schemas import EXPORT_SIGNATURE

TABLES = ("predictions", "ranked", "verdict")
"""The views that `iter_coco_files` reads."""
_ENTRIES_PER_BATCH = 20_000
_BBOX = "[xmin, ymin, xmax - xmin, ymax - ymin]"
_CATEGORIES = """
    CREATE TYPE category AS ENUM (
        SELECT unnest(detections).label AS label FROM predictions
        UNION SELECT unnest(objects).label FROM predictions ORDER BY label
    )"""
_CATEGORY_ID = "enum_code(label::category)::int + 1"
# A ranked output exports the images of `ranked` with their splits there. Ids follow that table's order, which
# breaks ties between equal scores, so other tools compute the same metrics.
_IMAGES = """
    CREATE OR REPLACE TEMP TABLE images AS
    SELECT row_number() OVER (ORDER BY rank_index, coco_id, image) AS image_id, image, width, height, objects,
           coalesce(ranked.split, stored.split) AS split, coalesce(failed, false) AS failed
    FROM (
        SELECT DISTINCT ON (image) image, coco_id, split, width, height, objects FROM predictions
        WHERE width IS NOT NULL AND (objects IS NOT NULL) = $labelled ORDER BY scored_at DESC, model
    ) AS stored
    LEFT JOIN (SELECT *, row_number() OVER () AS rank_index FROM ranked) AS ranked USING (image)
    WHERE (rank_index IS NOT NULL) = $labelled OR NOT EXISTS (FROM verdict)
    ORDER BY image_id"""
# pycocotools overwrites `ignore` with `iscrowd`, and would match a `crowd` by intersection over the
# detection's area. An `area` outside all of its size ranges makes it ignore an object and keep the IoU.
_AREA = """CASE WHEN "ignore" AND NOT crowd THEN -1 ELSE area END"""
_SECTIONS = {
    "images": """SELECT {'id': image_id, 'file_name': image, 'width': width, 'height': height, 'split': split}
                 FROM images""",
    "categories": f"""SELECT {{'id': {_CATEGORY_ID}, 'name': label}}
                      FROM unnest(enum_range(NULL::category)) AS _(label)""",
    "annotations": f"""
        SELECT {{'id': row_number() OVER (), 'image_id': image_id, 'category_id': {_CATEGORY_ID},
                 'bbox': {_BBOX}, 'area': {_AREA}, 'iscrowd': crowd::int, 'ignore': "ignore"::int}}
        FROM (SELECT image_id, unnest(objects, recursive := true) FROM images)""",
}
_RESULTS = f"""
    SELECT {{'image_id': image_id, 'category_id': {_CATEGORY_ID}, 'bbox': {_BBOX}, 'score': score,
             'file_name': image, 'category_name': label}}
    FROM (SELECT image_id, image, unnest(detections, recursive := true)
          FROM predictions JOIN images USING (image) WHERE model = getvariable('model') AND NOT failed)"""


def iter_coco_files(database: duckdb.DuckDBPyConnection) -> Iterator[tuple[str, Iterator[str]]]:
    """Yield each file's key and text chunks. Consume the chunks before requesting the next file.

    Unlabelled images get separate files, because COCO tools would treat them as background images.
    """
    # A single thread streams `predictions` through the join, which preserves order and bounds memory.
    database.execute("SET threads = 1; SET disabled_optimizers = 'join_order,build_side_probe_side'")
    database.execute(_CATEGORIES)
    models = database.sql("SELECT DISTINCT model FROM predictions ORDER BY 1").fetchall()
    for prefix, labelled in (("", True), ("unlabelled/", False)):
        database.execute(_IMAGES, {"labelled": labelled})
        if database.sql("SELECT 1 FROM images LIMIT 1").fetchall():
            yield f"{prefix}annotations.json", _iter_annotation_chunks(database)
            for (model,) in models:
                key = f"{prefix}results/{quote(model, safe=' @+')}.json"
                database.execute("SET VARIABLE model = $model", {"model": model})
                yield key, _iter_json_list(database, _RESULTS)


def count_omitted_images(database: duckdb.DuckDBPyConnection) -> int:
    """Count the ranked images that cannot be exported, because no row has their size and objects."""
    [(image_count,)] = database.sql(
        """SELECT count(*) FROM ranked
           ANTI JOIN (FROM predictions WHERE width IS NOT NULL AND objects IS NOT NULL) USING (image)"""
    ).fetchall()
    return image_count


def _iter_annotation_chunks(database: duckdb.DuckDBPyConnection) -> Iterator[str]:
    yield EXPORT_SIGNATURE
    for name, query in _SECTIONS.items():
        yield f',\n"{name}":'
        yield from _iter_json_list(database, query)
    yield "}\n"


def _iter_json_list(database: duckdb.DuckDBPyConnection, query: str) -> Iterator[str]:
    entries = database.sql(f"SELECT to_json(entry)::text FROM ({query}) AS _(entry)")
    yield "["
    for batch_index, batch in enumerate(entries.to_arrow_reader(_ENTRIES_PER_BATCH)):
        yield (",\n" if batch_index else "") + ",\n".join(batch[0].to_pylist())
    yield "]"
