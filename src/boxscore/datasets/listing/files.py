"""The input of every format: the listed images, and the files that may contain their labels."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath

import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.schemas import EXPORT_SIGNATURE, Problem
from boxscore.core.arrow import filter_rows
from boxscore.datasets.failures import describe_read_failure
from boxscore.datasets.listing.archive import ZipDirectory, is_config_file, open_dataset_root
from boxscore.datasets.listing.embedded import add_embedded_images
from boxscore.datasets.listing.scan import (
    find_unreadable_directories,
    list_input,
    list_level,
    resolve_include,
)
from boxscore.datasets.pairing.image_index import ImageIndex
from boxscore.datasets.paths import (
    convert_glob_to_regex,
    get_basename,
    get_directories,
    has_suffix,
    normalize_separators,
    strip_suffixes,
)
from boxscore.errors import BoxscoreError, InputError
from boxscore.settings.data import DataSettings
from boxscore.storage import Directory
from boxscore.storage.listing import build_listing

UNREADABLE_FILE = "unreadable_file"
SCORES_DETAIL = (
    "it has confidence scores or model output; to use it as ground truth, name it with --annotations"
)
MAX_UNRECOGNIZED_PER_DIRECTORY = 20
"""After this many unrecognized files in a directory, its remaining files are not fetched."""
_SIDECAR_SUFFIXES = (".xml", ".txt")
"""A file with one of these suffixes and an image's stem is taken as a sidecar without fetching it."""
_MAX_RETAINED_BYTES = 1 << 20
_OWN_TABLE = r"(^|/)(manifest/[^/]*|problems/\d+)\.parquet$"


