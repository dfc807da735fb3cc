"""The images that a model and its ancestors were trained on, which its ranking must exclude.

`train --overwrite` replaces a run's manifest, so a scores directory stores a copy for each of its models.
"""

import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.model_cards import (
    TRAINING_IMAGES_FILE,
    StoredModel,
    get_model_key,
    load_stored_models,
)
from boxscore.artifacts.tables import (
    InvalidTableError,
    build_table_key,
    from_parquet,
    list_table_files,
    read_table,
    write_table,
)
from boxscore.errors import InputError
from boxscore.storage import WORK_DIRECTORY, Directory

TRAINING_IMAGES = f"{WORK_DIRECTORY}/training_images"
ANCESTOR_TABLE = f"{WORK_DIRECTORY}/ancestor_images"
"""The labelled images of the runs that `train --init` started from, through any number of runs."""
SIGNATURE_TABLE = f"{WORK_DIRECTORY}/signatures"
MANIFEST_COLUMNS = ["image", "version", "content_hash", "split", "width", "height", "objects"]
"""The columns that identify an image and its near-duplicates."""
_HASH_SCHEMA = pa.schema(dict.fromkeys(("image", "content_hash", "split"), pa.string()))
_EXPORTED_NAME = r"-[0-9a-f]{6}-(?P<content_hash>[0-9a-f]{32})[^/]*$"


def extract_original_hashes(images: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the content hash in the name of each exported image in `images`, and null for the others.

    An export, or a labelling tool, can re-encode an image. Its file name has the original's hash.
    """
    return pc.struct_field(pc.extract_regex(images, _EXPORTED_NAME), "content_hash")


def has_training_images(model: StoredModel) -> bool:
    """Return whether the run of `model` has the tables that list its images and its ancestors'."""
    return model.card.is_imported or all(
        list_table_files(model.run, name) for name in _list_image_tables(model)
    )


def read_imported_images(model: StoredModel) -> pa.Table:
    """Return the `image`, `content_hash` and `split` of the dataset that `import --trained-on` named."""
    if TRAINING_IMAGES_FILE not in model.card.sha256:
        return _HASH_SCHEMA.empty_table()
    uri = model.run.get_uri(get_model_key(model.card.name, TRAINING_IMAGES_FILE))
    return from_parquet(model.read(TRAINING_IMAGES_FILE), uri, _HASH_SCHEMA.names).cast(_HASH_SCHEMA)


def read_image_tables(run: Directory) -> dict[str, pa.Table]:
    """Return the tables of `run` that identify its images and its ancestors', by name."""
    columns = {"manifest": MANIFEST_COLUMNS, SIGNATURE_TABLE: None, ANCESTOR_TABLE: None}
    return {name: rows for name in columns if (rows := read_table(run, name, columns[name])) is not None}


def select_content_hashes(manifest: pa.Table, splits: list[str]) -> pa.ChunkedArray:
    """Return the content hashes of the images in `splits`, and of the originals of exported images."""
    rows = manifest.filter(pc.field("split").isin(splits))
    originals = extract_original_hashes(rows["image"])
    return pa.chunked_array([*rows["content_hash"].chunks, *originals.chunks], pa.string()).drop_null()


def save_training_hashes(output_directory: Directory, model: StoredModel) -> None:
    """Copy the hashes of `model` from its run to `output_directory`, unless they are already there."""
    name = f"{TRAINING_IMAGES}/{model.card.model_id}"
    if output_directory.has_key(build_table_key(name)):
        return
    if (hashes := _read_run_hashes(model.run, model.card.model_id)) is not None:
        write_table(output_directory, name, pa.table({"content_hash": hashes}))


def load_training_hashes(
    output_directory: Directory, model_id: str, run_directory: Directory
) -> pa.ChunkedArray | None:
    """Return the hashes of `model_id` from `output_directory`, else from `run_directory`, else None."""
    stored = read_table(output_directory, f"{TRAINING_IMAGES}/{model_id}")
    return _read_run_hashes(run_directory, model_id) if stored is None else stored["content_hash"]


def _list_image_tables(model: StoredModel) -> list[str]:
    return ["manifest", ANCESTOR_TABLE] if model.card.origin.parent_model_id else ["manifest"]


def _read_run_hashes(run_directory: Directory, model_id: str) -> pa.ChunkedArray | None:
    """Return None if the run is missing, denied, or no longer contains `model_id`."""
    try:
        # Read before the cards, which then show whether the run was retrained meanwhile.
        tables = {
            name: read_table(run_directory, name, _HASH_SCHEMA.names) for name in ("manifest", ANCESTOR_TABLE)
        }
        models = {model.card.model_id: model for model in load_stored_models(run_directory).values()}
    except InvalidTableError:
        raise
    except (FileNotFoundError, PermissionError, InputError):
        return None
    if not (model := models.get(model_id)) or not has_training_images(model):
        return None
    rows = filter(None, map(tables.get, _list_image_tables(model)))
    return select_content_hashes(pa.concat_tables([read_imported_images(model), *rows]), ["train"])
