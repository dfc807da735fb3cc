"""`boxscore schema`: print the DDL for an output directory, or for a Parquet export."""

from boxscore.artifacts.sql import has_results
from boxscore.core.progress import log_message
from boxscore.errors import InputError
from boxscore.exporting.ddl import iter_export_statements, iter_result_statements
from boxscore.exporting.detections_table import read_table_schema
from boxscore.settings.results import SchemaSettings
from boxscore.storage import Directory


def schema(settings: SchemaSettings) -> str:
    directory, statements = Directory(settings.results), list[str]()
    if has_results(directory):
        statements += iter_result_statements(directory, settings.dialect)
    if export_schema := read_table_schema(directory):
        statements += iter_export_statements(directory, export_schema, settings.dialect)
    if not statements:
        raise InputError(
            f"{directory} holds no boxscore results and no exported detections. "
            "Specify the --out directory of train, score, evaluate, inspect or export --format parquet."
        )
    if settings.dialect == "athena" and not directory.url.startswith("s3://"):
        log_message(f"Athena reads only s3:// locations. Copy {directory} there, and change each LOCATION.")
    return "\n\n".join(f"{statement};" for statement in statements)
