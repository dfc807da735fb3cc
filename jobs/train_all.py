"""`boxscore train`, for `ray job submit -- python jobs/train_all.py`."""

import sys

from boxscore.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
