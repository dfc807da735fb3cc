import hashlib
import threading
from bisect import bisect_right
from itertools import batched

import pytest

from boxscore.storage import Directory, bucket
from boxscore.storage.listing import build_listing
from boxscore.storage.parallel_listing import iter_files_concurrently

PAGE_SIZE = 10
LAYOUTS = {
    "flat": [f"frame_{index:06}.jpg" for index in range(5000)],
    "hashes": [hashlib.sha256(b"%d" % index).hexdigest() for index in range(5000)],
    "prefixes": [f"day{index // 50:03}/{index}.jpg" for index in range(5000)],
    "mixed": [f"猫{name}{index}.jpg" for name in ("/", "-b/", ".", "/é/", "0/") for index in range(1000)],
}


class Server:
    """Lists `keys` in the order of `sort_key`, and counts the requests of the calling thread."""

    def __init__(self, keys, sort_key=str):
        self.keys, self.sort_key, self.threads = sorted(keys, key=sort_key), sort_key, []

    def iter_pages(self, last_key):
        start = bisect_right(self.keys, self.sort_key(last_key), key=self.sort_key)
        for page in [*batched(self.keys[start:], PAGE_SIZE, strict=False)] or [()]:
            self.threads.append(threading.current_thread())
            yield [(key, 1, "version", None) for key in page]

    def iter_files(self):
        return iter_files_concurrently(self.iter_pages, "", page_size=PAGE_SIZE, max_cursors=16)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_key_is_listed_once_and_most_requests_are_concurrent(layout):
    server = Server(LAYOUTS[layout])
    assert sorted(file[0] for file in server.iter_files()) == server.keys
    page_count = len(server.keys) / PAGE_SIZE
    assert len(server.threads) < 1.6 * page_count
    assert server.threads.count(threading.current_thread()) < page_count / 10


def test_a_server_that_sorts_by_directory_loses_no_key():
    server = Server(LAYOUTS["mixed"], lambda key: key.split("/"))
    assert build_listing(server.iter_files())["path"].to_pylist() == sorted(server.keys)


def test_a_listing_has_a_repeated_key_once():
    server = Server(LAYOUTS["prefixes"])
    listed = [*server.iter_files()]
    assert build_listing([*listed, *listed[100:300]])["path"].to_pylist() == server.keys


def test_the_s3_server_lists_each_key_once(proxy, s3, monkeypatch):
    directory = Directory(f"s3://{s3.bucket}/cursors")
    keys = sorted(key for key in LAYOUTS["mixed"] if len(key) < 10)
    for key in keys:
        directory.write(key, b"x")
    monkeypatch.setattr(bucket, "_KEYS_PER_PAGE", 3)
    assert sorted(file[0] for file in directory.iter_files()) == keys
    assert any("start-after" in path for _, path in proxy.requests)
