"""Report every listed file that is not an image, not a used annotation file, and not known to be harmless."""

from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.schemas import PROBLEMS, Problem, build_problem_table
from boxscore.datasets.failures import UNREADABLE_DIRECTORY
from boxscore.datasets.listing.files import DatasetFiles
from boxscore.datasets.paths import SPLIT_WORD

HARMLESS_FILE = (
    r"(^|/)((readme|licen[cs]e|copying|citation|changelog|notice|authors)([-_.][^/]*)?\.(txt|html|pdf|cff)"
    r"|readme|licen[cs]e|copying|notice|(requirements|images)\.txt|thumbs\.db|desktop\.ini|_SUCCESS|report\.html"
    r"|synth\.json|(manifest|problems)/\d+\.parquet)$"
    r"|\.(md|rst|py|ipynb|sh|cache|crc|md5|sha1|sha256)$"
)
"""Documentation, code, checksums, caches, FiftyOne's list of all images, and `inspect` and `synth` output."""
_NON_LABEL_KINDS = (
    (
        r"\.(jp2|j2k|jpx|jpf|jxl|jfif|heic|heif|dcm|dicom|dng|cr[23]|nef|arw|raf|orf|exr|hdr|p[bgpn]m|psd|svg|tga)$",
        "unsupported_image",
        "its image format is not supported; convert it to JPEG, PNG or TIFF",
    ),
    (
        r"\.(mp4|m4v|mov|avi|mkv|webm|mpe?g|wmv|flv|mts|h26[45])$",
        "video_file",
        "videos are not decoded; extract its frames as images",
    ),
    (r"\.(zip|tar|tgz|gz|bz2|xz|zst|7z|rar)$", "archive_file", "it is an archive; extract it"),
)
_KINDS = (
    *_NON_LABEL_KINDS,
    (
        rf"(^|[/_-])({SPLIT_WORD}|trainval)([_-][^/]*)?\.txt$",
        "unused_split_list",
        "it is named like a split list, but no split is read from it",
    ),
    ("", "unknown_file", "it contains no labels in a supported format"),
)
"""The `(path pattern, kind, detail)` of an unused file. The first matching pattern applies."""


def report_unused_files(files: DatasetFiles, reported_paths: pa.ChunkedArray) -> pa.Table:
    """Return `PROBLEMS` for the files that are neither used nor in `reported_paths`. Fetch no file."""
    problems = [
        Problem(key, UNREADABLE_DIRECTORY, "skipped", "it cannot be listed; check its permissions")
        for key in files.unreadable_directories
    ]
    problems += files.excluded_directories
    problems += [
        Problem(file.key, kind, "skipped", detail) for file, (kind, detail) in files.skipped_files.items()
    ]
    tables = [build_problem_table(problems)]
    keys = _select_requested_keys(files, files.list_unused_keys())
    keys = keys.filter(
        pc.invert(pc.or_(pc.is_in(keys, reported_paths), _match_paths(keys, f"{HARMLESS_FILE}|/$")))
    )
    for pattern, kind, detail in _KINDS:
        mask = _match_paths(keys, pattern)
        paths, keys = keys.filter(mask), keys.filter(pc.invert(mask))
        constants = [pa.repeat(value, len(paths)) for value in (kind, "skipped", detail)]
        tables.append(pa.table([paths, *constants], schema=PROBLEMS))
    return pa.concat_tables(tables)


def _select_requested_keys(files: DatasetFiles, keys: pa.Array) -> pa.Array:
    """Omit the `keys` that --include, --format or --annotations deselects, unless a format examined them."""
    masks = [pc.match_substring_regex(keys, files.include_pattern)]
    if files.settings.format or files.settings.annotations:
        masks.append(_match_paths(keys, "|".join(pattern for pattern, *_ in _NON_LABEL_KINDS)))
    is_examined = pc.is_in(keys, pa.array(files.list_unrecognized(all_suffixes=True), pa.string()))
    return keys.filter(pc.or_(reduce(pc.and_, masks), is_examined))


def _match_paths(paths: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(paths, pattern, ignore_case=True)
