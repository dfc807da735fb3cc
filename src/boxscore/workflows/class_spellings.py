"""Give the imported models of a run the dataset's spelling of their classes, and its class rules."""

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from boxscore.artifacts.model_cards import CARD_FILE, StoredModel, get_model_key, load_stored_models
from boxscore.artifacts.tables import get_predictions_table_name, remove_table
from boxscore.datasets.classes import normalize_class_name
from boxscore.storage import Directory


def list_dataset_classes(manifest: pa.Table) -> dict[str, str]:
    """Return the classes of the objects in `manifest`, by their normalized names."""
    labels = pc.unique(pc.struct_field(pc.list_flatten(manifest["objects"]), "label")).drop_null()
    return {normalize_class_name(label): label for label in labels.to_pylist()}


def apply_dataset_classes(run: Directory, manifest: pa.Table) -> list[StoredModel]:
    """Return the models of `run`, after rewriting each imported card with other spellings or class rules."""
    models = load_stored_models(run)
    imported = [model for model in models.values() if model.card.is_imported]
    spellings = list_dataset_classes(manifest) if imported else {}
    class_rules = next(
        (model.card.class_rules for model in models.values() if not model.card.is_imported), {}
    )

    def get_spelling(name: str) -> str:
        return spellings.get(normalize_class_name(name), name)

    for model in imported:
        card = model.card.model_copy(update={"class_rules": class_rules})
        if (classes := [*map(get_spelling, card.classes)]) != card.classes:
            thresholds = {get_spelling(name): value for name, value in card.class_thresholds.items()}
            card = card.model_copy(update={"classes": classes, "class_thresholds": thresholds})
            remove_table(run, get_predictions_table_name(card.model_id))
        if card != model.card:
            run.write(get_model_key(card.name, CARD_FILE), card.model_dump_json(indent=2).encode())
            models[card.name] = replace(model, card=card)
    return list(models.values())
