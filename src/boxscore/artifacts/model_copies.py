"""A scores directory's copies of its models, which outlive a run that is retrained or deleted.

A copy has the layout of a run: one model, `settings.yaml` and the tables of `read_image_tables`.
"""

from boxscore.artifacts.execution import SETTINGS_FILE
from boxscore.artifacts.model_cards import CARD_FILE, WEIGHTS_FILE, StoredModel, get_model_key, read_model
from boxscore.artifacts.tables import write_table
from boxscore.artifacts.training_images import read_image_tables
from boxscore.storage import WORK_DIRECTORY, Directory

_PREFIX = f"{WORK_DIRECTORY}/models"


def save_model_copy(output_directory: Directory, model: StoredModel) -> None:
    """Copy the verified files of `model`, unless a complete copy exists. The card is written last."""
    card, copy = model.card, _get_copy_directory(output_directory, model.card.model_id)
    if copy.has_key(get_model_key(card.name, CARD_FILE)):
        return
    # Read first: if the run is retrained meanwhile, the verification of a model file then fails.
    tables = read_image_tables(model.run)
    if model.run.has_key(SETTINGS_FILE):  # it locates the images of a run that stores no signatures
        copy.write(SETTINGS_FILE, model.run.read(SETTINGS_FILE))
    for file_name in card.model_files:
        key = get_model_key(card.name, file_name)
        if file_name != WEIGHTS_FILE or model.run.has_key(key):  # a graph runs without the weights file
            copy.write(key, model.read(file_name))
    for name, table in tables.items():
        write_table(copy, name, table)
    copy.write(get_model_key(card.name, CARD_FILE), card.model_dump_json().encode())


def load_model_copy(output_directory: Directory, model_id: str, name: str) -> StoredModel | None:
    """Return the copy of `model_id`, which was trained as `name`, or None."""
    try:
        return read_model(_get_copy_directory(output_directory, model_id), name)
    except FileNotFoundError:
        return None


def remove_model_copies(output_directory: Directory, model_id: str | None = None) -> None:
    """Delete the copy of `model_id`, or by default all copies. Cards go first, as they mark complete ones."""
    prefix = f"{_PREFIX}/{model_id}" if model_id else _PREFIX
    keys = output_directory.list_files(prefix)["path"].to_pylist()
    for key in sorted(keys, key=lambda key: not key.endswith(CARD_FILE)):
        output_directory.remove_key(key)


def _get_copy_directory(output_directory: Directory, model_id: str) -> Directory:
    return Directory(output_directory.get_uri(f"{_PREFIX}/{model_id}"))
