"""Build a `Source` from a location: list its files, detect the format, and pair images with labels."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.schemas import build_problem_table
from boxscore.core.arrow import with_column
from boxscore.core.images import IMAGE_SUFFIXES
from boxscore.core.progress import log_message
from boxscore.core.spill import SpilledTable
from boxscore.datasets.annotations.reader import AnnotationReader, RawAnnotationReader
from boxscore.datasets.annotations.records import LABELS, Labels
from boxscore.datasets.classes import ClassRules, extract_first_group
from boxscore.datasets.detection import read_all_formats
from boxscore.datasets.entries import build_entries
from boxscore.datasets.failures import require_readable_directories
from boxscore.datasets.formats import NO_LABELS
from boxscore.datasets.formats.manifest import find_manifest_image_root
from boxscore.datasets.joining import JoinedAnnotationReader, join_formats, join_locations
from boxscore.datasets.listing.archive import ZipDirectory, is_file, open_dataset_root
from boxscore.datasets.listing.files import DatasetFiles
from boxscore.datasets.listing.links import drop_duplicate_links
from boxscore.datasets.listing.locations import JoinedDirectory
from boxscore.datasets.listing.unused import report_unused_files
from boxscore.datasets.pairing.image_index import IncompleteListingError
from boxscore.datasets.partial_labels import (
    PartialAnnotationReader,
    add_unlabelled_classes,
    validate_declared_classes,
)
from boxscore.datasets.source import Source
from boxscore.errors import InputError
from boxscore.settings.data import DataSettings
from boxscore.storage import Directory


def discover_source(
    settings: DataSettings,
    *,
    outputs: Sequence[Directory] = (),
    classes: Sequence[str] = (),
    skip_unreadable: bool = False,
) -> Source:
    """List `settings.data` and `settings.more_data`, and pair their images with labels, opening no image.

    Files in `outputs` are excluded. A label that differs from one of `classes` only in case or spacing takes
    that spelling. With `skip_unreadable`, an unreadable annotation file that no flag selects is a problem.
    """
    sources = [
        _discover_location(settings.model_copy(update={"data": location}), outputs, classes, skip_unreadable)
        for location in (settings.data, *settings.more_data)
    ]
    source = _join_sources(sources) if settings.more_data else sources[0]
    pa.default_memory_pool().release_unused()
    if source.format != NO_LABELS:
        _validate_format_options(settings, source.format.split("+"))
    if settings.label_from and source.labelled_count and not classes:
        _validate_label_pattern(settings.label_from, source.get_labelled_images())
    return _apply_labelled_classes(source, settings, classes) if settings.labelled_classes else source


def _discover_location(
    settings: DataSettings, outputs: Sequence[Directory], classes: Sequence[str], skip_unreadable: bool
) -> Source:
    with suppress(IncompleteListingError):
        return _build_source(_list_dataset(settings, outputs, classes, narrow_listing=True), skip_unreadable)
    return _build_source(_list_dataset(settings, outputs, classes, narrow_listing=False), skip_unreadable)


def _build_source(files: DatasetFiles, skip_unreadable: bool) -> Source:
    labels_by_format, problems = read_all_formats(files, skip_unreadable=skip_unreadable)
    entries, reader = _join_labels(files, labels_by_format or {NO_LABELS: Labels(LABELS.empty_table(), "")})
    entries, duplicates = drop_duplicate_links(files.root, entries)
    problem_table = build_problem_table(problems + duplicates)
    unused = report_unused_files(files, problem_table["path"])
    if files.is_narrowed:  # the labels of images that --include excluded from the listing
        problem_table = problem_table.filter(pc.field("kind") != "no_image")
    has_sidecars = any(labels.parse for labels in labels_by_format.values())
    source = Source(
        files.root,
        "+".join(labels_by_format) or NO_LABELS,
        entries,
        reader,
        pa.concat_tables([problem_table, unused]),
        next((labels.numbering for labels in labels_by_format.values() if labels.numbering), None),
        label_locations=(files.label_directory.url,) if has_sidecars else (),
    )
    origins = " and ".join(labels.origin for labels in labels_by_format.values())
    summary = (
        f"{source.format} labels for {source.labelled_count:,} from {origins}" if origins else "no labels"
    )
    if files.is_narrowed and not origins:
        summary += " in the directories that --include lists; name other labels with --annotations"
    log_message(f"{files.root}: {source.image_count:,} images, {summary}")
    return source


def _join_labels(
    files: DatasetFiles, labels_by_format: dict[str, Labels]
) -> tuple[SpilledTable, AnnotationReader]:
    labels_by_name = {f"{name} labels": labels for name, labels in labels_by_format.items()}
    entries = {name: build_entries(files, labels) for name, labels in labels_by_name.items()}
    readers: dict[str, AnnotationReader] = {
        name: RawAnnotationReader.from_labels(files.label_directory, labels, files.settings, files.classes)
        for name, labels in labels_by_name.items()
    }
    if len(readers) > 1:
        return join_formats(entries), JoinedAnnotationReader(readers)
    [name] = readers
    return entries[name], readers[name]


def _join_sources(sources: list[Source]) -> Source:
    """Return one `Source` whose keys and problem paths are relative to the common parent of `sources`."""
    root = JoinedDirectory([source.root for source in sources])
    sources_by_prefix = dict(zip(root.roots_by_prefix, sources, strict=True))
    format_names = dict.fromkeys(source.format for source in sources if source.format != NO_LABELS)
    return Source(
        root,
        "+".join(format_names) or NO_LABELS,
        join_locations({prefix: source.entry_table for prefix, source in sources_by_prefix.items()}),
        JoinedAnnotationReader({key: source.annotation_reader for key, source in sources_by_prefix.items()}),
        pa.concat_tables(
            with_column(
                source.problems, "path", pc.binary_join_element_wise(prefix, source.problems["path"], "")
            )
            for prefix, source in sources_by_prefix.items()
        ),
        location_prefixes=tuple(sources_by_prefix),
    )


def _apply_labelled_classes(source: Source, settings: DataSettings, classes: Sequence[str]) -> Source:
    """Apply --labelled-classes for a model's `classes`, or else for all the classes in the labels."""
    if not classes:
        labels, rules = set[str]().union(*source.iter_labels()), ClassRules(settings, ())
        classes = sorted(filter(None, map(rules.resolve_class, labels)))
        validate_declared_classes(settings.labelled_classes, {*labels, *classes})
    entries = add_unlabelled_classes(source.entry_table, source.root, settings, classes)
    return replace(
        source,
        entry_table=entries,
        annotation_reader=PartialAnnotationReader(source.annotation_reader),
    )


