"""List the keys of a bucket with concurrent cursors, whether they are in one flat prefix or in many.

A cursor that has read a page starts another after all keys that share one more leading character with its
last key. A cursor stops only at the first key of another, so a server whose order is not bytewise loses no
key. If a first key is deleted meanwhile, some keys are repeated.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import takewhile

from boxscore.storage.driver import File

_LAST_CHARACTER = "\U0010fffd"
_BACKOFF_PAGES = 8
"""A cursor starts no other for this many pages after one that only repeated a page."""


@dataclass
class _Cursor:
    pages: Iterator[list[File]]
    shared_length: int
    """The number of leading characters that the keys in its range share."""
    pages_until_split: int = 0
    last_key: str = ""
    parent: "_Cursor | None" = None


def iter_files_concurrently(
    iter_pages: Callable[[str], Iterator[list[File]]], prefix: str, *, page_size: int, max_cursors: int
) -> Iterator[File]:
    """Yield the files below `prefix` in any order. `iter_pages(key)` lists those after `key`, or all."""
    cursors, first_keys = [_Cursor(iter_pages(""), len(prefix))], set[str]()
    pool = ThreadPoolExecutor(max_cursors)
    try:
        while cursors:
            results = (pool.map if len(cursors) > 1 else map)(_fetch_page, cursors)
            # Every first key is registered before any page is compared with them.
            fetched = [
                (cursor, page)
                for cursor, page in zip(cursors, results, strict=True)
                if page is not None and _register_cursor(cursor, page, first_keys)
            ]
            cursors, free_count = [], max_cursors - len(fetched)
            for cursor, page in fetched:
                start = 0 if cursor.last_key else 1  # its own first key does not stop it
                files = [*page[:start], *takewhile(lambda file: file[0] not in first_keys, page[start:])]
                yield from files
                if len(files) < len(page):
                    continue
                cursors.append(cursor)
                cursor.last_key = files[-1][0] if files else cursor.last_key
                if (
                    free_count
                    and len(files) > 0.9 * page_size
                    and (child := _split_cursor(cursor, files, iter_pages))
                ):
                    cursors.append(child)
                    free_count -= 1
    finally:
        pool.shutdown(wait=False)


def _fetch_page(cursor: _Cursor) -> list[File] | None:
    return next(cursor.pages, None)


def _register_cursor(cursor: _Cursor, page: list[File], first_keys: set[str]) -> bool:
    """Add a new cursor's first key to `first_keys`. Return False if other cursors cover its range."""
    if cursor.last_key or not cursor.parent:
        return True
    if not page:
        return False
    if page[0][0] in first_keys or page[0][0] <= cursor.parent.last_key:
        cursor.parent.pages_until_split = _BACKOFF_PAGES
        return False
    first_keys.add(page[0][0])
    return True


def _split_cursor(
    cursor: _Cursor, page: list[File], iter_pages: Callable[[str], Iterator[list[File]]]
) -> _Cursor | None:
    """Return a cursor for the end of the range of `cursor`, unless that would leave it under a page."""
    shared = cursor.last_key[: cursor.shared_length + 1]
    cursor.pages_until_split -= 1
    if cursor.pages_until_split >= 0 or not page[0][0].startswith(shared):
        return None
    cursor.shared_length += 1
    return _Cursor(iter_pages(shared + _LAST_CHARACTER), cursor.shared_length - 1, parent=cursor)
