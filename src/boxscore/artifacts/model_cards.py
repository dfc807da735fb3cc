"""The model card, `model.json`, and verified access to the files that it describes."""

import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, TypeAdapter, ValidationError

from boxscore.artifacts.schemas import FORMAT_VERSION
from boxscore.artifacts.tables import check_format_version
from boxscore.core.exact_resize import ExactResize
from boxscore.core.thresholds import Thresholds
from boxscore.core.tiles import Preprocessing
from boxscore.errors import InputError
from boxscore.storage import Directory

CARD_FILE, WEIGHTS_FILE, HISTORY_FILE = "model.json", "model.safetensors", "history.parquet"
GRAPH_FILE, INT8_GRAPH_FILE, CROPS_GRAPH_FILE = "model.onnx", "model.int8.onnx", "crops.onnx"
TRAINING_IMAGES_FILE = "training_images.parquet"
"""The images that an imported model was trained and selected on, if the user has named them."""
IMPORTED_ENGINE = "imported"
_JSON_OBJECT = TypeAdapter(dict[str, Any])


def is_path_segment(value: str) -> bool:
    """Return whether `value` names one entry of a directory, and so cannot address anything outside it."""
    return re.fullmatch(r"\w[\w.-]*", value) is not None


def _validate_path_segment(value: str) -> str:
    if not is_path_segment(value):
        raise ValueError(f"{value!r} must start with a letter or digit, and contain only those and . _ -")
    return value


PathSegment = Annotated[str, AfterValidator(_validate_path_segment)]


class GraphVariant(BaseModel):
    """A graph that passed the accuracy checks, and the CPUs on which it is faster than the default graph."""

    file: PathSegment
    precision: str
    cpu_features: list[str] = []
    """A CPU needs one of these: see `inference.cpu_features`. An empty list matches every CPU."""


class EngineConfig(BaseModel):
    """The runtime and the graphs for CPU inference. `file` runs on any CPU."""

    name: str = "onnxruntime"
    file: PathSegment = GRAPH_FILE
    precision: str = "float32"
    checks: dict[str, float] = {}
    """The accuracy of the graphs, measured on real images."""
    variants: list[GraphVariant] = []
    """In order of preference. A worker runs the first that suits its CPU, and otherwise `file`."""

    def select_graph(self, cpu_features: frozenset[str]) -> GraphVariant:
        """Return the graph for a CPU with `cpu_features`."""
        for variant in self.variants:
            if not variant.cpu_features or cpu_features.intersection(variant.cpu_features):
                return variant
        return GraphVariant(file=self.file, precision=self.precision)


class Origin(BaseModel):
    """The source and licence of the initial weights."""

    source: str
    licence: str | None = None
    parent_model_id: str | None = None
    """The model whose weights training continued from. `source` and `licence` are then that model's."""


class ModelCard(BaseModel):
    format_version: int = FORMAT_VERSION
    name: PathSegment
    """Also the name of the model's directory."""
    model_id: PathSegment
    """A hash of `config_id` and the weights. Up to 0.3.0, a hash of the configuration alone."""
    config_id: str | None = None
    """A hash of the name, data, initial weights, network and recipe. Absent up to 0.3.0."""
    data_id: str = ""
    """A fingerprint of the training and validation images and their labels."""
    classes: list[str]
    class_rules: dict[str, Any] = {}
    """The data settings that mapped labels to `classes`. Scoring applies them to the ground truth."""
    preprocessing: ExactResize | Preprocessing
    threshold: float
    """The score threshold of every class that is not in `class_thresholds`."""
    class_thresholds: dict[str, float] = {}
    """Score thresholds by class name. Absent up to 0.3.0."""
    engine: EngineConfig = EngineConfig()
    origin: Origin
    network: dict[str, Any]
    """The arguments that rebuild the torch network for `model.safetensors`."""
    recipe: dict[str, Any]
    parameters: int
    train_seconds: float
    latency_ms: float | None
    """For one image on one core. Unknown for a pretrained detector outside a run."""
    sha256: dict[PathSegment, str] = {}
    """The hash of each weights and graph file, by file name. Absent up to 0.3.0."""

    @property
    def thresholds(self) -> Thresholds:
        return Thresholds(self.threshold, self.class_thresholds)

    @property
    def is_imported(self) -> bool:
        """Whether the model is another tool's graph, which has no torch weights and no recipe."""
        return self.engine.name == IMPORTED_ENGINE

    @property
    def model_files(self) -> list[str]:
        """The names of the weights and graph files."""
        float_graph = [GRAPH_FILE] if self.engine.precision == "int8" else []
        graphs = [*float_graph, self.engine.file, *(variant.file for variant in self.engine.variants)]
        weights = [] if self.is_imported else [WEIGHTS_FILE]
        return list(dict.fromkeys([*weights, *graphs, *self.sha256]))