def _validate_format_options(settings: DataSettings, format_names: list[str]) -> None:
    """Raise `InputError` unless the format options apply to one of `format_names`."""
    for name in format_names[1:]:
        with suppress(InputError):
            settings.validate_format_options(name)
            return
    settings.validate_format_options(format_names[0])


def _list_dataset(
    settings: DataSettings, outputs: Sequence[Directory], classes: Sequence[str], *, narrow_listing: bool
) -> DatasetFiles:
    assert settings.data
    root = open_dataset_root(settings.data)
    files = DatasetFiles(root, settings, outputs, classes, narrow_listing=narrow_listing)
    if not files.images and (image_root := find_manifest_image_root(files)):
        overrides = {"data": image_root, "annotations": root.url, "format": "manifest"}
        files = DatasetFiles(
            open_dataset_root(image_root),
            settings.model_copy(update=overrides),
            outputs,
            classes,
            narrow_listing=narrow_listing,
        )
    if not any(files.select_included(batch, "path") for batch in files.images.iter_batches(["path"])):
        require_readable_directories(files.root, files.unreadable_directories)
        raise InputError(_describe_missing_images(files))
    return files


def _describe_missing_images(files: DatasetFiles) -> str:
    root, include = files.root, files.settings.include
    if not isinstance(root, ZipDirectory) and is_file(root):
        return (
            f"{root} is a single file. Pass the directory or ZIP file that contains the images. "
            "Select an annotation file with --annotations, and images with --include."
        )
    if include:
        return (
            f"No image in {root} matches --include {include}. The glob is relative to that "
            "directory; * matches within one directory and ** matches across directories."
        )
    problems = report_unused_files(files, pa.array([], pa.string())).slice(0, 1).to_pylist()
    example = "".join(f" {problem['path']}: {problem['detail']}." for problem in problems)
    return f"{root} contains no image ({', '.join(IMAGE_SUFFIXES)}). Check the path.{example}"


def _validate_label_pattern(pattern: str, images: pa.Array) -> None:
    if not any(extract_first_group(pattern, image.as_py()) for image in images):
        raise InputError(
            f"--label-from {pattern} matches no image's path, such as {images[0]}. Change the pattern."
        )