@dataclass(frozen=True)
class File:
    """A file whose content is cached."""

    directory: Directory
    key: str

    def __str__(self) -> str:
        return self.directory.get_uri(self.key)

    @property
    def stem(self) -> str:
        return PurePosixPath(self.key).stem

    @cached_property
    def data(self) -> bytes:
        try:
            return self.directory.read(self.key)
        except OSError as error:
            raise BoxscoreError(describe_read_failure(str(self), error)) from error

    @property
    def text(self) -> str:
        try:
            return self.data.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise InputError(f"{self} is not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from None

    def release_data(self) -> None:
        """Free the content of a large file, which would then be fetched again."""
        if len(self.__dict__.get("data", b"")) > _MAX_RETAINED_BYTES:
            del self.__dict__["data"]
            pa.default_memory_pool().release_unused()


class DatasetFiles:
    """A dataset's listing, and the use of each file.

    `label_directory` is `root` unless --annotations is outside it. A file that is used or skipped is no
    longer a candidate label file.
    """

    def __init__(
        self,
        root: Directory,
        settings: DataSettings,
        outputs: Sequence[Directory],
        classes: Sequence[str],
        *,
        narrow_listing: bool = True,
    ) -> None:
        self.root, self.settings, self.classes = root, settings, classes
        include = (
            normalize_separators(settings.include or "").removeprefix("./").removeprefix(root.get_uri(""))
        )
        include = resolve_include(root, include)
        images, non_images, unlisted, self.excluded_directories = list_input(
            root, include if narrow_listing else None, outputs
        )
        self.images = add_embedded_images(root, images, non_images)
        """All listed images. Pairing ignores --include, which could redirect labels to a same-named image."""
        self.include_pattern = convert_glob_to_regex(include) if include else ""
        self.index = ImageIndex(self.images, unlisted)
        self.is_narrowed = bool(unlisted)
        self._non_image_listings = {root: non_images}
        """The non-image files of each directory, which `find_metadata_files` searches."""
        self._files: dict[tuple[str, str], File] = {}
        self.label_directory, self._label_listing = root, non_images
        self.config_file: File | None = None
        """The YOLO YAML file that the data argument or --annotations names."""
        if settings.data and is_config_file(settings.data):
            self.config_file = self._get_file(root, get_basename(Directory(settings.data).url))
        if settings.annotations:
            self.label_directory, self._label_listing = self._resolve_annotations(settings.annotations)
            self._resolve_config_annotations()
        self.unreadable_directories = find_unreadable_directories(non_images)
        """Keys below `root`, and the full paths of those below an outside --annotations."""
        if self.label_directory is not root:
            self.unreadable_directories += map(
                self.label_directory.get_uri, find_unreadable_directories(self._label_listing)
            )
        self.is_strict = True
        """Whether `parse_files` raises for an unreadable file. If not, it skips the file."""
        self.used_files: set[File] = set()
        self.skipped_files: dict[File, tuple[str, str]] = {}
        """The problem kind and detail of each file that is deliberately not used."""
        self.problems: list[Problem] = []
        """The problems of files that are used, such as split lists."""
        # `functools.cache` on the methods would form a reference cycle, which keeps the listing in memory.
        self._sidecar_masks: dict[str, pa.Array] = {}
        self._listings_by_suffixes: dict[tuple[str, ...], pa.Table] = {}
        self._candidates_by_suffixes: dict[tuple[str, ...], pa.Table] = {}
        self._used_keys: list[pa.Array] = []
        self._recognized_by_key: dict[str, bool] = {}

    def select_included(self, images: pa.Table, key_column: str) -> pa.Table:
        """Return the rows of `images` that --include selects."""
        if not self.include_pattern:
            return images
        return images.filter(pc.match_substring_regex(images[key_column], self.include_pattern))

    def mark_used(self, *files: File) -> None:
        """Record that `files`, such as class lists, were used although `find_files` did not return them."""
        self.used_files.update(files)

    def mark_used_keys(self, keys: pa.Array | pa.ChunkedArray) -> None:
        """Record that the files of `label_directory` with these `keys` were used."""
        self._used_keys += keys.chunks if isinstance(keys, pa.ChunkedArray) else [keys]

    def skip_file(self, file: File, kind: str, detail: str) -> None:
        """Record that `file` is not used. It becomes a problem of `kind`, unless it was skipped before."""
        self.skipped_files.setdefault(file, (kind, detail))

    def is_named(self, file: File) -> bool:
        """Return whether --annotations names `file`.

        A directory other than the dataset names its sidecar files, but not its multi-image files.
        """
        location = self.settings.annotations
        if not location or is_config_file(location):
            return False
        if "*" in location or get_basename(normalize_separators(location)) == get_basename(file.key):
            return True
        return file.key in self._named_sidecar_keys

    def accept_predictions(self, file: File) -> bool:
        """Return whether `file`, which has confidence scores, may be read as labels. If not, skip it."""
        if not (is_named := self.is_named(file)):
            self.skip_file(file, "predictions", SCORES_DETAIL)
        return is_named

    def parse_files[T](self, files: Sequence[File], parse: Callable[[File], T | None]) -> list[T]:
        """Return the results of `parse` that are not None. See `is_strict` for its `InputError`."""
        results = []
        for file in files:
            try:
                results.append(parse(file))
            except InputError as error:
                if self.is_strict:
                    raise
                self.skip_file(file, UNREADABLE_FILE, str(error))
            file.release_data()
        return [result for result in results if result is not None]

    def list_label_files(self, *suffixes: str) -> pa.Table:
        """Return the `LISTING` rows of the candidate label files that have one of `suffixes`."""
        return self._select_unused(self._list_by_suffixes(suffixes))

    def list_manifest_files(self) -> list[File]:
        """Return the Parquet files in `manifest/` directories, which `list_label_files` omits."""
        listing = self._label_listing.filter(pc.ends_with(self._label_listing["path"], ".parquet"))
        mask = pc.match_substring_regex(self._get_label_uris(listing), r"/manifest/[^/]*$")
        return [self.get_label_file(key) for key in listing["path"].filter(mask).to_pylist()]

    def list_unused_keys(self) -> pa.Array:
        """Return the keys of the listed files that are not images, and are neither used nor skipped."""
        keys = self._non_image_listings[self.root]["path"].combine_chunks()
        if self.label_directory is not self.root:
            keys = pc.unique(pa.concat_arrays([keys, self._label_listing["path"].combine_chunks()]))
        return keys.filter(self._compute_unused_mask(keys))

    def get_label_file(self, key: str) -> File:
        return self._get_file(self.label_directory, key)

    def list_sidecars(self, suffix: str) -> pa.Table:
        """Return the `LISTING` rows of the label files that have `suffix` and the stem of an image."""
        return self._select_unused(self._partition_sidecars(suffix)[0])

    def find_annotation_files(
        self, suffixes: tuple[str, ...], is_recognized: Callable[[bytes], bool]
    ) -> list[File]:
        """Return the multi-image label files with one of `suffixes` whose bytes `is_recognized` accepts."""
        files = []
        candidates = self._select_unused(self._list_candidates(suffixes))
        for keys in candidates.group_by("directory", use_threads=False).aggregate([("path", "list")])[
            "path_list"
        ]:
            unrecognized_count = 0
            for key in keys.values:
                if self._accept_candidate(file := self.get_label_file(key.as_py())):
                    is_match = is_recognized(file.data)
                    self._recognized_by_key[file.key] = is_match or self._recognized_by_key.get(
                        file.key, False
                    )
                    files += [file] if is_match else []
                    unrecognized_count += not is_match
                if unrecognized_count == MAX_UNRECOGNIZED_PER_DIRECTORY:
                    break
        return sorted(files, key=lambda file: file.key)

    def list_unrecognized(self, *, all_suffixes: bool) -> list[str]:
        """Return the keys of the tables and JSON files that no format recognized.

        Unless `all_suffixes` is set, return only those that share a suffix with a recognized file.
        """
        suffixes = {key: PurePosixPath(key).suffix.lower() for key in self._recognized_by_key}
        label_suffixes = {
            suffixes[key] for key, matched in self._recognized_by_key.items() if matched or all_suffixes
        }
        label_suffixes -= {*_SIDECAR_SUFFIXES}
        keys = pa.array(
            [
                key
                for key, matched in self._recognized_by_key.items()
                if not matched and suffixes[key] in label_suffixes
            ],
            pa.string(),
        )
        return keys.filter(self._compute_unused_mask(keys)).to_pylist()

    def find_encoding_errors(self, *, all_suffixes: bool) -> dict[str, InputError]:
        """Return the error for each unrecognized file that may contain labels and is not UTF-8."""
        unrecognized_keys = [key for key, matched in self._recognized_by_key.items() if not matched]
        errors = {}
        for key in unrecognized_keys if all_suffixes else self.list_unrecognized(all_suffixes=False):
            try:
                _ = self.get_label_file(key).text
            except InputError as error:
                errors[key] = error
        return errors

    def find_metadata_files(self, pattern: str) -> list[File]:
        """Return the files, such as class lists, whose path ends with the regular expression `pattern`."""
        files = []
        for directory, listing in self._non_image_listings.items():
            matches = pc.match_substring_regex(listing["path"], f"(^|/)({pattern})$", ignore_case=True)
            files += [self._get_file(directory, key) for key in listing["path"].filter(matches).to_pylist()]
        self._recognized_by_key |= {file.key: True for file in files}
        return files

    def get_default_class(self, hint: str) -> str:
        """Return the class for boxes without one: the model's only class or match for `hint`, or `object`."""
        matches = [
            name for name in self.classes if name.casefold() == hint.casefold() or len(self.classes) == 1
        ]
        return matches[0] if matches else "object"

    def _accept_candidate(self, file: File) -> bool:
        """Fetch `file` and return whether a format may examine it. If not, skip it."""
        try:
            is_export = file.data.startswith(EXPORT_SIGNATURE.encode())
        except BoxscoreError as error:
            # A rotated log file or a broken link. Any other failure may hide existing labels.
            if self.is_strict or not isinstance(error.__cause__, FileNotFoundError):
                raise
            self.skip_file(file, UNREADABLE_FILE, "it was listed, but does not exist")
            return False
        if is_export and not self.is_named(file):
            detail = "boxscore exported it; to use it as ground truth, name it with --annotations"
            self.skip_file(file, "exported_file", detail)
        return file not in self.skipped_files

    @cached_property
    def _named_sidecar_keys(self) -> set[str]:
        if Directory(self.settings.annotations or self.root.url).url == self.root.url:
            return set()
        keys = self._label_listing["path"]
        return set(keys.filter(self.index.has_candidates(strip_suffixes(keys))).to_pylist())

    def _get_file(self, directory: Directory, key: str) -> File:
        return self._files.setdefault((directory.url, key), File(directory, key))

    def _list_by_suffixes(self, suffixes: tuple[str, ...]) -> pa.Table:
        if suffixes not in self._listings_by_suffixes:
            self._listings_by_suffixes[suffixes] = self._filter_by_suffixes(suffixes)
        return self._listings_by_suffixes[suffixes]

    def _filter_by_suffixes(self, suffixes: tuple[str, ...]) -> pa.Table:
        listing = self._label_listing
        extensions = {suffix.rpartition(".")[2].lower() for suffix in suffixes}
        if all("." in suffix for suffix in suffixes) and extensions.isdisjoint(self._label_extensions):
            return listing.slice(0, 0)
        listing = filter_rows(listing, has_suffix(listing["path"], suffixes))
        if "parquet" not in self._label_extensions:
            return listing
        return listing.filter(pc.invert(pc.match_substring_regex(self._get_label_uris(listing), _OWN_TABLE)))

    @cached_property
    def _label_extensions(self) -> set[str]:
        """The text after the last period of each label file's key, so that most searches need no scan."""
        parts = pc.split_pattern(self._label_listing["path"], ".", max_splits=1, reverse=True)
        extensions = pc.list_flatten(pc.list_slice(parts, 1)).unique()
        return {extension.lower() for extension in extensions.to_pylist()}

    def _partition_sidecars(self, suffix: str) -> tuple[pa.Table, pa.Table]:
        """Return the label files with `suffix` that have the stem of an image, and those that do not."""
        listing = self._list_by_suffixes((suffix,))
        if not len(listing):
            return listing, listing
        if (mask := self._sidecar_masks.get(suffix)) is None:
            mask = self._sidecar_masks[suffix] = self.index.has_candidates(strip_suffixes(listing["path"]))
        return filter_rows(listing, mask), filter_rows(listing, pc.invert(mask))

    def _list_candidates(self, suffixes: tuple[str, ...]) -> pa.Table:
        """Return the `path` and `directory` of the label files with one of `suffixes`, except sidecars."""
        if suffixes in self._candidates_by_suffixes:
            return self._candidates_by_suffixes[suffixes]
        listings = [self._partition_sidecars(suffix)[1] for suffix in suffixes if suffix in _SIDECAR_SUFFIXES]
        listings.append(self._list_by_suffixes(tuple(sorted({*suffixes} - {*_SIDECAR_SUFFIXES}))))
        paths = pa.concat_tables(listings)["path"]
        candidates = pa.table({"path": paths, "directory": get_directories(paths)})
        return self._candidates_by_suffixes.setdefault(suffixes, candidates)

    def _select_unused(self, listing: pa.Table) -> pa.Table:
        return filter_rows(listing, self._compute_unused_mask(listing["path"])) if len(listing) else listing

    def _compute_unused_mask(self, keys: pa.Array) -> pa.Array:
        file_keys = pa.array([file.key for file in (*self.used_files, *self.skipped_files)], pa.string())
        return pc.invert(pc.is_in(keys, pa.concat_arrays([file_keys, *self._used_keys])))

    def _get_label_uris(self, listing: pa.Table) -> pa.Array:
        return pc.binary_join_element_wise(self.label_directory.get_uri(""), listing["path"], "")

    def _resolve_config_annotations(self) -> None:
        """If --annotations names a YAML file, make it `config_file` and search its directory for labels."""
        keys = self._label_listing["path"]
        if len(keys) == 1 and is_config_file(keys[0].as_py()):
            self.config_file = self.get_label_file(keys[0].as_py())
            if self.label_directory is not self.root:
                self._non_image_listings[self.label_directory] = list_input(self.label_directory).other_files
            self._label_listing = self._non_image_listings[self.label_directory]

    def _resolve_annotations(self, location: str) -> tuple[Directory, pa.Table]:
        for directory, listing, glob in self._iter_interpretations(location):
            if matches := _filter_by_glob(listing, glob):
                self._non_image_listings.setdefault(directory, listing)
                return directory, matches
        raise InputError(f"--annotations {location} matches no file. Correct the path, or omit the flag.")

    def _iter_interpretations(self, location: str) -> Iterator[tuple[Directory, pa.Table, str]]:
        """Yield each interpretation of --annotations as `(directory, listing, glob)`, preferred first."""
        target = Directory(location) if is_config_file(location) else open_dataset_root(location)
        root_listing = self._non_image_listings[self.root]
        if self.root.contains_directory(target) and not isinstance(target, ZipDirectory):
            yield self.root, root_listing, target.url.removeprefix(self.root.url).lstrip("/") or "**"
        yield target, list_input(target).other_files, "**"
        parent_url, _, name = target.url.rpartition("/")
        directory = Directory(parent_url or "/")
        yield directory, build_listing(list_level(directory)[0]), name
        yield self.root, root_listing, normalize_separators(location).removeprefix("./")


def _filter_by_glob(listing: pa.Table, glob: str) -> pa.Table:
    """Return the rows of `listing` that match `glob`, in which brackets are not character classes."""
    pattern = convert_glob_to_regex(glob.replace("[", "?"))
    return listing.filter(pc.match_substring_regex(listing["path"], pattern))