class DamagedModelError(InputError):
    """A file in a model's directory is missing, malformed or not the one that its card describes."""

    @classmethod
    def from_file(
        cls, run_directory: Directory, name: str, file_name: str, reason: str
    ) -> "DamagedModelError":
        return cls(
            f"{run_directory.get_uri(get_model_key(name, file_name))} {reason}. "
            "Restore it from a copy of the run, or retrain the "
            f"model: rerun its train command with --overwrite, and with {name} in --models. "
            "For an imported model, delete its directory and repeat the import."
        )


@dataclass(frozen=True)
class StoredModel:
    """A finished model in `RUN/models/NAME/`."""

    run: Directory
    card: ModelCard

    def read(self, file_name: str) -> bytes:
        """Return the verified content of `file` in the model's directory."""
        try:
            data = self.run.read(get_model_key(self.card.name, file_name))
        except FileNotFoundError:
            reason = "is missing, so the model is incomplete"
        else:
            if file_name not in self.card.sha256:
                if _is_well_formed(file_name, data):
                    return data
                reason = f"is truncated or malformed ({len(data):,} bytes)"
            elif compute_sha256(data) == self.card.sha256[file_name]:
                return data
            else:
                reason = f"({len(data):,} bytes) does not have the SHA-256 that {CARD_FILE} records"
        raise DamagedModelError.from_file(self.run, self.card.name, file_name, reason)


def compute_sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def get_model_key(name: str, file_name: str = "") -> str:
    return f"models/{name}/{file_name}"


def list_model_directories(run_directory: Directory) -> list[str]:
    """Return the directories in `models/` that have a card, which is the last file that training writes."""
    paths = (key.split("/") for key in run_directory.list_files("models")["path"].to_pylist())
    return [path[1] for path in paths if path[2:] == [CARD_FILE]]


def read_model(run_directory: Directory, directory_name: str) -> StoredModel | None:
    """Return the model in `models/{directory_name}`, or None for a copy of another model's directory."""
    key = get_model_key(directory_name, CARD_FILE)
    try:
        fields = _JSON_OBJECT.validate_json(run_directory.read(key))
        if isinstance(version := fields.get("format_version"), int):
            check_format_version(version, run_directory.get_uri(key))
        card = ModelCard.model_validate(fields)
    except ValidationError as error:
        detail = error.errors()[0]
        field = f"{'.'.join(map(str, detail['loc']))}: " if detail["loc"] else ""
        reason = f"is not a valid model card ({field}{detail['msg']})"
        raise DamagedModelError.from_file(run_directory, directory_name, CARD_FILE, reason) from None
    return StoredModel(run_directory, card) if card.name == directory_name else None


def load_stored_models(run_directory: Directory) -> dict[str, StoredModel]:
    """Return a run's finished models by name."""
    return {
        name: model
        for name in list_model_directories(run_directory)
        if (model := read_model(run_directory, name))
    }


def _is_well_formed(file_name: str, data: bytes) -> bool:
    """Return whether `data` parses. This is the only check for cards that record no hashes."""
    if file_name.endswith(".safetensors"):
        from safetensors import SafetensorError, deserialize

        with suppress(SafetensorError):
            return bool(deserialize(data))
    elif file_name.endswith(".onnx"):
        from google.protobuf.message import DecodeError
        from onnx import load_from_string

        with suppress(DecodeError):
            return bool(load_from_string(data).opset_import)  # serialized after the graph
    else:
        return True
    return False
