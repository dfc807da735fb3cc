"""Pretrained detectors with a cached card, so that a `score` with no new image does not import torch."""

import json
import posixpath
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib import metadata
from uuid import uuid4

from boxscore.artifacts.model_cards import ModelCard, StoredModel
from boxscore.errors import InputError
from boxscore.models.pretrained import fetch_pretrained_model
from boxscore.models.weights import load_user_weights
from boxscore.storage import WORK_DIRECTORY, Directory


@dataclass(frozen=True)
class LazyPretrainedModel(StoredModel):
    """A pretrained detector whose weights load on first use. Its `run` is the output directory."""

    fetch: Callable[[], tuple[ModelCard, bytes]]
    """Return the card and the weights. Only the first call loads them."""
    versions: list[str]
    """The cache key of the card: see `_get_input_versions`."""

    def read(self, file_name: str) -> bytes:
        card, weights = self.fetch()
        if card.model_id != self.card.model_id:
            raise InputError(
                f"The weights of {self.card.name} have changed since it scored into {self.run}. "
                "Choose a new --out, or replace its scores with --overwrite."
            )
        return weights

    def cache_card(self) -> None:
        cache_entry = {"versions": self.versions, "card": self.card.model_dump(mode="json")}
        self.run.write(_get_card_storage_key(self.card.name), json.dumps(cache_entry).encode())


def load_lazy_models(
    names: list[str], weights: list[str], output_directory: Directory, *, overwrite: bool
) -> list[LazyPretrainedModel]:
    """Return the detectors `names` with `--weights`. Load only those that have no valid cached card."""
    load_weights, versions = cache(partial(load_user_weights, weights, names)), _get_input_versions(weights)

    def create_model(name: str) -> LazyPretrainedModel:
        fetch = cache(lambda: fetch_pretrained_model(name, load_weights().get(name)))
        card = None if overwrite else _read_cached_card(output_directory, name, versions)
        return LazyPretrainedModel(output_directory, card or fetch()[0], fetch, versions)

    return [*map(create_model, names)]


def _get_card_storage_key(name: str) -> str:
    return f"{WORK_DIRECTORY}/detectors/{name}.json"


def _read_cached_card(output_directory: Directory, name: str, versions: list[str]) -> ModelCard | None:
    if not output_directory.has_key(_get_card_storage_key(name)):
        return None
    try:
        cache_entry = json.loads(output_directory.read(_get_card_storage_key(name)))
        return ModelCard(**cache_entry["card"]) if cache_entry["versions"] == versions else None
    except (ValueError, LookupError, TypeError, RecursionError):  # a damaged entry is a cache miss
        return None


def _get_input_versions(weights: list[str]) -> list[str]:
    """Return the versions of boxscore, of each NAME=FILE in `weights`, and of its `config.json`.

    A weights file of unknown version gets a random one, which never matches the cache.
    """
    versions = [metadata.version("boxscore"), *weights]
    for file_name in (pair.split("=", 1)[-1] for pair in weights):
        config = posixpath.join(posixpath.dirname(file_name), "config.json")
        versions += [
            _get_file_version(Directory(file_name)) or uuid4().hex,
            _get_file_version(Directory(config)),
        ]
    return versions


def _get_file_version(location: Directory) -> str:
    try:
        return location.filesystem.ukey(location.url)
    except Exception:  # the type depends on the driver, and loading the weights reports the cause
        return ""
