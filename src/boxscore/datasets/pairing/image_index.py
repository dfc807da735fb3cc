"""Match a label file's path, or an image name inside a label file, to a listed image."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import takewhile
from operator import eq
from pathlib import PurePosixPath
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from boxscore.core.spill import SpilledTable
from boxscore.datasets.paths import (
    IMAGE_SUFFIX_PATTERN,
    get_basename,
    get_directories,
    get_parent,
    infer_split_from_directory,
    infer_split_from_name,
    normalize_directory_key,
    split_words,
)
from boxscore.errors import InputError

NO_IMAGE = -1
_NAME_BATCH_SIZE = 10_000
_UPLOAD_PREFIX = r"^[0-9a-f]{8}(-|__)"
"""Label Studio adds this to the name of an uploaded file."""
_LEADING_ZEROS = r"^0+(?P<number>\d+)$"
_LOOSE_MATCH_PENALTY = 1_000_000

MatchScore = tuple[int, ...]
"""How well a name matches an image, compared lexicographically; greater is better."""
Candidate = tuple[int, str]
"""An image's row and path."""


class IncompleteListingError(Exception):
    """A name matches a listed image inexactly, so an image that was not listed may match it better."""


def compute_stems(paths: pa.Array) -> pa.Array:
    """Return lower-case NFC file names without image suffixes, as Windows and macOS compare them."""
    return pc.replace_substring_regex(_normalize_file_names(paths), IMAGE_SUFFIX_PATTERN, "")


def _normalize_file_names(paths: pa.Array) -> pa.Array:
    return pc.utf8_lower(pc.utf8_normalize(pc.replace_substring_regex(paths, r"^.*/", ""), "NFC"))


@lru_cache(maxsize=4096)
def _is_same_directory(directory: str, file_key: str, image_directory: str) -> bool:
    """Return whether `directory`, as written in the file `file_key`, is `image_directory`."""
    declared = normalize_directory_key(f"{get_parent(file_key)}/{directory}")
    return declared == normalize_directory_key(image_directory)


def _group_by_stem(images: pa.Table) -> dict[str, list[Candidate]]:
    """Group `images` by stem and, if a stem is shared, also by `innermost_directory/stem`."""
    images_by_stem = defaultdict(list)
    for row, image, stem in zip(*images.to_pydict().values(), strict=True):
        images_by_stem[stem].append((row, image))
    for stem in [stem for stem, candidates in images_by_stem.items() if len(candidates) > 1]:
        for row, image in images_by_stem[stem]:
            innermost = "".join(normalize_directory_key(get_parent(image))[-1:])
            images_by_stem[f"{innermost}/{stem}"].append((row, image))
    return images_by_stem


