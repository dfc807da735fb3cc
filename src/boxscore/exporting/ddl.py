"""The statements that declare boxscore's tables and views in Athena and Spark."""

from collections.abc import Iterator

import pyarrow as pa

from boxscore.artifacts.relations import SCHEMAS
from boxscore.artifacts.views import VIEWS, build_view_query
from boxscore.exporting.detections_table import PARTITION_COLUMN, TABLE_DIRECTORY
from boxscore.storage import Directory

_EXPORT_TABLE = "exported_detections"
_TYPE_NAMES = {pa.string(): "string", pa.float64(): "double", pa.int64(): "bigint", pa.bool_(): "boolean"}
# With projection, Athena finds a new date without MSCK REPAIR TABLE. A camera's clock can show any date.
_ATHENA_PROJECTION = f"""TBLPROPERTIES (
  'projection.enabled' = 'true',
  'projection.{PARTITION_COLUMN}.type' = 'date',
  'projection.{PARTITION_COLUMN}.format' = 'yyyy-MM-dd',
  'projection.{PARTITION_COLUMN}.range' = '1970-01-01,NOW+1YEARS'
)"""


def iter_result_statements(results: Directory, dialect: str) -> Iterator[str]:
    """Yield the statements for an output directory, also for the tables that it does not have yet.

    `history` is omitted, because its files share their directories with the models.
    """
    for name, schema in SCHEMAS.items():
        if name != "history":
            yield _build_table_statement(name, schema, results.get_uri(name), dialect)
    quote = '"' if dialect == "athena" else "`"  # Athena parses views as Trino, and tables as Hive
    relations = {name: f"{quote}{name}{quote}" for name in (*SCHEMAS, *VIEWS)}
    for name in VIEWS:
        yield f"CREATE OR REPLACE VIEW {relations[name]} AS\n{build_view_query(name, dialect, relations)}"


def iter_export_statements(export: Directory, schema: pa.Schema, dialect: str) -> Iterator[str]:
    """Yield the statements for the Parquet export in `export`, whose files have `schema`."""
    location = export.get_uri(TABLE_DIRECTORY)
    yield _build_table_statement(_EXPORT_TABLE, schema, location, dialect, is_partitioned=True)
    if dialect == "spark":
        yield f"-- Repeat this after each export.\nMSCK REPAIR TABLE `{_EXPORT_TABLE}` SYNC PARTITIONS"


def _build_table_statement(
    name: str, schema: pa.Schema, location: str, dialect: str, *, is_partitioned: bool = False
) -> str:
    columns = ",\n".join(f"  `{field.name}` {_format_type(field.type)}" for field in schema)
    escaped_location = location.replace("\\", "\\\\").replace("'", "\\'")
    partition_clause = f"PARTITIONED BY (`{PARTITION_COLUMN}` date)" if is_partitioned else ""
    location_clause = f"LOCATION '{escaped_location}/'"
    if dialect == "athena":
        clauses = [
            partition_clause,
            "STORED AS PARQUET",
            location_clause,
            _ATHENA_PROJECTION if is_partitioned else "",
        ]
    else:  # Athena reads subdirectories by default
        options = "OPTIONS (recursiveFileLookup 'true')" if name == "predictions" else ""
        clauses = ["USING parquet", options, partition_clause, location_clause]
    header = f"CREATE {'EXTERNAL ' * (dialect == 'athena')}TABLE IF NOT EXISTS `{name}` (\n{columns}\n)"
    return "\n".join([header, *filter(None, clauses)])


def _format_type(data_type: pa.DataType) -> str:
    """Return the Hive name of `data_type`, which both dialects use."""
    if pa.types.is_map(data_type):
        return f"map<{_format_type(data_type.key_type)},{_format_type(data_type.item_type)}>"
    if pa.types.is_list(data_type):
        return f"array<{_format_type(data_type.value_type)}>"
    if pa.types.is_struct(data_type):
        return f"struct<{','.join(f'`{field.name}`:{_format_type(field.type)}' for field in data_type)}>"
    return "timestamp" if pa.types.is_timestamp(data_type) else _TYPE_NAMES[data_type]
