"""The last stages of `score`: the ranking, the checks and the report. Unchanged results are reused."""

import hashlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import metadata
from typing import NamedTuple

import pyarrow as pa

from boxscore.artifacts.execution import REPORT_FILE, Execution
from boxscore.artifacts.schemas import RANKING_TABLES
from boxscore.artifacts.tables import to_parquet
from boxscore.core.images import compute_content_hash
from boxscore.core.spill import iter_rebatched
from boxscore.datasets import Source
from boxscore.datasets.source import select_labelled
from boxscore.evaluation.ranking import (
    Ranking,
    hash_ranking_inputs,
    load_ranking,
    rank_models,
    update_summary,
)
from boxscore.scoring.checks import run_checks
from boxscore.scoring.counts import count_execution_images
from boxscore.settings.ranking import RankSettings
from boxscore.settings.score import ScoreSettings
from boxscore.storage import WORK_DIRECTORY, Directory

_FINGERPRINTS_KEY = f"{WORK_DIRECTORY}/reported"
_REPORTED_TABLES = ("predictions", "manifest", "promotions", *RANKING_TABLES)


class _Fingerprints(NamedTuple):
    """Hashes of what the stored results were derived from. An empty one matches nothing."""

    tables: str = ""
    """The settings, the labelled images, the problems, and the files of `_REPORTED_TABLES`."""
    checks: str = ""
    ranking_inputs: str = ""
    """The settings, the labelled images and their rows."""
    ranking_tables: str = ""


def rank_check_and_report(
    execution: Execution, settings: ScoreSettings, problems: pa.Table, source: Source
) -> None:
    """Write the ranking, the checks and the report. The first and last are skipped if no input changed."""
    output_directory = execution.output_directory
    stored, settings_hash = _load_fingerprints(output_directory), _hash_settings_and_listing(settings, source)
    report_inputs = settings_hash, to_parquet(problems)

    if is_ranked := bool(stored.tables) and stored.tables == _hash_tables(
        output_directory, _REPORTED_TABLES, report_inputs
    ):
        execution.ranking, ranking_inputs = load_ranking(output_directory), stored.ranking_inputs
    else:
        _store_fingerprints(output_directory, _Fingerprints())  # first, so that a crash forces a new report
        ranking_inputs = _hash_value(
            (settings_hash, hash_ranking_inputs(output_directory, settings, execution.models))
        )
        is_reusable = stored.ranking_inputs == ranking_inputs and stored.ranking_tables == _hash_tables(
            output_directory, [*RANKING_TABLES]
        )
        execution.ranking = (
            update_summary(output_directory, execution.models)
            if is_reusable
            else _rank_listed_images(execution, settings, source)
        )

    execution.totals = count_execution_images(execution)
    run_checks(execution, settings, execution.totals)
    checks = _hash_value([(check.status, check.message) for check in execution.checks if check.message])

    if not (is_ranked and checks == stored.checks and output_directory.has_key(REPORT_FILE)):
        from boxscore.reporting import write_report

        _store_fingerprints(output_directory, _Fingerprints())
        execution.record_status("unfinished")  # the report sees this attempt's counts
        write_report(output_directory, is_locked=True)
        tables = _hash_tables(output_directory, _REPORTED_TABLES, report_inputs)
        ranking_tables = _hash_tables(output_directory, [*RANKING_TABLES])
        _store_fingerprints(output_directory, _Fingerprints(tables, checks, ranking_inputs, ranking_tables))


def _rank_listed_images(execution: Execution, settings: ScoreSettings, source: Source) -> Ranking:
    batches = (batch for images in _iter_labelled_images(source) for batch in images.to_batches())
    labelled_images = pa.RecordBatchReader.from_batches(pa.schema({"image": pa.string()}), batches)
    return rank_models(execution.output_directory, settings, execution.models, labelled_images)


def _iter_labelled_images(source: Source) -> Iterator[pa.Table]:
    if source.labelled_count:
        for entries in source.iter_entries(["image", "labels_version"]):
            yield select_labelled(entries).select(["image"])


def _hash_settings_and_listing(settings: ScoreSettings, source: Source) -> str:
    """Hash the ranking settings, the version of boxscore, and the names of the labelled images."""
    inputs = settings.model_dump(include={"run", *RankSettings.model_fields}), metadata.version("boxscore")
    digest = hashlib.sha256(repr(inputs).encode())
    # The batch boundaries must not affect the hash, because unlabelled images move them.
    for images in iter_rebatched(_iter_labelled_images(source)):
        digest.update(to_parquet(images.combine_chunks()))
    return digest.hexdigest()


def _hash_tables(output_directory: Directory, names: Sequence[str], inputs: object = None) -> str:
    """Hash `inputs` and the listings of the tables `names`."""
    with ThreadPoolExecutor() as pool:  # each listing of a bucket is a network request
        files = [
            sorted(listing) for listing in pool.map(lambda name: [*output_directory.iter_files(name)], names)
        ]
    return _hash_value((inputs, files))


def _hash_value(value: object) -> str:
    return compute_content_hash(repr(value).encode())


def _load_fingerprints(output_directory: Directory) -> _Fingerprints:
    with suppress(FileNotFoundError):
        hashes = output_directory.read(_FINGERPRINTS_KEY).decode(errors="replace").split()
        return _Fingerprints(*hashes[: len(_Fingerprints._fields)])
    return _Fingerprints()


def _store_fingerprints(output_directory: Directory, fingerprints: _Fingerprints) -> None:
    output_directory.write(_FINGERPRINTS_KEY, " ".join(fingerprints).strip().encode())