class ImageIndex:
    """Matches by file stem, then by directory among images with equal stems. Returns only listed images.

    A name is matched loosely only if no image has its stem, and never takes an image from an exact match.
    Each search scans the listing, and loads only the images that it selects.
    """

    def __init__(self, images: SpilledTable, unlisted_directories: Sequence[str]) -> None:
        self._images = images
        self._is_complete = not unlisted_directories
        self._unlisted = {
            part
            for directory in unlisted_directories
            for part in normalize_directory_key(get_basename(directory))
        }
        self._get_directory_score = lru_cache(maxsize=4096)(self._score_directory)

    def get_keys(self, rows: np.ndarray | Sequence[int]) -> pa.ChunkedArray:
        return self._images.take_rows(np.asarray(rows, int), ["path"])[0]

    def iter_keys(self) -> Iterator[pa.ChunkedArray]:
        """Yield the keys of all images, in batches."""
        return (batch[0] for batch in self._images.iter_batches(["path"]))

    def find_rows(self, pattern: str, *, ignore_case: bool = False) -> np.ndarray:
        """Return the rows of the images whose key matches the regular expression `pattern`."""
        return self._stems.filter_rows(
            lambda batch: pc.match_substring_regex(batch["path"], pattern, ignore_case=ignore_case),
            ["row", "path"],
        )["row"].to_numpy()

    def find_stems(self, pattern: str) -> pa.ChunkedArray:
        """Return the stems that match the regular expression `pattern`."""
        return self._stems.filter_rows(lambda batch: pc.match_substring_regex(batch[0], pattern), ["stem"])[0]

    def has_stems(self, stems: pa.Array) -> pa.Array:
        """Return whether some image has each of `stems`."""
        return pc.is_in(stems, self._select_by_stem(stems, ["stem"])[0])

    def has_candidates(self, sidecar_names: pa.Array) -> pa.Array:
        """Return whether some image has the stem of each sidecar path, given without its own suffix."""
        return self._resolve_stems(sidecar_names, are_sidecars=True)[0].is_valid()

    def match_names(
        self, names: Sequence[str], file_key: str = "", *, are_sidecars: bool = False
    ) -> np.ndarray:
        """Return the row of the image for each of `names`, or `NO_IMAGE`.

        `names` are paths as written in the file `file_key`, with or without a suffix. If several match one
        image, only the best matches are kept. If they `are_sidecars`, a tie raises `InputError`.
        Raise `IncompleteListingError` if the result could depend on a directory that was not listed.
        """
        names = self._decode_url_escapes(names)
        stems, is_loose = self._resolve_stems(pa.array(names, pa.string()), are_sidecars=are_sidecars)
        rows, scores = np.full(len(names), NO_IMAGE), np.zeros(len(names), int)
        for index, candidates in self._iter_candidates(names, stems, file_key):
            rows[index], scores[index] = self._select_best_candidate(names[index], file_key, candidates)
        scores -= _LOOSE_MATCH_PENALTY * is_loose
        if not self._is_complete and is_loose[rows != NO_IMAGE].any():
            raise IncompleteListingError
        groups = np.unique(rows, return_inverse=True)[1]
        best_scores = np.full(len(rows), np.iinfo(int).min)
        np.maximum.at(best_scores, groups, scores)
        rows[scores < best_scores[groups]] = NO_IMAGE
        if are_sidecars:
            self._require_unique_matches(names, rows)
        return rows

    @cached_property
    def _stems(self) -> SpilledTable:
        """The `row`, `path` and `stem` of each image."""

        def iter_batches() -> Iterator[pa.Table]:
            end = 0
            for keys in self.iter_keys():
                start, end = end, end + len(keys)
                yield pa.table({"row": np.arange(start, end), "path": keys, "stem": compute_stems(keys)})

        return SpilledTable(iter_batches())

    def _select_by_stem(self, stems: pa.Array, columns: Sequence[str] | None = None) -> pa.Table:
        return self._stems.filter_rows(lambda batch: pc.is_in(batch["stem"], stems), columns, len(stems))

    def _resolve_stems(self, names: pa.Array, *, are_sidecars: bool) -> tuple[pa.Array, np.ndarray]:
        """Return the image stem for each of `names`, or null, and the mask of those that match loosely."""
        file_names = _normalize_file_names(names)
        stems = pc.replace_substring_regex(file_names, IMAGE_SUFFIX_PATTERN, "")
        # `a.png.txt` belongs to `a.png.jpg` if that exists, but the entry `a.png` belongs to `a.png`.
        exact = [file_names, stems] if are_sidecars else [stems, file_names]
        resolved = self._fill_stems(pa.nulls(len(names), pa.string()), exact)
        is_loose = np.array(resolved.is_null(), bool)
        if resolved.null_count:
            resolved = self._fill_stems(resolved, [pc.replace_substring_regex(stems, _UPLOAD_PREFIX, "")])
        if resolved.null_count and not are_sidecars:
            resolved = pc.coalesce(resolved, self._restore_leading_zeros(names))
        return resolved, is_loose

    def _fill_stems(self, resolved: pa.Array, candidates: list[pa.Array]) -> pa.Array:
        for stems in candidates:
            if resolved.null_count:
                resolved = pc.coalesce(resolved, pc.if_else(self.has_stems(stems), stems, None))
        return resolved

    def _restore_leading_zeros(self, names: pa.Array) -> pa.Array:
        """Return the stem for each name that is only a number, as a spreadsheet saves `0007`, or null."""
        if not pc.any(pc.utf8_is_digit(names)).as_py():
            return pa.nulls(len(names), pa.string())
        padded = self._stems.filter_rows(
            lambda batch: pc.is_in(pc.struct_field(pc.extract_regex(batch[0], _LEADING_ZEROS), 0), names),
            ["stem"],
            len(names),
        )[0].unique()
        numbers = pc.replace_substring_regex(padded, _LEADING_ZEROS, r"\1")
        counts = pc.value_counts(numbers)
        is_unique = pc.is_in(numbers, counts.field("values").filter(pc.equal(counts.field("counts"), 1)))
        return padded.filter(is_unique).take(pc.index_in(names, numbers.filter(is_unique)))

    def _decode_url_escapes(self, names: Sequence[str]) -> Sequence[str]:
        """Decode names such as `my%20cat.jpg`, unless an image has that literal name."""
        if not any("%" in name for name in names):
            return names
        is_literal = self.has_stems(compute_stems(pa.array(names, pa.string()))).to_pylist()
        return [name if literal else unquote(name) for name, literal in zip(names, is_literal, strict=True)]

    def _iter_candidates(
        self, names: Sequence[str], stems: pa.Array, file_key: str
    ) -> Iterator[tuple[int, list[Candidate]]]:
        """Yield each name's index and the images with its stem, in batches to bound memory."""
        order = pc.sort_indices(stems).slice(0, len(stems) - stems.null_count)
        images = self._select_by_stem(stems).sort_by("stem").combine_chunks()
        for start in range(0, len(order), _NAME_BATCH_SIZE):
            indices = order.slice(start, _NAME_BATCH_SIZE)
            batch_stems = stems.take(indices).to_pylist()
            first = bisect_left(images["stem"], batch_stems[0], key=str)
            images_by_stem = _group_by_stem(
                images[first : bisect_right(images["stem"], batch_stems[-1], key=str)]
            )
            for index, stem in zip(indices.to_pylist(), batch_stems, strict=True):
                # Frames of different videos share stems, so try the innermost directory first.
                innermost = "".join(
                    normalize_directory_key(f"{get_parent(file_key)}/{get_parent(names[index])}")[-1:]
                )
                yield index, images_by_stem.get(f"{innermost}/{stem}") or images_by_stem.get(stem, [])

    def _select_best_candidate(
        self, name: str, file_key: str, candidates: list[Candidate]
    ) -> tuple[int, int]:
        """Return the row of the best candidate, and a score that ranks names competing for that row."""
        directory, _, file = name.rpartition("/")
        ranked: list[tuple[MatchScore, int, str]] = []
        for row, image in candidates:
            image_directory, _, image_file = image.rpartition("/")
            if (score := self._get_directory_score(directory, file_key, image_directory)) is not None:
                same_file = file.lower() == image_file.lower()
                ranked.append(
                    ((*score, same_file, image.endswith(name), image_file.startswith(file)), row, image)
                )
        if not ranked:
            return NO_IMAGE, 0
        ranked.sort(reverse=True)
        if len(ranked) > 1 and ranked[0][0] == ranked[1][0]:
            raise InputError(
                f"The labels for {name}{f' in {file_key}' if file_key else ''} match both "
                f"{ranked[1][2]} and {ranked[0][2]}. Pass one directory as the data and the labels with "
                "--annotations, or rename one of the images."
            )
        (suffix_length, shared_count, _, _, has_name, *_), row, image = ranked[0]
        if not self._is_complete and not _is_same_directory(directory, file_key, get_parent(image)):
            raise IncompleteListingError
        return row, (suffix_length * 100 + shared_count) * 2 + has_name

    def _score_directory(self, directory: str, file_key: str, image_directory: str) -> MatchScore | None:
        """Score `image_directory` for a name in `directory`. Return None if the name refers to another."""
        declared, actual = (
            normalize_directory_key(f"{get_parent(file_key)}/{directory}"),
            normalize_directory_key(image_directory),
        )
        file_stem = PurePosixPath(file_key).stem
        hinted = {*split_words(file_stem), *normalize_directory_key(file_stem)}
        referenced = set(declared) & self._directory_names
        unmatched = set(actual) - set(declared) - hinted
        if referenced - set(actual) and unmatched:
            return None
        suffix_length = sum(takewhile(bool, map(eq, declared[::-1], actual[::-1]))) + (declared == actual)
        split = infer_split_from_name(file_stem) or infer_split_from_directory("/".join(declared))
        same_split = split is not None and split == infer_split_from_directory(image_directory)
        return suffix_length, len(set(actual) - unmatched), same_split, not unmatched

    @cached_property
    def _directory_names(self) -> set[str]:
        directories = (key for keys in self.iter_keys() for key in get_directories(keys).unique().to_pylist())
        return self._unlisted | {name for key in directories for name in normalize_directory_key(key)}

    def _require_unique_matches(self, names: Sequence[str], rows: np.ndarray) -> None:
        matched_rows, match_counts = np.unique(rows[rows != NO_IMAGE], return_counts=True)
        if match_counts.max(initial=0) > 1:
            row = matched_rows[match_counts.argmax()]
            first, second, *_ = np.flatnonzero(rows == row).tolist()
            raise InputError(
                f"The label files {names[first]} and {names[second]} both match "
                f"{self.get_keys([row])[0]}. Select one directory with --annotations."
            )
