"""Write the tables of a ranking."""

from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any

import pyarrow as pa

from boxscore.artifacts.large_tables import write_batches
from boxscore.artifacts.schemas import RANKING_TABLES
from boxscore.artifacts.tables import write_table
from boxscore.core.spill import BATCH_ROWS
from boxscore.evaluation.metrics import METRICS
from boxscore.storage import Directory

_METRIC_COLUMNS = {
    column: pa.float64() for name, metric in METRICS.items() for column in metric.get_column_names(name)
}
SCHEMAS = RANKING_TABLES | {
    name: pa.unify_schemas([RANKING_TABLES[name], pa.schema(_METRIC_COLUMNS)])
    for name in ("summary", "slices")
}


def write_ranking_tables(output_directory: Directory, tables: dict[str, Any]) -> None:
    """Replace `tables`. Each is a list of rows, an Arrow table or a DuckDB relation."""
    with ThreadPoolExecutor() as pool:  # overlaps the latency of object-store requests
        writes = []
        for name, rows in tables.items():
            if isinstance(rows, list | pa.Table):
                table = pa.Table.from_pylist(rows, SCHEMAS[name]) if isinstance(rows, list) else rows
                writes.append(pool.submit(write_table, output_directory, name, table))
            else:
                batches = (pa.table(batch).cast(SCHEMAS[name]) for batch in rows.to_arrow_reader(BATCH_ROWS))
                first = next(batches, SCHEMAS[name].empty_table())
                write_batches(output_directory, name, chain([first], batches))
        for write in writes:
            write.result()
