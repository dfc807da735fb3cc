"""Comparison of the requested models with those that the output directory already contains."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from boxscore.artifacts.model_cards import (
    CARD_FILE,
    CROPS_GRAPH_FILE,
    GRAPH_FILE,
    HISTORY_FILE,
    INT8_GRAPH_FILE,
    WEIGHTS_FILE,
    DamagedModelError,
    ModelCard,
    get_model_key,
    list_model_directories,
    load_stored_models,
    read_model,
)
from boxscore.artifacts.ownership import remove_own_files, require_replaceable
from boxscore.artifacts.tables import get_predictions_table_name, remove_table
from boxscore.artifacts.tensorboard import get_tensorboard_key
from boxscore.core.images import compute_content_hash
from boxscore.core.progress import log_message
from boxscore.datasets.sensitivity import NO_SENSITIVE_CLASSES, select_sensitive_classes
from boxscore.datasets.value_range import select_value_range
from boxscore.errors import BoxscoreError, InputError
from boxscore.evaluation.stored import load_stored_predictions
from boxscore.models.transformer.checkpoints import fetch_pretrained_weights
from boxscore.models.weights import Weights
from boxscore.storage import Directory
from boxscore.training.config import TrainingConfig, TrainingData, resolve_training_config
from boxscore.training.initial_weights import (
    describe_licence,
    describe_parent,
    prepare_parent_weights,
    prepare_user_weights,
)
from boxscore.training.job import CHECKPOINT_DIRECTORY, TrainingJob
from boxscore.training.parents import Parent
from boxscore.training.requested_models import RequestedModels
from boxscore.training.zero_shot import build_zero_shot_baseline, store_zero_shot_baseline

_ALL_MODEL_FILES = [WEIGHTS_FILE, GRAPH_FILE, INT8_GRAPH_FILE, CROPS_GRAPH_FILE]
_CHECKPOINT_KEY = re.compile(
    rf"{CHECKPOINT_DIRECTORY}/(?P<data_id>[^/]+)/(?P<name>[^/]+)/[0-9a-f]+\.safetensors"
)


class _OutdatedModel(NamedTuple):
    error: InputError
    """Raised unless `--overwrite` is given."""
    files: list[str]


class RunPlan:
    """Decides which stored models are kept or outdated, and which requested models must be trained."""

    def __init__(
        self,
        requested_models: RequestedModels,
        data: TrainingData,
        class_rules: dict[str, Any],
        output_directory: Directory,
        time_limit: float | None = None,
        *,
        parents: Mapping[str, Parent] | None = None,
        repeated_names: Collection[str] = (),
    ) -> None:
        """`repeated_names` are the models that the run's last command requested with equal settings."""
        self._time_limit, self._parents, self._repeated_names = (
            time_limit or math.inf,
            parents or {},
            repeated_names,
        )
        self._requested_models, self._data = requested_models, data
        self._class_rules, self._output_directory = class_rules, output_directory
        configs = [self._resolve_config(name) for name in requested_models.presets]
        baselines = [
            build_zero_shot_baseline(detector, data, class_rules)
            for detector in requested_models.pretrained_detectors
        ]
        expected_ids = {config.name: config.config_id for config in configs}
        expected_ids |= {baseline.card.name: baseline.card.model_id for baseline in baselines}

        self.kept_cards: list[ModelCard] = []
        self._outdated: dict[str, _OutdatedModel] = {}
        for name in list_model_directories(output_directory):
            self._classify_stored_model(name, expected_ids.get(name))
        kept_names = {card.name for card in self.kept_cards}
        self._configs = [config for config in configs if config.name not in kept_names]
        self._zero_shot_baselines = [
            baseline for baseline in baselines if baseline.card.name not in kept_names
        ]
        self.failures: list[str] = []

    def _resolve_config(self, name: str) -> TrainingConfig:
        preset, resize = self._requested_models.presets[name], None
        weights = self._requested_models.user_weights.get(name)
        if parent := self._parents.get(name):
            weights, (preset, resize) = parent.weights, parent.adapt_preset(preset, len(self._data.train))
        return resolve_training_config(name, preset, self._data, _compute_weights_id(weights), resize)

    def _classify_stored_model(self, name: str, expected_id: str | None) -> None:
        """Mark `models/{name}` as kept or outdated. `expected_id` is None if `--models` omits the name."""
        files = _ALL_MODEL_FILES
        try:
            if not (model := read_model(self._output_directory, name)):
                uri = self._output_directory.get_uri(get_model_key(name))
                log_message(f"{uri} is ignored: its {CARD_FILE} names another model")
                return
            card, files = model.card, model.card.model_files
            if card.is_imported:
                self._keep_imported_model(card, is_requested=bool(expected_id))
            elif card.data_id != self._data.fingerprint:
                self._outdated[name] = _OutdatedModel(
                    self._build_mismatch_error(name, "different images or labels"), files
                )
            elif expected_id and not self._matches_request(card, expected_id):
                error = self._build_mismatch_error(name, "a different recipe or different weights")
                self._outdated[name] = _OutdatedModel(error, files)
            elif expected_id and self._time_limit > (card.recipe.get("time_limit") or math.inf):
                error = self._build_mismatch_error(name, f"--time-limit={card.recipe['time_limit']:g}s")
                self._outdated[name] = _OutdatedModel(error, files)
            else:
                if expected_id:
                    for file in files:
                        model.read(file)  # raises if the file is damaged
                self.kept_cards.append(card)
        except DamagedModelError as error:
            if expected_id is None:
                raise
            self._outdated[name] = _OutdatedModel(error, files)

    def _keep_imported_model(self, card: ModelCard, *, is_requested: bool) -> None:
        """Keep `card` whatever the data, because training could not replace it."""
        if is_requested:
            raise InputError(
                f"{self._output_directory} contains an imported model {card.name}. "
                "Specify a different --out, or give the preset another name."
            )
        self.kept_cards.append(card)

    def _matches_request(self, card: ModelCard, expected_id: str) -> bool:
        """Return whether `card` has `expected_id`, or differs only by the defaults of 0.3.0 or earlier."""
        if expected_id == (card.config_id or card.model_id):
            return True
        if card.config_id or not card.recipe or card.name not in self._repeated_names:
            return False
        log_message(f"{card.name} is kept. It was trained with the defaults of an earlier release.")
        return True

    def _build_mismatch_error(self, name: str, difference: str) -> InputError:
        return InputError(
            f"{self._output_directory} contains a model {name} that was trained with {difference}. "
            "Specify a different --out, or replace it with --overwrite."
        )

    @property
    def outdated_names(self) -> list[str]:
        """The names of the stored models that `remove_outdated` deletes."""
        return list(self._outdated)

    @property
    def adds_models(self) -> bool:
        return bool(self._configs or self._zero_shot_baselines)

    def require_no_outdated_models(self) -> None:
        """Raise `InputError` if any stored model is outdated or damaged."""
        if model := next(iter(self._outdated.values()), None):
            raise model.error

    def validate_destinations(self) -> None:
        """Raise `InputError` if a new model would replace a file that no card or checkpoint accounts for."""
        # A checkpoint is deleted after the export, so it accounts for the files of an interrupted one.
        checkpointed_names = {match["name"] for match in self._list_checkpoints()}
        for config in self._configs:
            if config.name not in checkpointed_names:
                self._require_replaceable(config.name, [*_ALL_MODEL_FILES, HISTORY_FILE], None)
        for baseline in self._zero_shot_baselines:
            self._require_replaceable(baseline.card.name, [baseline.card.engine.file], baseline.weights)

    def _require_replaceable(self, name: str, files: list[str], expected_content: bytes | None) -> None:
        outdated_keys = self._list_outdated_keys(name) if name in self._outdated else []
        keys = [
            key for file in (*files, CARD_FILE) if (key := get_model_key(name, file)) not in outdated_keys
        ]
        require_replaceable(
            self._output_directory, keys, lambda directory, key: directory.read(key) == expected_content
        )

    def build_jobs(self, root: Directory) -> list[TrainingJob]:
        """Return a job for each missing model whose initial weights can be fetched. Write nothing."""
        for name, fetch_error in self._requested_models.fetch_errors.items():
            self._record_fetch_failure(name, fetch_error)
        if self.adds_models:
            self._apply_image_statistics(root)
        jobs = []
        for config in self._configs:
            given_weights = self._prepare_given_weights(config)
            try:
                weights = given_weights or fetch_pretrained_weights(config.name, config.spec)
            except BoxscoreError as error:
                self._record_fetch_failure(config.name, error)
            else:
                job_config = replace(config, source_classes=weights.classes)
                jobs.append(TrainingJob(job_config, root, self._output_directory, weights, self._class_rules))
        if self.failures and not (jobs or self._zero_shot_baselines or self.kept_cards):
            raise BoxscoreError("\n".join(self.failures))
        return jobs

    def _prepare_given_weights(self, config: TrainingConfig) -> Weights | None:
        """Return the weights from `--init` or `--weights`. Raise `InputError` if they do not fit `config`."""
        if parent := self._parents.get(config.name):
            return prepare_parent_weights(config, parent)
        weights = self._requested_models.user_weights.get(config.name)
        return prepare_user_weights(config, weights) if weights else None

    def describe_weights(self, jobs: Sequence[TrainingJob]) -> list[str]:
        """Return the plan's lines on the new models' parents and restrictive licences."""
        parent_lines = [
            describe_parent(job.config, parent)
            for job in jobs
            if (parent := self._parents.get(job.config.name))
        ]
        origins = {job.config.name: job.weights.origin for job in jobs}
        origins |= {baseline.card.name: baseline.card.origin for baseline in self._zero_shot_baselines}
        return [*parent_lines, *filter(None, map(describe_licence, origins, origins.values()))]

    def _apply_image_statistics(self, root: Directory) -> None:
        """Set `value_range` and `sensitive_classes`, which follow from the data and are not part of ids."""
        value_range = select_value_range(root, self._data.train)
        sensitive_classes = NO_SENSITIVE_CLASSES
        if self._configs and len(self._data.classes) > 1:
            sensitive_classes = select_sensitive_classes(root, self._data.train, value_range)
        for index, config in enumerate(self._configs):
            resize = replace(config.resize, value_range=value_range)
            self._configs[index] = replace(config, resize=resize, sensitive_classes=sensitive_classes)
        for index, baseline in enumerate(self._zero_shot_baselines):
            preprocessing = replace(baseline.card.preprocessing, value_range=value_range)
            card = baseline.card.model_copy(update={"preprocessing": preprocessing})
            self._zero_shot_baselines[index] = replace(baseline, card=card)

    def remove_outdated(self) -> None:
        """Delete the rows and files of outdated models. The card goes last, so that a rerun can finish."""
        # Rows are found by name, because the card with their `model_id` may be damaged or deleted.
        names = {*self._outdated, *(config.name for config in self._configs)}
        if names:
            for rows in load_stored_predictions(self._output_directory):
                if rows.model in names:
                    remove_table(self._output_directory, get_predictions_table_name(rows.model_id))
        for name in self._outdated:
            remove_own_files(self._output_directory, self._list_outdated_keys(name), Directory.has_key)

    def _list_outdated_keys(self, name: str) -> list[str]:
        files = (*self._outdated[name].files, HISTORY_FILE, CARD_FILE)
        return [get_tensorboard_key(name), *(get_model_key(name, file) for file in files)]

    def store_baselines(self) -> None:
        for baseline in self._zero_shot_baselines:
            store_zero_shot_baseline(baseline, self._data, self._output_directory)

    def remove_stale_checkpoints(self) -> None:
        """Delete the checkpoints that cannot be resumed: those of other data or of finished models."""
        finished = load_stored_models(self._output_directory).keys()
        for match in self._list_checkpoints():
            if match["data_id"] != self._data.fingerprint or match["name"] in finished:
                self._output_directory.remove_key(match.string)

    def _list_checkpoints(self) -> list[re.Match[str]]:
        keys = self._output_directory.list_files(CHECKPOINT_DIRECTORY)["path"].to_pylist()
        return [match for key in keys if (match := _CHECKPOINT_KEY.fullmatch(key))]

    def _record_fetch_failure(self, name: str, error: BoxscoreError) -> None:
        """Record that the weights of `name` are unavailable. Raise if its stored model would be deleted."""
        if name in self._outdated:
            raise BoxscoreError(
                f"The model {name} in {self._output_directory} cannot be replaced, so nothing was deleted "
                f"or trained: {error}"
            ) from error
        self.record_failure(name, error)

    def record_failure(self, name: str, error: BoxscoreError) -> None:
        log_message(f"{name}: failed; the error is reported at the end")
        self.failures.append(f"{name} failed: {error}")


def _compute_weights_id(weights: Weights | None) -> str:
    """Return the weights' part of `config_id`. A file is identified by its content, so it can be moved.

    Hub weights need no hash, because the backbone's tag identifies them.
    """
    if weights is None:
        return "hub"
    return compute_content_hash(weights.data) if weights.data else weights.source
