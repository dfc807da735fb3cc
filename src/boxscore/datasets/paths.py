"""Interpret paths by naming convention: splits, role words such as `images`, and globs."""

import re
import unicodedata
from collections.abc import Callable
from functools import lru_cache
from pathlib import PurePosixPath

import pyarrow as pa
import pyarrow.compute as pc

from boxscore.core.images import IMAGE_SUFFIXES

SPLITS = ("train", "val", "test")
SPLIT_WORD = r"(train(ing)?|val(id|idation)?|test(ing)?)\d*"
IMAGE_SUFFIX_PATTERN = f"(?i)({'|'.join(map(re.escape, IMAGE_SUFFIXES))})$"

_ROLE_WORD = re.compile(r"(jpeg|png)?(image|img)s?|(annotation|annot|ann|label|xml|b?boxe?)s?|bbox")


def split_words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", unicodedata.normalize("NFC", name).lower())


def is_role_word(word: str) -> bool:
    """Return whether `word` names a kind of file, such as `images` or `labels`."""
    return bool(_ROLE_WORD.fullmatch(word))


def infer_split_from_word(word: str) -> str | None:
    is_split = re.fullmatch(SPLIT_WORD, word)
    return next(split for split in SPLITS if word.startswith(split)) if is_split else None


def infer_split_from_name(name: str) -> str | None:
    """Return the split in a name such as `instances_val2017`, or None unless there is exactly one."""
    splits = {infer_split_from_word(word) for word in split_words(name)} - {None}
    return splits.pop() if len(splits) == 1 else None


@lru_cache(maxsize=4096)
def normalize_directory_key(directory: str) -> tuple[str, ...]:
    """Return the path components without role words, so `train/images` equals `labels/train`."""
    parts = (
        "_".join(word for word in split_words(part) if not is_role_word(word))
        for part in directory.split("/")
    )
    return tuple(part for part in parts if part)


def infer_split_from_directory(directory: str) -> str | None:
    """Return the split of the outermost directory named exactly after one (not `test_tubes`)."""
    return next(filter(None, map(infer_split_from_word, normalize_directory_key(directory))), None)


def infer_split_from_path(path: str) -> str | None:
    """Return the split in a label file's name, or else in its directory."""
    return infer_split_from_name(PurePosixPath(path).stem) or infer_split_from_directory(get_parent(path))


def get_split_root(directory: str) -> str | None:
    """Return the normalized path up to the component that `infer_split_from_directory` uses."""
    parts = normalize_directory_key(directory)
    return next(
        (
            "/".join(parts[: index + 1]) + "/"
            for index, part in enumerate(parts)
            if infer_split_from_word(part)
        ),
        None,
    )


def get_parent(path: str) -> str:
    return path.rpartition("/")[0]


def get_basename(path: str) -> str:
    return path.rpartition("/")[2]


def normalize_separators(path: str) -> str:
    return path.strip().replace("\\", "/")


def get_directories(paths: pa.Array) -> pa.Array:
    # The added slash gives every path two parts. This is several times faster than a regular expression.
    parts = pc.split_pattern(pc.binary_join_element_wise("", paths, "/"), "/", max_splits=1, reverse=True)
    return pc.utf8_slice_codeunits(pc.list_element(parts, 0), 1)


def map_directories(function: Callable[[str], str | None], paths: pa.Array) -> pa.Array:
    """Apply `function` once per distinct directory, and return its result for each of `paths`."""
    directories = get_directories(paths).dictionary_encode()
    return pa.array(map(function, directories.dictionary.to_pylist()), pa.string()).take(directories.indices)


def strip_suffixes(paths: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(paths, r"\.[^./]*$", "")


def has_suffix(paths: pa.Array, suffixes: tuple[str, ...]) -> pa.Array:
    return pc.match_substring_regex(paths, f"({'|'.join(map(re.escape, suffixes))})$", ignore_case=True)


def convert_glob_to_regex(glob: str) -> str:
    """Convert `glob`, in which `*` matches within a directory and `**` across directories.

    A matching directory matches all the files below it.
    """
    wildcards = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}

    def translate_token(token: re.Match[str]) -> str:
        text = token.group()
        if text.startswith("[") and len(text) > 1:
            return re.sub(r"^\[!", "[^", text)
        return wildcards.get(text) or re.escape(text)

    return "^" + re.sub(r"\*\*/?|\[!?[\w-]+\]|.", translate_token, glob.rstrip("/")) + "(/.*)?$"
