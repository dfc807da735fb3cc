"""Read the output manifest of a SageMaker Ground Truth bounding box job, which Rekognition also uses."""

from functools import partial

from boxscore.artifacts.schemas import Problem
from boxscore.datasets.annotations.documents import Json, decode_json_lines, require_structure
from boxscore.datasets.annotations.records import Labels
from boxscore.datasets.annotations.shapes import Object, convert_to_corners, create_object, parse_number
from boxscore.datasets.listing.files import DatasetFiles, File
from boxscore.datasets.pairing.annotation_files import AnnotationFile, build_box_table, merge_annotation_files
from boxscore.datasets.pairing.numbering import normalize_id

FILE_DESCRIPTION = "a SageMaker Ground Truth manifest"

_KEYS = (b'"source-ref"', b'"class-map"', b'"annotations"')


def find_files(files: DatasetFiles) -> list[File]:
    return files.find_annotation_files(
        (".manifest", ".jsonl", ".json"), lambda data: all(key in data for key in _KEYS)
    )


def read_labels(files: DatasetFiles, format_files: list[File]) -> Labels:
    return merge_annotation_files(files, files.parse_files(format_files, partial(_parse_file, files)))


def _parse_file(files: DatasetFiles, file: File) -> AnnotationFile | None:
    with require_structure(file, "a SageMaker Ground Truth manifest"):
        # A line without a job is an image that failed or was not labelled yet.
        jobs_by_line = [(line["source-ref"], _list_jobs(line)) for line in decode_json_lines(file)]
        latest_jobs = [(name, jobs[-1]) for name, jobs in jobs_by_line if jobs]
        # Human labels have a `confidence` too, which measures the agreement between workers.
        human_jobs = [(name, job) for name, job in latest_jobs if job.get("human-annotated") != "no"]
        if latest_jobs and not human_jobs and not files.accept_predictions(file):
            return None
        jobs = latest_jobs if files.is_named(file) else human_jobs
        problems = []
        if automatic_count := len(latest_jobs) - len(jobs):
            detail = (
                f"a model labelled {automatic_count:,} of its images; name it with --annotations to use them"
            )
            problems.append(Problem(file.key, "predictions", "skipped", detail))
        if chained_count := sum(len(line_jobs) > 1 for _, line_jobs in jobs_by_line):
            detail = f"{chained_count:,} of its images have the labels of several jobs; the latest is used"
            problems.append(Problem(file.key, "repeated_labels", "skipped", detail))
        sizes = [(job.get("image_size") or [{}])[0] for _, job in jobs]
        return AnnotationFile(
            file,
            names=[str(name) for name, _ in jobs],
            boxes=build_box_table(
                [_parse_object(box, job["class-map"]) for box in job["annotations"]] for _, job in jobs
            ),
            declared_wh=[(float(size.get("width") or 0), float(size.get("height") or 0)) for size in sizes],
            problems=problems,
        )


def _list_jobs(line: Json) -> list[Json]:
    """Return each bounding box attribute of `line`, merged with its metadata, from oldest to latest."""
    jobs = [
        line[f"{name}-metadata"] | value
        for name, value in line.items()
        if isinstance(value, dict) and "annotations" in value
    ]
    return sorted(jobs, key=lambda job: job.get("creation-date") or "")


def _parse_object(box: Json, class_names: dict[str, str]) -> Object:
    numbers = [parse_number(str(box.get(key))) for key in ("left", "top", "width", "height")]
    return create_object(
        class_names.get(normalize_id(box.get("class_id"))), convert_to_corners(numbers, "xywh")
    )
