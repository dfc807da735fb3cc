"""The report's section on the dataset: splits, classes, box sizes and problems."""

from boxscore.artifacts.schemas import Row
from boxscore.reporting.charts import build_histogram, build_histogram_chart
from boxscore.reporting.results import Results

_MAX_CLASSES = 30
_SIZE_BINS = 20


def build_dataset_section(results: Results) -> Row:
    # The manifest of scores keeps labelled images that are no longer listed. Separating the unlabelled
    # rows lets DuckDB skip their files, or read only their `split`.
    results.database.execute(
        """CREATE TEMP VIEW listed_manifest AS
           SELECT split, width, height, objects FROM manifest
           WHERE split <> 'unlabelled'
             AND (objects IS NULL OR image IN (SELECT image FROM ranked) OR NOT EXISTS (FROM verdict))"""
    )
    sizes = results.fetch_rows(
        """SELECT least(floor(sqrt((xmax - xmin) * (ymax - ymin) / width / height) * $bins), $bins - 1)::int
                  AS bin, count(*) AS objects
           FROM (SELECT width, height, unnest(objects, recursive := true) FROM listed_manifest)
           GROUP BY ALL""",
        bins=_SIZE_BINS,
    )
    counts = {row["bin"]: row["objects"] for row in sizes}
    outline = [build_histogram("objects", "c0", counts, _SIZE_BINS)] if counts else []
    return {
        "splits": results.fetch_rows(
            """SELECT split, count(*) AS images, sum(len(objects))::bigint AS objects,
                      count(*) FILTER (len(objects) = 0) AS background, max(len(objects)) AS max_objects
               FROM (FROM listed_manifest
                     UNION ALL BY NAME SELECT split FROM manifest WHERE split = 'unlabelled')
               GROUP BY split
               ORDER BY list_position(['train', 'val', 'test', 'all', 'unlabelled'], split)"""
        ),
        "classes": results.fetch_rows(
            """SELECT label, count(*) AS objects, count(*) OVER () AS classes
               FROM (SELECT unnest(objects).label AS label FROM listed_manifest)
               GROUP BY label ORDER BY objects DESC, label LIMIT $limit""",
            limit=_MAX_CLASSES,
        ),
        "sizes": outline and build_histogram_chart("Objects by size", "sqrt(box area / image area)", outline),
        "problems": results.fetch_rows(
            """SELECT kind, action, count(*) AS count, min({'path': path, 'detail': detail}, 3) AS examples
               FROM problems GROUP BY ALL ORDER BY count DESC, kind, action LIMIT 50"""
        ),
    }
