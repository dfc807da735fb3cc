"""`boxscore synth`: paste sprites on backgrounds, and write a dataset with exact boxes."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from boxscore.core.progress import show_progress
from boxscore.datasets.synthetic.dataset import SceneGenerator, get_file_keys
from boxscore.errors import InputError
from boxscore.runtime.executors import StageConfig, run_stage
from boxscore.settings.synth import SynthSettings
from boxscore.storage import WORK_DIRECTORY, Directory

_RECIPE_FILE = "synth.json"
_SECONDS_PER_IMAGE = 0.002
_MAX_CONCURRENT_WRITES = 16


@dataclass(frozen=True)
class SynthResult:
    out: str
    count: int
    classes: list[str]

    def __repr__(self) -> str:
        return f"{self.out}: {self.count:,} images of {', '.join(self.classes)}"


def synth(settings: SynthSettings) -> SynthResult:
    """Generate the dataset's missing files in `settings.out`. Existing files are never modified."""
    output_directory, generator = Directory(settings.out), SceneGenerator(settings)
    existing_keys = {
        key
        for key in output_directory.list_files()["path"].to_pylist()
        if not key.startswith((f"{WORK_DIRECTORY}/", "."))
    }
    _prepare_output_directory(output_directory, existing_keys, generator.recipe, settings.count)
    missing = [index for index in range(settings.count) if not existing_keys.issuperset(get_file_keys(index))]
    if missing:
        stage, rows = partial(_generate_batch, generator), pa.table({"image_index": missing})
        config = StageConfig(batch_rows=16, seconds_per_row=_SECONDS_PER_IMAGE)
        batches = run_stage(stage, rows, config, local_only=True)
        with (
            show_progress("Generating", len(rows)) as advance,
            ThreadPoolExecutor(_MAX_CONCURRENT_WRITES) as pool,
        ):
            for batch in batches:
                files = dict(zip(batch["key"].to_pylist(), batch["data"].to_pylist(), strict=True))
                keys = [key for key in files if key not in existing_keys]  # a user may have edited the others
                list(pool.map(output_directory.write, keys, map(files.__getitem__, keys)))
                advance(len(batch) // len(get_file_keys(0)))
    return SynthResult(output_directory.url, settings.count, sorted(generator.sprites))


def _generate_batch(generator: SceneGenerator, batch: pa.Table) -> pa.Table:
    files = [
        file for index in batch["image_index"].to_pylist() for file in generator.generate_files(index).items()
    ]
    return pa.table([*zip(*files, strict=True)], ["key", "data"])


def _prepare_output_directory(
    output_directory: Directory, existing_keys: set[str], recipe: dict[str, object], count: int
) -> None:
    """Write `recipe` to an empty directory. Raise `InputError` if it contains anything but this dataset."""
    recipe_json = json.dumps(recipe, indent=2, sort_keys=True).encode()
    if not existing_keys:
        try:
            output_directory.write(_RECIPE_FILE, recipe_json)
        except OSError as error:
            raise InputError(
                f"Cannot write to {output_directory}: {error}. Specify a writable directory."
            ) from error
    elif _RECIPE_FILE not in existing_keys:
        raise InputError(
            f"{output_directory} contains other files, such as {min(existing_keys)}. Specify a new or "
            "empty directory."
        )
    elif output_directory.read(_RECIPE_FILE) != recipe_json:
        raise InputError(
            f"{output_directory} was generated with other settings, recorded in {_RECIPE_FILE}. "
            "Specify a new directory, or remove this one."
        )
    elif existing_keys.intersection(get_file_keys(count)):
        raise InputError(
            f"{output_directory} already contains more than {count:,} images. Increase --count, or "
            "specify a new directory."
        )
