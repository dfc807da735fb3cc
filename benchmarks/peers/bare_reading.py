"""The floor of a command that opens every file: listing a directory or a bucket, and reading the bytes.

Arguments: DATA [list]. With `list`, nothing is read.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

from boxscore.storage import Directory

if __name__ == "__main__":
    directory = Directory(sys.argv[1])
    keys = directory.list_files()["path"].to_pylist()
    if sys.argv[2:] != ["list"]:
        thread_count = 2 if directory.is_local else 16

        def read_shard(shard_index):
            return sum(len(directory.read(key)) for key in keys[shard_index::thread_count])

        with ThreadPoolExecutor(thread_count) as pool:
            print(sum(pool.map(read_shard, range(thread_count))))
