"""The views that derive from the stored tables, in the SQL of DuckDB, Athena and Spark."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from boxscore.artifacts.schemas import DETECTIONS


class Dialect(NamedTuple):
    """The SQL fragments in which the engines differ."""

    first_model_id: str
    """Of `runs.models`, or null if that list is empty."""
    box: str
    """An expression with one row for each detection above the threshold."""
    box_join: str = ""
    """The join that `box` requires."""


BOXES_ABOVE_THRESHOLD = (
    "list_filter(detections, lambda box: box.score >= coalesce(class_thresholds[box.label], threshold))"
)
"""A DuckDB expression over `predictions`."""
DIALECTS = {
    "duckdb": Dialect("models[1].model_id", f"unnest({BOXES_ABOVE_THRESHOLD})"),
    "spark": Dialect(
        "try_element_at(models, 1).model_id",
        "explode(filter(detections, "
        "box -> box.score >= coalesce(try_element_at(class_thresholds, box.label), threshold)))",
    ),
    # UNNEST yields one column for an array of arrays. For an array of rows, that depends on the engine.
    "athena": Dialect(
        "element_at(models, 1).model_id",
        "singleton[1]",
        "\n  CROSS JOIN UNNEST(transform(filter(detections, "
        "box -> box.score >= coalesce(element_at(class_thresholds, box.label), threshold)), "
        "box -> ARRAY[box])) AS singletons (singleton)",
    ),
}

_LEADING_COLUMNS = "model, model_id, image, uri, split, width, height, scored_at"
_TRAILING_COLUMNS = "captured_at, execution_id, attributes"
_BOX_COLUMNS = ", ".join(f"box.{field.name} AS {field.name}" for field in DETECTIONS.value_type)
_DETECTIONS = f"""SELECT {_LEADING_COLUMNS},
  {_BOX_COLUMNS},
  {_TRAILING_COLUMNS}
FROM (
  SELECT {_LEADING_COLUMNS}, {_TRAILING_COLUMNS},
    {{box}} AS box
  FROM {{predictions}} AS results{{box_join}}
) AS boxes"""
# An execution lists each training run's best model before its other models.
# A failed read, as of an archived image during a backfill, ranks after every other model's result.
_CURRENT = """WITH priorities AS (
  SELECT model_id,
    row_number() OVER (ORDER BY max(promoted_at) DESC NULLS LAST, min(preference), model_id) AS priority
  FROM (
    SELECT model_id, promoted_at, 0 AS preference FROM {promotions} AS promoted
    UNION ALL SELECT model_id, NULL, 1 FROM {summary} AS ranking WHERE best
    UNION ALL SELECT max_by({first_model_id}, started_at), NULL, 2
      FROM {runs} AS executions WHERE {first_model_id} IS NOT NULL
    UNION ALL SELECT DISTINCT model_id, NULL, 3 FROM {predictions} AS results
  ) AS candidates
  GROUP BY model_id
), selected AS (
  SELECT image,
    min_by(priority, priority + if(status <> 'ok' AND content_hash IS NULL, 1000000, 0)) AS priority
  FROM {predictions} AS results JOIN priorities ON results.model_id = priorities.model_id
  GROUP BY image
)
SELECT results.* FROM {predictions} AS results
JOIN priorities ON results.model_id = priorities.model_id
JOIN selected ON results.image = selected.image AND priorities.priority = selected.priority"""

VIEWS = {
    "detections": _DETECTIONS,
    "current": _CURRENT,
    "current_detections": _DETECTIONS.replace("{predictions}", "{current}"),
    "new_predictions": """SELECT * FROM {predictions} AS results
WHERE execution_id = (SELECT max_by(execution_id, started_at) FROM {runs} AS executions)""",
}
"""Each view's query, whose placeholders are tables, earlier views, and the fields of `Dialect`."""


def build_view_query(name: str, dialect: str, relations: Mapping[str, str]) -> str:
    """Return the query of the view `name`. `relations` has the name or subquery of each table and view."""
    return VIEWS[name].format_map({**relations, **DIALECTS[dialect]._asdict()})


def resolve_dependencies(names: Iterable[str]) -> set[str]:
    """Return `names`, and every table and view that those among `VIEWS` read."""
    resolved = set(names)
    for name, template in reversed(VIEWS.items()):
        if name in resolved:
            resolved |= set(re.findall(r"\{(\w+)\}", template)) - set(Dialect._fields)
    return resolved
