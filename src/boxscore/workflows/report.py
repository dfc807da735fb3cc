"""`boxscore report`: regenerate the report of an output directory."""

from boxscore.artifacts.execution import REPORT_FILE
from boxscore.artifacts.lease import acquire_lease
from boxscore.artifacts.sql import require_results
from boxscore.core.progress import log_message
from boxscore.evaluation.ranking import update_slices
from boxscore.reporting import write_report
from boxscore.settings.results import ReportSettings
from boxscore.storage import Directory


def report(settings: ReportSettings) -> str:
    """Write the report and return its path or URL."""
    results = Directory(settings.results)
    require_results(results)
    if settings.slice:
        lease = acquire_lease(results)
        try:
            for note in update_slices(results, settings.slice):
                log_message(note)
        finally:
            lease.release()
    write_report(results)
    return results.get_uri(REPORT_FILE)
